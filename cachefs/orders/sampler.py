"""PyTorch's `DistributedSampler` order, computed with numpy alone."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from cachefs.errors import CachefsError

MAX_ITEMS = (2**32 - 1) // 20 - 1  # beyond it PyTorch shuffles another way
DRAWS_AT_ONCE = 1 << 16


def permutation(count: int, seed: int) -> npt.NDArray[np.int64]:
    """What `torch.randperm(count)` gives on a CPU generator seeded with `seed`."""
    if count > MAX_ITEMS:
        raise CachefsError(f"cannot order more than {MAX_ITEMS:,} lines; use `cachefs run`")
    # numpy's legacy generator seeds MT19937 as PyTorch does, and is frozen.
    twister = np.random.RandomState(seed & 0xFFFFFFFF)
    items = array("q", range(count))
    for start in range(0, count - 1, DRAWS_AT_ONCE):
        places = np.arange(start, min(start + DRAWS_AT_ONCE, count - 1))
        draws = twister.randint(0, 1 << 32, len(places), dtype=np.uint32)
        for here, there in enumerate((places + draws % (count - places)).tolist(), start):
            items[here], items[there] = items[there], items[here]
    return np.array(items, dtype=np.int64)


def distributed_order(
    count: int,
    seed: int,
    epoch: int,
    world_size: int = 1,
    ranks: Sequence[int] = (0,),
    drop_last: bool = False,
) -> npt.NDArray[np.int64]:
    """The indices that `ranks` read, taking turns as they do when they run side by side."""
    steps = count // world_size if drop_last else -(-count // world_size)
    turns = np.arange(steps)[:, None] * world_size + np.array(ranks, dtype=np.int64)
    return permutation(count, seed + epoch)[turns.ravel() % max(count, 1)]
