"""`python -m tools.simulate`: replays traces through the shipped follower, policy and room.

Files are of one size and time is counted in opens. The origin answers at once, so the figures say
how much is fetched, not how fast. Beside cachefs stand LRU, a cache that never evicts, and Belady's
rule, which knows the whole future.
"""

from __future__ import annotations

import heapq
from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import click
import numpy as np

from cachefs.plan.follower import Follower
from cachefs.plan.plan import Plan
from cachefs.plan.policy import Policy
from cachefs.plan.room import Room, Stock

IMAGENET_FILES = 1_281_167
RANKS = 8

# As the daemon does: it evicts in steps, and keeps some room out of the plans' reach.
_STEPS_PER_CACHE = 64
_SLACK_SHARE = 0.025
_OPENS_PER_S = 5000
_LAG_SHARE = 0.005  # of an epoch: how long after one job the next one starts


class Epoch(NamedTuple):
    files: np.ndarray  # in the order of their opening
    threads: np.ndarray
    plans: Sequence[np.ndarray] = ()  # dealt to the threads, which give them just as they start
    warmed: bool = False  # the plans come from `warm`, which fetches, and not from `announce`
    uids: Sequence[int] = (0,)  # dealt to the threads too


Trace = list[Epoch]


def _order(count: int, seed: int, dataset: int = 0) -> np.ndarray:
    return 1 + dataset * count + np.random.default_rng(seed).permutation(count)


def _epoch(jobs: Sequence[np.ndarray], plans: Sequence[np.ndarray] = ()) -> Epoch:
    """Each job reads its list on a thread of its own, and all take equally long."""
    starts = _LAG_SHARE * np.arange(len(jobs))
    times = np.concatenate([np.arange(len(j)) / len(j) + starts[n] for n, j in enumerate(jobs)])
    threads = np.repeat(np.arange(len(jobs)), [len(job) for job in jobs])
    order = np.argsort(times, kind="stable")
    return Epoch(np.concatenate(jobs)[order], threads[order], plans)


def _announced_early(epochs: Sequence[Sequence[np.ndarray]]) -> Trace:
    """Each epoch's lists are known from the start of the one before. The last is never read."""
    return [
        _epoch(jobs, [*(jobs if number == 0 else ()), *epochs[number + 1]])
        for number, jobs in enumerate(epochs[:-1])
    ]


def _announced_late(epochs: Sequence[Sequence[np.ndarray]]) -> Trace:
    return [_epoch(jobs, jobs) for jobs in epochs]


def _warmed(trace: Trace) -> Trace:
    return [epoch._replace(warmed=True) for epoch in trace]


def _slices(count: int, epoch: int, ranks: int) -> list[np.ndarray]:
    order = _order(count, epoch)
    return [order[rank::RANKS] for rank in range(ranks)]


def shuffled(count: int) -> Trace:
    """Shuffled, no plan"""
    return [_epoch([_order(count, epoch)]) for epoch in range(3)]


def fixed(count: int) -> Trace:
    """Fixed order, no plan"""
    return [_epoch([_order(count, 0)])] * 3


def change(count: int) -> Trace:
    """Third epoch of another dataset, no plan"""
    return [_epoch([_order(count, epoch, dataset=epoch >= 2)]) for epoch in range(5)]


