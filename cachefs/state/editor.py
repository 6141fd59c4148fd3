"""The tables' owner: every change that the keeper makes to them is one of these methods.

Each takes `tables.lock`, and counts up `revision` if a checkpoint would now differ. Other processes
read meanwhile, so a row is filled before anything points to it, and while mounted no row passes to
another file. A keeper that is killed between two statements leaves tables that `reindex` makes
whole.
"""

from __future__ import annotations

import errno
import math
import os
import stat
from collections.abc import Callable, Iterable
from types import SimpleNamespace

import numpy as np
from xxhash import xxh32_intdigest

from cachefs.attrs import ATTRS, Attrs
from cachefs.state.board import KEEPER_LANE
from cachefs.state.columns import (
    BLOCKS,
    DIRTY,
    ENTRIES,
    HELD,
    NO_XATTRS,
    NODES,
    PRIVATE,
    RACY,
    RETIRED,
    ROOT,
    TABLES,
    TEXT,
    UNPROVEN,
    UNSURE,
)
from cachefs.state.index import Index
from cachefs.state.memory import Column
from cachefs.state.names import NameBatch
from cachefs.state.ordering import fence
from cachefs.state.tables import GOLDEN, Tables

Name = tuple[int, bytes]  # a folder's entry, and a name in it


