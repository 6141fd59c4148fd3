"""What kind of filesystem the origin is, and so what its word is worth."""

from __future__ import annotations

import contextlib
import os
from typing import NamedTuple

from cachefs import linux
from cachefs.channel import mount_of

_FUSE = 0x65735546
_SMB = {0xFF534D42, 0xFE534D42}
# FUSE, SMB, 9p, FAT and exFAT may number the same file differently tomorrow.
_UNSTABLE_INODES = {_FUSE, *_SMB, 0x01021997, 0x4D44, 0x2011BAB0}
# ext4, XFS, btrfs, tmpfs, ZFS, F2FS and bcachefs
_LOCAL = {0xEF53, 0x58465342, 0x9123683E, 0x01021994, 0x2FC12FC1, 0xF2F52010, 0xCA451A4E}


class Traits(NamedTuple):
    magic: int
    is_local: bool  # this kernel makes every change, so caches nothing that could be outdated
    is_fuse: bool
    has_stable_inodes: bool
    # As sshfs and rclone do: a file that takes another's name takes its inode number too.
    numbers_names: bool

    @property
    def is_smb(self) -> bool:
        return self.magic in _SMB


def traits_of(fd: int) -> Traits:
    magic, top_inode = linux.filesystem_magic(fd), 1
    if magic == _FUSE and (mount := mount_of(fd)) and mount.folder == "/":
        with contextlib.suppress(OSError):
            top_inode = os.stat(mount.path).st_ino  # 1 if it numbers things as it meets them
    is_fuse = magic == _FUSE
    stable = magic not in _UNSTABLE_INODES
    return Traits(magic, magic in _LOCAL, is_fuse, stable, is_fuse and top_inode == 1)


def has_server_inodes(fd: int, traits: Traits) -> bool:
    """Whether an origin without stable inode numbers passes on the server's, for now.

    The SMB client stops doing so once it meets one folder under two names.
    """
    if not traits.is_smb:
        return traits.is_fuse and not traits.numbers_names
    mount = mount_of(fd)
    return bool(mount and "serverino" in mount.options.split(","))
