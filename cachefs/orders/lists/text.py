"""Reads a text index: tries each way to split its first lines, and keeps the one that finds most.

The choice is made once for the file, though a column may still join later. Only a line of another
shape than the rest, such as a name with a space in it or a command, is searched for file names on
its own.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, repeat, zip_longest
from statistics import mode

from cachefs.orders.lists import explain
from cachefs.orders.lists.detect import LEADING_ROWS, Detector, Pick, Sample
from cachefs.orders.lists.dialects import DIALECTS, SERIES, WORDS, Dialect, Split, line_batches
from cachefs.orders.lists.hints import advice, find_hints
from cachefs.orders.lists.judge import objection
from cachefs.orders.lists.limits import Unreadable
from cachefs.orders.lists.reading import Reading, worth_trying
from cachefs.orders.lists.spelling import Words, extension, fragments, is_absolute, tidy
from cachefs.orders.lists.stream import Stream
from cachefs.orders.lists.survey import GOOD_SHARE, MAX_DEPTH, spread
from cachefs.orders.lists.table import DERIVED_FIELDS, Cell, Table, Template, entries, fold
from cachefs.orders.lists.view import FOLDER, Place

_WHOLE = Dialect("one entry a line", "", lambda lines, _: Split([], lines, []))
_RUNNING = Dialect("running text", "", _WHOLE.split)
_MARKED_SHARE = 0.3  # of lines that must hold a separator for it to be tried
_RUNNING_ROWS_LEAD = 1.1  # running text is slow to read and easy to misread, so must do
_RUNNING_ENTRIES_LEAD = 1.4  # so much better than any split
_MOST_NAMED_FIELDS = 64  # leaves room, among a table's fields, for labels between the names
_BOX = re.compile(r"\s*(?:-?[\d.]+[\s,]+){3,}-?[\d.]+\s*")
_COLUMN_TITLE = re.compile(
    r"(?i)[a-z_ ]*(path|file|name|image|img|video|audio|wav|clip|folder|dir|id|key)s?|0"
)


def read_text(stream: Stream, reading: Reading) -> Iterator[list[str]]:
    batches = line_batches(stream.text(), stream.head)
    if stream.complete:  # so that a last line without its newline is part of the sample
        batches = iter([list(chain.from_iterable(batches))])
    lines: list[str] = []
    for more in batches:
        lines = lines[-LEADING_ROWS:] + more
        if plain := [line for line in lines if line.strip() and not _is_comment(line)]:
            break
    else:
        if names := _unhashed(lines):
            raise Unreadable(f"has names only in comments, such as {names[0]!r:.80}; remove the #")
        return
    note = ""
    if _unhashed(lines) and all(map(_BOX.fullmatch, plain)) and not reading.templates:
        note, lines, batches = "the lines after #, ", _unhashed(lines), map(_unhashed, batches)

    layout, splits = _choose(lines, reading)
    table = layout.drop_heading()
    if any(pick.hits for pick in layout.picks):
        detector = None if reading.templates else layout.detector
        rows = sum(bool(line.strip()) and not _is_comment(line) for line in layout.split.lines)
        views = [] if layout.is_split else [split.with_guessed_header() for split in splits]
        if detector and (why := objection(layout.picks, rows, detector, views)):
            raise Unreadable(why)
        chosen = explain.describe(table, layout.picks, detector)
        skipped = explain.some((f"{line!r:.60}" for line in layout.skipped), most=1)
        chosen += skipped and f"; skipped the heading {skipped}"
        reading.announce(f"{note}{layout.dialect.name}, {chosen}")
    elif not stream.complete:
        reading.say(f"none of a sample was found in {reading.view.origin}; trying every entry")

    yield from layout.paths(layout.split.lines, layout.split)
    for lines in batches:
        yield from layout.paths(layout.unfinished + lines)
    yield from layout.paths(layout.unfinished, layout.split_lines(layout.unfinished))


class _Layout:
    """The first lines of a file as one dialect sees them."""

    def __init__(self, dialect: Dialect, lines: list[str], reading: Reading) -> None:
        self.dialect, self._reading = dialect, reading
        self.picks: list[Pick] = []
        self.unfinished: list[str] = []
        self.is_split = dialect not in (_WHOLE, _RUNNING, SERIES)
        self._late_trials: Counter[str] = Counter()
        self._header: Sequence[str] = ()
        self.skipped: list[str] = []
        self._stated: str | None = None

        wanted = {fold(f) for t in reading.templates for f in t.fields if not f.isdecimal()}
        lines = self._after_header(lines, wanted) if wanted else lines
        self.split = self.split_lines(lines, final=False)
        if len(self.split.unfinished) == len(lines):
            self.split = self.split_lines(lines)
        self._width = mode([len(row) for row in reversed(self.split.rows)] or [1])
        self._take_stated_base()
        self.table = self._table(self.split)

    @cached_property
    def detector(self) -> Detector:
        return Detector(self.table, self._reading.survey, stated=self._stated)

    def detect(self, depth: int) -> None:
        if self._reading.templates:
            self.picks = self.detector.template_picks(self._reading.templates, depth)
        else:
            self.picks = self.detector.picks(depth)
        # Estimated for the whole table. Several templates must each do their part.
        counts = [pick.expected_rows for pick in self.picks] or [0.0]
        self.rows_found = sum(counts) / len(counts) if self._reading.templates else max(counts)
        self.entries_found = sum(pick.expected_entries for pick in self.picks)
        self.has_files = any(pick.has_files for pick in self.picks)
        self.is_good = any(pick.share >= GOOD_SHARE for pick in self.picks)

    def split_lines(self, lines: list[str], final: bool = True) -> Split:
        # In a plain list the origin is asked instead, as a name may start with #.
        if self.dialect is not _WHOLE or self._reading.templates:
            lines = list(filter(str.strip, lines))
            lines = [line for line in lines if "#" not in line or not _is_comment(line)]
        return self.dialect.split(lines, final)

    def _take_late_fields(self, table: Table) -> None:
        """A column may be empty all through the sample, as where videos follow images."""
        if self._reading.templates or not self.is_split or self.dialect.name == WORDS.name:
            return  # among words, no column can be empty
        judged = {sample.name for sample in self.detector.path_like}
        waiting = worth_trying(table, self.picks, self._late_trials)
        names = [n for n in table.names[: self._width] if n in waiting and n not in judged]
        found = Detector(table, self._reading.survey, names, self._stated).picks(MAX_DEPTH)
        if new := [pick for pick in found if pick.has_files and pick.share >= GOOD_SHARE]:
            self._reading.announce(f"further down, also {explain.describe(table, new)}")
            self.picks = sorted(self.picks + new, key=lambda pick: int(pick.template.fields[-1]))

    def paths(self, lines: list[str], split: Split | None = None) -> Iterator[list[str]]:
        even = [] if split else self.dialect.even_columns(lines, self._width)
        split = split or (Split([], lines, []) if even else self.split_lines(lines, final=False))
        self.unfinished = split.unfinished
        if not split.lines:
            return iter(())
        table = Table.of_columns(even, self._header) if even else self._table(split)
        if split is not self.split:
            self._take_late_fields(table)
        columns = [list(pick.template.render(table)) for pick in self.picks]
        if self.is_split and not self._reading.templates:
            odd = {i for i, row in enumerate(split.rows) if len(row) != self._width}
            if self.dialect is WORDS:  # a space in a name may make up for a shorter caption
                for pick, column in zip(self.picks, columns, strict=True):
                    ends = tuple(pick.extensions or [""])
                    fits = list(map(str.endswith, map(str, column), repeat(ends)))
                    odd.update([] if all(fits) else (i for i, ok in enumerate(fits) if not ok))
            for i in odd:
                row = [column[i] for column in even] if even else split.rows[i]
                cells = self._irregular([c[i] for c in columns], row, split.lines[i])
                for column, cell in zip(columns, cells, strict=True):
                    column[i] = cell
        return self._reading.resolver.paths(self.picks, columns)

    def drop_heading(self) -> Table:
        """The table without the rows above the first one found that were not meant as entries."""
        picks = [pick for pick in self.picks if pick.hits]
        heading = []
        for i, line in enumerate(self.split.lines[:LEADING_ROWS] if picks else ()):
            hits = [
                (p, p.hits[e]) for p in picks for e in entries(p.sample.cells[i]) if e in p.hits
            ]
            if i == 0 and any(hit.path == pick.fit.places[0].base != "" for pick, hit in hits):
                heading.append(i)  # the base that the other lines were found under
            elif hits:
                break
            elif line.strip() and line[0] != "#" and self._is_heading(i, picks[0]):
                heading.append(i)
        self._drop_rows(heading)
        self.detector.table = self._table(self.split)
        return self.detector.table

    def with_guessed_header(self) -> Detector:
        """For messages, when nothing was found that would show the header."""
        rows = self.split.rows if self.is_split else [[line] for line in self.split.lines[:1]]
        first = next((row for row in rows[:LEADING_ROWS] if len(row) == self._width), [])
        if not self._header and _is_header(first):
            self._header = first
            self._drop_rows([rows.index(first)])
        return Detector(self._table(self.split), self._reading.survey)

    def _table(self, split: Split) -> Table:
        if self.dialect is _RUNNING:
            return Table({"0": [fragments(line) for line in split.lines]})
        if self.is_split:
            return Table.of_columns(zip_longest(*split.rows, fillvalue=""), self._header)
        return Table({"0": split.lines}, self._header)

    def _after_header(self, lines: list[str], wanted: set[str]) -> list[str]:
        """Templates that name fields show which line is the header."""
        required = wanted - set(DERIVED_FIELDS)
        for i, line in enumerate(lines[: LEADING_ROWS * 4]):
            cells = self.dialect.split([line.lstrip("# ")], True).rows or [[line]]
            titles = set(map(fold, cells[0]))
            if required <= titles and wanted & titles:
                self._header = cells[0]
                return lines[i + 1 :]
        return lines

    def _take_stated_base(self) -> None:
        """A folder alone on a line, above the lines with several fields, is their base."""
        for i, row in enumerate(self.split.rows[:LEADING_ROWS] if self._width > 1 else ()):
            if len(row) == self._width and any(row[1:]):
                return
            line = self.split.lines[i].rstrip(",;|\t")
            ends = [line]
            is_foreign = is_absolute(tidy(line)) and not extension(line) and not any(row[1:])
            if is_foreign:
                ends += [tidy(line)[slash.end() :] for slash in re.finditer("/", tidy(line)[:512])]
            hits = self._reading.survey.look(ends, [Place()])[Place()].values()
            self._stated = next((hit.path for hit in hits if hit.kind == FOLDER), None)
            if self._stated is not None or is_foreign:
                self._drop_rows([i])
                return

    def _drop_rows(self, numbers: Sequence[int]) -> None:
        self.skipped += [self.split.lines[i] for i in numbers]
        for i in reversed(numbers):
            self.split = self.split._replace(lines=self.split.lines[:i] + self.split.lines[i + 1 :])
            if self.is_split:
                row = self.split.rows.pop(i)
                if len(row) == self._width and not self._header:
                    self._header = row

    def _is_heading(self, i: int, pick: Pick) -> bool:
        line = self.split.lines[i]
        if self.dialect is _RUNNING or any(
            extension(t) in pick.extensions for t in fragments(line)
        ):
            return False
        raw = self.table.column(self.table.find(pick.template.fields[-1]) or "0")
        text = tidy("".join(entries(raw[i])))
        if _COLUMN_TITLE.fullmatch(text) or (self.is_split and _is_header(self.split.rows[i])):
            return True
        if self.is_split and len(self.split.rows[i]) != self._width:
            return not extension(text) and ("/" not in text or " " in line)
        if pick.extensions and not self._reading.templates:
            return not extension(text) and (" " in text or (self.is_split and "/" not in text))
        # Ids and folders have no extension to go by, but a title seldom has their shape.
        cells = enumerate(pick.sample.cells[: LEADING_ROWS * 2])
        found = [tidy("".join(entries(raw[row]))) for row, cell in cells if cell in pick.hits]
        bare = [other for other in found if not extension(other) and "/" not in other]
        if " " in text and not any(" " in other for other in bare):
            return "/" not in text and not extension(text)
        return not re.search(r"[\d/]", text) and all(re.search(r"\d", other) for other in found)

    def _irregular(self, cells: list[Cell], row: list[str], line: str) -> Sequence[Cell]:
        """The picks' cells for a row with more or fewer fields than most."""
        if all(pick.extensions and pick.template.sole_field for pick in self.picks):
            named = [cell for cell in cells if isinstance(cell, str) and extension(cell)]
            found = fragments(line)
            if len(named) >= len(found):
                return cells
            last = len(cells) - 1
            return [found[i : i + 1] for i in range(last)] + [found[last:]]
        field = self.picks[0].template.sole_field
        if self.dialect is WORDS and len(cells) == 1 and field and len(row) > self._width:
            words = row[int(field) : int(field) + len(row) - self._width + 1]
            return [(Words(" ".join(words)),)]
        return cells


