"""Rows and text that nothing refers to any more, for the editor to use again.

The lowest go first, so that the ends of the tables drain and can be cut off. Only the keeper knows
them: its successor finds the same rows dead once more.
"""

from __future__ import annotations

from array import array

import numpy as np

_LEAST_RUN_ROWS = 256  # fewer fill no page


class Vacancies:
    """Of one kind. Each is a start and a length, which for anything but text is 1."""

    def __init__(self) -> None:
        self._starts: dict[int, array[int]] = {}  # by length, descending

    def __len__(self) -> int:
        return sum(map(len, list(self._starts.values())))

    def take(self, length: int) -> int:
        """0 if there is none."""
        starts = self._starts.get(length)
        return starts.pop() if starts else 0

    def add(self, starts: np.ndarray, lengths: np.ndarray, end: int) -> tuple[int, list[slice]]:
        """`end` is the table's. Returns its new one, and the long runs that are vacant."""
        known = [(np.array(each), length) for length, each in self._starts.items()]
        starts = np.concatenate([starts, *(each for each, _ in known)]).astype(np.int64)
        lengths = np.concatenate([lengths, *(np.full(len(each), n) for each, n in known)])
        if not len(starts):
            return end, []
        order = np.argsort(starts, kind="stable")
        starts, lengths = starts[order], lengths[order].astype(np.int64)
        breaks = starts[1:] != (starts + lengths)[:-1]
        firsts, stops = starts[np.append(True, breaks)], (starts + lengths)[np.append(breaks, True)]
        end = int(firsts[-1]) if stops[-1] == end else end
        self._starts = {
            length: array(
                "I", starts[(lengths == length) & (starts < end)][::-1].astype("I").tobytes()
            )
            for length in np.flatnonzero(np.bincount(lengths)).tolist()
        }
        long = stops - firsts >= _LEAST_RUN_ROWS
        return end, list(map(slice, firsts[long].tolist(), stops[long].tolist()))

    def starts(self) -> np.ndarray:
        return np.concatenate([np.zeros(0, "I"), *map(np.array, self._starts.values())])
