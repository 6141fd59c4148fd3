"""Checks and fetches many files at once, in the order and at the pace that suit the origin.

`warm`, `pin` and the rolling look-ahead each drive this from a thread of their own: check a batch,
choose from it in list order, and hand the choice to the crew while the next batch is checked.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from cachefs.cache.blocks import BlockCache
from cachefs.fetch.blocks import Fetcher, Opening, Written
from cachefs.origin.folder import Origin
from cachefs.origin.pace import Concurrency
from cachefs.origin.workers import Backlog, Task, Workers
from cachefs.redis_tier.parcel import Parcel
from cachefs.state.columns import UNPROVEN
from cachefs.state.health import Health
from cachefs.state.mount import MountState
from cachefs.store.record import plain_length
from cachefs.store.segments import disk_bytes

T = TypeVar("T")

# Told of each block fetched: its node, the bytes read, and the error if it failed.
Report = Callable[[int, int, Exception | None], None]

_QUEUED_TASKS = 1024
_CHECKS_AT_ONCE = 32  # even a disk gains from depth here: inodes are small and close together


class Unforeseen(OSError):
    """Stands for a check that ended in a bug, which has been logged."""


class Prefetcher:
    def __init__(
        self, state: MountState, origin: Origin, fetcher: Fetcher, cache: BlockCache, health: Health
    ) -> None:
        self._tables, self._origin, self._cache = state.tables, origin, cache
        self.pace = Concurrency()
        self.fetches = Workers("fetch", health, self.pace)
        self.checks = Workers("check", health, _CHECKS_AT_ONCE)
        self._lock = threading.Lock()
        self._booked_bytes = 0
        self._fetcher = fetcher

    @property
    def unstored_bytes(self) -> int:
        """Promised to the store, but not in it yet."""
        return self._booked_bytes + self._cache.waiting_bytes

    @property
    def batch_files(self) -> int:
        """Sorting pays in proportion to how densely a batch covers the disk."""
        return 1 << 16 if self.pace.has_arm else 256

    def each(
        self, check: Callable[[int], T], entries: Sequence[int], urgent: bool = False
    ) -> list[T | OSError]:
        """`check` of every entry, or the error that it raised, worked out in parallel."""
        results: list[T | OSError] = [Unforeseen()] * len(entries)
        order: Sequence[int] = range(len(entries))
        if self.pace.has_arm:  # a folder's inodes lie together
            order = sorted(order, key=lambda place: self._tables.entry_parent[entries[place]])

        def run(places: Sequence[int]) -> None:
            for place in places:
                try:
                    results[place] = check(entries[place])
                except OSError as error:
                    results[place] = error.with_traceback(None)

        backlog, step = Backlog(), min(max(len(entries) // _CHECKS_AT_ONCE, 1), 8)
        runs = (order[start : start + step] for start in range(0, len(entries), step))
        self.checks.submit([backlog.tracked(functools.partial(run, r)) for r in runs], urgent)
        backlog.wait()
        return results

    def prove(self, node: int) -> None:
        """Have what was set aside compared, so that it counts as cached again."""
        if self._tables.has(node, UNPROVEN):
            with contextlib.suppress(Written):
                self._fetcher.prove(node)

    def lacking(self, node: int, most_bytes: float = float("inf")) -> list[range]:
        """What is not at hand of the file's first zones, which hold at least `most_bytes`."""
        tables, size = self._tables, self._tables.sizes[node]
        if not size:
            return [] if tables.is_stored(node) else [range(0)]
        if most_bytes < size:
            size = tables.zone(int(max(most_bytes, 1)) - 1, size).stop
        return self._fetcher.lacking(node, 0, size)

    def lacking_in(self, node: int, start: int, stop: int) -> list[range]:
        """What is not at hand of the pages that hold these bytes, as the kernel reads pages."""
        start, stop = start - start % mmap.PAGESIZE, stop + -stop % mmap.PAGESIZE
        return self._fetcher.lacking(node, start, min(stop, self._tables.sizes[node]))

    def cost(self, node: int, spans: list[range]) -> int:
        """At most this much of the disk is needed for them."""
        return int(sum(map(disk_bytes, map(plain_length, map(len, spans)))))

    def fetch(
        self,
        files: list[tuple[int, list[range]]],
        backlog: Backlog,
        wanted: Callable[[], bool],
        report: Report,
        urgent: bool = False,
    ) -> None:
        """Queue these nodes' blocks. Each is skipped if no longer `wanted` when its turn comes."""
        if self.pace.may_have_arm and self._origin.tells_positions:
            position = functools.cache(self._position)  # a file may come with many parts
            files = sorted(files, key=lambda file: (position(file[0]), file[1][0].start))
        elif self.pace.may_have_arm or not urgent:  # on a busy machine a disk passes for a network
            files = sorted(files, key=lambda file: (self._tables.inodes[file[0]], file[1][0].start))
        tasks: list[Task] = []
        parcel = self._fetcher.new_parcel()
        for node, blocks in files:
            if len(tasks) >= _QUEUED_TASKS:  # a sorted batch is long, and a task costs a kilobyte
                self.fetches.submit(tasks, urgent)
                backlog.wait(_QUEUED_TASKS)
                tasks = []
            share = self.cost(node, blocks) // len(blocks)
            with self._lock:
                self._booked_bytes += share * len(blocks)
            opening = self._fetcher.opening(node) if len(blocks) > 1 else None
            fetch = functools.partial(self._fetch, node, opening, share, wanted, report)
            of_file: list[Task] = []
            for span in blocks:
                if parcel:
                    parcel = parcel.including(node, span.start // self._tables.block_bytes, share)
                of_file.append(functools.partial(fetch, span, parcel))
            if self._fetcher.reads_in_order:  # then only different files are fetched at once
                of_file = [functools.partial(_one_after_another, of_file)]
            tasks += map(backlog.tracked, of_file)
        self.fetches.submit(tasks, urgent)

    def _fetch(
        self,
        node: int,
        opening: Opening | None,  # only held, so that the queued blocks share one open
        booked: int,
        wanted: Callable[[], bool],
        report: Report,
        span: range,
        parcel: Parcel | None,
    ) -> int | None:
        size, failure = 0, None
        try:
            if not wanted():
                return None
            if self._tables.sizes[node]:
                size = self._fetcher.bring(node, span, parcel=parcel)
            else:
                self._fetcher.prove(node)
                self._fetcher.confirm(node)
        except (OSError, Written) as error:
            failure = error.with_traceback(None)
        finally:
            with self._lock:
                self._booked_bytes -= booked
        report(node, size, failure)
        return size or None

    def _position(self, node: int) -> tuple[int, int]:
        tables = self._tables
        on_disk = None
        if self._origin.tells_positions:  # the first answer may show that it does not
            with contextlib.suppress(OSError):
                on_disk = self._origin.position_on_disk(tables.path(tables.node_entry[node]))
        return on_disk or 0, tables.inodes[node]


def _one_after_another(tasks: list[Task]) -> int | None:
    return sum(task() or 0 for task in tasks) or None
