"""Reads several records at once and in the background, through the kernel's own AIO.

The device then works on them together, while the caller works on the batch before.
"""

from __future__ import annotations

import contextlib
import struct

from cachefs import linux
from cachefs.store.reader import ALIGNMENT, BlockReader, Place, aligned_buffer

MOST_READS = 32

_BUFFER_BYTES = 2 << 20
_REQUEST = struct.Struct("<QIIHhIQQq16x")  # `struct iocb`; its zero opcode is a read
_EVENT = struct.Struct("<QQqq")


class ReadBatch:
    """For one thread. What fails here, or where AIO is not to be had, is left to `reader`."""

    def __init__(self, reader: BlockReader) -> None:
        self._reader, self._buffer = reader, aligned_buffer(_BUFFER_BYTES)
        self._address = linux.address_of(self._buffer)
        self._requests = bytearray(MOST_READS * _REQUEST.size)
        first = linux.address_of(self._requests)
        self._pointers = struct.pack(
            f"{MOST_READS}Q", *range(first, first + len(self._requests), _REQUEST.size)
        )
        self._events = bytearray(MOST_READS * _EVENT.size)
        self._reads: list[tuple[Place, int]] = []  # each with its start in the buffer
        self._context = self._pending = 0

    def start(self, places: list[Place]) -> int:
        """Begin to read the first few records. Returns how many it has dealt with."""
        reads, filled = self._reads, 0
        reads.clear()
        with contextlib.suppress(OSError):
            for place in places[: min(MOST_READS, self._reader.most_descriptors)]:
                segment, offset, length = place
                slack = offset % ALIGNMENT
                size = slack + length + -(slack + length) % ALIGNMENT
                if filled + size > _BUFFER_BYTES:
                    break
                fd = self._reader.descriptor(segment, direct=True)
                fields = len(reads), 0, 0, 0, 0, fd, self._address + filled, size, offset - slack
                _REQUEST.pack_into(self._requests, len(reads) * _REQUEST.size, *fields)
                reads.append((place, filled + slack))
                filled += size
        if reads:
            with contextlib.suppress(OSError):
                self._context = self._context or linux.aio_setup(MOST_READS)
                self._pending = linux.aio_submit(self._context, len(reads), self._pointers)
        return max(len(reads), 1)

    def finish(self) -> None:
        """Wait, and hand the records to the reader. They are good until the next `start`."""
        self._reader.preloaded = preloaded = {}
        while self._pending:
            try:
                ended = linux.aio_wait(self._context, self._pending, self._events)
            except InterruptedError:
                continue
            for number, _, count, _ in _EVENT.iter_unpack(self._events[: ended * _EVENT.size]):
                place, start = self._reads[number]
                if count >= start % ALIGNMENT + place[2]:
                    preloaded[place] = self._buffer[start : start + place[2]]
            self._pending -= ended
