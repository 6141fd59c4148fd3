"""Decides what the origin's word on a name means for its node and for the bytes stored of it.

A node carries on for as long as it is the same file. Its content is dropped if the size moves, and
*set aside* after any other change that could hide new bytes: it then stays in the store, unused,
until it has been compared with the origin's. This never calls the origin. Each method is one step
under `tables.lock`; any keeper thread may call.
"""

from __future__ import annotations

import contextlib
import math
import stat
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from cachefs.attrs import Attrs
from cachefs.cache.blocks import BlockCache
from cachefs.errors import changed_at_origin
from cachefs.origin.folder import Origin, Seen
from cachefs.state.columns import (
    DIRTY,
    ENTRIES,
    PRIVATE,
    RACY,
    RETIRED,
    ROOT,
    UNPROVEN,
    UNSURE,
)
from cachefs.state.editor import Name
from cachefs.state.invalidations import Invalidations
from cachefs.state.lock import locked
from cachefs.state.mount import MountState
from cachefs.tree.echoes import RecentNodes
from cachefs.tree.name_locks import NameLocks

if TYPE_CHECKING:
    from cachefs.redis_tier.tier import SharedTier

_FINE_TICK_NS = 12_000_000  # the kernel's clock for timestamps moves at least every 10 ms
_COARSE_TICK_NS = 2_000_000_000
_TRUSTED_SHARE, _LEAST_TRUST_S = 0.1, 2.0  # of a file's age
_RESTLESS_S = 0.5
_TRUNCATING_S, _APPLYING_S = 1.0, 0.05


def tick_ns(attrs: Attrs) -> int:
    return _FINE_TICK_NS if attrs.ctime_ns % 1_000_000_000 else _COARSE_TICK_NS


def settling_s(attrs: Attrs) -> float:
    """For how much longer another change could leave the timestamps as they are."""
    age_ns = time.time_ns() - attrs.ctime_ns
    return (tick_ns(attrs) - age_ns) / 1e9 if abs(age_ns) < tick_ns(attrs) else 0.0


