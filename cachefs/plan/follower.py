"""Follows readers through plans, from nothing but who opened what.

Two epochs' plans list the same files, and a loader's workers run far out of order, so a file's
position says little. But each *thread* moves through its own plan in small forward steps, and
through any other at random. A thread that takes a few such steps is locked to that plan, and a
plan's place is the span of the threads locked to it. Nothing here only ever moves forward, so a
wrong guess, a restart or a repeated epoch heals within a few opens. The caller serialises calls.

A plan's parts of files are followed in the same way, by reads in place of opens.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from cachefs.plan.parts import Read
from cachefs.plan.plan import DONE, DORMANT, FOLLOWING, SEEN, WAITING, Plan

_EVEN_STEPS_TO_LOCK, _UNEVEN_STEPS_TO_LOCK = 2, 6
_OPENS_TO_SUPERSEDE = 8  # dropping a plan cannot be undone, so it takes more proof than a lock
_REOPEN_POSITIONS = 4  # some decoders open a file twice
_PATIENCE_OPENS = 64  # a thread that fits no plan for this long is only sampled
_OPENS_TO_JOIN = 64
_READER_TIMEOUT_S = 2.0
_DORMANT_AFTER_S = 3600.0
_BETWEEN_EPOCHS_S = 600.0
_MOST_PLANS = 256
_MOST_IDLE_PLANS, _MOST_IDLE_POSITIONS = 32, 4_000_000
_OVERLAP_SAMPLE = 32
_OVERTAKEN_PATIENCE_SHARE = 1 / 8


@dataclass(slots=True)
class _Reader:
    plan: Plan | None = None
    position: int = 0
    step: int = 1
    seen_at: float = 0.0
    unplaced: int = 0
    trails: dict[Plan, list[int]] = field(default_factory=dict)


class Follower:
    def __init__(self, reindex: Callable[[Plan], None] = Plan.reindex) -> None:
        """`reindex` may return before it has finished."""
        self._reindex = reindex
        self.plans: list[Plan] = []  # oldest first
        self._opens = self._strays = 0  # all opens; those that no plan predicted
        self.recent_opens = self.recent_predicted = 0.0  # since the newest plan, fading
        self.recent_seeks = 0.0  # likewise: in open files, which a plan names only as a whole
        self._lately_opens = self._lately_predicted = 0.0  # the same, whatever came and went
        self._numbers = itertools.count(1)
        self._readers: dict[int, _Reader] = {}
        self._latest = _Reader()
        self._first_files: set[int] = set()  # of the plans that wait
        self._predecessors: dict[Plan, list[Plan]] = {}

    @property
    def stray_share(self) -> float:
        """Of recent opens, those that no plan predicted."""
        return 1 - self.recent_predicted / self.recent_opens if self.recent_opens else 0.0

    @property
    def predicted_share(self) -> float | None:
        """Of the last few hundred opens, even if their plans have ended; None before any."""
        return self._lately_predicted / self._lately_opens if self._lately_opens else None

    def take_number(self) -> int:
        """For a new plan. Any thread may call, at any time."""
        return next(self._numbers)

    def restore(self, plans: list[Plan], now: float) -> None:
        """Those of an earlier keeper, before any other."""
        self._numbers = itertools.count(max((plan.number for plan in plans), default=0) + 1)
        for plan in plans:
            self.add(plan, now)

    def add(self, plan: Plan, now: float) -> None:
        self.plans.append(plan)
        self._note_activity(plan, now)
        self.recent_opens = self.recent_predicted = self.recent_seeks = 0.0
        self._renew_patience()
        if len(self.plans) > _MOST_PLANS:
            self.remove(min(self.plans, key=lambda other: other.active_at))

    def seal(self, plan: Plan) -> None:
        """The plan is complete. It takes the place of an earlier one with the same order."""
        plan.sealed = True
        self._reindex(plan)
        self._recall_company(plan, plan.active_at)
        for other in list(self.plans):
            twin = other is not plan and other.sealed and other.shares_group(plan)
            if twin and other.state != FOLLOWING and other.has_order_of(plan):
                self.remove(other)
        if not len(plan):
            self.remove(plan)

    def remove(self, plan: Plan) -> None:
        if plan in self.plans:
            self.plans.remove(plan)
        plan.state = DONE
        self._unlock_readers(plan)
        self._predecessors.pop(plan, None)
        for earlier in self._predecessors.values():
            if plan in earlier:
                earlier.remove(plan)
        for reader in self._readers.values():
            reader.trails.pop(plan, None)

    def renew_indexes(self) -> None:
        for plan in self.plans:
            if plan.index_is_stale():
                self._reindex(plan)

    def observe(self, files: list[int], threads: list[int], now: float) -> list[bool]:
        """Take opens in their order. Returns, for each, whether a plan predicted it."""
        self.renew_indexes()
        self._first_files = {p.item_at[0] for p in self.plans if p.state == WAITING and len(p)}
        verdicts = []
        for file, thread in zip(files, threads, strict=True) if self.plans else ():
            reader = self._readers.get(thread)
            if reader is None:  # a new worker, or a process for each file, goes on from the last
                last = self._latest
                reader = _Reader(last.plan, last.position, last.step, now, last.unplaced)
                reader.trails = dict(last.trails)
                self._readers[thread] = reader
            reader.seen_at, self._latest = now, reader
            verdicts.append(self._goes_on(reader, file) or self._search(reader, file))
        self._count(len(files), sum(verdicts), now)
        return verdicts or [False] * len(files)

    def observe_reads(self, reads: list[Read], threads: list[int], now: float) -> None:
        """Take reads of large files in their order. Only those of files with parts count."""
        self.renew_indexes()
        listed = [plan.parts.files for plan in self.plans if plan.parts]
        verdicts = []
        for read, thread in zip(reads, threads, strict=True):
            if not any(read.file in files for files in listed):
                continue
            reader = self._readers.setdefault(~thread, _Reader())  # its opens may be another plan's
            reader.seen_at, plan = now, reader.plan
            goes_on = plan and self._goes_on(reader, plan.item_of(read, reader.position))
            verdicts.append(goes_on or self._search(reader, read))
            if verdicts[-1] and reader.plan and reader.plan.parts:
                reader.plan.parts.note_asked(read)
        if verdicts:
            self._count(len(verdicts), sum(verdicts), now)

    def note_seeks(self, plan: Plan, count: int) -> None:
        """Foreseeing a file's open is no merit if samples are then taken from all over it."""
        plan.opens += count
        self.recent_seeks += count
        self._lately_opens += count

    def age(self, now: float, patience: int) -> None:
        """Let go of plans that nobody reads: other files were opened `patience` times instead.

        Erring is cheap, as a dormant plan wakes within three opens.
        """
        latest = max((plan.active_at for plan in self.plans), default=now)
        ignored = self.stray_share > 0.8
        running = [plan for plan in self.plans if plan.state == FOLLOWING]
        # By plan, for how many opens the next epoch has been read.
        overtaken = {old: plan.predicted for plan in running for old in self.predecessors(plan)}
        for plan in [plan for plan in self.plans if plan.is_live]:
            following = plan.state == FOLLOWING
            quiet = now - plan.active_at > _READER_TIMEOUT_S
            at_end = plan.front >= len(plan) - plan.reach // 2 and plan.rear >= len(plan) * 0.9
            instead = min(overtaken.get(plan, 0), self._opens - plan.opens_at_activity)
            missed_at = plan.opens_at_activity if following else plan.opens_at_missed_turn
            if following and quiet and at_end and plan.sealed:
                self._finish(plan)  # a loader may drop its last batch
            elif (
                (ignored and self._strays - plan.strays_at_activity > patience)
                or (quiet and instead > patience * _OVERTAKEN_PATIENCE_SHARE)
                or (quiet and missed_at is not None and self._opens - missed_at > patience)
                or now - (plan.active_at if following else latest) > _DORMANT_AFTER_S
            ):
                plan.state = DORMANT
        idle = sorted((plan for plan in self.plans if not plan.is_live), key=lambda p: p.active_at)
        while len(idle) > _MOST_IDLE_PLANS or sum(map(len, idle[:-1])) > _MOST_IDLE_POSITIONS:
            self.remove(idle.pop(0))

    def delays(self) -> dict[Plan, int]:
        """For each live plan, how many opens will pass before its reader starts on it."""
        delays = {plan: 0 for plan in self.plans if plan.state == FOLLOWING}
        running = max((plan.remaining for plan in delays), default=0)
        for plan in self.plans:
            if plan.state == WAITING:
                earlier = self.predecessors(plan)
                ends = (delays.get(other, 0) + other.remaining for other in earlier)
                # A reader that has only now told its order, such as a worker, starts beside them.
                is_new = self._opens - plan.opens_at_activity < _OPENS_TO_JOIN
                joins = is_new and plan.group is not None and not earlier
                delays[plan] = 0 if joins else max(running, max(ends, default=0))
        return delays

    def predecessors(self, plan: Plan) -> list[Plan]:
        """The older live plans to which this one is the next epoch, rather than a neighbour."""
        earlier = self._predecessors.get(plan)
        if earlier is None:
            older = [other for other in self.plans if other.is_live and other.number < plan.number]
            earlier = _continued_by(plan, older)
            if all(each.sealed and not each.index_is_stale() for each in [plan, *older]):
                self._predecessors[plan] = earlier
        return [other for other in earlier if other.is_live]

    def next_use(
        self, files: np.ndarray, places_in: Callable[[Plan], np.ndarray] | None = None
    ) -> np.ndarray:
        """For ascending files, about how many opens away each one's next use is, or infinity.

        `places_in` gives a plan's `next_places` of them, perhaps as they were a moment ago.
        """
        self.renew_indexes()
        distance = np.full(len(files), np.inf, np.float32)
        for plan, delay in self.delays().items():
            places = places_in(plan) if places_in else plan.next_places(files)
            away = np.maximum(places - plan.rear, 0) + delay
            np.minimum(distance, away, out=distance, where=places >= 0)
        return distance

    def next_use_of_parts(self, starts: np.ndarray, stops: np.ndarray, window: int) -> np.ndarray:
        """As `next_use`, for the blocks between these keys."""
        distance = np.full(len(starts), np.inf)
        for plan, delay in self.delays().items():
            if plan.parts:
                # A long part is still being read after its first read has been seen.
                in_hand = [each.position for each in self._readers.values() if each.plan is plan]
                is_due = functools.partial(_are_due, plan, in_hand)
                positions = plan.parts.first_in(starts, stops, is_due, plan.front + window - delay)
                np.minimum(distance, np.maximum(positions - plan.rear, 0) + delay, out=distance)
        return distance

    def reopen(self, distance: float, window: int) -> None:
        """Files whose next use is `distance` or more away were evicted, so look ahead there anew.

        Not within the window, or one that does not fit would be fetched round and round.
        """
        for plan, delay in self.delays().items():
            safe = max(plan.rear + distance, plan.front + window) - delay
            plan.fetched_to = int(min(plan.fetched_to, max(safe, 0)))

    def reader_count(self) -> int:
        plans = (reader.plan for reader in self._readers.values())
        return sum(plan is not None and plan.state == FOLLOWING for plan in plans)

    def _count(self, opens: int, predicted: int, now: float) -> None:
        fade = 0.998**opens
        self._opens += opens
        self._strays += opens - predicted
        self.recent_opens = self.recent_opens * fade + opens
        self.recent_predicted = self.recent_predicted * fade + predicted
        self.recent_seeks *= fade
        self._lately_opens = self._lately_opens * fade + opens
        self._lately_predicted = self._lately_predicted * fade + predicted
        self._place_plans(now)

    def _goes_on(self, reader: _Reader, file: int) -> bool:
        plan = reader.plan
        if plan is None:
            return False
        position = reader.position + reader.step
        if position >= len(plan.item_at) or plan.item_at[position] != file:
            position = plan.find(file, max(reader.position - _REOPEN_POSITIONS, 0))
            if 0 <= position <= reader.position and plan.mark_at[position] & SEEN:
                position = plan.find(file, reader.position + 1)
                if not 0 < position - reader.position <= _REOPEN_POSITIONS:
                    return True
            if 0 < position - reader.position <= plan.reach:
                reader.step = position - reader.position
            else:  # the next batch lies among the other workers'
                unseen = (p for p in plan.positions(file) if not plan.mark_at[p] & SEEN)
                position = next((p for p in unseen if p >= plan.rear - plan.reach), -1)
                if not 0 <= position <= plan.front + plan.reach:
                    if plan.find(file) >= 0:  # other files, such as labels, prove nothing
                        reader.plan = None
                    return False
        reader.position = position
        plan.mark_at[position] |= SEEN
        plan.opens += 1
        plan.predicted += 1
        return True

    def _search(self, reader: _Reader, seen: int | Read) -> bool:
        reader.unplaced += 1
        sampled = reader.unplaced < _PATIENCE_OPENS or reader.unplaced % _PATIENCE_OPENS < 8
        if not sampled and reader.plan is None and seen not in self._first_files:
            return False
        listed = []
        for plan in sorted(self.plans, key=lambda plan: not plan.is_live):
            trail = reader.trails.get(plan, [])
            if isinstance(seen, Read):
                trail = _extended(
                    plan, trail, plan.item_of(seen, trail[-1] if trail else plan.rear)
                )
            else:
                trail = _extended(plan, trail, seen)
            if trail:
                reader.trails[plan] = trail
                if _convinces(plan, trail):
                    self._lock(reader, plan, trail)
                    return True
                listed.append(plan)
        # Blame the plans under way, or else every one that could have been meant.
        for plan in [plan for plan in listed if plan.state == FOLLOWING] or listed:
            plan.opens += 1
        return False

    def _lock(self, reader: _Reader, plan: Plan, trail: list[int]) -> None:
        if plan.mark_at[trail[-1]] & SEEN:
            plan.rewind(trail[0])
            self._unlock_readers(plan)
        if plan.state == WAITING:
            plan.opens = plan.predicted = 0  # it was not this plan's turn before
            self._recall_company(plan, reader.seen_at)
        plan.marks[trail] |= SEEN
        plan.predicted += len(trail)
        plan.opens = max(plan.opens + 1, plan.predicted)
        if plan.state != FOLLOWING:
            if plan.parts:
                plan.parts.start_over(trail[0])
            plan.fetched_to = 0  # what was stored back then may be gone
            self._renew_patience()
            for other in self.plans:
                other.paused &= other is not plan and plan not in self.predecessors(other)
        plan.state = FOLLOWING
        reader.plan, reader.position, reader.step, reader.unplaced = plan, trail[-1], 1, 0
        reader.trails = {}

    def _recall_company(self, plan: Plan, now: float) -> None:
        """From recent epochs of the same files that were read for long enough to tell."""
        lately = [
            other
            for other in self.plans
            if other.number < plan.number
            and 2 * other.rear >= len(other) > 0
            and now - other.active_at < _BETWEEN_EPOCHS_S
        ]
        if len(plan) and (earlier := _continued_by(plan, lately)):
            counts = (other.company * min(len(other) / len(plan), 1) for other in earlier)
            plan.company_before = max(1, *counts)  # a straggler saw few of the others

    def _renew_patience(self) -> None:
        """An epoch is about to start, so threads that fitted no plan may well fit one now."""
        for reader in (self._latest, *self._readers.values()):
            reader.unplaced = 0

    def _unlock_readers(self, plan: Plan) -> None:
        for reader in self._readers.values():
            if reader.plan is plan:
                reader.plan = None

    def _place_plans(self, now: float) -> None:
        positions: dict[Plan, list[int]] = {}
        for thread, reader in list(self._readers.items()):
            if reader.plan and reader.seen_at == now:
                self._note_activity(reader.plan, now)
                positions[reader.plan] = []
            # A slow reader keeps its lock; one that others have left behind does not.
            latest = reader.plan.active_at if reader.plan else now - 60
            if reader.seen_at < latest - _READER_TIMEOUT_S:
                del self._readers[thread]
        for reader in self._readers.values():
            if reader.plan in positions:
                positions[reader.plan].append(reader.position)
        lately = (plan for plan in self.plans if now - plan.active_at < _READER_TIMEOUT_S)
        running = [plan for plan in lately if plan.front > 0 and plan.rear < len(plan) * 0.9]
        for plan, places in sorted(positions.items(), key=lambda item: item[0].number):
            plan.front = max(places) + 1
            unseen = plan.unseen(min(places), plan.front)
            rear = int(unseen[0]) if len(unseen) else plan.front
            if rear < plan.rear:
                plan.fetched_to = rear
            elif plan.parts:
                plan.parts.note_passed(plan.rear, rear)
            plan.rear = rear
            plan.state = FOLLOWING
            beside = sum(min(len(other), len(plan)) for other in running if other is not plan)
            plan.company = max(plan.company, 1 + beside / len(plan))
            if plan.group is not None and plan.predicted >= min(_OPENS_TO_SUPERSEDE, len(plan)):
                for other in list(self.plans):
                    if other.shares_group(plan) and other.number < plan.number:
                        self.remove(other)
            if plan.sealed and rear >= len(plan):
                self._finish(plan)

    def _finish(self, plan: Plan) -> None:
        """Now it is the turn of every plan that waits for no other."""
        for other in self.plans:
            waits = other.state == WAITING and other.opens_at_missed_turn is None
            if waits and not self.predecessors(other):
                other.opens_at_missed_turn = self._opens
        plan.state = DONE

    def _note_activity(self, plan: Plan, now: float) -> None:
        plan.active_at, plan.opens_at_missed_turn = now, None
        plan.opens_at_activity, plan.strays_at_activity = self._opens, self._strays


