"""Several O_DIRECT reads for one system call and one wait, through the kernel's own AIO."""

from __future__ import annotations

import struct

from cachefs import linux

MOST_READS = 32

_REQUEST = struct.Struct("<QIIHhIQQq16x")  # `struct iocb`; its zero opcode is a read
_EVENT = struct.Struct("<QQqq")


class ReadBatch:
    """For one thread. Raises OSError where AIO is not to be had."""

    def __init__(self) -> None:
        self._context = linux.aio_setup(MOST_READS)
        self._requests = bytearray(MOST_READS * _REQUEST.size)
        first = linux.address_of(self._requests)
        self._pointers = struct.pack(
            f"{MOST_READS}Q", *range(first, first + len(self._requests), _REQUEST.size)
        )
        self._events = bytearray(MOST_READS * _EVENT.size)

    def read(self, reads: list[tuple[int, memoryview, int]]) -> list[int]:
        """Fill each (descriptor, buffer, offset). Returns the bytes read; not positive: none."""
        for number, (fd, target, offset) in enumerate(reads):
            fields = number, 0, 0, 0, 0, fd, linux.address_of(target), len(target), offset
            _REQUEST.pack_into(self._requests, number * _REQUEST.size, *fields)
        counts = [0] * len(reads)
        pending = linux.aio_submit(self._context, len(reads), self._pointers)
        while pending:  # no buffer may be used again before its read has ended
            try:
                ended = linux.aio_wait(self._context, pending, self._events)
            except InterruptedError:
                continue
            for number, _, count, _ in _EVENT.iter_unpack(self._events[: ended * _EVENT.size]):
                counts[number] = count
            pending -= ended
        return counts
