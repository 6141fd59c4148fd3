"""Every call to the origin starts here.

Paths are bytes relative to a descriptor that was opened before mounting, so the mount may cover
the origin. The kernel is never left to follow a symlink: one could lead back into the mount and
hang, or be swapped in by one user to make a root daemon open another's file. Any thread may call.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import mmap
import os
import stat
import struct
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from xxhash import xxh3_64_intdigest, xxh32_intdigest

from cachefs import linux
from cachefs.attrs import Attrs
from cachefs.config import MountConfig
from cachefs.errors import AT_ORIGIN
from cachefs.origin.caller import Caller, RecentUsers, acting_as, acting_uid
from cachefs.origin.descriptor import Descriptor
from cachefs.origin.downloads import downloads_by_name
from cachefs.origin.links import Links
from cachefs.origin.root import Root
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
_FOREIGN = 1 << 63  # marks the inode numbers of filesystems mounted below the origin
_LATEST_NS = (1 << 63) - 1
_PATH_MAX = 4096
_SAMPLE_BYTES = 4096
_MOST_REMEMBERED_FOLDERS = 1 << 16
_FS_IOC_FIEMAP = 0xC020660B


class Seen(NamedTuple):
    """What the origin says of a file."""

    attrs: Attrs
    # Tells apart files that have one inode number, at once or in turn. 0 if the origin cannot.
    identity: int
    target: bytes = b""  # of a symlink
    user: int | None = None  # see `Descriptor`


class Origin:
    def __init__(self, config: MountConfig, root_fd: int, board: Board, health: Health) -> None:
        self._board, self._health = board, health
        self.root = Root(config, root_fd, health)
        self.traits = self.root.traits
        self._links = Links(config, root_fd) if config.follow_symlinks else None
        self.may_refuse_us = config.allow_other and not (self.traits.is_local or os.geteuid())
        self.users = RecentUsers()
        self._keeps_samples = downloads_by_name(root_fd)
        self._failing = False
        self._revalidated_at: dict[bytes, float] = {}  # by folder
        self._open_beneath = linux.open_beneath
        self.tells_positions = os.major(os.fstat(root_fd).st_dev) != 0
        try:
            os.close(linux.open_beneath(root_fd, b".", os.O_PATH))
        except OSError:  # an older kernel, or a container that filters the call
            self._open_beneath = open_step_by_step

    def open(self, path: bytes, flags: int, mode: int = 0, follow: bool = True) -> Descriptor:
        """With O_PATH a symlink itself is opened, unless --follow-symlinks and `follow` hold."""
        if flags & (os.O_ACCMODE | os.O_CREAT | os.O_TRUNC):  # a change is the caller's alone
            user = (acting_uid() or None) if self.may_refuse_us else None
            return Descriptor(self._open(path, flags, mode, follow), user)
        if not self.may_refuse_us:
            return Descriptor(self._open(path, flags, mode, follow))
        return Descriptor(*self.as_whoever_may(lambda: self._open(path, flags, mode, follow)))

    def require_readable(self, path: bytes, caller: Caller) -> None:
        """Have the origin judge this caller, and nobody in its place."""
        with acting_as(caller):
            os.close(self._open(path, os.O_RDONLY, 0, True))

    def _open(self, path: bytes, flags: int, mode: int, follow: bool) -> int:
        self._board.count(Count.ORIGIN_CALLS)
        if not flags & os.O_PATH:
            flags |= os.O_NONBLOCK  # in case a FIFO has taken the file's place
        root, path = self._links.resolve(path, follow) if self._links else (self.root.fd, path)
        opener = open_step_by_step if len(path) >= _PATH_MAX else self._open_beneath
        path, flags = path or b".", flags | os.O_NOFOLLOW
        if not flags & (os.O_PATH | os.O_DIRECTORY | os.O_ACCMODE) and self.traits.is_smb:
            # While a file is open, its lease keeps old pages under a size that a change made on
            # the server itself has moved. They would be stored as the new version.
            try:
                return opener(root, path, flags | os.O_DIRECT, mode)
            except OSError as error:
                if error.errno != errno.EINVAL:  # as for a folder
                    raise
        return opener(root, path, flags, mode)

    def as_whoever_may(
        self, attempt: Callable[[], T], uid: int | None = None
    ) -> tuple[T, int | None]:
        """Where the server takes root for nobody, try the mount's users too. Says who succeeded.

        `uid`: one who is known to be needed.
        """
        if not self.may_refuse_us or acting_uid():
            return attempt(), (acting_uid() or None) if self.may_refuse_us else None
        try:
            if uid:
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
            return attempt(), None
        except PermissionError:
            for user, groups in self.users.likely_first(uid):
                with contextlib.suppress(PermissionError), acting_as(user, groups):
                    return attempt(), user.uid
            raise

    def attrs(self, file: Descriptor, ask_server: bool = False) -> Attrs:
        """Without `ask_server`, the origin's own cache may answer, which proves nothing."""
        return self._attrs(linux.statx(file.fd, ask_server))

    def seen(self, file: Descriptor, ask_server: bool = False) -> Seen:
        return self._seen(file, linux.statx(file.fd, ask_server))

    def _attrs(self, status: linux.Statx) -> Attrs:
        attrs = Attrs._make(status.fields)
        times = status.fields[3:6]
        if max(times) > _LATEST_NS or min(times) < -_LATEST_NS:
            atime, mtime, ctime = (max(-_LATEST_NS, min(t, _LATEST_NS)) for t in times)
            attrs = attrs._replace(atime_ns=atime, mtime_ns=mtime, ctime_ns=ctime)
        if status.device not in self.root.devices:
            attrs = attrs._replace(ino=self.inode_number(status.device, attrs.ino))
        return attrs

    def _seen(self, file: Descriptor, status: linux.Statx) -> Seen:
        attrs = self._attrs(status)
        mark = linux.file_handle(file.fd) or (b"%d" % status.birth_ns if status.birth_ns else b"")
        target = b""
        if stat.S_ISLNK(attrs.mode):
            target = self.as_whoever_may(lambda: os.readlink(b"", dir_fd=file.fd), file.user)[0]
        return Seen(attrs, (xxh32_intdigest(mark) or 1) if mark else 0, target, file.user)

    def inode_number(self, device: int, ino: int) -> int:
        """The origin's own number, made distinct where the origin spans filesystems."""
        if device in self.root.devices:
            return ino
        return xxh3_64_intdigest(struct.pack("QQ", device, ino)) | _FOREIGN

    def is_stable(self, ino: int) -> bool:
        """Whether another inode number than `ino` proves that it is another file."""
        return self.traits.has_stable_inodes and not ino & _FOREIGN

    def examine(
        self,
        path: bytes,
        known: Attrs | None = None,
        since: float | None = None,
        watch: Callable[[Descriptor], bool] | None = None,
    ) -> Seen | None:
        """What is at `path`, if anything.

        The server itself is asked about what is `known`. So it is about the folders on the way, if
        the answer is a surprise or they were last confirmed before `since`: only then does an NFS
        client give up the names that it remembers. A folder is offered to `watch`; if that starts
        a watch, the attributes postdate it.
        """
        began = time.monotonic()

        def look() -> Seen | None:
            try:
                file = self.open(path, os.O_PATH)
                status = linux.statx(file.fd, known is not None)
                if status.is_automount:
                    file = self.open(path, os.O_PATH | os.O_DIRECTORY)
                    status = linux.statx(file.fd, known is not None)
                if stat.S_ISDIR(status.fields[6]):
                    if known:
                        self._note_revalidated(path, began)
                    if watch and watch(file):
                        status = linux.statx(file.fd)
                return self._seen(file, status)
            except OSError as error:
                if error.errno in ABSENT:
                    return None
                raise

        def attempt() -> Seen | None:
            if since is not None:
                self._revalidate_above(path, since)
            try:
                seen = look()
            except OSError as error:
                if error.errno != errno.ESTALE or not self._revalidate_above(path, began):
                    raise
                return look()
            is_surprise = known and not (
                seen and seen.attrs.version == known.version and seen.attrs.nlink == known.nlink
            )
            if is_surprise and since is None and self._revalidate_above(path, began):
                return look()
            return seen

        return self.retrying(attempt)

    def _revalidate_above(self, path: bytes, since: float) -> bool:
        """Returns whether there was anything to do."""
        if self.traits.is_local or not path:
            return False
        names, asked_at = path.split(b"/"), time.monotonic()
        folders = (b"/".join(names[:depth]) for depth in range(len(names)))
        due = [folder for folder in folders if self._revalidated_at.get(folder, 0) < since]
        for folder in due:
            try:
                with self.open(folder, os.O_PATH) as opened:
                    linux.statx(opened.fd, ask_server=True)
            except OSError as error:
                if error.errno not in ABSENT:
                    raise
            self._note_revalidated(folder, asked_at)
        return bool(due)

    def _note_revalidated(self, folder: bytes, at: float) -> None:
        if len(self._revalidated_at) > _MOST_REMEMBERED_FOLDERS:
            self._revalidated_at = {}
        self._revalidated_at[folder] = at

    def reread(self, file: Descriptor, size: int, offset: int) -> bytes:
        """As `read`, but not from pages that this machine has kept of an earlier version."""
        if not self.traits.is_local:
            start = offset - offset % mmap.PAGESIZE
            os.posix_fadvise(file.fd, 0, 0, os.POSIX_FADV_RANDOM)
            os.posix_fadvise(file.fd, start, size + 2 * mmap.PAGESIZE, os.POSIX_FADV_DONTNEED)
        return self.read(file, size, offset)

    def read(self, file: Descriptor, size: int, offset: int) -> bytes:
        """Fewer than `size` bytes only at the end of the file."""
        self._board.count(Count.ORIGIN_CALLS)
        data = os.pread(file.fd, size, offset)
        while len(data) < size and (
            more := os.pread(file.fd, size - len(data), offset + len(data))
        ):
            data += more
        self._board.count(Count.ORIGIN_BYTES, len(data))
        if self._keeps_samples and data and not file.sample:
            sample = data[-_SAMPLE_BYTES:]  # files often begin alike
            file.sample = offset + len(data) - len(sample), sample
        return data

    def read_exactly(
        self, file: Descriptor, size: int, offset: int, is_last: bool, is_alone: bool = False
    ) -> bytes:
        """As `read`, but of another length than `size` if the file is not as long as it is said.

        rclone opens a new file under the old one's attributes. The kernel then cuts it to the old
        size, or pads it with zeros, unless the read goes past its cache. All do that are alone on
        their descriptor, since looking beyond a run of zeros would restart a download.
        """
        if not self.traits.numbers_names:
            return self.read(file, size, offset)
        if is_last or is_alone:
            return self._read_past_the_cache(file, size + is_last, offset)
        data = self.read(file, size, offset)
        is_padded = data.endswith(bytes(8)) and not self._read_past_the_cache(
            file, 1, offset + size
        )
        return b"" if is_padded else data

    def _read_past_the_cache(self, file: Descriptor, size: int, offset: int) -> bytes:
        # Not given to `open`, from where the server might pass it on to a disk that is strict.
        flags = fcntl.fcntl(file.fd, fcntl.F_GETFL) & ~os.O_DIRECT
        fcntl.fcntl(file.fd, fcntl.F_SETFL, flags | os.O_DIRECT)
        try:
            return self.read(file, size, offset)
        finally:
            fcntl.fcntl(file.fd, fcntl.F_SETFL, flags)

    def position_on_disk(self, path: bytes) -> int | None:
        """Where the file's first extent lies. Ask only while it `tells_positions`."""
        request = bytearray(struct.pack("QQIIII", 0, 1, 0, 0, 1, 0) + bytes(56))
        try:
            with self.open(path, os.O_RDONLY) as file:
                fcntl.ioctl(file.fd, _FS_IOC_FIEMAP, request)
        except OSError as error:
            self.tells_positions = error.errno not in (errno.EOPNOTSUPP, errno.ENOTTY)
            return None
        return struct.unpack_from("Q", request, 40)[0] or None

    def statfs(self) -> os.statvfs_result:
        return self.retrying(lambda: os.fstatvfs(self.root.fd))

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
                if not self.root.follow():
                    time.sleep(delay_s)
            else:
                if self._failing:
                    self._failing = False
                    self._health.note_origin(None)
                return result


def open_step_by_step(folder_fd: int, path: bytes, flags: int, mode: int = 0) -> int:
    """What `linux.open_beneath` does, for kernels without it and paths too long for it."""
    *folders, name = path.split(b"/")
    for step in folders:
        folder = Descriptor(
            os.open(step, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder_fd)
        )
        folder_fd = folder.fd
    return os.open(name, flags, mode, dir_fd=folder_fd)
