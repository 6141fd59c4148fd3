"""The command channel: how a program finds a mount and talks to its daemon through it.

A command is an ioctl on any folder of the mount, so it needs no socket, works on a read-only
mount and in a container, and reaches the daemon with the caller's uid. One open folder is one
session; the daemon ends whatever the session started when it closes. docs/protocol.md lists
the commands.

This file imports only the standard library and nothing from cachefs, because `cachefs run` loads
it by path into interpreters where cachefs is not installed.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import json
import os
import re
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

FILESYSTEM_TYPE = "fuse.cachefs"

FRAME_BYTES = 16376  # an ioctl number has 14 bits for the size
IOCTL_NUMBER = (3 << 30) | (FRAME_BYTES << 16) | (0xCF << 8) | 1
FRAME_HEADER = struct.Struct("<III")  # step, offset in the message, length of the whole message
FRAME_PAYLOAD_BYTES = FRAME_BYTES - FRAME_HEADER.size
SEND, RECEIVE = 1, 2
MAX_MESSAGE_BYTES = 16 << 20
PLAN_COUNTS = (  # in the reply to `plan.progress`
    "files", "fetched", "fetched_bytes", "cached", "deferred", "missing", "failed", "outside",
    "busy", "unstored", "forbidden",
)  # fmt: skip

# Not `fcntl.ioctl`, which keeps the GIL if the buffer is over 1 kB: a slow daemon would then stop
# every thread of the caller.
_ioctl = ctypes.CDLL(None, use_errno=True).ioctl
_ioctl.argtypes = ctypes.c_int, ctypes.c_ulong, ctypes.c_void_p


class ChannelError(Exception):
    """The daemon refused a command, or could not be reached. The message is for a person."""


class _RestartedError(ChannelError):
    """The keeper died during the command, and has been replaced."""


class Mount(NamedTuple):
    """A cachefs mount as this process sees it."""

    mountpoint: str
    origin: str
    folder: str  # what the mount point shows, relative to the origin: "" unless bind-mounted
    connection: int  # the kernel's number for it; the same for every bind of one mount


class MountTableRow(NamedTuple):
    number: int  # `mnt_id` in a descriptor's fdinfo
    device: int
    folder: str  # of its filesystem, that it shows
    path: str
    filesystem: str
    source: str
    options: str  # of its filesystem, with commas between


def mount_table(pid: str = "self") -> list[MountTableRow]:
    """Every mount in a process's namespace. Touches none of them."""

    def text(field: bytes) -> str:
        return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), field))

    rows = []
    with open(f"/proc/{pid}/mountinfo", "rb") as table:
        for line in table:
            fields = line.rstrip(b"\n").split(b" ")
            device = os.makedev(*map(int, fields[2].split(b":")))
            named = fields[3:5] + fields[fields.index(b"-", 6) + 1 :][:3]
            rows.append(MountTableRow(int(fields[0]), device, *map(text, named)))
    return rows


def mount_of(fd: int) -> MountTableRow | None:
    """The mount that an open file is on; None if a chroot hides it."""
    with open(f"/proc/self/fdinfo/{fd}") as facts:
        numbers = [int(line.split()[1]) for line in facts if line.startswith("mnt_id:")]
    return next((row for row in mount_table() if row.number in numbers), None)


def list_mounts(pid: str = "self") -> list[Mount]:
    """Every cachefs mount in this mount namespace, dead ones too. Touches none of them."""
    mounts = {
        row.path: Mount(row.path, row.source, row.folder.strip("/"), os.minor(row.device))
        for row in mount_table(pid)
        if row.filesystem == FILESYSTEM_TYPE
    }
    return list(mounts.values())


def below(path: str, folder: str) -> str | None:
    """`path` relative to `folder` ("" if equal), or None if it is outside. Both are absolute."""
    if path == folder:
        return ""
    prefix = folder.rstrip("/") + "/"
    return path[len(prefix) :] if path.startswith(prefix) else None


