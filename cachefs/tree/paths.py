"""Turns the paths that commands name into entries, following symlinks that stay inside."""

from __future__ import annotations

import os
import pwd
import stat

import numpy as np

from cachefs.channel import below
from cachefs.origin.caller import Caller, acting_as
from cachefs.origin.folder import ABSENT, Origin
from cachefs.origin.links import MOST_LINKS
from cachefs.state.columns import NO_XATTRS, PRIVATE, ROOT
from cachefs.state.mount import MountState
from cachefs.tree.tree import LONGEST_NAME_BYTES, Tree

MISSING, OUTSIDE = 0, -1  # in place of an entry

_MOST_REMEMBERED_FOLDERS = 1 << 18
_MANY_PATHS = 1000  # worth the fixed cost of arrays
_NO_GROUP = 65534
_NOT_NAMES = {b"", b".", b".."}


class Paths:
    """Resolves for one caller, who learns nothing about folders that it may not search."""

    def __init__(
        self, state: MountState, origin: Origin, tree: Tree, caller: Caller | None = None
    ) -> None:
        self._tables, self._editor = state.tables, state.editor
        self._origin, self._tree = origin, tree
        self._mountpoint = state.config.mountpoint
        self._stranger, self._groups = None, list[int]()
        if caller and not caller.is_owner:
            self._stranger, self._groups = _identity(origin, caller)
        self._searchable: dict[int, bool] = {}
        self._folders: dict[bytes, int] = {b"": ROOT}
        self._turnovers = self._tables.turnovers[0]

    @property
    def stranger_uid(self) -> int | None:
        """The caller's, unless that is the mount's owner or root."""
        return self._stranger.uid if self._stranger else None

    def register(self, paths: list[bytes]) -> list[int]:
        """An entry for each path, at memory speed: whether it exists is found out later."""
        self._forget_after_turnover()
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

    def may_read(self, entry: int) -> bool:
        """Whether the caller could open this file, or list this folder. May ask the origin."""
        tables, caller = self._tables, self._stranger
        if caller is None:
            return True
        node = tables.entry_node[entry]
        mode = tables.modes[node]
        if not self.may_know(entry) or (stat.S_ISDIR(mode) and not self._may_search(entry)):
            return False
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            return True  # there is nothing to read
        if mode & 0o444 == 0o444 and tables.has(node, NO_XATTRS) and not tables.has(node, PRIVATE):
            return True
        if os.geteuid() != 0:
            return self._mode_lets_read(node, caller)

        def attempt() -> None:
            with acting_as(caller, self._groups), self._origin.open(path, os.O_RDONLY):
                pass

        try:
            path = tables.path(entry)
            self._origin.retrying(attempt)
        except PermissionError:
            return False
        except OSError as error:
            if error.errno not in ABSENT:
                raise
        return True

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
        self._forget_after_turnover()
        if entry not in (searchable := self._searchable):
            searchable[entry] = self._ask_origin(entry, self._stranger)
        return searchable[entry]

    def _forget_after_turnover(self) -> None:
        """A session may last for longer than the entries that it has met."""
        if self._turnovers != (turnovers := self._tables.turnovers[0]):
            self._searchable, self._folders = {}, {b"": ROOT}
            self._turnovers = turnovers

    def _mode_lets_read(self, node: int, caller: Caller) -> bool:
        attrs = self._tables.attrs(node)
        is_member = attrs.gid in (caller.gid, *self._groups)
        shift = 6 if attrs.uid == caller.uid else 3 if is_member else 0
        return bool(attrs.mode & stat.S_IROTH << shift)

    def _ask_origin(self, entry: int, caller: Caller) -> bool:
        tables = self._tables
        if os.geteuid() != 0:  # we cannot act as the caller, so only public folders will do
            return bool(tables.modes[tables.entry_node[entry]] & stat.S_IXOTH)
        path = tables.path(entry)
        try:
            with self._origin.open(path, os.O_PATH) as folder, acting_as(caller, self._groups):
                os.close(os.open(".", os.O_PATH, dir_fd=folder.fd))
        except OSError:
            return False
        return True


def _identity(origin: Origin, caller: Caller) -> tuple[Caller, list[int]]:
    """With the groups, as work goes on after the command has ended.

    Of a plan's user only the uid is known, so the rest comes from that user's latest command.
    """
    if caller.pid:
        origin.users.note(caller)
        return caller, caller.groups
    for known, groups in origin.users.likely_first(caller.uid):
        if known.uid == caller.uid:
            return known, groups
    try:
        user = pwd.getpwuid(caller.uid)
    except KeyError:
        return caller._replace(gid=_NO_GROUP), []
    return caller._replace(gid=user.pw_gid), os.getgrouplist(user.pw_name, user.pw_gid)
