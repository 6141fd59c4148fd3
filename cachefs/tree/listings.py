"""Folders' listings, in the origin's order, valid for as long as the folder's timestamps stand.

A listing is one run of records: inode, cookie, name length and type, then the name, padded to
eight bytes. That is what the kernel takes, so serving it is a slice, and it needs no `stat` and no
entry. A cookie is the next record's offset plus a digest of the listing, so that a cookie from
another listing is refused rather than misread.
"""

from __future__ import annotations

import array
import bisect
import errno
import io
import math
import os
import stat
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

import numpy as np
from xxhash import xxh3_64, xxh3_128_digest, xxh32_intdigest

from cachefs import linux
from cachefs.attrs import Attrs
from cachefs.origin.folder import ABSENT, Origin
from cachefs.state.mount import MountState
from cachefs.tree.tree import Tree, settling_s, stale

RECORD = struct.Struct("<QQII")
KEY_PREFIX = b"listing/"
DT_UNKNOWN, DT_DIR, DT_REG, DT_LNK = 0, 4, 8, 10

_VERSION = struct.Struct("<QQqq")  # the folder's inode (0 if unstable), size, mtime and ctime
_KERNEL_RECORD = struct.Struct("<QqHB")
_OFFSET_BITS = 40
_RECHECK_S = 1.5  # a listing follows the origin within 2 s, whatever the ttl
_MOST_KEPT_BYTES = 16 << 20


class Listing:
    def __init__(self, value: bytes) -> None:
        self.value = value
        self.version = _VERSION.unpack_from(value)
        self._records = memoryview(value)[_VERSION.size :]

    def slice(self, cookie: int, size: int) -> memoryview:
        """Records from `cookie` on. The last may be cut, which the kernel expects."""
        offset = cookie & (1 << _OFFSET_BITS) - 1
        own = RECORD.unpack_from(self._records)[1] if self._records else 0
        if cookie and (cookie ^ own) >> _OFFSET_BITS:
            raise stale()
        return self._records[offset : offset + size]

    def __iter__(self) -> Iterator[tuple[bytes, int, int]]:
        """Each name, with its inode number and its type."""
        place = _VERSION.size
        while place < len(self.value):
            ino, cookie, length, kind = RECORD.unpack_from(self.value, place)
            yield self.value[place + RECORD.size : place + RECORD.size + length], ino, kind
            place = _VERSION.size + (cookie & (1 << _OFFSET_BITS) - 1)


