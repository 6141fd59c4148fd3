"""The parts of the kernel's FUSE protocol (`linux/fuse.h`) that cachefs uses: 7.31, Linux 5.4."""

from __future__ import annotations

from struct import Struct

from cachefs.attrs import PREFERRED_IO_BYTES
from cachefs.hits.hits import Found

MAJOR, MINOR = 7, 31

LOOKUP, FORGET, GETATTR, SETATTR, READLINK, SYMLINK = 1, 2, 3, 4, 5, 6
MKNOD, MKDIR, UNLINK, RMDIR, RENAME, LINK, OPEN, READ, WRITE, STATFS, RELEASE = range(8, 19)
FSYNC, SETXATTR, GETXATTR, LISTXATTR, REMOVEXATTR, FLUSH, INIT = range(20, 27)
OPENDIR, READDIR, RELEASEDIR, FSYNCDIR = range(27, 31)
ACCESS, CREATE, INTERRUPT, DESTROY, IOCTL = 34, 35, 36, 38, 39
BATCH_FORGET, FALLOCATE, READDIRPLUS, RENAME2 = range(42, 46)

NOTIFY_INVAL_INODE, NOTIFY_INVAL_ENTRY, NOTIFY_STORE = 2, 3, 4

ASYNC_READ, BIG_WRITES, DONT_MASK, HAS_IOCTL_DIR = 1 << 0, 1 << 5, 1 << 6, 1 << 11
PARALLEL_DIROPS, HANDLE_KILLPRIV, POSIX_ACL = 1 << 18, 1 << 19, 1 << 20
AUTO_INVAL_DATA, DO_READDIRPLUS, READDIRPLUS_AUTO = 1 << 12, 1 << 13, 1 << 14
ATOMIC_O_TRUNC = 1 << 3
MAX_PAGES, CACHE_SYMLINKS = 1 << 22, 1 << 23

FOPEN_KEEP_CACHE, FOPEN_NOFLUSH = 1 << 1, 1 << 5
OPENED_FLAGS = FOPEN_KEEP_CACHE | FOPEN_NOFLUSH  # of a hit
FATTR_MODE, FATTR_UID, FATTR_GID, FATTR_SIZE, FATTR_ATIME, FATTR_MTIME = 1, 2, 4, 8, 16, 32
FATTR_FH, FATTR_ATIME_NOW, FATTR_MTIME_NOW = 64, 128, 256
WRITE_FROM_CACHE = 1
EXPIRE_ONLY, EXPIRE_ONLY_MINOR = 1, 38  # from Linux 6.2; earlier ones drop the name regardless
IOCTL_DIR = 1 << 4
END_COOKIE = (1 << 63) - 1  # our own: follows a listing's last name
DEV_IOC_CLONE = 0x8004E500

IN_HEADER = Struct("<IIQQIII4x")  # length, opcode, unique, node, uid, gid, pid
OUT_HEADER = Struct("<IiQ")  # length, negated errno or notification code, unique
INIT_IN = Struct("<IIII")
INIT_OUT = Struct("<IIIIHHIIH34x")
ENTRY_OUT = Struct("<QQQQIIQQQqqqIIIIIIIII4x")
ATTR_OUT = Struct("<QI4xQQQqqqIIIIIIIII4x")
OPEN_OUT = Struct("<QI4x")
READ_IN = Struct("<QQI")  # handle, offset, size
WRITE_IN = Struct("<QQIIQI4x")  # handle, offset, size, write flags, lock owner, open flags
SETATTR_IN = Struct("<I4xQQ8xqq8xII4xI4xII4x")
IOCTL_IN = Struct("<QIIQII")  # handle, flags, number, argument, size in, size out
IOCTL_OUT = Struct("<16x")
STATFS_OUT = Struct("<QQQQQIII28x")
FALLOCATE_IN = Struct("<QQQI4x")
INVAL_INODE_OUT = Struct("<Qqq")
INVAL_ENTRY_OUT = Struct("<QII")
STORE_OUT = Struct("<QQI4x")
U32, U64, U32_PAIR, U32_TRIPLE = Struct("<I"), Struct("<Q"), Struct("<II"), Struct("<III4x")

MAX_WRITE_BYTES = 1 << 20
REQUEST_BYTES = MAX_WRITE_BYTES + 4096

_NS = 1_000_000_000
_LONGEST_VALID_S = 1e9


def entry_out(found: Found, generation: int) -> bytes:
    node, attrs, valid_s = found
    seconds, nanoseconds = divmod(int(min(valid_s, _LONGEST_VALID_S) * _NS), _NS)
    validity = seconds, seconds, nanoseconds, nanoseconds
    return ENTRY_OUT.pack(node, generation, *validity, *_attr(attrs))


def absent_out(valid_s: float) -> bytes:
    return entry_out((0, (0,) * 11, valid_s), 0)


def attr_out(found: Found) -> bytes:
    _, attrs, valid_s = found
    return ATTR_OUT.pack(*divmod(int(min(valid_s, _LONGEST_VALID_S) * _NS), _NS), *_attr(attrs))


def _attr(attrs: tuple[int, ...]) -> tuple[int, ...]:
    ino, size, blocks, atime, mtime, ctime, mode, nlink, uid, gid, rdev = attrs
    return (
        ino, size, blocks, atime // _NS, mtime // _NS, ctime // _NS,
        atime % _NS, mtime % _NS, ctime % _NS, mode, nlink, uid, gid, rdev, PREFERRED_IO_BYTES,
    )  # fmt: skip
