"""Sees changes made to the origin from this machine, through inotify on each known folder.

An event is only a reason to ask the origin now; `Tree.observe` decides what it means. The inotify
descriptor and its table belong to the supervisor, so the watches outlive a keeper.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import os
import select
import stat
import struct
import termios
import threading
import time

import numpy as np

from cachefs import linux
from cachefs.fs.writing import Writing
from cachefs.origin.folder import Descriptor
from cachefs.origin.workers import Task, Workers
from cachefs.state.board import Flag
from cachefs.state.health import Health
from cachefs.state.mount import MountState
from cachefs.state.tables import ENTRIES, ROOT, UNSURE
from cachefs.tree.listings import Listings
from cachefs.tree.tree import Tree

_MODIFY, _ATTRIB, _CLOSE_WRITE = 0x2, 0x4, 0x8
_ARRIVED, _LEFT = 0x80 | 0x100, 0x40 | 0x200  # moved to or created; moved from or deleted
_NAMES = _ARRIVED | _LEFT
_OVERFLOW, _IGNORED = 0x4000, 0x8000
_EVENT = struct.Struct("iIII")
_SIZE = struct.Struct("i")
_GATHER_S = 0.05  # a file that is being written reports every write


class Inotify:
    def __init__(
        self,
        state: MountState,
        tree: Tree,
        listings: Listings,
        writing: Writing,
        workers: Workers,
        health: Health,
    ) -> None:
        assert state.inotify_fd is not None
        self._fd, self._folders = state.inotify_fd, state.board.watched_folders
        self._tables, self._tree, self._listings = state.tables, tree, listings
        self._writing, self._workers, self._health = writing, workers, health
        # Links can lead several entries to one folder, which has one watch.
        self._aliases: dict[int, set[int]] = {}
        self._taking = threading.Lock()
        self._poll = select.poll()
        self._poll.register(self._fd, select.POLLIN)
        self._comparing: dict[int, bool] = {}  # by node: whether it must be done once more
        tree.take_reports = self.take_queued
        if state.board.flags[Flag.LOADED]:
            self._resume()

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
        self._poll.poll()
        self.take_queued()
        time.sleep(_GATHER_S)

    def take_queued(self) -> None:
        """Any thread may call. Afterwards every earlier event has had its effect on the tables."""
        with self._taking:
            (size,) = _SIZE.unpack(fcntl.ioctl(self._fd, termios.FIONREAD, bytes(_SIZE.size)))
            if not size:
                return
            events, overflowed = self._parse(os.read(self._fd, size))
            with self._tables.lock:
                if overflowed:
                    self._doubt_everything()
                suspects: set[int] = set()
                for (folder, name), mask in events.items():
                    suspects |= self._suspects(folder, name, mask)
                for entry in suspects:
                    self._tree.doubt(entry)
                unseen = [found for item in events.items() if (found := self._unseen(*item))]
        # An answer that is on its way from the origin may predate the event.
        now = time.monotonic()
        tasks: list[Task] = [functools.partial(self._check, entry, now) for entry in suspects]
        tasks += [functools.partial(self._compare, entry, node, now) for entry, node in unseen]
        self._workers.submit(tasks, urgent=True)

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
        if not node and (folder, name) in self._tree.locks:  # it is about to become known
            suspects.add(tables.ensure_entry(folder, name))
        if mask & _NAMES and tables.entry_node[folder]:
            suspects.add(folder)
            self._listings.forget(tables.path(folder))
        if mask & _MODIFY and node and not self._writing.is_own_echo(node):
            # A long write moves the timestamps as it begins, and reports as it ends.
            self._tree.outdate(node)
        return suspects

    def _unseen(self, place: tuple[int, bytes], mask: int) -> tuple[int, int] | None:
        """The entry and node of a file that this event may have changed with no other sign.

        Stores to a mapping move the timestamps only at first, and report nothing but the close.
        Without stable inodes, a file can take the name of another with the same size and times.
        """
        tables = self._tables
        node = tables.entry_node[entry := tables.find(*place)]
        if mask & _MODIFY or not stat.S_ISREG(tables.modes[node]):
            return None
        closed = mask & _CLOSE_WRITE and not self._writing.was_just_closed(node)
        return (entry, node) if closed or mask & _ARRIVED else None

    def _compare(self, entry: int, node: int, since: float) -> None:
        tables, tree = self._tables, self._tree
        with contextlib.suppress(OSError):  # `_check` meets it too
            if tree.check(entry, since) != node:
                return
        with tables.lock:
            if tables.writers[node] or self._writing.is_own_echo(node):
                return
            self._comparing[node] = under_way = node in self._comparing
        while not under_way:
            try:
                tree.compare(node)
            except OSError:
                with tables.lock:
                    tree.outdate(node)
            with tables.lock:
                if not self._comparing.pop(node):
                    return
                self._comparing[node] = False

    def _doubt_everything(self) -> None:
        """Events were lost. Each name is checked at its next use, which the kernel must report."""
        known = self._tables.used(self._tables.entry_node, ENTRIES) != 0
        self._tree.doubt_below(ROOT)
        self._tree.invalidations.node(ROOT)
        self._have_forgotten(known)

    def _resume(self) -> None:
        """The checks that the last keeper had queued died with it, but its doubts remain."""
        tables = self._tables
        nodes = tables.used(tables.entry_node, ENTRIES)
        self._have_forgotten((nodes != 0) & (np.asarray(tables.node_flags)[nodes] & UNSURE != 0))

    def _have_forgotten(self, chosen: np.ndarray) -> None:
        chosen[ROOT] = False  # it has no name
        self._tree.invalidations.entries(np.flatnonzero(chosen))

    def _check(self, entry: int, since: float) -> None:
        try:
            self._tree.check(entry, since)
        except OSError:  # it stays in doubt; have the kernel ask again too
            self._tree.invalidations.entry(entry)
