"""Guesses each sample's files from the dataset's attributes, without loading any sample.

No attribute is known by name. A *column* is any sequence as long as the dataset, or a field of its
rows, whose values name existing files: as they stand, or below a folder that the dataset also
holds. `cachefs run` checks the guesses against real opens.
"""

from __future__ import annotations

import bisect
import os
import sys
from typing import Any, Callable, Iterator

MAX_FIELDS = 32  # of a row
MAX_FOLDERS = 8  # tried in front of each relative name
MAX_DEPTH = 8  # of datasets within datasets
MAX_PLACES = 64
PATH_MAX = 4096

# A sample's paths are joined by NUL: a list each would set off the script's garbage collector.
Guess = Callable[[int], str]


class Guesser:
    """`files` gives each index's absolute paths; `places` hint at where the data is."""

    def __init__(self, dataset: Any) -> None:
        self._places: dict[str, None] = {}
        self._guess = self._for(dataset, MAX_DEPTH)

    @property
    def places(self) -> list[str]:
        return list(self._places)[:MAX_PLACES]

    def files(self, indices: list[int]) -> list[str] | None:
        """None if the attributes say nothing."""
        if self._guess is None:
            return None
        try:
            return list(map(self._guess, indices))
        except (LookupError, TypeError):  # rows differ in shape, or indices are not positions
            return None

    def _for(self, dataset: Any, depth: int) -> Guess | None:
        stock = sys.modules["torch.utils.data.dataset"]
        if depth and isinstance(dataset, stock.Subset):
            inner, indices = self._for(dataset.dataset, depth - 1), dataset.indices
            return (lambda index: inner(int(indices[index]))) if inner else None
        if depth and isinstance(dataset, stock.ConcatDataset):
            parts = [self._for(part, depth - 1) for part in dataset.datasets]
            return _concatenation(parts, [0, *dataset.cumulative_sizes]) if any(parts) else None

        attributes = list(getattr(dataset, "__dict__", {}).values())
        size = length(dataset)
        guesses = list(self._columns(attributes, size))
        for value in attributes:
            if depth and isinstance(value, stock.Dataset):
                wrapped = self._for(value, depth - 1)
                if wrapped and not guesses and length(value) == size:
                    guesses.append(wrapped)
        if len(guesses) > 1:
            return lambda index: "\0".join([guess(index) for guess in guesses])
        return guesses[0] if guesses else None

    def _columns(self, attributes: list[Any], size: int | None) -> Iterator[Guess]:
        named = [os.path.join(os.getcwd(), text) for text in map(_text, attributes) if text]
        folders = [os.getcwd(), *[path for path in named if os.path.isdir(path)][:MAX_FOLDERS]]
        self._places.update(dict.fromkeys(folders[1:]))
        seen = set()
        for rows in (rows for value in attributes for rows in _sequences(value) if len(rows)):
            for field in _fields(rows[0]):
                ends = [_value(rows[row], field) for row in (0, len(rows) - 1)]
                for folder in folders if all(ends) else ():
                    paths = tuple(os.path.normpath(os.path.join(folder, end)) for end in ends)
                    if paths not in seen and all(map(os.path.isfile, paths)):
                        self._places[paths[0]] = None
                        if len(rows) == size:
                            seen.add(paths)
                            yield _column(rows, field, os.path.join(folder, ""))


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


def _column(rows: Any, field: Any, prefix: str) -> Guess:
    def guess(index: int) -> str:
        name = _value(rows[index], field)
        return name if name[:1] in "/" else prefix + name

    return guess


def _sequences(value: Any) -> list[Any]:
    """`value` as plain sequences. Other containers are left alone: indexing one may load data."""
    kind = type(value)
    if kind in (list, tuple):
        return [value]
    family = kind.__module__.partition(".")[0], kind.__name__
    if family == ("numpy", "ndarray"):
        return [value] if value.ndim and value.dtype.kind in "OSU" else []
    if family == ("pandas", "Series"):
        return [value.array] if value.dtype.kind in "OU" else []
    if family == ("pandas", "DataFrame"):
        columns = [value.iloc[:, n] for n in range(min(value.shape[1], MAX_FIELDS))]
        return [rows for column in columns for rows in _sequences(column)]
    return []


def _fields(row: Any) -> list[Any]:
    """The keys that may lead to a name in rows like this one. None stands for the row itself."""
    if type(row) is dict:
        return list(row)[:MAX_FIELDS]
    if isinstance(row, (list, tuple)) or (type(row).__name__ == "ndarray" and row.ndim == 1):
        return list(range(min(len(row), MAX_FIELDS)))
    return [None]


def _value(row: Any, field: Any) -> str:
    try:
        return _text(row if field is None else row[field])
    except (LookupError, TypeError):
        return ""


def _text(value: Any) -> str:
    """`value` as a path, or "" if it cannot be one."""
    if type(value) is not str:
        if not isinstance(value, (str, bytes, os.PathLike)):
            return ""
        value = str(os.fsdecode(value))
    return value if len(value) < PATH_MAX else ""
