"""Stays just in front of each plan's reader: renews what would expire, and has files fed to RAM.

This thread also drains the trail of reads. It ticks while somebody reads, and otherwise sleeps
until a server rings.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import time
from dataclasses import dataclass

import numpy as np

from cachefs import limits
from cachefs.cache.space import Space
from cachefs.cache.usage import Usage
from cachefs.fetch.blocks import Fetcher, Written
from cachefs.fetch.bottleneck import Bottleneck
from cachefs.fetch.bulk_load import BulkLoad
from cachefs.fetch.lookahead import READER_PAUSE_S, LookAhead
from cachefs.hits.hits import MOST_FED_BYTES
from cachefs.origin.workers import Task, Workers
from cachefs.plan.plan import ASKED, FOLLOWING, SEEN, Plan
from cachefs.state.board import EVENT_DTYPE, FEEDER_LANE
from cachefs.state.columns import BARS_OPEN, FED, QUEUED, Count, Flag
from cachefs.state.mount import MountState
from cachefs.state.tables import Stored
from cachefs.tree.tree import LEAST_TTL_S, Tree

_FIRST_TICK_S, _USUAL_TICK_S, _LONGEST_TICK_S = 0.01, 0.04, 0.15
_HEAD_START_S = 0.025
_IDLE_TICK_S = 5.0
_LEAD_S = 1.0
_LEAD_FILES = (256, 8192)
_MOST_LEAD_BYTES = 256 << 20
# Fed pages are charged to our cgroup, as are the store's pages that they were copied from, and the
# kernel drops from the half that was touched only once.
_LEAD_SHARE_OF_RAM = 1 / 6
_REFEED_S = 0.25
_DISTRUST_S = 600.0
_TICKS_PER_LEAD = 6
_PIPE_ENTRIES = 1024  # a write of at most PIPE_BUF is whole or not at all
_UNFED_ONE_IN = 32  # large files, since how much is read of one shows only if it is not fed
_NO_EVENTS = np.zeros(0, EVENT_DTYPE)


@dataclass
class _Speed:
    at: float
    predicted: int
    files_per_s: float = 0.0


class FeedQueue:
    def __init__(
        self,
        state: MountState,
        tree: Tree,
        fetcher: Fetcher,
        checks: Workers,
        space: Space,
        usage: Usage,
        lookahead: LookAhead,
        bottleneck: Bottleneck,
    ) -> None:
        self._tables, self._board, self._ttl_s = state.tables, state.board, state.config.ttl_s
        self._tree, self._checks, self._space, self._usage = tree, checks, space, usage
        self._fetcher, self._lookahead, self._bottleneck = fetcher, lookahead, bottleneck
        self._feeds = FEEDER_LANE in state.roles
        self._speeds: dict[Plan, _Speed] = {}
        self._renewing: set[int] = set()
        self._tick_s = _FIRST_TICK_S
        self._aged_at, self._refed_at = 0.0, -math.inf
        self._longest_tick_s = _USUAL_TICK_S
        self._slept_at = self._ram_doubted_until = 0.0
        self._dropped = 0
        self._lead_bytes = _MOST_LEAD_BYTES
        self._bulk_load = BulkLoad(state, self._queue)
        self._events: list[np.ndarray] = []
        usage.read_listeners.append(self._events)

    def tick(self) -> None:
        usage = self._usage
        is_aging = time.monotonic() - self._aged_at > 0.5
        if is_aging:
            self._fit_lead()
        with usage.lock:
            # First, so that the trail and the flag hold whatever led to each of these.
            dropped = self._board.total(Count.FED_BUT_DROPPED)
            usage.catch_up()
            now = time.monotonic()
            if is_aging:
                self._aged_at = now
                self._age(now)
                self._longest_tick_s = self._affordable_tick_s()
            events = np.concatenate([_NO_EVENTS, *self._events])
            self._events.clear()
            self._lookahead.habits.note(events)
            delays = usage.follower.delays()
            leads = self._leads(delays, now)
            self._notice_drops(dropped, leads, now)
            for plan, (start, stop) in leads.items():
                self._run_ahead(plan, start, stop, self._lead_bytes // len(leads))
            is_order_known = bool(leads) and usage.follower.stray_share < 0.5
        if self._feeds:
            self._bulk_load.step(events["node"][events["length"] == 0], is_order_known, now)
        if any(plan.fetched_to < len(plan) for plan in delays):
            self._lookahead.wake()
        self._bottleneck.sample(now)
        self._sleep(now)

    def _sleep(self, now: float) -> None:
        board, usage = self._board, self._usage
        if usage.read_at > self._slept_at or self._tick_s < _USUAL_TICK_S:
            self._slept_at = now
            board.trail_bell.wait(self._tick_s)
            self._tick_s = min(self._tick_s * 1.3, self._longest_tick_s)
            return
        board.flags[Flag.TRAIL_UNWATCHED] = 1
        read_at = usage.read_at
        usage.catch_up()
        if usage.read_at == read_at:
            recent = now - read_at < 2 * READER_PAUSE_S
            board.trail_bell.wait(0.2 if recent else _IDLE_TICK_S)
        if not board.flags[Flag.TRAIL_UNWATCHED]:
            # Nothing can get ahead of the first files, and trying takes a core away from them.
            self._tick_s = _FIRST_TICK_S
            time.sleep(_HEAD_START_S)

    def pending(self, plan: Plan) -> int:
        """See `LookAhead.pending`. Whoever asks has just read, so the window moves on at once."""
        self._usage.catch_up()
        self._lookahead.wake()
        return self._lookahead.pending(plan)

    def hurry(self) -> None:
        """A plan has come that its reader may be about to start on."""
        self._tick_s = _FIRST_TICK_S
        self._board.trail_bell.ring()

    def _age(self, now: float) -> None:
        usage = self._usage
        plans = usage.follower.plans
        if plans:
            file_bytes = usage.room.item_bytes(plans[-1:])
            # A plan is passed over once others have read a cacheful, or as much as it lists.
            patience = min(self._space.capacity_bytes // file_bytes, max(map(len, plans)))
            usage.follower.age(now, max(patience, 64))
        self._speeds = {plan: speed for plan, speed in self._speeds.items() if plan in plans}

    def _fit_lead(self) -> None:
        """It reads files, and so not under the lock."""
        if time.monotonic() - self._refed_at > 10:
            self._lead_bytes = min(self._lead_bytes + (1 << 20), _MOST_LEAD_BYTES)
        if self._feeds:
            room = int(limits.available_memory_bytes() * _LEAD_SHARE_OF_RAM)
            self._lead_bytes = min(self._lead_bytes, max(room, MOST_FED_BYTES))

    def _affordable_tick_s(self) -> float:
        """A tick costs about a millisecond, so tick slowly where every lead is long."""
        files_per_s = max((speed.files_per_s for speed in self._speeds.values()), default=0)
        if not self._usage.follower.plans and not self._bulk_load.is_loading:
            return _LONGEST_TICK_S
        if not files_per_s or self._lead_bytes < _MOST_LEAD_BYTES:
            return _USUAL_TICK_S
        files, window_bytes = self._usage.window(self._space.capacity_bytes)
        fed_files = self._lead_bytes * files / max(window_bytes, 1) / len(self._speeds)
        lead_s = min(min(files, fed_files, _LEAD_FILES[1]) / files_per_s, _LEAD_S, self._ttl_s / 4)
        return min(max(lead_s / _TICKS_PER_LEAD, _USUAL_TICK_S), _LONGEST_TICK_S)

    def _leads(self, delays: dict[Plan, int], now: float) -> dict[Plan, tuple[int, int]]:
        """The positions that will be read within the next moment, by plan."""
        leads, longest = {}, 0
        for plan in delays:
            if plan.state == FOLLOWING and now - plan.active_at < READER_PAUSE_S:
                lead = int(self._files_per_s(plan, now) * min(_LEAD_S, self._ttl_s / 4))
                lead = min(max(lead, _LEAD_FILES[0]), _LEAD_FILES[1])
                leads[plan], longest = (plan.rear, plan.front + lead), max(longest, lead)
        for plan, delay in delays.items():
            announced = plan.group is not None and now - plan.active_at < READER_PAUSE_S
            lead = max(longest, _LEAD_FILES[0] if announced else 0) - delay
            if plan.state != FOLLOWING and lead > 0:
                leads[plan] = 0, lead
        return leads

    def _files_per_s(self, plan: Plan, now: float) -> float:
        speed = self._speeds.setdefault(plan, _Speed(now, plan.predicted))
        if now - speed.at > 0.05:
            latest = max(plan.predicted - speed.predicted, 0) / (now - speed.at)
            speed.files_per_s = max(latest, 0.9 * speed.files_per_s)
            speed.at, speed.predicted = now, plan.predicted
        return speed.files_per_s

    def _notice_drops(self, dropped: int, leads: dict[Plan, tuple[int, int]], now: float) -> None:
        """The kernel has dropped fed pages: feed them again, and fewer if that keeps happening."""
        if self._board.flags[Flag.PAGES_DROPPED]:
            self._board.flags[Flag.PAGES_DROPPED] = 0
            self._ram_doubted_until = now + _DISTRUST_S
        if dropped != self._dropped and now - self._refed_at > _REFEED_S:
            if now - self._refed_at < 4 * _REFEED_S:
                self._lead_bytes = max(self._lead_bytes // 2, MOST_FED_BYTES)
            self._refed_at, self._tick_s = now, _FIRST_TICK_S
            for plan, (start, stop) in leads.items():
                plan.marks[start:stop] &= ~np.uint8(ASKED)
        self._dropped = dropped

    def _run_ahead(self, plan: Plan, start: int, stop: int, most_bytes: int) -> None:
        tables = self._tables
        positions = plan.unseen(start, stop)
        entries = plan.files[positions]
        nodes, fresh_s = tables.nodes_of(entries), tables.fresh_s(entries)
        how = tables.how_stored(nodes)
        stored = how >= Stored.START
        if self._ttl_s > LEAST_TTL_S:
            expiring = tables.are_expiring(entries, 10 * _LEAD_S) | tables.have(nodes, BARS_OPEN)
            expiring &= how != Stored.NOTHING
            if expiring.any():
                self._renew(list(dict.fromkeys(entries[expiring].tolist())))
        if not self._feeds:
            return
        # A part's file is open, and then only the reader's side can put pages into RAM safely.
        is_whole = plan.are_whole(positions)
        sizes = np.asarray(tables.sizes)[nodes] * is_whole
        within = is_whole & (np.cumsum(np.minimum(sizes, MOST_FED_BYTES)) <= most_bytes)
        due = within & stored & (fresh_s > 0) & (plan.marks[positions] & (ASKED | SEEN) == 0)
        for place in np.flatnonzero(due & (sizes > tables.block_bytes)).tolist():
            habit = self._lookahead.habits.of(plan, int(entries[place]))
            due[place] = bool(habit and habit.is_whole and (positions[place] + 1) % _UNFED_ONE_IN)
        positions, entries, nodes = positions[due], entries[due], nodes[due]
        fed = np.asarray(tables.fed)
        if time.monotonic() > self._ram_doubted_until:
            # A dataset that fits in RAM is still there from the last epoch. If not, a read says so.
            kept = fed[nodes] >= FED
            fed[nodes[kept]] = FED
            plan.marks[positions[kept]] |= ASKED
            positions, entries, nodes = positions[~kept], entries[~kept], nodes[~kept]
        fed[nodes] = QUEUED
        plan.marks[positions[: self._queue(entries)]] |= ASKED

    def _queue(self, entries: np.ndarray) -> int:
        """Returns how many the feeder has room for. If it is behind, the next tick tries again."""
        for first in range(0, len(entries), _PIPE_ENTRIES):
            try:
                os.write(self._board.feed_in, entries[first : first + _PIPE_ENTRIES].tobytes())
            except BlockingIOError:
                return first
        return len(entries)

    def _renew(self, entries: list[int]) -> None:
        since = time.monotonic()

        def renew(entry: int) -> None:
            with contextlib.suppress(OSError, Written):
                self._fetcher.prove(self._tree.check(entry, since))
            self._renewing.discard(entry)

        entries = [entry for entry in entries if entry not in self._renewing]
        self._renewing.update(entries)
        tasks: list[Task] = [functools.partial(renew, entry) for entry in entries]
        self._checks.submit(tasks, urgent=True)
