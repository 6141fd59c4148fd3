"""What the reader of each format is given, and the reading of tables whose fields have names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from cachefs.orders.lists import explain
from cachefs.orders.lists.detect import Detector, Pick
from cachefs.orders.lists.resolve import Resolver
from cachefs.orders.lists.spelling import extension
from cachefs.orders.lists.subfolders import MAX_DEPTH
from cachefs.orders.lists.survey import Survey, spread
from cachefs.orders.lists.table import Table, Template, entries

TRIALS = 3  # batches in which a field may look like files and not be found, before it is let be
_GLANCE_ROWS = 32


@dataclass
class Reading:
    origin: str
    survey: Survey
    resolver: Resolver
    templates: Sequence[Template]
    say: Callable[[str], None]
    confirmed: bool = False  # some entry is known to exist
    excuse: str | None = None  # why the tables so far gave nothing

    def announce(self, choice: str) -> None:
        self.confirmed = True
        self.say(choice)

    def read_tables(
        self, kind: str, tables: Iterable[Table], uniform: bool = False
    ) -> Iterator[list[str]]:
        """A field may first appear anywhere in a document, and is judged when it does. If the
        batches are `uniform`, the first few speak for the rest."""
        picks: list[Pick] = []
        trials: Counter[str] = Counter()
        for count, table in enumerate(tables):
            if uniform and not picks and count == TRIALS:
                return
            if self.templates:
                new, detector = self._template_picks(table, picks), None
            else:
                new, detector = self._field_picks(table, picks, trials)
            if any(pick.fit.hits for pick in new):
                self.announce(f"{kind}, {explain.describe(table, new, detector)}")
            picks += new
            if present := [pick for pick in picks if self._applies(pick.template, table)]:
                yield from self.resolver.paths(present, [p.template.render(table) for p in present])

    def _applies(self, template: Template, table: Table) -> bool:
        if self.templates:
            return template.applies_to(table)
        return all(field in table.names for field in template.fields)

    def _template_picks(self, table: Table, picks: list[Pick]) -> list[Pick]:
        placed = {pick.template.parts for pick in picks}
        waiting = [t for t in self.templates if t.parts not in placed]
        if not waiting:
            return []
        self.excuse = self.excuse or (
            f"lacks a field that --template uses; it has {explain.fields(table)}"
        )
        detector = Detector(table, self.survey)
        # {stem} must wait for the part of the document that has the paths.
        ready = [t for t in waiting if t.applies_to(table)]
        new = detector.template_picks(ready, MAX_DEPTH)
        return [p for p in new if p.fit.hits or detector.path_like or not p.template.path_field]

    def _field_picks(
        self, table: Table, picks: list[Pick], trials: Counter[str]
    ) -> tuple[list[Pick], Detector | None]:
        taken = {pick.template.fields[-1] for pick in picks}
        unseen = [name for name in table.names if name not in trials]
        trials.update(dict.fromkeys(unseen, 0))
        waiting = [name for name in table.names if name not in taken and trials[name] < TRIALS]
        likely = [name for name in waiting if may_name_files(table, name)]
        if not likely and (picks or not unseen):
            return [], None
        trials.update(likely)

        detector = Detector(table, self.survey, waiting)
        new = [p for p in detector.picks(MAX_DEPTH) if p.has_files or not picks]
        explain.refuse_doubtful_folders(table, new, self.survey)
        if new:  # the others were weighed against these, and must not get in alone later
            trials.update(dict.fromkeys(likely, TRIALS))
        elif not picks and (detector.path_like or not self.excuse):
            self.excuse = explain.nothing_found(table, detector, self.origin)
            if not detector.path_like:
                self.excuse = explain.suggest(table, self.survey) or self.excuse
        return new, detector


def may_name_files(table: Table, name: str) -> bool:
    cells = spread(list(filter(None, table.column(name))), _GLANCE_ROWS)
    return any(extension(entry) for cell in cells for entry in entries(cell)[:1])
