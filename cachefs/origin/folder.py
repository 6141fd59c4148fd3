"""Every call to the origin starts here.

Paths are bytes relative to a descriptor that was opened before mounting, so the mount may cover
the origin. The kernel is never left to follow a symlink: one could lead back into the mount and
hang, or be swapped in by one user to make a root daemon open another's file. Any thread may call.
"""

from __future__ import annotations

import errno
import fcntl
import os
import stat
import struct
import time
from collections.abc import Callable
from typing import TypeVar

from xxhash import xxh3_64_intdigest

from cachefs import linux
from cachefs.attrs import Attrs
from cachefs.config import MountConfig
from cachefs.errors import AT_ORIGIN
from cachefs.origin.links import Links
from cachefs.state.board import Board
from cachefs.state.columns import Count
from cachefs.state.health import Health

T = TypeVar("T")

# Errors that say "not now" rather than something about the file.
TRANSIENT = frozenset(
    getattr(errno, name)
    for name in [
        "EIO",
        "ESTALE",
        "ENOTCONN",
        "ECONNABORTED",
        "ECONNRESET",
        "ETIMEDOUT",
        "EHOSTDOWN",
        "EAGAIN",
    ]
)
ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)

_RETRY_DELAYS_S = (0.02, 0.1, 0.5)
# FUSE, CIFS, SMB2, 9p, FAT and exFAT may number the same file differently tomorrow.
_UNSTABLE_INODES = {0x65735546, 0xFF534D42, 0xFE534D42, 0x01021997, 0x4D44, 0x2011BAB0}
_FOREIGN = 1 << 63  # marks the inode numbers of filesystems mounted below the origin
_LATEST_NS = (1 << 63) - 1
_FS_IOC_FIEMAP = 0xC020660B


class Descriptor:
    """An open file that closes with its last reference, so no thread can use a recycled number."""

    __slots__ = ("fd",)

    def __init__(self, fd: int) -> None:
        self.fd = fd

    @property
    def path(self) -> bytes:
        return linux.fd_path(self.fd)

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    def __enter__(self) -> Descriptor:
        return self

    def __exit__(self, *_: object) -> None:
        self.__del__()

    def __del__(self) -> None:
        try:  # noqa: SIM105 (a hot path)
            self.close()
        except OSError:
            pass  # a writer has had its errors from `flush`