def trust_s(attrs: Attrs, ttl_s: float) -> float:
    """What has changed lately is likely to change again."""
    age_s = (time.time_ns() - attrs.mtime_ns) / 1e9
    return ttl_s if ttl_s == math.inf else min(max(age_s * _TRUSTED_SHARE, _LEAST_TRUST_S), ttl_s)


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
        self.changes = 0  # found to have been made outside the mount
        self._resized, self._restless = RecentNodes(_RESTLESS_S), RecentNodes(_RESTLESS_S)
        self.shrunk = RecentNodes(_RESTLESS_S * 20)
        # By node: until when the kernel may not yet have applied a truncation of ours.
        self.truncated_until: dict[int, float] = {}
        self.ghosts: set[int] = set()  # entries that the origin still showed after they had gone
        self._vouched: set[int] = set()  # their ctime has moved, but surely not their bytes
        self._upset_at = time.monotonic()
        self.rewritten: set[int] = set()  # retired and open, and the origin has other bytes now
        # By node: the stamp of what is being compared, unless it was set aside again since.
        self._proving: dict[int, int] = {}
        self.written: set[int] = set()  # dirty nodes that we have written since the last `follow`
        # By node: it may have a name besides its `node_entry`, which only a scan can find.
        self._has_aliases = np.zeros(len(self._tables.node_flags), bool)
        for entries in self._tables.batches(ENTRIES):
            nodes = np.asarray(self._tables.entry_node)[entries]
            main = np.asarray(self._tables.node_entry).take(nodes)
            self._has_aliases[nodes[main != np.arange(entries.start, entries.stop, dtype="u4")]] = (
                True
            )

    def is_same_file(self, known: Attrs, attrs: Attrs) -> bool:
        same_kind = stat.S_IFMT(known.mode) == stat.S_IFMT(attrs.mode)
        return same_kind and (known.ino == attrs.ino or not self._origin.is_stable(known.ino))

    def is_same_version(self, node: int, attrs: Attrs) -> bool:
        known = self._tables.attrs(node)
        return known.version == attrs.version and self.is_same_file(known, attrs)

    def is_replaced(self, node: int, seen: Seen) -> bool:
        """Whether this is surely another file than the node."""
        known, attrs = self._tables.attrs(node), seen.attrs
        if not self.is_same_file(known, attrs):
            return True
        if self._origin.is_stable(known.ino):
            identities = self._tables.identity[node], seen.identity
            return all(identities) and identities[0] != identities[1]
        if known.ino == attrs.ino or stat.S_ISDIR(attrs.mode):
            return False
        # Samba gives the mtime for the ctime, so there only the number shows a rename.
        checked_at = self._tables.checked_at[self._tables.node_entry[node]]
        if attrs.ctime_ns == attrs.mtime_ns and checked_at < self._origin.root.server_inodes_until:
            return True
        return known.version != attrs.version  # else the origin has only renumbered it

    def is_surely_the_same_file(self, node: int, seen: Seen) -> bool:
        """An inode number is no proof: it is used again, and NFS may show one for two files."""
        tables = self._tables
        same = tables.inodes[node] == seen.attrs.ino and tables.identity[node] == seen.identity
        return same and bool(seen.identity) and not self._origin.traits.numbers_names

    def is_new_version(self, node: int, seen: Seen) -> bool:
        """Of a regular file that is not known to have been replaced."""
        tables = self._tables
        is_current = stat.S_ISREG(tables.modes[node]) and not tables.has(node, RETIRED)
        moved = tables.version(node) != seen.attrs.version
        return is_current and moved and not self.is_replaced(node, seen)

    def find_twin(self, seen: Seen) -> int:
        """The node that is already this file: by a hard link, or before it was moved."""
        tables, attrs = self._tables, seen.attrs
        for node in () if stat.S_ISDIR(attrs.mode) else tables.with_inode(attrs.ino):
            if not self.is_same_file(tables.attrs(node), attrs):
                continue
            # Else two names of a file with one link may be two spellings, of which either can go.
            may_share = attrs.nlink > 1 or self._origin.is_stable(attrs.ino)
            is_proven = self.is_surely_the_same_file(node, seen)
            if tables.has(node, RETIRED):
                is_moved = tables.open_count(node) and tables.attrs(node).nlink
                if (
                    is_proven
                    and is_moved
                    and node not in self.rewritten
                    and not tables.has(node, DIRTY)
                ):
                    return node
            # After a remount no identity is known, but a local disk has each number only once.
            elif may_share and (
                is_proven
                or (
                    self._origin.traits.is_local
                    and not tables.identity[node]
                    and self.is_same_version(node, attrs)
                )
            ):
                return node
        return 0

    def is_restless(self, node: int) -> bool:
        """It keeps changing, so that storing any of it would be in vain."""
        return node in self._restless

    @contextlib.contextmanager
    def truncating(self, node: int) -> Iterator[None]:
        with self.lock:
            now, times = time.monotonic(), self.truncated_until
            for over in [other for other, until in list(times.items()) if until < now]:
                times.pop(over, None)
            times[node] = now + _TRUNCATING_S
        try:
            yield
        finally:
            times[node] = time.monotonic() + _APPLYING_S

    @locked
    def observe(self, entry: int, seen: Seen | None, asked_at: float) -> int:
        """The origin has shown this (None: nothing) under the name. Returns its node."""
        tables, editor = self._tables, self._editor
        node = tables.entry_node[entry]
        if node and (
            seen is None or tables.has(node, RETIRED) or not self._carries_on(entry, node, seen)
        ):
            if entry == ROOT:
                raise changed_at_origin()
            self.changes += 1
            self.detach(entry, outside=True)
            self._invalidations.entry(entry)
            self._invalidations.node(node)
            node = 0
        if seen is None:
            return 0
        if not node:
            node = self._adopt_twin(entry, seen) or editor.add_node(entry, seen.attrs, seen.target)
            editor.point(entry, node)
        editor.set_identity(node, seen.identity)
        if seen.user is not None:
            editor.mark(node, PRIVATE)
        ttl_s = min(self._ttl_s, _LEAST_TRUST_S) if entry in self.ghosts else self._ttl_s
        editor.trust(entry, asked_at, asked_at + trust_s(seen.attrs, ttl_s))
        return node

    @locked
    def change_in_place(self, node: int, attrs: Attrs) -> None:
        """The origin shows these attributes for what is still the node's regular file."""
        tables = self._tables
        known = tables.attrs(node)
        if self.follow(node, attrs):
            return
        if known.version == attrs.version:
            if tables.has(node, RACY) and not tables.has(node, UNPROVEN):
                self.set_aside(node)
        elif known.size != attrs.size:
            self.changes += 1
            if node in self._resized:
                self._restless.add(node)
            self._resized.add(node)
            if attrs.size < known.size:
                self.shrunk.add(node)
            self.distrust_content(node)
        elif node in self._vouched and (known.mtime_ns, known.nlink) == (
            attrs.mtime_ns,
            attrs.nlink,
        ):
            self.changes += 1
        else:
            self.changes += 1
            self.set_aside(node)
        self._vouched.discard(node)
        self._take_attrs(node, known, attrs)  # a second notice, for what the kernel got meanwhile

    @locked
    def vouch(self, entry: int) -> None:
        """inotify has reported a change of attributes, and would have reported a write."""
        tables = self._tables
        node = tables.entry_node[entry]
        # A `chmod` of a folder leaves all below it unsure, which says nothing of their bytes.
        heard_since = self._upset_at if tables.has(node, UNSURE) else 0
        is_watched = tables.checked_at[entry] > heard_since and not tables.has(node, RACY)
        # A write through another link is reported to that link's folder alone.
        is_only_name = stat.S_ISREG(tables.modes[node]) and tables.attrs(node).nlink == 1
        if self._origin.traits.is_local and is_watched and is_only_name:
            self._vouched.add(node)

    def is_vouched_for(self, node: int) -> bool:
        return node in self._vouched

    def note_upset(self) -> None:
        """Events were lost, or a known name was taken: an unsure file may now be any other."""
        self._upset_at = time.monotonic()

    def vouch_for_nothing(self) -> None:
        self.note_upset()
        self._vouched.clear()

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
        if node not in self.written and self._tables.version(node) != attrs.version:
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
        self.ghosts.discard(entry)
        attrs = tables.attrs(node)
        if stat.S_ISDIR(attrs.mode):
            if outside:
                editor.doubt_below(entry)
        elif attrs.nlink and tables.node_entry[node] != entry:
            editor.doubt(tables.node_entry[node])
            return
        # After a change of ours the link count is already the new one.
        elif attrs.nlink > (1 if outside else 0) and (others := self.names_of(node)):
            editor.set_main_name(node, others[0])
            editor.doubt(others[0])
            return
        self.retire(node)

    @locked
    def supersede(self, node: int, is_rewritten: bool = False) -> None:
        """Open files keep this node, and its names get another.

        `is_rewritten`: whatever its attributes say, the origin no longer has the node's bytes.
        """
        tables = self._tables
        if is_rewritten:
            self.rewritten.add(node)
        self.retire(node)
        self.distrust_copies(node)
        is_linked = tables.attrs(node).nlink > 1 and not stat.S_ISDIR(tables.modes[node])
        for entry in self.names_of(node) if is_linked else [tables.node_entry[node]]:
            self._invalidations.entry(entry)

    @locked
    def retire(self, node: int) -> None:
        self._editor.mark(node, RETIRED)
        self._vouched.discard(node)
        if self._tables.has(node, UNPROVEN):  # there is no name left to compare it by
            self._cache.drop(node)
        self.drop_if_dead(node)

    @locked
    def drop_if_dead(self, node: int) -> None:
        if self._tables.has(node, RETIRED) and not self._tables.open_count(node):
            self._cache.drop(node)
            self.rewritten.discard(node)

    @locked
    def forget(self, node: int) -> None:
        """Its row is about to go to another file."""
        self.drop_if_dead(node)
        self.written.discard(node)
        self._has_aliases[node] = False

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
    def suspect(self, node: int) -> None:
        """Have the next check set its content aside, whatever the attributes then say."""
        self._proving.pop(node, None)
        self._vouched.discard(node)
        self._editor.mark(node, RACY)

    @locked
    def set_aside(self, node: int) -> None:
        """The bytes may have changed. What is stored is not used until `end_proof`."""
        self._proving.pop(node, None)
        if self._tables.node_stamp[node]:
            self._editor.mark(node, UNPROVEN | RACY)
        else:
            self._editor.unmark(node, RACY)
        self.distrust_copies(node)

    @locked
    def begin_proof(self, node: int) -> None:
        self._proving[node] = self._tables.node_stamp[node]

    @locked
    def end_proof(self, node: int, is_equal: bool, is_racy: bool) -> bool:
        """Returns False if it came too late, as the file has changed again."""
        if self._proving.pop(node, None) != self._tables.node_stamp[node]:
            return False
        if not is_equal:
            self._cache.drop(node)
        self._editor.unmark(node, UNPROVEN | RACY)
        if is_racy:
            self._editor.mark(node, RACY)
        return True

    @locked
    def names_of(self, node: int) -> list[int]:
        tables = self._tables
        if not self._has_aliases[node]:
            entry = tables.node_entry[node]
            return [entry] if tables.entry_node[entry] == node else []
        return np.flatnonzero(tables.used(tables.entry_node, ENTRIES) == node).tolist()

    def _carries_on(self, entry: int, node: int, seen: Seen) -> bool:
        tables, editor = self._tables, self._editor
        known, attrs = tables.attrs(node), seen.attrs
        if entry != ROOT and self.is_replaced(node, seen):
            return False
        if stat.S_ISREG(attrs.mode):
            if tables.has(node, DIRTY) and not tables.writers[node]:  # its last close went wrong
                self.supersede(node)
                return False
            self.change_in_place(node, attrs)
            return True
        if stat.S_ISLNK(attrs.mode) and tables.link_target(node) != seen.target:
            return False
        if stat.S_ISDIR(attrs.mode) and known.nlink and not grants_the_same(known, attrs):
            editor.doubt_below(entry)
            self._invalidations.entry(entry)
        self._take_attrs(node, known, attrs)
        return True

    def _take_attrs(self, node: int, known: Attrs, attrs: Attrs) -> None:
        """And tell the kernel, unless only the access time has moved."""
        if known[:3] != attrs[:3] or known[4:] != attrs[4:]:
            self._editor.update(node, attrs)
            self._invalidations.node(node)

    def _adopt_twin(self, entry: int, seen: Seen) -> int:
        tables, attrs, node = self._tables, seen.attrs, self.find_twin(seen)
        if not node:
            return 0
        was_nameless = tables.has(node, RETIRED)
        self._editor.unmark(node, RETIRED)
        if stat.S_ISREG(attrs.mode) and node not in self._locks:  # else its holder will tell
            self.change_in_place(node, attrs)
        self._has_aliases[node] = True
        if was_nameless or attrs.nlink == 1 or not tables.fresh_until[tables.node_entry[node]]:
            self._editor.set_main_name(node, entry)
        return node
