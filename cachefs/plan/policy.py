"""What to give up when the cache is full.

An epoch reads each file once, so a cache that holds a share x of the data can hit x at best, and
any *fixed* set reaches that; recency reaches far less. So new blocks pass through on probation,
and the residents stay, until one of two things is known:

- A plan tells when blocks are needed next. Then the one needed last goes first.
- A block came back, and in all the time since its previous use, no resident as old as some
  resident R was hit. Then R belongs to a dataset that the user has left, and gives way. Under
  shuffled or fixed epochs the oldest residents are hit all the time, so this never fires.

Blocks are any non-negative integers. The caller serialises calls.
"""

from __future__ import annotations

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from cachefs.plan import sparse

PROBATION_SHARE = 0.03  # of the capacity: time for other workers to read what one has fetched

_RESIDENT, _UNREAD, _STRAY = 1, 2, 4
_PATIENCE = 2  # for an open file's reader, in reads of as many blocks as the cache holds
_MOST_GROWTH = 1 << 18
_LATEST_TIME = 3 << 30  # in reads; times have 32 bits
_MOST_HIT_MARKS = 4096  # even, so that merging pairs leaves none out

# The order of eviction.
_DEAD, _STALE, _PASSING, _IDLE, _NEEDED_LATER, _FAIR_SHARE, _IN_USE, _NEEDED_SOON, _PINNED = range(
    9
)


class Holdings(NamedTuple):
    """The stored blocks, and what is known of each."""

    blocks: np.ndarray
    sizes: np.ndarray
    next_use: np.ndarray  # in opens from now; infinite if no plan says
    pinned: np.ndarray
    dead: np.ndarray  # of a version that nobody can read any more
    open_file: np.ndarray  # which file it belongs to, if that is open; else 0
    thinning: float = 1.0  # in a sample, how many stored blocks each stands for


class Pressure(NamedTuple):
    capacity_bytes: int
    soon: float  # a next use nearer than this lies within the look-ahead's window
    stray_share: float  # of recent opens, those that no plan predicted


class Users(NamedTuple):
    """Where several compete, each one's most valued blocks go after those beyond a share."""

    owners: np.ndarray  # for each held block; 0 is nobody
    share_bytes: float


