"""Notices when this machine swaps the origin's folder, or mounts something else in its place."""

from __future__ import annotations

import contextlib
import os
import select
import time
from pathlib import Path

from cachefs import linux
from cachefs.channel import MountTableRow, mount_table
from cachefs.tree.tree import Tree

_NAMES = 0x40 | 0x80 | 0x100 | 0x200  # inotify: moved from, moved to, created, deleted
_GATHER_S = 0.3


class OriginPath:
    def __init__(self, origin: str, tree: Tree) -> None:
        self._path, self._tree = Path(origin), tree
        self._mounts = os.open("/proc/self/mountinfo", os.O_RDONLY)
        self._poll = select.poll()
        self._poll.register(self._mounts, select.POLLPRI)
        self._mounts_above: list[MountTableRow] = []
        self._inotify = -1
        with contextlib.suppress(OSError):  # then it is noticed with the next call to the origin
            self._inotify = linux.inotify_init()
            self._poll.register(self._inotify, select.POLLIN)

    def follow_next(self) -> None:
        """The thread's step."""
        for folder in self._path.parents:
            with contextlib.suppress(OSError):
                linux.inotify_add_watch(self._inotify, os.fsencode(folder), _NAMES)
        self._mounts_above = self._find_mounts_above()
        self._tree.follow_origin(now=True)
        while not any(map(self._concerns_us, dict(self._poll.poll()))):
            time.sleep(_GATHER_S)

    def _concerns_us(self, fd: int) -> bool:
        if fd == self._mounts:
            return self._find_mounts_above() != self._mounts_above
        events = os.read(fd, 1 << 20)
        return any(os.fsencode(name) + b"\0" in events for name in self._path.parts[1:])

    def _find_mounts_above(self) -> list[MountTableRow]:
        return [row for row in mount_table() if self._path.is_relative_to(row.path)]
