"""Runs ahead of each plan's reader, bringing files from the origin into the store.

Within the *window* a file is fetched whatever that pushes out. Beyond it, only into space that
this epoch has no use for, such as that of files already read, and only up to the plan's share, so
running far ahead costs no second fetch. As a plan nears its end, the window reaches into the plans
that wait. Nothing is fetched for a reader that has stopped.

Of a large file, as much is fetched as the reader's habit is to read. Parts of files are fetched
within the window only: neighbours share pages, and only the window keeps those.
"""

from __future__ import annotations

import contextlib
import functools
import stat
import threading
import time
from collections import deque
from collections.abc import Callable

import numpy as np

from cachefs.cache.blocks import BlockCache
from cachefs.cache.space import Space
from cachefs.cache.usage import Usage
from cachefs.fetch.habits import Habits
from cachefs.fetch.prefetch import Prefetcher
from cachefs.origin.caller import Caller
from cachefs.origin.workers import Backlog
from cachefs.plan.plan import FOLLOWING, Plan
from cachefs.state.mount import MountState
from cachefs.state.tables import Stored
from cachefs.tree.paths import MISSING, Paths
from cachefs.tree.tree import LEAST_TTL_S

READER_PAUSE_S = 2.0  # a reader that has been quiet for longer has stopped

_SCAN_POSITIONS = 4096
_BATCH_FILES = 64
_SPARE_RECOUNT_S = 0.05
_LEAST_ASKED_SHARE = 0.6  # of parts; a reader who finds more in RAM is cheaper to serve on demand


