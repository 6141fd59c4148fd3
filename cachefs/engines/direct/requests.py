"""Decodes the requests that reach the keeper, calls the filesystem, and encodes its answers."""

from __future__ import annotations

import errno
import mmap
import os
from collections.abc import Callable
from typing import NamedTuple

from cachefs import channel
from cachefs.control.commands import Commands
from cachefs.engines.direct import abi
from cachefs.errors import changed_at_origin
from cachefs.fs.filesystem import Filesystem
from cachefs.fs.writing import UTIME_NOW, Edit
from cachefs.hits.hits import Found
from cachefs.origin.caller import Caller
from cachefs.state.invalidations import SHORT_TIMEOUT_S
from cachefs.state.mount import MountState
from cachefs.store.record import Buffer
from cachefs.tree.handles import READER
from cachefs.tree.listing_store import RECORD

# Those that must not be applied twice. The others are repeated after a keeper's death.
MUTATIONS = frozenset(
    {abi.SYMLINK, abi.MKNOD, abi.MKDIR, abi.UNLINK, abi.RMDIR, abi.RENAME, abi.RENAME2, abi.LINK}
    | {abi.CREATE, abi.SETATTR, abi.SETXATTR, abi.REMOVEXATTR, abi.FALLOCATE, abi.WRITE}
)


class Request(NamedTuple):
    opcode: int
    unique: int
    node: int
    caller: Caller
    body: memoryview

    @classmethod
    def parse(cls, memory: memoryview) -> Request:
        length, opcode, unique, node, uid, gid, pid = abi.IN_HEADER.unpack_from(memory)
        return cls(opcode, unique, node, Caller(uid, gid, pid), memory[abi.IN_HEADER.size : length])

    @property
    def handle(self) -> int:
        return abi.U64.unpack_from(self.body)[0]

    def strings(self, offset: int = 0) -> list[bytes]:
        return self.body[offset:].tobytes().split(b"\0")

    def is_repeatable(self) -> bool:
        if self.opcode == abi.WRITE:
            return not _appends(self)
        return self.opcode not in MUTATIONS and self.opcode != abi.IOCTL

    def is_read_ahead(self) -> bool:
        """If this fails, the kernel asks again for just the page that a reader is waiting for."""
        if self.opcode != abi.READ:
            return False
        _, _, size, _, _, open_flags = abi.WRITE_IN.unpack_from(self.body)  # a read's are the same
        return size > mmap.PAGESIZE and not open_flags & os.O_DIRECT

    def names(self) -> list[tuple[int, bytes]]:
        """The existing names that this request would change, each with its folder's node."""
        if self.opcode in (abi.UNLINK, abi.RMDIR):
            return [(self.node, self.strings()[0])]
        if self.opcode in (abi.RENAME, abi.RENAME2):
            old, new, _ = self.strings(8 if self.opcode == abi.RENAME else 16)
            return [(self.node, old), (self.handle, new)]
        return []


