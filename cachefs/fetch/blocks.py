"""Brings blocks from the origin: each once, however many want it, and never of another version.

A block counts only if the file's attributes are still the node's *after* it was read. If they are
not, the name is checked: either the node is retired and the reader gets ESTALE, or the change was
this mount's own and the fetch starts over. Any keeper thread may call.

With --shared, that tier is asked first. Its blocks count only if the origin's file still opens and
is this version, so it grants nothing that the origin would refuse.
"""

from __future__ import annotations

import copy
import errno
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from cachefs.attrs import Attrs
from cachefs.cache.blocks import BlockCache, Key
from cachefs.errors import changed_at_origin
from cachefs.origin.folder import ABSENT, Descriptor, Origin
from cachefs.origin.pace import Throttle
from cachefs.redis_tier.entry import Entry
from cachefs.redis_tier.parcel import Parcel
from cachefs.state.columns import DIRTY, NO_XATTRS, RACY, RETIRED, Count
from cachefs.state.mount import MountState
from cachefs.tree.handles import Handles
from cachefs.tree.tree import Tree
from cachefs.tree.versions import Versions, settling_s

if TYPE_CHECKING:
    from cachefs.redis_tier.tier import SharedTier

T = TypeVar("T")

_ATTEMPTS = 5
_LONGEST_SETTLING_S = 0.03


class Written(Exception):
    """The file is being written through the mount, so nothing of it may be cached."""


class _Mismatch(Exception):
    pass


class _Fetched(NamedTuple):
    data: bytes
    tier: Count  # the counter for an open that this served


class _Flight:
    """A fetch under way, whose outcome others wait for."""

    def __init__(self) -> None:
        self.landed = threading.Lock()
        self.landed.acquire()
        self.fetched: _Fetched | None = None
        self.error: OSError | None = None


