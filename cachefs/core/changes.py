"""Sees changes made to the origin from this machine, through inotify on each known folder.

An event is only a reason to ask the origin now; `Tree.observe` decides what it means. The inotify
descriptor and its table belong to the supervisor, so the watches outlive a keeper.
"""

from __future__ import annotations

import errno
import functools
import os
import struct
import time

import numpy as np

from cachefs import linux
from cachefs.core.crew import Crew, Task
from cachefs.core.health import Health
from cachefs.core.listings import Listings
from cachefs.core.tree import Tree
from cachefs.core.writing import Writing
from cachefs.origin.folder import Descriptor
from cachefs.state.mount import MountState
from cachefs.state.tables import ENTRIES, ROOT

_MODIFY, _ATTRIB, _CLOSE_WRITE = 0x2, 0x4, 0x8
_NAMES = 0x40 | 0x80 | 0x100 | 0x200  # moved from, moved to, created, deleted
_OVERFLOW, _IGNORED = 0x4000, 0x8000
_EVENT = struct.Struct("iIII")
_GATHER_S = 0.05  # a file that is being written reports every write


class Changes:
    def __init__(
        self,
        state: MountState,
        tree: Tree,
        listings: Listings,
        writing: Writing,
        crew: Crew,
        health: Health,
    ) -> None:
        assert state.inotify_fd is not None
        self._fd, self._folders = state.inotify_fd, state.board.watched_folders
        self._tables, self._tree, self._listings = state.tables, tree, listings
        self._writing, self._crew, self._health = writing, crew, health
        # Links can lead several entries to one folder, which has one watch.
        self._aliases: dict[int, set[int]] = {}

    def watch(self, entry: int, folder: Descriptor) -> bool:
        """True if the folder was not being watched until now."""
        try:
            number = linux.inotify_add_watch(
                self._fd, folder.path, _MODIFY | _ATTRIB | _CLOSE_WRITE | _NAMES
            )
        except OSError as error:
            if error.errno == errno.ENOSPC:
                self._health.warn(
                    "inotify",
                    "the inotify watch limit is reached, so changes to some folders are seen only "
                    "within --ttl; raise fs.inotify.max_user_watches",
                )
            return False
        number %= len(self._folders)
        previous, self._folders[number] = self._folders[number], entry
        if previous not in (0, entry):
            self._aliases.setdefault(number, set()).add(previous)
        return not previous

    def take_next(self) -> None:
        """The watcher thread's step."""
        data, place = os.read(self._fd, 1 << 20), 0
        events: dict[tuple[int, bytes], int] = {}
        while place < len(data):
            number, mask, _, length = _EVENT.unpack_from(data, place)
            place += _EVENT.size + length
            if mask & _OVERFLOW:
                self._recheck_everything()
                continue
            number %= len(self._folders)
            name = data[place - length : place].rstrip(b"\0")
            for folder in {self._folders[number], *self._aliases.get(number, ())} - {0}:
                events[folder, name] = events.get((folder, name), 0) | mask
            if mask & _IGNORED:
                self._folders[number] = 0
                self._aliases.pop(number, None)
        suspects = set()
        with self._tables.lock:
            for (folder, name), mask in events.items():
                suspects |= self._suspects(folder, name, mask)
        self._recheck(suspects)
        time.sleep(_GATHER_S)

    def _suspects(self, folder: int, name: bytes, mask: int) -> set[int]:
        tables = self._tables
        entry = tables.find(folder, name) if name else folder
        node = tables.entry_node[entry]
        suspects = {entry} if node else set()
        if mask & _NAMES and tables.entry_node[folder]:
            suspects.add(folder)
            self._listings.forget(tables.path(folder))
        if mask & _MODIFY and node and not self._writing.is_own_echo(node):
            # A long write moves the timestamps as it begins, and reports as it ends.
            if tables.open_count(node) and not tables.writers[node]:
                self._tree.supersede(node)
            else:
                self._tree.distrust_content(node)
        return suspects

    def _recheck_everything(self) -> None:
        checked = np.flatnonzero(self._tables.used(self._tables.fresh_until, ENTRIES) != 0)
        self._recheck({ROOT, *checked.tolist()})

    def _recheck(self, entries: set[int]) -> None:
        with self._tables.lock:
            for entry in entries:
                self._tree.doubt(entry)
        tasks: list[Task] = [functools.partial(self._check, entry) for entry in entries]
        self._crew.submit(tasks, urgent=True)

    def _check(self, entry: int) -> None:
        try:
            self._tree.check(entry)
        except OSError:  # it stays in doubt; have the kernel ask again too
            self._tree.notices.entry(entry)
