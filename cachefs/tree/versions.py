"""Decides what the origin's word on a name means: its node carries on, or retires for a new one.

It never calls the origin. Each method is one step under `tables.lock`; any keeper thread may call.
"""

from __future__ import annotations

import stat
import time
from typing import TYPE_CHECKING

import numpy as np

from cachefs.attrs import Attrs
from cachefs.cache.blocks import BlockCache
from cachefs.errors import changed_at_origin
from cachefs.origin.folder import Origin
from cachefs.state.columns import DIRTY, ENTRIES, NO_XATTRS, RACY, RETIRED, ROOT
from cachefs.state.editor import Name
from cachefs.state.invalidations import Invalidations
from cachefs.state.lock import locked
from cachefs.state.mount import MountState
from cachefs.tree.name_locks import NameLocks

if TYPE_CHECKING:
    from cachefs.redis_tier.tier import SharedTier

_FINE_TICK_NS = 12_000_000  # the kernel's clock for timestamps moves at least every 10 ms
_COARSE_TICK_NS = 2_000_000_000


def settling_s(attrs: Attrs) -> float:
    """For how much longer another change could leave the timestamps as they are."""
    tick_ns = _FINE_TICK_NS if attrs.ctime_ns % 1_000_000_000 else _COARSE_TICK_NS
    age_ns = time.time_ns() - attrs.ctime_ns
    return (tick_ns - age_ns) / 1e9 if abs(age_ns) < tick_ns else 0.0


def grants_the_same(before: Attrs, after: Attrs) -> bool:
    return (before.mode, before.uid, before.gid) == (after.mode, after.uid, after.gid)


