"""What the daemon's processes tell each other: counters, flags, and a trail of what was read.

Whatever several processes write comes in *lanes*, one for each, so no write needs a lock.
"""

from __future__ import annotations

import os
import select
import struct
from operator import itemgetter
from time import monotonic

import numpy as np

from cachefs.state.columns import BOARD, TRAIL_EVENTS, Count, Flag
from cachefs.state.memory import allocate
from cachefs.state.ordering import fence

KEEPER_LANE, FEEDER_LANE, FIRST_SERVER_LANE = 0, 1, 2


# With a `length`, the kernel asked for that many bytes of a larger file, from its `page` of 4 KiB.
# With a `block`, that row was read. An event with neither is an open.
EVENT = struct.Struct("<IIIIIId")
EVENT_DTYPE = np.dtype(
    [(name, "<u4") for name in ("node", "block", "pid", "uid", "page", "length")]
    + [("time", "<f8")]
)
PAGE_SHIFT = 12
_TRAIL_UNWATCHED = int(Flag.TRAIL_UNWATCHED)


class Bell:
    """Wakes a thread of another process. Rings that nobody has heard yet count as one."""

    def __init__(self) -> None:
        self._fd = os.eventfd(0, os.EFD_NONBLOCK)

    def fileno(self) -> int:
        return self._fd

    def ring(self) -> None:
        os.eventfd_write(self._fd, 1)

    def wait(self, timeout_s: float | None = None) -> None:
        poller = select.poll()
        poller.register(self._fd, select.POLLIN)
        if poller.poll(None if timeout_s is None else timeout_s * 1000):
            os.eventfd_read(self._fd)


class Board:
    def __init__(self, lanes: int) -> None:
        columns = allocate(BOARD, lanes, {})
        self.counters, self.flags = columns["counters"], columns["flags"]
        self.pids = columns["pids"][:lanes]
        self.trails, self.trail_ends = columns["trails"], columns["trail_ends"]
        self.watched_folders, self.priming = columns["watched_folders"], columns["priming"]
        self.trail_bell, self.invalidation_bell = Bell(), Bell()
        self.feed_out, self.feed_in = os.pipe()  # entries for the feeder, four bytes each
        os.set_blocking(self.feed_in, False)

    def count(self, counter: Count, amount: int = 1) -> None:
        """Add to one of the keeper's counters."""
        self.counters[KEEPER_LANE][counter] += amount

    def total(self, counter: Count) -> int:
        return sum(map(itemgetter(counter), self.counters))


class TrailWriter:
    def __init__(self, board: Board, lane: int) -> None:
        self._events, self._end = board.trails[lane], board.trail_ends[lane]
        self._flags, self._bell = board.flags, board.trail_bell

    def note(
        self, node: int, block: int, pid: int, uid: int, offset: int = 0, length: int = 0
    ) -> None:
        """Leave a trail, for the policy and the plans."""
        end = self._end[0]
        place = end % TRAIL_EVENTS * EVENT.size
        page = offset >> PAGE_SHIFT & 0xFFFFFFFF
        EVENT.pack_into(self._events, place, node, block, pid, uid, page, length, monotonic())
        fence()
        self._end[0] = end + 1
        fence()
        if self._flags[_TRAIL_UNWATCHED]:
            self._flags[_TRAIL_UNWATCHED] = 0
            self._bell.ring()


class TrailReader:
    """Collects every lane's new events, in order of time."""

    def __init__(self, board: Board) -> None:
        self._board = board
        self._places = [end[0] for end in board.trail_ends]
        self.lost = 0

    def take(self) -> np.ndarray:
        pieces = []
        fence()  # after `TRAIL_UNWATCHED` was set
        for lane, trail in enumerate(self._board.trails):
            start, end = self._places[lane], self._board.trail_ends[lane][0]
            fence()
            self._places[lane] = end
            if end - start > TRAIL_EVENTS:
                self.lost += end - start - TRAIL_EVENTS
                start = end - TRAIL_EVENTS
            while start < end:
                first = start % TRAIL_EVENTS
                count = min(end - start, TRAIL_EVENTS - first)
                pieces.append(trail[first * EVENT.size : (first + count) * EVENT.size])
                start += count
        events = np.frombuffer(b"".join(pieces), EVENT_DTYPE)
        return events[np.argsort(events["time"], kind="stable")] if len(pieces) > 1 else events
