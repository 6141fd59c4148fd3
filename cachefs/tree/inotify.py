"""Sees changes made to the origin from this machine, through inotify on each known folder.

An event withdraws trust, and is only a reason to ask the origin now, which `fs/rechecks.py` does.
The inotify descriptor and its table belong to the supervisor, so the watches outlive a keeper.
"""

from __future__ import annotations

import errno
import fcntl
import os
import queue
import select
import stat
import struct
import termios
import threading
import time
from typing import NamedTuple

import numpy as np

from cachefs import linux
from cachefs.origin.descriptor import Descriptor
from cachefs.origin.folder import Origin
from cachefs.state.columns import ENTRIES, ROOT, UNSURE, Flag
from cachefs.state.health import Health
from cachefs.state.invalidations import Invalidations
from cachefs.state.mount import MountState
from cachefs.tree.echoes import Echoes
from cachefs.tree.listing_store import ListingStore
from cachefs.tree.name_locks import NameLocks
from cachefs.tree.versions import Versions

_MODIFY, _ATTRIB, _CLOSE_WRITE = 0x2, 0x4, 0x8
_ARRIVED, _LEFT = 0x80 | 0x100, 0x40 | 0x200  # moved to or created; moved from or deleted
_NAMES = _ARRIVED | _LEFT
_OVERFLOW, _IGNORED = 0x4000, 0x8000
_EVENT = struct.Struct("iIII")
_SIZE = struct.Struct("i")
_GATHER_S = 0.05  # a file that is being written reports every write


class Report(NamedTuple):
    """What a batch of events leaves to be asked of the origin."""

    at: float  # an answer that was on its way by then may predate the events
    suspects: set[int]  # entries
    written: set[int]  # those of which nothing but writes is reported


class Inotify:
    """Does nothing where the mount has no inotify descriptor, as with --ttl inf."""

    def __init__(
        self,
        state: MountState,
        origin: Origin,
        versions: Versions,
        listings: ListingStore,
        locks: NameLocks,
        echoes: Echoes,
        invalidations: Invalidations,
        health: Health,
    ) -> None:
        self._fd, self._folders = state.inotify_fd, state.board.watched_folders
        self._tables, self._editor = state.tables, state.editor
        self._versions, self._listings, self._locks = versions, listings, locks
        self._echoes, self._invalidations, self._health = echoes, invalidations, health
        self._numbers_names = origin.traits.numbers_names
        # Links can lead several entries to one folder, which has one watch.
        self._aliases: dict[int, set[int]] = {}
        self._taking = threading.Lock()
        self.reports: queue.SimpleQueue[Report] = queue.SimpleQueue()
        self._poll = select.poll()
        if self._fd is not None:
            self._poll.register(self._fd, select.POLLIN)
            if state.board.flags[Flag.LOADED]:
                self._resume()

    def watch(self, entry: int, folder: Descriptor) -> bool:
        """True if the folder was not being watched until now."""
        if self._fd is None:
            return False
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
        self._poll.poll()
        self.take_queued()
        time.sleep(_GATHER_S)

    def take_queued(self) -> None:
        """Any thread may call. Afterwards every earlier event has had its effect on the tables."""
        if self._fd is None:
            return
        with self._taking:
            (size,) = _SIZE.unpack(fcntl.ioctl(self._fd, termios.FIONREAD, bytes(_SIZE.size)))
            if not size:
                return
            events, overflowed = self._parse(os.read(self._fd, size))
            with self._tables.lock:
                if overflowed:
                    self.doubt_everything()
                suspects: set[int] = set()
                written: set[int] = set()
                for (folder, name), mask in events.items():
                    (written if mask == _MODIFY else suspects).update(
                        self._suspects(folder, name, mask)
                    )
                for entry in suspects | written:
                    self._editor.doubt(entry)
        self.reports.put(Report(time.monotonic(), suspects, written))

    def _parse(self, data: bytes) -> tuple[dict[tuple[int, bytes], int], bool]:
        """What happened to each name of each folder, and whether events were lost."""
        events: dict[tuple[int, bytes], int] = {}
        place, overflowed = 0, False
        while place < len(data):
            number, mask, _, length = _EVENT.unpack_from(data, place)
            place += _EVENT.size + length
            if mask & _OVERFLOW:
                overflowed = True
                continue
            number %= len(self._folders)
            name = data[place - length : place].rstrip(b"\0")
            for folder in {self._folders[number], *self._aliases.get(number, ())} - {0}:
                events[folder, name] = events.get((folder, name), 0) | mask
            if mask & _IGNORED:
                self._folders[number] = 0
                self._aliases.pop(number, None)
        return events, overflowed

    def _suspects(self, folder: int, name: bytes, mask: int) -> set[int]:
        tables = self._tables
        entry = tables.find(folder, name) if name else folder
        node = tables.entry_node[entry]
        suspects = {entry} if node else set()
        if not node and (folder, name) in self._locks:  # it is about to become known
            suspects.add(self._editor.ensure_entry(folder, name))
        if mask & _ARRIVED and node:
            self._versions.note_upset()
        if mask & _NAMES and tables.entry_node[folder]:
            suspects.add(folder)
            self._listings.forget(tables.path(folder))
        if stat.S_ISREG(tables.modes[node]) and node not in self._echoes.changed:
            self._judge_content(entry, node, mask)
        return suspects

    def _judge_content(self, entry: int, node: int, mask: int) -> None:
        """Some changes leave a file's attributes as they were.

        A long write moves the timestamps as it begins, and reports as it ends. Stores to a mapping
        move them only at first, and report nothing but the close. And where inode numbers go by
        name, a file can take the place of another with the same size and times.
        """
        if mask & _ARRIVED and self._numbers_names and not self._tables.writers[node]:
            self._versions.supersede(node, is_rewritten=True)
        elif mask & _MODIFY or (mask & _CLOSE_WRITE and node not in self._echoes.closed):
            self._versions.suspect(node)
        elif mask == _ATTRIB:
            self._versions.vouch(entry)

    def doubt_everything(self) -> None:
        """Each name is checked at its next use, which the kernel must report."""
        known = self._tables.used(self._tables.entry_node, ENTRIES) != 0
        self._versions.vouch_for_nothing()
        self._editor.doubt_below(ROOT)
        self._invalidations.node(ROOT)
        self._have_forgotten(known)

    def _resume(self) -> None:
        """The checks that the last keeper had queued died with it, but its doubts remain."""
        tables = self._tables
        nodes = tables.used(tables.entry_node, ENTRIES)
        self._have_forgotten((nodes != 0) & tables.have(nodes, UNSURE))

    def _have_forgotten(self, chosen: np.ndarray) -> None:
        chosen[ROOT] = False  # it has no name
        self._invalidations.entry(np.flatnonzero(chosen))
