"""Learns how much a plan's reader takes of the large files that it opens.

A decoder that wants one frame reads a video's head, its index and a little between them. So a few
files are watched from their open to their close, and what they show holds for the reader's other
files with the same suffix. The feed queue's thread tells of events; any thread may ask.
"""

from __future__ import annotations

import os
import statistics
import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cachefs.plan.follower import Follower
from cachefs.plan.plan import Plan
from cachefs.state.board import PAGE_SHIFT
from cachefs.state.tables import Tables

_WHOLE_SHARE = 0.8  # then fetching the rest costs the origin a quarter more at most
_STREAM_BYTES = 16 << 20  # from the start, after which a file counts as being read whole
_REMEMBERED_VISITS = 8
_MOST_VISITS, _MOST_KINDS, _MOST_RUNS = 8, 1024, 256
_STALE_S = 10.0
_FREE_SEEKS = 16  # in one file; further ones are samples of their own, which the plan does not name
_VIDEOS = frozenset(b".mp4 .m4v .mov .mkv .webm .avi .flv .mpg .mpeg .ts .mts .wmv .ogv".split())

_Kind = tuple[int, str | None, bytes]  # a plan's user and group, and a suffix


class Habit(NamedTuple):
    share: float  # of a file that is read
    head_bytes: int
    tail_bytes: int

    @property
    def is_whole(self) -> bool:
        return self.share >= _WHOLE_SHARE


@dataclass
class _Visit:
    plan: Plan
    kind: _Kind
    size: int
    seen_at: float
    runs: list[list[int]] = field(default_factory=list)  # in order, and apart
    seeks: int = 0
    is_judged: bool = False

    def add(self, start: int, stop: int) -> None:
        touching = [run for run in self.runs if run[0] <= stop and start <= run[1]]
        self.seeks += not any(run[1] == start for run in touching)
        if touching or len(self.runs) < _MOST_RUNS:
            start, stop = (
                min([start, *(r[0] for r in touching)]),
                max([stop, *(r[1] for r in touching)]),
            )
            self.runs = sorted([[start, stop], *(run for run in self.runs if run not in touching)])

    @property
    def head_bytes(self) -> int:
        return self.runs[0][1] if self.runs and not self.runs[0][0] else 0

    def habit(self) -> Habit:
        start, stop = self.runs[-1]
        share = sum(stop - start for start, stop in self.runs) / self.size
        return Habit(
            share, self.head_bytes, self.size - start if start and stop >= self.size else 0
        )


class Habits:
    def __init__(self, tables: Tables, follower: Follower) -> None:
        self._tables, self._follower = tables, follower
        self._visits: dict[int, _Visit] = {}  # by node
        self._seen: dict[_Kind, deque[Habit]] = {}
        self._habits: dict[_Kind, Habit] = {}

    def of(self, plan: Plan, entry: int) -> Habit | None:
        """None until one such file has been read."""
        return self._habits.get(self._kind(plan, entry))

    def is_video(self, entry: int) -> bool:
        return self._suffix(entry) in _VIDEOS

    def note(self, events: np.ndarray) -> None:
        """The opens and reads since the last call. Needs `usage.lock`."""
        tables, visits, now = self._tables, self._visits, time.monotonic()
        is_large = np.asarray(tables.sizes)[events["node"]] > tables.block_bytes
        opened = events["node"][is_large & (events["length"] == 0)]
        for node in opened[:_MOST_VISITS].tolist():
            if len(visits) < _MOST_VISITS and node not in visits:
                self._begin(node, now)
        for node, visit in list(visits.items()):
            reads = events[(events["node"] == node) & (events["length"] != 0)]
            if len(reads):
                self._go_on(visit, reads, now)
            elif visit.seen_at < now and not tables.open_count(node):
                del visits[node]
                # Where the reader is known to begin at the head, the page cache has hidden that.
                known = self._habits.get(visit.kind)
                if visit.head_bytes or (visit.runs and not (known and known.head_bytes)):
                    self._learn(visit, visit.habit())
            elif now - visit.seen_at > _STALE_S:
                del visits[node]

    def _begin(self, node: int, now: float) -> None:
        entry = self._tables.node_entry[node]
        listing = [plan for plan in self._follower.plans if plan.find(entry) >= 0]
        if plan := max(listing, key=lambda plan: plan.active_at, default=None):
            self._visits[node] = _Visit(
                plan, self._kind(plan, entry), self._tables.sizes[node], now
            )

    def _go_on(self, visit: _Visit, reads: np.ndarray, now: float) -> None:
        before, visit.seen_at = max(visit.seeks, _FREE_SEEKS), now
        for page, length in reads[["page", "length"]][:_MOST_RUNS].tolist():
            visit.add(page << PAGE_SHIFT, min((page << PAGE_SHIFT) + length, visit.size))
        if visit.seeks > before:
            self._follower.note_seeks(visit.plan, visit.seeks - before)
        if visit.head_bytes >= min(_STREAM_BYTES, visit.size * _WHOLE_SHARE):
            self._learn(visit, Habit(1.0, visit.head_bytes, 0))

    def _learn(self, visit: _Visit, habit: Habit) -> None:
        if visit.is_judged:
            return
        visit.is_judged, kind = True, visit.kind
        seen = self._seen.pop(kind, deque(maxlen=_REMEMBERED_VISITS))
        seen.append(habit)
        self._seen[kind], before = seen, self._habits.get(kind)
        shares, heads, tails = zip(*seen, strict=True)
        self._habits[kind] = usual = Habit(
            statistics.median_low(shares),
            statistics.median_low(heads),
            statistics.median_low(tails),
        )
        if not before or usual.is_whole != before.is_whole:
            for plan in self._follower.plans:
                if plan.shares_group(visit.plan):
                    plan.look_anew()
        if len(self._seen) > _MOST_KINDS:
            oldest = next(iter(self._seen))
            del self._seen[oldest], self._habits[oldest]

    def _kind(self, plan: Plan, entry: int) -> _Kind:
        return plan.uid, plan.group, self._suffix(entry)

    def _suffix(self, entry: int) -> bytes:
        """Not a shard's number, which would make each file a kind of its own."""
        suffix = os.path.splitext(self._tables.name(entry))[1].lower()
        return b"" if sum(byte in b"0123456789" for byte in suffix) > 1 else suffix