class Handlers:
    def __init__(self, state: MountState, filesystem: Filesystem, commands: Commands) -> None:
        self._files, self._reading, self._writing, self._namespace = filesystem
        self._tables, self._commands = state.tables, commands
        self._absent = abi.absent_out(min(SHORT_TIMEOUT_S, state.config.ttl_s))
        self._by_opcode: dict[int, Callable[[Request], Buffer | None]] = {
            getattr(abi, name[len("_on_") :].upper()): getattr(self, name)
            for name in dir(self)
            if name.startswith("_on_")
        }

    def answer(self, request: Request) -> Buffer:
        handler = self._by_opcode.get(request.opcode)
        if handler is None:
            raise OSError(errno.ENOSYS, "the kernel has a fallback")
        self._files.note_caller(request.caller)
        return handler(request) or b""

    def knows(self, request: Request) -> bool:
        return request.opcode in self._by_opcode

    def undo(self, request: Request, answer: Buffer) -> None:
        """The kernel never got this answer, so it will not close what the answer opened."""
        if request.opcode in (abi.OPEN, abi.CREATE):
            node = request.node if request.opcode == abi.OPEN else abi.U64.unpack_from(answer)[0]
            self._files.release(node, abi.OPEN_OUT.unpack(answer[-abi.OPEN_OUT.size :])[0])

    def recover(self, request: Request) -> None:
        self._files.recover(request.node, request.names())

    def _describe(self, found: Found) -> bytes:
        return abi.entry_out(found, self._tables.generation(found[0]))

    def _entry(self, entry: int) -> bytes:
        found = self._files.found(entry)
        if found is None:
            raise changed_at_origin()
        return self._describe(found)

    def _opened(self, node: int, handle: int) -> bytes:
        flags = abi.FOPEN_KEEP_CACHE if self._writing.keeps_pages(node) else 0
        return abi.OPEN_OUT.pack(handle, flags | (abi.FOPEN_NOFLUSH if handle == READER else 0))

    def _on_lookup(self, r: Request) -> bytes:
        found = self._files.lookup(r.node, r.strings()[0])
        return self._describe(found) if found else self._absent

    def _on_getattr(self, r: Request) -> bytes:
        return abi.attr_out(self._files.getattr(r.node))

    def _on_setattr(self, r: Request) -> bytes:
        valid, handle, size, atime, mtime, atime_ns, mtime_ns, mode, uid, gid = (
            abi.SETATTR_IN.unpack_from(r.body)
        )
        edit = Edit(
            mode=mode if valid & abi.FATTR_MODE else None,
            uid=uid if valid & abi.FATTR_UID else -1,
            gid=gid if valid & abi.FATTR_GID else -1,
            size=size if valid & abi.FATTR_SIZE else None,
        )
        if valid & abi.FATTR_ATIME:
            edit.atime = UTIME_NOW if valid & abi.FATTR_ATIME_NOW else (atime, atime_ns)
        if valid & abi.FATTR_MTIME:
            edit.mtime = UTIME_NOW if valid & abi.FATTR_MTIME_NOW else (mtime, mtime_ns)
        self._writing.setattr(r.node, handle if valid & abi.FATTR_FH else READER, edit, r.caller)
        return self._on_getattr(r)

    def _on_open(self, r: Request) -> bytes:
        flags = abi.U32.unpack_from(r.body)[0]
        return self._opened(r.node, self._files.open(r.node, flags, r.caller))

    def _on_create(self, r: Request) -> bytes:
        flags, mode, umask = abi.U32_TRIPLE.unpack_from(r.body)
        name = r.strings(abi.U32_TRIPLE.size)[0]
        found, handle = self._namespace.create(r.node, name, flags, mode, umask, r.caller)
        return self._describe(found) + self._opened(found[0], handle)

    def _on_read(self, r: Request) -> bytes:
        _, offset, size = abi.READ_IN.unpack_from(r.body)
        return self._reading.read(r.node, offset, size)

    def _on_write(self, r: Request) -> bytes:
        handle, offset, *_ = abi.WRITE_IN.unpack_from(r.body)
        data = r.body[abi.WRITE_IN.size :]
        count = self._writing.write(r.node, handle, offset, data, _appends(r), r.caller)
        return abi.U32_PAIR.pack(count, 0)

    def _on_fallocate(self, r: Request) -> None:
        handle, offset, length, mode = abi.FALLOCATE_IN.unpack_from(r.body)
        self._writing.fallocate(r.node, handle, mode, offset, length, r.caller)

    def _on_flush(self, r: Request) -> None:
        self._writing.flush(r.node, r.handle, r.caller)

    def _on_fsync(self, r: Request) -> None:
        self._writing.fsync(r.node, r.handle, data_only=bool(r.body[8] & 1))

    _on_fsyncdir = _on_fsync

    def _on_release(self, r: Request) -> None:
        handle = r.handle
        if handle != READER:
            # The request outlives a keeper. Once it reads as a reader's, a repeat counts nothing.
            self._writing.release(r.node, handle, lambda: abi.U64.pack_into(r.body, 0, READER))
        self._files.release(r.node, READER, counted=True)

    def _on_readdir(self, r: Request) -> Buffer:
        handle, cookie, size = abi.READ_IN.unpack_from(r.body)
        return self._files.listing(r.node, handle, not cookie, r.caller).slice(cookie, size)

    def _on_readdirplus(self, r: Request) -> bytes:
        """The same names, each behind an empty description: a listing costs no `stat`."""
        records, room = self._on_readdir(r), abi.READ_IN.unpack_from(r.body)[2]
        reply, place, nothing = bytearray(), 0, bytes(abi.ENTRY_OUT.size)
        while place + RECORD.size <= len(records) and len(reply) < room:
            length = RECORD.size + (RECORD.unpack_from(records, place)[2] + 7 & ~7)
            reply += nothing + records[place : place + length]
            place += length
            if place == len(records) < room:  # the last, so a server can tell that no more follow
                abi.U64.pack_into(reply, len(reply) - length + 8, abi.END_COOKIE)
        return bytes(reply[:room])

    def _on_releasedir(self, r: Request) -> None:
        self._files.releasedir(r.handle)
        self._commands.end_session(r.handle)

    def _on_ioctl(self, r: Request) -> bytes:
        handle, _, number, *_ = abi.IOCTL_IN.unpack_from(r.body)
        if number != channel.IOCTL_NUMBER:
            raise OSError(errno.ENOTTY, "not a command")
        frame = r.body[abi.IOCTL_IN.size :].tobytes()
        return abi.IOCTL_OUT.pack() + self._commands.frame(handle, r.caller, frame)

    def _on_mkdir(self, r: Request) -> bytes:
        mode, umask = abi.U32_PAIR.unpack_from(r.body)
        return self._entry(self._namespace.mkdir(r.node, r.strings(8)[0], mode, umask, r.caller))

    def _on_mknod(self, r: Request) -> bytes:
        mode, device, umask = abi.U32_TRIPLE.unpack_from(r.body)
        name = r.strings(abi.U32_TRIPLE.size)[0]
        return self._entry(self._namespace.mknod(r.node, name, mode, device, umask, r.caller))

    def _on_symlink(self, r: Request) -> bytes:
        name, target, _ = r.strings()
        return self._describe(self._namespace.symlink(r.node, name, target, r.caller))

    def _on_link(self, r: Request) -> bytes:
        return self._entry(self._namespace.link(r.handle, r.node, r.strings(8)[0], r.caller))

    def _on_unlink(self, r: Request) -> None:
        self._namespace.remove(r.node, r.strings()[0], r.opcode == abi.RMDIR, r.caller)

    _on_rmdir = _on_unlink

    def _on_rename(self, r: Request) -> None:
        flags = abi.U32.unpack_from(r.body, 8)[0] if r.opcode == abi.RENAME2 else 0
        old, new = r.names()
        self._namespace.rename(*old, *new, flags, r.caller)

    _on_rename2 = _on_rename

    def _on_statfs(self, r: Request) -> bytes:
        s = self._files.statfs()
        counts = s.f_blocks, s.f_bfree, s.f_bavail, s.f_files, s.f_ffree
        return abi.STATFS_OUT.pack(*counts, s.f_bsize, s.f_namemax, s.f_frsize)

    def _on_access(self, r: Request) -> None:
        self._files.access(r.node, abi.U32.unpack_from(r.body)[0], r.caller)

    def _on_getxattr(self, r: Request) -> bytes:
        return _sized(r, self._files.getxattr(r.node, r.strings(8)[0], r.caller))

    def _on_listxattr(self, r: Request) -> bytes:
        return _sized(r, self._files.listxattr(r.node, r.caller))

    def _on_setxattr(self, r: Request) -> None:
        _, flags = abi.U32_PAIR.unpack_from(r.body)
        name, _, value = r.body[8:].tobytes().partition(b"\0")
        self._writing.setxattr(r.node, name, value, flags, r.caller)

    def _on_removexattr(self, r: Request) -> None:
        self._writing.removexattr(r.node, r.strings()[0], r.caller)


def _appends(request: Request) -> bool:
    _, _, _, write_flags, _, open_flags = abi.WRITE_IN.unpack_from(request.body)
    return bool(open_flags & os.O_APPEND and not write_flags & abi.WRITE_FROM_CACHE)


def _sized(request: Request, value: bytes) -> bytes:
    """A caller that offers no room asks how much it needs."""
    room = abi.U32.unpack_from(request.body)[0]
    if room and len(value) > room:
        raise OSError(errno.ERANGE, "buffer too small")
    return value if room else abi.U32_PAIR.pack(len(value), 0)
