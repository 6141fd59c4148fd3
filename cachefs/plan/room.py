"""How the cache's room is shared among plans and users, and what each may fetch into it.

Fetching ahead is free only into space that nobody needs in this epoch. What a plan does not list
may be needed all the same, by a rank whose list has yet to come or by a job between two epochs. So
a plan is fetched ahead only up to its *share*: the room is divided equally among users, and each
user's part among that user's plans, with what one does not need going to the others. Eviction
keeps to the same division among users.

The daemon and the simulator both take every such decision from here. The caller serialises calls,
but may let others in while `stock` runs, which takes long.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from cachefs.plan import sparse
from cachefs.plan.follower import Follower
from cachefs.plan.parts import PAGE_BYTES
from cachefs.plan.plan import FOLLOWING, Plan
from cachefs.plan.policy import Holdings, Policy, Pressure, Users

WINDOW_SHARE = 0.10  # of a plan's share: what look-ahead may take even from blocks needed later
_PARTS_WINDOW_SHARE = 0.25  # as parts are fetched no further, and are read a batch at a time
RUNNING_S = 600.0  # a user who has opened nothing for longer has no job running

_SIZE_SAMPLE = 256


class Stock(NamedTuple):
    """The stored blocks, or an even sample of them with `sizes` scaled up to stand for all.

    It is in the order of `files`. All else is as in `Holdings`.
    """

    blocks: np.ndarray
    sizes: np.ndarray
    files: np.ndarray
    pinned: np.ndarray
    dead: np.ndarray
    open_file: np.ndarray
    thinning: float = 1.0
    keys: tuple[np.ndarray, np.ndarray] | None = None  # see `parts`; only if a plan has any
    next_places: Mapping[Plan, np.ndarray] = {}  # `Plan.next_places`, where known already

    def places_in(self, plan: Plan) -> np.ndarray:
        places = self.next_places.get(plan)
        return plan.next_places(self.files) if places is None else places


class Allowance(NamedTuple):
    """What may be fetched beyond the windows, in bytes."""

    together: int
    each: dict[Plan, int]


class Room:
    def __init__(
        self,
        follower: Follower,
        policy: Policy,
        stock: Callable[[], Stock],
        mean_bytes: Callable[[np.ndarray], int],
        clock: Callable[[], float],
    ) -> None:
        self._follower, self._policy = follower, policy
        self._stock, self._mean_bytes, self._clock = stock, mean_bytes, clock
        self._pinned_bytes = 0  # as of the last ranking
        self._numbers: dict[int, int] = {}  # by uid, from 1
        self._strayed_at: dict[int, float] = {}  # by uid
        self._stray_reader = sparse.zeros(0, np.uint16)  # by file: its last reader, if unplanned

    def note_opens(self, files: np.ndarray, uids: np.ndarray, predicted: np.ndarray) -> None:
        self._grow(int(files.max(initial=0)) + 1)
        self._stray_reader[files[self._stray_reader[files] != 0]] = 0
        for uid in set(uids[~predicted].tolist()):
            self._strayed_at[uid] = self._clock()
            self._stray_reader[files[~predicted & (uids == uid)]] = self._number(uid)

    def users(self) -> set[int]:
        """Those who have a live plan or a job running."""
        since = self._clock() - RUNNING_S
        readers = {uid for uid, at in self._strayed_at.items() if at > since}
        return readers | {plan.uid for plan in self._claiming_plans()}

    def used_by_others(self, uid: int, files: np.ndarray) -> np.ndarray:
        """For ascending files, whether another user's live plan or running job has each."""
        return self._user_of(files, self.users() - {uid}) != 0

    def window(self, capacity_bytes: int) -> tuple[int, int]:
        """How far ahead each reader's plan is fetched come what may, in files and in bytes."""
        live = [plan for plan in self._follower.plans if plan.is_live]
        sharing = [plan for plan in live if plan.state == FOLLOWING] or live
        ways = max([1, len(sharing), *(plan.expected_company for plan in sharing)])
        share = _PARTS_WINDOW_SHARE if any(plan.parts for plan in sharing) else WINDOW_SHARE
        window_bytes = int(self._unpinned_bytes(capacity_bytes) * share / ways)
        return max(2, window_bytes // self.item_bytes(sharing)), window_bytes

    def item_bytes(self, plans: list[Plan]) -> int:
        """What one of the items that they come to next takes of the cache."""
        files, lengths = [np.zeros(0, np.uint32)], [np.zeros(0)]
        for plan in plans:
            near = slice(plan.rear, plan.rear + _SIZE_SAMPLE)
            is_whole = plan.are_whole(near)
            files.append(plan.files[near][is_whole])
            if plan.parts:
                lengths.append(plan.parts.spans[near][~is_whole, 1])
        whole, parts = np.concatenate(files), np.concatenate(lengths) + 2 * PAGE_BYTES
        if not len(parts):
            return self._mean_bytes(whole)
        return int((self._mean_bytes(whole) * len(whole) + parts.sum()) / (len(whole) + len(parts)))

    def victims(self, capacity_bytes: int, wanted_bytes: int, pins_too: bool) -> np.ndarray:
        """The blocks to give up, so as to free `wanted_bytes`."""
        stock, held = self._survey(capacity_bytes)
        pressure, users = self._pressure(capacity_bytes), None
        if len(uids := self.users()) > 1 and any(plan.is_live for plan in self._follower.plans):
            room = self._unpinned_bytes(capacity_bytes)
            owners, held_bytes = self._charge(stock, uids)
            users = Users(owners, min(_level(held_bytes.values(), room), room / 2))
        places = self._policy.victims(held, pressure, wanted_bytes, users)
        if not pins_too:
            places = places[~held.pinned[places] | held.dead[places]]
        self._follower.reopen(held.next_use[places].min(initial=np.inf), int(pressure.soon))
        return held.blocks[places]

    def free_for_warm(self, free_bytes: int) -> int:
        """One `warm`'s part of the free space."""
        warming = sum(plan.is_live and plan.paused for plan in self._follower.plans)
        return free_bytes // max(warming, 1)

    def for_warm(self, plan: Plan, capacity_bytes: int, head_bytes: int, on_its_way: int) -> int:
        """What `warm` may fetch into a full cache, having stored `head_bytes` of the list."""
        follower, window_left = self._follower, self.window(capacity_bytes)[1] - head_bytes
        earlier = follower.predecessors(plan)
        if round(plan.company_before) > 1:  # the cache is full of what it and the others will read
            return 0 if earlier else window_left
        stock, held = self._survey(capacity_bytes)
        share = self._shares(stock, capacity_bytes).get(plan, 0)
        stored = _stored_ahead(stock, [plan])[plan]
        spare = self._policy.spare_bytes(held, self._pressure(capacity_bytes), math.inf)
        grant = min(spare - on_its_way, share - stored)
        if earlier:
            return grant
        # The same user's running plan is needed first, so eviction would undo what we took from it.
        rivals = [other for other in follower.plans if other.is_live and other is not plan]
        if rivals and not any(r.state == FOLLOWING and r.uid == plan.uid for r in rivals):
            grant = max(grant, share - max(stored, head_bytes))
        return max(grant, window_left)

    def for_look_ahead(self, capacity_bytes: int, free_bytes: int, on_its_way: int) -> Allowance:
        running = [plan for plan in self._follower.plans if plan.state == FOLLOWING]
        free_bytes -= on_its_way
        if free_bytes >= capacity_bytes // 16 or not running:
            return Allowance(free_bytes, {plan: free_bytes // len(running) for plan in running})
        stock, held = self._survey(capacity_bytes)
        running = [plan for plan in self._follower.plans if plan.state == FOLLOWING]
        horizon = max((plan.remaining for plan in running), default=0)
        spare = self._policy.spare_bytes(held, self._pressure(capacity_bytes), horizon)
        shares, stored = self._shares(stock, capacity_bytes), _stored_ahead(stock, running)
        each = {plan: shares[plan] - stored[plan] - on_its_way // len(running) for plan in running}
        return Allowance(spare - on_its_way, each)

    def _shares(self, stock: Stock, capacity_bytes: int) -> dict[Plan, int]:
        """For each live plan, the most that it may hold of what it has yet to read."""
        follower, room = self._follower, self._unpinned_bytes(capacity_bytes)
        earlier = {
            plan: [] if plan.state == FOLLOWING else follower.predecessors(plan)
            for plan in follower.plans
            if plan.is_live
        }
        needs = {p: p.remaining * self.item_bytes([p]) for p in earlier if not earlier[p]}
        uids = self.users()
        users_needs = self._charge(stock, uids)[1] if len(uids) > 1 else {}
        planned: Counter[int] = Counter()
        for plan, need in needs.items():
            planned[plan.uid] += need
        shares: dict[Plan, float] = {}
        for plan in earlier:  # oldest first
            if earlier[plan]:
                share = max(shares[other] for other in earlier[plan])
            else:
                others = (max(n, planned[uid]) for uid, n in users_needs.items() if uid != plan.uid)
                its_users = _level([room, *others], room)
                beside = (n for p, n in needs.items() if p.uid == plan.uid and p is not plan)
                share = _level([room, *beside], its_users)
            shares[plan] = share
        return {p: int(min(share, room / p.expected_company)) for p, share in shares.items()}

    def _charge(self, stock: Stock, uids: set[int]) -> tuple[np.ndarray, dict[int, int]]:
        """Whose each block is, and how many bytes that makes for each of these users."""
        owners = np.where(stock.pinned, 0, self._user_of(stock.files, uids))
        return owners, {uid: int(stock.sizes[owners == self._number(uid)].sum()) for uid in uids}

    def _user_of(self, files: np.ndarray, uids: set[int]) -> np.ndarray:
        """For each file, the number of one of these users, or 0.

        What is read in a plan's order is the plan's, as one user may warm for another's job.
        """
        self._grow(int(files.max(initial=0)) + 1)
        users = np.zeros(len(files), np.uint16)
        for plan in reversed(self._claiming_plans()):
            if plan.uid in uids:
                users[plan.find_all(files) >= 0] = self._number(plan.uid)
                if plan.parts:
                    users[np.isin(files, list(plan.parts.files))] = self._number(plan.uid)
        readers = self._stray_reader[files]
        return np.where(np.isin(readers, [self._number(uid) for uid in uids]), readers, users)

    def _claiming_plans(self) -> list[Plan]:
        """A job between two epochs has no live plan, yet it runs."""
        since, plans = self._clock() - RUNNING_S, self._follower.plans
        return [plan for plan in plans if plan.is_live or (plan.rear and plan.active_at > since)]

    def _survey(self, capacity_bytes: int) -> tuple[Stock, Holdings]:
        stock = self._stock()
        self._pinned_bytes = int(stock.sizes[stock.pinned].sum())
        next_use = self._follower.next_use(stock.files, stock.places_in)
        if stock.keys:
            of_parts = self._follower.next_use_of_parts(*stock.keys, self.window(capacity_bytes)[0])
            next_use = np.minimum(next_use, of_parts)
        return stock, Holdings(
            stock.blocks,
            stock.sizes,
            next_use,
            stock.pinned,
            stock.dead,
            stock.open_file,
            stock.thinning,
        )

    def _pressure(self, capacity_bytes: int) -> Pressure:
        return Pressure(capacity_bytes, self.window(capacity_bytes)[0], self._follower.stray_share)

    def _unpinned_bytes(self, capacity_bytes: int) -> int:
        return max(capacity_bytes - self._pinned_bytes, 0)

    def _number(self, uid: int) -> int:
        return self._numbers.setdefault(uid, len(self._numbers) % 0xFFFF + 1)

    def _grow(self, file_count: int) -> None:
        if file_count > len(self._stray_reader):
            self._stray_reader = sparse.lengthened(self._stray_reader, file_count + (1 << 16))


def _stored_ahead(stock: Stock, plans: list[Plan]) -> dict[Plan, int]:
    """The unpinned bytes that each plan holds of the files that it has yet to open."""
    stored = {}
    for plan in plans:
        listed = stock.places_in(plan) >= 0
        stored[plan] = int(stock.sizes[listed & ~stock.pinned].sum())
    return stored


def _level(needs: Iterable[float], room: float) -> float:
    """The most that anyone gets, if all get alike but nobody more than they need."""
    waiting = sorted(needs, reverse=True)
    while len(waiting) > 1 and waiting[-1] < room / len(waiting):
        room -= waiting.pop()
    return room / len(waiting)
