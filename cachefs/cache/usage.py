"""Joins the trail of reads to the plans and the policy, and asks them about the tables.

Any keeper thread may call. `lock` guards the follower, its plans, the policy and the room, and may
be taken before `tables.lock` but never after. Feeding waits for it, so nothing done under it may
take longer in a larger cache: a ranking takes one *slice* of the blocks and lets go of the lock
while it gathers them, and a long plan is indexed by a thread of its own.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable

import numpy as np

from cachefs.plan.follower import Follower
from cachefs.plan.parts import Read, keys_of
from cachefs.plan.plan import Plan
from cachefs.plan.policy import Policy
from cachefs.plan.room import Room, Stock
from cachefs.state.board import PAGE_SHIFT, TrailReader
from cachefs.state.columns import BLOCKS, RETIRED
from cachefs.state.mount import MountState
from cachefs.store.segments import disk_bytes

_MOST_UNREAD_BATCHES = 1 << 14
_MOST_READ_EARLY = 1 << 14
_ASSUMED_FILE_BYTES = 1 << 20
_SLICE_BLOCKS = 1 << 15
_RUN_ROWS = 16  # slices take turns in runs of this many, which share their cache lines
_MOST_INDEXED_AT_ONCE = 1 << 19


class Usage:
    def __init__(
        self, state: MountState, note_opens: Callable[[np.ndarray, np.ndarray], None] | None
    ) -> None:
        """`note_opens` is told, under the lock, of each batch of opens and which were predicted."""
        self._note_opens = note_opens
        self._tables = state.tables
        self._trail = TrailReader(state.board)
        self._policy = Policy(state.tables.counts[BLOCKS])
        self.lock = threading.RLock()
        self.follower = Follower(self._reindex)
        self.room = Room(self.follower, self._policy, self._stock, self.mean_bytes, time.monotonic)
        self.listeners: list[list[np.ndarray]] = []  # each is handed every batch of opens
        self.read_listeners: list[list[np.ndarray]] = []  # and these, the reads of larger files too
        self.read_at = 0.0  # when anything was last read
        self.opened_bytes = 0
        self._stored_blocks = self._stored_bytes = 0
        self._turn = 0  # of the slices
        self._indexing: set[Plan] = set()
        self._read_early: set[int] = set()  # blocks that were read on their way to the store
        self._unread_claims = np.zeros(0, np.uint32)  # nodes: open and unread since `_claim`

    @property
    def lost_events(self) -> int:
        return self._trail.lost

    def catch_up(self) -> None:
        """Take in what has been read since the last call."""
        tables = self._tables
        with self.lock:
            events = self._trail.take()
            if not len(events):
                return
            self.read_at = now = time.monotonic()
            self._tell(self.read_listeners, events[events["block"] == 0])
            if self._has_parts:
                self._follow_reads(events[events["length"] != 0], now)
            events = events[events["length"] == 0]
            is_open = events["block"] == 0
            opens = events[is_open]
            self._tell(self.listeners, opens)
            nodes = opens["node"]
            entries = np.asarray(tables.node_entry)[nodes]
            predicted = np.full(len(events), self.follower.stray_share < 0.5)
            predicted[is_open] = self.follower.observe(entries.tolist(), opens["pid"].tolist(), now)
            self.room.note_opens(entries, opens["uid"], predicted[is_open])
            if self._note_opens:
                self._note_opens(opens, predicted[is_open])
            sizes = np.asarray(tables.sizes)[nodes]
            self.opened_bytes += int(sizes.sum())
            # A small file's open stands for its read, which the page cache may hide from us.
            small = (sizes <= tables.block_bytes) & (np.asarray(tables.node_stamp)[nodes] != 0)
            blocks = events["block"].copy()
            blocks[is_open] = np.where(small, np.asarray(tables.node_data)[nodes], 0)
            stored = np.asarray(tables.block_segment)[blocks] != 0
            self._policy.touch(blocks[stored], predicted[stored])
            large = nodes[predicted[is_open] & (sizes > tables.block_bytes)]
            if len(large) or len(self._unread_claims):
                self._claim(opened=large, read=events["node"][~is_open])
            if len(self._read_early) > _MOST_READ_EARLY:  # the store takes nothing
                self._read_early.clear()
            self._read_early.update(blocks[~stored & ~is_open].tolist())

    def forget(self, nodes: np.ndarray) -> None:
        """Their rows are about to go to other files, so events that are still unheard are lost."""
        with self.lock:
            self.catch_up()
            for listener in filter(None, (*self.listeners, *self.read_listeners)):
                events = np.concatenate(listener)
                listener[:] = [events[~np.isin(events["node"], nodes)]]
                self._trail.lost += len(events) - len(listener[0])

    def admit(self, blocks: np.ndarray, demanded: np.ndarray) -> None:
        with self.lock:
            early = self._read_early.intersection(blocks.tolist())
            self._read_early -= early
            read = blocks[demanded | np.isin(blocks, list(early))]
            self._policy.admit(blocks)
            self._policy.touch(read, np.zeros(len(read), bool))

    def victims(self, capacity_bytes: int, wanted_bytes: int, pins_too: bool) -> np.ndarray:
        """The next slice's part of `wanted_bytes`. Empty only if no slice has any to give."""
        for _ in range(self._slices):
            with self.lock:
                self.catch_up()
                blocks = self.room.victims(capacity_bytes, wanted_bytes, pins_too)
                self._turn += 1
            if len(blocks):
                break
        return blocks

    def note_stored(self, blocks: int, size_bytes: int) -> None:
        """That many more are stored, or fewer. Under `tables.lock`."""
        self._stored_blocks += blocks
        self._stored_bytes += size_bytes

    def window(self, capacity_bytes: int) -> tuple[int, int]:
        with self.lock:
            return self.room.window(capacity_bytes)

    def mean_bytes(self, entries: np.ndarray) -> int:
        nodes = np.asarray(self._tables.entry_node)[entries]
        sizes = np.asarray(self._tables.sizes)[nodes[nodes != 0]]
        return int(disk_bytes(int(sizes.mean()))) if len(sizes) else _ASSUMED_FILE_BYTES

    def stored_bytes(self, entries: np.ndarray) -> int:
        """What the store holds of these entries' files."""
        tables = self._tables
        wanted = np.zeros(len(tables.node_flags), bool)
        wanted[tables.nodes_of(entries)] = True
        columns, total = (tables.block_node, tables.block_segment, tables.block_length), 0
        for batch in tables.batches(BLOCKS):
            nodes, segments, lengths = (np.asarray(column)[batch] for column in columns)
            total += int(np.sum(disk_bytes(lengths[wanted[nodes] & (segments != 0)]), dtype=int))
        return total

    @property
    def _has_parts(self) -> bool:
        return any(plan.parts for plan in self.follower.plans)

    def _follow_reads(self, reads: np.ndarray, now: float) -> None:
        spans = np.stack([reads["page"].astype(np.uint64) << PAGE_SHIFT, reads["length"]], 1)
        starts, stops = keys_of(np.asarray(self._tables.node_entry)[reads["node"]], spans)
        seen = list(map(Read, starts.tolist(), stops.tolist()))
        self.follower.observe_reads(seen, reads["pid"].tolist(), now)

    def _keys(self, entries: np.ndarray, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts, sizes = self._tables.starts(blocks), np.asarray(self._tables.block_size)[blocks]
        return keys_of(entries, np.stack([starts.astype(np.uint64), sizes], 1))

    def _tell(self, listeners: list[list[np.ndarray]], events: np.ndarray) -> None:
        for listener in listeners:
            if len(listener) < _MOST_UNREAD_BATCHES:
                listener.append(events)
            else:
                self._trail.lost += len(events)

    def _claim(self, opened: np.ndarray, read: np.ndarray) -> None:
        """Keep large files that were opened in a plan's order, as they are read long after.

        Not anew for one that has only lain open since, or its claim would never lapse.
        """
        tables, unread = self._tables, self._unread_claims
        unread = unread[tables.are_open(unread) & ~np.isin(unread, read)]
        claimed = np.setdiff1d(opened, unread)
        for node in claimed.tolist():
            with tables.lock:
                rows = tables.blocks(node)
            self._policy.expect(rows)
        self._unread_claims = np.append(unread, claimed)

    def _reindex(self, plan: Plan) -> None:
        def run() -> None:
            try:
                while plan.index_is_stale():
                    plan.reindex()
            finally:
                self._indexing.discard(plan)

        if plan in self._indexing:
            return
        if len(plan) > _MOST_INDEXED_AT_ONCE:
            self._indexing.add(plan)
            with contextlib.suppress(RuntimeError):  # at the limit on threads
                return threading.Thread(target=run, name="plan-index", daemon=True).start()
        run()

    @property
    def _slices(self) -> int:
        return self._stored_blocks // _SLICE_BLOCKS + 1

    def _stock(self) -> Stock:
        plans = [plan for plan in self.follower.plans if plan.is_live and plan.sealed]
        has_parts = self._has_parts
        self.lock.release()
        try:
            return self._gather(plans, has_parts)
        finally:
            self.lock.acquire()

    def _gather(self, plans: list[Plan], has_parts: bool) -> Stock:
        tables, slices = self._tables, self._slices
        runs = np.asarray(tables.block_segment).reshape(-1, _RUN_ROWS)
        first, end = self._turn % slices, tables.counts[BLOCKS] // _RUN_ROWS + 1
        places = np.flatnonzero(runs[first:end:slices] != 0)
        blocks = (first + places // _RUN_ROWS * slices) * _RUN_ROWS + places % _RUN_ROWS
        nodes = np.asarray(tables.block_node)[blocks]
        entries = np.asarray(tables.node_entry)[nodes]
        order = np.argsort(entries, kind="stable")
        blocks, nodes, entries = blocks[order], nodes[order], entries[order]
        sizes = np.asarray(disk_bytes(np.asarray(tables.block_length)[blocks].astype(np.int64)))
        if slices > 1:
            sizes = (sizes * (self._stored_bytes / max(sizes.sum(), 1))).astype(np.int64)
        next_places = {plan: plan.next_places(entries) for plan in plans}
        is_open = tables.are_open(nodes)  # afterwards, or a file opened meanwhile would be neither
        return Stock(
            blocks=blocks,
            sizes=sizes,
            files=entries,
            pinned=tables.are_pinned(entries),
            dead=tables.have(nodes, RETIRED) & ~is_open,
            open_file=np.where(is_open, nodes, 0),
            thinning=slices,
            keys=self._keys(entries, blocks) if has_parts else None,
            next_places=next_places,
        )
