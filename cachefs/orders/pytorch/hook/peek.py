"""Reads the rest of an epoch's order out of a sampler that has just begun it.

Nearly every sampler shuffles a whole list and then walks it: with a loop or a counter, yielding
the items or what they point to in another list. That list hangs off the suspended iterators, and
can be read without running any of the sampler's code. A list is believed only if the items just
taken from it are the batch that came out.
"""

from __future__ import annotations

import itertools
import operator
from typing import Any, Iterator, Sequence, Tuple, cast

from .iterators import held_by, near, pipeline, place_of
from .records import is_array, is_integer

MAX_STRIDE = 4096  # ranks that take turns at one list

_Walk = Tuple[Sequence[Any], int]  # a list, and the number of items taken from it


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


def peek(
    iterator: Any, batch: list[int], shards: int, enough: int = 1, batches: int = 0
) -> Sequence[Any] | None:
    """The indices that `iterator` yields from `batch` on, which it has just yielded.

    `shards` is the number of processes that are dealt whole batches in turn, as by Accelerate.
    If the list does not last for all of this one's `batches`, it goes round to its start.
    An order of fewer than `enough` indices is taken for a buffer on the way.
    """
    for walks in _walks(pipeline(iterator), batch, shards):
        orders = (_order(items, taken, batch, shards, batches) for items, taken in walks)
        order = max(filter(None, orders), key=len, default=None)
        if order and len(order) >= enough:
            return order
    return None


def _walks(iterators: list[Any], batch: list[int], shards: int) -> Iterator[list[_Walk]]:
    """What may be the order: first what loops walk, then what takes more luck to fit by chance."""
    width = len(batch)
    places = filter(None, (place_of(each, width * shards) for each in iterators))
    looped = [(_as_list(items), taken) for items, taken in places]
    yield looped
    values = list(near(value for each in iterators for value in held_by(each)))
    tables = [each for each in values if _holds_indices(each) and len(each) > width]  # not `batch`
    yield [(_LookedUp(items, table), taken) for items, taken in looped for table in tables]
    counters = {int(value) for value in values if is_integer(value)}
    takens = sorted({counter + step for counter in counters for step in (0, 1, width)})
    yield [(_LookedUp(range(len(table)), table), taken) for table in tables for taken in takens]
    lists = [table for table in tables if type(table) is list and type(table[0]) is int]
    yield [(items, items.index(batch[-1]) + 1) for items in lists if batch[-1] in items]


def _as_list(items: Any) -> Sequence[Any]:
    if type(items) in (list, range):
        return items
    return items.tolist() if is_array(items, "iuOSU") else list(items[:])


def _holds_indices(value: Any) -> bool:
    if type(value) in (list, tuple, range):
        return bool(value) and bool(as_indices(value[0]))
    return is_array(value) and value.ndim <= 2


class _LookedUp(Sequence[Any]):
    """`table[position] for position in positions`, worked out only as far as it is asked for."""

    def __init__(self, positions: Sequence[Any], table: Any) -> None:
        self._positions, self._table = positions, table

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, where: Any) -> Any:
        if not isinstance(where, slice):
            return self[where : where + 1][0]
        positions = self._positions[where]
        try:
            rows = list(map(operator.index, positions))
            if is_array(self._table):
                return self._table[rows].tolist()
            return [self._table[row] for row in rows]
        except (IndexError, TypeError):
            return [None] * len(positions)


def _order(
    items: Sequence[Any], taken: int, batch: list[int], shards: int, batches: int
) -> Sequence[Any] | None:
    if not 0 < taken <= len(items):
        return None
    if _is_batch(items[0]):
        rows = _dealt(items, taken, batch, 1, shards, batches)
        return rows and as_indices(rows[:])
    return _dealt(items, taken, batch, len(batch), shards, batches) or _strided(items, taken, batch)


def _is_batch(item: Any) -> bool:
    return isinstance(item, list) or is_array(item)


def _dealt(
    items: Sequence[Any], taken: int, batch: list[int], width: int, shards: int, batches: int
) -> Sequence[Any] | None:
    """The order, if `batch` is one of the last `shards` runs of `width` items."""
    for start in range(taken - width, max(taken - width * shards, 0) - 1, -width):
        if as_indices(items[start : start + width]) == batch:
            if shards == 1:
                # A copy touches every item, and so every page shared with the forked workers.
                return items[start:] if start else items
            turn = width * shards
            end = start + (batches - 1) * turn + width
            items = [*items[:], *items[: min(max(end - len(items), 0), turn)]]
            runs = range(start, len(items), turn)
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
