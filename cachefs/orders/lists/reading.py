"""What the reader of each format is given, and the reading of tables whose fields have names."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from cachefs.errors import CachefsError, UsageError
from cachefs.orders.lists import explain
from cachefs.orders.lists.detect import Detector, Pick
from cachefs.orders.lists.hints import advice, find_hints
from cachefs.orders.lists.judge import objection
from cachefs.orders.lists.resolve import Resolver
from cachefs.orders.lists.spelling import extension
from cachefs.orders.lists.survey import MAX_DEPTH, Survey, spread
from cachefs.orders.lists.table import Table, Template, entries
from cachefs.orders.lists.view import FILE, MISSING, Mapper, Place, Tally, View, encode, from_os

_TRIALS = 3  # batches in which a field may look like files and not be found, before it is let be
_GLANCE_ROWS = 32


class Options(NamedTuple):
    bases: tuple[str, ...] = ()
    templates: tuple[Template, ...] = ()
    prefixes: tuple[tuple[str, str], ...] = ()

    @classmethod
    def parse(
        cls, bases: Sequence[str] = (), templates: Sequence[str] = (), prefixes: Sequence[str] = ()
    ) -> Options:
        """From the values of --base, --template and --replace-prefix."""
        pairs = [from_os(text).partition("=") for text in prefixes]
        if bad := ["".join(pair) for pair in pairs if not all(pair[:2])]:
            raise UsageError(f"--replace-prefix {bad[0]!r} is not OLD=NEW, as in /old/box=/data")
        return cls(
            tuple(map(from_os, bases)),
            tuple(Template.parse(from_os(text)) for text in dict.fromkeys(templates)),
            tuple((old.replace("\\", "/"), new) for old, _, new in pairs),
        )


class Reading:
    def __init__(
        self, view: View, name: str, options: Options, tally: Tally, say: Callable[[str], None]
    ) -> None:
        self.view, self.options, self.tally, self.say = view, options, tally, say
        self.templates, mapper = options.templates, Mapper(view, options.prefixes)
        bases = dict.fromkeys(_base(view, base) for base in options.bases)
        self.survey = Survey(view, mapper, list(bases), _near(view, name))
        self.resolver = Resolver(view, mapper, tally)
        self.confirmed = False  # some entry is known to exist
        self.excuse = ""  # why the tables so far gave nothing
        self.has_ids = self.has_names = False  # they had: ids with a hint; names, not found
        self.holds_samples = False  # so it is wanted itself, if it names no files

    def announce(self, choice: str) -> None:
        self.confirmed = True
        self.say(choice)

    def read_tables(
        self, kind: str, tables: Iterable[Table], uniform: bool = False, rows: int = 0
    ) -> Iterator[list[str]]:
        """A field may first appear anywhere in a document, and is judged when it does. If the
        batches are `uniform`, the first few speak for the rest. Another table may have `rows`."""
        picks: list[Pick] = []
        trials: Counter[str] = Counter()
        for count, table in enumerate(tables):
            if uniform and not picks and count == _TRIALS:
                return
            rows, detector = max(rows, table.length), None
            if self.templates:
                new = self._template_picks(table, picks)
            elif (names := worth_trying(table, picks, trials)) or not (
                self.confirmed or self.excuse
            ):
                detector = Detector(table, self.survey, names if picks else None)
                new = self._field_picks(detector, rows)
                # The others were weighed against these, and must not get in alone later.
                trials.update(dict.fromkeys(names if new else (), _TRIALS))
            else:
                new = []
            if any(pick.hits for pick in new):
                self.announce(f"{kind}, {explain.describe(table, new, detector)}")
            picks += new
            has = table.provides if self.templates else table.names.__contains__
            if present := [pick for pick in picks if all(map(has, pick.template.fields))]:
                yield from self.resolver.paths(present, [p.template.render(table) for p in present])

    def _template_picks(self, table: Table, picks: list[Pick]) -> list[Pick]:
        placed = {pick.template.parts for pick in picks}
        if not (waiting := [t for t in self.templates if t.parts not in placed]):
            return []
        self.excuse = self.excuse or explain.lacking_fields(table)
        detector = Detector(table, self.survey)
        # {stem} must wait for the part of the document that has the paths.
        ready = [t for t in waiting if all(map(table.provides, t.fields))]
        new = detector.template_picks(ready, MAX_DEPTH)
        return [p for p in new if p.hits or detector.path_like or not p.template.path_field]

    def _field_picks(self, detector: Detector, rows: int) -> list[Pick]:
        new = [p for p in detector.picks(MAX_DEPTH) if p.has_files or not self.confirmed]
        why = objection(new, rows, detector) if new and not self.confirmed else None
        if self.confirmed or (new and not why):
            return new
        self.has_names |= bool(detector.path_like)  # no refusal yet: paths may still follow
        if hints := not why and not self.has_ids and find_hints(detector, detector.table.names):
            self.excuse, self.has_ids = f"has ids, not paths; {advice(hints)}", True
        elif not self.has_ids and (why or detector.path_like or not self.excuse):
            self.excuse = why or explain.nothing_found(detector)
        return []


def worth_trying(table: Table, picks: Sequence[Pick], trials: Counter[str]) -> list[str]:
    """The fields, not yet taken, that look like files in this batch. Counts the trial."""

    def may_name_files(name: str) -> bool:
        cells = spread(list(filter(None, table.column(name))), _GLANCE_ROWS)
        return any(extension(entry) for cell in cells for entry in entries(cell)[:1])

    taken = {pick.template.fields[-1] for pick in picks}
    waiting = [name for name in table.names if name not in taken and trials[name] < _TRIALS]
    likely = [name for name in waiting if may_name_files(name) or not (picks or name in trials)]
    trials.update(likely)
    return waiting if likely else []


def _near(view: View, name: str) -> list[str]:
    """The folders that a relative entry most likely starts from."""
    folders: list[str | None] = []
    with contextlib.suppress(FileNotFoundError):  # the working folder was deleted
        own = None if name == "-" else view.path_of_name(os.path.dirname(name))
        while own:
            folders.append(own)
            own = os.path.dirname(own)
        folders.append(view.path_of_name(os.curdir))
    return list(dict.fromkeys(["", *filter(None, folders)]))


def _base(view: View, name: str) -> str:
    path = Mapper(view, ()).path(name or ".", Place())
    if path is None and name.startswith("/"):
        path = view.path_of_name(os.fsdecode(encode(name)))
    if path is None:
        raise UsageError(f"--base {name} is outside {view.origin}; name a folder inside it")
    if view.kinds([path]) in (MISSING, FILE):
        remedy = "give it from there, or absolute"
        raise CachefsError(f"--base {name} is not a folder in {view.origin}; {remedy}")
    return path
