"""What a passthrough needs of the kernel's FUSE protocol (`linux/fuse.h`, version 7.31)."""

from __future__ import annotations

import os
from struct import Struct
from typing import NamedTuple

ROOT_ID = 1
MAX_IO_BYTES = 1 << 20
REQUEST_BYTES = MAX_IO_BYTES + 4096

FORGET, INIT, INTERRUPT, BATCH_FORGET = 2, 26, 36, 42
NOTIFY_INVAL_INODE = 2

# Opcodes and the methods of `Passthrough` that answer them.
METHODS = {
    1: "lookup", 3: "getattr", 4: "setattr", 5: "readlink", 6: "symlink", 8: "mknod", 9: "mkdir",
    10: "unlink", 11: "rmdir", 12: "rename", 13: "link", 14: "open", 15: "read", 16: "write",
    17: "statfs", 18: "release", 20: "fsync", 21: "setxattr", 22: "getxattr", 23: "listxattr",
    24: "removexattr", 25: "flush", 27: "opendir", 28: "readdir", 29: "releasedir",
    30: "fsyncdir", 35: "create", 43: "fallocate", 44: "readdirplus", 45: "rename2",
}  # fmt: skip
_VARIANTS = {"readdirplus": "readdir", "rename2": "rename", "fsyncdir": "fsync"}
# The names under which calls are counted and faults are injected.
OPS = {opcode: _VARIANTS.get(method, method) for opcode, method in METHODS.items()}
# Where the name starts in the body of a request that is about a folder's entry.
NAME_OFFSETS = {1: 0, 6: 0, 8: 16, 9: 8, 10: 0, 11: 0, 12: 8, 13: 8, 35: 16, 45: 16}

ASYNC_READ, ATOMIC_O_TRUNC, BIG_WRITES = 1 << 0, 1 << 3, 1 << 5
DO_READDIRPLUS, READDIRPLUS_AUTO, ASYNC_DIO = 1 << 13, 1 << 14, 1 << 15
PARALLEL_DIROPS, POSIX_ACL, MAX_PAGES = 1 << 18, 1 << 20, 1 << 22

SET_MODE, SET_UID, SET_GID, SET_SIZE, SET_ATIME, SET_MTIME = (1 << bit for bit in range(6))

IN_HEADER = Struct("<IIQQIII4x")
OUT_HEADER = Struct("<IiQ")
INIT_IN = Struct("<IIII")
INIT_OUT = Struct("<IIIIHHIIH34x")
ATTR = Struct("<QQQqqqIIIIIIIII4x")
ENTRY_OUT = Struct("<QQQQII")
ATTR_OUT = Struct("<QI4x")
SETATTR_IN = Struct("<I4xQQ8xqq8xII4xI4xII4x")
OPEN_OUT = Struct("<Q8x")
IO_IN = Struct("<QQI20x")
FALLOCATE_IN = Struct("<QQQI4x")
STATFS_OUT = Struct("<QQQQQIII28x")
DIRENT = Struct("<QQII")
INVAL_INODE_OUT = Struct("<Qqq")
U32, U64, U32_PAIR, U64_PAIR = Struct("<I4x"), Struct("<Q"), Struct("<II"), Struct("<QQ")


class Request(NamedTuple):
    opcode: int
    unique: int
    node_id: int
    uid: int
    gid: int
    pid: int
    body: bytes

    def names(self, offset: int = 0) -> list[bytes]:
        return self.body[offset:].split(b"\0")


def init_reply(body: bytes) -> bytes:
    _, _, readahead_bytes, offered = INIT_IN.unpack_from(body)
    wanted = ASYNC_READ | ATOMIC_O_TRUNC | BIG_WRITES | DO_READDIRPLUS | READDIRPLUS_AUTO
    wanted |= ASYNC_DIO | PARALLEL_DIROPS | POSIX_ACL | MAX_PAGES
    background, pages = 1024, MAX_IO_BYTES // 4096
    return INIT_OUT.pack(
        7, 31, readahead_bytes, offered & wanted, background, background, MAX_IO_BYTES, 1, pages
    )


def attr(st: os.stat_result) -> bytes:
    atime, atime_ns = divmod(st.st_atime_ns, 10**9)
    mtime, mtime_ns = divmod(st.st_mtime_ns, 10**9)
    ctime, ctime_ns = divmod(st.st_ctime_ns, 10**9)
    return ATTR.pack(
        st.st_ino, st.st_size, st.st_blocks, atime, mtime, ctime, atime_ns, mtime_ns, ctime_ns,
        st.st_mode, st.st_nlink, st.st_uid, st.st_gid, st.st_rdev, st.st_blksize,
    )  # fmt: skip
