"""The Linux calls that Python's `os` lacks. Each raises OSError; any that may wait frees the GIL.

Some are missing only from a Python that was built against an old C library, as conda's is.
"""

from __future__ import annotations

import ctypes
import os
import platform
import signal
import socket
import struct
from typing import Any, NamedTuple

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long
_quick_libc = ctypes.PyDLL(None, use_errno=True)  # keeps the GIL, for calls that never wait
_long = ctypes.c_long

MS_RDONLY, MS_NOSUID, MS_NODEV = 1, 2, 4
MS_REMOUNT, MS_BIND, MS_REC, MS_SLAVE = 32, 1 << 12, 1 << 14, 1 << 19
CLONE_NEWNS, CLONE_NEWUSER = 1 << 17, 1 << 28
MNT_FORCE, MNT_DETACH = 1, 2
RENAME_EXCHANGE = 2
FALLOC_PUNCH_HOLE = 3  # with KEEP_SIZE, which it requires
EPOLLEXCLUSIVE = 1 << 28

_SYS_OPEN_TREE, _SYS_MOVE_MOUNT, _SYS_PIDFD_OPEN, _SYS_OPENAT2 = 428, 429, 434, 437
_AT_FDCWD, _OPEN_TREE_CLONE, _MOVE_MOUNT_F_EMPTY_PATH = -100, 1, 4
_CAP_SYS_ADMIN = 1 << 21
_CAPABILITIES_OF_SELF = struct.pack("Ii", 0x20080522, 0)  # the interface's version, and no pid
_SYS_GETDENTS64, _SYS_SETGROUPS, _SYS_RENAMEAT2 = {
    "x86_64": (217, 116, 316),
    "ppc64le": (202, 81, 357),
}.get(platform.machine(), (61, 159, 276))  # the generic table: Arm, RISC-V
_SYS_IO_SETUP, _SYS_IO_SUBMIT, _SYS_IO_GETEVENTS = {
    "x86_64": (206, 209, 208),
    "ppc64le": (227, 230, 229),
}.get(platform.machine(), (0, 2, 4))
_SYS_MEMFD_CREATE, _SYS_PWRITEV2 = {
    "x86_64": (319, 328),
    "ppc64le": (360, 381),
}.get(platform.machine(), (279, 287))
_SYS_STATX = {"x86_64": 332, "ppc64le": 383}.get(platform.machine(), 291)
_AT_EMPTY_PATH, _AT_STATX_FORCE_SYNC, _AT_STATX_DONT_SYNC = 0x1000, 0x2000, 0x4000
_STATX_INO, _STATX_BASIC, _STATX_BTIME, _STATX_ATTR_AUTOMOUNT = 0x100, 0x7FF, 0x800, 0x1000
_STATX = struct.Struct("I4xQIIIH2xQQQ8x" + 4 * "qI4x" + "IIII")
_Buffer = ctypes.c_char * 256
_EMPTY_HANDLE = struct.pack("I252x", 128)  # it begins with the room for the longest
_UNREAD_MOUNT_ID = _Buffer()
_MFD_CLOEXEC, _RWF_APPEND = 0x01, 0x10
_OPEN_HOW = struct.Struct("QQQ")
_RESOLVE_NO_SYMLINKS_BENEATH = 0x04 | 0x08


def _checked(result: Any) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def fd_path(fd: int) -> bytes:
    """A path that leads to exactly this open file, for calls that take no descriptor."""
    return b"/proc/self/fd/%d" % fd


def open_beneath(folder_fd: int, path: bytes, flags: int, mode: int = 0) -> int:
    """openat2 that follows no symlink and never leaves the folder. ENOSYS before Linux 5.6."""
    how = _OPEN_HOW.pack(flags | os.O_CLOEXEC, mode, _RESOLVE_NO_SYMLINKS_BENEATH)
    return _checked(_libc.syscall(_SYS_OPENAT2, folder_fd, path, how, _long(len(how))))


class Statx(NamedTuple):
    device: int
    fields: tuple[int, ...]  # in the order of `Attrs`
    birth_ns: int  # 0 if the filesystem does not tell
    is_automount: bool  # another filesystem gets mounted here when it is entered


