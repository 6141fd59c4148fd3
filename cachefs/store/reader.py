"""Reads stored blocks, in any process, without entering LMDB.

A committed value lies whole and unmoving in its segment's file, and the tables remember where. So
a hit is one pread and a checksum: no transaction, no reader slot, no page faults on a cold map,
and no SIGBUS from a file that was cut. A place that has gone stale fails the checksum.
"""

from __future__ import annotations

import contextlib
import errno
import mmap
import os

from cachefs.store.batch import MOST_READS, ReadBatch
from cachefs.store.record import (
    PIECE_BYTES,
    PIECE_STRIDE,
    Buffer,
    Codec,
    DamagedError,
    plain_length,
)
from cachefs.store.segments import segment_path

# From here up, O_DIRECT takes less CPU than the page cache, and keeps no second copy in RAM.
DIRECT_FROM_BYTES = 32 << 10

Place = tuple[int, int, int]  # a record's segment, offset and length

_ALIGNMENT = 4096
_HUGE_PAGE_BYTES = 2 << 20


class BlockReader:
    """For one thread. What `read` returns is valid until the next `rewind`."""

    def __init__(self, cache_dir: str, capacity_bytes: int, descriptors: int) -> None:
        self._cache_dir = cache_dir
        self._most_descriptors = descriptors
        self._descriptors: dict[tuple[int, bool], int] = {}
        self._codec = Codec()
        size = capacity_bytes + -capacity_bytes % _HUGE_PAGE_BYTES
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)  # one page to pin, and one segment for the device
        self._buffer = memoryview(memory)
        self._filled = self._reserved = 0
        self._batch: ReadBatch | None = None
        self._preloaded: dict[Place, memoryview] = {}

    def rewind(self) -> None:
        self._filled = self._reserved

    def read(self, place: Place, stamp: int, block: range, start: int, stop: int) -> list[Buffer]:
        """Bytes `start` to `stop` of a file, from the record at `place` that holds `block`.

        Raises DamagedError or OSError.
        """
        segment, offset, length = place
        first = block.start
        if length > PIECE_STRIDE and length == plain_length(len(block)):
            skipped = (start - first) // PIECE_BYTES
            length = min(length, -((first - stop) // PIECE_BYTES) * PIECE_STRIDE)
            length -= skipped * PIECE_STRIDE
            offset += skipped * PIECE_STRIDE
            first += skipped * PIECE_BYTES
        pieces = self._preloaded.pop((segment, offset, length), None)
        if pieces is None:
            slack = offset % _ALIGNMENT
            target = self._take(slack + length)
            fd = self._descriptor(segment, length >= DIRECT_FROM_BYTES)
            if os.preadv(fd, (target,), offset - slack) < slack + length:
                raise DamagedError
            pieces = target[slack:]
        return self._codec.decode(pieces, stamp, first, block.stop, start, stop)

    def preload(self, places: list[Place]) -> int:
        """Read the first few records at once, for `read` to find. Returns how many it took on.

        The device then works on them together, and this thread sleeps once for all.
        """
        self._preloaded, self._filled, self._reserved = {}, 0, 0
        reads: list[tuple[int, memoryview, int]] = []
        taken: list[Place] = []
        for place in places[: min(MOST_READS, self._most_descriptors)]:
            segment, offset, length = place
            if taken and self._filled + length > len(self._buffer) // 2:
                break
            slack = offset % _ALIGNMENT
            try:
                reads.append(
                    (self._descriptor(segment, True), self._take(slack + length), offset - slack)
                )
            except (OSError, DamagedError):
                break
            taken.append(place)
        self._reserved = self._filled
        with contextlib.suppress(OSError):  # then each is read when it is asked for
            self._batch = self._batch or ReadBatch()
            for place, (_, target, start), count in zip(
                taken, reads, self._batch.read(reads), strict=True
            ):
                if start + count >= place[1] + place[2]:
                    self._preloaded[place] = target[place[1] - start :]
        return max(len(taken), 1)

    def _take(self, size: int) -> memoryview:
        start, size = self._filled, size + -size % _ALIGNMENT
        if start + size > len(self._buffer):
            raise DamagedError if not start else OSError(errno.ENOBUFS, "buffer is full")
        self._filled += size
        return self._buffer[start : start + size]

    def close_files(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def _descriptor(self, segment: int, direct: bool) -> int:
        fd = self._descriptors.get((segment, direct))
        if fd is None:
            if len(self._descriptors) >= self._most_descriptors:
                os.close(self._descriptors.pop(next(iter(self._descriptors))))
            fd = self._descriptors[segment, direct] = self._open(segment, direct)
        return fd

    def _open(self, segment: int, direct: bool) -> int:
        path = segment_path(self._cache_dir, segment)
        if direct:
            with contextlib.suppress(OSError):  # not every filesystem has O_DIRECT
                return os.open(path, os.O_RDONLY | os.O_DIRECT)
        fd = os.open(path, os.O_RDONLY)
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
        return fd
