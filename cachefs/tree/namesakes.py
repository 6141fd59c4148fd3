"""Other nodes that may be the same file as one that this mount changes.

Two names share a node only on proof. That leaves out hard links on some origins, and the other
spellings of a name on one that ignores letter case. Any keeper thread may call.
"""

from __future__ import annotations

import contextlib
import os
import stat
import threading
import time
import unicodedata

import numpy as np
from xxhash import xxh32_intdigest

from cachefs.origin.folder import Origin
from cachefs.state.columns import ENTRIES, RETIRED, ROOT
from cachefs.state.invalidations import Invalidations
from cachefs.state.mount import MountState

_LEASE_S, _POLL_S = 1.5, 0.05


def folded(name: bytes) -> bytes:
    """What all spellings of a name have in common."""
    if name.isascii():
        return name.lower()
    return os.fsencode(unicodedata.normalize("NFD", os.fsdecode(name).casefold()))


class Namesakes:
    def __init__(self, state: MountState, origin: Origin, invalidations: Invalidations) -> None:
        self._tables, self._editor = state.tables, state.editor
        self._origin, self._invalidations = origin, invalidations
        self._ignores_case: bool | None = None
        self._lock = threading.Lock()
        # By entry: the hash of its folded name, and the `entry_hash` that it had then.
        self._hashes = self._hashed = np.zeros(0, np.uint32)

    def of(self, entry: int) -> list[int]:
        """Their entries. Ask before the change, while the name still leads somewhere."""
        tables = self._tables
        node = tables.entry_node[entry]
        if not node or entry == ROOT:
            return []
        found = self._other_spellings(entry) if self._is_case_ignored(entry) else []
        if tables.attrs(node).nlink > 1 and not stat.S_ISDIR(tables.modes[node]):
            links = tables.with_inode(tables.inodes[node])
            found += [
                tables.node_entry[n] for n in links if n != node and not tables.has(n, RETIRED)
            ]
        return found

    def doubt(self, entries: list[int]) -> None:
        """Once the change is made. The kernel may hold a folder's lock, but no page's."""
        tables = self._tables
        for entry in entries:
            is_folder = stat.S_ISDIR(tables.modes[tables.entry_node[entry]])
            self._editor.doubt_below(entry) if is_folder else self._editor.doubt(entry)
            nodes = tables.nodes_of(tables.below([entry]) if is_folder else np.array([entry]))
            self._invalidations.node(nodes[nodes != 0])
            self._invalidations.wait_for_node(int(nodes.max()))
        if entries:
            self._invalidations.entry(np.array(entries))

    def outwait(self, path: bytes, entries: list[int]) -> list[int]:
        """If `path` has gone, wait for its other spellings to go. Returns those that stay.

        The SMB client answers for them by itself while their file is open, and a second longer.
        """
        tables, origin, deadline = self._tables, self._origin, time.monotonic() + _LEASE_S
        left = [entry for entry in entries if folded(tables.path(entry)) == folded(path)]

        def is_shown(entry: int) -> bool:
            return bool(origin.examine(tables.path(entry), tables.attrs(tables.entry_node[entry])))

        with contextlib.suppress(OSError):
            if left and origin.examine(path):
                return []
            while (left := list(filter(is_shown, left))) and time.monotonic() < deadline:
                time.sleep(_POLL_S)
        return left

    def _is_case_ignored(self, entry: int) -> bool:
        """Found out once, by asking for another spelling of a name that exists."""
        tables, origin = self._tables, self._origin
        name = tables.name(entry)
        if self._ignores_case is None and name.swapcase() != name and not origin.traits.is_local:
            try:
                ours, other = (
                    origin.examine(tables.path(tables.entry_parent[entry], spelling))
                    for spelling in (name, name.swapcase())
                )
            except OSError:
                return False
            if ours and (not other or other.attrs.version == ours.attrs.version):
                self._ignores_case = bool(other)
        return bool(self._ignores_case)

    def _folded_hashes(self) -> np.ndarray:
        """By entry. One changes its name when its folder moves, or its row goes to another."""
        tables = self._tables
        with self._lock:
            if (count := tables.counts[ENTRIES]) > len(self._hashes):
                more = np.zeros(count + count // 8 - len(self._hashes), np.uint32)
                self._hashes, self._hashed = (
                    np.append(a, more) for a in (self._hashes, self._hashed)
                )
            names = np.asarray(tables.entry_hash)[:count]
            changed = np.flatnonzero(names != self._hashed[:count])
            self._hashed[changed] = names[changed]  # first: the editor writes a hash after its name
            self._hashes[changed] = [
                xxh32_intdigest(folded(tables.name(e))) for e in changed.tolist()
            ]
            return self._hashes

    def _other_spellings(self, entry: int) -> list[int]:
        tables, hashes = self._tables, self._folded_hashes()
        parents = np.asarray(tables.entry_parent)
        alike = np.flatnonzero(hashes == hashes[entry])
        alike = alike[(hashes[parents[alike]] == hashes[parents[entry]]) & (alike > ROOT)]
        path = folded(tables.path(entry))
        return [
            other
            for other in alike.tolist()
            if other != entry and tables.entry_node[other] and folded(tables.path(other)) == path
        ]
