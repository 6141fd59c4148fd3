"""What is fetched for a reader beyond what it asked for, without a plan.

A small file comes whole at its open, and a scan is read ahead, as far as the `Allowance` goes.
Around a seek, the rest of the zone is filled in if the whole dataset seems to fit in the cache.
Any keeper thread may call.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections import Counter, deque

from cachefs.cache.blocks import BlockCache
from cachefs.cache.space import Space
from cachefs.fetch.blocks import Fetcher, Written
from cachefs.origin.folder import Origin
from cachefs.origin.workers import Task, Workers
from cachefs.plan.policy import PROBATION_SHARE
from cachefs.plan.scans import Allowance, Scans
from cachefs.state.columns import ASKED, Count
from cachefs.state.mount import MountState

_MOST_AHEAD_BYTES = 64 << 20
_TOLERATED_DEBT_BYTES = 8 << 20  # files that many workers have opened, and are about to read
_NEARLY_FULL_SHARE = 0.9
_SEEKS_BEFORE_FILLING = 16
_MOST_NEIGHBOURS = 256
_MOST_FILES = 1 << 16


class Guesses:
    def __init__(
        self,
        state: MountState,
        origin: Origin,
        fetcher: Fetcher,
        cache: BlockCache,
        space: Space,
        workers: Workers,
    ) -> None:
        self._tables, self._board = tables, board = state.tables, state.board
        self._origin = origin
        self._fetcher, self._cache, self._space, self._workers = fetcher, cache, space, workers
        self._is_shared = bool(state.config.shared_url)
        self._is_throttled = bool(state.config.max_bandwidth_bytes_per_s)
        self._allowance = Allowance(lambda: sum(map(board.total, ASKED.values())))
        self._charged_bytes = 0
        self._scans = Scans(lambda node: tables.open_count(node) != 0)
        self._ahead: dict[int, deque[range]] = {}  # by node, where one task takes them in order
        self._seeks: Counter[int] = Counter()  # by node
        self._sought_bytes = 0  # the size of those files
        self._folder_bytes: dict[int, float] = {}
        self._is_filling = False

    def wants_whole(self) -> bool:
        """Of a small file that is being opened. No, if others were not, and crowd the cache."""
        with self._tables.lock:
            if self._left_bytes() > -_TOLERATED_DEBT_BYTES:
                return True
        return self._space.live_bytes < self._space.capacity_bytes * _NEARLY_FULL_SHARE

    def before_read(self, node: int, read: range) -> None:
        """The reader is about to fetch whatever it lacks of these bytes."""
        tables, fetcher = self._tables, self._fetcher
        size = tables.sizes[node]
        if size <= tables.block_bytes or not self._cache.is_accepting:
            return
        room_bytes = min(_MOST_AHEAD_BYTES, int(self._space.capacity_bytes * 2 * PROBATION_SHARE))
        # Other machines can use only what was fetched in the same pieces, so in whole zones.
        ahead_from = tables.zone(read.stop - 1, size).stop if self._is_shared else 0
        with tables.lock:
            left_bytes = self._left_bytes()
            ahead = self._scans.missed(node, read, room_bytes, left_bytes, tables.block_bytes)
            lacking = fetcher.lacking(node, max(ahead.start, ahead_from), min(ahead.stop, size))
            self._allowance.spend(sum(map(len, lacking)))
            tasks = self._tasks(node, lacking)
            is_seek = self._scans.has_just_sought(node)
            missed = fetcher.lacking(node, read.start, read.stop)
        if tasks:
            self._workers.submit(tasks, urgent=True)
        zones = [tables.zone(span.start, size) for span in missed]
        for zone in zones if self._is_shared else ():
            if left_bytes > -_TOLERATED_DEBT_BYTES or fetcher.is_shared(node, zone):
                fetcher.bring(node, zone, demanded=True)
        if zones and is_seek and self._should_fill(node):
            self._workers.submit([functools.partial(self._fill, node, zones[0])], urgent=False)

    def _left_bytes(self) -> int:
        before, self._charged_bytes = self._charged_bytes, self._fetcher.demanded_bytes
        self._allowance.spend(self._charged_bytes - before)
        return self._allowance.left_bytes

    def _tasks(self, node: int, spans: list[range]) -> list[Task]:
        if not (spans and self._fetcher.reads_in_order):
            return [functools.partial(self._fetch_ahead, node, span) for span in spans]
        is_under_way = node in self._ahead
        self._ahead.setdefault(node, deque()).extend(spans)
        return [] if is_under_way else [functools.partial(self._fetch_in_order, node)]

    def _fetch_in_order(self, node: int) -> None:
        while True:
            with self._tables.lock:
                if not self._ahead[node]:
                    del self._ahead[node]
                    return
                span = self._ahead[node].popleft()
            self._fetch_ahead(node, span)

    def _fetch_ahead(self, node: int, span: range) -> int | None:
        with contextlib.suppress(OSError, Written):  # the reader will meet it
            if self._tables.open_count(node):
                return self._fetcher.bring(node, span) or None
        return None

    def _should_fill(self, node: int) -> bool:
        """One zone at a time, and only while no reader waits: then the origin has room to spare."""
        tables, fetcher = self._tables, self._fetcher
        with tables.lock:
            if node not in self._seeks:
                self._sought_bytes += tables.sizes[node]
                if len(self._seeks) >= _MOST_FILES:
                    return False
            self._seeks[node] += 1
            is_busy = self._is_filling or fetcher.waiting_readers or self._is_throttled
            if is_busy or fetcher.reads_in_order or self._seeks[node] < _SEEKS_BEFORE_FILLING:
                return False
            self._is_filling = self._fits(node)
            return self._is_filling

    def _fits(self, node: int) -> bool:
        """Along with the files beside it, and all others that were read in parts."""
        tables, capacity_bytes = self._tables, self._space.capacity_bytes * _NEARLY_FULL_SHARE
        folder_bytes = self._folder_bytes.get(tables.entry_parent[tables.node_entry[node]], 0)
        with_it = self._space.live_bytes + tables.sizes[node] - tables.stored_bytes[node]
        return max(with_it, folder_bytes, self._sought_bytes) <= capacity_bytes

    def _fill(self, node: int, zone: range) -> None:
        try:
            folder = self._tables.entry_parent[self._tables.node_entry[node]]
            if folder not in self._folder_bytes:
                self._folder_bytes[folder] = float("inf")
                self._folder_bytes[folder] = self._measure(folder)
            if self._fits(node):
                self._fetcher.bring(node, zone)
        except (OSError, Written):
            pass
        finally:
            self._is_filling = False

    def _measure(self, folder: int) -> float:
        opened = self._origin.open(self._tables.path(folder), os.O_RDONLY | os.O_DIRECTORY)
        with opened, os.scandir(opened.fd) as listing:
            items = list(itertools.islice(listing, _MOST_NEIGHBOURS))
            if len(items) == _MOST_NEIGHBOURS:
                return float("inf")
            self._board.count(Count.ORIGIN_CALLS, len(items))
            return sum(item.stat(follow_symlinks=False).st_size for item in items)
