"""Folders' listings, in the origin's order, valid for as long as the folder's timestamps stand."""

from __future__ import annotations

import errno
import io
import math
import os
import stat
import struct
import time
from collections import deque

import numpy as np
from xxhash import xxh3_64

from cachefs import linux
from cachefs.attrs import Attrs
from cachefs.errors import changed_at_origin
from cachefs.origin.folder import ABSENT, Origin
from cachefs.state.invalidations import Invalidations
from cachefs.state.mount import MountState
from cachefs.tree.listing_store import (
    DT_LNK,
    DT_UNKNOWN,
    OFFSET_BITS,
    RECORD,
    VERSION,
    Listing,
    ListingStore,
)
from cachefs.tree.name_locks import NameLocks
from cachefs.tree.tree import Tree
from cachefs.tree.versions import settling_s

_KERNEL_RECORD = struct.Struct("<QqHB")
RECHECK_S = 1.5  # a listing follows the origin within 2 s, whatever the ttl


class Listings:
    def __init__(
        self,
        state: MountState,
        origin: Origin,
        tree: Tree,
        store: ListingStore,
        locks: NameLocks,
        invalidations: Invalidations,
    ) -> None:
        self._tables, self._editor, self._origin = state.tables, state.editor, origin
        self._tree, self._store, self._locks = tree, store, locks
        self._invalidations = invalidations
        self._ttl_s, self._follows_links = state.config.ttl_s, state.config.follow_symlinks
        self._trusted_since: dict[int, float] = {}  # by node
        self._due_since: dict[int, float] = {}  # by entry: to be checked, whatever the ttl

    def get(self, node: int) -> Listing:
        tree = self._tree
        entry = tree.entry_of(node)
        recent = time.monotonic() - min(RECHECK_S, self._ttl_s)
        since = self._due_since.pop(entry, None)
        if self._ttl_s != math.inf:
            since = max(since or recent, recent)
        if tree.check(entry, since) != node:
            raise changed_at_origin()
        with self._locks.hold(node):
            if (listing := self.cached(node)) and not self._has_expired(node):
                return listing
            asked_at = time.monotonic()
            outdated, listing = self._store.get(tree.path_of(node)), self._read(node)
            self._trusted_since[node] = asked_at
        if outdated:
            self._doubt_the_departed(entry, outdated, listing)
        return listing

    def cached(self, node: int) -> Listing | None:
        """The listing that fits what is known of the folder, without asking the origin."""
        listing = self._store.get(self._tree.path_of(node))
        fits = listing and listing.version == self._version(self._tables.attrs(node))
        return listing if fits else None

    def lacks(self, node: int, name: bytes) -> bool:
        """Whether the `cached` listing proves that the folder has no such name."""
        version = self._version(self._tables.attrs(node))
        return self._store.lacks(self._tree.path_of(node), version, name)

    def forget(self, entry: int) -> None:
        self._store.forget(self._tables.path(entry))

    def forget_below(self, entry: int) -> None:
        """The folder is about to move, and listings are kept by path."""
        for folder in self._folders_among(self._tables.below([entry])):
            self.forget(folder)

    def expire(self, entries: np.ndarray) -> None:
        """Have the next listing of each folder among these be what the origin shows then."""
        now = time.monotonic()
        for folder in self._folders_among(entries):
            self._due_since[folder] = now
            if self._may_hide_changes(self._tables.entry_node[folder]):
                self.forget(folder)

    def _may_hide_changes(self, node: int) -> bool:
        """On many FUSE origins, such as object stores, a folder's timestamps never move."""
        return not self._origin.is_stable(self._tables.inodes[node])

    def _folders_among(self, entries: np.ndarray) -> list[int]:
        return entries[self._tables.kinds(self._tables.nodes_of(entries)) == stat.S_IFDIR].tolist()

    def _has_expired(self, node: int) -> bool:
        """The ttl of a listing from an earlier mount runs from its first use."""
        now = time.monotonic()
        age_s = now - self._trusted_since.setdefault(node, now)
        return age_s >= self._ttl_s and self._may_hide_changes(node)

    def _doubt_the_departed(self, folder: int, old: Listing, new: Listing) -> None:
        """A name that a listing shows to be gone or replaced need not wait for its ttl."""
        tables = self._tables
        inodes = {name: ino for name, ino, _ in new}
        for name, ino, _ in old:
            if name in inodes and (inodes[name] == ino or not self._origin.is_stable(ino)):
                continue
            with tables.lock:
                if tables.entry_node[entry := tables.find(folder, name)]:
                    self._editor.doubt(entry)
                    self._invalidations.entry(entry)

    def _read(self, node: int) -> Listing:
        attrs, path = self._tables.attrs(node), self._tree.path_of(node)
        settled, header = not settling_s(attrs), VERSION.pack(*self._version(attrs))
        try:
            listing = Listing(self._origin.retrying(lambda: self._encode(node, path, header)))
        except OSError as error:
            raise changed_at_origin(errno.ENOENT) if error.errno in ABSENT else error from None
        with self._tables.lock:
            kept = self._store.in_memory(path)
            if settled and self._tables.fresh_until[self._tables.node_entry[node]]:
                if kept is None or kept.value != listing.value:
                    self._store.put(path, listing)
            elif kept and kept.version == listing.version:
                self._store.forget(path)  # it has expired, and must not pass for this one
        return listing

    def _encode(self, node: int, path: bytes, header: bytes) -> bytes:
        """A million names take 50 MB, so no second copy is ever held."""
        origin, value, digest, end = self._origin, io.BytesIO(), xxh3_64(), 0
        with origin.open(path, os.O_RDONLY | os.O_DIRECTORY) as folder:
            records = iter(lambda: linux.getdents(folder.fd), b"")
            chunks, _ = origin.as_whoever_may(lambda: deque(records), folder.user)
            device = linux.cached_inode(folder.fd)[0]
            if folder.user is not None:
                self._editor.admit(node, folder.user)
        for chunk in chunks:
            digest.update(chunk)
        tag = digest.intdigest() >> OFFSET_BITS + 1 << OFFSET_BITS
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

    def _version(self, attrs: Attrs) -> tuple[int, ...]:
        """Folders that were made together share their timestamps, and may swap places."""
        return attrs.ino if self._origin.is_stable(attrs.ino) else 0, *attrs.version
