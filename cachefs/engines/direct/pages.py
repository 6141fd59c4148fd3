"""Writes stored files into the kernel's page cache. `native/feed.c` does the same, faster.

A store carries no version, so it must be ordered with writes: `Flag.FEEDING` is set before the last
look at the node, and an open or a notice first makes itself known and then waits for that flag to
move.
"""

from __future__ import annotations

from typing import Protocol

import numpy as np

from cachefs.engines.direct import abi, connection
from cachefs.hits.hits import MOST_FED_BYTES, MOST_READ_BYTES, Hits
from cachefs.state.board import FEEDER_LANE
from cachefs.state.columns import BARS_OPEN, FED, QUEUED, Count, Flag
from cachefs.state.mount import MountState
from cachefs.state.ordering import fence
from cachefs.store.batch import MOST_READS, ReadBatch

_FEEDING = int(Flag.FEEDING)


class Pages(Protocol):
    def start_batch(self, nodes: np.ndarray, /) -> int:
        """Begin to read the first few nodes' first records. Returns how many it has dealt with."""

    def finish_batch(self) -> None:
        """Wait for those reads, which `feed` then uses until the next batch is finished."""

    def feed(self, node: int, /) -> None:
        """Raises FileNotFoundError if the kernel does not have the inode."""


class PythonPages:
    def __init__(self, state: MountState, fd: int) -> None:
        self._tables, self._flags, self._fd = state.tables, state.board.flags, fd
        self._counters = state.board.counters[FEEDER_LANE]
        self._hits = Hits(state, FEEDER_LANE)
        self._batches = [ReadBatch(self._hits.reader) for _ in range(2)]

    def start_batch(self, nodes: np.ndarray, /) -> int:
        tables = self._tables
        places = [tables.place(tables.node_data[node]) for node in nodes[:MOST_READS].tolist()]
        return min(self._batches[0].start(places), len(nodes))

    def finish_batch(self) -> None:
        self._batches[0].finish()
        self._batches.reverse()

    def feed(self, node: int, /) -> None:
        tables, flags = self._tables, self._flags
        stamp, size = tables.node_stamp[node], tables.sizes[node]
        for offset in range(0, min(size, MOST_FED_BYTES), MOST_READ_BYTES):
            parts = self._hits.content(node, offset, MOST_READ_BYTES)
            flags[_FEEDING] = node
            fence()
            try:
                # An open file may be written, and its reads lock pages. A store that waits for a
                # page cannot be killed, and would keep a dead daemon's callers hanging.
                taken = tables.open_count(node) or tables.node_flags[node] & BARS_OPEN
                outdated = tables.node_stamp[node] != stamp or tables.fed[node] != QUEUED
                if not parts or taken or outdated:
                    return
                length = sum(map(len, parts))
                header = abi.STORE_OUT.pack(node, offset, length)
                connection.notify(self._fd, abi.NOTIFY_STORE, header, *parts)
            finally:
                flags[_FEEDING] = 0
            self._counters[Count.FED_BYTES] += length
        if tables.fed[node] == QUEUED:
            tables.fed[node] = FED
