"""Tries seeds against sightings, the likeliest first.

Each search is a generator that yields a match or None every few hundredths of a second, so that
its caller decides how long it runs. It takes one sighting for each list that the samples might
be indices of, since most of the work is the same for all. The caller may renew them meanwhile.
"""

from __future__ import annotations

import functools
import heapq
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from cachefs.infer.evidence import Match, Sighting
from cachefs.infer.shuffles import Kind, Shuffle, picks
from cachefs.infer.twister import LAG, Words, draws, first_draws, heads

Search = Iterator[Match | None]
Stretch = tuple[int, int, int]  # a seed, and the start and length of some of its draws

SMALL_SEEDS = 1 << 16
# What scripts pass to `manual_seed`, roughly by how often.
USUAL_SEEDS = (
    *(42, 0, 1, 1234, 123, 3407, 2, 7, 1337, 12345, 10, 100, 3, 5, 666, 777, 999, 1000, 1111),
    *(123456, *range(2026, 2017, -1)),
)

_ULTRALYTICS_SEED = 6148914691236517205 - 1 & 0xFFFFFFFF  # without ranks
_LIKELY_SEEDS = sorted({*range(128), *USUAL_SEEDS, _ULTRALYTICS_SEED})
_LIKELY_PLACES = 6144  # so ranks of a very large world, and a late look
_WORKER_SEED_DRAWS = 2  # a loader takes these from the generator before its sampler does
_SAMPLER_SEED_DRAW = _WORKER_SEED_DRAWS + 1  # that seed is two draws, of which the second counts
_START_PLACES = 16
_SMALL_WORLD_PLACES = 64  # of which one rank in 16 opens enough; a third of the work of `LAG`
_EARLY_DRAWS = 64
_SEEDS_AT_ONCE = 1 << 14
_FIRST_STRETCH, _LONGEST_STRETCH = 1 << 12, 1 << 18
_MOST_DRAWS = 1 << 27  # into the likeliest stream; a model takes one or two for each parameter
_EPOCHS_AHEAD = 3


def likely_seeds(sightings: Sequence[Sighting]) -> Search:
    """What most scripts use. It takes two hundredths of a second."""
    yield from _own_seeds(sightings, _LIKELY_SEEDS, _likely_draws())
    seeds = np.array(USUAL_SEEDS, np.uint32).repeat(_EARLY_DRAWS)
    drawn = heads(USUAL_SEEDS, _EARLY_DRAWS).T.ravel()
    yield among(
        sightings, drawn, lambda at: Shuffle(Kind.GLOBAL, int(seeds[at]), at % _EARLY_DRAWS)
    )


def small_seeds(sightings: Sequence[Sighting]) -> Search:
    """Samplers with a seed of their own, and `manual_seed` just before the loader starts."""
    pieces = np.arange(SMALL_SEEDS, dtype=np.uint32).reshape(-1, _SEEDS_AT_ONCE)
    after_manual_seed = []
    for seeds in pieces:
        drawn = first_draws(seeds, _SMALL_WORLD_PLACES)
        after_manual_seed.append(drawn[_SAMPLER_SEED_DRAW].copy())
        yield from _own_seeds(sightings, seeds.tolist(), drawn)
    for seeds, drawn in zip(pieces, after_manual_seed, strict=True):
        yield _after_manual_seed(sightings, seeds, drawn)
    for seeds in pieces:
        yield from _own_seeds(sightings, seeds.tolist(), first_draws(seeds, LAG))


def global_streams(sightings: Sequence[Sighting], stretches: Iterator[Stretch]) -> Search:
    """`shuffle=True` takes its seed from wherever the script has left the global generator."""
    for stretch in stretches:
        yield _in_global_stream(sightings, *stretch)


def stretches(known: Sequence[Shuffle] = ()) -> Iterator[Stretch]:
    """The usual seeds' streams, each followed the further the likelier it is; `known` ones lead."""
    streams = [(each.seed, each.offset) for each in known if each.kind is Kind.GLOBAL]
    streams += [(seed, 0) for seed in USUAL_SEEDS]
    queue = [(0, rank, 0) for rank in range(len(streams))]
    while queue[0][0] < _MOST_DRAWS:
        _, rank, done = queue[0]
        length = min(max(3 * done, _FIRST_STRETCH), _LONGEST_STRETCH)
        yield streams[rank][0], streams[rank][1] + done, length
        weight = max(rank * rank, 1)
        heapq.heapreplace(queue, ((done + length) * weight, rank, done + length))


def sequel(sighting: Sighting, earlier: Shuffle) -> Match | None:
    """A quick look for the same shuffle, as another rank reads it, or one of its next epochs."""
    if found := sighting.match(earlier):
        return found
    if earlier.kind is Kind.GLOBAL:
        return _in_global_stream([sighting], earlier.seed, earlier.offset, _FIRST_STRETCH)
    if earlier.kind is Kind.STEPPED:
        for ahead in range(1, _EPOCHS_AHEAD + 1):
            if found := sighting.match(earlier._replace(offset=earlier.offset + ahead)):
                return found
        # At its first draw, a generator that runs on cannot be told from one that is seeded anew.
        earlier = Shuffle(Kind.GENERATOR, earlier.seed + earlier.offset)
    if earlier.kind is not Kind.GENERATOR:
        return None
    stream = draws(earlier.seed, earlier.offset, 2 * _EPOCHS_AHEAD * sighting.count)
    starts = sighting.may_start_with(stream[:-_START_PLACES])
    drawn = stream[starts + np.arange(_START_PLACES)[:, None]]
    for column in sighting.nominees(picks(sighting.count, drawn)):
        if found := sighting.match(earlier._replace(offset=earlier.offset + int(starts[column]))):
            return found
    return None


def among(
    sightings: Sequence[Sighting], seeds: Words, shuffle_at: Callable[[int], Shuffle]
) -> Match | None:
    """Try seeds for a shuffle that is read from its first place. Nearly all fail at that one."""
    if not sightings:
        return None
    first = first_draws(seeds, 1)[0]
    left = np.concatenate([sighting.may_start_with(first) for sighting in sightings])
    drawn = first_draws(seeds[left], _START_PLACES)
    for sighting in sightings:
        for column in sighting.nominees(picks(sighting.count, drawn)):
            if found := sighting.match(shuffle_at(int(left[column]))):
                return found
    return None


@functools.cache
def _likely_draws() -> Words:
    return heads(_LIKELY_SEEDS, _LIKELY_PLACES)


def _own_seeds(sightings: Sequence[Sighting], seeds: Sequence[int], drawn: Words) -> Search:
    for kind, offset, places in (
        (Kind.STEPPED, 0, len(drawn)),
        (Kind.GENERATOR, _WORKER_SEED_DRAWS, _START_PLACES),
    ):
        for count in dict.fromkeys(sighting.count for sighting in sightings):
            picked = picks(count, drawn[offset:][: min(places, count // 2)])
            for sighting in [each for each in sightings if each.count == count]:
                for column in sighting.nominees(picked):
                    yield sighting.match(Shuffle(kind, seeds[column], offset))
            yield None


def _after_manual_seed(sightings: Sequence[Sighting], seeds: Words, drawn: Words) -> Match | None:
    return among(
        sightings, drawn, lambda at: Shuffle(Kind.GLOBAL, int(seeds[at]), _SAMPLER_SEED_DRAW)
    )


def _in_global_stream(
    sightings: Sequence[Sighting], seed: int, start: int, length: int
) -> Match | None:
    seeds = draws(seed, start, length)
    return among(sightings, seeds, lambda at: Shuffle(Kind.GLOBAL, seed, start + at))
