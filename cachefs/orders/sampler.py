"""PyTorch's `DistributedSampler` order, computed with numpy alone."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from cachefs.errors import CachefsError
from cachefs.infer.shuffles import MAX_ITEMS, Indices, Kind, Shuffle


def permutation(count: int, seed: int) -> Indices:
    """What `torch.randperm(count)` gives on a CPU generator seeded with `seed`."""
    if count > MAX_ITEMS:
        raise CachefsError(f"cannot order more than {MAX_ITEMS:,} lines; use `cachefs run`")
    return Shuffle(Kind.STEPPED, seed).order(count)


def distributed_order(
    count: int,
    seed: int,
    epoch: int,
    world_size: int = 1,
    ranks: Sequence[int] = (0,),
    drop_last: bool = False,
) -> Indices:
    """The indices that `ranks` read, taking turns as they do when they run side by side."""
    steps = count // world_size if drop_last else -(-count // world_size)
    turns = np.arange(steps)[:, None] * world_size + np.array(ranks, dtype=np.int64)
    return permutation(count, seed + epoch)[turns.ravel() % max(count, 1)]
