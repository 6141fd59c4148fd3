"""An index's bytes as text, read once and in pieces: decompressed, decoded, and not binary.

Bytes that are not UTF-8 become surrogate escapes, so every name survives whatever the locale.
"""

from __future__ import annotations

import codecs
import contextlib
import io
import os
import re
import select
import time
from collections import deque
from collections.abc import Iterator
from itertools import chain
from typing import Any

from cachefs.orders.lists import limits
from cachefs.orders.lists.limits import Unreadable

CHUNK_BYTES = 256 << 10
HEAD_BYTES = 1 << 20  # what the format is judged by
HEAD_PATIENCE_S = 0.5  # then a slow pipe is judged by the lines it has given
_MAGIC_BYTES = 16
_ZSTD_STEP_BYTES = 512  # zstandard cannot cap its output; this much input gives at most 16 MiB
_MAX_LAYERS = 2

_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\0",
}
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_OTHER_FORMATS = {
    rb"PK\x03\x04": "a zip archive or a spreadsheet; unpack it, or save it as CSV",
    rb"\xd0\xcf\x11\xe0": "a spreadsheet; save it as CSV",
    rb"PAR1\x15": "a Parquet file; export its path column as CSV",
    rb"\x93NUMPY": "a NumPy array; save its paths as text, one a line",
    rb"\x80[\x04\x05]\x95|\x80[\x02\x03][\]}(]": "a pickle; save its paths as text, one a line",
}
_CONTROL_CHARACTER = re.compile(r"[\x01-\x08\x0e-\x19\x1c-\x1f]")


class Stream:
    """The content of the descriptor `fd`, which stays the caller's to close."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._raw_bytes = 0
        self.compressions: list[str] = []
        start, rest = _peek(self._raw_chunks())
        while kind := next((k for k, m in _COMPRESSIONS.items() if re.match(m, start)), None):
            if len(self.compressions) == _MAX_LAYERS:
                raise Unreadable(f"is compressed more than {_MAX_LAYERS} times over; unpack it")
            self.compressions.append(kind)
            start, rest = _peek(self._decompress(kind, chain([start], rest)))

        self._rest = rest
        self.complete = False  # the head is all there is
        self._start = self._read_head(start)
        self.is_database = start.startswith(b"SQLite format 3\0")
        self.head = ""
        if not self.is_database:
            encoding = _guess_encoding(self._start)
            errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
            self._decoder = codecs.getincrementaldecoder(encoding)(errors)
            self.head = self._decoder.decode(self._start, self.complete)
            _refuse_binary(self._start, self.head)

    def content(self) -> Iterator[bytes]:
        return chain([self._start], self._rest)

    def text(self) -> Iterator[str]:
        """The head, then the rest."""
        yield self.head
        for chunk in self._rest:
            yield self._decoder.decode(chunk)
        yield self._decoder.decode(b"", True)

    def _raw_chunks(self) -> Iterator[bytes]:
        try:
            while chunk := os.read(self._fd, CHUNK_BYTES):
                self._raw_bytes += len(chunk)
                yield chunk
        except OSError as error:
            raise Unreadable(f"cannot be read: {error.strerror}; check the file") from None

    def _read_head(self, start: bytes) -> bytes:
        head = bytearray(start)
        deadline = time.monotonic() + HEAD_PATIENCE_S
        waiting = select.poll()
        waiting.register(self._fd, select.POLLIN)
        while len(head) < HEAD_BYTES:
            # A title and a header are no sample, so wait for a few lines however long they take.
            if not self.compressions and head.count(b"\n") + head.count(b"\0") >= 3:
                patience_ms = max(0.0, deadline - time.monotonic()) * 1000
                if not waiting.poll(patience_ms):
                    break
            chunk = next(self._rest, b"")
            if not chunk:
                self.complete = True
                break
            head += chunk
        return bytes(head)

    def _decompress(self, kind: str, chunks: Iterator[bytes]) -> Iterator[bytes]:
        # A trial run over the start refuses a bomb before its millions of entries are acted on.
        start, rest = _peek(chunks, limits.EXPANSION_GRACE_BYTES // limits.EXPANSION_RATIO)
        with contextlib.suppress(_Damaged):
            deque(self._bounded(_expand(kind, iter([start]))), maxlen=0)
        return self._bounded(_expand(kind, chain([start], rest)))

    def _bounded(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        total = 0
        for chunk in chunks:
            total += len(chunk)
            if total > max(self._raw_bytes * limits.EXPANSION_RATIO, limits.EXPANSION_GRACE_BYTES):
                raise Unreadable(
                    f"expands more than {limits.EXPANSION_RATIO} times, the limit; "
                    "if it really is a list, unpack it first"
                )
            if total > limits.DECOMPRESSED_BYTES:
                raise Unreadable(
                    f"expands beyond {limits.DECOMPRESSED_BYTES >> 30} GiB, the limit; split it"
                )
            yield chunk


class _Damaged(Unreadable):
    pass


def _expand(kind: str, chunks: Iterator[bytes]) -> Iterator[bytes]:
    try:
        yield from _unzstd(chunks) if kind == "zstd" else _unpack(kind, chunks)
    except Unreadable:
        raise
    except Exception as error:  # each codec has its own types, with no common base
        raise _Damaged(f"is damaged {kind} data ({error}); get it again") from None


class _ChunkFile(io.RawIOBase):
    """Chunks as the file object that the standard library's decompressors want."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._left = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._left = self._left or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._left))
        buffer[:count] = self._left[:count]
        self._left = self._left[count:]
        return count


