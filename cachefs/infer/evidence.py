"""Judges shuffles by the samples that were seen.

Under the right shuffle, each thread moves through the order in small forward steps, whatever the
batch size and the workers. Under a wrong one its places are random, so the chance of such steps
can be worked out. A shuffle is accepted only if none of all 2**32 seeds should fit so well by luck.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cachefs.infer.shuffles import Indices, Share, Shuffle, picks
from cachefs.infer.twister import Words

FEWEST_SAMPLES = 64  # in a list

_PROOF_BITS = 32 + 24
_TRAIL_BITS = 12  # for a trail to belong to a shuffle that is proven
_JUDGED_PLACES = 1 << 15
_JUDGED_OPENS = 64  # of each trail
_FIRST_OPENS, _FIRST_OPENS_EACH = 64, 8
_NOMINEES_PER_DEPTH = 3
_PICKS_AT_ONCE = 1 << 16  # which stay in the processor's cache
_ROUNDS_TO_BELIEVE = 6


class Match(NamedTuple):
    sighting: Sighting
    shuffle: Shuffle
    shares: list[Share]
    trails: list[int]  # which of the sighting's it explains


class Sighting:
    """What each thread opened first, as indices into one list of `count` samples."""

    def __init__(self, count: int, trails: Sequence[Sequence[int]]) -> None:
        self.count, self.trails = count, trails
        seen: set[int] = set()
        self._judged = []
        for trail in trails:  # a sample that comes again is no new evidence
            fresh = [each for each in dict.fromkeys(trail[:_JUDGED_OPENS]) if each not in seen]
            seen.update(fresh)
            self._judged.append(fresh)
        each = max(min(_FIRST_OPENS, count // 8) // len(trails), _FIRST_OPENS_EACH)
        self._firsts = np.array([sample for trail in self._judged for sample in trail[:each]])
        self._is_first, self._is_judged = np.zeros((2, count), bool)
        self._is_first[self._firsts] = self._is_judged[list(seen)] = True

    @property
    def is_unshuffled(self) -> bool:
        steps = [b - a for trail in self._judged for a, b in itertools.pairwise(trail)]
        return sum(step > 0 for step in steps) > 0.95 * len(steps)

    def is_like(self, other: Sighting) -> bool:
        return (self.count, self.trails) == (other.count, other.trails)

    def may_start_with(self, drawn: Words) -> Indices:
        """Which of these draws, as a shuffle's first, give a sample that was opened early."""
        return np.flatnonzero(self._is_first.take(picks(self.count, drawn[None])[0]))

    def nominees(self, picked: Words) -> Iterator[int]:
        """The columns of `picks` whose first places hold more of the first opens than is likely."""
        pieces = np.array_split(picked, picked.size // _PICKS_AT_ONCE + 1)
        hits = np.concatenate([self._is_first.take(piece) for piece in pieces])
        counts, chance = np.zeros(picked.shape[1], np.uint16), len(self._firsts) / self.count
        named, depth = set(), 0
        while depth < len(picked) and len(counts):
            start, depth = depth, min(max(2 * depth, 4), len(picked))
            counts += hits[start:depth].sum(0, np.uint16)
            most = int(counts.max())
            if most > 2 and _surprise_bits(depth, most, chance) > math.log2(len(counts)) - 2:
                best = np.flatnonzero(counts == most)[:_NOMINEES_PER_DEPTH].tolist()
                yield from (column for column in best if column not in named)
                named.update(best)
        # One rank of many leaves so few hits that only their order stands out.
        some = np.flatnonzero(counts > 2)
        columns, places = np.nonzero(hits[:, some].T)
        sorter = self._firsts.argsort()
        turns = sorter[self._firsts.searchsorted(picked[places, some[columns]], sorter=sorter)]
        in_turn = np.bincount(columns[1:][(np.diff(turns) == 1) & (np.diff(columns) == 0)])
        for best in np.argsort(-in_turn)[:_NOMINEES_PER_DEPTH].tolist():
            if in_turn[best] > 1 and some[best] not in named:
                yield int(some[best])

    def match(self, shuffle: Shuffle) -> Match | None:
        order = shuffle.order(self.count, _JUDGED_PLACES)
        found = np.flatnonzero(self._is_judged[order])
        place_of = dict(zip(order[found].tolist(), found.tolist(), strict=True))
        proof, fitting = 0.0, {}
        for number, trail in enumerate(self._judged):
            places = [place_of[sample] for sample in trail if sample in place_of]
            bits = self._trail_bits(places, len(trail)) - math.log2(len(self._judged))
            if bits > _TRAIL_BITS and _is_steady([place_of.get(sample) for sample in trail]):
                proof += bits
                fitting[number] = places
        if proof <= _PROOF_BITS:
            return None
        return Match(self, shuffle, _shares(list(fitting.values())), list(fitting))

    def _trail_bits(self, places: list[int], opens: int) -> float:
        """Minus the logarithm of the chance that random places take so many steps so small."""
        steps = sorted(b - a for a, b in itertools.pairwise(places) if b > a)
        return max(
            (
                taken * math.log2(self.count / step) - math.log2(math.comb(opens, taken) * opens)
                for taken, step in enumerate(steps, 1)
            ),
            default=0.0,
        )


def batches_taken(opened: np.ndarray) -> Share | None:
    """The share of a reader that has opened these places, if they come in runs of one pattern."""
    edges = np.flatnonzero(np.diff(opened, prepend=False, append=False))
    starts, widths = edges[::2], edges[1::2] - edges[::2]
    # The first runs came before the plan, and the last are still being read.
    rounds = zip(np.diff(starts).tolist(), starts.tolist(), widths.tolist(), strict=False)
    shares = Counter(Share(period, start % period, width) for period, start, width in rounds)
    for share, times in shares.most_common(1):
        behind = opened[: starts[-1] // 2]
        if times >= max(_ROUNDS_TO_BELIEVE, len(starts) // 2) and behind.mean() < 0.6:
            return share
    return None


def _is_steady(places: list[int | None]) -> bool:
    """Whether nearly all go forward. Against a list that is only partly right, many do not.

    Files may have been opened before the first sample, and the last may lie beyond what is judged.
    """
    known = [at for at, place in enumerate(places) if place is not None]
    start = min(known[: len(known) // 4 + 1], key=lambda at: places[at] or 0)
    run = [place for place in places[start:] if place is not None]
    misfits = known[-1] + 1 - start - len(run) + sum(b < a for a, b in itertools.pairwise(run))
    return misfits <= len(run) // 16


def _surprise_bits(tries: int, hits: int, chance: float) -> float:
    """Of that many hits, if they are more than expected."""
    if hits <= tries * chance:
        return 0.0
    ways = math.lgamma(tries + 1) - math.lgamma(hits + 1) - math.lgamma(tries - hits + 1)
    return -(ways + hits * math.log(chance) + (tries - hits) * math.log1p(-chance)) / math.log(2)


def _shares(trails: list[list[int]]) -> list[Share]:
    """Within a batch, a rank steps by the world size. A stray open's steps do not recur."""
    steps = Counter(b - a for trail in trails for a, b in itertools.pairwise(trail) if b > a)
    world = math.gcd(*(step for step, times in steps.items() if times > 1)) or 1
    ranks = {Counter(place % world for place in trail).most_common(1)[0][0] for trail in trails}
    return [Share(world, rank) for rank in sorted(ranks)]
