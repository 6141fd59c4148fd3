"""Brings blocks from the origin: each once, however many want it, and never of another version.

A block counts only if the *server* still gives the node's attributes after it was read. If it does
not, the name is checked: either the node is retired and the reader gets ESTALE, or the file has
changed in place and the fetch starts over. Any keeper thread may call.

With --shared, that tier is asked first. Its blocks count only if the origin's file still opens and
is this version, so it grants nothing that the origin would refuse.
"""

from __future__ import annotations

import copy
import errno
import functools
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from cachefs.attrs import Attrs
from cachefs.cache.blocks import BlockCache, Key
from cachefs.errors import changed_at_origin
from cachefs.origin.descriptor import Descriptor
from cachefs.origin.folder import ABSENT, Origin
from cachefs.origin.pace import Throttle
from cachefs.redis_tier.entry import Entry
from cachefs.redis_tier.parcel import Parcel
from cachefs.state.columns import DIRTY, NO_XATTRS, RACY, RETIRED, UNPROVEN, Count
from cachefs.state.mount import MountState
from cachefs.tree.handles import Handles
from cachefs.tree.name_locks import NameLocks
from cachefs.tree.tree import Tree
from cachefs.tree.versions import Versions, settling_s

if TYPE_CHECKING:
    from cachefs.redis_tier.tier import SharedTier

T = TypeVar("T")

_ATTEMPTS = 5
_SAMPLE_BYTES = 4096
_LONGEST_SETTLING_S = 0.03
_NOT_THIS_FILE = (errno.EISDIR, errno.ENOENT)