class Versions:
    def __init__(
        self,
        state: MountState,
        origin: Origin,
        cache: BlockCache,
        locks: NameLocks,
        invalidations: Invalidations,
        shared: SharedTier | None,
    ) -> None:
        self._tables, self._editor, self.lock = state.tables, state.editor, state.tables.lock
        self._origin, self._cache, self._locks = origin, cache, locks
        self._invalidations, self._shared = invalidations, shared
        self._ttl_s = state.config.ttl_s
        self.changes = 0  # nodes retired or soiled for a change outside the mount
        self.written: set[int] = set()  # dirty nodes that we have written since the last `follow`
        # By node: it may have a name besides its `node_entry`, which only a scan can find.
        self._has_aliases = np.zeros(len(self._tables.node_flags), bool)
        nodes = self._tables.used(self._tables.entry_node, ENTRIES)
        is_alias = np.asarray(self._tables.node_entry)[nodes] != np.arange(len(nodes), dtype="u4")
        self._has_aliases[nodes[is_alias]] = True

    def is_same_file(self, known: Attrs, attrs: Attrs) -> bool:
        same_kind = stat.S_IFMT(known.mode) == stat.S_IFMT(attrs.mode)
        return same_kind and (known.ino == attrs.ino or not self._origin.is_stable(known.ino))

    def is_same_version(self, node: int, attrs: Attrs) -> bool:
        known = self._tables.attrs(node)
        return known.version == attrs.version and self.is_same_file(known, attrs)

    @locked
    def observe(self, entry: int, attrs: Attrs | None, asked_at: float, target: bytes = b"") -> int:
        """The origin has shown `attrs` (None: nothing) under this name. Returns its node."""
        tables, editor = self._tables, self._editor
        node = tables.entry_node[entry]
        if node and (
            attrs is None or tables.has(node, RETIRED) or not self._carries_on(entry, node, attrs)
        ):
            if entry == ROOT:
                raise changed_at_origin()
            self.changes += 1
            self._invalidations.entry(entry)
            self._invalidations.node(node)
            self.detach(entry, outside=True)
            node = 0
        if attrs is None:
            return 0
        if not node:
            node = self._twin(entry, attrs) or editor.add_node(entry, attrs, target)
            editor.point(entry, node)
        editor.trust(entry, asked_at + self._ttl_s)
        return node

    @locked
    def add_name(self, name: Name, node: int) -> int:
        """A hard link was made. Returns its entry."""
        entry = self._editor.ensure_entry(*name)
        if self._tables.entry_node[entry]:
            self.detach(entry)
        self._has_aliases[node] = True
        self._editor.point(entry, node)
        return entry

    @locked
    def swap_files(self, entries: tuple[int, int]) -> None:
        """A file's entry stays, and with it the name's pin and its place in plans."""
        tables, editor = self._tables, self._editor
        nodes = [tables.entry_node[entry] for entry in entries]
        for source, target, node in zip(entries, entries[::-1], nodes, strict=True):
            editor.point(target, node)
            if node and tables.node_entry[node] == source:
                editor.set_main_name(node, target)

    @locked
    def follow(self, node: int, attrs: Attrs) -> bool:
        """New attributes for a node, if it is dirty. Another's change outdates its pages."""
        if not self._tables.has(node, DIRTY):
            return False
        if node not in self.written and self._tables.attrs(node).version != attrs.version:
            self._invalidations.node(node)
        self.written.discard(node)
        self._editor.update(node, attrs)
        return True

    @locked
    def detach(self, entry: int, outside: bool = False) -> None:
        """The name no longer leads to its node, which retires unless another name still does."""
        tables, editor = self._tables, self._editor
        node = tables.entry_node[entry]
        editor.point(entry, 0)
        attrs = tables.attrs(node)
        if stat.S_ISDIR(attrs.mode):
            if outside:
                editor.doubt_below(entry)
        elif attrs.nlink and tables.node_entry[node] != entry:
            editor.doubt(tables.node_entry[node])
            return
        # After a change of ours the link count is already the new one.
        elif attrs.nlink > (1 if outside else 0) and (others := self._names_of(node)):
            editor.set_main_name(node, others[0])
            editor.doubt(others[0])
            return
        self.retire(node)

    @locked
    def supersede(self, node: int) -> None:
        """The file has changed outside: open files keep this node, and its names get another."""
        tables = self._tables
        self.retire(node)
        self.distrust_copies(node)
        is_linked = tables.attrs(node).nlink > 1 and not stat.S_ISDIR(tables.modes[node])
        for entry in self._names_of(node) if is_linked else [tables.node_entry[node]]:
            self._invalidations.entry(entry)

    @locked
    def retire(self, node: int) -> None:
        self._editor.mark(node, RETIRED)
        self.drop_if_dead(node)

    @locked
    def drop_if_dead(self, node: int) -> None:
        if self._tables.has(node, RETIRED) and not self._tables.open_count(node):
            self._cache.drop(node)

    @locked
    def soil(self, node: int) -> None:
        """From now until its last writer closes, only the origin knows this file."""
        self._editor.mark(node, DIRTY)
        self._cache.drop(node)

    @locked
    def settle(self, node: int, attrs: Attrs) -> None:
        """Its last writer has closed it."""
        self._editor.update(node, attrs)
        self._editor.unmark(node, DIRTY)
        self.written.discard(node)
        self._invalidations.node(node)  # our own writes would have masked those of others

    def distrust_copies(self, node: int) -> None:
        """What the kernel and the shared tier hold of the file may be outdated."""
        if self._shared:
            self._shared.distrust(self._tables.attrs(node))
        self._invalidations.node(node)

    @locked
    def distrust_content(self, node: int) -> None:
        """The bytes may have changed although the attributes did not."""
        self._cache.drop(node)
        self.distrust_copies(node)

    @locked
    def outdate(self, node: int) -> None:
        """As `distrust_content`, but those who have the file open keep to their version."""
        if self._tables.open_count(node) and not self._tables.writers[node]:
            self.supersede(node)
        else:
            self.distrust_content(node)

    def _names_of(self, node: int) -> list[int]:
        tables = self._tables
        if not self._has_aliases[node]:
            entry = tables.node_entry[node]
            return [entry] if tables.entry_node[entry] == node else []
        return np.flatnonzero(tables.used(tables.entry_node, ENTRIES) == node).tolist()

    def _carries_on(self, entry: int, node: int, attrs: Attrs) -> bool:
        tables, editor = self._tables, self._editor
        known = tables.attrs(node)
        if entry != ROOT and not self.is_same_file(known, attrs):
            return False
        if stat.S_ISDIR(attrs.mode):
            if known.version != attrs.version:
                editor.unmark(node, NO_XATTRS)  # before the kernel is told to ask again
            if known.nlink and not grants_the_same(known, attrs):
                editor.doubt_below(entry)
                self._invalidations.entry(entry)
            if known.version != attrs.version:
                self._invalidations.node(node)
        elif tables.writers[node] and known.ino == attrs.ino:
            # Writers share one file, its locks and its mappings, so they keep one node.
            if not self.follow(node, attrs) and known.version != attrs.version:
                self.changes += 1
                self.soil(node)
                self._invalidations.node(node)
        elif known.version != attrs.version or tables.has(node, DIRTY):
            self.supersede(node)
            return False
        elif tables.has(node, RACY):
            self.distrust_content(node)
        if known[:3] != attrs[:3] or known[4:] != attrs[4:]:  # all but the access time
            editor.update(node, attrs)
        return True

    def _twin(self, entry: int, attrs: Attrs) -> int:
        """The node that is already this file: by a hard link, or before its folder moved."""
        tables = self._tables
        if stat.S_ISDIR(attrs.mode) or not (attrs.nlink > 1 or self._origin.is_stable(attrs.ino)):
            return 0
        node = tables.newest_with_inode(attrs.ino)
        if not node or tables.has(node, RETIRED):
            return 0
        in_our_hands = tables.writers[node] or (attrs.nlink > 1 and node in self._locks)
        if not (in_our_hands or self.is_same_version(node, attrs)):
            self.supersede(node)
            return 0
        self._has_aliases[node] = True
        if attrs.nlink == 1 or not tables.fresh_until[tables.node_entry[node]]:
            self._editor.set_main_name(node, entry)
        return node
