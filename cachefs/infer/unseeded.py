"""Works out any seed of a long list's shuffle, from six of its places.

A sample gives its draw away but for a multiple of the list's length, which leaves 2**32 / length
values. Draws 0 and 227 together give word 228 of the seeding, and so the seed; the next such
pairs sieve out most before the 600 steps that it takes to try one. The work grows with the
square of that number, so this is for long lists only.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from cachefs.infer import twister
from cachefs.infer.evidence import Match, Sighting
from cachefs.infer.search import Search, among
from cachefs.infer.shuffles import Kind, Shuffle
from cachefs.infer.twister import LAG, Words

FEWEST_SAMPLES = 600_000

Clue = tuple[int, ...]  # the list's length, and the samples at `_PLACES`

_SIEVES = 2
_PLACES = [place + lag for place in range(_SIEVES + 1) for lag in (0, LAG)]
# The batch size says which worker opened a place. The first stands for every larger one too.
_BATCH_SIZES = (256, 64, 128, 32, 16, 8, 96, 48, 192, 100, 4, 24, 12, 200, 50, 2, 1)
_USUAL_BATCH_SIZES = 6  # tried on the likeliest list before any on the next
_IGNORED_BITS = np.uint32(6)  # so a sieve takes 64 MiB
_PAIRS_AT_ONCE = 1 << 16


def any_seed(sightings: Sequence[Sighting], tried: set[Clue]) -> Search:
    """The trails must be one loader's workers, in the order in which they were started."""
    while untried := [
        (turn + _USUAL_BATCH_SIZES * place, sighting, clue)
        for place, sighting in enumerate(sightings)
        for turn, batch_size in enumerate(_BATCH_SIZES)
        if (clue := _clue(sighting, batch_size)) and clue not in tried
    ]:
        _, sighting, clue = min(untried, key=lambda each: each[0])
        for seeds in _seeds(clue):
            yield _among(sighting, seeds) if len(seeds) else None
        tried.add(clue)


def awaits_opens(sighting: Sighting) -> bool:
    return sighting.count >= FEWEST_SAMPLES and len(sighting.trails[0]) <= _PLACES[-1]


def _among(sighting: Sighting, seeds: Words) -> Match | None:
    return among([sighting], seeds, lambda at: Shuffle(Kind.UNSEEDED, int(seeds[at])))


def _clue(sighting: Sighting, batch_size: int) -> Clue | None:
    samples: list[int] = []
    for place in _PLACES:
        batch, within = divmod(place, batch_size)
        turn, worker = divmod(batch, len(sighting.trails))
        samples += sighting.trails[worker][turn * batch_size + within :][:1]
    is_whole = len(samples) == len(_PLACES) and sighting.count >= FEWEST_SAMPLES
    return (sighting.count, *samples) if is_whole else None


def _seeds(clue: Clue) -> Iterator[Words]:
    """Those that the clue allows, in pieces that take a moment each and may be empty."""
    count, *samples = clue
    states = [
        twister.untemper(
            np.arange((sample - place) % count, 1 << 32, count - place).astype(np.uint32)
        )
        for place, sample in zip(_PLACES, samples, strict=True)
    ]
    pieces: Iterable[Words] = map(_completed, _pairs(*map(twister.untwist, states[:2])))
    for ahead in range(1, _SIEVES + 1):
        sieve = np.zeros(1 << 32 - int(_IGNORED_BITS), bool)
        tops = (np.sort(each) >> _IGNORED_BITS for each in states[2 * ahead :][:2])
        for pairs in _pairs(*tops):
            sieve[pairs.astype(np.intp)] = True
        kept = []
        for words in pieces:
            following = words.copy()
            twister.step_forward(following, LAG + ahead, LAG + ahead + 1)
            twisted = twister.twist(words, following) >> _IGNORED_BITS
            kept.append(following.compress(sieve.take(twisted)))
            yield words[:0]
        pieces = _regrouped(kept)
    for words in pieces:
        twister.step_back(words, LAG + _SIEVES + 1, 0)
        yield words


def _regrouped(pieces: list[Words]) -> list[Words]:
    words = np.concatenate(pieces)
    return np.array_split(words, len(words) // _PAIRS_AT_ONCE + 1)


def _pairs(some: Words, others: Words) -> Iterator[Words]:
    rows = max(_PAIRS_AT_ONCE // len(others), 1)
    for start in range(0, len(some), rows):
        yield (some[start : start + rows, None] ^ others).ravel()


def _completed(joined: Words) -> Words:
    """The words 228 that have these low bits, and follow a word with this top bit."""
    both = np.concatenate([joined, joined ^ np.uint32(1 << 31)])
    before = both.copy()
    twister.step_back(before, LAG + 1, LAG)
    return both.compress((before.reshape(2, -1) ^ joined).ravel() < 1 << 31)