def hot(count: int) -> Trace:
    """Every other open goes to a hot tenth, no plan"""
    rng = np.random.default_rng(0)
    favourites = 1 + rng.integers(count // 10, size=(3, count))
    return [_epoch([_order(count, epoch), favourites[epoch]]) for epoch in range(3)]


def planned(count: int) -> Trace:
    """Shuffled, each order known an epoch early"""
    return _announced_early([[_order(count, epoch)] for epoch in range(4)])


def late(count: int) -> Trace:
    """Shuffled, each order known as its epoch starts"""
    return _announced_late([[_order(count, epoch)] for epoch in range(3)])


def repeated(count: int) -> Trace:
    """Fixed order, warmed once"""
    order = _order(count, 0)
    return _warmed([_epoch([order], [order]), _epoch([order]), _epoch([order])])


def ranks(count: int) -> Trace:
    """Eight ranks, each warming its slice an epoch early"""
    return _warmed(_announced_early([_slices(count, epoch, RANKS) for epoch in range(4)]))


def warming(count: int) -> Trace:
    """Eight ranks, each warming its slice as it starts"""
    return _warmed(announcing(count))


def announcing(count: int) -> Trace:
    """Eight ranks, each announcing its slice as it starts"""
    return _announced_late([_slices(count, epoch, RANKS) for epoch in range(3)])


def node(count: int) -> Trace:
    """Four of eight ranks' slices"""
    return _announced_early([_slices(count, epoch, RANKS // 2) for epoch in range(4)])


def jobs(count: int) -> Trace:
    """Two jobs with half the files each, both with plans"""
    lists = [[_order(count // 2, epoch, job) for job in range(2)] for epoch in range(4)]
    return _announced_early(lists)


def stranger(count: int) -> Trace:
    """The same, but one job has no plan"""
    return [epoch._replace(plans=epoch.plans[::2]) for epoch in jobs(count)]


def users(count: int) -> Trace:
    """Two users' jobs, of which one warms an epoch early and the other as it starts"""
    early = _warmed(jobs(count))
    plans = [[*early[0].plans[:3]], *([b.plans[-2], a.plans[-1]] for a, b in pairwise(early))]
    return [e._replace(plans=p, uids=(1, 2)) for e, p in zip(early, plans, strict=True)]


TRACES: dict[str, Callable[[int], Trace]] = {
    make.__name__: make
    for make in (
        shuffled, fixed, change, hot, planned, late, repeated, ranks, warming, announcing, node,
        jobs, stranger, users,
    )
}  # fmt: skip


class Outcome(NamedTuple):
    fetched: int
    waited: int  # fetched only when the reader asked


class Cachefs:
    """The daemon's loop without the I/O: look ahead, serve a few opens, and take note of them."""

    def __init__(self, file_count: int, limit: int) -> None:
        self._policy, self.follower = Policy(), Follower()
        self._room = Room(self.follower, self._policy, self._stock, lambda _: 1, lambda: self._now)
        self.stored = np.zeros(file_count, bool)
        self._limit, self._used = limit, 0
        self._capacity = int(limit * (1 - _SLACK_SHARE))
        self._step = max(limit // _STEPS_PER_CACHE, 1)
        self._now = 0.0

    def run(self, epoch: Epoch) -> Outcome:
        starts = np.unique(epoch.threads, return_index=True)[1].tolist()
        cuts = sorted({*starts, *range(0, len(epoch.files), self._step), len(epoch.files)})
        uids = np.resize(epoch.uids, len(starts))
        ahead = waited = 0
        for start, stop in pairwise(cuts):
            if start in starts:
                thread = starts.index(start)
                for files in epoch.plans[thread :: len(starts)]:
                    plan = self._announce(files, int(uids[thread]))
                    ahead += self._warm(plan) if epoch.warmed else 0
            files, threads = epoch.files[start:stop], epoch.threads[start:stop]
            ahead += self._look_ahead()
            waited += self._fetch(files)
            self._serve(files, threads, uids[threads])
        return Outcome(ahead + waited, waited)

    def _announce(self, files: np.ndarray, uid: int) -> Plan:
        plan = Plan(self.follower.take_number(), "", None, uid)
        plan.extend(files)
        self.follower.add(plan, self._now)
        self.follower.seal(plan)
        return plan

    def _warm(self, plan: Plan) -> int:
        fetched, lacking = 0, np.flatnonzero(~self.stored[plan.files])
        while len(lacking):
            grant = self._room.free_for_warm(self._capacity - self._used)
            if grant <= 0:
                grant = self._room.for_warm(plan, self._capacity, int(lacking[0]), 0)
            if grant <= 0:
                break
            fetched += self._fetch(plan.files[lacking[:grant]])
            lacking = lacking[grant:]
        return fetched

    def _look_ahead(self) -> int:
        fetched, window = 0, self._room.window(self._capacity)[0]
        for plan, delay in self.follower.delays().items():
            positions = plan.unseen(plan.rear, max(plan.front + window - delay, 0))
            fetched += self._fetch(plan.files[positions])
        spare, allowed = self._room.for_look_ahead(self._capacity, self._capacity - self._used, 0)
        for plan, most in allowed.items():
            files = plan.files[plan.unseen(plan.rear, len(plan))]
            count = self._fetch(files[~self.stored[files]][: max(min(spare, most), 0)])
            fetched, spare = fetched + count, spare - count
        return fetched

    def _serve(self, files: np.ndarray, threads: np.ndarray, uids: np.ndarray) -> None:
        self._now += len(files) / _OPENS_PER_S
        predicted = np.array(self.follower.observe(files.tolist(), threads.tolist(), self._now))
        self._room.note_opens(files, uids, predicted)
        stored = self.stored[files]
        self._policy.touch(files[stored], predicted[stored])
        self.follower.age(self._now, self._capacity)

    def _fetch(self, files: np.ndarray) -> int:
        missing = np.unique(files[~self.stored[files]])
        for start in range(0, len(missing), self._step):
            batch = missing[start : start + self._step]
            if self._used + len(batch) > self._limit:
                victims = self._room.victims(self._capacity, self._step, pins_too=False)
                self.stored[victims] = False
                self._used -= len(victims)
            self.stored[batch] = True
            self._used += len(batch)
            self._policy.admit(batch)
        return len(missing)

    def _stock(self) -> Stock:
        blocks = np.flatnonzero(self.stored)
        sizes, none = np.ones(len(blocks), np.int64), np.zeros(len(blocks), bool)
        return Stock(blocks, sizes, blocks, none, none, none.view(np.uint8))


def cachefs(trace: Trace, limit: int) -> Outcome:
    """Like the others, this counts the last epoch alone."""
    lists = [files for epoch in trace for files in (epoch.files, *epoch.plans)]
    cache = Cachefs(max(int(files.max()) for files in lists) + 1, limit)
    return [cache.run(epoch) for epoch in trace][-1]


def lru(trace: Trace, limit: int) -> int:
    stored: OrderedDict[int, None] = OrderedDict()
    for epoch in trace:
        misses = 0
        for file in epoch.files.tolist():
            if file in stored:
                stored.move_to_end(file)
                continue
            misses += 1
            stored[file] = None
            if len(stored) > limit:
                stored.popitem(last=False)
    return misses


def never_evict(trace: Trace, limit: int) -> int:
    files = np.concatenate([epoch.files for epoch in trace])
    admitted_at = np.sort(np.unique(files, return_index=True)[1])[:limit]
    earlier = admitted_at[admitted_at < len(files) - len(trace[-1].files)]
    return int(np.count_nonzero(~np.isin(trace[-1].files, files[earlier])))


def belady(trace: Trace, limit: int) -> int:
    files = np.concatenate([epoch.files for epoch in trace])
    by_file = np.argsort(files, kind="stable")
    again = files[by_file[1:]] == files[by_file[:-1]]
    next_use = np.arange(len(files)) + len(files)  # never, yet each distinct
    next_use[by_file[:-1][again]] = by_file[1:][again]
    # A stored file is known by the time of its next use. Past times sink in the heap and stay.
    awaited, furthest = bytearray(2 * len(files)), list[int]()
    used = misses = 0
    counted_from = len(files) - len(trace[-1].files)
    for now, then in enumerate(next_use.tolist()):
        awaited[then] = True
        heapq.heappush(furthest, -then)
        if not awaited[now]:
            misses += now >= counted_from
            if used < limit:
                used += 1
            else:
                awaited[-heapq.heappop(furthest)] = False
    return misses


@click.command(epilog="\b\n" + "\n".join(f"{n:12}{make.__doc__}" for n, make in TRACES.items()))
@click.argument("traces", metavar="[TRACE]...", nargs=-1, type=click.Choice(list(TRACES)))
@click.option("--files", type=click.IntRange(min=1000), default=IMAGENET_FILES, show_default=True)
@click.option(
    "--share",
    type=click.FloatRange(0.01, 2),
    default=0.4,
    show_default=True,
    help="The cache's size, as a share of one dataset.",
)
def main(traces: tuple[str, ...], files: int, share: float) -> None:
    """Print what each policy fetches in a trace's last epoch. Without TRACE: all of them."""
    limit = int(files * share)
    click.echo(f"{files:,} files, cache {share:.0%}. Fetches per 100 opens in the last epoch.\n")
    click.echo("| Trace | LRU | Never evict | Belady | cachefs | cachefs, while a reader waits |")
    click.echo("|---|--:|--:|--:|--:|--:|")
    for name in traces or TRACES:
        trace = TRACES[name](files)
        counts = [
            *(rule(trace, limit) for rule in (lru, never_evict, belady)),
            *cachefs(trace, limit),
        ]
        cells = " | ".join(f"{100 * count / len(trace[-1].files):.1f}" for count in counts)
        click.echo(f"| {TRACES[name].__doc__} | {cells} |")


if __name__ == "__main__":
    main()
