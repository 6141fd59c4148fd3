"""What `cachefs top` shows: rates from successive status objects, drawn as lines of text.

No I/O happens here. Colour repeats what the words say, so nothing is lost without it. Text is
never parsed as markup, and names pass through `printable`.
"""

from __future__ import annotations

import math
import textwrap
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from cachefs.cli import describe
from cachefs.cli.describe import Status
from cachefs.printable import printable
from cachefs.units import format_duration, format_size

_HISTORY_SAMPLES = 200
_LABEL_COLUMNS = 14
_VALUE_COLUMNS = 16
_PLAN_FIGURE_COLUMNS = 40
_MAX_PLAN_NAME_COLUMNS = 40
_COUNTERS = ("origin_bytes", "origin_wait_s", "ssd_bytes", "fed_bytes", "written_bytes")
_TIER_STYLES = {"ram": "green", "ssd": "cyan", "shared": "blue", "origin": "yellow"}
_PLAN_STATES = ("following", "waiting", "dormant", "done")  # the most interesting first
_BLOCK_LEVELS, _ASCII_LEVELS = " ▁▂▃▄▅▆▇█", " _.-=+*#"


def _series() -> deque[float]:
    return deque(maxlen=_HISTORY_SAMPLES)


class History:
    """The latest status, each counter's recent rates per second, and each plan's recent lead."""

    def __init__(self, status: Status) -> None:
        self.status = status
        self.trouble = ""  # why the latest status is older than it should be
        self.series: dict[str, deque[float]] = defaultdict(_series)
        self.leads: dict[int, deque[float]] = {}

    def add(self, status: Status) -> None:
        before, self.status, self.trouble = self.status, status, ""
        elapsed_s = status["uptime_s"] - before["uptime_s"]
        if elapsed_s > 0:  # else it was mounted anew, and counts from zero
            earlier = _counters(before)
            for key, count in _counters(status).items():
                self.series[key].append(max(0, count - earlier[key]) / elapsed_s)
        self.leads = {p["id"]: self.leads.get(p["id"], _series()) for p in status["plans"]}
        for plan in status["plans"]:
            self.leads[plan["id"]].append(plan["stored_ahead"])

    def rates(self) -> dict[str, float]:
        return {key: (self.series[key] or [0.0])[-1] for key in _counters(self.status)}


def _counters(status: Status) -> dict[str, float]:
    opens = {f"{tier}_opens": count for tier, count in status["opens_by_tier"].items()}
    asked = {f"{tier}_asked_bytes": n for tier, n in status.get("bytes_by_tier", {}).items()}
    return opens | asked | {key: status[key] for key in _COUNTERS}


def graph(values: Sequence[float], columns: int, levels: str, ceiling: float = 0) -> str:
    """The latest values, a column each. Only zero is blank; `ceiling` or the peak is full."""
    shown = list(values)[-columns:] if columns > 0 else []
    peak = max([ceiling, *shown]) or 1
    return "".join(levels[math.ceil(value / peak * (len(levels) - 1))] for value in shown)


def draw(history: History, columns: int, rows: int | None, ascii_only: bool) -> Text:
    """The whole view. If there are too few `rows`, plans and rates give way; warnings never do."""
    painter = _Painter(history, columns, ascii_only)
    top, notes = [*painter.summary(), *painter.traffic()], list(painter.notes())
    room = len(history.status["plans"]) if rows is None else rows - len(top) - len(notes) - 2
    lines = [*top, *painter.plans(room)][: None if rows is None else max(rows - len(notes), 0)]
    return Text("\n", no_wrap=True, overflow="crop").join([*lines, *notes])


