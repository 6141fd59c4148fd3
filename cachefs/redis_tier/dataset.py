"""Names the origin so that every machine arrives at the same name, and no other dataset does.

Where it is mounted plays no part. Two names for one dataset cost speed, while one name for two
could cost bytes, so an origin that gives too little evidence is named for this machine alone.
A name is `kind:details`, and is worked out before mounting, while the origin is still uncovered.
"""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
import zlib
from pathlib import Path
from typing import NamedTuple

from cachefs.channel import below, mount_of, mount_table

GIVEN = "name"  # by --shared-dataset
EXPORT = "export"  # a server's folder, whose inode numbers all its clients see
SHARE = "share"  # a server's folder, whose inode numbers each client makes up
INODE = "inode"  # no server is named, but inode numbers and fine change times come from it
MACHINE = "machine"

# Filesystems whose source, in the mount table, names the server and the folder.
_EXPORTS = {"nfs", "nfs4", "lustre", "ceph", "fuse.glusterfs", "fuse.juicefs"}
_SHARES = {"cifs", "smb3", "fuse.sshfs", "fuse.rclone"}  # not gcsfuse, which omits --only-dir
# The near end of a tunnel, which leads elsewhere on each machine.
_LOOPBACK = re.compile(r"(//|[^/:]*@)?(localhost|127(\.\d+){3}|\[?::1\]?)([:/]|$)", re.IGNORECASE)
# Local, although their device number is no disk's.
_LOCAL = {"tmpfs", "ramfs", "overlay", "btrfs", "zfs", "bcachefs"}


class Evidence(NamedTuple):
    filesystem: str
    source: str
    folder: str  # the origin, from the filesystem's root
    device: int
    inode: int
    ctime_ns: int
    top_inode: int  # of the filesystem's root. FUSE gives 1 if it numbers files as it meets them.


def dataset_name(given: str | None, origin: str, origin_fd: int) -> str:
    return f"{GIVEN}:{given}" if given else name_from(_gather(origin, origin_fd))


def kind_of(name: str) -> str:
    return name.partition(":")[0]


def name_from(evidence: Evidence) -> str:
    filesystem, source, folder, device, inode, ctime_ns, top_inode = evidence
    if filesystem in _EXPORTS or (filesystem in _SHARES and not _LOOPBACK.match(source)):
        # `host:` is a home folder and `host:/` the root, so no slash may be added to the former.
        joint = "" if source.endswith(":") else "/"
        place = posixpath.normpath(source + joint + folder.strip("/"))
        return f"{EXPORT if filesystem in _EXPORTS else SHARE}:{place}"
    is_local = not filesystem or filesystem in _LOCAL or os.major(device) != 0
    if not is_local and top_inode != 1 and ctime_ns % 1_000_000_000:
        return f"{INODE}:{filesystem}:{inode}"
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    name = f"{MACHINE}:{boot}:{device}:{inode}:{folder}"
    if is_local:
        return name
    # The next mount inherits the device number, and FUSE numbers every root 1. A source may hold a
    # password, and an object store dates its folders by the mount.
    return f"{name}:{filesystem}:{zlib.crc32(os.fsencode(source)):08x}:{ctime_ns}"


def _gather(origin: str, origin_fd: int) -> Evidence:
    status = os.fstat(origin_fd)
    own = status.st_dev, status.st_ino, status.st_ctime_ns
    mount = mount_of(origin_fd)
    if mount and (rest := below(origin, mount.path)) is not None:
        folder = posixpath.normpath(posixpath.join(mount.folder, rest))
        tops = [m.path for m in mount_table() if (m.device, m.folder) == (mount.device, "/")]
        top_inode = _top_inode(tops, status.st_dev)
        return Evidence(mount.filesystem, mount.source, folder, *own, top_inode)
    return Evidence("", "", origin, *own, 1)  # a chroot hides the mount that it lies in


def _top_inode(paths: list[str], device: int) -> int:
    """1, which proves nothing, if the root is out of sight, as behind a container's bind mount."""
    for path in paths:
        with contextlib.suppress(OSError):
            if (status := os.stat(path)).st_dev == device:
                return status.st_ino
    return 1
