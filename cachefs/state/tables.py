"""The tree as the daemon knows it: entries, nodes and blocks, in shared memory.

- An *entry* is a name in a folder. Plans and pins are made of entries.
- A *node* is one version of one file, and is the id that the kernel holds. When a file changes
  outside the mount its entry moves to a new node, so the kernel keeps the versions' pages apart.
- A *block* is up to `block_bytes` of a node's content, and its place in the store.

Rows are never reused while mounted; row 0 means "none". Only the keeper writes, under `lock`,
and it fills a row before anything points to it. Other processes read without a lock, and a keeper
that is killed between any two statements leaves tables that `reindex` makes whole.
"""

from __future__ import annotations

import errno
import os
import stat

import numpy as np
from xxhash import xxh32_intdigest

from cachefs.attrs import ATTRS, Attrs
from cachefs.state.index import Index
from cachefs.state.lock import BriefLock
from cachefs.state.memory import Arena, Column

ROOT = 1  # both the root's entry and its node

# Node flags.
RETIRED = 1  # no name leads here any more; open files still may
DIRTY = 2  # written through the mount and still open: only the origin knows its bytes
RACY = 4  # fetched so soon after a change that a coarse timestamp could hide another
NO_XATTRS = 8
HELD = 16  # the keeper holds a descriptor of the origin's file until the last close
UNSURE = 32  # known to be out of date, so not to be trusted after a remount even with --ttl inf

# Places in `counts`.
ENTRIES, NODES, BLOCKS, TEXT = range(4)

_GOLDEN = 0x9E3779B1
_TEXT_BYTES_PER_ROW = 48


