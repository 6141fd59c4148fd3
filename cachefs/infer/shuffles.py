"""The shuffles that PyTorch's samplers make, and how each epoch's comes from the script's seed."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from cachefs.infer.twister import Words, draws

Indices = npt.NDArray[np.integer]

MAX_ITEMS = (2**32 - 1) // 20 - 1  # beyond it PyTorch shuffles another way


class Kind(enum.Enum):
    STEPPED = enum.auto()  # seeded anew with seed + epoch: DistributedSampler, Hugging Face
    GENERATOR = enum.auto()  # one generator of the loader's own, which runs on
    GLOBAL = enum.auto()  # seeded anew with a draw of the generator that `manual_seed` set
    UNSEEDED = enum.auto()  # the same, where that generator is not known


class Shuffle(NamedTuple):
    """One epoch's shuffle."""

    kind: Kind
    seed: int
    offset: int = 0  # epochs for STEPPED; else draws of the generator that has `seed`

    def order(self, count: int, length: int | None = None) -> Indices:
        """The first `length` of `count` samples."""
        seed, start = self.seed, 0
        if self.kind is Kind.GENERATOR:
            start = self.offset
        elif self.kind is Kind.GLOBAL:
            seed = int(draws(seed, self.offset, 1)[0])
        else:
            seed += self.offset
        return permutation(count, draws(seed, start, min(length or count, count)))

    def usual_gap(self, count: int) -> int:
        """By how much `offset` grows each epoch; 0 if that has to be seen."""
        # RandomSampler shuffles twice, with count - 1 draws, and the loader seeds its workers.
        return {Kind.STEPPED: 1, Kind.GENERATOR: 2 * count}.get(self.kind, 0)

    def describe(self, shares: Sequence[Share]) -> str:
        """As the script's author would put it."""
        world, _, width = shares[0]
        ranks = sorted(share.first for share in shares)
        is_distributed = world > 1 and width == 1
        sampler = {
            Kind.STEPPED: "DistributedSampler" if is_distributed else "seeded sampler",
            Kind.GENERATOR: "shuffle=True with a generator",
            Kind.GLOBAL: "shuffle=True after manual_seed",
            Kind.UNSEEDED: "shuffle=True",
        }[self.kind]
        parts = [sampler, "seed worked out" if self.kind is Kind.UNSEEDED else f"seed {self.seed}"]
        if width > 1:
            parts.append(f"{width} samples in every {world}")
        elif len(ranks) > 2 and ranks[-1] - ranks[0] == len(ranks) - 1:
            parts.append(f"ranks {ranks[0]} to {ranks[-1]} of {world}")
        elif is_distributed:
            parts.append(f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))} of {world}")
        return ", ".join(parts)


def picks(count: int, drawn: Words) -> Words:
    """`randperm` swaps place i with this one. `drawn` has a row for each i."""
    places = np.arange(len(drawn), dtype=np.uint32).reshape(-1, *[1] * (drawn.ndim - 1))
    left = np.uint32(count) - places
    picked = drawn // left  # vectorised, unlike the remainder
    picked *= left
    np.subtract(drawn, picked, picked)
    picked += places
    return picked


def permutation(count: int, drawn: Words) -> Indices:
    """As many places of `torch.randperm(count)` as there are draws.

    A swap yields the place that it picks, unless an earlier swap picked that too. Then it yields
    what that swap left there: what stood at its own place, which may itself have been left there.
    """
    length = len(drawn)
    keys = picks(count, drawn).astype(np.int64) << 32 | np.arange(length)
    keys.sort()
    picked, swaps = keys >> 32, keys & 0xFFFFFFFF
    again = np.flatnonzero(picked[1:] == picked[:-1])
    is_last = picked < length
    is_last[again] = False
    stood = np.arange(length)
    stood[picked[is_last]] = swaps[is_last]
    while not np.array_equal(further := stood[stood], stood):
        stood = further
    picked[again + 1] = stood[swaps[again]]
    order = np.empty(length, np.int64)
    order[swaps] = picked
    return order


class Share(NamedTuple):
    """The places of a shuffle that one reader takes: `width` in a row out of every `period`."""

    period: int = 1
    first: int = 0
    width: int = 1

    def of(self, order: Indices) -> Indices:
        """The last round is filled up from the start, as samplers do."""
        rounds = np.arange(0, len(order), self.period)[:, None]
        return order[(rounds + self.first + np.arange(self.width)).ravel() % len(order)]
