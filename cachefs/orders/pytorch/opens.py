"""Finds the sample that each real open belongs to, by who opened it and when. Does no I/O."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from cachefs.orders.pytorch.reads import ReadLog

KEPT_S = 120.0  # a batch that takes longer than this teaches nothing
MOST_OPENS = 500_000  # that no batch has claimed


class Claim(NamedTuple):
    places: list[bytes]
    samples: list[tuple[int, list[bytes]]]  # each index with its own; empty if that is unsure


class OpenLog:
    def __init__(self) -> None:
        self._opens: defaultdict[int, list[tuple[float, bytes]]] = defaultdict(list)
        self._complete_since = 0.0
        self._pruned_at = 0.0
        self._count = 0
        self.reads = ReadLog()

    def add(self, threads: list[int], times: list[float], places: Iterable[bytes]) -> None:
        for thread, time, place in zip(threads, times, places, strict=True):
            self._opens[thread].append((time, place))
        self._count += len(times)
        if self._count > MOST_OPENS:
            kept = sorted(time for opens in self._opens.values() for time, _ in opens)
            self._forget(kept[len(kept) // 2] + 1e-9)

    def note_gap(self, until: float) -> None:
        """Opens before `until` may be missing."""
        self._complete_since = max(self._complete_since, until)

    def prune(self, now: float) -> None:
        """Forget old opens that no batch claimed, such as other programs'."""
        if now - self._pruned_at < KEPT_S / 4:
            return
        self._pruned_at = now
        self._forget(now - KEPT_S)

    def _forget(self, until: float) -> None:
        self.note_gap(until)
        for thread, opens in list(self._opens.items()):
            opens[:] = [entry for entry in opens if entry[0] >= until]
            if not opens:
                del self._opens[thread]
        self._count = sum(map(len, self._opens.values()))

    def claim(self, fetch: dict[str, Any]) -> Claim:
        """The opens of a `fetch` event."""
        start, end, indices = fetch["start"] / 1e9, fetch["end"] / 1e9, fetch["indices"]
        opens = []
        for log in filter(None, map(self._opens.get, fetch["threads"])):
            log.sort(key=_time)  # it may come from several mounts
            first, last = (bisect.bisect(log, time, key=_time) for time in (start, end))
            opens += log[first:last]
            del log[:last]
            self._count -= last
        opens.sort(key=_time)
        places = [place for _, place in opens]
        if start < self._complete_since or not indices:
            return Claim(places, [])
        if len(fetch["stamps"]) == len(indices):
            starts = [bisect.bisect(opens, stamp / 1e9, key=_time) for stamp in fetch["stamps"]]
        elif len(opens) % len(indices) == 0:
            starts = [n * len(opens) // len(indices) for n in range(len(indices))]
        else:
            return Claim(places, [])
        ends = [*starts[1:], len(places)]
        samples = [
            (index, list(dict.fromkeys(places[begin:stop])))
            for index, begin, stop in zip(indices, starts, ends, strict=True)
        ]
        return Claim(places, samples)


def _time(entry: tuple[float, bytes]) -> float:
    return entry[0]