def statx(fd: int, ask_server: bool = False) -> Statx:
    """With `ask_server`, a network filesystem may not answer from its cache."""
    return _statx(fd, _AT_STATX_FORCE_SYNC if ask_server else 0, _STATX_BASIC | _STATX_BTIME)


def cached_inode(fd: int) -> tuple[int, int]:
    """Its device and inode number, without a word to any server."""
    found = _statx(fd, _AT_STATX_DONT_SYNC, _STATX_INO)
    return found.device, found.fields[0]


def _statx(fd: int, flags: int, wanted: int) -> Statx:
    buffer = _Buffer()
    _checked(_libc.syscall(_SYS_STATX, fd, b"", _AT_EMPTY_PATH | flags, wanted, buffer))
    (
        given, traits, nlink, uid, gid, mode, ino, size, blocks,
        atime, atime_ns, birth, birth_ns, ctime, ctime_ns, mtime, mtime_ns,
        rdev_major, rdev_minor, major, minor,
    ) = _STATX.unpack_from(buffer)  # fmt: skip
    times = atime * 10**9 + atime_ns, mtime * 10**9 + mtime_ns, ctime * 10**9 + ctime_ns
    rdev = os.makedev(rdev_major, rdev_minor) & 0xFFFFFFFF
    return Statx(
        os.makedev(major, minor),
        (ino, size, blocks, *times, mode, nlink, uid, gid, rdev),
        birth * 10**9 + birth_ns if given & _STATX_BTIME else 0,
        bool(traits & _STATX_ATTR_AUTOMOUNT),
    )


def file_handle(fd: int) -> bytes:
    """What its filesystem knows the file by, which no other file gets. Empty if there is none."""
    buffer = _Buffer.from_buffer_copy(_EMPTY_HANDLE)
    if _quick_libc.name_to_handle_at(fd, b"", buffer, _UNREAD_MOUNT_ID, _AT_EMPTY_PATH):
        return b""
    return buffer.raw[4 : 8 + struct.unpack_from("I", buffer)[0]]


def getdents(fd: int) -> bytes:
    """The next `linux_dirent64` records of a folder; empty at its end."""
    buffer = ctypes.create_string_buffer(128 << 10)
    count = _checked(_libc.syscall(_SYS_GETDENTS64, fd, buffer, len(buffer)))
    return ctypes.string_at(buffer, count)


def rename(old_folder: int, old: bytes, new_folder: int, new: bytes, flags: int) -> None:
    _checked(_libc.syscall(_SYS_RENAMEAT2, old_folder, old, new_folder, new, flags))


def set_times(path: bytes, atime: tuple[int, int], mtime: tuple[int, int]) -> None:
    """utimensat with raw (seconds, nanoseconds) pairs, so UTIME_NOW and UTIME_OMIT pass."""
    _checked(_libc.utimensat(-100, path, struct.pack("qqqq", *atime, *mtime), 0))


def fallocate(fd: int, mode: int, offset: int, length: int) -> None:
    _checked(_libc.fallocate(fd, mode, _long(offset), _long(length)))


def append(fd: int, data: bytes) -> int:
    """Write at the file's end, as if it had been opened with O_APPEND."""
    vector = struct.pack("PN", ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value, len(data))
    return _checked(_libc.syscall(_SYS_PWRITEV2, fd, vector, *map(_long, (1, 0, 0, _RWF_APPEND))))


def memfd_create(name: bytes) -> int:
    return _checked(_libc.syscall(_SYS_MEMFD_CREATE, name, _MFD_CLOEXEC))


def pidfd_open(pid: int) -> int:
    return _checked(_libc.syscall(_SYS_PIDFD_OPEN, pid, 0))


