"""Writes results into docs/: each scenario's table between its markers, and the README's chart."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Mapping
from pathlib import Path

from tools.bench import BenchError
from tools.bench.results import Row, Table, figure
from tools.bench.systems import DIRECT, FUSEPY, ORIGIN, RCLONE, SSD

CHART_PANELS = {"wait-110k": "110 kB files", "wait-4k": "4 kB files"}

_BARS = {
    ORIGIN: "2 ms origin (simulated)",
    RCLONE: "rclone, cached",
    FUSEPY: "cachefs --engine fusepy",
    SSD: "local SSD",
    DIRECT: "cachefs",
}
_WIDTH_PX, _LABEL_PX, _LONGEST_BAR_PX, _LINE_PX = 720, 190, 440, 24


def section(name: str, table: Table) -> str:
    setting = textwrap.fill(f"`{name}`: {table.setting}", 100, break_on_hyphens=False)
    return f"{setting}\n\n{table.as_markdown()}"


def replace_block(page: Path, name: str, text: str) -> None:
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    block = re.compile(f"{re.escape(opening)}.*?{re.escape(closing)}", re.DOTALL)
    updated, found = block.subn(lambda _: f"{opening}\n{text}\n\n{closing}", page.read_text())
    if not found:
        raise BenchError(f"{page} has no place for {name}; add {opening}{closing} to it")
    page.write_text(updated)


def chart(tables: Mapping[str, Table]) -> str:
    """An SVG of the wait per file, with a panel for each of `CHART_PANELS`."""
    title = "Wait per file for a loader in the warmed order, RAM cold (shorter is better)"
    shapes, y = [_text(16, 28, title, 'font-size="15" font-weight="bold"')], 36
    for name, heading in CHART_PANELS.items():
        row = tables[name].rows[0]
        shapes += [_text(16, y + _LINE_PX, heading, 'font-weight="bold"')]
        shapes += _bars(row, y + _LINE_PX + 8)
        y += (len(row.samples) + 1) * _LINE_PX + 12
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH_PX} {y + 8}" '
        f'width="{_WIDTH_PX}" font-family="sans-serif" font-size="13" fill="#1f2328" role="img">\n'
        f'<title>{title}</title>\n<rect width="100%" height="100%" fill="#fff"/>\n'
        + "\n".join(shapes)
        + "\n</svg>\n"
    )


def _bars(row: Row, top: int) -> list[str]:
    waits_us = {name: row.median(name) for name in _BARS if name in row.samples}
    # To scale, the origin would flatten every other bar, so it is drawn cut.
    full_us = 1.15 * max(wait for name, wait in waits_us.items() if name != ORIGIN)
    shapes = []
    for line, (name, wait_us) in enumerate(waits_us.items()):
        y, length = top + line * _LINE_PX, min(wait_us / full_us, 1) * _LONGEST_BAR_PX
        colour, end = "#0969da" if name == DIRECT else "#afb8c1", _LABEL_PX + length
        shapes += [
            _text(_LABEL_PX - 8, y + 14, _BARS[name], 'text-anchor="end"'),
            f'<rect x="{_LABEL_PX}" y="{y}" width="{length:.0f}" height="18" fill="{colour}"/>',
            _text(end + 6, y + 14, f"{figure(wait_us)} µs"),
        ]
        if wait_us > full_us:
            shapes += [f'<path d="M{end - 20:.0f} {y - 2}l-8 22" stroke="#fff" stroke-width="5"/>']
    return shapes


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{text}</text>'
