"""Opens and reads that the servers could not answer."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import time
from mmap import PAGESIZE

from cachefs.errors import changed_at_origin
from cachefs.fetch.blocks import Fetcher, Written
from cachefs.fetch.guesses import Guesses
from cachefs.fs.kernel_ahead import KernelAhead
from cachefs.origin.folder import TRANSIENT, Origin
from cachefs.origin.workers import Workers
from cachefs.state.columns import DIRTY, RETIRED, UNPROVEN, Count
from cachefs.state.invalidations import Invalidations
from cachefs.state.mount import MountState
from cachefs.tree.handles import Handles
from cachefs.tree.readers import Readers
from cachefs.tree.tree import Tree
from cachefs.tree.versions import Versions, settling_s

_MOST_PROVED_AT_OPEN_BYTES = 8 << 20
_TRUNCATION_POLL_S = 0.002


class Reading:
    def __init__(
        self,
        state: MountState,
        origin: Origin,
        tree: Tree,
        versions: Versions,
        readers: Readers,
        fetcher: Fetcher,
        handles: Handles,
        guesses: Guesses,
        kernel_ahead: KernelAhead,
        invalidations: Invalidations,
        workers: Workers,
    ) -> None:
        self._tables, self._editor, self._board = state.tables, state.editor, state.board
        self._origin, self._tree, self._versions, self._readers = origin, tree, versions, readers
        self._fetcher, self._handles, self._workers = fetcher, handles, workers
        self._guesses, self._kernel_ahead = guesses, kernel_ahead
        self._invalidations = invalidations
        self._proving: set[int] = set()
        self._immutable = state.config.ttl_s == math.inf

    def open(self, node: int) -> None:
        """Now is when ESTALE is harmless and ENOENT is expected, so now the origin is asked."""
        if not self._tables.open_count(node):
            self._readers.forget(node)
        self._editor.count_open(node, 1)
        try:
            if self._tables.has(node, RETIRED):
                raise changed_at_origin()
            self._board.count(self._prepare(node))
        except BaseException as error:
            self._editor.count_open(node, -1)
            if isinstance(error, FileNotFoundError):
                raise changed_at_origin() from None  # so that the kernel drops the name too
            raise

    def read(self, node: int, offset: int, size: int) -> bytes:
        """A short answer is the file's end, but a kernel that is just learning of a new size
        disregards that, and pads the answer with zeros up to the old one."""
        versions, data = self._versions, self._read(node, offset, size)
        while len(data) < size and versions.truncated_until.get(node, 0) > time.monotonic():
            time.sleep(_TRUNCATION_POLL_S)
            if versions.truncated_until.get(node, 0) <= time.monotonic():
                data = self._read(node, offset, size)
        if len(data) < size and node in versions.shrunk and self._invalidations.is_pending(node):
            raise changed_at_origin()
        self._readers.note_read(node, offset, data)
        return data

    def _read(self, node: int, offset: int, size: int) -> bytes:
        try:
            return self._read_blocks(node, offset, size)
        except Written:
            return self._read_through(node, offset, size)

    def _read_through(self, node: int, offset: int, size: int) -> bytes:
        tables, origin = self._tables, self._origin
        if node in self._versions.rewritten:
            raise changed_at_origin()
        self._prove_meanwhile(node)
        # Where a name is all that a file is known by, a new descriptor might be another file's.
        file = self._handles.readable(node, of_any_version=origin.traits.numbers_names)
        if file is None:
            file = self._handles.open_by_name(node, os.O_RDONLY)
            self._handles.hold(node, file)
        data = origin.retrying(functools.partial(origin.read, file, size, offset))
        self._board.count(Count.MISSED_BYTES, len(data))
        if len(data) < min(size, tables.sizes[node] - offset) and not tables.has(node, DIRTY):
            self._tree.recheck(self._tree.entry_of(node))
            raise changed_at_origin()  # the kernel asks again, knowing the new size by then
        return data

    def _prepare(self, node: int) -> Count:
        """Returns the tier that serves this open."""
        tables, fetcher = self._tables, self._fetcher
        is_large = tables.sizes[node] > tables.block_bytes
        try:
            was_proved = tables.sizes[node] <= _MOST_PROVED_AT_OPEN_BYTES and fetcher.prove(node)
            if fetcher.is_unsettled(node):
                raise Written
            if tables.is_stored(node):
                return Count.ORIGIN_OPENS if was_proved else Count.SSD_OPENS
            if tables.sizes[node] and not is_large and self._guesses.wants_whole():
                if settling_s(tables.attrs(node)):  # it may be replaced while that is waited out
                    self._handles.hold(node, self._handles.open_by_name(node, os.O_RDONLY))
                return fetcher.bring_for_open(node)
            if fetcher.is_at_hand(node):
                return Count.SSD_OPENS
            if is_large:
                self._kernel_ahead.lower()
            if not (self._immutable and tables.node_stamp[node]):
                self._handles.hold(node, fetcher.confirm(node))
            return fetcher.likely_tier(node)
        except Written:
            self._open_through(node)
        except OSError as error:
            partly_stored = (
                is_large and tables.stored_bytes[node] and not tables.has(node, UNPROVEN)
            )
            still_current = not tables.has(node, RETIRED)
            if not (error.errno in TRANSIENT and partly_stored and still_current):
                raise
        return Count.ORIGIN_OPENS

    def _open_through(self, node: int) -> None:
        file = self._handles.open_by_name(node, os.O_RDONLY)
        if not self._tables.has(node, DIRTY):  # those who have it open will read through this too
            self._tree.recheck(self._tree.entry_of(node))
            self._tree.entry_of(node)
        self._handles.hold(node, file)
        self._prove_meanwhile(node)

    def _prove_meanwhile(self, node: int) -> None:
        def prove() -> None:
            with contextlib.suppress(OSError, Written):
                self._fetcher.prove(node)
            self._proving.discard(node)

        if self._tables.has(node, UNPROVEN) and node not in self._proving:
            self._proving.add(node)
            self._workers.submit([prove], urgent=True)

    def _read_blocks(self, node: int, offset: int, size: int) -> bytes:
        length = self._tables.sizes[node]
        stop = min(offset + size, length)
        if self._fetcher.is_unsettled(node):
            raise Written
        if offset >= stop:
            return b""
        # Only O_DIRECT asks for less than pages, and it would leave slivers all over the store.
        pages = range(offset - offset % PAGESIZE, min(stop + -stop % PAGESIZE, length))
        try:
            self._guesses.before_read(node, pages)
            data = b"".join(self._fetcher.read(node, pages))
        except FileNotFoundError:
            raise changed_at_origin() from None
        return data[offset - pages.start : stop - pages.start]