def _is_header(row: Sequence[str]) -> bool:
    are_words = all(re.fullmatch(r"[A-Za-z_][\w ]*|", cell.strip()) for cell in row)
    return are_words and any(map(_COLUMN_TITLE.fullmatch, row))


def _is_comment(line: str) -> bool:
    """`#1.jpg 0` may be an entry; `# a.jpg 0` and `#path,label` are not."""
    if not line.lstrip().startswith("#"):
        return False
    return not extension(re.split(r"[\s,;|]", line.lstrip(), maxsplit=1)[0])


def _unhashed(lines: list[str]) -> list[str]:
    return [line.lstrip("# ") for line in lines if _is_comment(line) and fragments(line)]


def _choose(lines: list[str], reading: Reading) -> tuple[_Layout, list[_Layout]]:
    """The best layout, and those in which ids could be seen.

    Goes one folder deeper at a time, so that a wrong dialect causes no search of the origin.
    """
    whole = _Layout(_WHOLE, lines, reading)
    if not reading.templates:
        whole.detect(0)
        if whole.picks and whole.picks[0].share > GOOD_SHARE:
            return whole, []

    sample = [line for line in spread(lines, 200) if line.strip() and line[0] != "#"]
    if not reading.templates and any(map(_has_too_many_names, sample)):
        series = _Layout(SERIES, lines, reading)
        series.detect(MAX_DEPTH)
        if series.is_good:
            return series, []

    marked = {d: sum(bool(re.search(d.mark, line[:4096])) for line in sample) for d in DIALECTS}
    layouts = [
        _Layout(d, lines, reading) for d in DIALECTS if marked[d] > len(sample) * _MARKED_SHARE
    ]
    if reading.templates:
        everything, fields = [*layouts, whole], [f for t in reading.templates for f in t.fields]
        layouts = [x for x in everything if all(map(x.table.provides, fields))]
        if not layouts:
            raise Unreadable(explain.lacking_fields(everything[0].with_guessed_header().table))
    else:
        layouts = [whole, *layouts, _Layout(_RUNNING, lines, reading)]

    for depth in range(MAX_DEPTH + 1):
        best = _best_at(depth, layouts)
        files_may_follow = any(x.detector.path_like for x in layouts if x.dialect is not _RUNNING)
        if best.is_good and (best.has_files or not files_may_follow):
            break
    best.detect(MAX_DEPTH)
    if len(lines) == 1 and not reading.templates and len(fragments(lines[0])) > len(best.picks):
        running = layouts[-1]  # a lone line has no columns, so no name in it may be left out
        running.detect(MAX_DEPTH)
        best = running if running.is_good and len(best.picks) > 1 else best
    splits = [x for x in layouts if x.is_split]
    return best if best.picks else _give_up(whole, splits, reading), [*splits[:2], whole]