def rows_that_fit() -> int:
    """More files than this machine's RAM could describe."""
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    return min(max(memory_bytes // 256, 1 << 20), 1 << 28)


class Tables:
    def __init__(self, block_bytes: int, lanes: int, rows: int) -> None:
        self.block_bytes = block_bytes
        self.lock = BriefLock()  # private to each process; only the keeper takes it
        arena = Arena(rows * (200 + _TEXT_BYTES_PER_ROW + 2 * lanes) + (1 << 20))
        column = arena.column
        self.counts = column("Q", 4)
        self.text = column("B", min(rows * _TEXT_BYTES_PER_ROW, 1 << 32))  # names, link targets

        self.entry_parent = column("I", rows)
        self.entry_name = column("I", rows)  # a place in `text`
        self.entry_hash = column("I", rows)  # of the name
        self.entry_node = column("I", rows)
        self.entry_pinned = column("B", rows)

        self.node_attrs = column("B", rows * ATTRS.size)
        self.node_entry = column("I", rows)  # one of its names
        self.node_flags = column("B", rows)
        self.node_stamp = column("Q", rows)  # names its stored content; 0 if there is none
        self.node_data = column("I", rows)  # its first block, or a symlink's target in `text`

        self.block_node = column("I", rows)
        self.block_segment = column("I", rows)  # 0 unless stored
        self.block_offset = column("I", rows)
        self.block_length = column("I", rows)

        # The rest holds for one mount only.
        self.fresh_until = column("d", rows)  # by entry, on the monotonic clock
        self.writers = column("H", rows)  # by node
        # Each process counts in a lane of its own, since Python has no atomic add.
        self.opens = [column("H", rows) for _ in range(lanes)]
        self.fed = column("B", rows)  # by node; see `Hits`
        self.told_until = column("d", rows)  # by node: a hint that the kernel need not look it up
        # The keeper counts up to have the kernel forget something, and the notifier follows.
        self.entry_invalidations = column("B", rows), column("B", rows)
        self.node_invalidations = column("B", rows), column("B", rows)
        self._by_name = Index(arena, rows)
        self._by_inode = Index(arena, rows)

        # Single fields of `node_attrs`.
        self.inodes = self.node_attrs.cast("Q")[:: ATTRS.size // 8]
        self.sizes = self.node_attrs.cast("q")[1 :: ATTRS.size // 8]
        self.modes = self.node_attrs.cast("I")[12 :: ATTRS.size // 4]

    def lasting_columns(self) -> dict[str, tuple[np.ndarray, int]]:
        """The columns that outlive a mount, each with the count that says how many rows it has."""
        names = {
            ENTRIES: ("entry_parent", "entry_name", "entry_hash", "entry_node", "entry_pinned"),
            NODES: ("node_attrs", "node_entry", "node_flags", "node_stamp", "node_data"),
            BLOCKS: ("block_node", "block_segment", "block_offset", "block_length"),
            TEXT: ("text",),
        }
        columns = {n: (np.asarray(getattr(self, n)), kind) for kind in names for n in names[kind]}
        columns["node_attrs"] = columns["node_attrs"][0].reshape(-1, ATTRS.size), NODES
        return columns

    @property
    def fullness(self) -> float:
        """The share in use of whichever kind of row is scarcest."""
        rows = max(self.counts[kind] for kind in (ENTRIES, NODES, BLOCKS)) / len(self.entry_node)
        return max(rows, self.counts[TEXT] / len(self.text))

    def used(self, column: Column, kind: int) -> np.ndarray:
        """The rows of `column` that are in use, as an array over the same memory."""
        return np.asarray(column[: self.counts[kind]])

    def reset(self) -> None:
        """Know nothing but that there is a root."""
        for column, kind in self.lasting_columns().values():
            column[: self.counts[kind]] = 0
        self.counts[ENTRIES] = self.counts[NODES] = ROOT + 1
        self.counts[BLOCKS], self.counts[TEXT] = 1, 2
        self.entry_node[ROOT] = self.node_entry[ROOT] = ROOT
        self.set_attrs(ROOT, Attrs(0, 0, 0, 0, 0, 0, stat.S_IFDIR, 0, 0, 0, 0))

    def reindex(self) -> None:
        self._reindex_names()
        self._reindex_inodes()

    # Entries

    def find(self, folder: int, name: bytes) -> int:
        """The entry for `name` in the folder whose entry is `folder`, or 0."""
        digest, index = xxh32_intdigest(name), self._by_name
        entry = index.heads[(digest + folder * _GOLDEN) & index.mask[0]]
        while entry:
            if (
                self.entry_hash[entry] == digest
                and self.entry_parent[entry] == folder
                and self.text_at(self.entry_name[entry]) == name
            ):
                break
            entry = index.links[entry]
        return entry

    def ensure_entry(self, folder: int, name: bytes) -> int:
        entry = self.find(folder, name)
        if not entry:
            entry = self._take(ENTRIES, 1, self.entry_parent)
            self.place_entry(entry, folder, name)
            if entry > self._by_name.mask[0]:
                self._reindex_names()
        return entry

    def place_entry(self, entry: int, folder: int, name: bytes) -> None:
        """Give an entry, and so all below it, a new place in the tree."""
        if self.entry_parent[entry]:
            self._by_name.remove(self.entry_hash[entry] + self.entry_parent[entry] * _GOLDEN, entry)
            self.entry_parent[entry] = 0
        self.entry_name[entry] = self.add_text(name)
        self.entry_hash[entry] = digest = xxh32_intdigest(name)
        self.entry_parent[entry] = folder
        self._by_name.add(digest + folder * _GOLDEN, entry)

    def name(self, entry: int) -> bytes:
        return self.text_at(self.entry_name[entry])

    def path(self, entry: int) -> bytes:
        """Relative to the root, whose own path is empty."""
        names = []
        while entry != ROOT:
            if not entry:
                raise OSError(errno.ESTALE, "a folder above it was replaced")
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

    # Nodes

    def attrs(self, node: int) -> Attrs:
        return Attrs._make(ATTRS.unpack_from(self.node_attrs, node * ATTRS.size))

    def set_attrs(self, node: int, attrs: Attrs) -> None:
        # Not pack_into, which first zeroes what another process may be reading.
        self.node_attrs[node * ATTRS.size : (node + 1) * ATTRS.size] = ATTRS.pack(*attrs)

    def kinds(self, nodes: np.ndarray | slice) -> np.ndarray:
        """For each node, what `stat.S_IFMT` would say."""
        return np.asarray(self.modes)[nodes] & 0o170000

    def link_target(self, node: int) -> bytes:
        return self.text_at(self.node_data[node])

    def add_node(self, entry: int, attrs: Attrs) -> int:
        node = self._take(NODES, 1, self.node_entry)
        self.set_attrs(node, attrs)
        self.node_entry[node] = entry
        self._by_inode.add(attrs.ino ^ attrs.ino >> 32, node)
        if node > self._by_inode.mask[0]:
            self._reindex_inodes()
        return node

    def newest_with_inode(self, ino: int) -> int:
        node = self._by_inode.first(ino ^ ino >> 32)
        while node and self.inodes[node] != ino:
            node = self._by_inode.links[node]
        return node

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
        rows = self.blocks(node)
        segments = self.block_segment[rows.start : rows.stop]
        whole = all(segments) if len(rows) < 64 else np.asarray(segments).all()
        return bool(whole and self.node_stamp[node])

    def ensure_stamp(self, node: int) -> int:
        """Ready the node for content. A stamp is random, so no crash can make one recur."""
        if not self.node_stamp[node]:
            count, first = self.block_count(self.sizes[node]), self.node_data[node]
            if count and not (first and self.block_node[first + count - 1] == node):
                first = self._take(BLOCKS, count, self.block_node)
                np.asarray(self.block_node[first : first + count])[:] = node
                self.node_data[node] = first
            self.node_stamp[node] = int.from_bytes(os.urandom(8), "little") | 1
        return self.node_stamp[node]

    # Text

    def text_at(self, place: int) -> bytes:
        text = self.text
        return text[place + 2 : place + 2 + (text[place] | text[place + 1] << 8)].tobytes()

    def add_text(self, value: bytes) -> int:
        place = self._take(TEXT, 2 + len(value), self.text)
        self.text[place : place + 2 + len(value)] = len(value).to_bytes(2, "little") + value
        return place

    def _take(self, kind: int, count: int, column: Column) -> int:
        first = self.counts[kind]
        if first + count > len(column):
            raise OSError(errno.ENOMEM, "more files than this machine's memory can describe")
        self.counts[kind] = first + count
        return first

    def _reindex_names(self) -> None:
        parents = self.used(self.entry_parent, ENTRIES)
        self._by_name.rebuild(self.used(self.entry_hash, ENTRIES) + parents * np.uint32(_GOLDEN))

    def _reindex_inodes(self) -> None:
        inodes = self.used(self.inodes, NODES)
        self._by_inode.rebuild(inodes ^ inodes >> np.uint64(32))
