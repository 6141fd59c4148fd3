"""What each thread has opened since it last followed a plan, or since its epoch began.

A shuffle is found from its first places, so what counts is where a trail starts: with a new
worker, at the end of a plan, or when files begin to come round again.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from cachefs.plan import sparse

OPEN_DTYPE = np.dtype([("entry", "<u4"), ("thread", "<u4"), ("uid", "<u4"), ("predicted", "?")])

_FEWEST_OPENS, _MOST_OPENS = 4, 1024  # of a trail: to be of use; to be kept
_OPENS_OF_A_PASS = 64  # a shorter trail has begun with this pass over the files
_REOPEN_DISTANCE = 128  # in opens; a file that comes again sooner belongs to the same pass
# A plan may lack a sample's other files, and a list in another order is now and then right by luck.
_PREDICTED_TO_FOLLOW, _VERDICTS = 5, 32
_MOST_TRAILS = 512
_PATIENCE_S = 60.0  # a worker may wait for many slow steps


@dataclass(eq=False, slots=True)
class Trail:
    thread: int
    uid: int
    entries: list[int] = field(default_factory=list)
    predicted: int = 0  # of those
    verdicts: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))  # the thread's latest
    seen_at: float = 0.0
    is_explained: bool = False

    @property
    def is_open_question(self) -> bool:
        is_planned = self.predicted * _VERDICTS > len(self.entries) * _PREDICTED_TO_FOLLOW
        return len(self.entries) >= _FEWEST_OPENS and not is_planned and not self.is_explained


class Trails:
    def __init__(self) -> None:
        self._by_thread: dict[int, Trail] = {}  # oldest first
        self._is_opened = sparse.zeros(0, np.bool_)  # by entry: in this pass
        self._latest: list[int] = []  # the entries of the last few opens

    def unexplained(self) -> list[Trail]:
        """Oldest first."""
        return [trail for trail in self._by_thread.values() if trail.is_open_question]

    def take(self, opens: np.ndarray, now: float) -> None:
        if len(opens):
            turn = self._new_pass(opens["entry"])
            self._extend(opens[:turn], now)
            if turn < len(opens):
                self._keep(
                    [t for t in self._by_thread.values() if len(t.entries) < _OPENS_OF_A_PASS]
                )
                self._extend(opens[turn:], now)
        recent = [t for t in self._by_thread.values() if now - t.seen_at < _PATIENCE_S]
        self._keep(recent[-_MOST_TRAILS:])

    def _keep(self, trails: list[Trail]) -> None:
        self._by_thread = {trail.thread: trail for trail in trails}

    def _new_pass(self, entries: np.ndarray) -> int:
        """Where among these opens the files start to come again; their number if they do not."""
        if entries.max() >= len(self._is_opened):
            self._is_opened = sparse.lengthened(self._is_opened, int(entries.max()) + 1)
        files, firsts = np.unique(entries, return_index=True)
        last_at = {entry: at for at, entry in enumerate(self._latest, -len(self._latest))}
        again = (
            at
            for at in np.sort(firsts[self._is_opened[files]]).tolist()
            if at - last_at.get(int(entries[at]), -math.inf) > _REOPEN_DISTANCE
        )
        turn = next(again, len(entries))
        if turn < len(entries):
            self._is_opened[:] = False
        self._is_opened[entries[turn % len(entries) :]] = True
        self._latest = (self._latest + entries[-_REOPEN_DISTANCE:].tolist())[-_REOPEN_DISTANCE:]
        return turn

    def _extend(self, opens: np.ndarray, now: float) -> None:
        opens = opens[np.argsort(opens["thread"], kind="stable")]
        threads, starts = np.unique(opens["thread"], return_index=True)
        for thread, own in zip(threads.tolist(), np.split(opens, starts[1:]), strict=False):
            trail = self._by_thread.get(thread) or Trail(thread, int(own["uid"][0]))
            verdicts = np.append(trail.verdicts, own["predicted"])
            if own["predicted"].any():
                end = int(np.flatnonzero(verdicts)[-1]) + 1
                if verdicts[:end][-_VERDICTS:].sum() >= _PREDICTED_TO_FOLLOW:
                    own = own[end - len(trail.verdicts) :]
                    trail = Trail(thread, trail.uid)
                    self._by_thread.pop(thread, None)
            kept = own[: _MOST_OPENS - len(trail.entries)]
            trail.entries += kept["entry"].tolist()
            trail.predicted += int(kept["predicted"].sum())
            trail.verdicts, trail.seen_at = verdicts[-_VERDICTS:], now
            self._by_thread[thread] = trail