def _are_due(plan: Plan, in_hand: list[int], positions: np.ndarray) -> np.ndarray:
    unseen = (positions >= plan.rear) & (plan.marks[positions] & SEEN == 0)
    return unseen | np.isin(positions, in_hand)


def _continued_by(plan: Plan, older: list[Plan]) -> list[Plan]:
    """Those of its group, or else those that between them list most of its files."""
    if plan.group is not None:
        return [other for other in older if other.shares_group(plan)]
    sample = plan.files[:: len(plan) // _OVERLAP_SAMPLE + 1].tolist()
    shared = {other: {file for file in sample if other.lists(file)} for other in older}
    if 2 * len(set().union(*shared.values())) <= len(set(sample)):
        return []
    return [other for other in older if shared[other]]


def _extended(plan: Plan, trail: list[int], file: int) -> list[int]:
    """A thread's run of small steps through `plan`, once it has opened `file`."""
    if trail:
        if plan.item_at[trail[-1]] == file:
            return trail
        position = plan.find(file, trail[-1] + 1)
        if 0 < position - trail[-1] <= plan.reach:
            return [*trail, position]
    position = plan.find(file, plan.rear) if plan.state == FOLLOWING else -1
    if position < 0:
        position = plan.find(file)
    return [position] if position >= 0 else []


def _convinces(plan: Plan, trail: list[int]) -> bool:
    if plan.state == WAITING and trail == [0]:
        return True
    if len(trail) <= _EVEN_STEPS_TO_LOCK:
        return False
    return len(trail) > _UNEVEN_STEPS_TO_LOCK or trail[-1] - trail[-2] == trail[-2] - trail[-3]
