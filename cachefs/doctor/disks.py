"""What kind of storage a path is on, from /proc and /sys alone. Nothing is measured or written."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Literal, NamedTuple

from cachefs.channel import mount_of
from cachefs.store.disk import nearest_existing

Kind = Literal["ssd", "spinning", "card", "virtual", "network", "fuse", "memory", "unknown"]

DESCRIPTIONS: dict[Kind, str] = {
    "ssd": "an SSD",
    "spinning": "a spinning disk",
    "card": "a memory card",
    "virtual": "a virtual disk",
    "network": "a network filesystem",
    "fuse": "a FUSE filesystem",
    "memory": "a filesystem in RAM",
    "unknown": "storage of an unknown kind",
}
_SLOW_KINDS: tuple[Kind, ...] = ("spinning", "network", "fuse", "card")  # the worst first
_NETWORK_FILESYSTEMS = {
    *("nfs", "nfs4", "cifs", "smb3", "9p", "afs", "ceph", "lustre", "gpfs", "beegfs", "wekafs"),
    *("virtiofs", "fuse.sshfs", "fuse.glusterfs", "fuse.ceph-fuse"),
}
# Hypervisors call their disks rotational whatever is behind them.
_VIRTUAL_DEVICES = ("vd", "xvd", "loop", "nbd", "rbd")
_VIRTUAL_VENDORS = ("qemu", "vmware", "msft", "google", "vbox")


class Storage(NamedTuple):
    kind: Kind
    filesystem: str
    device: int  # st_dev

    @property
    def slow(self) -> bool:
        return self.kind in _SLOW_KINDS

    def __str__(self) -> str:
        return f"{DESCRIPTIONS[self.kind]} ({self.filesystem})"


def storage_of(path: str) -> Storage:
    """The storage that holds `path`, or would. Raises OSError if it cannot be reached."""
    fd = os.open(nearest_existing(path), os.O_PATH)
    try:
        device = os.fstat(fd).st_dev
        filesystem, source = _mount_of(fd)
    finally:
        os.close(fd)
    if filesystem in _NETWORK_FILESYSTEMS:
        return Storage("network", filesystem, device)
    if filesystem in ("tmpfs", "ramfs"):
        return Storage("memory", filesystem, device)
    if filesystem.partition(".")[0] == "fuse":
        return Storage("fuse", filesystem, device)
    # btrfs invents its device numbers, so there only the mount's source leads to the disk.
    disk = os.stat(source).st_rdev if source[:5] == "/dev/" and os.path.exists(source) else device
    block = Path(f"/sys/dev/block/{os.major(disk)}:{os.minor(disk)}")
    return Storage(block_device_kind(block), filesystem, device)


def block_device_kind(block: Path) -> Kind:
    """The kind of a device's folder in sysfs. A RAID or LVM volume is as slow as its worst disk."""
    block = block.resolve()
    if (block / "partition").exists():
        block = block.parent
    members = {block_device_kind(member) for member in block.glob("slaves/*")}
    if members:
        ranking: tuple[Kind, ...] = (*_SLOW_KINDS, "unknown", "virtual", "ssd")
        return min(members, key=ranking.index)
    if block.name.startswith("mmcblk"):
        return "card"
    if block.name.startswith(_VIRTUAL_DEVICES):
        return "virtual"
    if _read(block / "device/vendor").lower().startswith(_VIRTUAL_VENDORS):
        return "virtual"
    by_flag: dict[str, Kind] = {"0": "ssd", "1": "spinning"}
    return by_flag.get(_read(block / "queue/rotational"), "unknown")


def slow_cache_warning(cache_dir: str, origin: Storage | None) -> str | None:
    """Why a cache in `cache_dir` would disappoint, with the remedy; None if nothing says so."""
    try:
        cache = storage_of(cache_dir)
    except OSError:
        return None
    if cache.slow:
        return f"the cache is on {cache}, which looks slow; point --cache-dir at a local SSD"
    if origin and origin.device == cache.device:
        return "the cache is on the same disk as the origin; point --cache-dir at a faster one"
    return None


def _mount_of(fd: int) -> tuple[str, str]:
    """The filesystem type and the source of the mount that an open file is on."""
    mount = mount_of(fd)
    return (mount.filesystem, mount.source) if mount else ("unknown", "")


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
