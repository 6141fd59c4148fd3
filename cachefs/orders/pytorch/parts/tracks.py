"""Where each row of a file starts, from the pages in which some were seen to. Does no I/O.

A *track* is a series of rows whose offsets rise with their number: an array, a column, the values
of a database that was filled in order. A file may have several, and pages that belong to none.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cachefs.orders.pytorch.reads import PAGE_BYTES

LEAST_POINTS, _LEAST_SHARE = 12, 0.15  # of a file's points, for a track
_MOST_TRACKS = 6
_REGULAR_SHARE, _EXACT_SHARE = 0.6, 0.85  # of the gaps between points, that equal rows explain
_NEIGHBOURS = 4  # on each side, that narrow down where in its page a row starts
_COVERED_SHARE = 0.95  # of rows of unequal size, by their margin
_MOST_DOUBT = 4  # times a row's length; beyond that it is cheaper to let the reader ask
_REACH_GAPS = 6  # beyond the first and the last point
_MOST_READ_AHEAD_BYTES, _LEAST_READ_AHEAD_BYTES = 384 << 10, 128 << 10


def find_tracks(
    rows: np.ndarray, pages: np.ndarray, extents: np.ndarray, is_mapped: bool
) -> Iterator[Track]:
    """Each point is a row, a page where its reading began, and how many pages followed."""
    _, places = np.unique(rows << 32 | (0xFFFFFFFF - pages), return_index=True)
    least = max(LEAST_POINTS, _LEAST_SHARE * len(places))
    for _ in range(_MOST_TRACKS):
        if len(places) < least:
            return
        rising = _longest_rise(pages[places].tolist())
        if len(rising) < least:
            return
        chosen, places = places[rising], np.delete(places, rising)
        yield Track(rows[chosen], pages[chosen] * PAGE_BYTES, extents[chosen], is_mapped)


class Track:
    def __init__(
        self, rows: np.ndarray, offsets: np.ndarray, extents: np.ndarray, is_mapped: bool
    ) -> None:
        self._rows, self._offsets = rows, offsets
        gaps, steps = np.diff(rows), np.diff(offsets)
        self._step = int(np.gcd.reduce(gaps))  # rows may be dealt out to shards in turn
        reach = int(_REACH_GAPS * gaps.mean())
        self.first, self.last = int(rows[0]) - reach, int(rows[-1]) + reach

        self._slope = float(np.median(steps / gaps))
        for tolerance in 2 * PAGE_BYTES, PAGE_BYTES - 1:
            if (even := np.abs(steps - self._slope * gaps) < tolerance).any():
                self._slope = steps[even].sum() / gaps[even].sum()
        self.is_exact = even.mean() >= _EXACT_SHARE
        self._limits = self._limits_if_even() if even.mean() >= _REGULAR_SHARE else None
        if self._limits is None:
            self._slope = steps.sum() / gaps.sum()
            self._spread = _spread(gaps, steps)
        self._length = self._length_if_not_the_stride(extents, is_mapped)

    def spans(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Which of these rows it can place, and from which byte up to which."""
        start, latest_start = self._bounds(rows)
        if self._length:
            earliest_stop, stop = start + self._length, latest_start + self._length
        else:
            earliest_stop, stop = self._bounds(rows + self._step)
        length = max(self._length or self._slope * self._step, 2 * PAGE_BYTES)
        is_known = latest_start - start + stop - earliest_stop <= _MOST_DOUBT * length
        is_known &= (rows - self._rows[0]) % self._step == 0
        return is_known, start[is_known], stop[is_known]

    def _bounds(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Between which offsets each of them starts."""
        known = self._rows
        before = np.clip(np.searchsorted(known, rows, "right") - 1, 0, len(known) - 2)
        if self._limits is not None:
            low, high = self._limits[:, before] + self._slope * rows
            return low, high
        inside = np.clip(rows, known[0], known[-1])
        middle = np.interp(inside, known, self._offsets) + self._slope * (rows - inside)
        left, right = inside - known[before], known[before + 1] - inside
        margin = self._spread * np.sqrt(left * right / (left + right) + np.abs(rows - inside))
        return middle - margin, middle + margin + PAGE_BYTES

    def _limits_if_even(self) -> np.ndarray:
        """For each gap, the least and the most that its rows lie above the line through zero.

        Each point allows a page, and rows of one size lie where all their neighbours allow. Where
        those disagree, something else lies between the rows, and either end may be right.
        """
        above = self._offsets - self._slope * self._rows
        near = sliding_window_view(np.pad(above, _NEIGHBOURS - 1, "edge"), 2 * _NEIGHBOURS)
        least, most = near.max(1), near.min(1) + PAGE_BYTES
        lower, higher = np.minimum(above[:-1], above[1:]), np.maximum(above[:-1], above[1:])
        return np.where(least < most, [least, most], [lower, higher + PAGE_BYTES])

    def _length_if_not_the_stride(self, extents: np.ndarray, is_mapped: bool) -> float:
        """Usually a row is read up to the next. But a reader may skip some, or buffer more."""
        usual = extents[np.abs(extents - np.sort(extents)[len(extents) // 2]) <= 1]
        length, stride = max(float(usual.mean()) - 1, 1) * PAGE_BYTES, self._slope * self._step
        if stride > 1.5 * (length + PAGE_BYTES):
            return float(np.quantile(extents, _COVERED_SHARE)) * PAGE_BYTES
        is_readers_own = length < _LEAST_READ_AHEAD_BYTES and not is_mapped
        surplus = PAGE_BYTES if is_readers_own else _MOST_READ_AHEAD_BYTES
        return length if length > stride + surplus else 0.0


def _spread(gaps: np.ndarray, steps: np.ndarray) -> float:
    """How far rows stray from the line between their neighbours, for each step of a random walk."""
    left, right = gaps[:-1], gaps[1:]
    errors = np.abs(steps[:-1] - (steps[:-1] + steps[1:]) * left / (left + right))
    beyond_rounding = np.maximum(errors - PAGE_BYTES / 2, 0)
    return float(
        np.quantile(beyond_rounding / np.sqrt(left * right / (left + right)), _COVERED_SHARE)
    )


def _longest_rise(values: list[int]) -> list[int]:
    """The places of a longest subsequence that never falls."""
    ends: list[int] = []  # the least value that ends one of each length
    lengths = []
    for value in values:
        if not ends or value >= ends[-1]:
            lengths.append(len(ends))
            ends.append(value)
        else:
            lengths.append(length := bisect_right(ends, value))
            ends[length] = value
    places, wanted = [], len(ends) - 1
    for place in reversed(range(len(values))):
        if lengths[place] == wanted:
            places.append(place)
            wanted -= 1
    return places[::-1]