def address_of(buffer: bytearray | memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def aio_setup(most_requests: int) -> int:
    context = _long(0)
    _checked(_libc.syscall(_SYS_IO_SETUP, most_requests, ctypes.byref(context)))
    return context.value


def aio_submit(context: int, count: int, pointers: bytes) -> int:
    """Returns how many of the requests were taken."""
    return _checked(_libc.syscall(_SYS_IO_SUBMIT, _long(context), _long(count), pointers))


def aio_wait(context: int, count: int, events: bytearray) -> int:
    arguments = map(_long, (context, count, count, address_of(events), 0))
    return _checked(_libc.syscall(_SYS_IO_GETEVENTS, *arguments))


def filesystem_magic(fd: int) -> int:
    buffer = _Buffer()
    _checked(_libc.fstatfs(fd, buffer))
    return struct.unpack_from("l", buffer)[0] & 0xFFFFFFFF


def mount(source: bytes, target: bytes, kind: bytes, flags: int, options: bytes) -> None:
    _checked(_libc.mount(source, target, kind, _long(flags), options))


def unmount(target: bytes, flags: int) -> None:
    _checked(_libc.umount2(target, flags))


def copy_mount(path: bytes) -> int:
    """A descriptor of a bind mount of `path` that is attached nowhere yet."""
    flags = _OPEN_TREE_CLONE | os.O_CLOEXEC
    return _checked(_libc.syscall(_SYS_OPEN_TREE, _AT_FDCWD, path, flags))


def move_mount(fd: int, target: bytes) -> None:
    _checked(_libc.syscall(_SYS_MOVE_MOUNT, fd, b"", _AT_FDCWD, target, _MOVE_MOUNT_F_EMPTY_PATH))


def unshare(flags: int) -> None:
    _checked(_libc.unshare(flags))


def setns(fd: int) -> None:
    _checked(_libc.setns(fd, 0))


def may_mount() -> bool:
    sets = ctypes.create_string_buffer(24)
    _checked(_libc.capget(_CAPABILITIES_OF_SELF, sets))
    return bool(struct.unpack_from("I", sets)[0] & _CAP_SYS_ADMIN)


def keep_only_the_right_to_mount() -> None:
    sets = struct.pack("6I", _CAP_SYS_ADMIN, _CAP_SYS_ADMIN, 0, 0, 0, 0)
    _checked(_libc.capset(_CAPABILITIES_OF_SELF, sets))


def peer_uid(connection: socket.socket) -> int:
    who = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return int(struct.unpack("iII", who)[1])


def inotify_init() -> int:
    return _checked(_libc.inotify_init1(os.O_CLOEXEC))


def inotify_add_watch(inotify_fd: int, path: bytes, mask: int) -> int:
    return _checked(_libc.inotify_add_watch(inotify_fd, path, mask))


def unmap_pages(address: int, length: int) -> None:
    """Take a read-only mapping's pages out of this process, so that the kernel may drop them."""
    _checked(_libc.madvise(_long(address), _long(length), 4))


def current_cpu() -> int:
    return _checked(_libc.sched_getcpu())


def die_with_parent(number: int = signal.SIGKILL) -> None:
    _checked(_libc.prctl(1, _long(number)))


def name_process(name: str) -> None:
    _checked(_libc.prctl(15, name.encode()))


def reuse_freed_memory() -> None:
    """For a short-lived process that makes many large arrays: fresh pages cost a fault each."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(-3, 32 << 20)  # bytes from which an allocation is mapped
        _libc.mallopt(-1, 64 << 20)  # free bytes that a heap keeps


def keep_heaps_small() -> None:
    """glibc gives threads their own heaps, and lets each stay as large as it ever was."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(-8, 2)  # heaps
        _libc.mallopt(-3, 4 << 20)  # bytes from which an allocation is mapped, and so given back
        _libc.mallopt(-1, 16 << 20)  # free bytes that a heap may keep at its end


def unshare_umask() -> bool:
    """Give this thread a umask of its own. Container runtimes may forbid that."""
    return _libc.unshare(0x200) == 0


def set_thread_identity(uid: int, gid: int, groups: list[int]) -> None:
    """Whom this thread's file access counts as. libc's setgroups would change every thread."""
    listed = struct.pack(f"{len(groups)}I", *groups)
    _checked(_libc.syscall(_SYS_SETGROUPS, len(groups), listed))
    _libc.setfsgid(gid)
    _libc.setfsuid(uid)
