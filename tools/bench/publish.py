"""Writes one run into docs/: the main tables and a chart for users, and the rest on a page."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Mapping
from pathlib import Path

from tools.bench.results import Row, Table, figure
from tools.bench.systems import DIRECT, ORIGIN, RCLONE, SSD

SYSTEMS = (ORIGIN, SSD, RCLONE, DIRECT)
CHARTED = "plain-seeded"

_PLACE = re.compile(r"<!-- (\S+) -->.*?<!-- /\1 -->", re.DOTALL)
_OTHERS = """# More measurements

Further scenarios of the [benchmark](benchmark.md), from the same run as the page on
[performance](performance.md), which has the machine and the method. Those that are not here were
not part of that run."""

_BARS = {ORIGIN: "origin (simulated)", RCLONE: "rclone mount", DIRECT: "cachefs", SSD: "local SSD"}
_WIDTH_PX, _LABEL_PX, _LONGEST_BAR_PX, _LINE_PX = 720, 190, 440, 24


def section(name: str, table: Table) -> str:
    setting = textwrap.fill(f"`{name}`: {table.setting}", 100, break_on_hyphens=False)
    return f"{setting}\n\n{table.as_markdown()}"


def places(docs: Path) -> list[str]:
    """What the page on performance has a pair of markers for."""
    return _PLACE.findall((docs / "performance.md").read_text())


def write(docs: Path, machine: str, tables: Mapping[str, Table]) -> None:
    """Nothing of an earlier run is left, so a scenario that is not in `tables` leaves a gap."""
    texts = {name: section(name, table.for_users()) for name, table in tables.items()}
    texts["machine"] = f"Measured on {machine}."

    def filled(place: re.Match[str]) -> str:
        return f"<!-- {place[1]} -->\n{texts.pop(place[1], '')}\n\n<!-- /{place[1]} -->"

    page = docs / "performance.md"
    page.write_text(_PLACE.sub(filled, page.read_text()))
    (docs / "measurements.md").write_text("\n\n".join([_OTHERS, *texts.values()]) + "\n")
    if CHARTED in tables:
        (docs / "epochs.svg").write_text(chart(tables[CHARTED]))


def chart(table: Table) -> str:
    """An SVG of the epoch times, with a panel for each of the table's first two rows."""
    title = "Epoch time of an unchanged script that shuffles, 40% cached (shorter is better)"
    shapes, y = [_text(16, 28, title, 'font-size="15" font-weight="bold"')], 36
    rows = table.rows[:2]
    longest_s = max(row.median(name) for row in rows for name in row.samples)
    for row in rows:
        shapes += [_text(16, y + _LINE_PX, row.label.removesuffix(", s"), 'font-weight="bold"')]
        shapes += _bars(row, y + _LINE_PX + 8, longest_s)
        y += (len(row.samples) + 1) * _LINE_PX + 12
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH_PX} {y + 8}" '
        f'width="{_WIDTH_PX}" font-family="sans-serif" font-size="13" fill="#1f2328" role="img">\n'
        f'<title>{title}</title>\n<rect width="100%" height="100%" fill="#fff"/>\n'
        + "\n".join(shapes)
        + "\n</svg>\n"
    )


def _bars(row: Row, top: int, longest_s: float) -> list[str]:
    shapes = []
    for line, name in enumerate(name for name in _BARS if name in row.samples):
        y, length = top + line * _LINE_PX, row.median(name) / longest_s * _LONGEST_BAR_PX
        colour = "#0969da" if name == DIRECT else "#afb8c1"
        shapes += [
            _text(_LABEL_PX - 8, y + 14, _BARS[name], 'text-anchor="end"'),
            f'<rect x="{_LABEL_PX}" y="{y}" width="{length:.1f}" height="18" fill="{colour}"/>',
            _text(_LABEL_PX + length + 6, y + 14, f"{figure(row.median(name))} s"),
        ]
    return shapes


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{text}</text>'
