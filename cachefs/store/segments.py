"""The content files: bounded LMDB environments, written once and then only shrunk.

Records are appended to one open segment. A full one is sealed, and LMDB never opens it again.
Space goes back to the disk by punching a dead record's pages out, or by deleting the file.
Nothing is synced, because nothing is trusted: after a power loss a record passes its checksums or
is fetched again. One thread at a time may use `Segments`.
"""

from __future__ import annotations

import contextlib
import errno
import glob
import itertools
import mmap
import os
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import lmdb
import numpy as np

from cachefs import linux
from cachefs.store.environment import open_environment, system_error

KEY = struct.Struct(">QQ")  # stamp, and where the block starts in its file
PAGE_BYTES = min(mmap.PAGESIZE, 32 << 10)  # LMDB's
SEGMENT_NAME = re.compile(r"content-([0-9a-f]{8})\.mdb")

# Leads each key, so that none recurs: to replace a value LMDB reads it, and it may be a hole.
_SERIAL = struct.Struct(">I")
_PAGE_HEADER_BYTES = 16
# A value under half a page lives in a leaf, which moves at the next commit.
_LEAST_VALUE_BYTES = PAGE_BYTES // 2
_MAP_BYTES = 512 << 20  # twice the length at which the largest segment is sealed


def segment_path(cache_dir: str, segment: int) -> str:
    return f"{cache_dir}/content-{segment:08x}.mdb"


def disk_bytes(length: int | np.ndarray) -> int | np.ndarray:
    """The whole pages that a record of `length` bytes takes."""
    return (length + _PAGE_HEADER_BYTES + PAGE_BYTES - 1) // PAGE_BYTES * PAGE_BYTES


def empty_deleted_segments(cache_dir: str, pid: int) -> None:
    """One that a clean-up job deleted keeps its disk space while this reader has it open."""
    for link in glob.glob(f"/proc/{pid}/fd/*"):
        with contextlib.suppress(OSError):
            if _is_deleted_segment(cache_dir, link):
                fd = os.open(link, os.O_PATH)  # the reader may give the number to another file
                try:
                    if _is_deleted_segment(cache_dir, pinned := os.fsdecode(linux.fd_path(fd))):
                        os.truncate(pinned, 0)
                finally:
                    os.close(fd)


def _is_deleted_segment(cache_dir: str, link: str) -> bool:
    pattern = rf"{re.escape(cache_dir)}/{SEGMENT_NAME.pattern} \(deleted\)"
    return bool(re.fullmatch(pattern, os.readlink(link)))


@dataclass
class Extent:
    length: int  # of the file
    on_disk: int  # less the holes
    changed_ns: int


