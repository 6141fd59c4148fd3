"""The filesystem that holds a cache folder, or would: whether it is fit, and how much it spares."""

from __future__ import annotations

import os
import shutil

from cachefs import linux

# LMDB's map and a lock are not to be trusted on these.
_UNFIT_FILESYSTEMS = {
    0x6969: "NFS",
    0xFF534D42: "CIFS",
    0xFE534D42: "SMB",
    0x65735546: "FUSE",
    0x01021997: "9p",
}


def nearest_existing(path: str) -> str:
    """`path`, or the folder in which it would be created."""
    path = os.path.abspath(path)
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return path


def unfit_filesystem(path: str) -> str | None:
    """Its name, if no cache may be put on it."""
    fd = os.open(nearest_existing(path), os.O_PATH)
    try:
        return _UNFIT_FILESYSTEMS.get(linux.filesystem_magic(fd))
    finally:
        os.close(fd)


def spare_bytes(path: str, min_free_bytes: int, min_free_share: float) -> int:
    """Free space beyond the larger of the two reserves. Negative if that is not kept."""
    disk = shutil.disk_usage(nearest_existing(path))
    return disk.free - max(min_free_bytes, int(min_free_share * disk.total))
