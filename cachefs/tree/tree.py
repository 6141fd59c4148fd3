"""What a name leads to: from the tables while they may be trusted, else from the origin.

Any keeper thread may call.
"""

from __future__ import annotations

import time

from cachefs.errors import changed_at_origin
from cachefs.origin.folder import Origin
from cachefs.state.columns import BARS_LOOKUP, RETIRED, ROOT
from cachefs.state.mount import MountState
from cachefs.tree.inotify import Inotify
from cachefs.tree.name_locks import NameLocks
from cachefs.tree.versions import Versions

LONGEST_NAME_BYTES = 255
LEAST_TTL_S = 0.5  # under a shorter one, a check made ahead would expire before its use

_RECENT_NS = 5_000_000_000


class Tree:
    def __init__(
        self,
        state: MountState,
        origin: Origin,
        versions: Versions,
        locks: NameLocks,
        inotify: Inotify,
    ) -> None:
        self._tables, self._editor, self._origin = state.tables, state.editor, origin
        self._versions, self._locks, self._inotify = versions, locks, inotify
        self._ttl_s = state.config.ttl_s

    def is_fresh(self, entry: int, since: float | None = None) -> bool:
        """Checked within the ttl, or at or after the moment `since`."""
        tables = self._tables
        node, until = tables.entry_node[entry], tables.fresh_until[entry]
        if not node or not until or tables.has(node, BARS_LOOKUP):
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
            with self._locks.hold((folder, name), node):
                with tables.lock:
                    current = entry if entry == ROOT else tables.find(folder, name)
                if tables.entry_node[current] == node:
                    return current if self.is_fresh(current, since) else self.examine(folder, name)

    def examine(self, folder: int, name: bytes) -> int:
        """Ask the origin about a name whose lock the caller holds. Returns as `lookup` does."""
        tables, asked_at = self._tables, time.monotonic()

        def entry() -> int:
            return self._editor.ensure_entry(folder, name) if name else ROOT

        attrs, target = self._origin.examine(
            tables.path(folder, name) if name else b"",
            lambda opened: self._inotify.watch(entry(), opened),
        )
        if attrs and abs(time.time_ns() - attrs.ctime_ns) < _RECENT_NS:
            self._inotify.take_queued()  # or the write that made this version would outdate it
        with tables.lock:
            found = entry() if attrs or not name else tables.find(folder, name)
            return found if found and self._versions.observe(found, attrs, asked_at, target) else 0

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
