"""Keeps the tables true to the origin: what a name leads to, and for how long that may be trusted.

All that the origin says about a name goes through `observe`, which decides whether the node
carries on or is retired for a new one. Any keeper thread may call.
"""

from __future__ import annotations

import errno
import math
import stat
import time
from collections.abc import Callable

import numpy as np

from cachefs.attrs import Attrs
from cachefs.cache.blocks import BlockCache
from cachefs.origin.folder import Descriptor, Origin
from cachefs.state.invalidations import Invalidations
from cachefs.state.mount import MountState
from cachefs.state.tables import DIRTY, ENTRIES, NO_XATTRS, RACY, RETIRED, ROOT, UNSURE
from cachefs.tree.name_locks import NameLocks

LONGEST_NAME_BYTES = 255
LEAST_TTL_S = 0.5  # under a shorter one, a check made ahead would expire before its use

_FINE_TICK_NS = 12_000_000  # the kernel's clock for timestamps moves at least every 10 ms
_COARSE_TICK_NS = 2_000_000_000
_RECENT_NS = 5_000_000_000


def stale() -> OSError:
    """On a path, the kernel answers this by looking the path up afresh and trying again."""
    return OSError(errno.ESTALE, "changed outside the mount")


def settling_s(attrs: Attrs) -> float:
    """For how much longer another change could leave the timestamps as they are."""
    tick_ns = _FINE_TICK_NS if attrs.ctime_ns % 1_000_000_000 else _COARSE_TICK_NS
    age_ns = time.time_ns() - attrs.ctime_ns
    return (tick_ns - age_ns) / 1e9 if abs(age_ns) < tick_ns else 0.0


def grants_the_same(before: Attrs, after: Attrs) -> bool:
    return (before.mode, before.uid, before.gid) == (after.mode, after.uid, after.gid)


