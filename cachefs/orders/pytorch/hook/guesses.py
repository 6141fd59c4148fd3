"""Says which files each sample needs, from what the dataset holds, without loading any sample.

Before any sample is read, a field is taken for the file if its values name existing files: as they
stand, or below a folder that the dataset also holds. `cachefs run` checks that against real opens.
If it falls short, those opens come back as *examples*, and show what a path is made of.
"""

from __future__ import annotations

import bisect
import itertools
import os
import sys
from typing import Any, Callable, Iterator, List, NamedTuple, Tuple

from .records import Contents, Field, Step, Table, fields, is_integer, text

MAX_FOLDERS = 8  # tried in front of each relative name
MAX_DEPTH = 8  # of datasets within datasets
MAX_PLACES = 64
MAX_KEYS = 8  # columns that may pick the rows of another table
KEY_PROBES = 64
MIN_EXAMPLES = 4
FITTING_SHARE = 0.75  # of the examples

# A sample's paths are joined by NUL: a list each would set off the script's garbage collector.
Guess = Callable[[int], str]
Examples = List[Tuple[int, List[str]]]  # indices, each with the paths that it opened


class _Column(NamedTuple):
    """A value for each sample: `field` of the row of `table` that `key` picks."""

    key: Step
    table: Table
    field: Field

    def value(self, index: int) -> Any:
        return self.table.value(self.key(index), self.field)


class Guesser:
    """`files` gives each index's absolute paths; `places` hint at where the data is."""

    def __init__(self, dataset: Any, examples: Examples | None = None) -> None:
        self._places: dict[str, None] = {}
        self.fitted = False
        self._guess = self._for(dataset, examples or [], MAX_DEPTH)

    @property
    def places(self) -> list[str]:
        return list(self._places)[:MAX_PLACES]

    def files(self, indices: list[int]) -> list[str] | None:
        """None if the dataset says nothing."""
        if self._guess is None:
            return None
        try:
            return list(map(self._guess, indices))
        except (LookupError, TypeError):  # the indices are not positions
            return None

    def _for(self, dataset: Any, examples: Examples, depth: int) -> Guess | None:
        stock = sys.modules["torch.utils.data.dataset"]
        size = None if isinstance(dataset, stock.IterableDataset) else length(dataset)
        examples = [example for example in examples if 0 <= example[0] < (size or sys.maxsize)]
        if not depth:
            return None
        if isinstance(dataset, stock.Subset):
            indices = dataset.indices
            examples = [(int(indices[index]), paths) for index, paths in examples]
            inner = self._for(dataset.dataset, examples, depth - 1)
            return (lambda index: inner(int(indices[index]))) if inner else None
        if isinstance(dataset, stock.ConcatDataset):
            starts = [0, *dataset.cumulative_sizes]
            parts = [
                self._for(part, [(index - start, paths) for index, paths in examples], depth - 1)
                for part, start in zip(dataset.datasets, starts)
            ]
            return _concatenation(parts, starts) if any(parts) else None

        contents = Contents(dataset, apart=(stock.Subset, stock.ConcatDataset))
        fitted = _fitted(contents.tables, size, examples) if len(examples) >= MIN_EXAMPLES else []
        self.fitted |= bool(fitted)
        guesses = fitted or self._named(contents, size)
        for other in contents.others if not guesses else ():
            as_long = length(other) == size
            wrapped = self._for(other, examples if as_long else [], depth - 1)
            if wrapped and as_long:
                guesses.append(wrapped)
        if len(guesses) > 1:
            return lambda index: "\0".join([guess(index) for guess in guesses])
        return guesses[0] if guesses else None

    def _named(self, contents: Contents, size: int | None) -> list[Guess]:
        folders = contents.folders(MAX_FOLDERS)
        self._places.update(dict.fromkeys(folders))
        found: dict[tuple[str, ...], tuple[Table, Field, str]] = {}
        for table in contents.tables:
            for field in fields(table.value(table.ends[0])):
                names = [text(table.value(end, field)) for end in table.ends]
                # Each try may be a trip to the origin, so a list of class names gets none.
                if not all(names) or (table.size != size and "." not in names[0]):
                    continue
                for folder in [os.getcwd(), *folders]:
                    paths = tuple(os.path.normpath(os.path.join(folder, name)) for name in names)
                    if paths not in found and all(map(os.path.isfile, paths)):
                        found[paths] = table, field, os.path.join(folder, "")
        self._places.update(dict.fromkeys(paths[0] for paths in found))

        # A table as long as the dataset is the likeliest, if perhaps in another order.
        as_long = [each for each in found.values() if each[0].size == size]
        keys = _keys(contents.tables, size) if found else []
        guesses = []
        for table, field, prefix in as_long or found.values():
            key = next((key for key in keys if _picks_rows(key, size or 0, table)), None)
            if key or as_long:
                guesses.append(_below(prefix, _Column(key or int, table, field)))
        return guesses


