"""The origin's own folder, which may be swapped, made again or mounted anew under its path.

`fd` always has the same number. Any keeper thread may call.
"""

from __future__ import annotations

import errno
import math
import os
import time

from cachefs import linux
from cachefs.channel import FILESYSTEM_TYPE, mount_of
from cachefs.config import MountConfig
from cachefs.errors import AT_ORIGIN
from cachefs.origin.descriptor import Descriptor
from cachefs.origin.traits import has_server_inodes, traits_of
from cachefs.state.health import Health

_FOLLOW_S = 1.0


class Root:
    def __init__(self, config: MountConfig, fd: int, health: Health) -> None:
        self.fd, self.traits = fd, traits_of(fd)
        self._path, self._health = config.origin, health
        self._is_covered = config.origin == config.mountpoint
        self._is_shared = config.allow_other
        self._status = os.fstat(fd)
        self.devices = {self._status.st_dev}  # each of its mounts has a number of its own
        self.moves = 0  # counts up when `fd` comes to be another folder
        self._is_lost = False
        self._followed_at = time.monotonic()
        # An inode number that was seen before this moment may be the server's own.
        self.server_inodes_until = math.inf if has_server_inodes(fd, self.traits) else -math.inf

    @property
    def hides_swaps(self) -> bool:
        """A folder that takes its place may take its inode number too, which `follow` misses.

        An SMB server gives a deleted folder's number to the next, and has no generations.
        """
        is_renumbered = not self.traits.has_stable_inodes and self.server_inodes_until < math.inf
        return is_renumbered or self.traits.is_smb

    def follow_when_due(self) -> None:
        if time.monotonic() - self._followed_at > _FOLLOW_S:
            self.follow()

    def require_in_place(self) -> None:
        """Before a change, which must not land in a folder that has been retired."""
        self.follow() if self._is_lost else self.follow_when_due()
        if self._is_lost:
            raise OSError(errno.EIO, "its path no longer leads to it", AT_ORIGIN)

    def follow(self) -> bool:
        """Move to whatever the path leads to now. Returns whether that is another folder."""
        self._followed_at, moves = time.monotonic(), self.moves
        if self.traits.is_smb:
            self._note_numbering()
        if self._is_covered:
            return False  # the path leads into our own mount
        try:
            with Descriptor(os.open(self._path, os.O_PATH | os.O_DIRECTORY)) as found:
                self._is_lost = not self._adopt(found)
        except OSError as error:
            self._is_lost = error.errno in (errno.ENOENT, errno.ENOTDIR) or self._is_lost
        if self._is_lost:
            self._health.warn(
                "origin's path",
                f"{self._path} no longer leads to the folder that was mounted, so writes fail; "
                "is its share mounted? Put the folder back, or run `cachefs mount` again",
            )
        else:
            self._health.clear("origin's path")
        return self.moves != moves

    def _note_numbering(self) -> None:
        if has_server_inodes(self.fd, self.traits):
            self.server_inodes_until = math.inf
        else:
            self.server_inodes_until = min(self.server_inodes_until, time.monotonic())

    def _adopt(self, found: Descriptor) -> bool:
        device, inode = linux.cached_inode(found.fd)
        if (device, inode) == (self._status.st_dev, self._status.st_ino):
            return True
        mount = mount_of(found.fd)
        if mount and (mount.filesystem, mount.source) == (FILESYSTEM_TYPE, self._path):
            return True  # our own mount has been bound over it
        if self._is_shared and os.readlink(found.path) != os.fsencode(self._path):
            return False  # a symlink could lead everyone past a folder that is closed to them
        with Descriptor(os.open(found.path, os.O_RDONLY | os.O_DIRECTORY)) as folder:
            # An empty folder, or another kind of filesystem, is what a share leaves when away.
            if device != self._status.st_dev and (
                linux.filesystem_magic(folder.fd) != self.traits.magic or is_empty(folder.fd)
            ):
                return False
            self._status = os.fstat(folder.fd)
            self.devices.add(device)
            os.dup2(folder.fd, self.fd, inheritable=False)
        self.moves += 1
        return True


def is_empty(folder_fd: int) -> bool:
    with os.scandir(folder_fd) as listing:
        return next(listing, None) is None
