"""The tree as the daemon knows it: entries, nodes and blocks, in shared memory.

- An *entry* is a name in a folder. Plans and pins are made of entries.
- A *node* is one file or folder, and is the id that the kernel holds. It lasts through changes in
  place, and retires when its name is given to another file. Its *stamp* names the content that is
  stored for it, and changes when that is dropped.
- A *block* is a run of a node's bytes, and its place in the store. It lies within one *zone*: the
  `block_bytes` from a multiple of that number. A stream makes blocks that fill their zones, and a
  seek one of the size that it read. A node's stored blocks do not overlap.

This is the side that reads, in any process and without a lock. Each column of `columns.TABLES` is
an attribute. Those that only the keeper writes are read-only here: `Editor` changes them.
"""

from __future__ import annotations

import enum
import os
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np
from xxhash import xxh32_intdigest

from cachefs import limits
from cachefs.attrs import ATTRS, Attrs
from cachefs.errors import changed_at_origin
from cachefs.state.columns import (
    BARS_LOOKUP,
    BARS_OPEN,
    BLOCKS,
    ENTRIES,
    NODES,
    ROOT,
    TABLES,
    TEXT,
    Writer,
)
from cachefs.state.lock import BriefLock
from cachefs.state.memory import Column, allocate, bytes_per_row, require_address_space
from cachefs.state.ordering import fence

GOLDEN = 0x9E3779B1  # spreads a folder's or a node's number over an index

_TEXT_BYTES_PER_ROW = 48
_LEAST_ROWS, _MOST_ROWS = 1 << 20, 1 << 28
# The address space that the keeper needs besides: for stacks, LMDB's maps, plans and the policy.
_KEEPERS_BYTES, _KEEPERS_BYTES_PER_ROW = 2 << 30, 256
_ROWS_SCANNED_PER_ZONE = 2000  # in the time that it takes to look one zone up

Part = tuple[int, int, int]  # a block's row, or 0 for none, and from where to where in the file


class Stored(enum.IntEnum):
    """How much of a file the store has."""

    NOTHING = 0
    PART = 1
    START = 2  # its first block, but not all
    WHOLE = 3


