"""Shared memory, made before the fork and inherited by every child.

A column is sparse: it is as long as it could ever need to be, and only touched pages cost RAM.
So nothing is ever moved or remapped under a reader in another process.
"""

from __future__ import annotations

import mmap
import os
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from cachefs import linux
from cachefs.state.columns import FIXED, Declared, Writer

Column = Any  # a memoryview of integers or floats: fast by index, and `np.asarray` shares it


def shared_bytes(count: int) -> mmap.mmap:
    # A memfd, unlike an anonymous mapping, is not charged in full under strict overcommit.
    fd = linux.memfd_create(b"cachefs")
    try:
        os.ftruncate(fd, count)
        return mmap.mmap(fd, count)
    finally:
        os.close(fd)


def allocate(columns: Sequence[Declared], lanes: int, rows: Mapping[int, int]) -> dict[str, Column]:
    """Zeroed columns by name, from one mapping. One that each lane has for itself is a list."""
    wanted = [
        (column, struct.calcsize(column.code) * column.width * {FIXED: 1, **rows}[column.rows])
        for column in columns
        for _ in range(lanes if column.writers == Writer.LANE else 1)
    ]
    free = memoryview(shared_bytes(sum(size + mmap.PAGESIZE for _, size in wanted)))
    made: dict[str, Column] = {}
    for column, size in wanted:
        taken: Column = free[:size]
        free = free[size + -size % mmap.PAGESIZE :]
        if column.writers == Writer.LANE:
            made.setdefault(column.name, []).append(taken.cast(column.code))
        else:
            made[column.name] = taken.cast(column.code)
    return made
