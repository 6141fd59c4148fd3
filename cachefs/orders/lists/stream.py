"""An index's content, read once and in pieces, and what sort of file it is.

Bytes that are not UTF-8 become surrogate escapes, so every name survives whatever the locale.
"""

from __future__ import annotations

import codecs
import contextlib
import io
import json
import os
import re
import select
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from itertools import chain
from typing import Any

from xopen import xopen

from cachefs.orders.lists import limits
from cachefs.orders.lists.limits import Unreadable

CHUNK_BYTES = 512 << 10
HEAD_BYTES = 1 << 20  # what the format is judged by
HEAD_PATIENCE_S = 0.5  # then a slow pipe is judged by the lines it has given

TEXT, BINARY, SQLITE, PARQUET, ARROW = "text", "binary", "SQLite", "Parquet", "Arrow"
_SORTS = {
    rb"SQLite format 3\0": SQLITE,
    rb"PAR1\x15": PARQUET,
    rb"ARROW1\0\0|\xff{4}..\0\0.\0\0\0": ARROW,
    rb"\x93NUMPY|PK\x03\x04": BINARY,
}
_COMPRESSIONS = {  # xopen's own guess takes the name BZh7.jpg for bzip2, and misses pzstd's output
    rb"\x1f\x8b": "gz",
    rb"BZh[1-9](1AY&SY|\x17rE8P)": "bz2",
    rb"\xfd7zXZ\0": "xz",
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": "zst",
}
_REFUSED = {  # these may well be lists, so caching the file itself would mislead
    rb"\xd0\xcf\x11\xe0|PK\x03\x04.{26}(\[Content_|docProps|_rels|xl/|mimetype)": "a spreadsheet",
    rb"\x93NUMPY.{4,6}\{'descr': '.[USO]": "a NumPy array of strings",
    rb"\x80[\x02-\x05][\x95\]}(c]": "a pickle, which could run code",
}
_INVISIBLE_IN_TEXT = re.compile("[\\s\0\x1a\x1b\u200b-\u200f\ufeff\udc80-\udcff]")


class _CountedFile(io.FileIO):
    bytes_read = 0

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        self.bytes_read += count
        return count


class Stream(contextlib.ExitStack):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name
        self.is_compressed = self.complete = False  # complete: the head is all there is
        with _errors():
            fd = os.dup(0) if name == "-" else os.open(name, os.O_RDONLY)
            self._file = self.enter_context(_CountedFile(fd))  # nameless: the content decides
            packed = io.BufferedReader(self._file, 2 << 20)
            packed_start = packed.peek()
        self._rest = self._chunks(packed)
        self._start = start = self._read_head()
        if what := _by_magic(_REFUSED, start):
            raise Unreadable(f"is binary: {what}; save its paths as text or CSV, {limits.SELF}")

        encoding = _encoding(start[:4096])
        errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
        self._decoder = codecs.getincrementaldecoder(encoding)(errors)
        self.head = self._decoder.decode(start, self.complete)
        self.sort = _by_magic(_SORTS, start) or (BINARY if _is_binary(self.head[:8192]) else TEXT)
        if self.is_compressed and not self.complete and self.sort == TEXT:
            # A trial run refuses a bomb before its millions of entries are acted on.
            with contextlib.suppress(_Damaged):
                deque(self._chunks(io.BufferedReader(io.BytesIO(packed_start))), maxlen=0)

    @contextlib.contextmanager
    def as_file(self, reader_error: type[Exception]) -> Iterator[str]:
        """For readers that seek. A pipe or a compressed file is copied to $TMPDIR first."""
        try:
            if self._name != "-" and not self.is_compressed and os.path.isfile(self._name):
                yield os.path.realpath(self._name)
                return
            with tempfile.NamedTemporaryFile(prefix="cachefs-") as copy:
                copy.writelines(chain([self._start], self._rest))
                copy.flush()
                yield copy.name
        except (reader_error, OSError, UnicodeError) as error:
            raise Unreadable(f"cannot be read as {self.sort} ({error}); check the file") from None

    def text(self) -> Iterator[str]:
        """The head, then the rest."""
        yield self.head
        yield from map(self._decoder.decode, self._rest)
        yield self._decoder.decode(b"", True)

    def _read_head(self) -> bytes:
        head = bytearray()
        deadline = time.monotonic() + HEAD_PATIENCE_S
        while len(head) < HEAD_BYTES and not self.complete:
            # A title and a header are no sample, so wait for a few lines however long they take.
            if not self.is_compressed and head.count(b"\n") + head.count(b"\0") >= 3:
                patience_s = max(0.0, deadline - time.monotonic())
                if not select.select([self._file], [], [], patience_s)[0]:
                    break
            head += (chunk := next(self._rest, b""))
            self.complete = not chunk
        return bytes(head)

    def _chunks(self, packed: Any) -> Iterator[bytes]:
        with _errors():
            file = _unpacked(_unpacked(packed))  # a download often gains a second layer
            self.is_compressed, total = file is not packed, 0
            while chunk := file.read1(CHUNK_BYTES):
                total += len(chunk)
                most = max(self._file.bytes_read * limits.EXPANSION_RATIO, limits.EXPANSION_GRACE)
                if self.is_compressed and total > min(most, limits.DECOMPRESSED_BYTES):
                    raise Unreadable(
                        f"expands more than {limits.EXPANSION_RATIO} times or beyond "
                        f"{limits.DECOMPRESSED_BYTES >> 30} GiB, the limits; unpack it first"
                    )
                yield chunk


class _Damaged(Unreadable):
    pass


@contextlib.contextmanager
def _errors() -> Iterator[None]:
    try:
        yield
    except Unreadable:
        raise
    except Exception as error:  # each codec has its own types, with no common base
        if cause := getattr(error, "strerror", None):
            raise Unreadable(f"cannot be read: {cause}; check the file") from None
        raise _Damaged(f"is damaged compressed data ({error}); get it again") from None


def _by_magic(table: dict[bytes, str], start: bytes) -> Any:
    return next((what for magic, what in table.items() if re.match(magic, start, re.DOTALL)), None)


def _unpacked(file: Any) -> Any:
    compression = _by_magic(_COMPRESSIONS, file.peek(16))
    return xopen(file, "rb", threads=0, format=compression) if compression else file


def _encoding(sample: bytes) -> str:
    if sample.startswith((codecs.BOM_UTF8, codecs.BOM_LE, codecs.BOM_BE, codecs.BOM_UTF32_BE)):
        return json.detect_encoding(sample)
    # A NUL may end a name, as in `find -print0`, or be half of a character in UTF-16.
    even, odd = sample[::2], sample[1::2]
    for encoding, low, high in ("utf-16-le", even, odd), ("utf-16-be", odd, even):
        if high.count(0) > len(high) / 2 > low.count(0) * 10 and re.search(rb'[./"\n]', low):
            return encoding
    return "utf-8"


def _is_binary(sample: str) -> bool:
    odd = sum(c == "\ufffd" or not c.isprintable() for c in _INVISIBLE_IN_TEXT.sub("", sample))
    return "\0\0\0" in sample or odd > 1 + len(sample) / 50
