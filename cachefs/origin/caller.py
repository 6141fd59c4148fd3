"""Acting at the origin as the process that asked, in the calling thread only."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from cachefs import linux

_GROUPS_TRUSTED_S = 1.0
_MOST_USERS = 64

_thread = threading.local()


class Caller(NamedTuple):
    uid: int
    gid: int
    pid: int  # the thread's id; 0 if the kernel acts alone

    @property
    def is_owner(self) -> bool:
        return self.uid in (0, os.geteuid())

    @property
    def groups(self) -> list[int]:
        return [int(group) for group in self.status_field(b"Groups")]

    @property
    def process(self) -> int:
        return int((self.status_field(b"Tgid") or [b"0"])[0])

    def status_field(self, name: bytes) -> list[bytes]:
        """The words of one line of the thread's /proc status; none once it has gone."""
        with contextlib.suppress(OSError), open(f"/proc/{self.pid}/status", "rb") as status:
            for line in status:
                if line.startswith(name + b":"):
                    return line.split()[1:]
        return []


@contextlib.contextmanager
def acting_as(caller: Caller, groups: list[int] | None = None) -> Iterator[None]:
    """Let the origin judge the caller, and make it the owner of new files. Only root can."""
    if os.geteuid() != 0 or (caller.uid, caller.gid) == (0, os.getegid()):
        yield
        return
    own_groups = os.getgroups()
    linux.set_thread_identity(caller.uid, caller.gid, caller.groups if groups is None else groups)
    _thread.uid = caller.uid
    try:
        yield
    finally:
        _thread.uid = 0
        linux.set_thread_identity(0, os.getegid(), own_groups)


def acting_uid() -> int:
    """Whom this thread is `acting_as`; 0 for the daemon itself."""
    return getattr(_thread, "uid", 0)


class RecentUsers:
    """Who has been using the mount. Under root_squash, only they can get at their own files."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users: dict[int, tuple[Caller, list[int], float]] = {}  # by uid, newest last

    def note(self, caller: Caller) -> None:
        _thread.caller_uid = caller.uid
        known = self._users.get(caller.uid)
        if caller.uid and caller.pid and not (known and time.monotonic() < known[2]):
            user = caller, caller.groups, time.monotonic() + _GROUPS_TRUSTED_S
            with self._lock:
                self._users.pop(caller.uid, None)
                self._users[caller.uid] = user
                if len(self._users) > _MOST_USERS:
                    del self._users[next(iter(self._users))]

    def likely_first(self, uid: int | None) -> list[tuple[Caller, list[int]]]:
        with self._lock:
            users = [user[:2] for user in reversed(self._users.values())]
        uid = uid or getattr(_thread, "caller_uid", 0)
        return sorted(users, key=lambda user: user[0].uid != uid)


def creation_mode(mode: int, umask: int) -> int:
    """The mode to create with. The origin applies the umask, as a default ACL overrides it."""
    if not hasattr(_thread, "has_own_umask"):
        _thread.has_own_umask = linux.unshare_umask()
    if not _thread.has_own_umask:
        return mode & ~umask
    os.umask(umask)
    return mode