class Opening:
    """One descriptor for all the blocks of a file that are being fetched at once.

    On a FUSE origin each open drops the pages that the other fetches are about to copy.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.file: Descriptor | None = None


class Fetcher:
    def __init__(
        self,
        state: MountState,
        origin: Origin,
        tree: Tree,
        versions: Versions,
        cache: BlockCache,
        handles: Handles,
        shared: SharedTier | None,
    ) -> None:
        self._editor, self._versions, self._shared = state.editor, versions, shared
        self._tables, self._board = state.tables, state.board
        self._origin, self._tree, self._cache, self._handles = origin, tree, cache, handles
        self._throttle = Throttle(state.config.max_bandwidth_bytes_per_s)
        self._needs_acls = state.config.allow_other
        self._flights: dict[Key, _Flight] = {}
        self._openings = weakref.WeakValueDictionary[int, Opening]()

    def is_at_hand(self, node: int, index: int) -> bool:
        """Stored, or about to be."""
        tables = self._tables
        key = tables.node_stamp[node], tables.node_data[node] + index
        return bool(key[0]) and self._cache.has(key)

    def read(self, node: int, index: int, start: int, stop: int) -> bytes:
        """Bytes `start` to `stop` of the file, which lie in its block `index`, for a reader."""

        def attempt() -> bytes:
            key, block = self._locate(node, index)
            try:
                data = self._cache.read(key, block, start, stop)
            except OSError:
                return self._load(node, range(start, stop), demanded=True)
            if data is not None:
                self._board.count(Count.SSD_BYTES, len(data))
                return data
            fetched = self._fetch(node, key, block, demanded=True)
            if fetched is None:
                raise _Mismatch  # it was stored just now
            return fetched.data[start - block.start : stop - block.start]

        return self._persist(node, attempt)

    def bring(
        self, node: int, index: int, demanded: bool = False, parcel: Parcel | None = None
    ) -> int:
        """See that a block gets stored. Returns how many bytes had to be waited for."""
        fetched = self._bring(node, index, demanded, parcel)
        return len(fetched.data) if fetched else 0

    def bring_for_open(self, node: int) -> Count:
        """See that a file of one block gets stored. Returns the tier that had it."""
        fetched = self._bring(node, 0, demanded=True)
        return fetched.tier if fetched else Count.SSD_OPENS

    def likely_tier(self, node: int) -> Count:
        """Where a larger file will come from, going by the first block that is not at hand."""
        if self._shared:
            indexes = range(self._tables.block_count(self._tables.sizes[node]))
            entries = (
                self._lacking_entry(node, i) for i in indexes if not self.is_at_hand(node, i)
            )
            if (entry := next(entries, None)) and self._shared.has(entry):
                return Count.SHARED_OPENS
        return Count.ORIGIN_OPENS

    def opening(self, node: int) -> Opening:
        """The file stays open at the origin, once it is, for as long as anyone holds this."""
        with self._tables.lock:
            return self._openings.setdefault(node, Opening())

    def new_parcel(self) -> Parcel | None:
        """For blocks that will be brought at about the same time. None without a shared tier."""
        return Parcel(self._lacking_entry) if self._shared else None

    def confirm(self, node: int) -> Descriptor:
        """Open the origin's file, which proves that it is readable and still this version."""

        def attempt() -> Descriptor:
            file = self._open(node)
            self._require_version(node, file)
            return file

        file = self._persist(node, lambda: self._origin.retrying(attempt))
        with self._tables.lock:
            if not self._tables.has(node, DIRTY):
                self._editor.ensure_stamp(node)
        return file

    def load(self, node: int, block: range, demanded: bool = False) -> bytes:
        """The origin's bytes for `block`, whatever the cache holds."""

        def attempt() -> bytes:
            self._settle(node)
            return self._load(node, block, demanded)

        return self._persist(node, attempt)

    def stored_blocks(self, node: int) -> Iterator[tuple[range, bytes | None]]:
        """Each of the file's blocks, with its bytes if they are at hand."""
        tables = self._tables
        with tables.lock:
            stamp, rows, size = tables.node_stamp[node], tables.blocks(node), tables.sizes[node]
        for index, row in enumerate(rows):
            block = tables.block(index, size)
            yield block, self._cache.read((stamp, row), block, block.start, block.stop)

    def compare(self, node: int) -> None:
        """For a file that may have changed although its attributes did not."""
        tables, tree, origin = self._tables, self._tree, self._origin
        stamp, compared_bytes, file = tables.node_stamp[node], 0, None
        self._handles.let_go(node)  # the name may lead to another file than the one that is held
        for block, data in self.stored_blocks(node):
            if data is None:
                continue
            file = file or origin.open(tree.path_of(node), os.O_RDONLY)
            self._throttle.wait(len(block), False)
            if data != origin.read(file, len(block), block.start):
                with tables.lock:
                    if tables.node_stamp[node] == stamp:  # else a write has overtaken us
                        self._versions.outdate(node)
                return
            compared_bytes += len(block)
        if compared_bytes < tables.sizes[node]:  # the kernel or the shared tier may have the rest
            self._versions.distrust_copies(node)

    def _bring(
        self, node: int, index: int, demanded: bool, parcel: Parcel | None = None
    ) -> _Fetched | None:
        return self._persist(
            node, lambda: self._fetch(node, *self._locate(node, index), demanded, parcel)
        )

    def _persist(self, node: int, attempt: Callable[[], T]) -> T:
        tables = self._tables
        for _ in range(_ATTEMPTS):
            try:
                return attempt()
            except _Mismatch:
                pass
            if not tables.has(node, RETIRED | DIRTY):
                self._handles.let_go(node)
                is_gone = not self._tree.recheck(tables.node_entry[node])
                # A file that this mount moved has a new name, and one that it unlinked is held.
                if is_gone and tables.has(node, RETIRED) and not self._handles.readable(node):
                    raise changed_at_origin(errno.ENOENT)
            if tables.has(node, DIRTY):
                raise Written
        raise changed_at_origin()

    def _locate(self, node: int, index: int) -> tuple[Key, range]:
        tables = self._tables
        with tables.lock:
            block = tables.block(index, tables.sizes[node])
            if tables.has(node, DIRTY) or not block:
                raise Written
            return (self._editor.ensure_stamp(node), tables.node_data[node] + index), block

    def _fetch(
        self, node: int, key: Key, block: range, demanded: bool, parcel: Parcel | None = None
    ) -> _Fetched | None:
        """The block, or None if it is at hand after all."""
        with self._tables.lock:
            flight = self._flights.get(key)
            leading = flight is None
            if flight is None:
                if self._cache.has(key):
                    return None
                flight = self._flights[key] = _Flight()
        began = time.monotonic()
        try:
            if leading:
                self._lead(flight, node, key, block, demanded, parcel)
            with flight.landed:
                if flight.fetched is None:
                    raise copy.copy(flight.error) if flight.error else _Mismatch
                return flight.fetched
        finally:
            if demanded:
                self._board.count(Count.ORIGIN_WAIT_US, int((time.monotonic() - began) * 1e6))

    def _lead(
        self,
        flight: _Flight,
        node: int,
        key: Key,
        block: range,
        demanded: bool,
        parcel: Parcel | None,
    ) -> None:
        try:
            self._settle(node)
            fetched = self._obtain(node, block, demanded, parcel)
            if self._tables.node_stamp[node] == key[0]:  # else a write overtook the fetch
                self._cache.offer(key, block.start, fetched.data, demanded)
                flight.fetched = fetched
        except OSError as error:
            flight.error = error
        finally:
            with self._tables.lock:
                del self._flights[key]
            flight.landed.release()

    def _obtain(self, node: int, block: range, demanded: bool, parcel: Parcel | None) -> _Fetched:
        shared = self._shared
        if not shared or not (entry := self._entry(node, block)):
            return _Fetched(self._load(node, block, demanded), Count.ORIGIN_OPENS)
        is_wrong = shared.is_distrusted(self._tables.attrs(node))
        if not is_wrong:
            data, is_wrong = (parcel and parcel.take(shared, entry)) or shared.get(entry)
            if data is not None:
                self._visit(node, block.start, 0)
                return _Fetched(data, Count.SHARED_OPENS)
        data = self._load(node, block, demanded)
        if self._entry(node, block) == entry:  # else this mount changed the file meanwhile
            shared.offer(entry, data, demanded, replaces=is_wrong)
        return _Fetched(data, Count.ORIGIN_OPENS)

    def _entry(self, node: int, block: range) -> Entry | None:
        """What the shared tier knows a block by. None if its bytes could yet change unnoticed."""
        tables = self._tables
        with tables.lock:
            if not self._shared or tables.has(node, RACY | DIRTY) or tables.writers[node]:
                return None
            attrs = tables.attrs(node)
            try:
                path = self._tree.path_of(node)
            except OSError:
                return None
        # A change time in the future is from a clock that runs ahead, and may be this very tick.
        if settling_s(attrs) or attrs.ctime_ns > time.time_ns():
            return None
        return self._shared.entry(path, attrs, block)

    def _lacking_entry(self, node: int, index: int) -> Entry | None:
        block = self._tables.block(index, self._tables.sizes[node])
        return self._entry(node, block) if block and not self.is_at_hand(node, index) else None

    def _settle(self, node: int) -> None:
        tables = self._tables
        # Right after a change, a second one could leave the timestamps alone. A fine clock is
        # waited out; under a coarse one the bytes are served, but only until the next check.
        delay_s = settling_s(tables.attrs(node))
        if delay_s > _LONGEST_SETTLING_S:
            self._editor.mark(node, RACY)
        elif delay_s:
            time.sleep(delay_s)

    def _load(self, node: int, block: range, demanded: bool) -> bytes:
        self._throttle.wait(len(block), demanded)
        return self._visit(node, block.start, len(block))

    def _visit(self, node: int, offset: int, size: int) -> bytes:
        """Open the origin's file, read `size` bytes if any, and prove that it is this version."""
        tables, origin = self._tables, self._origin
        opening = self.opening(node) if tables.sizes[node] > tables.block_bytes else Opening()

        def attempt() -> bytes:
            with opening.lock:
                file = opening.file = opening.file or self._open(node)
            try:
                if 0 < size < tables.sizes[node]:
                    # The kernel's own read-ahead would fetch part of the next block twice.
                    os.posix_fadvise(file.fd, 0, 0, os.POSIX_FADV_RANDOM)
                data = origin.read(file, size, offset) if size else b""
                if self._needs_acls and not offset:
                    self._note_xattrs(node, file)
                self._require_version(node, file)
            except _Mismatch:
                opening.file = None
                raise
            except OSError as error:
                opening.file = None
                if not tables.has(node, RETIRED):
                    self._handles.let_go(node)  # the retry opens it afresh
                raise _Mismatch if error.errno == errno.EISDIR else error from None
            if len(data) != size:
                raise _Mismatch
            return data

        return origin.retrying(attempt)

    def _open(self, node: int) -> Descriptor:
        if file := self._handles.readable(node):
            return file
        try:
            path = self._tree.path_of(node)
        except OSError:
            raise _Mismatch from None
        try:
            return self._origin.open(path, os.O_RDONLY)
        except OSError as error:
            if error.errno in ABSENT:
                raise _Mismatch from None
            raise

    def _require_version(self, node: int, file: Descriptor) -> None:
        attrs = self._origin.attrs(file)
        if not (
            self._versions.is_same_version(node, attrs) or self._was_just_unlinked(node, attrs)
        ):
            raise _Mismatch

    def _was_just_unlinked(self, node: int, attrs: Attrs) -> bool:
        """Losing its last name moves a file's ctime, but not the bytes that its holders see."""
        known = self._tables.attrs(node)
        return not attrs.nlink and known[:2] == attrs[:2] and known.mtime_ns == attrs.mtime_ns

    def _note_xattrs(self, node: int, file: Descriptor) -> None:
        """The kernel asks for a file's ACL before another user's first open. Be ready for that."""
        tables = self._tables

        def marks() -> tuple[Attrs, float]:
            """One of them moves with each `Editor.update`, as after an ACL is set."""
            return tables.attrs(node), tables.fresh_until[tables.node_entry[node]]

        before = marks()
        try:
            if os.listxattr(file.fd):
                return
        except OSError as error:
            if error.errno != errno.EOPNOTSUPP:
                return
        with tables.lock:
            if marks() == before:
                self._editor.mark(node, NO_XATTRS)
