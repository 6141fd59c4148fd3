"""Columns of shared memory, made before the fork and inherited by every child.

A column is sparse: it is as long as it could ever need to be, and only touched pages cost RAM.
So nothing is ever moved or remapped under a reader in another process.
"""

from __future__ import annotations

import mmap
import os
import struct
from typing import Any

from cachefs import linux

Column = Any  # a memoryview of integers or floats: fast by index, and `np.asarray` shares it


def shared_bytes(count: int) -> mmap.mmap:
    # A memfd, unlike an anonymous mapping, is not charged in full under strict overcommit.
    fd = linux.memfd_create(b"cachefs")
    try:
        os.ftruncate(fd, count)
        return mmap.mmap(fd, count)
    finally:
        os.close(fd)


class Arena:
    """Hands out zeroed columns from one mapping, which costs one descriptor."""

    def __init__(self, capacity_bytes: int) -> None:
        self._free = memoryview(shared_bytes(capacity_bytes))

    def column(self, code: Any, rows: int) -> Column:
        size = struct.calcsize(code) * rows
        taken, self._free = self._free[:size], self._free[size + -size % mmap.PAGESIZE :]
        return taken.cast(code)
