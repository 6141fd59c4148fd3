"""Remembers this mount's own recent changes, which inotify reports like anybody else's."""

from __future__ import annotations

import math
import threading
import time

# How long a busy machine may take to report our own change through inotify. Another's change in
# that time still shows by its timestamps, whereas ours taken for another's would cost a comparison.
_ECHO_S = 5.0
_MOST_NODES = 4096


class RecentNodes:
    def __init__(self, for_s: float) -> None:
        self._for_s = for_s
        self._lock = threading.Lock()
        self._noted_at: dict[int, float] = {}  # oldest first

    def add(self, node: int) -> None:
        with self._lock:
            self._noted_at.pop(node, None)
            self._noted_at[node] = time.monotonic()
            if len(self._noted_at) > _MOST_NODES:
                del self._noted_at[next(iter(self._noted_at))]

    def s_ago(self, node: int) -> float:
        return time.monotonic() - self._noted_at.get(node, -math.inf)

    def __contains__(self, node: int) -> bool:
        return node in self._noted_at and self.s_ago(node) < self._for_s


class Echoes:
    def __init__(self) -> None:
        self.changed, self.closed = RecentNodes(_ECHO_S), RecentNodes(_ECHO_S)