def rows_that_fit(lanes: int) -> int:
    """More files than this machine's RAM could describe, unless `ulimit -v` allows fewer."""
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    rows = min(max(memory_bytes // 256, _LEAST_ROWS), _MOST_ROWS)
    row_bytes = sum(bytes_per_row(TABLES, lanes, kind) for kind in (ENTRIES, NODES, BLOCKS))
    row_bytes += _TEXT_BYTES_PER_ROW + _KEEPERS_BYTES_PER_ROW
    require_address_space(_KEEPERS_BYTES + _LEAST_ROWS * row_bytes)
    room_bytes = min(rows * row_bytes, limits.spare_address_bytes() - _KEEPERS_BYTES)
    return int(room_bytes) // row_bytes // 64 * 64


class Tables:
    if TYPE_CHECKING:

        def __getattr__(self, column: str) -> Column: ...

    def __init__(self, block_bytes: int, lanes: int, rows: int) -> None:
        self.block_bytes = block_bytes
        # Private to each process. In the keeper, it makes several reads and changes one step.
        self.lock = BriefLock()
        text_bytes = min(rows * _TEXT_BYTES_PER_ROW, 1 << 32)
        lengths = {ENTRIES: rows, NODES: rows, BLOCKS: rows, TEXT: text_bytes}
        self.writable = allocate(TABLES, lanes, lengths)  # for `Editor`
        for column in TABLES:
            view = self.writable[column.name]
            setattr(
                self, column.name, view.toreadonly() if column.writers == Writer.KEEPER else view
            )

        # Single fields of `node_attrs`.
        self.inodes = self.node_attrs.cast("Q")[:: ATTRS.size // 8]
        self.sizes = self.node_attrs.cast("q")[1 :: ATTRS.size // 8]
        self.modes = self.node_attrs.cast("I")[12 :: ATTRS.size // 4]

    @property
    def fullness(self) -> float:
        """The share in use of whichever kind of row is scarcest."""
        rows = max(self.counts[kind] for kind in (ENTRIES, NODES, BLOCKS)) / len(self.entry_node)
        return max(rows, self.counts[TEXT] / len(self.text))

    def used(self, column: Column, kind: int) -> np.ndarray:
        """The rows of `column` that are in use, as an array over the same memory."""
        return np.asarray(column[: self.counts[kind]])

    def text_at(self, place: int) -> bytes:
        text = self.text
        return text[place + 2 : place + 2 + (text[place] | text[place + 1] << 8)].tobytes()

    # Entries

    def find(self, folder: int, name: bytes) -> int:
        """The entry for `name` in the folder whose entry is `folder`, or 0.

        Without `lock`, it may miss one while the keeper is changing the index.
        """
        digest = xxh32_intdigest(name)
        entry = self.name_heads[(digest + folder * GOLDEN) & self.name_mask[0]]
        while entry:
            if (
                self.entry_hash[entry] == digest
                and self.entry_parent[entry] == folder
                and self.text_at(self.entry_name[entry]) == name
            ):
                break
            entry = self.name_links[entry]
        return entry

    def name(self, entry: int) -> bytes:
        return self.text_at(self.entry_name[entry])

    def path(self, entry: int, name: bytes = b"") -> bytes:
        """Of the entry, or of `name` in it. Relative to the root, whose own path is empty."""
        names = [name] if name else []
        with self.lock:
            while entry != ROOT:
                if not entry:
                    raise changed_at_origin()
                names.append(self.text_at(self.entry_name[entry]))
                entry = self.entry_parent[entry]
        return b"/".join(reversed(names))

    def children(self, folder: int) -> np.ndarray:
        return np.flatnonzero(self.used(self.entry_parent, ENTRIES) == folder)

    def below(self, entries: list[int]) -> np.ndarray:
        """`entries` and all that is known below them."""
        parents = self.used(self.entry_parent, ENTRIES)
        inside = np.zeros(len(parents), bool)
        level = inside.copy()
        level[entries] = True
        while level.any():
            inside |= level
            level = level[parents] & ~inside
        return np.flatnonzero(inside)

    def nodes_of(self, entries: np.ndarray) -> np.ndarray:
        return np.asarray(self.entry_node)[entries]

    def fresh_s(self, entries: np.ndarray) -> np.ndarray:
        """For how much longer each may be trusted."""
        return np.asarray(self.fresh_until)[entries] - time.monotonic()

    def are_expiring(self, entries: np.ndarray, within_s: float) -> np.ndarray:
        """Whether trust ends within that time, and less than half of it is left."""
        until, checked_at = (np.asarray(c)[entries] for c in (self.fresh_until, self.checked_at))
        return until - time.monotonic() < np.minimum((until - checked_at) / 2, within_s) * (
            until > 0
        )

    # Nodes

    def attrs(self, node: int) -> Attrs:
        return Attrs._make(ATTRS.unpack_from(self.node_attrs, node * ATTRS.size))

    def has(self, node: int, flags: int) -> bool:
        """Whether any of these is set."""
        return bool(self.node_flags[node] & flags)

    def have(self, nodes: np.ndarray | slice, flags: int) -> np.ndarray:
        return np.asarray(self.node_flags)[nodes] & flags != 0

    def kinds(self, nodes: np.ndarray | slice) -> np.ndarray:
        """For each node, what `stat.S_IFMT` would say."""
        return np.asarray(self.modes)[nodes] & 0o170000

    def link_target(self, node: int) -> bytes:
        return self.text_at(self.node_data[node])

    def with_inode(self, ino: int) -> Iterator[int]:
        """The nodes that have this inode number, newest first."""
        node = self.inode_heads[(ino ^ ino >> 32) & self.inode_mask[0]]
        while node:
            if self.inodes[node] == ino:
                yield node
            node = self.inode_links[node]

    def open_count(self, node: int) -> int:
        return sum(lane[node] for lane in self.opens) & 0xFFFF

    def are_open(self, nodes: np.ndarray) -> np.ndarray:
        return np.sum([np.asarray(lane)[nodes] for lane in self.opens], 0, np.uint16) != 0

    # Blocks

    def locate(
        self, node: int, start: int, stop: int, is_coming: Callable[[int], bool] | None = None
    ) -> list[Part]:
        """Bytes `start` to `stop` of a file, in order, cut into what each block holds and the gaps.

        A block counts if it is stored or `is_coming`. No part crosses the end of a zone. Without
        `lock`, this may miss a block, or name one that `record` then shows to hold other bytes.
        """
        first = self.node_data[node]
        if start < stop <= self.block_size[first] and self.block_segment[first]:
            return [(first, start, stop)]
        parts: list[Part] = []
        while start < stop:
            zone = start // self.block_bytes
            end = min(stop, (zone + 1) * self.block_bytes)
            for begin, row in sorted(
                (begin, row)
                for row in self.rows_in_zone(node, zone)
                if start - self.block_size[row] < (begin := self.block_start[row]) < end
                and (self.block_segment[row] or (is_coming and is_coming(row)))
            ):
                if start < begin:
                    parts.append((0, start, start := begin))
                if start < (until := min(end, begin + self.block_size[row])):
                    parts.append((row, start, start := until))
            if start < end:
                parts.append((0, start, start := end))
        return parts

    def rows_in_zone(self, node: int, zone: int) -> list[int]:
        """Stored or not."""
        first = self.node_data[node]
        rows = [first] if first and not zone else []
        row = self.block_heads[(node * GOLDEN + zone) & self.block_mask[0]]
        while row:
            if self.block_node[row] == node and self.block_start[row] // self.block_bytes == zone:
                rows.append(row)
            row = self.block_links[row]
        return rows

    def record(self, row: int) -> tuple[tuple[int, int, int], range] | None:
        """A stored block's place and its span, which belong together even without `lock`."""
        segment = self.block_segment[row]
        fence()
        offset = self.block_offset[row]
        fence()
        place, span = (segment, offset, self.block_length[row]), self.span(row)
        fence()
        # The span changes only while the segment is 0, and no place ever recurs.
        is_steady = (self.block_segment[row], self.block_offset[row]) == (segment, offset)
        return (place, span) if segment and is_steady else None

    def span(self, row: int) -> range:
        """The bytes of its file that the block holds."""
        start = self.block_start[row]
        return range(start, start + self.block_size[row])

    def zone(self, offset: int, size: int) -> range:
        """The zone that `offset` is in, in a file of `size`."""
        start = offset - offset % self.block_bytes
        return range(start, min(start + self.block_bytes, size))

    def zones(self, start: int, stop: int) -> list[range]:
        """These bytes, cut at the ends of zones."""
        step = self.block_bytes
        starts = range(start - start % step, stop if start < stop else 0, step)
        return [range(max(each, start), min(each + step, stop)) for each in starts]

    def blocks(self, node: int) -> np.ndarray:
        """The rows of the node's stored blocks."""
        first, stored_bytes = self.node_data[node], self.stored_bytes[node]
        zones = -(-self.sizes[node] // self.block_bytes)
        if not stored_bytes:
            return np.zeros(0, int)
        if self.block_segment[first] and self.block_size[first] == stored_bytes:
            return np.array([first])
        if zones * _ROWS_SCANNED_PER_ZONE < self.counts[BLOCKS]:
            rows = np.array(
                [r for zone in range(zones) for r in self.rows_in_zone(node, zone)], int
            )
        else:
            rows = np.flatnonzero(self.used(self.block_node, BLOCKS) == node)
        return rows[np.asarray(self.block_segment)[rows] != 0]

    def place(self, row: int) -> tuple[int, int, int]:
        return self.block_segment[row], self.block_offset[row], self.block_length[row]

    def stored_rows(self) -> np.ndarray:
        return np.flatnonzero(self.used(self.block_segment, BLOCKS) != 0)

    def is_stored(self, node: int) -> bool:
        """`how_stored` is WHOLE."""
        whole = self.stored_bytes[node] >= self.sizes[node]
        return bool(whole and self.node_stamp[node] and not self.node_flags[node] & BARS_OPEN)

    def how_stored(self, nodes: np.ndarray | slice) -> np.ndarray:
        """For each node, a `Stored`. What must be checked before use is at most PART."""
        usable = (np.asarray(self.node_stamp)[nodes] != 0) & ~self.have(nodes, BARS_LOOKUP)
        stored = np.asarray(self.stored_bytes)[nodes].astype(np.int64) * usable
        first = np.asarray(self.node_data)[nodes] * (stored != 0)
        whole = usable & (stored >= np.asarray(self.sizes)[nodes])
        ready = ~self.have(nodes, BARS_OPEN)
        start = np.asarray(self.block_segment)[first] != 0
        conditions = [ready & whole, ready & start, whole | (stored != 0)]
        return np.select(conditions, [Stored.WHOLE, Stored.START, Stored.PART], Stored.NOTHING)
