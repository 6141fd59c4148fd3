"""Reads the rest of an epoch's order out of a sampler that has just begun it.

Nearly every sampler shuffles a whole list and then walks it. That list hangs off the suspended
generators, and can be read without running any of the sampler's code. A list is believed only if
the items just taken from it are the batch that came out.
"""

from __future__ import annotations

import gc
import itertools
import operator
import types
from typing import Any, Iterator, Sequence, cast

MAX_OBJECTS = 256  # looked at in one search
MAX_STRIDE = 4096  # ranks that take turns at one list

_WALKERS: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))
_HOLDERS = (types.GeneratorType, types.FrameType, types.CellType, zip, map, enumerate)


def as_indices(value: Any) -> list[int] | None:
    """An index or a (nested) batch of them as a flat list, or None if they are not integers."""
    if getattr(value, "ndim", 0):
        value = value.tolist()
    try:
        if not isinstance(value, (list, range)):
            return [operator.index(value)]
        if value and _is_batch(value[0]):
            value = itertools.chain.from_iterable(cast(Any, value))
        return list(map(operator.index, value))
    except TypeError:
        return None


def peek(iterator: Any, batch: list[int], shards: int) -> Sequence[Any] | None:
    """The indices that `iterator` yields from `batch` on, which it has just yielded.

    `shards` is the number of processes that are dealt whole batches in turn, as by Accelerate.
    """
    orders: list[Sequence[Any]] = []
    for items, taken in _walked_lists(iterator, len(batch) * shards):
        if not 0 < taken <= len(items):
            continue
        if _is_batch(items[0]):
            batches = _dealt(items, taken, batch, 1, shards)
            order = batches and as_indices(list(batches))
        else:
            order = _dealt(items, taken, batch, len(batch), shards) or _strided(items, taken, batch)
        if order:
            orders.append(order)
    return max(orders, key=len, default=None)  # the others are buffers on the way


def _is_batch(item: Any) -> bool:
    return getattr(item, "ndim", 0) > 0 or isinstance(item, list)


def _walked_lists(iterator: Any, most_taken: int) -> Iterator[tuple[Sequence[Any], int]]:
    """Each sequence that `iterator` is in the middle of, with the number of items taken from it."""
    found, seen = [iterator], set()
    for holder in itertools.islice(found, MAX_OBJECTS):
        kind = type(holder)
        if id(holder) in seen:
            continue
        seen.add(id(holder))
        if kind in _WALKERS or (kind.__module__, kind.__name__) == ("builtins", "iterator"):
            _, (items,), *position = holder.__reduce__()
            if isinstance(items, range) and position == [None]:  # from 3.12 on, only the rest
                start = items.start - most_taken * items.step
                yield range(start, items.stop, items.step), most_taken
            elif position and type(items) in (list, range):
                yield items, position[0]
            elif position and type(items) is tuple:
                yield list(items), position[0]
            elif position and type(items).__name__ == "ndarray":
                yield items.tolist(), position[0]
        elif kind in _HOLDERS or kind.__module__ == "itertools":
            found += gc.get_referents(holder)
        elif kind is tuple:
            found += holder[:4]  # how `zip` holds its iterators


def _dealt(
    items: Sequence[Any], taken: int, batch: list[int], width: int, shards: int
) -> Sequence[Any] | None:
    """The order, if `batch` is one of the last `shards` runs of `width` items."""
    for start in range(taken - width, max(taken - width * shards, 0) - 1, -width):
        if as_indices(items[start : start + width]) == batch:
            if shards == 1:
                # A copy touches every item, and so every page shared with the forked workers.
                return items[start:] if start else items
            runs = range(start, len(items), width * shards)
            return [item for run in runs for item in items[run : run + width]]
    return None


def _strided(items: Sequence[Any], taken: int, batch: list[int]) -> Sequence[Any] | None:
    """The order, if `batch` is every n-th item, as `islice(order, rank, None, world)` gives."""
    if len(batch) < 2 or as_indices(items[taken - 1]) != batch[-1:]:
        return None
    for stride in range(2, min((taken - 1) // (len(batch) - 1), MAX_STRIDE) + 1):
        start = taken - 1 - stride * (len(batch) - 1)
        if items[start] == batch[0] and as_indices(items[start:taken:stride]) == batch:
            return items[start::stride]
    return None
