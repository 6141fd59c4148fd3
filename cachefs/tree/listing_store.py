"""Keeps folders' listings by path: the recent ones in memory, and all of them in checkpoints.

A listing is one run of records: inode, cookie, name length and type, then the name, padded to
eight bytes. That is what the kernel takes, so serving it is a slice, and it needs no `stat` and no
entry. A cookie is the next record's offset plus a digest of the listing, so that a cookie from
another listing is refused rather than misread. Any keeper thread may call.
"""

from __future__ import annotations

import array
import bisect
import struct
import threading
from collections.abc import Iterator

import numpy as np
from xxhash import xxh3_128_digest, xxh32_intdigest

from cachefs.errors import changed_at_origin
from cachefs.state.mount import MountState
from cachefs.tree.namesakes import folded
from cachefs.tree.saved import LISTING_PREFIX, Saved

RECORD = struct.Struct("<QQII")
VERSION = struct.Struct("<QQqq")  # the folder's inode (0 if unstable), size, mtime and ctime
OFFSET_BITS = 40
DT_UNKNOWN, DT_DIR, DT_REG, DT_LNK = 0, 4, 8, 10

_MOST_KEPT_BYTES = 16 << 20


class Listing:
    def __init__(self, value: bytes) -> None:
        self.value = value
        self.version = VERSION.unpack_from(value)
        self._records = memoryview(value)[VERSION.size :]

    def slice(self, cookie: int, size: int) -> memoryview:
        """Records from `cookie` on. The last may be cut, which the kernel expects."""
        offset = cookie & (1 << OFFSET_BITS) - 1
        own = RECORD.unpack_from(self._records)[1] if self._records else 0
        if cookie and (cookie ^ own) >> OFFSET_BITS:
            raise changed_at_origin()
        return self._records[offset : offset + size]

    def __iter__(self) -> Iterator[tuple[bytes, int, int]]:
        """Each name, with its inode number and its type."""
        place = VERSION.size
        while place < len(self.value):
            ino, cookie, length, kind = RECORD.unpack_from(self.value, place)
            yield self.value[place + RECORD.size : place + RECORD.size + length], ino, kind
            place = VERSION.size + (cookie & (1 << OFFSET_BITS) - 1)


class ListingStore:
    def __init__(self, state: MountState, saved: Saved) -> None:
        self._saved, self._follows_links = saved, state.config.follow_symlinks
        self._lock = threading.Lock()
        self._kept: dict[bytes, Listing] = {}
        self._kept_bytes = 0
        # For `lacks`: a listing's version, and the sorted hashes of its names.
        self._hashes: dict[bytes, tuple[tuple[int, ...], array.array[int]]] = {}
        self._hashing = threading.Lock()
        self.unsaved: dict[bytes, bytes] = {}  # for the next checkpoint; empty: delete
        self.revision = 0

    def get(self, path: bytes) -> Listing | None:
        key = self._key(path)
        with self._lock:
            listing, value = self._kept.get(key), self.unsaved.get(key)
        if listing is None:
            value = self._saved.listing(key) if value is None else value
            with self._lock:
                listing = self._keep(key, Listing(value)) if value else None
        return listing

    def in_memory(self, path: bytes) -> Listing | None:
        return self._kept.get(self._key(path))

    def put(self, path: bytes, listing: Listing) -> None:
        key = self._key(path)
        with self._lock:
            self.unsaved[key] = self._keep(key, listing).value
            self._hashes.pop(key, None)
            self.revision += 1

    def forget(self, path: bytes) -> None:
        """The folder changed, perhaps too quickly for its timestamps to show it."""
        key = self._key(path)
        with self._lock:
            self._drop(key)
            self._hashes.pop(key, None)
            self.unsaved[key] = b""
            self.revision += 1

    def lacks(self, path: bytes, version: tuple[int, ...], name: bytes) -> bool:
        """Whether a listing of this version proves that no name is spelt anything like it."""
        key = self._key(path)
        known = self._hashes.get(key)
        if known is None or known[0] != version:
            with self._hashing:
                known = self._hashes.get(key)
                if known is None or known[0] != version:
                    listing = self.get(path)
                    if listing is None or listing.version != version:
                        return False
                    known = self._hash_names(key, listing)
        hashes, digest = known[1], xxh32_intdigest(folded(name))
        place = bisect.bisect_left(hashes, digest)
        return place == len(hashes) or hashes[place] != digest

    def note_saved(self, values: dict[bytes, bytes]) -> None:
        with self._lock:
            for key, value in values.items():
                if self.unsaved.get(key) is value:
                    del self.unsaved[key]

    def _hash_names(self, key: bytes, listing: Listing) -> tuple[tuple[int, ...], array.array[int]]:
        hashes = np.fromiter((xxh32_intdigest(folded(name)) for name, _, _ in listing), np.uint32)
        known = listing.version, array.array("I", np.sort(hashes).tobytes())
        with self._lock:
            if self._kept.get(key) is listing:  # else it may have been forgotten meanwhile
                self._hashes[key] = known
        return known

    def _keep(self, key: bytes, listing: Listing) -> Listing:
        self._drop(key)
        while self._kept and self._kept_bytes + len(listing.value) > _MOST_KEPT_BYTES:
            self._drop(next(iter(self._kept)))
        self._kept[key] = listing
        self._kept_bytes += len(listing.value)
        return listing

    def _drop(self, key: bytes) -> None:
        if listing := self._kept.pop(key, None):
            self._kept_bytes -= len(listing.value)

    def _key(self, path: bytes) -> bytes:
        return LISTING_PREFIX + xxh3_128_digest(path, self._follows_links)
