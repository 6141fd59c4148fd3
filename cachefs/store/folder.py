"""The cache folder itself: private to its owner, and used by one mount at a time.

The lock is on the folder, so no clean-up of its files can undo it. If the folder is deleted, or its
disk was away at the mount, the next `claim` makes and locks a new one. Whoever is about to write
there calls `claim` first, since by then the path may lead to another mount's or another user's.
"""

from __future__ import annotations

import errno
import fcntl
import os
import stat
import threading

DISK_TROUBLE = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO)

# By path. Like the locks that they stand for, these belong to the process and pass to its children.
_claimed: dict[str, os.stat_result] = {}
_descriptors: dict[str, int] = {}
_claiming = threading.Lock()


def claim(path: str) -> None:
    """Raises BlockingIOError if another mount has the folder, PermissionError if another user."""
    with _claiming:
        if not _is_claimed(path):
            os.makedirs(path, 0o700, exist_ok=True)
            fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            try:
                _lock(fd)
                _make_private(fd)
            except OSError:
                os.close(fd)
                raise
            _close(path)
            _claimed[path], _descriptors[path] = os.fstat(fd), fd


def leave_to_parent(path: str) -> None:
    """A killed child that is stuck in a hung origin keeps its descriptors, but not the lock."""
    _close(path)


def contents(folder: str | int) -> set[str]:
    return set(os.listdir(folder)) - {"lost+found"}


def _is_claimed(path: str) -> bool:
    try:
        return os.path.samestat(_claimed[path], os.stat(path))
    except (KeyError, FileNotFoundError):
        return False


def _close(path: str) -> None:
    if path in _descriptors:
        os.close(_descriptors.pop(path))


def _lock(fd: int) -> None:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise BlockingIOError(errno.EAGAIN, "another mount uses it") from None


def _make_private(fd: int) -> None:
    status = os.fstat(fd)
    if status.st_uid != os.geteuid():  # who could read, or plant, any file's bytes
        if os.geteuid() != 0 or contents(fd):
            raise PermissionError(errno.EPERM, "it belongs to another user")
        os.fchown(fd, 0, -1)
    if stat.S_IMODE(status.st_mode) != 0o700 and not os.fstatvfs(fd).f_flag & os.ST_RDONLY:
        os.fchmod(fd, 0o700)
