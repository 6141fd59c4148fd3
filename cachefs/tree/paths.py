"""Turns the paths that commands name into entries, following symlinks that stay inside."""

from __future__ import annotations

import os
import stat

import numpy as np

from cachefs.channel import below
from cachefs.origin.caller import Caller, acting_as
from cachefs.origin.folder import Origin
from cachefs.origin.links import MOST_LINKS
from cachefs.state.columns import ROOT
from cachefs.state.mount import MountState
from cachefs.tree.tree import LONGEST_NAME_BYTES, Tree

MISSING, OUTSIDE = 0, -1  # in place of an entry

_MOST_REMEMBERED_FOLDERS = 1 << 18
_MANY_PATHS = 1000  # worth the fixed cost of arrays
_NOT_NAMES = {b"", b".", b".."}


class Paths:
    """Resolves for one caller, who learns nothing about folders that it may not search."""

    def __init__(
        self, state: MountState, origin: Origin, tree: Tree, caller: Caller | None = None
    ) -> None:
        self._tables, self._editor = state.tables, state.editor
        self._origin, self._tree = origin, tree
        self._mountpoint = state.config.mountpoint
        self._stranger = None if caller is None or caller.is_owner else caller
        self._searchable: dict[int, bool] = {}
        self._folders: dict[bytes, int] = {b"": ROOT}

    def register(self, paths: list[bytes]) -> list[int]:
        """An entry for each path, at memory speed: whether it exists is found out later."""
        if len(self._folders) > _MOST_REMEMBERED_FOLDERS:
            self._folders = {b"": ROOT}
        known, folders, names = self._folders, [], []
        for path in paths:
            folder_path, _, name = path.rpartition(b"/")
            if (folder := known.get(folder_path)) is None:
                folder = known[folder_path] = self._register_folder(folder_path)
            folders.append(folder)
            names.append(name)
        is_plain = _NOT_NAMES.isdisjoint(names) and all(folders)
        if len(names) >= _MANY_PATHS and is_plain and max(map(len, names)) <= LONGEST_NAME_BYTES:
            return self._editor.ensure_entries(np.array(folders, np.uint32), names).tolist()
        return list(map(self._register_name, folders, names))

    def resolve(self, entry: int, since: float | None) -> int:
        """The entry that a registered one leads to, checked as `Tree.check` would."""
        tables = self._tables
        if not entry:
            return MISSING
        if not self._stranger and (
            entry == ROOT or self._is_known_folder(tables.entry_parent[entry])
        ):
            node = self._tree.check(entry, since)
            if not stat.S_ISLNK(tables.modes[node]):
                return entry if node else MISSING
        return self.walk(tables.path(entry), since)

    def walk(self, path: bytes, since: float | None = None) -> int:
        """The entry at `path`, MISSING or OUTSIDE. Leaves no entry behind for a missing name."""
        tables, tree = self._tables, self._tree
        entry, names, links = ROOT, path.split(b"/")[::-1], 0
        while names:
            name = names.pop()
            if name in (b"", b"."):
                continue
            is_folder = stat.S_ISDIR(tables.modes[tables.entry_node[entry]])
            if not is_folder or len(name) > LONGEST_NAME_BYTES or not self._may_search(entry):
                return MISSING
            if name == b"..":
                if entry == ROOT:
                    return OUTSIDE
                entry = tables.entry_parent[entry]
                continue
            child = tables.find(entry, name)
            if not (names and self._is_known_folder(child)):
                child = tree.lookup(entry, name, since)
            node = tables.entry_node[child]
            if not node:
                return MISSING
            if not stat.S_ISLNK(tables.modes[node]):
                entry = child
                continue
            links += 1
            if links > MOST_LINKS:
                return MISSING
            target = tables.link_target(node)
            if target.startswith(b"/"):  # the kernel takes it as it stands, even into the origin
                inside = below(os.fsdecode(target), self._mountpoint)
                if inside is None:
                    return OUTSIDE
                entry, target = ROOT, os.fsencode(inside)
            names += target.split(b"/")[::-1]
        return entry

    def may_know(self, entry: int) -> bool:
        """A file that the caller reached by one hard link may be known here by another."""
        while self._stranger and entry != ROOT:
            entry = self._tables.entry_parent[entry]
            if not entry or not self._may_search(entry):
                return False
        return True

    def _register_name(self, folder: int, name: bytes) -> int:
        if name in (b"", b"."):
            return folder
        if not folder or name == b".." or len(name) > LONGEST_NAME_BYTES:
            return MISSING
        return self._editor.ensure_entry(folder, name)

    def _register_folder(self, path: bytes) -> int:
        if self._stranger:
            entry = self.walk(path)
            return entry if entry > 0 and self._may_search(entry) else MISSING
        entry = ROOT
        for name in path.split(b"/"):
            if name == b".." or len(name) > LONGEST_NAME_BYTES:
                return MISSING
            if name not in (b"", b"."):
                entry = self._editor.ensure_entry(entry, name)
        return entry

    def _is_known_folder(self, entry: int) -> bool:
        """Good enough on the way to a file, whose own check would fail were the folder gone."""
        tables = self._tables
        is_folder = stat.S_ISDIR(tables.modes[tables.entry_node[entry]])
        return entry == ROOT or (is_folder and tables.fresh_until[entry] > 0)

    def _may_search(self, entry: int) -> bool:
        if self._stranger is None:
            return True
        if entry not in self._searchable:
            self._searchable[entry] = self._ask_origin(entry, self._stranger)
        return self._searchable[entry]

    def _ask_origin(self, entry: int, caller: Caller) -> bool:
        tables = self._tables
        if os.geteuid() != 0:  # we cannot act as the caller, so only public folders will do
            return bool(tables.modes[tables.entry_node[entry]] & stat.S_IXOTH)
        path = tables.path(entry)
        try:
            with self._origin.open(path, os.O_PATH) as folder, acting_as(caller):
                os.close(os.open(".", os.O_PATH, dir_fd=folder.fd))
        except OSError:
            return False
        return True
