"""Mounts and unmounts: by system call as root, through `fusermount3` for anyone else."""

from __future__ import annotations

import ctypes
import os
import socket
import subprocess

_MNT_DETACH = 2
libc = ctypes.CDLL(None, use_errno=True)


def checked(result: int) -> None:
    """Raises what a failed libc call left in errno."""
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))


def mount(mountpoint: str) -> int:
    """Returns the descriptor on which the new mount's requests arrive."""
    if os.geteuid() != 0:
        return _mount_unprivileged(mountpoint)
    device = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={device},rootmode=40000,user_id=0,group_id=0,default_permissions,allow_other"
    target, flags = os.fsencode(mountpoint), ctypes.c_ulong(0)
    checked(libc.mount(b"slow_origin", target, b"fuse.slow_origin", flags, options.encode()))
    return device


def _mount_unprivileged(mountpoint: str) -> int:
    ours, theirs = socket.socketpair()
    with ours, theirs:
        helper = subprocess.run(
            ["fusermount3", "-o", "default_permissions,subtype=slow_origin", "--", mountpoint],
            env={**os.environ, "_FUSE_COMMFD": str(theirs.fileno())},
            pass_fds=[theirs.fileno()],
            capture_output=True,
            text=True,
        )
        if helper.returncode:
            raise OSError(helper.stderr.strip())
        return socket.recv_fds(ours, 1, 1)[1][0]


def detach(mountpoint: str) -> None:
    """Takes the mount out of the tree, even if it is in use."""
    if os.geteuid() == 0:
        libc.umount2(os.fsencode(mountpoint), _MNT_DETACH)
    else:
        subprocess.run(["fusermount3", "-uzq", "--", mountpoint], check=False)
