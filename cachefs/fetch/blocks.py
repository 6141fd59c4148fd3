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
import stat
import threading
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from cachefs.attrs import Attrs
from cachefs.cache.blocks import BlockCache, Fetched
from cachefs.errors import changed_at_origin
from cachefs.fetch.flights import Flight, Flights, Step
from cachefs.origin.descriptor import Descriptor
from cachefs.origin.downloads import REQUEST_BYTES, Downloads, is_object_store
from cachefs.origin.folder import ABSENT, Origin
from cachefs.origin.pace import Throttle
from cachefs.redis_tier.entry import Entry
from cachefs.redis_tier.parcel import Parcel
from cachefs.state.board import KEEPER_LANE, TrailWriter
from cachefs.state.columns import DIRTY, NO_XATTRS, RACY, RETIRED, UNPROVEN, Count
from cachefs.state.mount import MountState
from cachefs.store.record import Buffer
from cachefs.tree.handles import Handles
from cachefs.tree.name_locks import NameLocks
from cachefs.tree.tree import Tree
from cachefs.tree.versions import Versions, settling_s

if TYPE_CHECKING:
    from cachefs.redis_tier.tier import SharedTier

T = TypeVar("T")

_ATTEMPTS = 5
_SAMPLE_BYTES = 4096
_OPENS = {Count.MISSED_BYTES: Count.ORIGIN_OPENS, Count.SHARED_BYTES: Count.SHARED_OPENS}
_LONGEST_SETTLING_S = 0.03
_NOT_THIS_FILE = (errno.EISDIR, errno.ENOENT)


class Written(Exception):
    """The file is being written, here or at the origin, so only the origin can answer for it."""