def locate(path: str) -> tuple[Mount, str] | None:
    """The mount that shows `path`, and the path relative to its origin's root.

    `path` may lie under the mount point or under the origin; the mount point wins.
    """
    mounts = list_mounts()
    for resolve in (os.path.abspath, os.path.realpath):
        absolute = resolve(path)
        for mount in sorted(mounts, key=lambda m: -len(m.mountpoint)):
            rest = below(absolute, mount.mountpoint)
            if rest is not None:
                return mount, os.path.join(mount.folder, rest).strip("/")
        for mount in sorted(mounts, key=lambda m: -len(m.origin)):
            rest = below(absolute, mount.origin)
            if rest is not None:
                return mount, rest
    return None


def pack_message(fields: dict[str, Any], blob: bytes = b"") -> bytes:
    """A message is one line of JSON, then raw bytes."""
    return json.dumps(fields).encode() + b"\n" + blob


def unpack_message(message: bytes) -> tuple[dict[str, Any], bytes]:
    line, _, blob = message.partition(b"\n")
    return json.loads(line), blob


def pack_paths(paths: Iterable[bytes]) -> bytes:
    return b"".join(path + b"\0" for path in paths)


def unpack_paths(blob: bytes) -> list[bytes]:
    return blob.split(b"\0")[:-1]


class Channel:
    """One session with a mount's daemon. Use it from one thread at a time."""

    def __init__(self, mountpoint: str) -> None:
        self.mountpoint = mountpoint
        try:
            self._fd = os.open(mountpoint, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise self._unreachable(error) from None

    def call(self, command: str, blob: bytes = b"", **arguments: Any) -> dict[str, Any]:
        """Run a command and return its reply's fields."""
        if command == "status":  # it changes nothing and needs no session, so it can be repeated
            with contextlib.suppress(_RestartedError):
                return self.exchange(command, blob, **arguments)[0]
        return self.exchange(command, blob, **arguments)[0]

    def exchange(
        self, command: str, blob: bytes = b"", **arguments: Any
    ) -> tuple[dict[str, Any], bytes]:
        """Run a command and return its reply's fields and bytes."""
        request = pack_message({"command": command, **arguments}, blob)
        for offset in range(0, len(request), FRAME_PAYLOAD_BYTES):
            piece = request[offset : offset + FRAME_PAYLOAD_BYTES]
            length, reply = self._frame(SEND, offset, len(request), piece)
        while len(reply) < length:
            reply += self._frame(RECEIVE, len(reply), length)[1]
        fields, data = unpack_message(bytes(reply))
        if "error" in fields:
            raise ChannelError(fields["error"])
        return fields, data

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1

    def __enter__(self) -> Channel:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _frame(
        self, step: int, offset: int, length: int, piece: bytes = b""
    ) -> tuple[int, bytearray]:
        frame = bytearray(
            (FRAME_HEADER.pack(step, offset, length) + piece).ljust(FRAME_BYTES, b"\0")
        )
        if _ioctl(self._fd, IOCTL_NUMBER, (ctypes.c_char * FRAME_BYTES).from_buffer(frame)) < 0:
            number = ctypes.get_errno()
            raise self._unreachable(OSError(number, os.strerror(number)))
        _, offset, length = FRAME_HEADER.unpack_from(frame)
        return length, frame[FRAME_HEADER.size : FRAME_HEADER.size + length - offset]

    def _unreachable(self, error: OSError) -> ChannelError:
        where = self.mountpoint
        if error.errno in (errno.ENOTCONN, errno.ECONNABORTED):
            return ChannelError(f"the daemon of {where} is gone; run `cachefs mount` again")
        if error.errno == errno.ECONNRESET:
            return _RestartedError(
                f"the daemon of {where} restarted meanwhile; run the command again"
            )
        if error.errno in (errno.ENOTTY, errno.ENOSYS):
            return ChannelError(f"{where} is not a cachefs mount; `cachefs status` lists them")
        return ChannelError(f"cannot reach {where}: {error.strerror}; check the path and its modes")
