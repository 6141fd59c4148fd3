"""`cachefs unmount`, and clearing a mount whose daemon has died."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import threading
import time

from cachefs import linux
from cachefs.channel import Channel, ChannelError, Mount, below, list_mounts
from cachefs.engines.mounting import detach
from cachefs.errors import CachefsError

_ANSWER_PATIENCE_S = 5.0
_BUSY_PATIENCE_S = 0.5  # the feeder passes through the mount, and a close takes a moment
_HOLDER_PATIENCE_S = 2.0  # a container that is just starting has a copy of every mount
_EXIT_PATIENCE_S = 90.0
_USERS_NAMED = 5


def unmount(mountpoint: str, lazy: bool) -> bool:
    """Returns False if the daemon is known to be still running."""
    mount = _find(mountpoint)
    if mount is None:
        raise CachefsError(f"{mountpoint} is not a cachefs mount; `cachefs status` lists them")
    pids = _daemon_pids(mount.mountpoint)
    daemon = _watch_for_exit(pids[0]) if pids else None
    last_view = sum(other.connection == mount.connection for other in list_mounts()) == 1
    deadline = time.monotonic() + _BUSY_PATIENCE_S
    while True:
        try:
            dead = pids == []
            detach(mount.mountpoint, lazy=dead, abort=dead)
            break
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise CachefsError(
                    f"cannot unmount {mount.mountpoint} ({error.strerror}); only its owner can"
                ) from None
        if lazy:
            detach(mount.mountpoint, lazy=True, abort=pids is None)
            return False
        if time.monotonic() > deadline:
            users = _users(mount.mountpoint, pids or [])
            raise CachefsError(f"{mount.mountpoint} is in use{users}; stop that, or pass --lazy")
        time.sleep(0.02)
    if daemon is None:
        return True
    deadline = time.monotonic() + _HOLDER_PATIENCE_S
    while last_view and _is_shown_elsewhere(mount):
        last_view = time.monotonic() < deadline
        time.sleep(0.05)
    return bool(select.select([daemon], [], [], _EXIT_PATIENCE_S if last_view else 0)[0])


def is_dead(mountpoint: str) -> bool:
    mount = _find(mountpoint)
    return mount is not None and _daemon_pids(mount.mountpoint) == []


def _find(mountpoint: str) -> Mount | None:
    """Without touching the mount if that can be avoided, since it may be stuck."""
    mounts = {mount.mountpoint: mount for mount in list_mounts()}
    return mounts.get(os.path.abspath(mountpoint)) or mounts.get(os.path.realpath(mountpoint))


def _daemon_pids(mountpoint: str) -> list[int] | None:
    """Empty if the daemon is dead; None if it does not answer, or not us."""
    outcome: list[list[int]] = []

    def ask() -> None:
        try:
            with Channel(mountpoint) as channel:
                outcome.append(channel.call("status")["pids"])
        except ChannelError:
            try:
                os.statvfs(mountpoint)
            except OSError as error:
                if error.errno in (errno.ENOTCONN, errno.ECONNABORTED):
                    outcome.append([])

    asker = threading.Thread(target=ask, daemon=True)
    asker.start()
    asker.join(_ANSWER_PATIENCE_S)
    return outcome[0] if outcome else None


def _watch_for_exit(pid: int) -> int | None:
    """None if the number is another process's here, as that of a daemon in a container is."""
    try:
        with open(f"/proc/{pid}/cmdline", "rb") as command:
            return linux.pidfd_open(pid) if b"cachefs" in command.read() else None
    except OSError:
        return None


def _is_shown_elsewhere(mount: Mount) -> bool:
    """A container may hold the mount still, and then its daemon rightly lives on."""
    seen = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if (namespace := os.readlink(f"/proc/{pid}/ns/mnt")) not in seen:
                seen.add(namespace)
                if any(other.connection == mount.connection for other in list_mounts(pid)):
                    return True
    return False


def _users(mountpoint: str, daemon: list[int]) -> str:
    users = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if int(pid) not in daemon and _uses(pid, mountpoint):
                with open(f"/proc/{pid}/comm", errors="replace") as name:
                    users.append(f"{name.read().strip()} (pid {pid})")
    more = f" and {len(users) - _USERS_NAMED} more" if len(users) > _USERS_NAMED else ""
    return f" by {', '.join(users[:_USERS_NAMED])}{more}" if users else ""


def _uses(pid: str, mountpoint: str) -> bool:
    for link in ["cwd", "root", "exe", *(f"fd/{fd}" for fd in os.listdir(f"/proc/{pid}/fd"))]:
        with contextlib.suppress(OSError):
            if below(os.readlink(f"/proc/{pid}/{link}"), mountpoint) is not None:
                return True
    with open(f"/proc/{pid}/maps", "rb") as maps:
        return b" " + os.fsencode(mountpoint) + b"/" in maps.read()
