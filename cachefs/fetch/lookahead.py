"""Runs ahead of each plan's reader, bringing files from the origin into the store.

Within the *window* a file is fetched whatever that pushes out. Beyond it, only into space that
this epoch has no use for, such as that of files already read, so running far ahead costs no
second fetch. As a plan nears its end, the window reaches into the plans that wait. Nothing is
fetched for a reader that has stopped.
"""

from __future__ import annotations

import stat
import threading
import time
from typing import TYPE_CHECKING

import numpy as np

from cachefs.origin.workers import Backlog
from cachefs.plan.plan import FOLLOWING, Plan
from cachefs.state.tables import DIRTY, RETIRED, Tables
from cachefs.tree.paths import Paths
from cachefs.tree.tree import LEAST_TTL_S

if TYPE_CHECKING:
    from cachefs.daemon.keeper import Core

READER_PAUSE_S = 2.0  # a reader that has been quiet for longer has stopped

_SCAN_POSITIONS = 4096
_BATCH_FILES = 64
_SPARE_RECOUNT_S = 0.05


def readiness(tables: Tables, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each entry: its node, how much longer it is fresh, and whether its start is stored."""
    nodes = np.asarray(tables.entry_node)[entries]
    usable = np.asarray(tables.node_flags)[nodes] & (RETIRED | DIRTY) == 0
    stamped = usable & (np.asarray(tables.node_stamp)[nodes] != 0)
    first = np.where(stamped, np.asarray(tables.node_data)[nodes], 0)
    stored = stamped & (
        (np.asarray(tables.block_segment)[first] != 0) | (np.asarray(tables.sizes)[nodes] == 0)
    )
    return nodes, np.asarray(tables.fresh_until)[entries] - time.monotonic(), stored


class LookAhead:
    def __init__(self, core: Core) -> None:
        self._core, self._tables = core, core.state.tables
        self._paths = Paths(core.state, core.origin, core.tree)
        self._ttl_s = core.state.config.ttl_s
        self._backlog = Backlog()
        self._wake = threading.Event()
        self._spare_bytes, self._recount_at = 0, 0.0

    @property
    def is_behind(self) -> bool:
        return self._backlog.count > 0

    def wake(self) -> None:
        self._wake.set()

    def advance(self) -> None:
        """The look-ahead thread's step: one batch for each plan, so that they share the origin."""
        core = self._core
        self._wake.clear()
        self._backlog.wait(2 * core.prefetcher.pace.limit)
        with core.usage.lock:
            delays = core.usage.follower.delays()
        files, window_bytes = core.usage.window(core.space.capacity_bytes) if delays else (0, 0)
        moved = False
        for plan, delay in delays.items():
            if self._is_wanted(plan) and core.cache.is_accepting:
                moved |= self._advance(plan, plan.front + files - delay, window_bytes)
        if not moved:
            self._spare_bytes = 0  # others may fill the cache before there is more to fetch
            self._wake.wait()

    def _is_wanted(self, plan: Plan) -> bool:
        if plan.state == FOLLOWING:
            return time.monotonic() - plan.active_at < READER_PAUSE_S
        return plan.is_live and not plan.paused

    def _advance(self, plan: Plan, window_end: int, window_bytes: int) -> bool:
        core, tables = self._core, self._tables
        prefetcher = core.prefetcher
        with core.usage.lock:
            cursor = plan.fetched_to
            start = max(cursor, plan.rear)
            stop = min(start + _SCAN_POSITIONS, len(plan))
            if plan.state != FOLLOWING:
                stop = min(stop, window_end)
            if start >= stop:
                return False
            positions = plan.unseen(start, stop)
            entries = plan.files[positions]
        nodes, fresh_s, stored = readiness(tables, entries)
        due = ~stored | (np.asarray(tables.sizes)[nodes] > tables.block_bytes)
        if self._ttl_s > LEAST_TTL_S:
            due |= fresh_s <= 0
        batch = prefetcher.batch_files if prefetcher.pace.has_arm else _BATCH_FILES
        positions, entries = positions[due], entries[due]
        if len(positions) > batch:
            stop, positions, entries = int(positions[batch]), positions[:batch], entries[:batch]
        if len(positions) and positions[-1] >= window_end and not stored.all():
            self._count_spare(plan)
            if start >= window_end and self._spare_bytes <= 0:
                return False

        resolved = prefetcher.each(lambda e: self._paths.resolve(e, None), entries.tolist(), True)
        chosen = []
        for position, entry in zip(positions.tolist(), resolved, strict=True):
            node = 0 if isinstance(entry, OSError) or entry <= 0 else tables.entry_node[entry]
            if not stat.S_ISREG(tables.modes[node]):
                continue
            if tables.node_entry[node] != plan.file_at[position]:
                with core.usage.lock:
                    plan.replace(position, tables.node_entry[node])
            if blocks := prefetcher.lacking(node, window_bytes // 2):
                cost = prefetcher.cost(node, blocks)
                if position >= window_end and cost > self._spare_bytes:
                    stop, self._spare_bytes = position, 0
                    break
                self._spare_bytes -= cost
                chosen.append((node, blocks))
        prefetcher.fetch(chosen, self._backlog, lambda: plan.is_live, lambda *_: None, urgent=True)
        with core.usage.lock:
            if plan.fetched_to == cursor:  # else the reader went back meanwhile
                plan.fetched_to = stop
        return stop > start

    def _count_spare(self, plan: Plan) -> None:
        """Counting costs a pass over all blocks, so it is done only now and then."""
        core, began = self._core, time.monotonic()
        if self._spare_bytes > 0 or began < self._recount_at:
            return
        capacity, unstored = core.space.capacity_bytes, core.prefetcher.unstored_bytes
        spare = capacity - core.space.live_bytes - unstored
        if spare < capacity // 16:
            running = [other for other in core.usage.follower.plans if other.state == FOLLOWING]
            horizon = max(other.remaining for other in [plan, *running])
            spare = core.usage.spare_bytes(capacity, horizon) - unstored
        worth_sorting = not core.prefetcher.pace.has_arm or spare > capacity // 16
        self._spare_bytes = spare if worth_sorting else 0
        self._recount_at = began + max(_SPARE_RECOUNT_S, 10 * (time.monotonic() - began))
