"""Foresees the files that an `IterableDataset` opens next, in whichever worker reads it.

A stream has no sampler, but its suspended generators hold a list of shards all the same. They
walk it, take every n-th item of it, or draw from it with a `random.Random`, whose copy makes the
same draws. None of the script's code runs, so a stream's first shard is known only once it is open.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import random
import time
import types
import warnings
from typing import Any, Callable, Dict, Iterable, Iterator, List, NamedTuple, Sequence, Tuple

from .guesses import MAX_FOLDERS
from .iterators import MAX_ITERATORS, held_by, near, place_of, sources
from .link import link
from .records import (
    MAX_FIELDS,
    Contents,
    Field,
    attributes,
    fields,
    follow,
    is_array,
    is_integer,
    text,
)

HORIZON_FILES = 2048  # of one list, told ahead
CHECKED_FILES = 2  # that come next must be as told
MAX_SURPRISES = 8  # in a row, before a stream is given up
SURPRISES_TO_DOUBT_STRIDES = 2
LOOKING_SHARE = 0.02  # of the time, at most
EAGER_LOOKS = 3

Namer = Callable[[Any], str]  # gives a row's paths, joined by NUL


class _Source(NamedTuple):
    """One list of files within the stream."""

    key: int  # the id of an object that `upcoming` keeps alive
    upcoming: Callable[[], Iterator[str]]
    feed: Any = None  # the source that this one draws from


_Seen = Dict[int, Tuple[Any, List[_Source]]]  # by id: each iterator, and what it draws from


class Stream:
    """Follows one pass of one worker. It keeps no generator, so none is closed any later."""

    def __init__(self) -> None:
        self._folders: list[str] | None = None
        self._namers: dict[Any, Namer | None] = {}
        self._sources: dict[int, _Source] = {}
        self._told: dict[int, list[str]] = {}
        self._sealed = False
        self._looks = self._surprises = 0
        self._strides = True
        self._look_at = 0.0

    def look(self, dataset: Any, iterator: Any) -> None:
        """Call between batches. Tells `cachefs run` of any news."""
        if self._surprises >= MAX_SURPRISES or time.monotonic() < self._look_at:
            return
        if self._folders is None:
            self._folders = [os.getcwd(), *Contents(dataset).folders(MAX_FOLDERS)]
        began = time.thread_time()
        seen: _Seen = {}
        found = {source.key: source for source in self._find(iterator, None, seen)}
        if any(type(it) is types.GeneratorType and it.gi_running for it, _ in seen.values()):
            # One that runs in another thread just now does not show what it holds.
            found = {**self._sources, **found}
        self._sources = found
        self._tell(id(dataset))
        self._looks += 1
        if self._looks >= EAGER_LOOKS:
            self._look_at = time.monotonic() + (time.thread_time() - began) / LOOKING_SHARE

    def _tell(self, dataset_id: int) -> None:
        told, surprised, moved = {}, False, False
        for key, source in self._sources.items():
            head = list(itertools.islice(source.upcoming(), CHECKED_FILES))
            place = _find_run(self._told.get(key, []), head)
            if head and place is not None:
                told[key], moved = self._told[key][place:], moved or place > 0
            elif head:
                told[key], surprised = [], surprised or key in self._told
        anew = not all(told.values())
        self._surprises = self._surprises + 1 if surprised else 0 if moved else self._surprises
        # An `islice` may as well pick every n-th sample of all the shards.
        self._strides &= self._surprises < SURPRISES_TO_DOUBT_STRIDES
        low = not self._sealed and any(len(each) < HORIZON_FILES // 2 for each in told.values())
        if anew or (low and moved):
            ahead = {key: self._ahead(key) for key in told}
            news = [paths[0 if anew else len(told[key]) :] for key, paths in ahead.items()]
            self._sealed = all(len(paths) < HORIZON_FILES for paths in ahead.values())
            told = ahead
            turns = itertools.chain.from_iterable(itertools.zip_longest(*news))
            paths = list(filter(None, turns))
            link.send("files", dataset_id=dataset_id, paths=paths, anew=anew, last=self._sealed)
        self._told = told

    def _ahead(self, key: int) -> list[str]:
        return list(itertools.islice(self._sources[key].upcoming(), HORIZON_FILES))

    def _find(self, iterator: Any, site: Any, seen: _Seen) -> list[_Source]:
        """The lists of files that `iterator` draws from. `site` is where in the code it is."""
        if id(iterator) not in seen and len(seen) < MAX_ITERATORS:
            seen[id(iterator)] = iterator, []  # for those that lead back to it
            seen[id(iterator)] = iterator, self._search(iterator, site, seen)
        return seen.get(id(iterator), (None, []))[1]

    def _search(self, iterator: Any, site: Any, seen: _Seen) -> list[_Source]:
        place = place_of(iterator)
        if place:
            namer = self._namer(site, place[0], place[1] - 1)
            return [_walked(iterator, namer)] if namer else []

        held = held_by(iterator)
        if type(iterator) is types.GeneratorType:
            site = site, iterator.gi_code  # one function may shuffle both shards and samples
        inputs = sources(held)
        found = [s for n, each in enumerate(inputs) for s in self._find(each, (site, n), seen)]
        found = _outermost(found)
        if type(iterator) is itertools.islice and self._strides:
            return [_strided(source, _step_of(iterator)) for source in found]
        if any(source.key in map(_key_of, inputs) for source in found) or len(found) > 1:
            return found
        return self._drawn(held, site, found) or found or self._numbered(held, inputs, site)

    def _drawn(self, held: list[Any], site: Any, feed: list[_Source]) -> list[_Source]:
        """A variable beside a generator of random numbers is a shuffle buffer, which gives up what
        is drawn. An attribute beside one is the whole list, which is drawn from again and again."""
        for owner in [None, *(held if not feed else ())]:
            values = held if owner is None else list(attributes(owner).values())
            dice = next((value for value in values if type(value) is random.Random), None)
            spot = site, "buffer" if owner is None else "list"
            for rows in (value for value in values if type(value) is list and value):
                namer = dice and self._namer(spot, rows, 0)
                if not dice or not namer:
                    continue
                if owner is not None:
                    return [_resampled(rows, dice, namer)]
                if not feed or next(feed[0].upcoming(), "") not in map(namer, rows):
                    return [_buffered(rows, dice, namer, feed)]
                self._namers[spot] = None  # it is what the feed comes from
        return []

    def _numbered(self, held: list[Any], inputs: list[Any], site: Any) -> list[_Source]:
        """A loop over numbers, if the last one is that of a file which is open now."""
        for loop in inputs:
            numbers, taken = place_of(loop) or ((), 0)
            number = follow(taken - 1, (numbers.__getitem__, _as_integer)) if taken else None
            if number is None:
                continue
            for n, rows in enumerate(near(held)):
                if type(rows) in (list, tuple) and len(numbers) <= len(rows) > number >= 0:
                    namer = self._namer((site, "numbered", n), rows, number)
                    if namer and (_key_of(loop) in self._sources or _is_open(namer(rows[number]))):
                        return [_walked(loop, _by_number(rows, namer))]
        return []

    def _namer(self, site: Any, rows: Sequence[Any], row: int) -> Namer | None:
        """How rows name their files, if they do. Finding out may take trips to the origin."""
        if site not in self._namers and len(rows) > 1 and 0 <= row < len(rows):
            some = rows[:MAX_FIELDS]
            found: dict[str, tuple[str, Field]] = {}
            for field in () if _holds_data(rows[row]) else fields(rows[row]):
                names = {text(follow(each, field)) for each in some}
                name = text(follow(rows[row], field))
                # Samples tell which shard they came from, but most of them the same.
                for folder in self._folders or () if name and 2 * len(names) > len(some) else ():
                    if os.path.isfile(os.path.join(folder, name)):
                        found.setdefault(os.path.join(folder, name), (folder, field))
            ways = list(found.values())
            self._namers[site] = _naming(ways) if ways else None
        return self._namers.get(site)


def _outermost(found: list[_Source]) -> list[_Source]:
    """The code that builds a pipeline may still hold its inner stages."""
    inner = [source.feed for source in found]
    for source in inner:
        inner += [source.feed] if source else []
    return [source for source in dict.fromkeys(found) if source not in inner]


def _naming(ways: list[tuple[str, Field]]) -> Namer:
    def namer(row: Any) -> str:
        names = [(folder, text(follow(row, field))) for folder, field in ways]
        return "\0".join([os.path.join(folder, name) for folder, name in names if name])

    return namer


def _by_number(rows: Sequence[Any], namer: Namer) -> Namer:
    return lambda number: namer(follow(number, (_as_integer, rows.__getitem__)))


def _as_integer(value: Any) -> int | None:
    is_tensor = type(value).__name__ == "Tensor" and is_array(value.reshape(-1)[:1])
    return int(value) if is_integer(value) or (is_tensor and not value.ndim) else None


def _key_of(loop: Any) -> int:
    """The same at each look, though a list's loop or a loop's range may be made for the look."""
    rows = (place_of(loop) or (None, 0))[0]
    return id(rows if type(rows) in (list, tuple) else loop)


def _walked(loop: Any, namer: Namer) -> _Source:
    def upcoming() -> Iterator[str]:
        rows, taken = place_of(loop) or ((), 0)
        return (namer(rows[row]) for row in range(taken, len(rows)))

    return _Source(_key_of(loop), upcoming)


def _strided(source: _Source, step: int) -> _Source:
    def upcoming() -> Iterator[str]:
        return itertools.islice(source.upcoming(), step - 1, None, step)

    return _Source(source.key, upcoming, source)


def _buffered(rows: list[Any], dice: random.Random, namer: Namer, feed: list[_Source]) -> _Source:
    def upcoming() -> Iterator[str]:
        buffer, copy = list(map(namer, rows)), _copy_of(dice)
        coming: Iterable[str] = feed[0].upcoming() if feed else iter(())
        while True:
            buffer += itertools.islice(coming, 1)
            if not buffer:
                return
            place = copy.randrange(len(buffer))
            buffer[place], buffer[-1] = buffer[-1], buffer[place]
            yield buffer.pop()

    return _Source(id(dice), upcoming, *feed)


def _resampled(rows: list[Any], dice: random.Random, namer: Namer) -> _Source:
    def upcoming() -> Iterator[str]:
        copy = _copy_of(dice)
        while rows:
            yield namer(copy.choice(rows))

    return _Source(id(dice), upcoming)


def _copy_of(dice: random.Random) -> random.Random:
    copy = random.Random(0)
    copy.setstate(dice.getstate())
    return copy


def _step_of(stride: Any) -> int:
    """1 from Python 3.14 on, which does not tell. Then the other workers' files are told too."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return follow(stride, (lambda it: it.__reduce__()[1][3],)) or 1


def _holds_data(row: Any) -> bool:
    """Then it is a sample on its way out, whose file has been read already."""
    values = row.values() if type(row) is dict else row if type(row) in (list, tuple) else ()
    arrays = ("__array__", "__array_interface__")
    return any(
        type(value) is bytes or any(hasattr(type(value), name) for name in arrays)
        for value in values
        if not text(value) and not is_integer(value)
    )


def _is_open(paths: str) -> bool:
    opened = set()
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # closed since
            opened.add(os.readlink("/proc/self/fd/" + descriptor))
    return os.path.realpath(paths.partition("\0")[0]) in opened


def _find_run(items: list[str], run: list[str]) -> int | None:
    starts = (place for place, item in enumerate(items) if run and item == run[0])
    return next((place for place in starts if items[place : place + len(run)] == run), None)