def length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError, OverflowError):
        return None


def _concatenation(parts: list[Guess | None], starts: list[int]) -> Guess:
    def guess(index: int) -> str:
        number = bisect.bisect_right(starts, index) - 1
        part = parts[number]
        return part(index - starts[number]) if part else ""

    return guess


def _below(prefix: str, column: _Column) -> Guess:
    def guess(index: int) -> str:
        name = text(column.value(index))
        return name if name[:1] in "/" else prefix + name

    return guess


def _probes(size: int) -> list[int]:
    """Neighbours, which share their label if the dataset is sorted, and rows from all over."""
    return sorted({*range(min(size, 4)), *range(0, size, size // KEY_PROBES + 1)})


def _keys(tables: list[Table], size: int | None) -> list[Step]:
    """The columns that have a value for each sample, as a list of ids or of chosen rows has."""
    keys = (
        _Column(int, table, field).value
        for table in tables
        if table.size == size and not table.keyed
        for field in fields(table.value(0))
        if len(field) < 2 and (not field or is_integer(table.value(0, field)))
    )
    return list(itertools.islice(keys, MAX_KEYS))


def _picks_rows(key: Step, size: int, table: Table) -> bool:
    """Whether `key` leads each sample to a row of its own, which labels do not."""
    picks = [key(index) for index in _probes(size)]
    if any(table.value(pick) is None for pick in picks) or len(set(picks)) < len(picks):
        return False
    return table.keyed or (min(picks) >= 0 and max(picks) >= size // 2)


def _fitted(tables: list[Table], size: int | None, examples: Examples) -> list[Guess]:
    """A guess for each file of a sample whose path is some value with a fixed start and end."""
    index, paths = sorted(examples, key=lambda example: len(example[1]))[len(examples) // 2]
    best: dict[str, tuple[int, Guess]] = {}
    for column in _columns(tables, size, index):
        for spell in _spellings(column.value(index)):
            core = spell(column.value(index))
            for path in paths if core else ():
                start, found, end = path.rpartition(core)
                if found and best.get(path, (0,))[0] < len(examples):
                    guess = _between(start, spell, column, end)
                    right = len({guess(each) for each, opened in examples if guess(each) in opened})
                    if right > best.get(path, (0,))[0]:
                        best[path] = right, guess
    # Samples may share a file, such as clips their video.
    opened = len({path for _, paths in examples for path in paths}) / len(paths)
    needed = max(FITTING_SHARE * min(opened, len(examples)), MIN_EXAMPLES)
    return [best[path][1] for path in paths if best.get(path, (0,))[0] >= needed]


def _columns(tables: list[Table], size: int | None, index: int) -> Iterator[_Column]:
    """Every value that sample `index` can be said to have, the plainest first."""
    ways: list[tuple[Step, Table]] = [(int, table) for table in tables if table.size == size]
    ways += itertools.product(_keys(tables, size), tables)
    for table in tables:
        if size and 1 < table.size < size and size % table.size == 0:  # repeated, in either way
            ways.append((table.size.__rmod__, table))
            ways.append(((size // table.size).__rfloordiv__, table))
    ways.append((int, Table(size or 0, int, (0, 0))))
    for key, table in ways:
        for field in fields(table.value(key(index))):
            yield _Column(key, table, field)


def _spellings(value: Any) -> list[Callable[[Any], str]]:
    """How a value may show in a path, the longest form first."""
    if is_integer(value):
        return [_padded(width) for width in range(20, 0, -1)]
    depths = range(min(text(value).count("/"), 4) + 1, 0, -1)
    return [text, *(_tail(depth, suffix) for depth in depths for suffix in (True, False))]


def _padded(width: int) -> Callable[[Any], str]:
    return lambda number: str(number).zfill(width) if is_integer(number) else ""


def _tail(depth: int, with_suffix: bool) -> Callable[[Any], str]:
    def spell(path: Any) -> str:
        tail = "/".join(text(path).split("/")[-depth:])
        return tail if with_suffix else os.path.splitext(tail)[0]

    return spell


def _between(start: str, spell: Callable[[Any], str], column: _Column, end: str) -> Guess:
    def guess(index: int) -> str:
        core = spell(column.value(index))
        return core and start + core + end

    return guess
