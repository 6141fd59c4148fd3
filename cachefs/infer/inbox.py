"""The opens that the finder has yet to take. Any thread may `note`; one thread waits and takes."""

from __future__ import annotations

import threading
from collections import deque

import numpy as np

from cachefs.infer.trails import OPEN_DTYPE
from cachefs.state.tables import Tables

_MOST_BATCHES = 1024


class Inbox:
    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._batches: deque[np.ndarray] = deque(maxlen=_MOST_BATCHES)
        self._strays = 0
        self._wake = threading.Event()
        self._wakes_for_any = False

    def note(self, events: np.ndarray, predicted: np.ndarray) -> None:
        """Opens from the trail, under `usage.lock`."""
        opens = np.empty(len(events), OPEN_DTYPE)
        opens["entry"] = np.asarray(self._tables.node_entry)[events["node"]]
        opens["thread"], opens["uid"], opens["predicted"] = events["pid"], events["uid"], predicted
        self._batches.append(opens)
        self._strays += len(opens) - int(predicted.sum())
        if self._wakes_for_any or not predicted.all():
            self._wake.set()

    def wait_for_strays(self, count: int) -> None:
        self._strays = 0
        while self._strays < count:
            self._wake.wait()
            self._wake.clear()
        self._wake.set()  # they are the first news

    def take(self, patience_s: float, any_open: bool) -> np.ndarray:
        """Returns early at an open that no plan predicted, or at `any_open`."""
        self._wakes_for_any = any_open
        self._wake.wait(patience_s)
        self._wakes_for_any = False
        self._wake.clear()
        batches = [self._batches.popleft() for _ in range(len(self._batches))]
        return np.concatenate([np.zeros(0, OPEN_DTYPE), *batches])