class Tree:
    def __init__(self, state: MountState, origin: Origin, cache: BlockCache) -> None:
        self._tables, self._origin, self._cache = state.tables, origin, cache
        self._ttl_s = state.config.ttl_s
        self.locks = NameLocks()
        self.invalidations = Invalidations(state)
        self.changes = 0  # nodes retired or soiled for a change outside the mount
        self.revision = 0  # counts up whenever a checkpoint would differ
        self.written: set[int] = set()  # dirty nodes that we have written since the last `follow`
        self.watch: Callable[[int, Descriptor], bool] = lambda entry, folder: False
        self.take_reports: Callable[[], None] = lambda: None  # those that inotify has queued
        # Told of a version whose bytes may have changed.
        self.on_distrust: Callable[[Attrs], None] = lambda attrs: None
        # Outdates a node whose stored bytes are not the origin's.
        self.compare: Callable[[int], None] = lambda node: None
        # By node: it may have a name besides its `node_entry`, which only a scan can find.
        self._has_aliases = np.zeros(len(self._tables.node_flags), bool)
        nodes = self._tables.used(self._tables.entry_node, ENTRIES)
        is_alias = np.asarray(self._tables.node_entry)[nodes] != np.arange(len(nodes), dtype="u4")
        self._has_aliases[nodes[is_alias]] = True

    # Asking

    def is_fresh(self, entry: int, since: float | None = None) -> bool:
        """Checked within the ttl, or at or after the moment `since`."""
        tables = self._tables
        node, until = tables.entry_node[entry], tables.fresh_until[entry]
        if not node or not until or tables.node_flags[node] & (RETIRED | DIRTY):
            return False
        return until > time.monotonic() if since is None else until - self._ttl_s >= since

    def check(self, entry: int, since: float | None = None) -> int:
        """The entry's node, or 0 if the name is gone; from the origin unless it `is_fresh`."""
        tables = self._tables
        if not self.is_fresh(entry, since):
            entry = self.lookup(tables.entry_parent[entry], tables.name(entry), since, entry)
        return tables.entry_node[entry]

    def recheck(self, entry: int) -> int:
        return self.check(entry, time.monotonic())

    def lookup(self, folder: int, name: bytes, since: float | None = None, entry: int = 0) -> int:
        """The entry for a name that exists, or 0. Absence is never remembered."""
        tables = self._tables
        while True:
            with tables.lock:
                entry = entry if entry == ROOT else tables.find(folder, name)
                node = tables.entry_node[entry]
                if self.is_fresh(entry, since):
                    return entry
            with self.locks.hold((folder, name), node):
                with tables.lock:
                    current = entry if entry == ROOT else tables.find(folder, name)
                if tables.entry_node[current] == node:
                    return current if self.is_fresh(current, since) else self.examine(folder, name)

    def examine(self, folder: int, name: bytes) -> int:
        """Ask the origin about a name whose claim the caller holds. Returns as `lookup` does."""
        tables, asked_at = self._tables, time.monotonic()

        def entry() -> int:
            with tables.lock:
                return tables.ensure_entry(folder, name) if name else ROOT

        path = self.path_in(folder, name) if name else b""
        attrs, target = self._origin.examine(path, lambda opened: self.watch(entry(), opened))
        if attrs and abs(time.time_ns() - attrs.ctime_ns) < _RECENT_NS:
            self.take_reports()  # or the write that made this version would later outdate it
        with tables.lock:
            found = entry() if attrs or not name else tables.find(folder, name)
            return found if found and self.observe(found, attrs, asked_at, target) else 0

    def path_in(self, folder: int, name: bytes) -> bytes:
        with self._tables.lock:
            return name if folder == ROOT else self._tables.path(folder) + b"/" + name

    def entry_of(self, node: int) -> int:
        """A name that leads to `node`, or ESTALE."""
        tables = self._tables
        entry = tables.node_entry[node]
        if tables.entry_node[entry] != node or tables.node_flags[node] & RETIRED:
            raise stale()
        return entry

    def path_of(self, node: int) -> bytes:
        with self._tables.lock:
            return self._tables.path(self.entry_of(node))

    def is_same_file(self, known: Attrs, attrs: Attrs) -> bool:
        same_kind = stat.S_IFMT(known.mode) == stat.S_IFMT(attrs.mode)
        return same_kind and (known.ino == attrs.ino or not self._origin.is_stable(known.ino))

    def is_same_version(self, node: int, attrs: Attrs) -> bool:
        known = self._tables.attrs(node)
        return known.version == attrs.version and self.is_same_file(known, attrs)

    # Learning. The caller holds `tables.lock`.

    def observe(self, entry: int, attrs: Attrs | None, asked_at: float, target: bytes = b"") -> int:
        tables = self._tables
        node = tables.entry_node[entry]
        if node and (
            attrs is None
            or tables.node_flags[node] & RETIRED
            or not self._carries_on(entry, node, attrs)
        ):
            if entry == ROOT:
                raise stale()
            self.changes += 1
            self.invalidations.entry(entry)
            self.invalidations.node(node)
            self.detach(entry, outside=True)
            node = 0
        if attrs is None:
            return 0
        if not node:
            node = self._twin(entry, attrs) or tables.add_node(entry, attrs)
            if stat.S_ISLNK(attrs.mode):
                tables.node_data[node] = tables.add_text(target)
            tables.entry_node[entry] = node
            self.revision += 1
        tables.node_flags[node] &= ~UNSURE
        tables.fresh_until[entry] = asked_at + self._ttl_s
        return node

    def add_name(self, entry: int, node: int) -> None:
        self._has_aliases[node] = True
        self._tables.entry_node[entry] = node

    def update(self, node: int, attrs: Attrs) -> None:
        """New attributes for the same node. Its content must have been dropped, or be unchanged."""
        tables = self._tables
        entry = tables.node_entry[node]
        until, tables.fresh_until[entry] = tables.fresh_until[entry], 0
        tables.set_attrs(node, attrs)
        tables.node_flags[node] &= ~NO_XATTRS
        tables.fresh_until[entry] = math.nextafter(until, 0)  # a racing reader sees it move
        self.revision += 1

    def follow(self, node: int, attrs: Attrs) -> None:
        """New attributes for a dirty node. Another's change outdates the kernel's pages."""
        if node not in self.written and self._tables.attrs(node).version != attrs.version:
            self.invalidations.node(node)
        self.written.discard(node)
        self.update(node, attrs)

    def detach(self, entry: int, outside: bool = False) -> None:
        """The name no longer leads to its node, which retires unless another name still does."""
        tables = self._tables
        node, tables.entry_node[entry] = tables.entry_node[entry], 0
        attrs = tables.attrs(node)
        self.revision += 1
        if stat.S_ISDIR(attrs.mode):
            if outside:
                self.doubt_below(entry)
        elif attrs.nlink and tables.node_entry[node] != entry:
            self.doubt(tables.node_entry[node])
            return
        # After a change of ours the link count is already the new one.
        elif attrs.nlink > (1 if outside else 0) and (others := self._names_of(node)):
            tables.node_entry[node] = others[0]
            self.doubt(others[0])
            return
        self.retire(node)

    def supersede(self, node: int) -> None:
        """The file has changed outside: open files keep this node, and its names get another."""
        tables = self._tables
        self.on_distrust(tables.attrs(node))
        self.retire(node)
        self.invalidations.node(node)
        is_linked = tables.attrs(node).nlink > 1 and not stat.S_ISDIR(tables.modes[node])
        for entry in self._names_of(node) if is_linked else [tables.node_entry[node]]:
            self.invalidations.entry(entry)

    def retire(self, node: int) -> None:
        self._tables.node_flags[node] |= RETIRED
        self.revision += 1
        if not self._tables.open_count(node):
            self._cache.drop(node)

    def soil(self, node: int) -> None:
        """From now until its last writer closes, only the origin knows this file."""
        self._tables.node_flags[node] |= DIRTY
        self._cache.drop(node)
        self.revision += 1

    def distrust_content(self, node: int) -> None:
        """The bytes may have changed although the attributes did not."""
        self.on_distrust(self._tables.attrs(node))
        self._cache.drop(node)
        self.invalidations.node(node)

    def outdate(self, node: int) -> None:
        """As `distrust_content`, but those who have the file open keep to their version."""
        if self._tables.open_count(node) and not self._tables.writers[node]:
            self.supersede(node)
        else:
            self.distrust_content(node)

    def doubt(self, entry: int) -> None:
        """Ask the origin at the entry's next use."""
        tables = self._tables
        tables.fresh_until[entry] = 0
        tables.node_flags[tables.entry_node[entry]] |= UNSURE
        self.revision += 1

    def doubt_below(self, entry: int) -> None:
        tables = self._tables
        entries = tables.below([entry])
        np.asarray(tables.fresh_until)[entries] = 0
        np.asarray(tables.node_flags)[np.asarray(tables.entry_node)[entries]] |= UNSURE
        self.revision += 1

    def _names_of(self, node: int) -> list[int]:
        tables = self._tables
        if not self._has_aliases[node]:
            entry = tables.node_entry[node]
            return [entry] if tables.entry_node[entry] == node else []
        return np.flatnonzero(tables.used(tables.entry_node, ENTRIES) == node).tolist()

    def _carries_on(self, entry: int, node: int, attrs: Attrs) -> bool:
        tables = self._tables
        known, flags = tables.attrs(node), tables.node_flags[node]
        if entry != ROOT and not self.is_same_file(known, attrs):
            return False
        if stat.S_ISDIR(attrs.mode):
            if known.version != attrs.version:
                tables.node_flags[node] &= ~NO_XATTRS  # before the kernel is told to ask again
            if known.nlink and not grants_the_same(known, attrs):
                self.doubt_below(entry)
                self.invalidations.entry(entry)
            if known.version != attrs.version:
                self.invalidations.node(node)
        elif tables.writers[node] and known.ino == attrs.ino:
            # Writers share one file, its locks and its mappings, so they keep one node.
            if flags & DIRTY:
                self.follow(node, attrs)
            elif known.version != attrs.version:
                self.changes += 1
                self.soil(node)
                self.invalidations.node(node)
        elif known.version != attrs.version or flags & DIRTY:
            self.supersede(node)
            return False
        elif flags & RACY:
            self.distrust_content(node)
        if known[:3] != attrs[:3] or known[4:] != attrs[4:]:  # all but the access time
            self.update(node, attrs)
        return True

    def _twin(self, entry: int, attrs: Attrs) -> int:
        """The node that is already this file: by a hard link, or before its folder moved."""
        tables = self._tables
        if stat.S_ISDIR(attrs.mode) or not (attrs.nlink > 1 or self._origin.is_stable(attrs.ino)):
            return 0
        node = tables.newest_with_inode(attrs.ino)
        if not node or tables.node_flags[node] & RETIRED:
            return 0
        in_our_hands = tables.writers[node] or (attrs.nlink > 1 and node in self.locks)
        if not (in_our_hands or self.is_same_version(node, attrs)):
            self.supersede(node)
            return 0
        self._has_aliases[node] = True
        if attrs.nlink == 1 or not tables.fresh_until[tables.node_entry[node]]:
            tables.node_entry[node] = entry
        return node
