"""The tree as the daemon knows it: entries, nodes and blocks, in shared memory.

- An *entry* is a name in a folder. Plans and pins are made of entries.
- A *node* is one file or folder, and is the id that the kernel holds. It lasts through changes in
  place, and retires when its name is given to another file. Its *stamp* names the content that is
  stored for it, and changes when that is dropped.
- A *block* is up to `block_bytes` of a node's content, and its place in the store.

This is the side that reads, in any process and without a lock. Each column of `columns.TABLES` is
an attribute. Those that only the keeper writes are read-only here: `Editor` changes them.
"""

from __future__ import annotations

import enum
import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from xxhash import xxh32_intdigest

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
from cachefs.state.memory import Column, allocate

GOLDEN = 0x9E3779B1  # spreads a folder's number over the index of names

_TEXT_BYTES_PER_ROW = 48


class Stored(enum.IntEnum):
    """How much of a file the store has."""

    NOTHING = 0
    PART = 1
    START = 2  # its first block, but not all
    WHOLE = 3


def rows_that_fit() -> int:
    """More files than this machine's RAM could describe."""
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    return min(max(memory_bytes // 256, 1 << 20), 1 << 28)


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

    def block_count(self, size: int) -> int:
        return -(-size // self.block_bytes)

    def blocks(self, node: int) -> range:
        """The rows for the node's content, stored or not; none if it has no stamp."""
        first = self.node_data[node]
        count = self.block_count(self.sizes[node]) if self.node_stamp[node] else 0
        return range(first, first + count)

    def block(self, index: int, size: int) -> range:
        """The bytes of a file of `size` that lie in its block `index`; none beyond its end."""
        start = index * self.block_bytes
        return range(start, min(start + self.block_bytes, size))

    def place(self, row: int) -> tuple[int, int, int]:
        return self.block_segment[row], self.block_offset[row], self.block_length[row]

    def stored_rows(self) -> np.ndarray:
        return np.flatnonzero(self.used(self.block_segment, BLOCKS) != 0)

    def is_stored(self, node: int) -> bool:
        """`how_stored` is WHOLE."""
        whole = self.stored_blocks[node] * self.block_bytes >= self.sizes[node]
        return bool(whole and self.node_stamp[node] and not self.node_flags[node] & BARS_OPEN)

    def how_stored(self, nodes: np.ndarray | slice) -> np.ndarray:
        """For each node, a `Stored`. What must be checked before use is at most PART."""
        usable = (np.asarray(self.node_stamp)[nodes] != 0) & ~self.have(nodes, BARS_LOOKUP)
        blocks = np.asarray(self.stored_blocks)[nodes].astype(np.int64) * usable
        first = np.asarray(self.node_data)[nodes] * (blocks != 0)
        whole = usable & (blocks * self.block_bytes >= np.asarray(self.sizes)[nodes])
        ready = ~self.have(nodes, BARS_OPEN)
        start = np.asarray(self.block_segment)[first] != 0
        conditions = [ready & whole, ready & start, whole | (blocks != 0)]
        return np.select(conditions, [Stored.WHOLE, Stored.START, Stored.PART], Stored.NOTHING)
