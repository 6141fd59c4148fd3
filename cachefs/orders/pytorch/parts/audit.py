"""Judges whether one loader's plans of parts are worth what they fetch. Does no I/O.

A part that was loaded ahead is not seen being read, so nothing shows directly that it was the right
one. What shows is the cost: the pages that were planned, and those that the workers read beside
them. That is compared with what a sample reads by itself, as the first ones all do.
"""

from __future__ import annotations

import statistics
from array import array

import numpy as np

from cachefs.orders.pytorch.parts.layout import Layout, Parts
from cachefs.orders.pytorch.reads import PAGE_BYTES, Batch, Read
from cachefs.orders.pytorch.samples import TRIAL_SAMPLES

_MOST_COST = 1.25  # times what a sample reads by itself
_LEAST_SAMPLES, _MOST_SAMPLES = 128, 8192  # for one verdict
_OUTLIERS = 2  # of a trial's samples: a worker's first may also read an index


class Audit:
    def __init__(self) -> None:
        self.is_wasteful = False
        self._samples_to_judge = _LEAST_SAMPLES
        self._indices: list[int] = []
        self._reads = array("q")  # for each: its file, and the pages at which it starts and stops
        self._costs: list[float] = []
        self._unaided_pages = 0.0  # the most, since RAM and plans only ever hide reads

    def note(self, layout: Layout, indices: list[int], batch: Batch | None, exact: bool) -> None:
        """Take in a batch. `exact` is whether plans hold only what is known exactly."""
        if batch:
            reads = [read for reads in (*batch.samples, batch.rest) for read in reads]
            self._note_costs(batch, reads, len(indices))
            for read in reads if layout.version else ():
                self._reads.extend((layout.number_of(read.place), read.start, read.stop))
        if layout.version:
            self._indices += indices
        if len(self._indices) >= self._samples_to_judge:
            self._judge(layout.parts(np.array(self._indices), exact))
            self._indices, self._reads = [], array("q")

    def _note_costs(self, batch: Batch, reads: list[Read], samples: int) -> None:
        """Of the samples that read anything."""
        if batch.rest:
            starts = {(read.place, read.start) for read in reads}
            readers = min(samples, len(starts - {(read.place, read.stop) for read in reads}))
            self._costs += [_pages(reads) / readers] * readers
        else:
            self._costs += map(_pages, filter(None, batch.samples))
        if len(self._costs) >= TRIAL_SAMPLES:
            usual = statistics.fmean(sorted(self._costs)[:-_OUTLIERS])
            self._unaided_pages, self._costs = max(self._unaided_pages, usual), []

    def _judge(self, parts: Parts) -> None:
        planned, count = PageSet.of(parts), len(self._indices)
        read = PageSet(*np.array(self._reads, np.int64).reshape(-1, 3).T)
        beside = read.count - planned.count_shared_with(read)
        if not self._unaided_pages or not planned.count or (self.is_wasteful and not read.count):
            return
        if self.is_wasteful:  # nothing was loaded ahead, so whatever RAM has hidden is like these
            beside *= self._unaided_pages * count / read.count
        # A row may begin in the middle of a page, which its neighbour may have brought.
        is_wasteful = (planned.count + beside) / count > _MOST_COST * self._unaided_pages + 1
        if is_wasteful and not self.is_wasteful:  # each change of mind announces an epoch anew
            self._samples_to_judge = min(2 * self._samples_to_judge, _MOST_SAMPLES)
        self.is_wasteful = bool(is_wasteful)


class PageSet:
    """The pages that lie in any of some ranges."""

    def __init__(self, files: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> None:
        starts, stops = (files << 32) + starts, (files << 32) + stops
        order = np.argsort(starts)
        self._starts, self._stops = starts[order], np.maximum.accumulate(stops[order])
        self._starts[1:] = np.maximum(self._starts[1:], self._stops[:-1])
        self.count = float((self._stops - self._starts).sum())

    @classmethod
    def of(cls, parts: Parts) -> PageSet:
        stops = -(-(parts.offsets + parts.lengths) // PAGE_BYTES)
        return cls(parts.files, parts.offsets // PAGE_BYTES, stops)

    def count_shared_with(self, other: PageSet) -> float:
        starts, stops = np.append(self._starts, other._starts), np.append(self._stops, other._stops)
        return self.count + other.count - PageSet(np.zeros_like(starts), starts, stops).count


def _pages(reads: list[Read]) -> int:
    return sum(read.stop - read.start for read in reads)
