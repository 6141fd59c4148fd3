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
import stat
import time
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import TYPE_CHECKING

import numpy as np
from xxhash import xxh32_intdigest

from cachefs import limits
from cachefs.attrs import Attrs
from cachefs.errors import changed_at_origin
from cachefs.state.board import FEEDER_LANE
from cachefs.state.columns import (
    BARS_LOOKUP,
    BARS_OPEN,
    BLOCKS,
    DIRTY,
    ENTRIES,
    GROUP_ROWS,
    NODE_ATTRS,
    NODES,
    PROFILE,
    PROFILES,
    RETIRED,
    ROOT,
    TABLES,
    TEXT,
    Writer,
)
from cachefs.state.lock import BriefLock
from cachefs.state.memory import Column, allocate, bytes_per_row, require_address_space
from cachefs.state.ordering import fence

GOLDEN = 0x9E3779B1  # spreads a folder's or a node's number over an index

_KINDS_OF_ROW = ENTRIES, NODES, BLOCKS, PROFILES
_BATCH_ROWS = 16 * GROUP_ROWS  # a pass over a table goes in batches, which fit the CPU's cache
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
    row_bytes = sum(bytes_per_row(TABLES, lanes, kind) for kind in _KINDS_OF_ROW)
    row_bytes += _TEXT_BYTES_PER_ROW + _KEEPERS_BYTES_PER_ROW
    require_address_space(_KEEPERS_BYTES + _LEAST_ROWS * row_bytes)
    room_bytes = min(rows * row_bytes, limits.spare_address_bytes() - _KEEPERS_BYTES)
    return int(room_bytes) // row_bytes // 64 * 64


