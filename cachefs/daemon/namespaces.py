"""Mount namespaces, with or without root, and carrying a mount from one to another.

A process must have no threads when it makes or enters a user namespace. Each call raises OSError.
"""

from __future__ import annotations

import os
from pathlib import Path

from cachefs import linux


def unshare(uid: int, gid: int) -> None:
    """Move to a copy of our mount namespace, whose changes show nowhere else.

    Whoever may not mount gets a user namespace too, and has the ids `uid` and `gid` in it. Of the
    rights that come with one, only that to mount is kept, and a new program loses that as well.
    """
    own_uid, own_gid = os.geteuid(), os.getegid()
    if linux.may_mount():
        linux.unshare(linux.CLONE_NEWNS)
    else:
        linux.unshare(linux.CLONE_NEWUSER | linux.CLONE_NEWNS)
        Path("/proc/self/setgroups").write_text("deny")  # our groups still count
        Path("/proc/self/uid_map").write_text(f"{uid} {own_uid} 1")
        Path("/proc/self/gid_map").write_text(f"{gid} {own_gid} 1")
        linux.keep_only_the_right_to_mount()
    # The machine's later mounts still arrive, as an automounter needs.
    linux.mount(b"none", b"/", b"", linux.MS_REC | linux.MS_SLAVE, b"")


def overflow_ids() -> tuple[int, int]:
    """What a user namespace shows as the owner and group of others' files: nobody's ids."""
    uid, gid = (
        int(Path(f"/proc/sys/kernel/overflow{kind}").read_text()) for kind in ("uid", "gid")
    )
    return uid, gid


def enter(pid: int) -> None:
    """Move to the namespaces that the process made with `unshare`."""
    paths = {kind: f"/proc/{pid}/ns/{kind}" for kind in ("user", "mnt")}
    for kind, fd in [(kind, os.open(path, os.O_RDONLY)) for kind, path in paths.items()]:
        if not os.path.samestat(os.fstat(fd), os.stat(f"/proc/self/ns/{kind}")):
            linux.setns(fd)
        os.close(fd)


def attach(copy: int, path: str, read_only: bool) -> None:
    """Put a mount that `linux.copy_mount` gave at `path`, and close its descriptor."""
    try:
        linux.move_mount(copy, os.fsencode(path))
    finally:
        os.close(copy)
    if read_only:
        flags = linux.MS_REMOUNT | linux.MS_BIND | linux.MS_NOSUID | linux.MS_NODEV
        linux.mount(b"none", os.fsencode(path), b"", flags | linux.MS_RDONLY, b"")
