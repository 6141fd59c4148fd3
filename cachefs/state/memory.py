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

import numpy as np

from cachefs import limits, linux
from cachefs.errors import CachefsError
from cachefs.state.columns import FIXED, Declared, Writer

Column = Any  # a memoryview of integers or floats: fast by index, and `np.asarray` shares it


def require_address_space(count: int) -> None:
    if count > limits.spare_address_bytes():
        raise CachefsError(f"there is no room to mount: {limits.address_limit_advice()}")


def shared_bytes(count: int) -> mmap.mmap:
    require_address_space(count)
    # A memfd, unlike an anonymous mapping, is not charged in full under strict overcommit.
    fd = linux.memfd_create(b"cachefs")
    try:
        os.ftruncate(fd, count)
        return mmap.mmap(fd, count)
    finally:
        os.close(fd)


def release(rows: np.ndarray) -> None:
    """Zero these rows of a column, and give back the RAM of the pages that they fill."""
    view: Any = rows
    while isinstance(view, np.ndarray):
        view = view.base
    raw = rows.reshape(-1).view(np.uint8)
    offset = raw.__array_interface__["data"][0] - linux.address_of(view.obj)
    start = min(-offset % mmap.PAGESIZE, len(raw))
    stop = len(raw) - (len(raw) - start) % mmap.PAGESIZE
    raw[:start] = raw[stop:] = 0
    if start < stop:
        view.obj.madvise(mmap.MADV_REMOVE, offset + start, stop - start)


def bytes_per_row(columns: Sequence[Declared], lanes: int, kind: int) -> int:
    return sum(
        struct.calcsize(c.code) * c.width * (lanes if c.writers == Writer.LANE else 1)
        for c in columns
        if c.rows == kind
    )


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
