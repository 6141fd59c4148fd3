"""What real origins do and a plain folder does not. Each quirk is a `Passthrough`; they combine."""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tools.slow_origin import wire
from tools.slow_origin.mounting import libc
from tools.slow_origin.nodes import Identity, Node, identity
from tools.slow_origin.passthrough import Listing, Method, Passthrough
from tools.slow_origin.wire import Request

NOBODY = 65534
SUBVOLUME_SUFFIX = b".subvolume"
LATE_MTIME_S = LEASE_S = 1.0

_SUBVOLUME_INODE = 256
_DT_UNKNOWN = 0


class NameCache(Passthrough):
    """An NFS client: a name, found or missing, is remembered for as long as attributes are.

    It is looked up again sooner only after ESTALE, or once its folder is seen to have changed,
    by an `opendir` or by a `statx` with AT_STATX_FORCE_SYNC.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._name_timeout = 0, 0  # the kernel's names could not be dropped without a deadlock
        self._found: dict[int, dict[bytes, tuple[float, Node | None]]] = {}
        self._last_told: dict[int, os.stat_result] = {}

    def method(self, name: str) -> Method:
        apply = super().method(name)

        def forgetting(node: Node, request: Request) -> bytes:
            if name != "lookup" and request.opcode in wire.NAME_OFFSETS:
                self._found.clear()
            try:
                return apply(node, request)
            except OSError as error:
                if error.errno == errno.ESTALE:
                    self._found.clear()
                raise

        return forgetting

    def lookup(self, node: Node, request: Request) -> bytes:
        names, name = self._found.setdefault(node.id, {}), request.body[:-1]
        until, found = names.get(name, (0, None))
        if time.monotonic() < until:
            if found is None:
                raise OSError(errno.ENOENT, "remembered as missing")
            if found.id in self.nodes.by_id:
                found.lookups += 1
                return self._describe(found, self._last_told[found.id])
        until = time.monotonic() + self._attr_timeout[0] + self._attr_timeout[1] / 1e9
        names[name] = until, None
        entry = super().lookup(node, request)
        names[name] = until, self.nodes.by_id[wire.U64.unpack_from(entry)[0]]
        return entry

    def open(self, node: Node, request: Request) -> bytes:
        opened = super().open(node, request)
        self._last_told[node.id] = node.stat()
        return opened

    def write(self, node: Node, request: Request) -> bytes:
        written = super().write(node, request)
        self._last_told[node.id] = self._stat(node)
        return written

    def opendir(self, node: Node, request: Request) -> bytes:
        self._attr(node, node.stat())
        self._expire(node.id)
        return super().opendir(node, request)

    def _attr(self, node: Node, st: os.stat_result) -> bytes:
        if self._last_told.get(node.id, st).st_ctime_ns != st.st_ctime_ns:
            self._found.pop(node.id, None)
        self._last_told[node.id] = st
        return super()._attr(node, st)


class UnknownTypes(Passthrough):
    """NFS: a listing does not tell files from folders."""

    def _listing(self, folder: Node) -> Listing:
        return [(name, inode, _DT_UNKNOWN) for name, inode, _ in super()._listing(folder)]


class Subvolumes(Passthrough):
    """btrfs under one NFS export: each `*.subvolume` numbers its files anew, as they are seen."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._numbers: dict[Identity, dict[Identity, int]] = {}

    def _attr(self, node: Node, st: os.stat_result) -> bytes:
        number = self._number(node.parent, node.name, node.identity)
        return wire.U64.pack(number) + super()._attr(node, st)[wire.U64.size :]

    def _listing(self, folder: Node) -> Listing:
        listing = super()._listing(folder)
        for index, (name, _, kind) in enumerate(listing[2:], 2):
            with suppress(FileNotFoundError):
                file = identity(os.lstat(name, dir_fd=folder.fd))
                listing[index] = name, self._number(folder, name, file), kind
        return listing

    def _number(self, folder: Node | None, name: bytes, file: Identity) -> int:
        if name.endswith(SUBVOLUME_SUFFIX):
            return _SUBVOLUME_INODE
        while folder and not folder.name.endswith(SUBVOLUME_SUFFIX):
            folder = folder.parent
        if not folder:
            return file[1]
        numbers = self._numbers.setdefault(folder.identity, {})
        return numbers.setdefault(file, _SUBVOLUME_INODE + 1 + len(numbers))


