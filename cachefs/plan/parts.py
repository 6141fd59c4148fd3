"""Which bytes of its file each position of a plan names, and which positions name given bytes.

Only a plan that lists some part of a file has this. Look-ups go by *keys*: a file's number and a
page of it, as one integer, since the kernel reads whole pages.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

PAGE_BYTES = 4096

_LAST_PAGE = 0xFFFFFFFF
_MOST_OVERLAPS = 32  # that are looked at, for one read or one block
_FADE = 0.99  # for each position passed
_POSITIONS_TO_JUDGE, _MOST_POSITIONS_COUNTED = 32, 256


class Read(NamedTuple):
    """From one key up to another."""

    start: int
    stop: int

    @property
    def file(self) -> int:
        return self.start >> 32


def keys_of(files: np.ndarray, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where the pages that hold these rows of (offset, length) start and stop."""
    high, spans = files.astype(np.uint64) << 32, spans.astype(np.uint64, copy=False)
    starts, stops = spans[:, 0], spans[:, 0] + spans[:, 1] + (PAGE_BYTES - 1)
    return (
        high | np.minimum(starts // PAGE_BYTES, _LAST_PAGE),
        high | np.minimum(stops // PAGE_BYTES, _LAST_PAGE),
    )


class _Index(NamedTuple):
    """The parts, in the order of their starts."""

    starts: np.ndarray
    stops: np.ndarray
    furthest: np.ndarray  # the greatest stop so far, as one part may lie inside another
    positions: np.ndarray
    files: frozenset[int]


class Parts:
    def __init__(self, whole_files: int) -> None:
        """The plan has that many positions so far."""
        # A row of (offset, length) for each position. With no length, it is the whole file.
        self.spans = self._room = np.zeros((whole_files, 2), np.uint64)
        self.reindex(np.zeros(0, np.uint32))
        self.start_over(0)

    def extend(self, spans: np.ndarray) -> None:
        start, stop = len(self.spans), len(self.spans) + len(spans)
        if stop > len(self._room):
            spare = max(stop, len(self._room) * 3 // 2) - start
            self._room = np.append(self.spans, np.zeros((spare, 2), np.uint64), axis=0)
        self._room[start:stop] = spans
        self.spans = self._room[:stop]

    def reindex(self, files: np.ndarray) -> None:
        positions = np.flatnonzero(self.spans[: len(files), 1]).astype(np.uint32)
        starts, stops = keys_of(files[positions], self.spans[positions])
        order = np.argsort(starts, kind="stable")
        starts, stops = starts[order], stops[order]
        listed = frozenset(np.unique(starts >> 32).tolist())
        self._index = _Index(starts, stops, np.maximum.accumulate(stops), positions[order], listed)

    @property
    def files(self) -> frozenset[int]:
        return self._index.files

    def position_of(self, read: Read, near: int) -> int:
        """Of the parts that were read, the first from position `near` on, or else any. Or -1."""
        index, (start, stop) = self._index, read
        if stop - start > 2:  # its outer pages belong to the neighbours too
            start, stop = start + 1, stop - 1
        last = bisect_left(index.starts.data, stop)
        first = max(bisect_right(index.furthest.data, start, 0, last), last - _MOST_OVERLAPS)
        stops, positions = index.stops.data, index.positions.data
        found = (positions[place] for place in range(first, last) if stops[place] > start)
        return min(found, key=lambda position: (position < near, position), default=-1)

    def first_in(
        self,
        starts: np.ndarray,
        stops: np.ndarray,
        is_due: Callable[[np.ndarray], np.ndarray],
        soon: float,
    ) -> np.ndarray:
        """For each block, given by its keys, the first due position that needs it, or infinity.

        Before position `soon`, a page is enough. Later it is not worth keeping a block for the one
        page that it shares with its neighbour.
        """
        index, found = self._index, np.full(len(starts), np.inf)
        lasts = np.searchsorted(index.starts, stops)
        counts = np.clip(
            lasts - np.searchsorted(index.furthest, starts, "right"), 0, _MOST_OVERLAPS
        )
        blocks = np.repeat(np.arange(len(starts)), counts)
        places = np.repeat(lasts - np.cumsum(counts), counts) + np.arange(len(blocks))
        ours = index.starts[places].astype(np.int64), index.stops[places].astype(np.int64)
        theirs = starts[blocks].astype(np.int64), stops[blocks].astype(np.int64)
        shared = np.minimum(ours[1], theirs[1]) - np.maximum(ours[0], theirs[0])
        positions = index.positions[places]
        is_small = np.minimum(ours[1] - ours[0], theirs[1] - theirs[0]) <= 2
        needs = (shared > np.where(is_small | (positions < soon), 0, 1)) & is_due(positions)
        np.minimum.at(found, blocks[needs], positions[needs].astype(float))
        return found

    # How much of them the kernel asks for. The rest it still has in RAM.

    def start_over(self, position: int) -> None:
        self._first = position
        self._asked_pages = self._passed_pages = 0.0
        self._passed = 0

    def note_asked(self, read: Read) -> None:
        self._asked_pages += read.stop - read.start

    def note_passed(self, start: int, stop: int) -> None:
        spans = self.spans[max(start, self._first, stop - _MOST_POSITIONS_COUNTED) : stop]
        spans = spans[spans[:, 1] != 0]
        starts, stops = keys_of(np.zeros(len(spans), np.uint32), spans)
        fade = _FADE ** len(spans)
        self._passed_pages = (self._passed_pages + int((stops - starts).sum())) * fade
        self._asked_pages *= fade
        self._passed += len(spans)

    @property
    def asked_share(self) -> float:
        is_known = self._passed >= _POSITIONS_TO_JUDGE and self._passed_pages
        return self._asked_pages / self._passed_pages if is_known else 1.0