class Listings:
    def __init__(
        self, state: MountState, origin: Origin, tree: Tree, load: Callable[[bytes], bytes | None]
    ) -> None:
        self._tables, self._origin, self._tree, self._load = state.tables, origin, tree, load
        self._ttl_s, self._follows_links = state.config.ttl_s, state.config.follow_symlinks
        self._lock = threading.Lock()
        self._kept: dict[bytes, Listing] = {}
        self._kept_bytes = 0
        self._trusted_since: dict[int, float] = {}  # by node
        # For `lacks`: a listing's version, and the sorted hashes of its names.
        self._hashes: dict[bytes, tuple[tuple[int, ...], array.array[int]]] = {}
        self._hashing = threading.Lock()
        self.unsaved: dict[bytes, bytes] = {}  # for the next checkpoint; empty: delete

    def get(self, node: int) -> Listing:
        tree = self._tree
        entry = tree.entry_of(node)
        recent = time.monotonic() - min(_RECHECK_S, self._ttl_s)
        if tree.check(entry, None if self._ttl_s == math.inf else recent) != node:
            raise stale()
        with tree.locks.hold(node):
            if (listing := self.cached(node)) and not self._has_expired(node):
                return listing
            asked_at = time.monotonic()
            outdated, listing = self._stored(tree.path_of(node)), self._read(node)
            self._trusted_since[node] = asked_at
        if outdated:
            self._doubt_the_departed(entry, outdated, listing)
        return listing

    def cached(self, node: int) -> Listing | None:
        """The listing that fits what is known of the folder, without asking the origin."""
        listing = self._stored(self._tree.path_of(node))
        return (
            listing
            if listing and listing.version == self._version(self._tables.attrs(node))
            else None
        )

    def lacks(self, node: int, name: bytes) -> bool:
        """Whether the `cached` listing proves that the folder has no such name."""
        key, version = self._key(self._tree.path_of(node)), self._version(self._tables.attrs(node))
        known = self._hashes.get(key)
        if known is None or known[0] != version:
            with self._hashing:
                known = self._hashes.get(key)
                if known is None or known[0] != version:
                    known = self._hash_names(node, key)
        if known is None:
            return False
        hashes, digest = known[1], xxh32_intdigest(name)
        place = bisect.bisect_left(hashes, digest)
        return place == len(hashes) or hashes[place] != digest

    def _may_hide_changes(self, node: int) -> bool:
        """On many FUSE origins, such as object stores, a folder's timestamps never move."""
        return not self._origin.is_stable(self._tables.inodes[node])

    def forget(self, path: bytes) -> None:
        """The folder changed, perhaps too quickly for its timestamps to show it."""
        key = self._key(path)
        with self._lock:
            self._drop(key)
            self._hashes.pop(key, None)
            self.unsaved[key] = b""

    def forget_below(self, entry: int) -> None:
        """The folder is about to move, and listings are kept by path."""
        for folder in self._folders_among(self._tables.below([entry])):
            self.forget(self._tables.path(folder))

    def forget_unproven(self, entries: np.ndarray) -> None:
        """Have those of these folders listed afresh whose timestamps prove nothing."""
        tables = self._tables
        for folder in self._folders_among(entries):
            if self._may_hide_changes(tables.entry_node[folder]):
                with tables.lock:
                    self.forget(tables.path(folder))
                    self._tree.revision += 1

    def saved(self, values: dict[bytes, bytes]) -> None:
        with self._lock:
            for key, value in values.items():
                if self.unsaved.get(key) is value:
                    del self.unsaved[key]

    def _folders_among(self, entries: np.ndarray) -> list[int]:
        kinds = self._tables.kinds(np.asarray(self._tables.entry_node)[entries])
        return entries[kinds == stat.S_IFDIR].tolist()

    def _has_expired(self, node: int) -> bool:
        """The ttl of a listing from an earlier mount runs from its first use."""
        now = time.monotonic()
        age_s = now - self._trusted_since.setdefault(node, now)
        return age_s >= self._ttl_s and self._may_hide_changes(node)

    def _hash_names(self, node: int, key: bytes) -> tuple[tuple[int, ...], array.array[int]] | None:
        listing = self.cached(node)
        if listing is None:
            return None
        hashes = np.fromiter((xxh32_intdigest(name) for name, _, _ in listing), np.uint32)
        known = listing.version, array.array("I", np.sort(hashes).tobytes())
        with self._lock:
            if self._kept.get(key) is listing:  # else it may have been forgotten meanwhile
                self._hashes[key] = known
        return known

    def _stored(self, path: bytes) -> Listing | None:
        key = self._key(path)
        with self._lock:
            listing, value = self._kept.get(key), self.unsaved.get(key)
        if listing is None:
            value = self._load(key) if value is None else value
            listing = self._keep(key, Listing(value)) if value else None
        return listing

    def _doubt_the_departed(self, folder: int, old: Listing, new: Listing) -> None:
        """A name that a listing shows to be gone or replaced need not wait for its ttl."""
        tables, tree = self._tables, self._tree
        inodes = {name: ino for name, ino, _ in new}
        for name, ino, _ in old:
            if name in inodes and (inodes[name] == ino or not self._origin.is_stable(ino)):
                continue
            with tables.lock:
                if tables.entry_node[entry := tables.find(folder, name)]:
                    tree.doubt(entry)
                    tree.invalidations.entry(entry)

    def _read(self, node: int) -> Listing:
        tree, attrs, path = self._tree, self._tables.attrs(node), self._tree.path_of(node)
        settled, header = not settling_s(attrs), _VERSION.pack(*self._version(attrs))
        try:
            value = self._origin.retrying(lambda: self._encode(path, header))
        except OSError as error:
            raise OSError(errno.ENOENT, "gone") if error.errno in ABSENT else error from None
        listing, key = Listing(value), self._key(path)
        with self._tables.lock:
            kept = self._kept.get(key)
            if settled and self._tables.fresh_until[self._tables.node_entry[node]]:
                if kept is None or kept.value != listing.value:
                    self.unsaved[key] = self._keep(key, listing).value
                    self._hashes.pop(key, None)
                    tree.revision += 1
            elif kept and kept.version == listing.version:
                self.forget(path)  # it has expired, and must not pass for this one
        return listing

    def _encode(self, path: bytes, header: bytes) -> bytes:
        """A million names take 50 MB, so no second copy is ever held."""
        origin, value, digest, end = self._origin, io.BytesIO(), xxh3_64(), 0
        with origin.open(path, os.O_RDONLY | os.O_DIRECTORY) as folder:
            chunks = deque(iter(lambda: linux.getdents(folder.fd), b""))
            device = os.fstat(folder.fd).st_dev
        for chunk in chunks:
            digest.update(chunk)
        tag = digest.intdigest() >> _OFFSET_BITS + 1 << _OFFSET_BITS
        value.write(header)
        while chunks:
            chunk, place = chunks.popleft(), 0
            while place < len(chunk):
                ino, _, length, kind = _KERNEL_RECORD.unpack_from(chunk, place)
                start = place + _KERNEL_RECORD.size
                name = chunk[start : chunk.index(0, start)]
                place += length
                if kind == DT_LNK and self._follows_links:
                    kind = DT_UNKNOWN  # whoever cares will stat it
                padded = name + bytes(-len(name) % 8)
                end += RECORD.size + len(padded)
                number = origin.inode_number(device, ino)
                value.write(RECORD.pack(number, tag | end, len(name), kind) + padded)
        return value.getvalue()

    def _keep(self, key: bytes, listing: Listing) -> Listing:
        with self._lock:
            self._drop(key)
            while self._kept and self._kept_bytes + len(listing.value) > _MOST_KEPT_BYTES:
                self._drop(next(iter(self._kept)))
            self._kept[key] = listing
            self._kept_bytes += len(listing.value)
        return listing

    def _drop(self, key: bytes) -> None:
        if listing := self._kept.pop(key, None):
            self._kept_bytes -= len(listing.value)

    def _version(self, attrs: Attrs) -> tuple[int, ...]:
        """Folders that were made together share their timestamps, and may swap places."""
        return attrs.ino if self._origin.is_stable(attrs.ino) else 0, *attrs.version

    def _key(self, path: bytes) -> bytes:
        return KEY_PREFIX + xxh3_128_digest(path, self._follows_links)