class Editor:
    def __init__(self, tables: Tables) -> None:
        self._tables, self._lock = tables, tables.lock
        self._columns = columns = SimpleNamespace(**tables.writable)
        self._by_name = Index(columns.name_heads, columns.name_links, columns.name_mask)
        self._by_inode = Index(columns.inode_heads, columns.inode_links, columns.inode_mask)
        self._by_zone = Index(columns.block_heads, columns.block_links, columns.block_mask)
        self._indexed_blocks = 0
        self.revision = 0
        self.placements = 0  # counts up when a block is stored, moved or forgotten

    # As a keeper starts

    def lasting_columns(self) -> dict[str, tuple[np.ndarray, int]]:
        """The columns that outlive a mount, each with the count that says how many rows it has."""
        arrays = {c: np.asarray(self._tables.writable[c.name]) for c in TABLES if c.lasting}
        return {
            c.name: (array.reshape(-1, c.width) if c.width > 1 else array, c.rows)
            for c, array in arrays.items()
        }

    def set_count(self, kind: int, rows: int) -> None:
        self._columns.counts[kind] = rows

    def reset(self) -> None:
        """Know nothing but that there is a root."""
        columns = self._columns
        for column, kind in self.lasting_columns().values():
            column[: columns.counts[kind]] = 0
        columns.counts[ENTRIES] = columns.counts[NODES] = ROOT + 1
        columns.counts[BLOCKS], columns.counts[TEXT] = 1, 2
        columns.entry_node[ROOT] = columns.node_entry[ROOT] = ROOT
        self._set_attrs(ROOT, Attrs(0, 0, 0, 0, 0, 0, stat.S_IFDIR, 0, 0, 0, 0))

    def forget_last_mount(self, unsure: bool) -> None:
        """No file is open now. `unsure`: what was saved may be out of date."""
        flags = self._tables.used(self._columns.node_flags, NODES)
        flags[flags & DIRTY != 0] |= RETIRED
        flags &= ~np.uint8(HELD)
        if unsure:
            flags |= UNSURE

    def trust_for_ever(self) -> None:
        tables = self._tables
        nodes = tables.used(tables.entry_node, ENTRIES)
        trusted = (nodes != 0) & ~tables.have(nodes, UNSURE)
        trusted[ROOT] &= tables.attrs(ROOT).nlink != 0
        tables.used(self._columns.fresh_until, ENTRIES)[trusted] = math.inf

    def reindex(self) -> None:
        """Work out afresh all that follows from the lasting columns."""
        tables = self._tables
        self._reindex_names()
        self._reindex_inodes()
        self._reindex_blocks()
        rows, stored = tables.stored_rows(), tables.used(self._columns.stored_bytes, NODES)
        owners, sizes = np.asarray(tables.block_node)[rows], np.asarray(tables.block_size)[rows]
        stored[:] = np.bincount(owners, sizes, len(stored))

    # Entries

    def ensure_entry(self, folder: int, name: bytes) -> int:
        with self._lock:
            entry = self._tables.find(folder, name)
            if not entry:
                entry = self._take(ENTRIES, 1, self._columns.entry_parent)
                self.place_entry(entry, folder, name)
                if self._by_name.is_crowded(entry):
                    self._reindex_names()
            return entry

    def ensure_entries(self, folders: np.ndarray, names: list[bytes]) -> np.ndarray:
        """As `ensure_entry` for each name and its folder, but far faster."""
        batch = NameBatch(folders, names)
        with self._lock:
            entries = batch.find(self._tables)
            if len(new := batch.firsts(entries == 0)):
                entries[new] = self._add_entries(batch, new)
                if not entries.all():
                    entries = batch.find(self._tables)
            for i in np.flatnonzero(entries == 0).tolist():  # two names with one hash
                entries[i] = self.ensure_entry(int(folders[i]), names[i])
        return entries

    def _add_entries(self, batch: NameBatch, chosen: np.ndarray) -> np.ndarray:
        columns = self._columns
        text, starts = batch.text_of(chosen)
        place = self._take(TEXT, len(text), columns.text)
        first = self._take(ENTRIES, len(chosen), columns.entry_parent)
        rows = np.arange(first, first + len(chosen), dtype=np.uint32)
        np.asarray(columns.text)[place : place + len(text)] = text
        np.asarray(columns.entry_name)[rows] = place + starts
        np.asarray(columns.entry_hash)[rows] = batch.digests[chosen]
        fence()
        np.asarray(columns.entry_parent)[rows] = batch.folders[chosen]
        if self._by_name.is_crowded(int(rows[-1])):
            self._reindex_names()
        else:
            self._by_name.add_many(batch.codes[chosen], rows)
        self.revision += 1
        return rows

    def place_entry(self, entry: int, folder: int, name: bytes) -> None:
        """Give an entry, and so all below it, a new place in the tree."""
        columns = self._columns
        with self._lock:
            if parent := columns.entry_parent[entry]:
                self._by_name.remove(columns.entry_hash[entry] + parent * GOLDEN, entry)
                columns.entry_parent[entry] = 0
            columns.entry_name[entry] = self.add_text(name)
            columns.entry_hash[entry] = digest = xxh32_intdigest(name)
            fence()
            columns.entry_parent[entry] = folder
            self._by_name.add(digest + folder * GOLDEN, entry)
            self.revision += 1

    def point(self, entry: int, node: int) -> None:
        """Have the name lead to `node`, or with 0 to nothing."""
        with self._lock:
            self._columns.entry_node[entry] = node
            self.revision += 1

    def set_pinned(self, entries: np.ndarray, pinned: int | np.ndarray) -> None:
        with self._lock:
            np.asarray(self._columns.entry_pinned)[entries] = pinned
            self.revision += 1

    def trust(self, entry: int, checked_at: float, until: float) -> None:
        with self._lock:
            self._columns.checked_at[entry] = checked_at
            self.unmark(self._columns.entry_node[entry], UNSURE)
            self._columns.fresh_until[entry] = until

    def doubt(self, entry: int) -> None:
        """Have the origin asked at the entry's next use."""
        with self._lock:
            self._columns.fresh_until[entry] = 0
            self.mark(self._columns.entry_node[entry], UNSURE)

    def doubt_below(self, entry: int) -> None:
        with self._lock:
            entries = self._tables.below([entry])
            np.asarray(self._columns.fresh_until)[entries] = 0
            np.asarray(self._columns.node_flags)[self._tables.nodes_of(entries)] |= UNSURE
            self.revision += 1

    # Nodes

    def add_node(self, entry: int, attrs: Attrs, target: bytes = b"") -> int:
        """`target`: of a symlink. The entry does not lead to the node until `point`."""
        columns = self._columns
        with self._lock:
            node = self._take(NODES, 1, columns.node_entry)
            self._set_attrs(node, attrs)
            columns.node_entry[node] = entry
            if stat.S_ISLNK(attrs.mode):
                columns.node_data[node] = self.add_text(target)
            self._by_inode.add(attrs.ino ^ attrs.ino >> 32, node)
            if self._by_inode.is_crowded(node):
                self._reindex_inodes()
            return node

    def update(self, node: int, attrs: Attrs) -> None:
        """New attributes. Content that may differ must have been dropped or set aside."""
        fresh_until = self._columns.fresh_until
        with self._lock:
            entry = self._columns.node_entry[node]
            until, fresh_until[entry] = fresh_until[entry], 0
            fence()
            self._set_attrs(node, attrs)
            self.unmark(node, NO_XATTRS)
            self._columns.admitted[node] = 0
            fresh_until[entry] = math.nextafter(until, 0)  # a racing reader sees it move
            self.revision += 1

    def set_main_name(self, node: int, entry: int) -> None:
        with self._lock:
            self._columns.node_entry[node] = entry
            self.revision += 1

    def set_identity(self, node: int, identity: int) -> None:
        self._columns.identity[node] = identity

    def admit(self, node: int, uid: int) -> None:
        """The origin lets this user read the file, and may refuse others despite its mode."""
        with self._lock:
            self._columns.admitted[node] = (uid + 1) & 0xFFFFFFFF
            self.mark(node, PRIVATE)

    def mark(self, node: int, flags: int) -> None:
        with self._lock:
            self._set_flags(node, self._columns.node_flags[node] | flags)

    def unmark(self, node: int, flags: int) -> None:
        with self._lock:
            self._set_flags(node, self._columns.node_flags[node] & ~flags)

    def count_open(self, node: int, change: int) -> None:
        opens = self._columns.opens[KEEPER_LANE]
        with self._lock:
            opens[node] = (opens[node] + change) & 0xFFFF

    def count_writer(self, node: int, change: int) -> None:
        with self._lock:
            self._columns.writers[node] = max(self._columns.writers[node] + change, 0)
            self.count_open(node, change)

    def retire_unless_open(self, node: int) -> bool:
        with self._lock:
            if self._tables.open_count(node):
                return False
            self.mark(node, RETIRED)
            if self._tables.open_count(node):  # a server counts first, and then looks at the flag
                self.unmark(node, RETIRED)
                return False
            return True

    def ask_to_forget(self, kind: int, rows: np.ndarray | int) -> None:
        """Count up, past what has been sent, for these ENTRIES or NODES."""
        prefix = "entry" if kind == ENTRIES else "node"
        asked, sent = (np.asarray(self._tables.writable[prefix + n]) for n in ("_asked", "_sent"))
        chosen = np.atleast_1d(rows)
        with self._lock:
            counts = asked[chosen] + np.uint8(1)
            asked[chosen] = counts + (counts == sent[chosen])

    # Content

    def ensure_stamp(self, node: int) -> int:
        """Ready the node for content. A stamp is random, so no crash can make one recur."""
        tables, columns = self._tables, self._columns
        with self._lock:
            if not columns.node_stamp[node]:
                if tables.sizes[node] and not columns.node_data[node]:
                    first = self._take(BLOCKS, 1, columns.block_node)
                    columns.block_node[first] = node
                    columns.node_data[node] = first
                fence()
                columns.node_stamp[node] = int.from_bytes(os.urandom(8), "little") | 1
                self.revision += 1
            return columns.node_stamp[node]

    def clear_stamp(self, node: int) -> None:
        """Only after `unplace` of its blocks, which a crash must not leave to the next stamp."""
        with self._lock:
            self.revision += bool(self._columns.node_stamp[node])
            self._columns.node_stamp[node] = self._columns.fed[node] = 0
            self.unmark(node, RACY | UNPROVEN)

    def add_block(self, node: int, span: range, is_coming: Callable[[int], bool]) -> int:
        """The row for bytes of a stamped node that lie in one zone, and that no block holds.

        A zone's idle rows are used again, so it never has more than it once needed at a time.
        """
        tables, columns, zone = self._tables, self._columns, span.start // self._tables.block_bytes
        with self._lock:
            row = first = columns.node_data[node]
            if span.start:
                idle = (
                    (abs(columns.block_start[row] - span.start), row)
                    for row in tables.rows_in_zone(node, zone)
                    if row != first and not columns.block_segment[row] and not is_coming(row)
                )
                row = min(idle, default=(0, 0))[1]  # the nearest: the policy remembers it by row
            is_new = not row
            row = row or self._take(BLOCKS, 1, columns.block_node)
            columns.block_start[row], columns.block_size[row] = span.start, len(span)
            columns.block_node[row] = node
            if is_new:
                self._by_zone.add(node * GOLDEN + zone, row)
                self._indexed_blocks += 1
                if self._by_zone.is_crowded(self._indexed_blocks):
                    self._reindex_blocks()
            return row

    def place(self, segment: int, records: Iterable[tuple[int, range, int, int]]) -> None:
        """Blocks that were not stored now are: each a row, its span, an offset and a length."""
        columns = self._columns
        with self._lock:
            for row, span, offset, length in records:
                columns.block_start[row], columns.block_size[row] = span.start, len(span)
                columns.block_length[row] = length
                fence()  # see `Tables.record`
                columns.block_offset[row] = offset
                fence()
                columns.block_segment[row] = segment
                columns.stored_bytes[columns.block_node[row]] += len(span)
            self.revision += 1
            self.placements += 1

    def unplace(self, rows: np.ndarray) -> None:
        """Blocks that were stored, each named once, no longer are."""
        columns = self._columns
        with self._lock:
            nodes, places = np.unique(np.asarray(columns.block_node)[rows], return_inverse=True)
            sizes = np.bincount(places, np.asarray(columns.block_size)[rows])
            np.asarray(columns.stored_bytes)[nodes] -= sizes.astype(np.uint64)
            np.asarray(columns.block_segment)[rows] = 0
            self.revision += 1
            self.placements += 1

    def add_text(self, value: bytes) -> int:
        text = self._columns.text
        with self._lock:
            place = self._take(TEXT, 2 + len(value), text)
            text[place : place + 2 + len(value)] = len(value).to_bytes(2, "little") + value
            return place

    def _set_attrs(self, node: int, attrs: Attrs) -> None:
        # Not pack_into, which first zeroes what another process may be reading.
        self._columns.node_attrs[node * ATTRS.size : (node + 1) * ATTRS.size] = ATTRS.pack(*attrs)

    def _set_flags(self, node: int, flags: int) -> None:
        self.revision += bool((self._columns.node_flags[node] ^ flags) & ~HELD)
        self._columns.node_flags[node] = flags

    def _take(self, kind: int, count: int, column: Column) -> int:
        first = self._columns.counts[kind]
        if first + count > len(column):
            raise OSError(errno.ENOMEM, "more files than this machine's memory can describe")
        self._columns.counts[kind] = first + count
        return first

    def _reindex_names(self) -> None:
        tables = self._tables
        parents = tables.used(tables.entry_parent, ENTRIES)
        self._by_name.rebuild(tables.used(tables.entry_hash, ENTRIES) + parents * np.uint32(GOLDEN))

    def _reindex_inodes(self) -> None:
        inodes = self._tables.used(self._tables.inodes, NODES)
        self._by_inode.rebuild(inodes ^ inodes >> np.uint64(32))

    def _reindex_blocks(self) -> None:
        tables = self._tables
        starts = tables.used(tables.block_start, BLOCKS)
        rows = np.flatnonzero(starts)
        nodes = np.asarray(tables.block_node)[rows].astype(np.uint64)
        zones = starts[rows] // np.uint64(tables.block_bytes)
        self._by_zone.rebuild(nodes * np.uint64(GOLDEN) + zones, rows)
        self._indexed_blocks = len(rows)