class _Mismatch(Exception):
    pass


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
        self._flights = Flights(state, cache)
        self.lacking = self._flights.lacking
        self.reads_in_order = is_object_store(origin.root.fd)
        self._downloads = Downloads()
        self._trail, self._last_block = TrailWriter(state.board, KEEPER_LANE), 0
        self.demanded_bytes = 0  # fetched because a reader needed them
        self.waiting_readers = 0
        self._proofs = NameLocks()
        self._openings = weakref.WeakValueDictionary[int, Opening]()

    def is_at_hand(self, node: int) -> bool:
        """All of it is stored, or about to be."""
        tables, size = self._tables, self._tables.sizes[node]
        may_be = tables.stored_bytes[node] + self._cache.waiting_bytes >= size
        return bool(tables.node_stamp[node]) and may_be and not self.lacking(node, 0, size)

    def is_unsettled(self, node: int) -> bool:
        """Reads of it must go to the origin, and nothing of it can be stored."""
        return self._tables.has(node, DIRTY | UNPROVEN) or self._versions.is_restless(node)

    def read(self, node: int, span: range) -> list[Buffer]:
        """These bytes of the file, for a reader. Exactly those that are lacking are fetched."""

        def attempt() -> list[Buffer]:
            parts: list[Buffer] = []
            start, stamp = span.start, 0
            while start < span.stop:
                step = self._step(node, start, span.stop, to_store=False, stamp=stamp)
                if found := self._read_step(node, start, step):
                    stamp = step.key[0]
                    parts.append(found[0])
                    self._board.count(found[1], len(found[0]))
                    self._leave_trail(node, step.key[1])
                    start = step.stop
            return parts

        return self._persist(node, attempt)

    def bring(
        self, node: int, span: range, demanded: bool = False, parcel: Parcel | None = None
    ) -> int:
        """See that these bytes get stored. Returns how many had to be waited for."""
        return sum(len(fetched.data) for fetched in self._bring(node, span, demanded, parcel))

    def bring_for_open(self, node: int) -> Count:
        """See that a file of one zone gets stored. Returns the tier that had it."""
        fetched = self._bring(node, range(self._tables.sizes[node]), demanded=True)
        return _OPENS[fetched[0].tier] if fetched else Count.SSD_OPENS

    def likely_tier(self, node: int) -> Count:
        """Where a larger file will come from, going by the first zone that is not at hand."""
        if self._shared:
            zones = range(-(-self._tables.sizes[node] // self._tables.block_bytes))
            entries = (self._lacking_entry(node, zone) for zone in zones)
            if (entry := next(filter(None, entries), None)) and self._shared.has(entry):
                return Count.SHARED_OPENS
        return Count.ORIGIN_OPENS

    def is_shared(self, node: int, span: range) -> bool:
        return bool(self._shared and (entry := self._entry(node, span)) and self._shared.has(entry))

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
            flights = self._flights.of(tables.node_stamp[node])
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
            span = differing[0]
            if span.stop > tables.sizes[node]:
                return compared_bytes
            step = self._flights.step(node, span.start, span.stop, to_store=True)
        if step.flight and step.is_leading:  # what was read for the comparison need not be again
            try:
                if step.flight.span == span:
                    self._deliver(
                        step.flight, Fetched(span, differing[1], Count.MISSED_BYTES), False
                    )
            finally:
                self._flights.land(step.flight)
        return compared_bytes

    def _bring(
        self, node: int, span: range, demanded: bool, parcel: Parcel | None = None
    ) -> list[Fetched]:
        def attempt() -> list[Fetched]:
            self.prove(node)
            start, fetched = span.start, []
            while start < span.stop:
                step = self._step(node, start, span.stop, to_store=True)
                if step.flight:
                    fetched.append(
                        self._await(node, step.flight, step.is_leading, demanded, parcel)
                    )
                start = step.stop
            return fetched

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

    def _step(self, node: int, start: int, stop: int, to_store: bool, stamp: int = 0) -> Step:
        """Whoever is given a flight to lead must land it. `stamp`: of the parts that it has."""
        tables = self._tables
        with tables.lock:
            if stamp not in (0, tables.node_stamp[node]):
                raise _Mismatch
            # Whoever fetches ahead may have chosen it before its row was given back.
            is_dead = tables.has(node, RETIRED) and not tables.open_count(node)
            if is_dead or not stat.S_ISREG(tables.modes[node]):
                raise _Mismatch
            if self.is_unsettled(node) or stop > tables.sizes[node]:
                raise Written
            return self._flights.step(node, start, stop, to_store)

    def _read_step(self, node: int, start: int, step: Step) -> tuple[Buffer, Count] | None:
        """The bytes and their counter. None if they were evicted just now, or damaged."""
        if step.flight:
            fetched = self._await(node, step.flight, step.is_leading, demanded=True)
            return fetched.cut(start, step.stop), fetched.tier
        try:
            return self._cache.read(step.key, start, step.stop)
        except OSError:
            return self._load(node, range(start, step.stop), demanded=True), Count.MISSED_BYTES

    def _leave_trail(self, node: int, row: int) -> None:
        """As the servers do. A small file's open stands for the read of its first block."""
        tables = self._tables
        if tables.sizes[node] > tables.block_bytes or row != tables.node_data[node]:
            with tables.lock:
                if row != self._last_block:
                    self._last_block = row
                    self._trail.note(node, row, 0, 0)

    def _await(
        self, node: int, flight: Flight, leading: bool, demanded: bool, parcel: Parcel | None = None
    ) -> Fetched:
        began = time.monotonic()
        self.waiting_readers += demanded
        try:
            if leading:
                self._lead(node, flight, demanded, parcel)
            with flight.landed:
                if flight.fetched is None:
                    raise copy.copy(flight.error) if flight.error else _Mismatch
                return flight.fetched
        finally:
            if demanded:
                self.waiting_readers -= 1
                self._board.count(Count.ORIGIN_WAIT_US, int((time.monotonic() - began) * 1e6))

    def _lead(self, node: int, flight: Flight, demanded: bool, parcel: Parcel | None) -> None:
        try:
            self._settle(node)
            self.demanded_bytes += len(flight.span) * demanded
            fetched = self._obtain(node, flight.span, demanded, parcel)
            stamp, _ = next(iter(flight.blocks))
            if self._tables.node_stamp[node] == stamp:  # else a write overtook the fetch
                self._deliver(flight, fetched, demanded)
        except OSError as error:
            flight.error = error
        finally:
            self._flights.land(flight)

    def _deliver(self, flight: Flight, fetched: Fetched, demanded: bool) -> None:
        tier = fetched.tier if demanded else Count.SSD_BYTES
        for key, span in flight.blocks.items():
            self._cache.offer(key, Fetched(span, bytes(fetched.cut(span.start, span.stop)), tier))
        flight.fetched = fetched

    def _obtain(self, node: int, block: range, demanded: bool, parcel: Parcel | None) -> Fetched:
        shared = self._shared
        if not shared or not (entry := self._entry(node, block)):
            return Fetched(block, self._load(node, block, demanded), Count.MISSED_BYTES)
        is_wrong = shared.is_distrusted(self._tables.attrs(node))
        if not is_wrong:
            data, is_wrong = (parcel and parcel.take(shared, entry)) or shared.get(entry)
            if data is not None:
                self._visit(node, block.start, 0)
                return Fetched(block, data, Count.SHARED_BYTES)
        data = self._load(node, block, demanded)
        if self._entry(node, block) == entry:  # else this mount changed the file meanwhile
            shared.offer(entry, data, demanded, replaces=is_wrong)
        return Fetched(block, data, Count.MISSED_BYTES)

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

    def _lacking_entry(self, node: int, zone: int) -> Entry | None:
        span = self._tables.zone(zone * self._tables.block_bytes, self._tables.sizes[node])
        is_lacking = self.lacking(node, span.start, span.stop) == [span]
        return self._entry(node, span) if is_lacking else None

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
            known = tables.version(node)
            with opening.lock:
                file = opening.file = opening.file or self._open(node)
            try:
                data = self._read_origin(node, file, offset, size) if size else b""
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
                if origin.traits.numbers_names and known == tables.version(node):
                    self._versions.supersede(node, is_rewritten=True)
                raise _Mismatch
            return data

        return origin.retrying(attempt)

    def _read_origin(self, node: int, file: Descriptor, offset: int, size: int) -> bytes:
        is_last = offset + size == self._tables.sizes[node]
        read, stop = self._origin.read_exactly, offset + size
        if self.reads_in_order:
            with self._downloads.turn(file, offset, stop) as own:
                starts = range(offset, stop, REQUEST_BYTES)
                return b"".join(
                    read(own, min(REQUEST_BYTES, stop - at), at, is_last and at == starts[-1], True)
                    for at in starts
                )
        if offset or not is_last:
            # The kernel's own read-ahead would fetch what nobody asked for, or some bytes twice.
            os.posix_fadvise(file.fd, 0, 0, os.POSIX_FADV_RANDOM)
        return read(file, size, offset, is_last)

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
        file.version = self._tables.version(node)
        if file.user is not None:
            self._editor.admit(node, file.user)
        traits = self._origin.traits  # SMB has no ctime to tell two files of one size and mtime by
        if (traits.numbers_names or traits.is_smb) and not self._tables.has(node, UNPROVEN):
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
