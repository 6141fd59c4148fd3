"""What the keeper does for the finder. Each call is brief, and none asks the origin.

The finder calls through a socket, and one thread of the keeper answers. Only `findings` is for
other threads.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cachefs.cache.usage import Usage
from cachefs.fetch.feed_queue import FeedQueue
from cachefs.infer.inbox import Inbox
from cachefs.origin.caller import Caller
from cachefs.plan.plan import DORMANT, FOLLOWING, WAITING, Plan
from cachefs.state.tables import Tables
from cachefs.tree.listing_store import ListingStore
from cachefs.tree.listings import Listings
from cachefs.tree.paths import Paths

GROUP_PREFIX = "inferred-"

_MOST_WARMED = 3
_FILES_COMPARED = 16
_LISTED_AT_ONCE_BYTES = 1 << 20


class Findings(NamedTuple):
    """For one user's readers."""

    state: str  # see docs/protocol.md
    found: list[str]


class News(NamedTuple):
    opens: np.ndarray  # of OPEN_DTYPE
    predicted: dict[int, int]  # by number, for each inferred plan that is still there
    listings_revision: int
    keeper_cpu_s: float  # spent on the finder's calls since the last news


class Service:
    def __init__(
        self,
        tables: Tables,
        inbox: Inbox,
        usage: Usage,
        feed_queue: FeedQueue,
        listings: Listings,
        listing_store: ListingStore,
        paths: Callable[[], Paths],
    ) -> None:
        self._tables, self._usage, self._feed_queue = tables, usage, feed_queue
        self._listings, self._listing_store, self._paths = listings, listing_store, paths
        self._follower = usage.follower
        self._inbox = inbox
        self._cpu_s = 0.0
        self.findings: dict[int, Findings] = {}  # by uid

    def wait_for_strays(self, count: int) -> None:
        self._inbox.wait_for_strays(count)

    def news(self, findings: dict[int, Findings], patience_s: float, any_open: bool) -> News:
        """Returns early at an open that no plan predicted, or at `any_open`."""
        self.findings = {**self.findings, **findings}
        opens = self._inbox.take(patience_s, any_open)
        with self._usage.lock:
            self._give_way()
            predicted = {
                plan.number: plan.predicted for plan in self._follower.plans if _is_inferred(plan)
            }
        before_s, self._cpu_s = self._cpu_s, time.thread_time()
        return News(opens, predicted, self._listing_store.revision, self._cpu_s - before_s)

    def warmed(self, entries: Sequence[int], uid: int) -> list[tuple[int, np.ndarray]]:
        """The newest lists of this user, or the mount's owner, that have a good part of these."""
        with self._usage.lock:
            return [
                (plan.number, plan.files)
                for plan in reversed(self._follower.plans)
                if _is_warmed_for(uid, plan) and plan.sealed and _share_listed(plan, entries) > 0.1
            ][:_MOST_WARMED]

    def listings(self, folders: Sequence[int]) -> list[bytes]:
        """Of the first few of these entries; empty for one that the mount has not listed."""
        values: list[bytes] = []
        for folder in folders:
            node, listing = self._tables.entry_node[folder], None
            with contextlib.suppress(OSError):
                listing = self._listings.cached(node) if folder and node else None
            values.append(listing.value if listing else b"")
            if sum(map(len, values)) > _LISTED_AT_ONCE_BYTES:
                break
        return values

    def register(self, paths: list[bytes]) -> list[int]:
        try:
            return self._paths().register(paths)
        except OSError:  # the tables are full, which `status` says
            return [0] * len(paths)

    def open_plan(self, name: str, group: str, uid: int, head: np.ndarray, is_begun: bool) -> int:
        """Returns its number."""
        follower = self._follower
        with self._usage.lock:
            self._usage.catch_up()
            plan = Plan(follower.take_number(), name, GROUP_PREFIX + group, uid)
            plan.paused = is_begun  # until the follower has found the reader's place in it
            plan.extend(head)
            follower.add(plan, time.monotonic())
            # A list of the same files that nobody reads in its order must not hold on to the cache.
            for other in follower.plans:
                is_read = other.state == FOLLOWING and 2 * other.predicted > other.opens
                idle = _is_warmed_for(uid, other) and other.is_live and not is_read
                if idle and _share_listed(other, head) > 0.4:
                    other.state = DORMANT
            self._give_way()
        self._feed_queue.hurry()
        return plan.number

    def extend_plan(self, number: int, entries: np.ndarray) -> bool:
        """No entries seal it. False if it is gone."""
        with self._usage.lock:
            plan = next((plan for plan in self._follower.plans if plan.number == number), None)
            if plan is not None and len(entries):
                plan.extend(entries)
            elif plan is not None:
                self._follower.seal(plan)
            return plan is not None

    def drop_plans(self, numbers: Sequence[int]) -> None:
        with self._usage.lock:
            for plan in [plan for plan in self._follower.plans if plan.number in numbers]:
                self._follower.remove(plan)

    def drop_unsealed(self) -> None:
        """The finder has gone."""
        plans = list(self._follower.plans)
        self.drop_plans([plan.number for plan in plans if _is_inferred(plan) and not plan.sealed])

    def _give_way(self) -> None:
        """Drops the plans that are yet to be read, where the order is given."""
        plans = self._follower.plans
        given = [plan for plan in plans if plan.is_live and not _is_inferred(plan)]
        for plan in [plan for plan in plans if _is_inferred(plan) and plan.state == WAITING]:
            if any(_makes_needless(other, plan) for other in given):
                self._follower.remove(plan)


def _makes_needless(given: Plan, inferred: Plan) -> bool:
    """A warmed list does if it has the same order; a user's loader, if it has the same files."""
    heads = given.files[:_FILES_COMPARED], inferred.files[:_FILES_COMPARED]
    if given.group is None or given.uid != inferred.uid:
        return np.array_equal(*heads)
    return _share_listed(given, heads[1]) + _share_listed(inferred, heads[0]) > 0


def _is_warmed_for(uid: int, plan: Plan) -> bool:
    return plan.group is None and (plan.uid == uid or Caller(plan.uid, 0, 0).is_owner)


def _is_inferred(plan: Plan) -> bool:
    return (plan.group or "").startswith(GROUP_PREFIX)


def _share_listed(plan: Plan, entries: Sequence[int] | np.ndarray) -> float:
    some = [int(entry) for entry in entries[-4 * _FILES_COMPARED :]]
    return sum(plan.find(entry) >= 0 for entry in some) / max(len(some), 1)
