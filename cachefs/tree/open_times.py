"""Since when each file has been open, as far as a look at the trail now and then can tell."""

from __future__ import annotations

import threading
import time

import numpy as np

from cachefs.state.board import TrailReader
from cachefs.state.mount import MountState

_LOOK_S = 0.25


class OpenTimes:
    def __init__(self, state: MountState) -> None:
        self._tables, self._trail = state.tables, TrailReader(state.board)
        self._lock = threading.Lock()
        self._since: dict[int, float] = {}  # by node, on the monotonic clock

    def look_when_due(self) -> None:
        """The thread's step."""
        time.sleep(_LOOK_S)
        self._look()

    def open_for_s(self, node: int) -> float:
        """For how long somebody has had it open without a break."""
        self._look()
        return time.monotonic() - self._since.get(node, 0.0)

    def _look(self) -> None:
        with self._lock:
            events = self._trail.take()
            if self._since:
                nodes = np.fromiter(self._since, int)
                for node in nodes[~self._tables.are_open(nodes)].tolist():
                    del self._since[node]
            if len(events):
                opens = events[(events["block"] == 0) & self._tables.are_open(events["node"])]
                for node, at in zip(opens["node"].tolist(), opens["time"].tolist(), strict=True):
                    self._since.setdefault(node, at)
