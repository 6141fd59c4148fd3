"""Since when each file has been open, as far as a look at the trail now and then can tell.

The trail has every open but no close, so closes show only in a file's count at the next look.
"""

from __future__ import annotations

import math
import threading
import time
from collections import deque

import numpy as np

from cachefs.state.board import TrailReader
from cachefs.state.mount import MountState

_LOOK_S = 0.25
_MOST_STEPS = 64


class _History:
    __slots__ = ("first_open", "last_open", "steps")

    def __init__(self, first_open: float) -> None:
        self.first_open = self.last_open = first_open
        # From each moment on, at most so many had the file open.
        self.steps = deque([(-math.inf, 0)], _MOST_STEPS)

    @property
    def most(self) -> int:
        return self.steps[-1][1]

    def fewest_since(self, moment: float) -> int:
        fewest = self.most
        for at, most in reversed(self.steps):
            fewest = min(fewest, most)
            if at <= moment:
                break
        return fewest


class OpenTimes:
    def __init__(self, state: MountState) -> None:
        self._tables, self._trail = state.tables, TrailReader(state.board)
        self._lock = threading.Lock()
        self._histories: dict[int, _History] = {}  # by node

    def look_when_due(self) -> None:
        """The thread's step."""
        time.sleep(_LOOK_S)
        with self._lock:
            self._look()

    def opened_since(self, node: int, moment: float) -> int:
        """At least so many of those who have it open now came after `moment`.

        A close with an open right after it goes unseen.
        """
        with self._lock:
            self._look()
            history = self._histories.get(node)
            if not history or history.last_open <= moment:
                return 0
            earlier = history.fewest_since(moment) if history.first_open <= moment else 0
            return self._tables.open_count(node) - earlier

    def last_opened_s_ago(self, node: int) -> float:
        with self._lock:
            self._look()
            history = self._histories.get(node)
            return time.monotonic() - history.last_open if history else math.inf

    def _look(self) -> None:
        tables, histories, events = self._tables, self._histories, self._trail.take()
        if histories:
            nodes = np.fromiter(histories, int)
            for node in nodes[~tables.are_open(nodes)].tolist():
                del histories[node]
        if len(events):
            is_open = (events["block"] == 0) & (events["length"] == 0)
            opens = events[is_open & tables.are_open(events["node"])]
            for node, at in zip(opens["node"].tolist(), opens["time"].tolist(), strict=True):
                history = histories.get(node) or histories.setdefault(node, _History(at))
                history.last_open = at
                history.steps.append((at, history.most + 1))
        now = time.monotonic()
        for node, history in histories.items():
            if history.most > 1 and (count := tables.open_count(node)) < history.most:
                history.steps.append((now, count))
