"""A file's attributes, in the one form that the origin, the tables and the engines share."""

from __future__ import annotations

from typing import NamedTuple

PREFERRED_IO_BYTES = 128 << 10  # every file's `st_blksize`: what stdio and Python read at a time


class Attrs(NamedTuple):
    ino: int
    size: int
    blocks: int
    atime_ns: int
    mtime_ns: int
    ctime_ns: int
    mode: int
    nlink: int
    uid: int
    gid: int
    rdev: int

    @property
    def version(self) -> tuple[int, int, int]:
        """What must be unchanged for cached bytes to be the file's bytes."""
        return self.size, self.mtime_ns, self.ctime_ns
