"""Finds the sample that each read of a large file belongs to, by who read and when. Does no I/O.

These are the kernel's reads, not the script's: they lack what the page cache had, and include what
the kernel read ahead or around.
"""

from __future__ import annotations

import bisect
import os
from collections import defaultdict
from itertools import pairwise
from operator import attrgetter
from typing import Any, NamedTuple

from cachefs.orders.announce import place_of

PAGE_BYTES = 4096

_MOST_READS = 1 << 17  # that no batch has claimed, such as other programs'
_MOST_EDGES = 1 << 19

_time = attrgetter("time")


class Read(NamedTuple):
    time: float
    place: bytes
    file_bytes: int
    start: int  # in pages
    stop: int
    # An edge that meets an earlier read may only be where the page cache's holdings begin.
    is_start_own: bool
    is_stop_own: bool


class Batch(NamedTuple):
    samples: list[list[Read]]  # for each index
    rest: list[Read]  # made for all at once, or when views of a map were copied into the batch


class ReadLog:
    def __init__(self) -> None:
        self._reads: defaultdict[int, list[Read]] = defaultdict(list)
        self._count = 0
        self._starts: set[int] = set()
        self._stops: set[int] = set()

    def add(self, mount: int, told: dict[str, Any]) -> None:
        """The `reads` of the mount's answer to `opens.read`."""
        if self._count > _MOST_READS:
            self._reads.clear()
            self._count = 0
        if len(self._starts) > _MOST_EDGES:
            self._starts, self._stops = set(), set()
        places = [place_of(mount, os.fsencode(path)) for path in told["paths"]]
        columns = (told[key] for key in ("files", "pids", "times", "offsets", "lengths"))
        for file, thread, time, offset, length in zip(*columns, strict=True):
            place, start, stop = (
                places[file],
                offset // PAGE_BYTES,
                -(-(offset + length) // PAGE_BYTES),
            )
            first, last = hash(place) + start, hash(place) + stop
            edges = first not in self._stops, last not in self._starts
            self._reads[thread].append(Read(time, place, told["sizes"][file], start, stop, *edges))
            self._starts.add(first)
            self._stops.add(last)
        self._count += len(told["files"])

    def claim(self, fetch: dict[str, Any]) -> Batch | None:
        """The reads of a `fetch` event, if it has any."""
        reads: list[Read] = []
        for log in filter(None, map(self._reads.get, fetch["threads"])):
            log.sort(key=_time)  # it may come from several mounts
            first, last = (
                bisect.bisect(log, fetch[key] / 1e9, key=_time) for key in ("start", "end")
            )
            reads += log[first:last]
            del log[:last]
            self._count -= last
        if not reads or not fetch["indices"]:
            return None
        reads.sort(key=_time)
        if len(fetch["indices"]) == 1:
            return Batch([reads], [])
        if len(fetch["stamps"]) != len(fetch["indices"]):
            return Batch([], reads)
        stamps = [*fetch["stamps"], fetch.get("taken") or fetch["end"]]
        cuts = [bisect.bisect(reads, stamp / 1e9, key=_time) for stamp in stamps]
        return Batch([reads[a:b] for a, b in pairwise(cuts)], reads[cuts[-1] :])
