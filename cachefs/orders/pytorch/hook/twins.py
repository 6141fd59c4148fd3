"""Copies of PyTorch's own samplers that run on a cloned generator, so that no state moves.

A twin gives the orders that `peek` cannot see: those drawn bit by bit, and the next epoch's.
Samplers with an `__iter__` of their own get none, as running it twice could change anything.
"""

from __future__ import annotations

import copy
from typing import Any

import torch

_PACKAGE = "torch.utils.data."


class Twin:
    """Make one just before the sampler yields its first index."""

    def __init__(self, sampler: Any, kind: str) -> None:
        self._kind = kind
        self._sampler = copy.copy(sampler)
        self._order: list[Any] | None = None
        self._next: list[Any] | None = None
        self.epoch: int | None = sampler.epoch if kind == "DistributedSampler" else None
        self.generator = getattr(sampler, "generator", None)
        if kind not in ("DistributedSampler", "SequentialSampler"):
            clone = torch.Generator()
            clone.set_state((self.generator or torch.default_generator).get_state())
            if kind == "RandomSampler" and self.generator is None:
                clone.manual_seed(_draw_seed(clone))
            self._sampler.generator = clone

    @classmethod
    def of(cls, index_sampler: Any) -> Twin | None:
        if _stock_kind(index_sampler) == "BatchSampler":
            index_sampler = index_sampler.sampler
        kind = _stock_kind(index_sampler)
        generator = getattr(index_sampler, "generator", None)
        if kind in (None, "BatchSampler") or (generator and generator.device.type != "cpu"):
            return None
        return cls(index_sampler, str(kind))

    def __len__(self) -> int:
        return len(self._sampler)

    def order(self) -> list[Any]:
        if self._order is None:
            self._order = list(self._sampler)
        return self._order

    def next_order(self, epoch_step: int, draws_worker_seed: bool) -> list[Any] | None:
        """The next epoch's order, or None if it depends on what the script draws until then."""
        if self._next is not None:
            return self._next
        if self.epoch is not None:
            self._sampler.epoch = self.epoch + epoch_step
        elif self._kind != "SequentialSampler":
            if self.generator is None:
                return None
            self.order()
            if draws_worker_seed:
                _draw_seed(self._sampler.generator)
        self._next = list(self._sampler)
        return self._next


def _stock_kind(sampler: Any) -> str | None:
    """The class of PyTorch's whose `__iter__` the sampler uses, if any."""
    method = getattr(type(sampler), "__iter__", None)
    if getattr(method, "__module__", "") not in (_PACKAGE + "sampler", _PACKAGE + "distributed"):
        return None
    kind = getattr(method, "__qualname__", "").partition(".")[0]
    known = ("Batch", "Distributed", "Random", "Sequential", "SubsetRandom", "WeightedRandom")
    return kind if kind[: -len("Sampler")] in known else None


def _draw_seed(generator: Any) -> int:
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator).item())