def runs_of(is_chosen: np.ndarray, start: int, stop: int) -> Iterator[slice]:
    """The rows between these two that lie in chosen groups, of which the first is `start`'s."""
    changes = np.flatnonzero(np.diff(is_chosen, prepend=0, append=0))
    edges = (start // GROUP_ROWS + changes) * GROUP_ROWS
    for begin, end in edges.clip(start, stop).reshape(-1, 2).tolist():
        for row in range(begin, end, _BATCH_ROWS):
            yield slice(row, min(row + _BATCH_ROWS, end))


class Tables:
    if TYPE_CHECKING:

        def __getattr__(self, column: str) -> Column: ...

    def __init__(self, block_bytes: int, lanes: int, rows: int) -> None:
        self.block_bytes = block_bytes
        # Private to each process. In the keeper, it makes several reads and changes one step.
        self.lock = BriefLock()
        text_bytes = min(rows * _TEXT_BYTES_PER_ROW, 1 << 32)
        lengths = {**dict.fromkeys(_KINDS_OF_ROW, rows), TEXT: text_bytes}
        self.writable = allocate(TABLES, lanes, lengths)  # for `Editor`
        for column in TABLES:
            view = self.writable[column.name]
            setattr(
                self, column.name, view.toreadonly() if column.writers == Writer.KEEPER else view
            )

        # The feeder opens nothing, and even reading its counts would make them take RAM.
        self._opens = [counts for lane, counts in enumerate(self.opens) if lane != FEEDER_LANE]

        # Single fields of `node_attrs`.
        self.inodes = self.node_attrs.cast("Q")[:: NODE_ATTRS.size // 8]
        self.sizes = self.node_attrs.cast("q")[1 :: NODE_ATTRS.size // 8]
        self.modes = self.node_attrs.cast("I")[10 :: NODE_ATTRS.size // 4]

    @property
    def fullness(self) -> float:
        """The share in use of whichever kind of row is scarcest."""
        rows = max(self.counts[kind] for kind in _KINDS_OF_ROW) / len(self.entry_node)
        return max(rows, self.counts[TEXT] / len(self.text))

    def used(self, column: Column, kind: int) -> np.ndarray:
        """The rows of `column` that are in use, as an array over the same memory."""
        return np.asarray(column[: self.counts[kind]])

    def batches(self, kind: int) -> Iterator[slice]:
        """The rows in use, from 1."""
        count = self.counts[kind]
        for start in range(0, count, _BATCH_ROWS):
            yield slice(max(start, 1), min(start + _BATCH_ROWS, count))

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
        names: list[bytes | memoryview] = [name] if name else []
        text = self.text
        with self.lock:
            while entry != ROOT:
                if not entry:
                    raise changed_at_origin()
                start = self.entry_name[entry] + 2
                names.append(text[start : start + (text[start - 2] | text[start - 1] << 8)])
                entry = self.entry_parent[entry]
            return b"/".join(names[::-1])

    def children(self, folder: int) -> np.ndarray:
        return np.concatenate([np.zeros(0, int), *(rows for rows, _ in self.search(folder))])

    def search(self, folder: int, start: int = 0) -> Iterator[tuple[np.ndarray, int]]:
        """The folder's children from row `start` on: batches, each with where the next starts."""
        parents = np.asarray(self.entry_parent)
        for run in self._runs_with_parents(np.array([folder]), start):
            yield run.start + np.flatnonzero(parents[run] == folder), run.stop

    def below(self, entries: list[int]) -> np.ndarray:
        """`entries` and all that is known below them."""
        parents = np.asarray(self.entry_parent)
        inside, level = np.zeros(len(parents), bool), np.sort(np.array(entries, np.uint32))
        levels = [level]
        while len(level):
            inside[level], found = True, [level[:0]]
            for run in self._runs_with_parents(level):
                places = np.flatnonzero(
                    parents[run] == level[0] if len(level) == 1 else inside.take(parents[run])
                )
                found.append((run.start + places[~inside[run][places]]).astype(np.uint32))
            levels.append(level := np.concatenate(found))
        return np.flatnonzero(inside[: max(int(each.max(initial=0)) for each in levels) + 1])

    def _runs_with_parents(self, folders: np.ndarray, start: int = 0) -> Iterator[slice]:
        """Where the children of these, which ascend, may be."""
        count = self.counts[ENTRIES]
        groups = slice(start // GROUP_ROWS, count // GROUP_ROWS + 1)
        least, most = np.asarray(self.least_parent)[groups], np.asarray(self.most_parent)[groups]
        may_hold = folders.searchsorted(least) < folders.searchsorted(most, "right")
        return runs_of(may_hold, start, count)

    def pinned(self) -> np.ndarray:
        """The entries that are."""
        return np.flatnonzero(
            self.used(self.entry_pinned, ENTRIES) != 0 if self.has_pins[0] else []
        )

    def are_pinned(self, entries: np.ndarray) -> np.ndarray:
        return np.asarray(self.entry_pinned)[entries * self.has_pins[0]] != 0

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
        ino, size, atime, mtime, ctime, mode, profile = NODE_ATTRS.unpack_from(
            self.node_attrs, node * NODE_ATTRS.size
        )
        more, nlink, uid, gid, rdev = PROFILE.unpack_from(self.profiles, profile * PROFILE.size)
        blocks = (size >> 9) + more & 0xFFFFFFFFFFFFFFFF
        return Attrs(ino, size, blocks, atime, mtime, ctime, mode, nlink, uid, gid, rdev)

    def version(self, node: int) -> tuple[int, int, int]:
        """That of its `attrs`, in a fraction of the time."""
        fields = NODE_ATTRS.unpack_from(self.node_attrs, node * NODE_ATTRS.size)
        return fields[1], fields[3], fields[4]

    def generation(self, node: int) -> int:
        """Tells the node from all others that have its row during this mount."""
        return self.turnovers[0] and self.node_generation[node]

    def birth(self, node: int) -> int:
        """Higher for each node than for those made before it."""
        return self.generation(node) << 32 | node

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
        return sum(map(itemgetter(node), self._opens)) & 0xFFFF

    def are_open(self, nodes: np.ndarray) -> np.ndarray:
        return np.sum([np.asarray(lane)[nodes] for lane in self._opens], 0, np.uint16) != 0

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
                if start - self.block_size[row] < (begin := self.start(row)) < end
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
        start = self.start(row)
        return range(start, start + self.block_size[row])

    def start(self, row: int) -> int:
        """Most blocks are the first of their file. Their `block_start` is left unread."""
        return 0 if self.node_data[self.block_node[row]] == row else self.block_start[row]

    def starts(self, rows: np.ndarray) -> np.ndarray:
        """`start` of each."""
        later = np.asarray(self.node_data)[np.asarray(self.block_node)[rows]] != rows
        starts = np.zeros(len(rows), np.int64)
        starts[later] = np.asarray(self.block_start)[rows[later]]
        return starts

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

    def count_files(self) -> tuple[int, int]:
        """The regular files that are known, and those of them for which `how_stored` is not 0."""
        known = cached = 0
        for nodes in self.batches(NODES):
            is_file = ~self.have(nodes, RETIRED) & (self.kinds(nodes) == stat.S_IFREG)
            usable = is_file & (np.asarray(self.node_stamp)[nodes] != 0) & ~self.have(nodes, DIRTY)
            bare = usable & (np.asarray(self.stored_bytes)[nodes] == 0)
            known += int(is_file.sum())
            cached += int(usable.sum()) - int((np.asarray(self.sizes)[nodes][bare] != 0).sum())
        return known, cached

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
