"""Measurements and their targets, and their form as Markdown and JSON."""

from __future__ import annotations

import statistics
from dataclasses import asdict, dataclass, field
from typing import Any

from tools.bench.systems import BASELINE, DIRECT, NAMES

LABELS = {"ssd": "SSD", DIRECT: "cachefs"}


@dataclass
class Row:
    """One measure. Targets apply to the `direct` engine: to its ratio to `versus`, if given."""

    label: str
    versus: str | None = None
    at_most: tuple[float, ...] = ()
    at_least: tuple[float, ...] = ()
    samples: dict[str, list[float]] = field(default_factory=dict)

    def add(self, system: str, value: float) -> None:
        self.samples.setdefault(system, []).append(value)

    def add_ratios(self, above: Row, below: Row) -> None:
        for system in above.samples.keys() & below.samples.keys():
            self.add(system, above.median(system) / below.median(system))

    def median(self, system: str) -> float:
        return statistics.median(self.samples[system])

    @property
    def judged(self) -> float | None:
        """The number that the targets are about, if it was measured."""
        if DIRECT not in self.samples:
            return None
        if self.versus is None:
            return self.median(DIRECT)
        if self.versus not in self.samples:
            return None
        return self.median(DIRECT) / self.median(self.versus)

    def verdicts(self) -> list[tuple[str, bool]]:
        value, times = self.judged, "×" if self.versus else ""
        if value is None:
            return []
        return [(f"≤ {bound:g}{times}", value <= bound) for bound in self.at_most] + [
            (f"≥ {bound:g}{times}", value >= bound) for bound in self.at_least
        ]


@dataclass
class Table:
    """A scenario's results. `setting` says what was measured, in a sentence or two."""

    setting: str
    rows: list[Row] = field(default_factory=list)

    def row(
        self,
        label: str,
        versus: str | None = None,
        at_most: tuple[float, ...] = (),
        at_least: tuple[float, ...] = (),
    ) -> Row:
        self.rows.append(Row(label, versus, at_most, at_least))
        return self.rows[-1]

    def as_json(self) -> dict[str, Any]:
        rows = [{**asdict(r), "judged": r.judged, "targets": dict(r.verdicts())} for r in self.rows]
        return {"setting": self.setting, "rows": rows}

    def for_users(self) -> Table:
        """Without targets, or systems that only those who change the code compare."""
        rows = [
            Row(
                row.label,
                row.versus if row.versus != BASELINE else None,
                samples={name: row.samples[name] for name in row.samples.keys() - {BASELINE}},
            )
            for row in self.rows
        ]
        return Table(self.setting, rows)

    def as_markdown(self) -> str:
        """Padded, so that it reads as well in a terminal."""
        rows = [row for row in self.rows if row.samples]
        systems = [name for name in (*NAMES, BASELINE) if any(name in row.samples for row in rows)]
        header = ["", *(LABELS.get(name, name) for name in systems), "ratio", "target"]
        lines = [header, *(_cells(row, systems) for row in rows)]
        used = [i for i in range(len(header)) if i == 0 or any(line[i] for line in lines[1:])]
        widths = {i: max(3, *(len(line[i]) for line in lines)) for i in used}
        numeric = range(1, len(systems) + 1)
        lines.insert(1, ["--:" if i in numeric else "---" for i in range(len(header))])
        return "\n".join(
            "| "
            + " | ".join(
                (line[i].rjust if i in numeric else line[i].ljust)(widths[i]) for i in used
            )
            + " |"
            for line in lines
        )


def _cells(row: Row, systems: list[str]) -> list[str]:
    values = [figure(row.median(name)) if name in row.samples else "" for name in systems]
    ratios = [
        f"{figure(row.median(DIRECT) / row.median(name))}× {LABELS.get(name, name)}"
        for name in dict.fromkeys((row.versus, BASELINE))
        if name and {DIRECT, name} <= row.samples.keys() and row.median(name)
    ]
    targets = [f"{bound} {'met' if met else '**missed**'}" for bound, met in row.verdicts()]
    return [row.label, *values, ", ".join(ratios), ", ".join(targets)]


def figure(value: float) -> str:
    """About three significant digits, and never an exponent."""
    if abs(value) >= 100 or value == int(value):
        return f"{value:,.0f}"
    return f"{value:.{1 if abs(value) >= 10 else 2 if abs(value) >= 0.1 else 3}f}"
