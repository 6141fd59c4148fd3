"""MT19937, PyTorch's generator on the CPU: one seed's long stream, or the start of many at once.

Seeding fills 624 words, each from the one before. Draw k is then made of words k, k + 1 and
k + 397, so a seed's first draws cost 400 steps and no state.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

import numpy as np
import numpy.typing as npt

Words = npt.NDArray[np.uint32]

LAG = 227  # draw k + LAG is made of draw k and of words k + LAG and k + LAG + 1

_FAR_WORD = 397
_MULTIPLIER = np.uint32(1812433253)
_DIVISOR = np.uint32(pow(1812433253, -1, 1 << 32))
_MATRIX = np.uint32(0x9908B0DF)
_TOP, _REST = np.uint32(1 << 31), np.uint32((1 << 31) - 1)
_THIRTY = np.uint32(30)
_SEEDS_AT_ONCE = 1 << 15  # two such arrays stay in the processor's cache
_SKIPPED_AT_ONCE = 1 << 18


class _Stream:
    """Remembers its place, as epochs ask for ever later draws."""

    def __init__(self, seed: int) -> None:
        # numpy's legacy generator seeds as PyTorch does, and is frozen.
        self._seed, self._source, self._place = seed, np.random.RandomState(seed), 0

    def read(self, start: int, count: int) -> Words:
        if start < self._place:
            self._source.seed(self._seed)
            self._place = 0
        while self._place < start:
            self._take(min(start - self._place, _SKIPPED_AT_ONCE))
        return self._take(count)

    def _take(self, count: int) -> Words:
        self._place += count
        return self._source.randint(0, 1 << 32, count, dtype=np.uint32)


_stream = functools.lru_cache(maxsize=1024)(_Stream)


def draws(seed: int, start: int, count: int) -> Words:
    """A stretch of what a generator yields after `manual_seed(seed)`."""
    return _stream(seed & 0xFFFFFFFF).read(start, count)


def heads(seeds: Iterable[int], count: int) -> Words:
    """The first `count` draws of a few seeds, a column for each."""
    source, rows = np.random.RandomState(0), []
    for seed in seeds:
        source.seed(seed)  # a new generator takes ten times as long
        rows.append(source.randint(0, 1 << 32, count, dtype=np.uint32))
    return np.ascontiguousarray(np.transpose(rows))


def first_draws(seeds: Words, count: int) -> Words:
    """The first `count` (at most LAG) draws of each seed, a column for each."""
    result = np.empty((count, len(seeds)), np.uint32)
    for start in range(0, len(seeds), _SEEDS_AT_ONCE):
        rows = result[:, start : start + _SEEDS_AT_ONCE]
        word = seeds[start : start + _SEEDS_AT_ONCE].copy()
        for index in range(count):
            before = word.copy()
            step_forward(word, index, index + 1)
            rows[index] = twist(before, word)
        step_forward(word, count, _FAR_WORD)
        for index in range(count):
            rows[index] = _temper(rows[index] ^ word)
            step_forward(word, _FAR_WORD + index, _FAR_WORD + index + 1)
    return result


def step_forward(words: Words, index: int, later: int) -> None:
    """Turn the seeding's words number `index` into those number `later`, in place."""
    spare = np.empty_like(words)
    for number in np.arange(index + 1, later + 1, dtype=np.uint32):
        np.right_shift(words, _THIRTY, spare)
        np.bitwise_xor(words, spare, words)
        np.multiply(words, _MULTIPLIER, words)
        np.add(words, number, words)


def step_back(words: Words, index: int, earlier: int) -> None:
    """The reverse of `step_forward`. Word 0 is the seed."""
    for start in range(0, len(words), _SEEDS_AT_ONCE):
        part = words[start : start + _SEEDS_AT_ONCE]
        spare = np.empty_like(part)
        for number in np.arange(index, earlier, -1, dtype=np.uint32):
            np.subtract(part, number, part)
            np.multiply(part, _DIVISOR, part)
            np.right_shift(part, _THIRTY, spare)
            np.bitwise_xor(part, spare, part)


def twist(word: Words, following: Words) -> Words:
    joined = word & _TOP | following & _REST
    return joined >> 1 ^ (joined & 1) * _MATRIX


def untwist(twisted: Words) -> Words:
    """The top bit of `twist`'s first word, joined to the other bits of its second."""
    odd = twisted >> np.uint32(31)
    return (twisted ^ odd * _MATRIX) << np.uint32(1) | odd


def _temper(words: Words) -> Words:
    words ^= words >> 11
    words ^= words << 7 & np.uint32(0x9D2C5680)
    words ^= words << 15 & np.uint32(0xEFC60000)
    words ^= words >> 18
    return words


def untemper(drawn: Words) -> Words:
    """The words of the state that gave these draws."""
    words = drawn ^ drawn >> np.uint32(18)
    words ^= words << 15 & np.uint32(0xEFC60000)
    known: Words = words
    for _ in range(4):
        known = words ^ known << 7 & np.uint32(0x9D2C5680)
    known ^= known >> 11 ^ known >> 22
    return known
