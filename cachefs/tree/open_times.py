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
        self._times: dict[int, tuple[float, float]] = {}  # by node: its first and its last open

    def look_when_due(self) -> None:
        """The thread's step."""
        time.sleep(_LOOK_S)
        self._look()

    def open_for_s(self, node: int) -> float:
        """For how long it has been open. A close with an open right after it goes unseen."""
        self._look()
        return time.monotonic() - self._times.get(node, (0.0, 0.0))[0]

    def last_opened_s_ago(self, node: int) -> float:
        self._look()
        return time.monotonic() - self._times.get(node, (0.0, 0.0))[1]

    def _look(self) -> None:
        with self._lock:
            events = self._trail.take()
            if self._times:
                nodes = np.fromiter(self._times, int)
                for node in nodes[~self._tables.are_open(nodes)].tolist():
                    del self._times[node]
            if len(events):
                opens = events[(events["block"] == 0) & self._tables.are_open(events["node"])]
                for node, at in zip(opens["node"].tolist(), opens["time"].tolist(), strict=True):
                    self._times[node] = self._times.get(node, (at,))[0], at
