"""Mounting, the handshake with the kernel, and a descriptor for each process."""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
import select
import socket
import subprocess

from cachefs import channel, linux
from cachefs.config import MountConfig
from cachefs.engines.direct import abi
from cachefs.engines.mounting import (
    DEVICE,
    fusermount,
    mount_options,
    mount_refused,
    needs_no_helper,
)
from cachefs.errors import CachefsError
from cachefs.fs.kernel_ahead import read_ahead_setting
from cachefs.store.record import Buffer

_MOST_BACKGROUND_REQUESTS = 512
_READ_AHEAD_KIB = 1024  # so that a file of one block is one request


def mount(config: MountConfig) -> tuple[int, int]:
    """Returns the connection's descriptor, and the minor version of the kernel's protocol."""
    fd = _mount_directly(config) if needs_no_helper() else _mount_through_helper(config)
    minor = _shake_hands(fd, config)
    _raise_read_ahead(config)
    return fd, minor


def clone(fd: int) -> int:
    """A descriptor with its own queue of requests being answered. Any will do where that fails."""
    with contextlib.suppress(OSError):
        copy = os.open(DEVICE, os.O_RDWR | os.O_NONBLOCK)
        try:
            fcntl.ioctl(copy, abi.DEV_IOC_CLONE, abi.U32.pack(fd))
            return copy
        except OSError:
            os.close(copy)
    os.set_blocking(fd, False)
    return os.dup(fd)


def poller(fd: int) -> select.epoll:
    """What a Python server waits on. A request wakes the first one made that is free.

    Blocking reads would wake the servers in turn. This way one does most of the work, with warm
    caches, and the others step in while it waits for the SSD.
    """
    waiter = select.epoll()
    waiter.register(fd, select.EPOLLIN | linux.EPOLLEXCLUSIVE)
    return waiter


def notify(fd: int, code: int, *parts: Buffer) -> None:
    length = abi.OUT_HEADER.size + sum(map(len, parts))
    os.writev(fd, (abi.OUT_HEADER.pack(length, code, 0), *parts))


def _mount_directly(config: MountConfig) -> int:
    fd = os.open(DEVICE, os.O_RDWR)
    options = [f"fd={fd}", "rootmode=40000", f"user_id={os.geteuid()}", f"group_id={os.getegid()}"]
    flags = linux.MS_NOSUID | linux.MS_NODEV | (linux.MS_RDONLY if config.read_only else 0)
    try:
        linux.mount(
            os.fsencode(config.origin),
            os.fsencode(config.mountpoint),
            channel.FILESYSTEM_TYPE.encode(),
            flags,
            ",".join(options + [o for o in mount_options(config) if o != "ro"]).encode(),
        )
    except OSError as error:
        raise mount_refused(config, str(error.strerror)) from None
    return fd


def _mount_through_helper(config: MountConfig) -> int:
    source = config.origin.replace("\\", "\\\\").replace(",", "\\,")
    options = ",".join([f"fsname={source}", "subtype=cachefs", *mount_options(config)])
    ours, theirs = socket.socketpair()
    with ours, theirs:
        result = subprocess.run(
            [fusermount(), "-o", options, "--", config.mountpoint],
            env={**os.environ, "_FUSE_COMMFD": str(theirs.fileno())},
            pass_fds=[theirs.fileno()],
            capture_output=True,
            text=True,
            errors="replace",
        )
        if result.returncode:
            raise mount_refused(config, result.stderr)
        return socket.recv_fds(ours, 1, 1)[1][0]


def _shake_hands(fd: int, config: MountConfig) -> int:
    request = os.read(fd, abi.REQUEST_BYTES)
    unique = abi.IN_HEADER.unpack_from(request)[2]
    major, minor, read_ahead, offered = abi.INIT_IN.unpack_from(request, abi.IN_HEADER.size)
    if (major, minor) < (abi.MAJOR, abi.MINOR):
        raise CachefsError("this kernel's FUSE is older than Linux 5.4's; use --engine fusepy")
    # Not ASYNC_DIO: with it, an O_DIRECT reader of a hung origin could not even be killed.
    wanted = abi.ASYNC_READ | abi.BIG_WRITES | abi.DONT_MASK | abi.HAS_IOCTL_DIR
    wanted |= abi.PARALLEL_DIROPS | abi.HANDLE_KILLPRIV | abi.MAX_PAGES | abi.CACHE_SYMLINKS
    wanted |= abi.DO_READDIRPLUS | abi.READDIRPLUS_AUTO  # for `priming`
    wanted |= abi.AUTO_INVAL_DATA
    wanted |= abi.ATOMIC_O_TRUNC  # an object store overwrites only in an open that truncates
    if config.allow_other:
        wanted |= abi.POSIX_ACL
    body = abi.INIT_OUT.pack(
        abi.MAJOR,
        abi.MINOR,
        read_ahead,
        wanted & offered,
        _MOST_BACKGROUND_REQUESTS,
        _MOST_BACKGROUND_REQUESTS,
        abi.MAX_WRITE_BYTES,
        1,  # timestamps in nanoseconds
        abi.MAX_WRITE_BYTES // mmap.PAGESIZE,
    )
    os.write(fd, abi.OUT_HEADER.pack(abi.OUT_HEADER.size + len(body), 0, unique) + body)
    return minor


def _raise_read_ahead(config: MountConfig) -> None:
    """The handshake can only lower the kernel's 128 KiB. Raising it takes root."""
    with contextlib.suppress(OSError):
        read_ahead_setting(config.mountpoint).write_text(str(_READ_AHEAD_KIB))