class Segments:
    def __init__(self, cache_dir: str, next_number: Callable[[], int]) -> None:
        self._cache_dir = cache_dir
        self._next_number = next_number
        self._open: _OpenSegment | None = None
        self.files: dict[int, Extent] = {}

    @property
    def used_bytes(self) -> int:
        return sum(extent.on_disk for extent in list(self.files.values()))

    @property
    def open_number(self) -> int:
        return self._open.number if self._open else 0

    def survey(self) -> None:
        """Learn what is really on the disk, where others may have deleted or cut files."""
        found = {}
        with contextlib.suppress(FileNotFoundError), os.scandir(self._cache_dir) as listing:
            for item in listing:
                if match := SEGMENT_NAME.fullmatch(item.name):
                    with contextlib.suppress(FileNotFoundError):
                        found[int(match[1], 16)] = _extent(item.stat())
        self.files = found
        if self._open and not self._open.is_intact():
            self.seal()

    def append(
        self, records: list[tuple[bytes, bytes]], segment_bytes: int
    ) -> tuple[int, list[int]]:
        """Commit (key, record) pairs. Returns their segment, and each one's offset in it."""
        if self._open and (self._open.length >= segment_bytes or not self._open.is_intact()):
            self.seal()
        number = self.open_number or self._next_number()
        try:
            if not self._open:
                self._open = _OpenSegment(number, segment_path(self._cache_dir, number))
            return number, self._open.commit(records)
        except lmdb.Error as error:
            self.seal()
            raise system_error(error) or _damaged() from error
        except BaseException:
            self.seal()
            raise
        finally:
            self._measure(number)

    def seal(self) -> None:
        segment, self._open = self._open, None
        if segment:
            segment.close()

    def punch(self, segment: int, offsets: np.ndarray, lengths: np.ndarray) -> None:
        """Give dead records' pages back, where the filesystem can."""
        order = np.argsort(offsets)
        starts = offsets[order].astype(np.int64) - _PAGE_HEADER_BYTES
        stops = starts + disk_bytes(lengths[order].astype(np.int64))
        gap = starts[1:] != stops[:-1]
        runs = zip(starts[np.append(True, gap)], stops[np.append(gap, True)], strict=True)
        try:
            with open(segment_path(self._cache_dir, segment), "r+b", 0) as file:
                for start, stop in runs:
                    linux.fallocate(
                        file.fileno(), linux.FALLOC_PUNCH_HOLE, int(start), int(stop - start)
                    )
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.ENOENT, errno.ENOSPC):
                raise
        self._measure(segment)

    def holes(self, segment: int) -> tuple[list[int], list[int]]:
        """Where each hole of the file starts and stops."""
        starts: list[int] = []
        stops: list[int] = []
        path = segment_path(self._cache_dir, segment)
        with open(path, "rb", 0) as file, contextlib.suppress(OSError):  # ENXIO at the end
            while True:
                starts.append(file.seek(stops[-1] if stops else 0, os.SEEK_HOLE))
                stops.append(file.seek(starts[-1], os.SEEK_DATA))
        return starts, stops + [1 << 62] * (len(starts) - len(stops))

    def delete(self, segment: int) -> None:
        if segment == self.open_number:
            self.seal()
        path = segment_path(self._cache_dir, segment)
        with contextlib.suppress(FileNotFoundError):
            os.truncate(path, 0)  # or a reader's descriptor would keep the space
            os.unlink(path)
        self.files.pop(segment, None)

    def _measure(self, segment: int) -> None:
        try:
            self.files[segment] = _extent(os.stat(segment_path(self._cache_dir, segment)))
        except OSError:
            self.files.pop(segment, None)


def _damaged() -> OSError:
    return OSError(errno.EIO, "the file that was being written is damaged")


def _extent(status: os.stat_result) -> Extent:
    return Extent(status.st_size, status.st_blocks * 512, status.st_mtime_ns)


class _OpenSegment:
    def __init__(self, number: int, path: str) -> None:
        self.number, self.length, self._path = number, 0, path
        self._environment = open_environment(path, _MAP_BYTES, sync=False, readahead=False)
        self._serials = itertools.count()
        self._address = _mapped_at(os.path.basename(path))

    def is_intact(self) -> bool:
        try:
            return os.stat(self._path).st_size >= self.length
        except OSError:
            return False

    def commit(self, records: list[tuple[bytes, bytes]]) -> list[int]:
        records = [(_SERIAL.pack(next(self._serials)) + key, record) for key, record in records]
        with self._environment.begin(write=True) as transaction:
            for key, record in records:
                transaction.put(key, record.ljust(_LEAST_VALUE_BYTES, b"\0"), append=True)
        self.length = os.stat(self._path).st_size
        with self._environment.begin(buffers=True) as transaction:
            offsets = [_address_of(transaction.get(key, b"")) - self._address for key, _ in records]
        if not all(0 < offset < self.length for offset in offsets):
            raise _damaged()
        linux.unmap_pages(self._address, self.length)
        return offsets

    def close(self) -> None:
        self._environment.close()


def _address_of(view: Any) -> int:
    return np.frombuffer(view, np.uint8).__array_interface__["data"][0]


def _mapped_at(name: str) -> int:
    """Where LMDB mapped the file, which the binding does not tell."""
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            if line.endswith(b"/%s\n" % name.encode()):
                return int(line.split(b"-")[0], 16)
    raise OSError(errno.ENOENT, f"{name} was deleted")