class Origin:
    def __init__(self, config: MountConfig, root_fd: int, board: Board, health: Health) -> None:
        self._config, self._root, self._board, self._health = config, root_fd, board, health
        self._links = Links(config, root_fd) if config.follow_symlinks else None
        self._root_status, self._magic = os.fstat(root_fd), linux.filesystem_magic(root_fd)
        self._devices = {self._root_status.st_dev}  # each of its mounts has a number of its own
        self._stable_inodes = self._magic not in _UNSTABLE_INODES
        self._failing = False
        self._open_beneath = linux.open_beneath
        self._has_extents = os.major(self._root_status.st_dev) != 0
        try:
            os.close(linux.open_beneath(root_fd, b".", os.O_PATH))
        except OSError:  # an older kernel, or a container that filters the call
            self._open_beneath = open_step_by_step

    def open(self, path: bytes, flags: int, mode: int = 0, follow: bool = True) -> Descriptor:
        """With O_PATH a symlink itself is opened, unless --follow-symlinks and `follow` hold."""
        self._board.count(Count.ORIGIN_CALLS)
        root = self._root
        if self._links:
            root, path = self._links.resolve(path, follow)
        if not flags & os.O_PATH:
            flags |= os.O_NONBLOCK  # in case a FIFO has taken the file's place
        return Descriptor(self._open_beneath(root, path or b".", flags | os.O_NOFOLLOW, mode))

    def attrs(self, file: Descriptor) -> Attrs:
        s = os.fstat(file.fd)
        times = s.st_atime_ns, s.st_mtime_ns, s.st_ctime_ns
        if max(times) > _LATEST_NS or min(times) < -_LATEST_NS:
            times = tuple(max(-_LATEST_NS, min(t, _LATEST_NS)) for t in times)  # type: ignore
        ino = s.st_ino if s.st_dev in self._devices else self.inode_number(s.st_dev, s.st_ino)
        return Attrs(
            ino, s.st_size, s.st_blocks, *times,
            s.st_mode, s.st_nlink, s.st_uid, s.st_gid, s.st_rdev & 0xFFFFFFFF,
        )  # fmt: skip

    def inode_number(self, device: int, ino: int) -> int:
        """The origin's own number, made distinct where the origin spans filesystems."""
        if device in self._devices:
            return ino
        return xxh3_64_intdigest(struct.pack("QQ", device, ino)) | _FOREIGN

    def is_stable(self, ino: int) -> bool:
        """Whether another inode number than `ino` proves that it is another file."""
        return self._stable_inodes and not ino & _FOREIGN

    def examine(
        self, path: bytes, watch: Callable[[Descriptor], bool]
    ) -> tuple[Attrs | None, bytes]:
        """What is at `path` (None: nothing), and a symlink's target.

        A folder is offered to `watch`; if that starts a watch, the attributes postdate it.
        """

        def attempt() -> tuple[Attrs | None, bytes]:
            try:
                file = self.open(path, os.O_PATH)
            except OSError as error:
                if error.errno in ABSENT:
                    return None, b""
                raise
            with file:
                attrs = self.attrs(file)
                if stat.S_ISDIR(attrs.mode) and watch(file):
                    attrs = self.attrs(file)
                return attrs, os.readlink(b"", dir_fd=file.fd) if stat.S_ISLNK(attrs.mode) else b""

        return self.retrying(attempt)

    def read(self, file: Descriptor, size: int, offset: int) -> bytes:
        """Fewer than `size` bytes only at the end of the file."""
        self._board.count(Count.ORIGIN_CALLS)
        data = os.pread(file.fd, size, offset)
        while len(data) < size and (
            more := os.pread(file.fd, size - len(data), offset + len(data))
        ):
            data += more
        self._board.count(Count.ORIGIN_BYTES, len(data))
        return data

    def position_on_disk(self, path: bytes) -> int | None:
        """Where the file's first extent lies, if the filesystem tells."""
        if not self._has_extents:
            return None
        request = bytearray(struct.pack("QQIIII", 0, 1, 0, 0, 1, 0) + bytes(56))
        try:
            with self.open(path, os.O_RDONLY) as file:
                fcntl.ioctl(file.fd, _FS_IOC_FIEMAP, request)
        except OSError as error:
            self._has_extents = error.errno not in (errno.EOPNOTSUPP, errno.ENOTTY)
            return None
        return struct.unpack_from("Q", request, 40)[0] or None

    def statfs(self) -> os.statvfs_result:
        return self.retrying(lambda: os.fstatvfs(self._root))

    def retrying(self, attempt: Callable[[], T]) -> T:
        """Run a call that may safely be repeated, a bounded number of times.

        `status` warns from an error that outlasts them until the next success.
        """
        delays = iter(_RETRY_DELAYS_S)
        while True:
            try:
                result = attempt()
            except OSError as error:
                error.filename = AT_ORIGIN
                if error.errno not in TRANSIENT:
                    raise
                self._board.count(Count.ORIGIN_ERRORS)
                delay_s = next(delays, None)
                if delay_s is None:
                    self._failing = True
                    self._health.note_origin(error)
                    raise
                if not self.reconnect():
                    time.sleep(delay_s)
            else:
                if self._failing:
                    self._failing = False
                    self._health.note_origin(None)
                return result

    def reconnect(self) -> bool:
        """Move to the origin's new mount, if any.

        An empty folder, or one of another kind of filesystem, is what a share leaves when away.
        """
        if self._config.origin == self._config.mountpoint:
            return False  # the path leads into our own mount now
        try:
            with Descriptor(os.open(self._config.origin, os.O_RDONLY | os.O_DIRECTORY)) as root:
                status = os.fstat(root.fd)
                if os.path.samestat(status, self._root_status):
                    return False
                if linux.filesystem_magic(root.fd) != self._magic or is_empty(root.fd):
                    return False
                self._devices.add(status.st_dev)
                os.dup2(root.fd, self._root, inheritable=False)
        except OSError:
            return False
        self._root_status = status
        return True


def is_empty(folder_fd: int) -> bool:
    with os.scandir(folder_fd) as listing:
        return next(listing, None) is None


def open_step_by_step(folder_fd: int, path: bytes, flags: int, mode: int = 0) -> int:
    """What `linux.open_beneath` does, for kernels without it."""
    *folders, name = path.split(b"/")
    for step in folders:
        folder = Descriptor(
            os.open(step, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder_fd)
        )
        folder_fd = folder.fd
    return os.open(name, flags, mode, dir_fd=folder_fd)
