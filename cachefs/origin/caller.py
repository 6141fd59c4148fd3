"""Acting at the origin as the process that asked, in the calling thread only."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import NamedTuple

from cachefs import linux

_thread = threading.local()


class Caller(NamedTuple):
    uid: int
    gid: int
    pid: int  # the thread's id; 0 if the kernel acts alone

    @property
    def is_owner(self) -> bool:
        return self.uid in (0, os.geteuid())

    def status_field(self, name: bytes) -> list[bytes]:
        """The words of one line of the thread's /proc status; none once it has gone."""
        with contextlib.suppress(OSError), open(f"/proc/{self.pid}/status", "rb") as status:
            for line in status:
                if line.startswith(name + b":"):
                    return line.split()[1:]
        return []


@contextlib.contextmanager
def acting_as(caller: Caller) -> Iterator[None]:
    """Let the origin judge the caller, and make it the owner of new files. Only root can."""
    if os.geteuid() != 0 or (caller.uid, caller.gid) == (0, os.getegid()):
        yield
        return
    groups = [int(group) for group in caller.status_field(b"Groups")]
    own_groups = os.getgroups()
    linux.set_thread_identity(caller.uid, caller.gid, groups)
    try:
        yield
    finally:
        linux.set_thread_identity(0, os.getegid(), own_groups)


def creation_mode(mode: int, umask: int) -> int:
    """The mode to create with. The origin applies the umask, as a default ACL overrides it."""
    if not hasattr(_thread, "has_own_umask"):
        _thread.has_own_umask = linux.unshare_umask()
    if not _thread.has_own_umask:
        return mode & ~umask
    os.umask(umask)
    return mode
