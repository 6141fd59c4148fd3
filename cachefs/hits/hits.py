"""Whatever can be answered from shared memory and the store alone: no lock, no origin.

Each method returns None (or False) when it cannot answer, and the keeper is asked instead. So a
race with the keeper costs one hop and never a wrong answer. One `Hits` belongs to one lane, and
so to one thread at a time. `native/hits.c` has the same rules: change both.
"""

from __future__ import annotations

import os
from time import monotonic, sleep

from cachefs.state.board import TrailWriter
from cachefs.state.columns import (
    BARS_LOOKUP,
    BARS_READ,
    FED_AND_OPENED,
    FED_EARLIER,
    HELD,
    PRIVATE,
    RETIRED,
    Count,
    Flag,
)
from cachefs.state.invalidations import Invalidations
from cachefs.state.mount import MountState
from cachefs.state.ordering import fence
from cachefs.state.tables import Part
from cachefs.store.reader import BlockReader
from cachefs.store.record import Buffer, DamagedError

# A node, its attributes in the order of `Attrs`, and for how many seconds they may be trusted.
Found = tuple[int, tuple[int, ...], float]

_AFTER_AN_OPEN = (0, 0, FED_AND_OPENED, FED_EARLIER, FED_EARLIER)
MOST_FED_BYTES = 8 << 20  # of one file; a longer one may well be read only in part
MOST_READ_BYTES = 1 << 20

_RAM_OPENS, _SSD_OPENS, _SSD_BYTES = (
    int(Count.RAM_OPENS),
    int(Count.SSD_OPENS),
    int(Count.SSD_BYTES),
)
_ACCESS = os.O_ACCMODE | os.O_TRUNC
_FEEDING = int(Flag.FEEDING)
_FEEDER_POLL_S, _FEEDER_PATIENCE_S = 0.00002, 0.1


class Hits:
    def __init__(self, state: MountState, lane: int) -> None:
        self._tables, self._board = tables, board = state.tables, state.board
        self._opens, self._counters = tables.opens[lane], board.counters[lane]
        self._note = TrailWriter(board, lane).note
        self._sizes = tables.sizes
        self._is_outdated = Invalidations(state).is_pending  # the kernel's pages of it may be
        self._last_block = 0
        self._located: list[Part] = []  # for the latest `content`
        self.reader = block_reader(state)

    def lookup(self, parent: int, name: bytes) -> Found | None:
        return self.child(parent, self._tables.find(self._tables.node_entry[parent], name))

    def child(self, parent: int, entry: int) -> Found | None:
        tables = self._tables
        inside = tables.entry_parent[entry] == tables.node_entry[parent]
        return self._fresh(entry) if inside and not tables.node_flags[parent] & RETIRED else None

    def getattr(self, node: int) -> Found | None:
        found = self._fresh(self._tables.node_entry[node])
        return found if found and found[0] == node else None

    def open(self, node: int, flags: int, pid: int, uid: int) -> bool:
        """Open a wholly stored file for reading. Hit or not, a reader leaves its trail here."""
        tables = self._tables
        is_admitted = not tables.node_flags[node] & PRIVATE or tables.admitted[node] == uid + 1
        is_hit = flags & _ACCESS == os.O_RDONLY and is_admitted and self._open(node)
        if flags & os.O_ACCMODE != os.O_WRONLY:  # only now: noted but not open, it may be evicted
            self._note(node, 0, pid, uid)
        return is_hit

    def _open(self, node: int) -> bool:
        """The lookup before it has seen to freshness."""
        tables = self._tables
        # Count first: the keeper retires first and then looks at the count.
        self.count_open(node, 1)
        stored = tables.is_stored(node) and not self._is_outdated(node)
        tables.fed[node] = fed = _AFTER_AN_OPEN[tables.fed[node]] if stored else 0
        if not stored:
            self.count_open(node, -1)
            return False
        self._counters[_RAM_OPENS if fed == FED_AND_OPENED else _SSD_OPENS] += 1
        if self._board.flags[_FEEDING] == node:  # no store should meet this reader's page locks
            deadline = monotonic() + _FEEDER_PATIENCE_S
            while self._board.flags[_FEEDING] == node and monotonic() < deadline:
                sleep(_FEEDER_POLL_S)
        return True

    def release(self, node: int) -> bool:
        """Close a file that was open for reading. False if the keeper must hear of it too."""
        self.count_open(node, -1)
        return not self._tables.node_flags[node] & HELD

    def note_read(self, node: int, offset: int, size: int, pid: int, uid: int) -> None:
        """Hit or not. In a larger file, a plan may name parts, and an open says little."""
        if size and self._sizes[node] > self._tables.block_bytes:
            self._note(node, 0, pid, uid, offset, size)

    def read(self, node: int, offset: int, size: int, pid: int) -> list[Buffer] | None:
        """Answer a reader. The buffers are valid until the next call."""
        parts = self.content(node, offset, size)
        if parts:
            tables, counters = self._tables, self._counters
            counters[_SSD_BYTES] += min(size, self._sizes[node] - offset)
            if (fed := tables.fed[node]) >= FED_AND_OPENED and offset < MOST_FED_BYTES // 2:
                tables.fed[node], self._board.flags[Flag.PAGES_DROPPED] = 0, 1
                if fed == FED_AND_OPENED:
                    counters[Count.FED_BUT_DROPPED] += 1
                    counters[_RAM_OPENS] -= 1
                    counters[_SSD_OPENS] += 1
            is_small = self._sizes[node] <= tables.block_bytes  # then its open stood for a read
            for row, _, _ in self._located:
                if row != self._last_block and not (is_small and row == tables.node_data[node]):
                    self._last_block = row
                    self._note(node, row, pid, 0)
        return parts

    def content(self, node: int, offset: int, size: int) -> list[Buffer] | None:
        tables, parts = self._tables, []
        stamp = tables.node_stamp[node]
        fence()
        length = self._sizes[node]
        fence()
        # The keeper clears the stamp before it changes the size.
        if not stamp or tables.node_stamp[node] != stamp:
            return None
        if tables.node_flags[node] & BARS_READ or self._is_outdated(node):
            return None
        self._located = tables.locate(node, offset, min(offset + size, length))
        if not all(row for row, _, _ in self._located):
            return None
        self.reader.rewind()
        for row, start, stop in self._located:
            record = tables.record(row)
            if not record or start < record[1].start or stop > record[1].stop:
                return None
            try:
                parts += self.reader.read(record[0], stamp, record[1], start, stop)
            except (DamagedError, OSError):
                self.reader.close_files()  # the segment may have been put back meanwhile
                return None
        return parts

    def count_open(self, node: int, change: int) -> None:
        self._opens[node] = (self._opens[node] + change) & 0xFFFF
        fence()

    def _fresh(self, entry: int) -> Found | None:
        tables = self._tables
        until = tables.fresh_until[entry]
        fence()
        node = tables.entry_node[entry]
        attrs = tables.attrs(node)
        fence()
        valid_s = until - monotonic()
        # The keeper withdraws trust before it rewrites attributes, so these are not torn.
        if valid_s <= 0 or not node or tables.fresh_until[entry] != until:
            return None
        if tables.node_flags[node] & BARS_LOOKUP:
            return None
        tables.told_until[node] = until
        return node, attrs, valid_s


def block_reader(state: MountState) -> BlockReader:
    capacity_bytes = 2 * state.tables.block_bytes + 2 * MOST_READ_BYTES
    return BlockReader(state.config.content_folders, capacity_bytes, state.descriptor_limit // 16)
