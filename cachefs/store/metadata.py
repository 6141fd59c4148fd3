"""The metadata environment: checksummed values of any length, under short keys.

Commits are synced, so a power loss leaves the previous one. Only the keeper opens it; any of its
threads may call.
"""

from __future__ import annotations

import contextlib
import errno
import mmap
import os
import struct
import threading
from collections.abc import Callable, Iterator

import lmdb
import zstandard
from xxhash import xxh3_64_intdigest

from cachefs.store.environment import open_environment, system_error
from cachefs.store.record import DamagedError

FILE_NAME = "metadata.mdb"

_CHUNK_BYTES = 64 << 10  # larger values fragment the file
_CHUNK_NUMBER = struct.Struct(">I")
_CHECKSUM = struct.Struct("<Q")
_READ_AHEAD_BYTES = 128 << 10  # the kernel may take no more at a time
_LEAST_MAP_BYTES = 256 << 20


def seal(key: bytes, value: bytes, compressor: zstandard.ZstdCompressor) -> bytes:
    """`value` as it is stored: a checksum tied to the key, then a zstd frame."""
    frame = compressor.compress(value)
    return _CHECKSUM.pack(xxh3_64_intdigest(frame, xxh3_64_intdigest(key))) + frame


def unseal(key: bytes, sealed: bytes, decompressor: zstandard.ZstdDecompressor) -> bytes:
    frame = memoryview(sealed)[_CHECKSUM.size :]
    if not sealed.startswith(_CHECKSUM.pack(xxh3_64_intdigest(frame, xxh3_64_intdigest(key)))):
        raise DamagedError
    try:
        return decompressor.decompress(frame)
    except MemoryError as error:
        raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM)) from error


class Metadata:
    def __init__(self, cache_dir: str, entered: Callable[[bool], None]) -> None:
        """`entered` is told while LMDB runs, so that a crash can be laid at this file's door."""
        self._path = os.path.join(cache_dir, FILE_NAME)
        self._entered = entered
        self._lock = threading.RLock()
        self._environment: lmdb.Environment | None = None
        self._identity = (0, 0)  # the open file's inode and length
        self._decompressor = zstandard.ZstdDecompressor()

    @property
    def used_bytes(self) -> int:
        try:
            return os.stat(self._path).st_blocks * 512
        except OSError:
            return 0

    def is_intact(self) -> bool:
        """False if the file that was opened has been deleted, replaced or cut since."""
        try:
            status = os.stat(self._path)
        except FileNotFoundError:
            return self._identity == (0, 0)
        inode, length = self._identity
        return inode in (0, status.st_ino) and status.st_size >= length

    def get(self, key: bytes) -> bytes | None:
        """Raises DamagedError, or OSError if the disk fails."""
        with self._lock:
            (sealed,) = self.sealed([key])
            return unseal(key, sealed, self._decompressor) if sealed else None

    def sealed(self, keys: list[bytes]) -> list[bytes]:
        """The values as they are stored, unchecked; empty where there is none."""
        if not self._environment and not os.path.exists(self._path):
            return [b""] * len(keys)
        values = []
        with self._transaction(write=False) as transaction:
            for key in keys:
                chunks: list[bytes | memoryview] = []
                while chunk := transaction.get(key + _CHUNK_NUMBER.pack(len(chunks))):
                    if len(chunk) > _CHUNK_BYTES:  # a damaged length could exhaust memory
                        raise DamagedError
                    chunks.append(chunk)
                    if len(chunk) < _CHUNK_BYTES:
                        break
                values.append(b"".join(chunks))
        return values

    def read_ahead(self) -> None:
        """Have the disk read the whole file in order, rather than a page at each fault."""
        with contextlib.suppress(OSError), open(self._path, "rb", 0) as file:
            for start in range(0, os.fstat(file.fileno()).st_size, _READ_AHEAD_BYTES):
                os.posix_fadvise(file.fileno(), start, _READ_AHEAD_BYTES, os.POSIX_FADV_WILLNEED)

    def keys(self) -> set[bytes]:
        with self._transaction(write=False) as transaction:
            keys = transaction.cursor().iternext(values=False)
            return {bytes(key[: -_CHUNK_NUMBER.size]) for key in keys}

    def commit(self, changes: dict[bytes, bytes]) -> None:
        """Store sealed values, all or none. An empty one deletes its key."""
        size = sum(len(sealed) + mmap.PAGESIZE for sealed in changes.values())
        with self._transaction(write=True, more_bytes=2 * size) as transaction:
            for key, sealed in sorted(changes.items()):
                number = 0
                for start in range(0, len(sealed), _CHUNK_BYTES):
                    chunk = sealed[start : start + _CHUNK_BYTES]
                    transaction.put(key + _CHUNK_NUMBER.pack(number), chunk)
                    number += 1
                while transaction.delete(key + _CHUNK_NUMBER.pack(number)):
                    number += 1

    def discard(self) -> None:
        with self._lock:
            self.close()
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._path)
            self._identity = (0, 0)

    def close(self) -> None:
        with self._lock:
            environment, self._environment = self._environment, None
            if environment:
                environment.close()

    @contextlib.contextmanager
    def _transaction(self, write: bool, more_bytes: int = 0) -> Iterator[lmdb.Transaction]:
        with self._lock:
            if not self.is_intact():
                raise DamagedError
            self._entered(True)
            try:
                was_open, environment = self._environment, self._opened(write, more_bytes)
                if environment is not was_open:
                    self._note_identity()
                with environment.begin(write=write, buffers=True) as transaction:
                    yield transaction
                if write:
                    self._note_identity()
            except MemoryError as error:
                raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM)) from error
            except lmdb.Error as error:
                self.close()  # after a failed commit LMDB refuses every other
                raise system_error(error) or DamagedError from error
            finally:
                self._entered(False)

    def _note_identity(self) -> None:
        status = os.stat(self._path)
        self._identity = status.st_ino, status.st_size

    def _opened(self, write: bool, more_bytes: int) -> lmdb.Environment:
        if self._environment is None or write:
            self.close()
            if not write and not os.path.getsize(self._path):
                raise DamagedError
            length = os.path.getsize(self._path) if os.path.exists(self._path) else 0
            map_bytes = _LEAST_MAP_BYTES + length + more_bytes
            self._environment = open_environment(self._path, map_bytes, readonly=not write)
        return self._environment
