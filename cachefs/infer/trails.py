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
        self._latest = np.zeros(0, np.uint32)  # the entries of the last few opens

    def unexplained(self) -> list[Trail]:
        """Oldest first."""
        return [trail for trail in self._by_thread.values() if trail.is_open_question]

    def take(self, opens: np.ndarray, now: float) -> None:
        if len(opens):
            first, *later = np.split(opens, self._new_passes(opens["entry"]))
            self._extend(first, now)
            for of_a_pass in later:
                self._keep(
                    [t for t in self._by_thread.values() if len(t.entries) < _OPENS_OF_A_PASS]
                )
                self._extend(of_a_pass, now)
        recent = [t for t in self._by_thread.values() if now - t.seen_at < _PATIENCE_S]
        self._keep(recent[-_MOST_TRAILS:])

    def _keep(self, trails: list[Trail]) -> None:
        self._by_thread = {trail.thread: trail for trail in trails}

    def _new_passes(self, entries: np.ndarray) -> list[int]:
        """Where among these opens the files start to come again, however opens are batched."""
        if entries.max() >= len(self._is_opened):
            self._is_opened = sparse.lengthened(self._is_opened, int(entries.max()) + 1)
        opens = np.append(self._latest, entries)
        before = _previous_places(opens)[len(self._latest) :] - len(self._latest)
        is_far = np.arange(len(entries)) - before > _REOPEN_DISTANCE
        turns: list[int] = []
        for at in np.flatnonzero(is_far & (self._is_opened[entries] | (before >= 0))).tolist():
            if not turns or before[at] >= turns[-1]:
                turns.append(at)
        if turns:
            self._is_opened[:] = False
        self._is_opened[entries[max(turns, default=0) :]] = True
        self._latest = opens[-_REOPEN_DISTANCE:]
        return turns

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


def _previous_places(entries: np.ndarray) -> np.ndarray:
    """For each, where the same one last came before it; minus infinity if it did not."""
    order = np.argsort(entries, kind="stable")
    is_repeat = np.diff(entries[order]) == 0
    places = np.full(len(entries), -math.inf)
    places[order[1:][is_repeat]] = order[:-1][is_repeat]
    return places