class Policy:
    def __init__(self, blocks: int = 0) -> None:
        """The first `blocks` blocks are residents from before, if they are stored."""
        self._clock = 1
        self._used = sparse.zeros(blocks, np.uint32)  # kept after eviction
        self._used_before = sparse.zeros(blocks, np.uint32)  # the use before it was last fetched
        self._state = sparse.zeros(blocks, np.uint8)
        self._state[:] = _RESIDENT
        # At each of these times a resident was hit whose previous use was this old. Both rise.
        self._hit_times: list[int] = []
        self._hit_ages: list[int] = []

    def admit(self, blocks: np.ndarray) -> None:
        """The blocks were fetched, on demand or ahead of it."""
        self._grow(blocks)
        returners = blocks[self._used[blocks] != 0]
        self._used_before[returners] = self._used[returners]
        self._used[blocks] = self._clock
        self._state[blocks] = _UNREAD

    def expect(self, blocks: np.ndarray) -> None:
        """A plan's reader has come to these stored blocks, so the plan no longer holds them."""
        self._grow(blocks)
        self._note_hits(blocks, self._clock)
        self._used[blocks] = self._clock
        self._state[blocks] |= _UNREAD

    def touch(self, blocks: np.ndarray, predicted: np.ndarray) -> None:
        """The blocks were read, in this order; `predicted` says which of them a plan foresaw."""
        if not len(blocks):
            return
        self._grow(blocks)
        state = self._state[blocks]
        self._note_hits(blocks, self._clock + len(blocks))
        self._used[blocks] = self._clock + np.arange(len(blocks))
        self._clock += len(blocks)
        self._state[blocks] = state & _RESIDENT | np.where(predicted, 0, _STRAY).astype(np.uint8)
        if self._clock > _LATEST_TIME:
            self._turn_back(_LATEST_TIME // 2)

    def victims(
        self, held: Holdings, pressure: Pressure, wanted_bytes: int, users: Users | None = None
    ) -> np.ndarray:
        """Places in `held` of the blocks to give up, so as to free `wanted_bytes`."""
        rank = self._rank(held, pressure, pressure.capacity_bytes - wanted_bytes)
        if users:
            self._keep_shares(held, rank, users)
        chosen = [np.zeros(0, np.int64)]
        for level in range(_PINNED + 1):
            members = self._in_order(held, rank, level)
            if level != _DEAD:
                members = _until(members, held.sizes, wanted_bytes)
            chosen.append(members)
            wanted_bytes -= int(held.sizes[members].sum())
            if wanted_bytes <= 0:
                break
        places = np.concatenate(chosen)
        self._state[held.blocks[places]] = 0
        return places

    def spare_bytes(self, held: Holdings, pressure: Pressure, horizon: float) -> int:
        """Room for look-ahead that costs no block needed within `horizon` opens, nor one in use."""
        rank = self._rank(held, pressure, pressure.capacity_bytes)
        keep = (rank > _NEEDED_LATER) | ((rank == _NEEDED_LATER) & (held.next_use < horizon))
        return pressure.capacity_bytes - int(held.sizes[keep].sum())

    def _rank(self, held: Holdings, pressure: Pressure, room_bytes: int) -> np.ndarray:
        self._grow(held.blocks)
        state = self._state[held.blocks]
        planned = np.isfinite(held.next_use)
        free = ~(planned | held.pinned | held.dead)
        in_hand = self._in_hand(held)
        resident = state & _RESIDENT != 0
        rank = np.where(resident, _IDLE, _PASSING).astype(np.uint8)

        passing = self._oldest_first(held, np.flatnonzero(free & ~resident & ~in_hand))
        newest = _until(passing[::-1], held.sizes, pressure.capacity_bytes * PROBATION_SHARE)
        newest = newest[
            self._used[held.blocks[newest]] > self._clock - len(held.blocks) * held.thinning
        ]
        passing = passing[: len(passing) - len(newest)]

        # Probation ends well for as many as there is room for, then for those that came back.
        vacant_bytes = room_bytes - int(held.sizes[~held.dead].sum() - held.sizes[passing].sum())
        promoted = passing[np.cumsum(held.sizes[passing]) <= vacant_bytes]
        residents = np.flatnonzero(free & resident)
        returners, stale = self._exchange(held, passing[len(promoted) :], residents)
        rank[promoted] = rank[returners] = _IDLE
        self._state[held.blocks[np.append(promoted, returners)]] |= _RESIDENT

        if planned.any():  # a job without a plan keeps a share against those with one
            sound = np.setdiff1d(residents[state[residents] & _STRAY != 0], stale, True)
            strays = np.concatenate([self._oldest_first(held, sound)[::-1], passing])
            strays = strays[state[strays] & _STRAY != 0]
            share_bytes = pressure.capacity_bytes * min(pressure.stray_share, 0.5)
            kept = strays[np.cumsum(held.sizes[strays]) <= share_bytes]
            rank[kept] = _IN_USE
            self._state[held.blocks[kept]] |= _RESIDENT

        rank[planned] = _NEEDED_LATER
        rank[newest] = rank[in_hand] = _IN_USE
        rank[stale] = _STALE
        rank[held.next_use < pressure.soon] = _NEEDED_SOON
        rank[held.pinned] = _PINNED
        rank[held.dead] = _DEAD
        return rank

    def _in_order(self, held: Holdings, rank: np.ndarray, level: int) -> np.ndarray:
        """The blocks of one rank, the first to go first."""
        members = np.flatnonzero(rank == level)
        if level in (_NEEDED_LATER, _FAIR_SHARE, _NEEDED_SOON):
            return members[np.argsort(-held.next_use[members])]
        return self._oldest_first(held, members)

    def _keep_shares(self, held: Holdings, rank: np.ndarray, users: Users) -> None:
        levels = [self._in_order(held, rank, level) for level in range(_STALE, _PINNED)]
        best_first = np.concatenate(levels)[::-1]
        owners = users.owners[best_first]
        for user in np.flatnonzero(np.bincount(owners)[1:]) + 1:
            theirs = best_first[owners == user]
            kept = theirs[np.cumsum(held.sizes[theirs]) <= users.share_bytes]
            self._state[held.blocks[kept[rank[kept] == _PASSING]]] |= _RESIDENT
            rank[kept] = np.maximum(rank[kept], _FAIR_SHARE)

    def _in_hand(self, held: Holdings) -> np.ndarray:
        """Of each open file, the block that was read last and those that await their reader.

        No plan protects them: the next use that it gives an open file is in the next epoch.
        They do not wait for ever, as a loader may keep a file open and never come back to it.
        """
        places = np.flatnonzero(held.open_file)
        patience = _PATIENCE * len(held.blocks) * held.thinning
        lapsed = self._used[held.blocks[places]] <= self._clock - patience
        # For good, or each of them that gave way to smaller blocks would buy the others more time.
        self._state[held.blocks[places[lapsed]]] &= _RESIDENT | _STRAY
        places = places[~lapsed]
        unread = self._state[held.blocks[places]] & _UNREAD != 0
        read = self._oldest_first(held, places[~unread])[::-1]
        in_hand = np.zeros(len(held.blocks), bool)
        in_hand[places[unread]] = True
        in_hand[read[np.unique(held.open_file[read], return_index=True)[1]]] = True
        return in_hand

    def _exchange(
        self, held: Holdings, passing: np.ndarray, residents: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Blocks on probation that came back, and the residents that they prove stale."""
        before = self._used_before[held.blocks[passing]]
        passing, before = passing[before > 0], before[before > 0]
        ages = np.array([*self._hit_ages, self._clock], np.int64)
        stale_before = np.minimum(before, ages[np.searchsorted(self._hit_times, before)])
        order = np.argsort(-stale_before, kind="stable")
        passing, stale_before = passing[order], stale_before[order]
        # Sorting every resident would cost most of a ranking, and in a steady state none is stale.
        suspect = self._used[held.blocks[residents]] < stale_before.max(initial=0)
        residents = self._oldest_first(held, residents[suspect])
        # Pair them by size: the strongest claim meets the oldest resident.
        ends = np.cumsum(held.sizes[residents])
        last_needed = np.searchsorted(ends, np.cumsum(held.sizes[passing]))
        ages = np.append(self._used[held.blocks[residents]], self._clock)
        count = int(np.count_nonzero(ages[last_needed] < stale_before))
        return passing[:count], residents[: last_needed[count - 1] + 1 if count else 0]

    def _note_hits(self, blocks: np.ndarray, now: int) -> None:
        hits = blocks[self._state[blocks] & _RESIDENT != 0]
        if len(hits):
            self._mark_hit(int(self._used[hits].min()), now)

    def _mark_hit(self, previous_use: int, now: int) -> None:
        keep = bisect_left(self._hit_ages, previous_use)
        self._hit_times[keep:], self._hit_ages[keep:] = [now], [previous_use]
        if len(self._hit_times) >= _MOST_HIT_MARKS:  # merge pairs, erring towards "was hit"
            self._hit_times, self._hit_ages = self._hit_times[1::2], self._hit_ages[::2]

    def _turn_back(self, reads: int) -> None:
        """All that was used longer ago than that counts as equally old."""
        self._clock -= reads
        for times in (self._used, self._used_before):
            np.subtract(times.clip(reads + 1), reads, out=times, where=times != 0)
        for marks in (self._hit_times, self._hit_ages):
            marks[:] = [time and max(time - reads, 1) for time in marks]

    def _oldest_first(self, held: Holdings, places: np.ndarray) -> np.ndarray:
        return places[np.argsort(self._used[held.blocks[places]], kind="stable")]

    def _grow(self, blocks: np.ndarray) -> None:
        missing = int(blocks.max(initial=0)) + 1 - len(self._state)
        if missing > 0:
            length = len(self._state) + missing + min(len(self._state) // 4, _MOST_GROWTH)
            self._used = sparse.lengthened(self._used, length)
            self._used_before = sparse.lengthened(self._used_before, length)
            self._state = sparse.lengthened(self._state, length)


def _until(places: np.ndarray, sizes: np.ndarray, amount: float) -> np.ndarray:
    """The shortest head of `places` whose sizes reach `amount`, or all of it."""
    return places[: int(np.searchsorted(np.cumsum(sizes[places]), amount)) + (amount > 0)]
