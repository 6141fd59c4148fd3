"""What the daemon's processes tell each other: counters, flags, and a trail of what was read.

Whatever several processes write comes in *lanes*, one for each, so no write needs a lock.
"""

from __future__ import annotations

import enum
import os
import select
import struct
from time import monotonic

import numpy as np

from cachefs.state.memory import Arena

KEEPER_LANE, FEEDER_LANE, FIRST_SERVER_LANE = 0, 1, 2


class Count(enum.IntEnum):
    RAM_OPENS = 0
    SSD_OPENS = enum.auto()
    SHARED_OPENS = enum.auto()
    ORIGIN_OPENS = enum.auto()
    SSD_BYTES = enum.auto()
    FED_BYTES = enum.auto()
    FED_BUT_DROPPED = enum.auto()
    ORIGIN_BYTES = enum.auto()
    ORIGIN_CALLS = enum.auto()
    ORIGIN_WAIT_US = enum.auto()
    WRITTEN_BYTES = enum.auto()
    EVICTED_BYTES = enum.auto()
    SHARED_HITS = enum.auto()
    SHARED_MISSES = enum.auto()
    SHARED_READ_BYTES = enum.auto()
    SHARED_OFFERED_BYTES = enum.auto()
    SHARED_ERRORS = enum.auto()
    ORIGIN_ERRORS = enum.auto()
    CHECKSUM_ERRORS = enum.auto()
    STORE_ERRORS = enum.auto()
    INTERNAL_ERRORS = enum.auto()


class Flag(enum.IntEnum):
    LOADED = 0  # the tables hold what the store had
    IN_METADATA = enum.auto()  # the keeper is inside LMDB's metadata environment
    METADATA_CRASHED = enum.auto()  # and the last one crashed there
    MUTATED = enum.auto()  # something was changed through this mount
    LAST_SEGMENT = enum.auto()
    FEEDING = enum.auto()  # the node whose pages the feeder is storing
    TRAIL_UNWATCHED = enum.auto()  # the keeper sleeps until `trail_bell` rings
    RESTARTS = enum.auto()
    PAGES_DROPPED = enum.auto()  # a file that had been fed, however long ago, had to be read
    LONE_THREAD = enum.auto()  # the thread that opened last
    LONE_OPENS = enum.auto()  # and how many opens in a row were its own
    COMPANION_BEATS = enum.auto()  # counts up while the companion keeps up with that thread
    OTHERS_UNTIL_MS = enum.auto()  # another thread has just made a request, and may make more


# `block` is 0 for an open, else the row of a larger file's block that was read.
EVENT = struct.Struct("<IIIId")
EVENT_DTYPE = np.dtype(
    [("node", "<u4"), ("block", "<u4"), ("pid", "<u4"), ("uid", "<u4"), ("time", "<f8")]
)
TRAIL_EVENTS = 1 << 15  # a second's worth for a busy server
_TRAIL_UNWATCHED = int(Flag.TRAIL_UNWATCHED)
_MOST_WATCHES = 1 << 24
_PRIMED_AT_ONCE = 64


class Bell:
    """Wakes a thread of another process. Rings that nobody has heard yet count as one."""

    def __init__(self) -> None:
        self._fd = os.eventfd(0, os.EFD_NONBLOCK)

    def ring(self) -> None:
        os.eventfd_write(self._fd, 1)

    def wait(self, timeout_s: float | None = None) -> None:
        poller = select.poll()
        poller.register(self._fd, select.POLLIN)
        if poller.poll(None if timeout_s is None else timeout_s * 1000):
            os.eventfd_read(self._fd)


class Board:
    def __init__(self, lanes: int) -> None:
        arena = Arena(lanes * (TRAIL_EVENTS * EVENT.size + (1 << 18)) + 5 * _MOST_WATCHES)
        self.counters = [arena.column("q", len(Count)) for _ in range(lanes)]
        self.flags = arena.column("q", len(Flag))
        self.pids = arena.column("q", lanes)
        self.trails = [arena.column("B", TRAIL_EVENTS * EVENT.size) for _ in range(lanes)]
        self.trail_ends = [arena.column("q", 1) for _ in range(lanes)]
        self.watched_folders = arena.column("I", _MOST_WATCHES)  # inotify's number -> entry
        self.priming = arena.column("I", 2 + _PRIMED_AT_ONCE)  # a count, then entries
        self.trail_bell, self.invalidation_bell = Bell(), Bell()
        self.server_bells = [Bell() for _ in range(FIRST_SERVER_LANE, lanes)]
        self.feed_out, self.feed_in = os.pipe()  # entries for the feeder, four bytes each
        os.set_blocking(self.feed_in, False)

    def count(self, counter: Count, amount: int = 1) -> None:
        """Add to one of the keeper's counters."""
        self.counters[KEEPER_LANE][counter] += amount

    def total(self, counter: Count) -> int:
        return sum(lane[counter] for lane in self.counters)


class TrailWriter:
    def __init__(self, board: Board, lane: int) -> None:
        self._events, self._end = board.trails[lane], board.trail_ends[lane]
        self._flags, self._bell = board.flags, board.trail_bell

    def note(self, node: int, block: int, pid: int, uid: int) -> None:
        """Leave a trail of an open (`block` 0) or a read, for the policy and the plans."""
        end = self._end[0]
        place = end % TRAIL_EVENTS * EVENT.size
        EVENT.pack_into(self._events, place, node, block, pid, uid, monotonic())
        self._end[0] = end + 1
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
        for lane, trail in enumerate(self._board.trails):
            start, end = self._places[lane], self._board.trail_ends[lane][0]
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