class LookAhead:
    def __init__(
        self,
        state: MountState,
        paths_for: Callable[[Caller], Paths],
        prefetcher: Prefetcher,
        cache: BlockCache,
        space: Space,
        usage: Usage,
    ) -> None:
        self._tables, self._paths_for, self._prefetcher = state.tables, paths_for, prefetcher
        self._paths: dict[Plan, Paths] = {}  # each resolves as the plan's user
        self._cache, self._space, self._usage = cache, space, usage
        self._ttl_s = state.config.ttl_s
        self.habits = Habits(state.tables, usage.follower)
        self._backlog = Backlog()
        self._queued: dict[Plan, deque[int]] = {}  # a position for each fetch that has yet to start
        self._wake = threading.Event()
        self._spare_bytes, self._recount_at = 0, 0.0
        self._allowed: dict[Plan, int] = {}  # how much of the spare room each may take

    @property
    def is_behind(self) -> bool:
        return self._backlog.count > 0

    def pending(self, plan: Plan) -> int:
        """How many of the plan's last positions it has yet to start on, and will do later."""
        if not self._cache.is_accepting or _is_mostly_in_ram(plan):
            return 0
        with contextlib.suppress(LookupError):
            return len(plan) - self._queued[plan][0]
        return len(plan) - plan.fetched_to

    def wake(self) -> None:
        self._wake.set()

    def advance(self) -> None:
        """The look-ahead thread's step: one batch for each plan, so that they share the origin."""
        self._wake.clear()
        self._backlog.wait(2 * self._prefetcher.pace.limit)
        with self._usage.lock:
            delays = self._usage.follower.delays()
        files, window_bytes = self._usage.window(self._space.capacity_bytes) if delays else (0, 0)
        self._paths = {
            p: self._paths.get(p) or self._paths_for(Caller(p.uid, 0, 0)) for p in delays
        }
        self._queued = {plan: self._queued.get(plan, deque()) for plan in delays}
        moved = False
        for plan, delay in delays.items():
            if self._is_wanted(plan) and self._cache.is_accepting:
                moved |= self._advance(plan, plan.front + files - delay, window_bytes)
        if not moved:
            self._spare_bytes = 0  # others may fill the cache before there is more to fetch
            self._wake.wait()

    def _is_wanted(self, plan: Plan) -> bool:
        if plan.state == FOLLOWING:
            is_read = time.monotonic() - plan.active_at < READER_PAUSE_S
            return is_read and not _is_mostly_in_ram(plan)
        return plan.is_live and not plan.paused

    def _advance(self, plan: Plan, window_end: int, window_bytes: int) -> bool:
        tables = self._tables
        prefetcher = self._prefetcher
        with self._usage.lock:
            cursor, revision = plan.fetched_to, plan.revision
            start = max(cursor, plan.rear)
            stop = min(start + _SCAN_POSITIONS, len(plan))
            if plan.state != FOLLOWING or plan.parts:
                stop = min(stop, window_end)
            if start >= stop:
                return False
            positions = plan.unseen(start, stop)
            entries = plan.files[positions]
        nodes = tables.nodes_of(entries)
        stored = tables.how_stored(nodes)
        due = stored != Stored.WHOLE
        if plan.parts:  # a part of a small file has yet to be made the whole of it
            is_small = np.asarray(tables.sizes)[nodes] <= tables.block_bytes
            due |= is_small & ~plan.are_whole(positions)
        if self._ttl_s > LEAST_TTL_S:
            due |= tables.fresh_s(entries) <= 0
        batch = prefetcher.batch_files if prefetcher.pace.has_arm else _BATCH_FILES
        positions, entries = positions[due], entries[due]
        if len(positions) > batch:
            stop, positions, entries = int(positions[batch]), positions[:batch], entries[:batch]
        if len(positions) and positions[-1] >= window_end and (stored < Stored.START).any():
            self._count_spare(plan)
            if start >= window_end and self._room_for(plan) <= 0:
                return False

        listed = list(dict.fromkeys(entries.tolist()))
        found = prefetcher.each(lambda entry: self._resolve(plan, entry), listed, True)
        resolved = map(dict(zip(listed, found, strict=True)).__getitem__, entries.tolist())
        chosen = []
        for position, entry in zip(positions.tolist(), resolved, strict=True):
            node = 0 if isinstance(entry, OSError) or entry <= 0 else tables.entry_node[entry]
            if not stat.S_ISREG(tables.modes[node]):
                continue
            part = plan.part(position)
            if part and tables.sizes[node] <= tables.block_bytes:
                part = None  # a small file is followed by its open, which fetches all of it
            if (tables.node_entry[node], part) != (plan.files[position], plan.part(position)):
                with self._usage.lock:
                    plan.replace(position, tables.node_entry[node], is_whole=not part)
            blocks = self._lacking(plan, node, part, window_bytes // 2, position < window_end)
            if blocks is None:
                stop = position
                break
            if blocks:
                cost = prefetcher.cost(node, blocks)
                if position >= window_end and cost > self._room_for(plan):
                    stop, self._allowed[plan] = position, 0
                    break
                self._spare_bytes -= cost
                self._allowed[plan] = self._allowed.get(plan, 0) - cost
                chosen.append((node, blocks))
                self._queued[plan].extend([position] * len(blocks))
        is_wanted = functools.partial(_start_fetch, plan, revision, self._queued[plan])
        prefetcher.fetch(chosen, self._backlog, is_wanted, lambda *_: None, urgent=True)
        with self._usage.lock:
            if (plan.fetched_to, plan.revision) == (cursor, revision):  # else it must look anew
                plan.fetched_to = stop
        return stop > start

    def _lacking(
        self, plan: Plan, node: int, part: range | None, most_bytes: int, is_in_window: bool
    ) -> list[range] | None:
        """What to fetch for one position. None if it is too early to tell."""
        tables, prefetcher = self._tables, self._prefetcher
        entry, size = tables.node_entry[node], tables.sizes[node]
        if part:
            return prefetcher.lacking_in(node, part.start, min(part.stop, part.start + most_bytes))
        if size <= tables.block_bytes:
            return prefetcher.lacking(node, most_bytes)
        habit = self.habits.of(plan, entry)
        if habit is None and not is_in_window:
            return None
        if habit is None and self.habits.is_video(entry):
            return []
        if habit is None or habit.is_whole:
            return prefetcher.lacking(node, most_bytes)
        head_bytes = min(habit.head_bytes, most_bytes)
        tail = max(size - min(habit.tail_bytes, most_bytes), head_bytes)
        head = prefetcher.lacking_in(node, 0, head_bytes)
        return head + prefetcher.lacking_in(node, tail, size) if tail < size else head

    def _resolve(self, plan: Plan, entry: int) -> int:
        paths = self._paths[plan]
        found = paths.resolve(entry, None)
        return found if found > 0 and paths.may_read(found) else MISSING

    def _room_for(self, plan: Plan) -> int:
        return min(self._spare_bytes, self._allowed.get(plan, 0))

    def _count_spare(self, plan: Plan) -> None:
        """Counting costs a pass over all blocks, so it is done only now and then."""
        began = time.monotonic()
        if self._room_for(plan) > 0 or began < self._recount_at:
            return
        with self._usage.lock:
            capacity, unstored = self._space.capacity_bytes, self._prefetcher.unstored_bytes
            free = capacity - self._space.live_bytes
            spare, self._allowed = self._usage.room.for_look_ahead(capacity, free, unstored)
        worth_sorting = not self._prefetcher.pace.has_arm or spare > capacity // 16
        self._spare_bytes = spare if worth_sorting else 0
        self._recount_at = began + max(_SPARE_RECOUNT_S, 10 * (time.monotonic() - began))


def _start_fetch(plan: Plan, revision: int, queued: deque[int]) -> bool:
    """False if it is no longer wanted."""
    queued.popleft()
    return plan.is_live and revision == plan.revision


def _is_mostly_in_ram(plan: Plan) -> bool:
    return bool(plan.parts and plan.parts.asked_share < _LEAST_ASKED_SHARE)