def _unpack(kind: str, chunks: Iterator[bytes]) -> Iterator[bytes]:
    import bz2
    import gzip
    import lzma

    codec: Any = {"gzip": gzip, "bzip2": bz2, "xz": lzma}[kind]
    with codec.open(io.BufferedReader(_ChunkFile(chunks))) as file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


def _unzstd(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Frame by frame, because zstandard's stream reader takes a cut file for a whole one."""
    import zstandard

    frame = None
    for chunk in chunks:
        for offset in range(0, len(chunk), _ZSTD_STEP_BYTES):
            data = chunk[offset : offset + _ZSTD_STEP_BYTES]
            while data:
                frame = frame or zstandard.ZstdDecompressor().decompressobj()
                plain = frame.decompress(data)
                for start in range(0, len(plain), CHUNK_BYTES):
                    yield plain[start : start + CHUNK_BYTES]
                data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    if frame:
        raise EOFError("it ends early")


def _peek(chunks: Iterator[bytes], size: int = _MAGIC_BYTES) -> tuple[bytes, Iterator[bytes]]:
    start = b""
    while len(start) < size and (chunk := next(chunks, b"")):
        start += chunk
    return start, chunks


def _guess_encoding(start: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if start.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows as a NUL beside most characters. So does a NUL-separated list
    # of one-letter names, but that has no dot, slash, quote or newline.
    sample = start[:4096]
    even, odd = sample[::2], sample[1::2]
    for encoding, low, high in (("utf-16-le", even, odd), ("utf-16-be", odd, even)):
        if high.count(0) > len(high) / 2 > low.count(0) * 10 and re.search(rb'[./"\n]', low):
            return encoding
    return "utf-8"


def _refuse_binary(start: bytes, head: str) -> None:
    for magic, what in _OTHER_FORMATS.items():
        if re.match(magic, start):
            raise Unreadable(f"is binary: {what}")
    sample = head[:8192]
    if "\0\0\0" in sample or len(_CONTROL_CHARACTER.findall(sample)) > 1 + len(sample) / 50:
        raise Unreadable(
            "is binary, not a list of files; give text, CSV, JSON, SQLite or a folder "
            "(for one file: `echo FILE | cachefs warm -`)"
        )