class _Painter:
    def __init__(self, history: History, columns: int, ascii_only: bool) -> None:
        self._history = history
        self._status = history.status
        self._columns = columns
        self._ascii_only = ascii_only
        self._levels = _ASCII_LEVELS if ascii_only else _BLOCK_LEVELS
        self._graph_columns = columns - _LABEL_COLUMNS - _VALUE_COLUMNS - 2

    def summary(self) -> Iterator[Text]:
        status = self._status
        uptime = f"  up {format_duration(status['uptime_s'])}"
        heading = self._fit(describe.heading(status), self._columns - len(uptime))
        yield Text.assemble((heading, "bold"), uptime)
        used, limit = status["used_bytes"], status["limit_bytes"]
        figures = f" {format_size(used)} of {format_size(limit)}"
        width = max(0, self._columns - _LABEL_COLUMNS - len(figures) - 2)
        filled = round(width * min(1, used / max(1, limit)))
        bar = (self._levels[-1] * filled).ljust(width)
        yield Text.assemble("Cache".ljust(_LABEL_COLUMNS), "[", (bar, "cyan"), "]", figures)
        yield Text("Look-ahead".ljust(_LABEL_COLUMNS) + describe.look_ahead(status))

    def traffic(self) -> Iterator[Text]:
        rates, series = self._history.rates(), self._history.series
        tiers = describe.tiers_of(self._status)
        total = sum(rates[f"{tier}_opens"] for tier in tiers)
        # One scale for all tiers, so that their graphs can be compared.
        recent = (list(series[f"{tier}_opens"])[-self._graph_columns :] for tier in tiers)
        peak = max((rate for values in recent for rate in values), default=0)
        yield Text()
        yield Text(f"{'Opens':{_LABEL_COLUMNS}}{f'{total:,.0f}/s':>{_VALUE_COLUMNS}}", "bold")
        for tier, name in tiers.items():
            rate = rates[f"{tier}_opens"]
            value = f"{rate / (total or 1):4.0%} {f'{rate:,.0f}/s':>10}"
            yield self._row(f"  {name}", value, f"{tier}_opens", _TIER_STYLES[tier], peak)
        asked = {name: rates.get(f"{tier}_asked_bytes", 0) for tier, name in tiers.items()}
        total = sum(asked.values())
        shares = ", ".join(f"{rate / (total or 1):.0%} {name}" for name, rate in asked.items())
        heading = f"{'Asked for':{_LABEL_COLUMNS}}{f'{format_size(total)}/s':>{_VALUE_COLUMNS}}"
        yield Text.assemble((heading, "bold"), f"  {shares}"[: max(self._graph_columns, 0)])
        for label, key, tier in (
            ("Fed to RAM", "fed_bytes", "ram"),
            ("SSD reads", "ssd_bytes", "ssd"),
            ("Origin reads", "origin_bytes", "origin"),
            ("Origin writes", "written_bytes", "origin"),
        ):
            yield self._row(label, f"{format_size(rates[key])}/s", key, _TIER_STYLES[tier])
        # Seconds waited per second are readers waiting. Less than one should not look alarming.
        waiting = f"{rates['origin_wait_s']:.2f} readers"
        yield self._row("Origin wait", waiting, "origin_wait_s", "red", ceiling=1)

    def plans(self, room: int) -> Iterator[Text]:
        plans = sorted(self._status["plans"], key=lambda plan: _PLAN_STATES.index(plan["state"]))
        if not plans or room < 1:
            return
        shown = plans if len(plans) <= room else plans[: room - 1]
        spare = max(0, self._columns - _PLAN_FIGURE_COLUMNS)
        name_columns = min(_MAX_PLAN_NAME_COLUMNS, spare * 3 // 5)
        yield Text()
        titles = _plan_figures("state", "read", "right", "in RAM", "lead")
        yield Text("Plan".ljust(name_columns) + titles, "bold")
        for plan in shown:
            figures = _plan_figures(
                plan["state"],
                f"{plan['position'] / max(1, plan['files']):.0%}",
                "-" if plan["accuracy"] is None else f"{plan['accuracy']:.0%}",
                f"{plan['fed_ahead']:,}",
                f"{plan['stored_ahead']:,}",
            )
            leads = self._history.leads.get(plan["id"], ())
            lead = graph(leads, spare - name_columns - 2, self._levels)
            yield Text.assemble(
                self._fit(plan["name"], name_columns), figures, "  ", (lead, "cyan")
            )
        if len(shown) < len(plans):
            yield Text(f"and {len(plans) - len(shown)} more; `cachefs status` lists them")

    def notes(self) -> Iterator[Text]:
        status = self._status
        shared, errors = status["shared"], describe.errors(status)
        notes = [
            self._history.trouble,
            *status["warnings"],
            *describe.bottleneck(status),
            f"the shared cache is {shared['state']}" if shared and shared["state"] != "up" else "",
            errors and f"errors: {errors}",
        ]
        if any(notes):
            yield Text()
        for note in notes:
            lines = textwrap.wrap(self._plain(note), max(1, self._columns - 2))
            for number, line in enumerate(lines):
                yield Text(("  " if number else "! ") + line, "yellow")

    def _row(self, label: str, value: str, key: str, style: str, ceiling: float = 0) -> Text:
        drawn = graph(self._history.series[key], self._graph_columns, self._levels, ceiling)
        return Text.assemble(f"{label:{_LABEL_COLUMNS}}{value:>{_VALUE_COLUMNS}}  ", (drawn, style))

    def _plain(self, text: str) -> str:
        text = printable(text)
        return text.encode("ascii", "backslashreplace").decode() if self._ascii_only else text

    def _fit(self, name: str, columns: int) -> str:
        """`name` in exactly `columns` cells. Its end is kept, which is where paths differ."""
        text = self._plain(name)
        if cell_len(text) > columns:
            text = text[-max(1, columns) :]
            while text and cell_len(text) > columns - 2:
                text = text[1:]
            text = ".." + text
        return set_cell_size(text, max(0, columns))


def _plan_figures(state: str, read: str, right: str, fed: str, lead: str) -> str:
    return f" {state:9} {read:>4} {right:>5} {fed:>7} {lead:>10}"