class RootSquash(Passthrough):
    """NFS with `root_squash`: root is nobody. Attributes need no permission, as with a handle."""

    def method(self, name: str) -> Method:
        apply = super().method(name)

        def squashed(node: Node, request: Request) -> bytes:
            if request.uid != 0:
                return apply(node, request)
            libc.setfsgid(NOBODY)
            libc.setfsuid(NOBODY)
            try:
                return apply(node, request)
            finally:
                libc.setfsuid(0)
                libc.setfsgid(0)

        return apply if name in ("getattr", "getxattr") else squashed


class LateMtime(Passthrough):
    """Samba and rclone: a written file's mtime moves after its close, and again a second later."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._written: set[int] = set()
        self._due: list[tuple[float, int]] = []  # when to touch which descriptor

    def method(self, name: str) -> Method:
        apply = super().method(name)

        def touching(node: Node, request: Request) -> bytes:
            while self._due and self._due[0][0] <= time.monotonic():
                fd = self._due.pop(0)[1]
                os.utime(fd)
                os.close(fd)
            return apply(node, request)

        return touching

    def write(self, node: Node, request: Request) -> bytes:
        self._written.add(wire.U64.unpack_from(request.body)[0])
        return super().write(node, request)

    def release(self, node: Node, request: Request) -> bytes:
        (fd,) = wire.U64.unpack_from(request.body)
        if fd in self._written:
            self._written.remove(fd)
            # The kernel's own clock for timestamps may not have ticked since the write.
            os.utime(fd, ns=(os.fstat(fd).st_atime_ns, time.time_ns()))
            self._due.append((time.monotonic() + LATE_MTIME_S, os.dup(fd)))
        return super().release(node, request)


class NoCtime(Passthrough):
    """Samba: the mtime stands in for the ctime, so neither a rename nor a `chmod` moves it."""

    def _attr(self, node: Node, st: os.stat_result) -> bytes:
        fields = list(wire.ATTR.unpack(super()._attr(node, st)))
        fields[5], fields[8] = fields[4], fields[7]  # seconds, and nanoseconds
        return wire.ATTR.pack(*fields)


class IgnoreCase(Passthrough):
    """SMB: a name keeps the letter case that it was made with, and any other finds it too."""

    def method(self, name: str) -> Method:
        apply = super().method(name)

        def respelled(node: Node, request: Request) -> bytes:
            offset = wire.NAME_OFFSETS.get(request.opcode)
            if offset is None:
                return apply(node, request)
            names = request.names(offset)
            names[0] = _as_stored(node, names[0])
            if name.startswith("rename"):
                folder = self.nodes.by_id[wire.U64.unpack_from(request.body)[0]]
                names[1] = _as_stored(folder, names[1])
            return apply(node, request._replace(body=request.body[:offset] + b"\0".join(names)))

        return respelled


def _as_stored(folder: Node, name: bytes) -> bytes:
    wanted = os.fsdecode(name).casefold()
    stored = os.listdir(folder.backing_path())
    return next((other for other in stored if os.fsdecode(other).casefold() == wanted), name)


class Leases(Passthrough):
    """SMB on Linux 6: a renamed file is found under its other spellings for a second longer.

    Name it before `IgnoreCase`, which hides the spelling.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._spellings: dict[tuple[int, bytes], int] = {}  # the node that each was found to be
        self._leased_until: dict[tuple[int, bytes], float] = {}

    def method(self, name: str) -> Method:
        apply = super().method(name)

        def lookup(node: Node, request: Request) -> bytes:
            key = node.id, request.body[:-1]
            file = self.nodes.by_id.get(self._spellings.get(key, 0))
            if file and time.monotonic() < self._leased_until.get(key, 0):
                file.lookups += 1
                return self._describe(file, file.stat())
            self._spellings.pop(key, None)
            entry = apply(node, request)
            self._spellings[key] = wire.U64.unpack_from(entry)[0]
            return entry

        def rename(node: Node, request: Request) -> bytes:
            reply, old = apply(node, request), request.names(wire.NAME_OFFSETS[request.opcode])[0]
            moved = self._spellings.pop((node.id, old), 0)
            for key, file in self._spellings.items():
                if file == moved and key[1].lower() == old.lower():
                    self._leased_until[key] = time.monotonic() + LEASE_S
            return reply

        return {"lookup": lookup, "rename": rename, "rename2": rename}.get(name, apply)