class Written(Exception):
    """The file is being written, here or at the origin, so only the origin can answer for it."""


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
        self._proofs = NameLocks()
        self._openings = weakref.WeakValueDictionary[int, Opening]()

    def is_at_hand(self, node: int, index: int) -> bool:
        """Stored, or about to be."""
        tables = self._tables
        key = tables.node_stamp[node], tables.node_data[node] + index
        return bool(key[0]) and self._cache.has(key) and not tables.has(node, UNPROVEN)

    def is_unsettled(self, node: int) -> bool:
        """Reads of it must go to the origin, and nothing of it can be stored."""
        return self._tables.has(node, DIRTY | UNPROVEN) or self._versions.is_restless(node)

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
            file = self._open_by_name(node)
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

    def prove(self, node: int) -> int:
        """Compare what was set aside with the origin's bytes. Returns how many that took."""
        if not self._tables.has(node, UNPROVEN):
            return 0
        with self._proofs.hold(node):
            return self._persist(node, lambda: self._compare(node))

    def _compare(self, node: int) -> int:
        tables, compared_bytes = self._tables, 0
        with tables.lock:
            if not tables.has(node, UNPROVEN):
                return 0
            self._versions.begin_proof(node)
            flights = [f for key, f in self._flights.items() if key[0] == tables.node_stamp[node]]
        for flight in flights:  # what they bring may predate the change
            with flight.landed:
                pass
        is_racy = self._is_racy(node)
        file = self._origin.retrying(lambda: self._open_by_name(node))
        differing: tuple[range, bytes] | None = None
        for block, data in self._cache.at_hand(node):
            self._throttle.wait(len(block), False)
            read = functools.partial(self._origin.reread, file, len(block), block.start)
            theirs = self._origin.retrying(read)
            compared_bytes += len(block)
            if theirs != data:
                differing = block, theirs
                break
        self._require_version(node, file)
        with tables.lock:
            if not self._versions.end_proof(node, not differing, is_racy):
                raise _Mismatch
            if not differing or len(differing[0]) != len(differing[1]) or self.is_unsettled(node):
                return compared_bytes
            key, block = self._locate(node, differing[0].start // tables.block_bytes)
        self._cache.offer(key, block.start, differing[1], False)
        return compared_bytes

    def _bring(
        self, node: int, index: int, demanded: bool, parcel: Parcel | None = None
    ) -> _Fetched | None:
        def attempt() -> _Fetched | None:
            self.prove(node)
            return self._fetch(node, *self._locate(node, index), demanded, parcel)

        return self._persist(node, attempt)

    def _persist(self, node: int, attempt: Callable[[], T]) -> T:
        tables = self._tables
        for _ in range(_ATTEMPTS):
            try:
                return attempt()
            except _Mismatch:
                pass
            if not tables.has(node, RETIRED | DIRTY):
                is_gone = not self._tree.recheck(tables.node_entry[node])
                if not tables.has(node, RETIRED):
                    self._handles.let_go(node)
                elif is_gone and not self._handles.readable(node):
                    raise changed_at_origin(errno.ENOENT)
            if tables.has(node, DIRTY) or self._versions.is_restless(node):
                raise Written
        raise changed_at_origin() if tables.has(node, RETIRED) else Written

    def _locate(self, node: int, index: int) -> tuple[Key, range]:
        tables = self._tables
        with tables.lock:
            block = tables.block(index, tables.sizes[node])
            if self.is_unsettled(node) or not block:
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
                if self._tables.has(node, UNPROVEN):
                    raise Written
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
        if self._is_racy(node):
            self._editor.mark(node, RACY)

    def _is_racy(self, node: int) -> bool:
        """Right after a change, a second one could leave the timestamps alone.

        A fine clock is waited out. Under a coarse one, bytes are served only until the next check.
        """
        delay_s = settling_s(self._tables.attrs(node))
        if 0 < delay_s <= _LONGEST_SETTLING_S:
            time.sleep(delay_s)
        return delay_s > _LONGEST_SETTLING_S

    def _load(self, node: int, block: range, demanded: bool) -> bytes:
        self._throttle.wait(len(block), demanded)
        return self._visit(node, block.start, len(block))

    def _visit(self, node: int, offset: int, size: int) -> bytes:
        """Open the origin's file, read `size` bytes if any, and prove that it is this version."""
        tables, origin = self._tables, self._origin
        opening = self.opening(node) if tables.sizes[node] > tables.block_bytes else Opening()

        def attempt() -> bytes:
            known = tables.attrs(node).version
            with opening.lock:
                file = opening.file = opening.file or self._open(node)
            try:
                if 0 < size < tables.sizes[node]:
                    # The kernel's own read-ahead would fetch part of the next block twice.
                    os.posix_fadvise(file.fd, 0, 0, os.POSIX_FADV_RANDOM)
                is_last = offset + size == tables.sizes[node]
                data = origin.read_exactly(file, size, offset, is_last) if size else b""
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
                raise _Mismatch if error.errno in _NOT_THIS_FILE else error from None
            if len(data) != size:
                if origin.traits.numbers_names and known == tables.attrs(node).version:
                    self._versions.supersede(node, is_rewritten=True)
                raise _Mismatch
            return data

        return origin.retrying(attempt)

    def _open(self, node: int) -> Descriptor:
        return self._handles.readable(node) or self._open_by_name(node)

    def _open_by_name(self, node: int) -> Descriptor:
        try:
            path = self._tree.path_of(node)
        except OSError:
            raise _Mismatch from None
        try:
            file = self._origin.open(path, os.O_RDONLY)
        except OSError as error:
            if error.errno in ABSENT:
                raise _Mismatch from None
            raise
        file.version = self._tables.attrs(node).version
        if file.user is not None:
            self._editor.admit(node, file.user)
        if self._origin.traits.numbers_names and not self._tables.has(node, UNPROVEN):
            self._require_same_bytes(node, file)
        return file

    def _require_same_bytes(self, node: int, file: Descriptor) -> None:
        """rclone opens the new file under the old one's attributes, until its own cache expires."""
        for block, data in itertools.islice(self._cache.at_hand(node), 1):
            sample = data[:_SAMPLE_BYTES]
            if self._origin.reread(file, len(sample), block.start) != sample:
                self._require_version(node, file)  # a change that shows is no such case
                self._versions.supersede(node, is_rewritten=True)
                raise _Mismatch

    def _require_version(self, node: int, file: Descriptor) -> None:
        tables = self._tables
        try:
            seen = self._origin.seen(file, ask_server=True)
        except OSError as error:
            raise _Mismatch if error.errno in (errno.ESTALE, *ABSENT) else error from None
        known, attrs = tables.attrs(node), seen.attrs
        if self._versions.is_replaced(node, seen) or node in self._versions.rewritten:
            raise _Mismatch
        # Losing its name moves a file's ctime, but not the bytes that its holders see.
        if tables.has(node, RETIRED) or not attrs.nlink:
            attrs = attrs._replace(ctime_ns=known.ctime_ns)
        if known.version != attrs.version:
            raise _Mismatch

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
