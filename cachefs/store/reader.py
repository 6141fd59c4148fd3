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

ALIGNMENT = 4096
_HUGE_PAGE_BYTES = 2 << 20


def aligned_buffer(least_bytes: int) -> memoryview:
    size = least_bytes + -least_bytes % _HUGE_PAGE_BYTES
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)  # one page to pin, and one segment for the device
    return memoryview(memory)


class BlockReader:
    """For one thread. What `read` returns is valid until the next `rewind`."""

    def __init__(self, folders: list[str], capacity_bytes: int, descriptors: int) -> None:
        self._folders = folders
        self.most_descriptors = descriptors
        self._descriptors: dict[tuple[int, bool], int] = {}
        self._codec = Codec()
        self._buffer, self._filled = aligned_buffer(capacity_bytes), 0
        self.preloaded: dict[Place, memoryview] = {}  # by a `ReadBatch`

    def rewind(self) -> None:
        self._filled = 0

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
        pieces = self.preloaded.pop((segment, offset, length), None)
        if pieces is None:
            slack = offset % ALIGNMENT
            target = self._take(slack + length)
            fd = self.descriptor(segment, length >= DIRECT_FROM_BYTES)
            if os.preadv(fd, (target,), offset - slack) < slack + length:
                raise DamagedError
            pieces = target[slack:]
        return self._codec.decode(pieces, stamp, first, block.stop, start, stop)

    def _take(self, size: int) -> memoryview:
        start, size = self._filled, size + -size % ALIGNMENT
        if start + size > len(self._buffer):
            raise DamagedError if not start else OSError(errno.ENOBUFS, "buffer is full")
        self._filled += size
        return self._buffer[start : start + size]

    def close_files(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def descriptor(self, segment: int, direct: bool) -> int:
        fd = self._descriptors.get((segment, direct))
        if fd is None:
            if len(self._descriptors) >= self.most_descriptors:
                os.close(self._descriptors.pop(next(iter(self._descriptors))))
            fd = self._descriptors[segment, direct] = self._open(segment, direct)
        return fd

    def _open(self, segment: int, direct: bool) -> int:
        paths = [segment_path(folder, segment) for folder in self._folders]
        path = next(filter(os.path.exists, paths[:-1]), paths[-1])
        if direct:
            with contextlib.suppress(OSError):  # not every filesystem has O_DIRECT
                return os.open(path, os.O_RDONLY | os.O_DIRECT)
        fd = os.open(path, os.O_RDONLY)
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
        return fd
