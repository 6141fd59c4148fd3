"""Opens and reads that the servers could not answer, and reading ahead in large files."""

from __future__ import annotations

import contextlib
import functools
import math
import os

from cachefs.cache.blocks import BlockCache
from cachefs.cache.space import Space
from cachefs.errors import changed_at_origin
from cachefs.fetch.blocks import Fetcher, Written
from cachefs.origin.folder import TRANSIENT, Origin
from cachefs.origin.workers import Task, Workers
from cachefs.plan.policy import PROBATION_SHARE
from cachefs.plan.scans import Scans
from cachefs.state.board import KEEPER_LANE, TrailWriter
from cachefs.state.columns import DIRTY, RETIRED, Count
from cachefs.state.mount import MountState
from cachefs.tree.handles import Handles

_MOST_AHEAD_BYTES = 64 << 20


class Reading:
    def __init__(
        self,
        state: MountState,
        origin: Origin,
        fetcher: Fetcher,
        handles: Handles,
        cache: BlockCache,
        space: Space,
        workers: Workers,
    ) -> None:
        self._tables, self._board, self._origin = state.tables, state.board, origin
        self._fetcher, self._handles, self._workers = fetcher, handles, workers
        self._cache, self._space = cache, space
        self._editor = state.editor
        self._immutable = state.config.ttl_s == math.inf
        self._trail = TrailWriter(state.board, KEEPER_LANE)
        self._scans = Scans(lambda node: state.tables.open_count(node) != 0)
        self._queued: set[tuple[int, int]] = set()

    def open(self, node: int) -> None:
        """Now is when ESTALE is harmless and ENOENT is expected, so now the origin is asked."""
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
        tables = self._tables
        with contextlib.suppress(Written):
            if not tables.has(node, DIRTY):
                return self._read_blocks(node, offset, size)
        file = self._handles.readable(node)
        if file is None:
            file = self._handles.open_by_name(node, os.O_RDONLY)
            self._handles.hold(node, file)
        return self._origin.retrying(functools.partial(self._origin.read, file, size, offset))

    def _prepare(self, node: int) -> Count:
        """Returns the tier that serves this open."""
        tables, fetcher = self._tables, self._fetcher
        count = tables.block_count(tables.sizes[node])
        try:
            if tables.has(node, DIRTY):
                raise Written
            if count == 1:
                return fetcher.bring_for_open(node)
            if tables.node_stamp[node] and all(fetcher.is_at_hand(node, i) for i in range(count)):
                return Count.SSD_OPENS
            if not (self._immutable and tables.node_stamp[node]):
                self._handles.hold(node, fetcher.confirm(node))
            return fetcher.likely_tier(node)
        except Written:
            self._handles.hold(node, self._handles.open_by_name(node, os.O_RDONLY))
        except OSError as error:
            partly_stored = count > 1 and any(fetcher.is_at_hand(node, i) for i in range(count))
            still_current = not tables.has(node, RETIRED)
            if not (error.errno in TRANSIENT and partly_stored and still_current):
                raise
        return Count.ORIGIN_OPENS

    def _read_blocks(self, node: int, offset: int, size: int) -> bytes:
        tables, parts = self._tables, []
        length, block_bytes = tables.sizes[node], tables.block_bytes
        stop = min(offset + size, length)
        while offset < stop:
            index = offset // block_bytes
            end = min(stop, (index + 1) * block_bytes)
            if length > block_bytes:
                self._read_ahead(node, index, offset == index * block_bytes)
            try:
                parts.append(self._fetcher.read(node, index, offset, end))
            except FileNotFoundError:
                raise changed_at_origin() from None
            if len(parts[-1]) != end - offset:
                raise Written
            offset = end
        return b"".join(parts)

    def _read_ahead(self, node: int, index: int, at_its_start: bool) -> None:
        tables = self._tables
        room_bytes = min(_MOST_AHEAD_BYTES, int(self._space.capacity_bytes * 2 * PROBATION_SHARE))
        room = room_bytes // tables.block_bytes if self._cache.is_accepting else 0
        with tables.lock:
            if index < len(rows := tables.blocks(node)):
                self._trail.note(node, rows[index], 0, 0)
            ahead = self._scans.missed(node, index, at_its_start, room)
            wanted = [
                (node, later)
                for later in range(ahead.start, min(ahead.stop, len(rows)))
                if (node, later) not in self._queued and not self._fetcher.is_at_hand(node, later)
            ]
            self._queued.update(wanted)
        tasks: list[Task] = [functools.partial(self._fetch_ahead, *block) for block in wanted]
        self._workers.submit(tasks, urgent=True)

    def _fetch_ahead(self, node: int, index: int) -> int | None:
        try:
            if self._tables.open_count(node):
                return self._fetcher.bring(node, index) or None
        except (OSError, Written):
            pass  # the reader will meet it
        finally:
            self._queued.discard((node, index))
        return None
