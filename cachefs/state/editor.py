"""The tables' owner: the keeper changes them only through these methods and those of `rows`.

Each takes `tables.lock`, and tells `changes` before it writes to a lasting column. Other processes
read meanwhile, so a row is filled before anything points to it, and a row passes to another file
only after `tree/recycling.py` has found that nobody holds it. A keeper that is killed between two
statements leaves tables that `reindex` makes whole.
"""

from __future__ import annotations

import math
import random
import stat
from collections.abc import Callable, Iterable
from types import SimpleNamespace

import numpy as np
from xxhash import xxh32_intdigest

from cachefs.attrs import Attrs
from cachefs.state.board import KEEPER_LANE
from cachefs.state.changes import Changes
from cachefs.state.columns import (
    BLOCKS,
    DIRTY,
    ENTRIES,
    GROUP_ROWS,
    HELD,
    NO_XATTRS,
    NODE_ATTRS,
    NODES,
    PRIVATE,
    PROFILE,
    PROFILES,
    RACY,
    RETIRED,
    ROOT,
    TABLES,
    TEXT,
    UNPROVEN,
    UNSURE,
)
from cachefs.state.index import Index
from cachefs.state.memory import release
from cachefs.state.names import NameBatch
from cachefs.state.ordering import fence
from cachefs.state.parallel import run_all
from cachefs.state.rows import Rows
from cachefs.state.tables import GOLDEN, Tables

Name = tuple[int, bytes]  # a folder's entry, and a name in it

_MOST_REMEMBERED_PROFILES = 1 << 16
_NODES_PER_BUCKET = 4  # only the keeper looks them up, once for each new file


