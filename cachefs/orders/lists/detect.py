"""Which of a table's fields name files: those whose sample the origin has.

Every field that names files is taken, as with an image and its mask. Folders are taken only where
no field names files, and only from a field that identifies its row: a class label is often a
folder's name too.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from cachefs.orders.lists.spelling import extension, is_placeholder, is_url, plainest
from cachefs.orders.lists.survey import GOOD_SHARE, Fit, Survey, spread
from cachefs.orders.lists.table import Table, Template, entries
from cachefs.orders.lists.view import FOLDER

LEADING_ROWS = 16  # always sampled: titles and headers are among them
_SPREAD_ROWS = 48
_ENTRIES_PER_CELL = 4
_PLAIN_FIELDS = 8  # tried although they do not look like paths
_DISTINCT_SHARE = 0.9


class Sample:
    """Some of the entries that a template gives for a table."""

    def __init__(self, table: Table, template: Template) -> None:
        self.table, self.template, self.name = table, template, template.fields[0]
        self.cells = template.render(table)
        filled = [i for i, cell in enumerate(self.cells) if cell and cell[0] != "#"]
        filled = filled or [i for i, cell in enumerate(self.cells) if cell]
        chosen = filled[:LEADING_ROWS] + spread(filled[LEADING_ROWS:], _SPREAD_ROWS)
        rows = (spread(entries(self.cells[i]), _ENTRIES_PER_CELL) for i in chosen)
        self.rows = [row for row in rows if not all(map(is_placeholder, row))]
        self.entries = list(dict.fromkeys(entry for row in self.rows for entry in row))
        self.filled = len(filled)
        self.scale = len(filled) / max(1, len(chosen))  # table rows for each sampled one
        plain, count = list(map(plainest, self.entries)), len(self.entries)
        self.looks_like_files = sum(bool(extension(e)) for e in self.entries) >= max(1, count / 3)
        self.has_slashes = sum("/" in name for name in plain) >= max(1, count / 2)
        self.has_urls = sum(map(is_url, plain)) >= max(1, count / 2)

    @cached_property
    def distinct(self) -> int:
        """In the whole table: a sample of shuffled rows seldom shows a label twice."""
        return len({entry for cell in self.cells for entry in entries(cell)})

    @property
    def identifies_rows(self) -> bool:
        return self.distinct >= self.filled * _DISTINCT_SHARE


class Pick:
    """One source of paths in each row, and what its sample showed."""

    def __init__(self, sample: Sample, fit: Fit) -> None:
        self.sample, self.template, self.fit, self.hits = sample, sample.template, fit, fit.hits
        self.files = {hit.path for hit in fit.hits.values()}  # or folders
        named = {entry for entry, hit in fit.hits.items() if hit.kind != FOLDER}
        self.has_files, self.has_folders = bool(named), len(named) < len(fit.hits)
        self.share = sum(any(e in fit.hits for e in r) for r in sample.rows) / (
            len(sample.rows) or 1
        )
        counts = [sum(entry in (named or fit.hits) for entry in row) for row in sample.rows]
        self.expected_rows = sum(map(bool, counts)) * sample.scale
        self.expected_entries = sum(counts) * sample.scale
        found = frozenset(map(extension, named))
        self.extensions = frozenset() if "" in found else found  # only if each file has one
        self.is_numeric = all(entry.strip().isdecimal() for entry in fit.hits)


class Detector:
    """Judges one table, at whatever depth of subfolders it is asked to."""

    def __init__(
        self,
        table: Table,
        survey: Survey,
        names: Sequence[str] | None = None,
        stated: str | None = None,
    ) -> None:
        self.table, self.survey, self.stated = table, survey, stated
        names = table.names if names is None else names
        samples = [Sample(table, Template.of_fields(name)) for name in names]
        self.samples = [
            s for s in samples if s.entries and (survey.mapper.prefixes or not s.has_urls)
        ]
        self.path_like = [s for s in self.samples if s.looks_like_files]
        plain = [s for s in self.samples if not s.looks_like_files]
        self._plain = sorted(plain, key=lambda sample: not sample.has_slashes)[:_PLAIN_FIELDS]

    def picks(self, depth: int) -> list[Pick]:
        """The fields that name files or folders, in their order."""
        picks = [self._alone_or_joined(sample, depth) for sample in self.path_like]
        found = any(pick.has_files for pick in picks)
        picks += [self._pick(s, depth) for s in self._plain if s.has_slashes or not found]
        picks = [pick for pick in picks if pick.hits]
        files = [pick for pick in picks if pick.has_files]
        kept = self._files(files, picks) if files else self._folders(picks)
        return sorted(kept, key=lambda pick: self.table.names.index(pick.template.fields[-1]))

    def template_picks(self, templates: Sequence[Template], depth: int) -> list[Pick]:
        """A pick for each of the user's templates, found or not."""
        picks = []
        for template in templates:
            variants = [template]
            if not all(map(self.table.find, template.fields)) and self.samples:
                fields = (s.template.sole_field for s in self.path_like or self._plain)
                variants = [template._replace(path_field=field) for field in fields]
            tried = [self._pick(Sample(self.table, variant), depth) for variant in variants]
            picks.append(max(tried, key=lambda pick: pick.expected_rows))
        return picks

    def _pick(self, sample: Sample, depth: int) -> Pick:
        return Pick(sample, self.survey.fit(sample.entries, depth, self.stated))

    def _alone_or_joined(self, sample: Sample, depth: int) -> Pick:
        """A file's folder may stand in another field."""
        alone = self._pick(sample, depth)
        is_clear = len(alone.fit.places) == 1 and not alone.fit.rivals
        is_found = (is_clear or self.survey.bases) and alone.share > GOOD_SHARE
        base = alone.fit.places[0].base.rpartition("/")[2]
        for folder in self._plain:
            if is_found and not (base in folder.entries and len(folder.entries) > 1):
                continue
            template = Template.of_fields(*folder.template.fields, *sample.template.fields)
            joined = self._pick(Sample(self.table, template), depth)
            if joined.has_files and joined.expected_rows >= alone.expected_rows:
                return joined
        return alone

    def _files(self, files: list[Pick], picks: list[Pick]) -> list[Pick]:
        def rank(p: Pick) -> tuple[float, ...]:
            is_sure = p.share >= GOOD_SHARE
            return p.has_files, is_sure, not p.is_numeric, p.expected_rows, not p.fit.rivals

        kept: list[Pick] = []
        for pick in sorted(picks, key=rank, reverse=True):
            if pick in files:  # a label is no file, even if some file is called `1`
                plausible = not pick.is_numeric or all(other.is_numeric for other in kept)
            else:  # nor is a lone folder, such as the one the files are in, to be fetched whole
                plausible = pick.sample.has_slashes and pick.sample.identifies_rows
                plausible &= len(pick.hits) > 1
            if not kept or (plausible and _is_sure(pick) and not self._repeats(pick, kept)):
                kept.append(pick)
        return kept

    def _repeats(self, pick: Pick, kept: list[Pick]) -> bool:
        """Whether `pick` only gives another field's files, or their folders, again."""
        known = {path for other in kept for path in other.files}
        known |= {path.rpartition("/")[0] for path in known}
        looked = self.survey.look(pick.sample.entries, pick.fit.places + pick.fit.rivals)
        same = {entry for hits in looked.values() for entry in hits if hits[entry].path in known}
        # A list of pairs may draw both sides from one set of files, so compare row by row too.
        return len(same) == len(pick.hits) and any(_same_rows(pick, other) for other in kept)

    def _folders(self, picks: list[Pick]) -> list[Pick]:
        def plausible(pick: Pick) -> bool:
            if pick.sample is self.samples[0] or pick.sample.has_slashes:
                return True
            return pick.sample.identifies_rows and pick.share >= GOOD_SHARE and not self.path_like

        picks = sorted(filter(plausible, picks), key=lambda pick: -len(pick.hits))
        return picks[:1] + [p for p in picks[1:] if p.sample.has_slashes and _is_sure(p)]


def _is_sure(pick: Pick) -> bool:
    """Whether a further field names files by design, and not because one caption happens to."""
    return pick.share >= GOOD_SHARE or (pick.sample.looks_like_files and len(pick.hits) > 1)


def _same_rows(pick: Pick, other: Pick) -> bool:
    """Whether in each row where both were found, `pick`'s last name is part of `other`'s path."""
    compared = False
    for ours, theirs in zip(pick.sample.cells, other.sample.cells, strict=True):
        for our, their in zip(entries(ours), entries(theirs), strict=False):
            if our in pick.hits and their in other.hits:
                compared = True
                name = pick.hits[our].path.rpartition("/")[2]
                if name not in other.hits[their].path.split("/")[-2:]:
                    return False
    return compared