class BusyFiles(Passthrough):
    """SMB: an open file cannot be replaced, and a folder that holds one cannot be renamed."""

    def _rename(self, parent: Node, request: Request, flags: int) -> bytes:
        new_parent = self.nodes.by_id[wire.U64.unpack_from(request.body)[0]]
        name, new_name = request.names(wire.NAME_OFFSETS[request.opcode])[:2]
        moved, replaced = self.nodes.known(parent, name), self.nodes.known(new_parent, new_name)
        if any(file is replaced or file.parent is moved for file in self._files.values()):
            raise OSError(errno.EACCES, "in use")
        return super()._rename(parent, request, flags)


@dataclass
class _Upload:
    process: int
    size: int = 0
    complete: bool = False


class Uploads(Passthrough):
    """Mountpoint for S3: a file is written once, from its start, after a create or O_TRUNC.

    Once it has bytes, any close by the process that opened it completes it, even a duplicate's.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._uploads: dict[int, _Upload] = {}

    def create(self, node: Node, request: Request) -> bytes:
        return self._begin(super().create(node, request), request)

    def open(self, node: Node, request: Request) -> bytes:
        (flags,) = wire.U32.unpack_from(request.body)
        if flags & os.O_TRUNC:
            return self._begin(super().open(node, request), request)
        if flags & os.O_ACCMODE == os.O_WRONLY:
            raise OSError(errno.EPERM, "an object is overwritten only with O_TRUNC")
        return super().open(node, request)

    def setattr(self, node: Node, request: Request) -> bytes:
        if wire.U32.unpack_from(request.body)[0] & wire.SET_SIZE:
            raise OSError(errno.EPERM, "an object cannot be truncated")
        return super().setattr(node, request)

    def write(self, node: Node, request: Request) -> bytes:
        fd, offset, size = wire.IO_IN.unpack_from(request.body)
        upload = self._uploads.get(fd)
        if not upload or upload.complete:
            raise OSError(errno.EBADF, "no upload is under way")
        if offset != upload.size:
            raise OSError(errno.EINVAL, "an upload is written in order")
        upload.size += size
        return super().write(node, request)

    def flush(self, node: Node, request: Request) -> bytes:
        upload = self._uploads.get(wire.U64.unpack_from(request.body)[0])
        if upload and upload.size and upload.process == _process_of(request.pid):
            upload.complete = True
        return b""

    def release(self, node: Node, request: Request) -> bytes:
        self._uploads.pop(wire.U64.unpack_from(request.body)[0], None)
        return super().release(node, request)

    def _begin(self, reply: bytes, request: Request) -> bytes:
        (fd,) = wire.OPEN_OUT.unpack(reply[-wire.OPEN_OUT.size :])
        self._uploads[fd] = _Upload(_process_of(request.pid))
        return reply


def _process_of(thread: int) -> int:
    with open(f"/proc/{thread}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("Tgid:"))


QUIRKS: dict[str, type[Passthrough]] = {
    "name_cache": NameCache,
    "unknown_types": UnknownTypes,
    "subvolumes": Subvolumes,
    "root_squash": RootSquash,
    "late_mtime": LateMtime,
    "no_ctime": NoCtime,
    "leases": Leases,
    "ignore_case": IgnoreCase,
    "busy_files": BusyFiles,
    "uploads": Uploads,
}


def with_quirks(names: Iterable[str]) -> type[Passthrough]:
    bases = tuple(QUIRKS[name] for name in names)
    return type("Quirky", bases, {}) if bases else Passthrough