class Editor:
    def __init__(self, tables: Tables) -> None:
        self._tables, self._lock = tables, tables.lock
        self._columns = columns = SimpleNamespace(**tables.writable)
        self._arrays = {name: array for name, (array, _) in self.lasting_columns().items()}
        self.changes = Changes(self._arrays)
        self._put = self.changes.put  # in a lasting column
        self.rows = Rows(tables, self._arrays, self.changes)
        names = columns.name_heads, columns.name_links, columns.name_mask
        inodes = columns.inode_heads, columns.inode_links, columns.inode_mask
        zones = columns.block_heads, columns.block_links, columns.block_mask
        self._by_name, self._by_zone = (
            Index(names, self._name_codes),
            Index(zones, self._zone_codes),
        )
        self._by_inode = Index(inodes, self._inode_codes, _NODES_PER_BUCKET)
        self._profiles: dict[bytes, int] = {}
        self.deaths = 0  # counts up when a name loses its node
        self.placements = 0  # counts up when a block is stored, moved or forgotten

    @property
    def revision(self) -> int:
        """Counts up when a checkpoint would differ."""
        return self.changes.count

    # As a keeper starts

    def lasting_columns(self) -> dict[str, tuple[np.ndarray, int]]:
        """The columns that outlive a mount, each with the count that says how many rows it has."""
        arrays = {c: np.asarray(self._tables.writable[c.name]) for c in TABLES if c.lasting}
        return {
            c.name: (array.reshape(-1, c.width) if c.width > 1 else array, c.rows)
            for c, array in arrays.items()
        }

    def note_all_changed(self) -> None:
        """The next checkpoint must compare every page with the saved one."""
        for name, (_, kind) in self.lasting_columns().items():
            self.changes.note(name, 0, self._columns.counts[kind])

    def set_count(self, kind: int, rows: int) -> None:
        self._columns.counts[kind] = rows

    def reset(self) -> None:
        """Know nothing but that there is a root."""
        columns = self._columns
        for column, kind in self.lasting_columns().values():
            release(column[: columns.counts[kind]])
        columns.counts[ENTRIES] = columns.counts[NODES] = ROOT + 1
        columns.counts[BLOCKS], columns.counts[TEXT], columns.counts[PROFILES] = 1, 2, 1
        columns.has_pins[0], self._profiles = 0, {}
        columns.entry_node[ROOT] = columns.node_entry[ROOT] = ROOT
        self._set_attrs(ROOT, Attrs(0, 0, 0, 0, 0, 0, stat.S_IFDIR, 0, 0, 0, 0))

    def forget_last_mount(self, unsure: bool) -> None:
        """No file is open now. `unsure`: what was saved may be out of date."""
        flags = self._tables.used(self._columns.node_flags, NODES)
        self.changes.note("node_flags", 0, len(flags))
        flags[flags & DIRTY != 0] |= RETIRED
        flags &= ~np.uint8(HELD)
        if unsure:
            flags |= UNSURE

    def note_pins(self) -> None:
        self._columns.has_pins[0] = True

    def trust_for_ever(self) -> None:
        tables, fresh_until = self._tables, np.asarray(self._columns.fresh_until)
        for entries in tables.batches(ENTRIES):
            nodes = self._arrays["entry_node"][entries]
            trusted = (nodes != 0) & ~tables.have(nodes, UNSURE)
            fresh_until[entries] = np.where(trusted, math.inf, 0)
        if not tables.attrs(ROOT).nlink:
            fresh_until[ROOT] = 0

    def reindex(self) -> None:
        """Work out afresh all that follows from the lasting columns."""
        run_all([self._reindex_names, self._reindex_blocks, self._reindex_inodes])

    # Entries

    def ensure_entry(self, folder: int, name: bytes) -> int:
        with self._lock:
            entry = self._tables.find(folder, name)
            if not entry:
                entry = self.rows.take(ENTRIES)
                self.place_entry(entry, folder, name)
            self.rows.revive(ENTRIES, entry)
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
            self.rows.revive(ENTRIES, np.append(entries, folders))
        return entries

    def _add_entries(self, batch: NameBatch, chosen: np.ndarray) -> np.ndarray:
        text, starts = batch.text_of(chosen)
        place = self.rows.append(TEXT, len(text))
        first = self.rows.append(ENTRIES, len(chosen))
        rows = np.arange(first, first + len(chosen), dtype=np.uint32)
        self.changes.note("text", place, len(text))
        self._arrays["text"][place : place + len(text)] = text
        self._put_all("entry_name", rows, place + starts)
        self._put_all("entry_hash", rows, batch.digests[chosen])
        fence()
        self._put_all("entry_parent", rows, folders := batch.folders[chosen])
        for group in range(first // GROUP_ROWS, int(rows[-1]) // GROUP_ROWS + 1):
            theirs = folders[max(group * GROUP_ROWS - first, 0) : (group + 1) * GROUP_ROWS - first]
            self._note_parents(group, int(theirs.min()), int(theirs.max()))
        self._by_name.add_many(batch.codes[chosen], rows)
        return rows

    def place_entry(self, entry: int, folder: int, name: bytes) -> None:
        """Give an entry, and so all below it, a new place in the tree."""
        with self._lock:
            self.rows.revive(ENTRIES, [entry, folder])
            self._unlink(entry)
            self._put("entry_name", entry, self.add_text(name))
            self._put("entry_hash", entry, digest := xxh32_intdigest(name))
            self._note_parents(entry // GROUP_ROWS, folder, folder)
            fence()
            self._put("entry_parent", entry, folder)
            self._by_name.add(digest + folder * GOLDEN, entry)

    def point(self, entry: int, node: int) -> None:
        """Have the name lead to `node`, or with 0 to nothing."""
        with self._lock:
            self.rows.revive(ENTRIES, entry)
            self.rows.revive(NODES, node)
            self.deaths += bool(self._columns.entry_node[entry] and not node)
            self._put("entry_node", entry, node)

    def set_pinned(self, entries: np.ndarray, pinned: int | np.ndarray) -> None:
        with self._lock:
            self.rows.revive(ENTRIES, entries)
            self._columns.has_pins[0] = True
            self._put_all("entry_pinned", entries, pinned)

    def trust(self, entry: int, checked_at: float, until: float) -> None:
        columns = self._columns
        with self._lock:
            columns.checked_at[entry] = checked_at
            if columns.node_flags[node := columns.entry_node[entry]] & UNSURE:
                self.unmark(node, UNSURE)
            fence()
            columns.fresh_until[entry] = until

    def doubt(self, entry: int) -> None:
        """Have the origin asked at the entry's next use."""
        with self._lock:
            self._columns.fresh_until[entry] = 0
            self.mark(self._columns.entry_node[entry], UNSURE)

    def doubt_below(self, entry: int) -> None:
        with self._lock:
            entries = self._tables.below([entry])
            np.asarray(self._columns.fresh_until)[entries] = 0
            nodes = self._tables.nodes_of(entries)
            self._put_all("node_flags", nodes, self._arrays["node_flags"][nodes] | UNSURE)

    # Nodes

    def add_node(self, entry: int, attrs: Attrs, target: bytes = b"") -> int:
        """`target`: of a symlink. The entry does not lead to the node until `point`."""
        columns = self._columns
        with self._lock:
            node = self.rows.take(NODES)
            if columns.turnovers[0]:
                columns.node_generation[node] = columns.turnovers[0]
            self.rows.revive(ENTRIES, entry)
            self._set_attrs(node, attrs)
            self._put("node_entry", node, entry)
            self._set_flags(node, 0)  # a vacant row counts as retired
            if stat.S_ISLNK(attrs.mode):
                self._put("node_data", node, self.add_text(target))
            self._by_inode.add(_inode_code(attrs.ino), node)
            return node

    def update(self, node: int, attrs: Attrs) -> None:
        """New attributes. Content that may differ must have been dropped or set aside."""
        fresh_until = self._columns.fresh_until
        with self._lock:
            entry = self._columns.node_entry[node]
            until, fresh_until[entry] = fresh_until[entry], 0
            fence()
            if (known := self._tables.inodes[node]) != attrs.ino:
                self._by_inode.remove(_inode_code(known), node)
            self._set_attrs(node, attrs)
            if known != attrs.ino:
                self._by_inode.add(_inode_code(attrs.ino), node)
            self.unmark(node, NO_XATTRS)
            self._columns.admitted[node] = 0
            fresh_until[entry] = math.nextafter(until, 0)  # a racing reader sees it move

    def set_main_name(self, node: int, entry: int) -> None:
        with self._lock:
            self.rows.revive(ENTRIES, entry)
            self._put("node_entry", node, entry)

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
        names = (f"{prefix}_{name}" for name in ("asked", "sent", "groups_asked"))
        asked, sent, groups = (np.asarray(self._tables.writable[name]) for name in names)
        chosen = np.atleast_1d(rows)
        with self._lock:
            groups[chosen // GROUP_ROWS] = True
            counts = asked[chosen] + np.uint8(1)
            asked[chosen] = counts + (counts == sent[chosen])

    # Content

    def ensure_stamp(self, node: int) -> int:
        """Ready the node for content. A stamp is random, so no crash can make one recur."""
        tables, columns = self._tables, self._columns
        with self._lock:
            if not columns.node_stamp[node]:
                if tables.sizes[node] and not columns.node_data[node]:
                    first = self.rows.take(BLOCKS)
                    self._put("block_node", first, node)
                    self._put("node_data", node, first)
                fence()
                # Each fork seeds this anew. `os.urandom` would give up the GIL with the lock held.
                self._put("node_stamp", node, random.getrandbits(64) | 1)
            return columns.node_stamp[node]

    def clear_stamp(self, node: int) -> None:
        """Only after `unplace` of its blocks, which a crash must not leave to the next stamp."""
        with self._lock:
            if self._columns.node_stamp[node]:
                self._put("node_stamp", node, 0)
            self._columns.fed[node] = 0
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
            row = row or self.rows.take(BLOCKS)
            self._set_span(row, span)
            self._put("block_node", row, node)
            if is_new:
                self._by_zone.add(node * GOLDEN + zone, row)
            return row

    def place(self, segment: int, records: Iterable[tuple[int, range, int, int]]) -> None:
        """Blocks that were not stored now are: each a row, its span, an offset and a length."""
        columns = self._columns
        with self._lock:
            for row, span, offset, length in records:
                self._set_span(row, span)
                self._put("block_length", row, length)
                fence()  # see `Tables.record`
                self._put("block_offset", row, offset)
                fence()
                self._put("block_segment", row, segment)
                columns.stored_bytes[columns.block_node[row]] += len(span)
            self.placements += 1

    def unplace(self, rows: np.ndarray) -> None:
        """Blocks that were stored, each named once, no longer are."""
        columns = self._columns
        with self._lock:
            nodes, places = np.unique(np.asarray(columns.block_node)[rows], return_inverse=True)
            sizes = np.bincount(places, np.asarray(columns.block_size)[rows])
            np.asarray(columns.stored_bytes)[nodes] -= sizes.astype(np.uint64)
            self._put_all("block_segment", rows, 0)
            self.placements += 1

    def add_text(self, value: bytes) -> int:
        with self._lock:
            place = self.rows.take(TEXT, 2 + len(value))
            self._put_bytes("text", place, len(value).to_bytes(2, "little") + value)
            return place

    # Before `rows.vacate`

    def withdraw_nodes(self, nodes: np.ndarray) -> np.ndarray:
        """Put unused nodes beyond finding. Returns those that have not been revived."""
        with self._lock:
            nodes = self.rows.unrevived(NODES, nodes)
            named = nodes[np.asarray(self._tables.modes)[nodes] != 0]
            self._by_inode.remove_many(named)
            return nodes

    def withdraw_entries(self, entries: np.ndarray) -> np.ndarray:
        """Likewise."""
        with self._lock:
            entries = self.rows.unrevived(ENTRIES, entries)
            for entry in entries.tolist():
                self._unlink(entry)
            return entries

    def withdraw_blocks(self, rows: np.ndarray) -> None:
        """Of withdrawn nodes, which a checkpoint may still save after these rows have gone."""
        with self._lock:
            self._by_zone.remove_many(rows[self._tables.starts(rows) != 0])
            self._put_all("node_data", self._arrays["block_node"][rows], 0)

    def _unlink(self, entry: int) -> None:
        if parent := self._columns.entry_parent[entry]:
            self._by_name.remove(self._columns.entry_hash[entry] + parent * GOLDEN, entry)
            self._put("entry_parent", entry, 0)

    def _put_all(self, name: str, rows: np.ndarray, values: np.ndarray | int) -> None:
        self.changes.note_all(name, rows)
        self._arrays[name][rows] = values

    def _put_bytes(self, name: str, row: int, value: bytes) -> None:
        # Not pack_into, which first zeroes what another process may be reading.
        width = self._arrays[name].strides[0]
        self.changes.note(name, row, len(value) // width)
        self._tables.writable[name][row * width : row * width + len(value)] = value

    def _set_attrs(self, node: int, attrs: Attrs) -> None:
        shared = PROFILE.pack((attrs.blocks - (attrs.size >> 9)) % (1 << 64), *attrs[7:])
        if not (profile := self._profiles.get(shared)):
            if len(self._profiles) > _MOST_REMEMBERED_PROFILES:
                self._profiles.clear()
            profile = self._profiles[shared] = self.rows.take(PROFILES)
            self._put_bytes("profiles", profile, shared)
            fence()
        self._put_bytes("node_attrs", node, NODE_ATTRS.pack(*attrs[:2], *attrs[3:7], profile))

    def _set_flags(self, node: int, flags: int) -> None:
        if not (changed := self._columns.node_flags[node] ^ flags):
            return
        if changed & RETIRED:
            self.rows.revive(NODES, node)
        if changed & ~HELD:
            self._put("node_flags", node, flags)
        else:
            self._columns.node_flags[node] = flags

    def _set_span(self, row: int, span: range) -> None:
        if span.start:  # else it is its file's first row, which never had another start
            self._put("block_start", row, span.start)
        self._put("block_size", row, len(span))

    def _note_parents(self, group: int, least: int, most: int) -> None:
        columns = self._columns
        columns.least_parent[group] = min(least, columns.least_parent[group] or least)
        columns.most_parent[group] = max(most, columns.most_parent[group])

    def _reindex_names(self) -> None:
        tables = self._tables
        parents = tables.used(tables.entry_parent, ENTRIES)
        groups = np.arange(0, len(parents), GROUP_ROWS)
        least = np.minimum.reduceat(parents, groups).clip(ROOT)
        np.asarray(self._columns.least_parent)[: len(groups)] = least
        np.asarray(self._columns.most_parent)[: len(groups)] = np.maximum.reduceat(parents, groups)
        placed = (_where(batch, parents[batch] != 0) for batch in tables.batches(ENTRIES))
        self._by_name.rebuild(len(parents), placed)

    def _reindex_inodes(self) -> None:
        tables = self._tables
        modes = np.asarray(tables.modes)
        filled = (_where(batch, modes[batch] != 0) for batch in tables.batches(NODES))
        self._by_inode.rebuild(tables.counts[NODES], filled)
        profiles = self._arrays["profiles"][: tables.counts[PROFILES]]
        latest = range(1, len(profiles))[-_MOST_REMEMBERED_PROFILES // 2 :]
        self._profiles = {profiles[row].tobytes(): row for row in latest}

    def _reindex_blocks(self) -> None:
        tables, arrays, later = self._tables, self._arrays, []
        release(stored := tables.used(self._columns.stored_bytes, NODES))
        for batch in tables.batches(BLOCKS):
            sizes = arrays["block_size"][batch] * (arrays["block_segment"][batch] != 0)
            nodes = arrays["block_node"][batch].astype(np.intp)
            np.add.at(stored, nodes, sizes.astype(np.uint64))
            rows = np.arange(batch.start, batch.stop, dtype=np.uint32)
            rows = rows[arrays["node_data"].take(nodes) != rows]
            later.append(rows[arrays["block_start"][rows] != 0])
        self._by_zone.rebuild(sum(map(len, later)), (rows for rows in later if len(rows)))

    def _name_codes(self, entries: np.ndarray | slice) -> np.ndarray:
        arrays = self._arrays
        return arrays["entry_hash"][entries] + arrays["entry_parent"][entries] * np.uint32(GOLDEN)

    def _inode_codes(self, nodes: np.ndarray | slice) -> np.ndarray:
        inodes = np.asarray(self._tables.inodes)[nodes]
        return (inodes ^ inodes >> np.uint64(32)).astype(np.uint32)

    def _zone_codes(self, rows: np.ndarray | slice) -> np.ndarray:
        zones = self._arrays["block_start"][rows] // np.uint64(self._tables.block_bytes)
        return self._arrays["block_node"][rows] * np.uint32(GOLDEN) + zones.astype(np.uint32)


def _inode_code(ino: int) -> int:
    return ino ^ ino >> 32


def _where(batch: slice, chosen: np.ndarray) -> np.ndarray | slice:
    return batch if chosen.all() else batch.start + np.flatnonzero(chosen)
