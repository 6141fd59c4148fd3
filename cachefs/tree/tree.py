"""What a name leads to: from the tables while they may be trusted, else from the origin.

Any keeper thread may call.
"""

from __future__ import annotations

import contextlib
import math
import os
import stat
import time

import numpy as np

from cachefs.errors import changed_at_origin
from cachefs.origin.folder import Origin, Seen
from cachefs.state.columns import BARS_LOOKUP, ENTRIES, PRIVATE, RETIRED, ROOT
from cachefs.state.mount import MountState
from cachefs.tree.echoes import RecentNodes
from cachefs.tree.inotify import Inotify
from cachefs.tree.name_locks import NameLocks
from cachefs.tree.readers import Readers
from cachefs.tree.versions import Versions

LONGEST_NAME_BYTES = 255
LEAST_TTL_S = 0.5  # under a shorter one, a check made ahead would expire before its use

_RECENT_NS = 5_000_000_000
_SAMPLED_FILES, _LONG_TRUST_S = 4, 10.0


class Tree:
    def __init__(
        self,
        state: MountState,
        origin: Origin,
        versions: Versions,
        locks: NameLocks,
        inotify: Inotify,
        readers: Readers,
    ) -> None:
        self._tables, self._editor, self._origin = state.tables, state.editor, origin
        self._versions, self._locks, self._inotify = versions, locks, inotify
        self._readers, self._ttl_s = readers, state.config.ttl_s
        self._moves_seen = origin.root.moves
        self._changed_folders = RecentNodes(math.inf)  # entries

    def is_fresh(self, entry: int, since: float | None = None) -> bool:
        """Still trusted, or checked at or after the moment `since`."""
        tables = self._tables
        node, until = tables.entry_node[entry], tables.fresh_until[entry]
        if not node or not until or tables.has(node, BARS_LOOKUP):
            return False
        return until > time.monotonic() if since is None else tables.checked_at[entry] >= since

    def check(self, entry: int, since: float | None = None) -> int:
        """The entry's node, or 0 if the name is gone; from the origin unless it `is_fresh`."""
        tables = self._tables
        if not self.is_fresh(entry, since):
            entry = self._check_name(tables.entry_parent[entry], tables.name(entry), entry, since)
        return tables.entry_node[entry]

    def recheck(self, entry: int) -> int:
        return self.check(entry, time.monotonic())

    def lookup(self, folder: int, name: bytes, since: float | None = None) -> int:
        """The entry for a name that exists, or 0. Absence is never remembered."""
        with self._tables.lock:
            if self.is_fresh(entry := self._tables.find(folder, name), since):
                return entry
        return self._check_name(folder, name, entry, since)

    def _check_name(self, folder: int, name: bytes, entry: int, since: float | None) -> int:
        """Unless another thread has done so by the time that this one has the name's lock."""
        tables = self._tables
        while True:
            with self._locks.hold((folder, name), node := tables.entry_node[entry]):
                with tables.lock:
                    entry = entry if entry == ROOT else tables.find(folder, name)
                if tables.entry_node[entry] == node:
                    is_fresh = node and self.is_fresh(entry, since)
                    return entry if is_fresh else self.examine(folder, name, node, since)

    def examine(self, folder: int, name: bytes, node: int = 0, since: float | None = None) -> int:
        """Ask the origin about a name whose lock the caller holds. Returns as `lookup` does."""
        self.follow_origin()
        tables, asked_at = self._tables, time.monotonic()

        def entry() -> int:
            return self._editor.ensure_entry(folder, name) if name else ROOT

        path = tables.path(folder, name) if name else b""
        seen = self._origin.examine(
            path,
            tables.attrs(node) if node else None,
            since if self._ttl_s else asked_at,
            lambda opened: self._inotify.watch(entry(), opened),
        )
        if seen:
            if node and not name and self._seems_swapped(node, seen, asked_at):
                self._inotify.doubt_everything()
            is_recent = abs(time.time_ns() - seen.attrs.ctime_ns) < _RECENT_NS
            if is_recent or self._origin.traits.numbers_names:
                self._inotify.take_queued()  # or the change that made this would outdate it
            if known := node or self._versions.find_twin(seen):
                self._readers.protect(known, path, seen)
            if self._versions.is_vouched_for(node) and not self._may_open(path):
                self._editor.mark(node, PRIVATE)  # no comparison will meet the refusal
        with tables.lock:
            found = entry() if seen or not name else tables.find(folder, name)
            if not (found and self._versions.observe(found, seen, asked_at)):
                return 0
            if self._changed_folders.s_ago(found) < time.monotonic() - asked_at:
                self._editor.doubt(found)
            return found

    def doubt_folder(self, entry: int) -> None:
        """We are changing its names, which a check that is under way may be too early to see."""
        self._changed_folders.add(entry)
        self._editor.doubt(entry)

    def _seems_swapped(self, root: int, seen: Seen, since: float) -> bool:
        """Where inode numbers go by name, another folder in the origin's place only looks changed.

        What gives it away is that old files have changed with it.
        """
        tables = self._tables
        if not self._origin.root.hides_swaps or tables.version(root) == seen.attrs.version:
            return False
        entries = np.flatnonzero(tables.used(tables.fresh_until, ENTRIES) > since + _LONG_TRUST_S)
        files = entries[tables.kinds(tables.nodes_of(entries)) == stat.S_IFREG]
        for entry in files[:: len(files) // _SAMPLED_FILES + 1].tolist():
            known = tables.attrs(tables.entry_node[entry])
            with contextlib.suppress(OSError):
                found = self._origin.examine(tables.path(entry), known, since)
                if not found or found.attrs.version != known.version:
                    return True
        return False

    def _may_open(self, path: bytes) -> bool:
        try:
            with self._origin.open(path, os.O_RDONLY):
                return True
        except OSError:
            return False

    def confirm_names(self, node: int) -> None:
        """ESTALE if one of a file's several names has gone to another file, or to none.

        The kernel does not say by which name a file is opened, and a write meant for a name that
        has moved on must not land in the file that keeps the others.
        """
        names, nodes = self._versions.names_of(node), {node}
        for entry in names if len(names) > 1 else ():
            with contextlib.suppress(PermissionError):
                nodes.add(self.recheck(entry))
        if len(nodes) > 1:
            raise changed_at_origin()

    def follow_origin(self, now: bool = False) -> None:
        """If the origin's path has come to lead to another folder, trust nothing any longer."""
        root = self._origin.root
        root.follow() if now else root.follow_when_due()
        if self._moves_seen != root.moves:
            self._moves_seen = root.moves
            self._inotify.doubt_everything()

    def learn(self, node: int, seen: Seen) -> None:
        """A descriptor of its file shows this. Needs the node's lock. ESTALE if it retires."""
        tables = self._tables
        if stat.S_ISREG(seen.attrs.mode) and not tables.has(node, RETIRED):
            self._readers.protect(node, self.path_of(node), seen)
            if tables.has(node, RETIRED):
                raise changed_at_origin()
            self._versions.change_in_place(node, seen.attrs)

    def entry_of(self, node: int) -> int:
        """A name that leads to `node`, or ESTALE."""
        tables = self._tables
        entry = tables.node_entry[node]
        if tables.entry_node[entry] != node or tables.has(node, RETIRED):
            raise changed_at_origin()
        return entry

    def path_of(self, node: int) -> bytes:
        with self._tables.lock:
            return self._tables.path(self.entry_of(node))
