"""Looks inside suspended iterators, without advancing them or running any of their code."""

from __future__ import annotations

import gc
import itertools
import sys
import types
from typing import Any, Iterable, Iterator, Sequence

from .records import attributes, is_array

MAX_ITERATORS = 512  # looked at in one search
MAX_NEAR = 512
MAX_HOPS = 3

_WALKERS: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))
_TRANSPARENT = (types.GeneratorType, zip, map, filter, enumerate)
_CELL = type((lambda value: lambda: value)(0).__closure__[0])  # type: ignore[index]


def is_iterator(value: Any) -> bool:
    return hasattr(type(value), "__next__")


def held_by(iterator: Any) -> list[Any]:
    """A generator's variables and the iterators of its loops, or another iterator's attributes."""
    kind = type(iterator)
    if kind not in _TRANSPARENT and kind.__module__ != "itertools":
        return list(attributes(iterator).values())
    held = gc.get_referents(iterator)
    for wrapper in (types.FrameType, _CELL):  # up to Python 3.10, a frame has the variables
        held = [
            value
            for each in held
            for value in (gc.get_referents(each) if type(each) is wrapper else [each])
        ]
    if kind is types.GeneratorType and sys.version_info >= (3, 15):
        held += _loops_of(iterator, held)
    return held


def _loops_of(generator: Any, held: list[Any]) -> list[Any]:
    """From Python 3.15 on, a loop over a list has no iterator. These stand in: each is of a list
    that is held more often than variables explain, and just past an item that a variable has."""
    variables = list(map(id, getattr(generator.gi_frame, "f_locals", {}).values()))
    everything, items, loops = list(map(id, held)), set(variables), []
    for key, rows in {id(each): each for each in held if type(each) in (list, tuple)}.items():
        if everything.count(key) > variables.count(key):
            taken = next((n for n, row in enumerate(rows, 1) if id(row) in items), None)
            if taken:
                loops.append(iter(rows))
                loops[-1].__setstate__(taken)
    return loops


def sources(held: list[Any]) -> list[Any]:
    """The iterators among `held`, also where several are kept in a list."""
    found = []
    for value in held:
        if is_iterator(value):
            found.append(value)
        elif type(value) in (list, tuple) and any(map(is_iterator, value[:4])):
            found += filter(is_iterator, value[:MAX_ITERATORS])
    return found


def pipeline(iterator: Any) -> list[Any]:
    """`iterator` and all that it draws from, the nearest first."""
    found, seen = [iterator], {id(iterator)}
    for each in itertools.islice(found, MAX_ITERATORS):
        new = {id(source): source for source in sources(held_by(each)) if id(source) not in seen}
        seen.update(new)
        found += new.values()
    return found


def near(held: Iterable[Any]) -> Iterator[Any]:
    """These values, their attributes, and so on for a few hops."""
    found = [(value, 0) for value in held]
    seen = set()
    for value, hops in itertools.islice(found, MAX_NEAR):
        if id(value) not in seen:
            seen.add(id(value))
            yield value
            if hops < MAX_HOPS:
                found += [(each, hops + 1) for each in list(attributes(value).values())]


def place_of(iterator: Any, most_taken: int = 1) -> tuple[Sequence[Any], int] | None:
    """If `iterator` is in the middle of a sequence: that, and the number of items taken from it."""
    kind = type(iterator)
    if kind not in _WALKERS and (kind.__module__, kind.__name__) != ("builtins", "iterator"):
        return None
    _, (items,), *position = iterator.__reduce__()
    if type(items) is range and position == [None]:  # from Python 3.12 on, only the rest is told
        return range(items.start - most_taken * items.step, items.stop, items.step), most_taken
    plain = issubclass(type(items), (list, tuple, range)) or is_array(items, "iuOSU")
    return (items, position[0]) if position and plain else None