def _has_too_many_names(line: str) -> bool:
    """Whether the line's names could not all be fields, as after `echo *.jpg`."""
    names = SERIES.split([line], True).lines if line.count(".") > _MOST_NAMED_FIELDS else []
    return len(names) > _MOST_NAMED_FIELDS


def _best_at(depth: int, layouts: list[_Layout]) -> _Layout:
    best = layouts[0]
    for layout in layouts:
        layout.detect(depth)
        if layout.dialect is _WHOLE and layout is best and layout.has_files:
            if layout.picks[0].share > GOOD_SHARE:
                break
        elif layout.has_files != best.has_files:
            best = layout if layout.has_files else best
        elif layout.dialect is _RUNNING:
            has_more_rows = layout.rows_found > best.rows_found * _RUNNING_ROWS_LEAD
            if has_more_rows or layout.entries_found > best.entries_found * _RUNNING_ENTRIES_LEAD:
                best = layout
        elif (layout.rows_found, layout.entries_found) > (best.rows_found, best.entries_found):
            best = layout
    return best


def _give_up(whole: _Layout, splits: list[_Layout], reading: Reading) -> _Layout:
    """No sample was found. A plain list is still read, since only its start may be missing."""
    for layout in [] if whole.detector.path_like and not splits else [*splits[:2], whole]:
        detector = layout.with_guessed_header()
        if hints := find_hints(detector, detector.table.names):
            raise Unreadable(f"has ids, not paths; {advice(hints)}")
    if splits and not (whole.detector.path_like and splits[0].dialect is WORDS):
        layout = next((x for x in splits if x.detector.path_like), splits[0])
        raise Unreadable(explain.nothing_found(layout.with_guessed_header()))
    whole.picks = [Pick(Sample(whole.table, Template.of_fields("0")), reading.survey.unfound())]
    return whole
