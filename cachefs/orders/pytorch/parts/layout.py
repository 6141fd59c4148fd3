"""Which bytes of which files make each sample of one dataset. Does no I/O.

Tracks place most samples, even those never seen. For the others, what was read last time serves,
once samples have proved to read the same again. A sample's *row* is its index, or, in a `Subset`,
its index in the dataset underneath.
"""

from __future__ import annotations

import re
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cachefs.orders.pytorch.parts.tracks import LEAST_POINTS, Track, find_tracks
from cachefs.orders.pytorch.reads import PAGE_BYTES, Batch, Read
from cachefs.orders.pytorch.samples import MAX_INDEX, TRIAL_SAMPLES

_SAMPLES_TO_SHARE, _PART_SHARE = 4, 0.25  # that many must each read less than this share of a file
_MOST_FILES, _MOST_RUNS, _MOST_ROWS = 1 << 16, 1 << 22, 1 << 31
_GROWTH_TO_FIT = 1.5
_MOST_ON_TRIAL, _REPEATED_SHARE = 4096, 0.7
_LEAST_AROUND_PAGES = 8
_START_OWN, _STOP_OWN, _OF_BATCH = 1, 2, 4
_NUMBERS = re.compile(rb"(\d+)")

# Reads that followed each other, in pages. `first_stop` and the edges' flags are the first read's.
_RUN = np.dtype([(name, "I") for name in ("row", "file", "start", "first_stop", "stop", "flags")])


@dataclass
class _File:
    number: int
    place: bytes
    size: int
    epoch: int = 0
    readers: set[int] = field(default_factory=set)  # of parts, in that epoch, until it is shared

    @property
    def family(self) -> bytes:
        """Shards differ only in their numbers."""
        return _NUMBERS.sub(b"", self.place)


class Parts(NamedTuple):
    """In the order of `samples`, which are places in the indices that were asked about."""

    samples: np.ndarray
    files: np.ndarray  # places in `Layout.places`
    offsets: np.ndarray
    lengths: np.ndarray


class Layout:
    def __init__(self, shared: set[bytes]) -> None:
        """Files that prove to hold many samples are added to `shared`."""
        self.places: list[bytes] = []
        self.shared = shared
        self.version = 0  # counts the fits
        self._files: dict[bytes, _File] = {}
        self._mapped: set[bytes] = set()  # families
        self._runs = array("I")
        # For the runs that are of a whole batch: its number and each of its rows, as rising keys.
        self._batch_rows = array("q")
        self._batch_count = 0
        self._row_of = np.zeros(0, np.int32)  # by index, if they differ; -1: not seen yet
        self._row_count = 0
        self._on_trial: dict[int, list[list[int]]] = {}  # by row
        self._repeats: list[float] = []
        self._fitted_runs, self._fitted_repeats = 0, False
        self._tracks: list[tuple[int, Track]] = []  # with their files
        self._reaches = np.zeros((0, 2), np.int64)
        self._sizes = np.zeros(0, np.int64)
        self._remembered = np.zeros(0, _RUN)

    def note_mapped(self, place: bytes) -> None:
        self._mapped.add(_NUMBERS.sub(b"", place))

    def number_of(self, place: bytes) -> int:
        """Its place in `places`, or -1."""
        return self._files[place].number if place in self._files else -1

    def observe(
        self, indices: list[int], rows: list[int] | None, batch: Batch | None, epoch: int
    ) -> None:
        if not indices:
            return
        if rows and 0 <= min(indices) <= max(indices) < MAX_INDEX and max(rows) < _MOST_ROWS:
            if (missing := max(indices) + 1 - len(self._row_of)) > 0:
                more = missing + len(self._row_of) // 4
                self._row_of = np.pad(self._row_of, (0, more), constant_values=-1)
            self._row_of[indices] = rows
        rows = rows or indices
        is_full = max(self._count, len(self._batch_rows)) >= _MOST_RUNS
        if not batch or is_full or not 0 <= min(rows) <= max(rows) < _MOST_ROWS:
            return
        self._row_count = max(self._row_count, max(rows) + 1)
        for row, reads in zip(rows, batch.samples, strict=False):
            if runs := self._log(row, reads, 0, 1, epoch):
                self._try(row, runs)
        if self._log(self._batch_count, batch.rest, _OF_BATCH, len(rows), epoch):
            self._batch_rows.extend(self._batch_count << 32 | row for row in sorted(rows))
            self._batch_count += 1

    def fit(self, is_last_chance: bool = False) -> None:
        """Take in what was observed, if that is much more than last time."""
        needed = self._fitted_runs + 1 if is_last_chance else self._fitted_runs * _GROWTH_TO_FIT
        is_due = (
            self._count >= max(needed, TRIAL_SAMPLES) or self._fitted_repeats != self._does_repeat
        )
        if not self.shared or not is_due:
            return
        self._fitted_runs, self._fitted_repeats = self._count, self._does_repeat
        self.version += 1
        files = list(self._files.values())
        self._sizes = np.array([file.size for file in files])
        runs = np.frombuffer(self._runs.tobytes(), _RUN)
        runs = runs[np.array([file.place in self.shared for file in files])[runs["file"]]]
        families = defaultdict(list)
        for file in files:
            families[file.family].append(file)
        self._tracks, runs_of = [], _by_file(runs)
        for family, members in families.items():
            theirs = [runs_of[file.number] for file in members if file.number in runs_of]
            if sum(map(len, theirs)) >= LEAST_POINTS:
                self._fit_family(members, runs[np.concatenate(theirs)], family in self._mapped)
        self._reaches = np.array([(t.first, t.last + 1) for _, t in self._tracks], int).reshape(
            -1, 2
        )
        self._remembered = _merged(runs[(runs["flags"] & _OF_BATCH == 0) & self._does_repeat])

    def parts(self, indices: np.ndarray, exact_only: bool) -> Parts:
        """What loading these will read, as far as the last fit tells."""
        rows = indices
        if len(self._row_of):
            is_seen = (indices >= 0) & (indices < len(self._row_of))
            rows = np.where(is_seen, self._row_of.take(indices, mode="clip"), -1)
        order = np.flatnonzero(rows >= 0)
        order = order[np.argsort(rows[order])]
        rows = rows[order].astype(np.int64)
        found = [np.zeros((4, 0), np.int64)]
        cuts = np.searchsorted(rows, self._reaches)
        for place in np.flatnonzero(cuts[:, 0] < cuts[:, 1]).tolist():
            (file, track), (first, last) = self._tracks[place], cuts[place]
            if track.is_exact or not exact_only:
                is_known, starts, stops = track.spans(rows[first:last])
                samples, files = order[first:last][is_known], np.full(len(starts), file)
                found.append(np.array([samples, files, starts.round(), stops.round()], np.int64))
        tracked = np.concatenate(found, axis=1)
        samples, files, starts, stops = np.append(tracked, self._recall(order, rows, tracked), 1)
        starts, stops = np.maximum(starts, 0), np.minimum(stops, self._sizes[files])
        order = np.flatnonzero(starts < stops)
        order = order[np.argsort(samples[order], kind="stable")]
        return Parts(samples[order], files[order], starts[order], (stops - starts)[order])

    @property
    def _count(self) -> int:
        return len(self._runs) * self._runs.itemsize // _RUN.itemsize

    @property
    def _does_repeat(self) -> bool:
        repeats = self._repeats
        return len(repeats) >= TRIAL_SAMPLES and sum(repeats) >= _REPEATED_SHARE * len(repeats)

    def _log(
        self, row: int, reads: list[Read], flags: int, samples: int, epoch: int
    ) -> list[list[int]]:
        """Returns the runs that were worth it: not those in files that were read all over."""
        by_file: defaultdict[bytes, list[Read]] = defaultdict(list)
        for read in reads:
            by_file[read.place].append(read)
        runs: list[list[int]] = []
        for place, its in by_file.items():
            size, read_bytes = its[0].file_bytes, sum(r.stop - r.start for r in its) * PAGE_BYTES
            is_part = read_bytes < size * _PART_SHARE * min(samples, _pieces(its))
            if place not in self.shared and not is_part:
                continue
            if place not in self._files:
                if len(self._files) >= _MOST_FILES:
                    continue
                self._files[place] = _File(len(self.places), place, size)
                self.places.append(place)
            file = self._files[place]
            file.size = size
            if place not in self.shared:
                self._count_reader(file, row, epoch)
            ends: dict[int, list[int]] = {}
            for read in its:
                if not (run := ends.pop(read.start, None)):
                    edges = _START_OWN * read.is_start_own | _STOP_OWN * read.is_stop_own
                    runs.append(run := [row, file.number, read.start, read.stop, 0, flags | edges])
                run[4], ends[read.stop] = read.stop, run
        for run in runs:
            self._runs.extend(run)
        return runs

    def _count_reader(self, file: _File, row: int, epoch: int) -> None:
        """A video that one sample reads again and again is that sample's own file."""
        if file.epoch != epoch:
            file.epoch, file.readers = epoch, set()
        file.readers.add(row)
        if len(file.readers) >= _SAMPLES_TO_SHARE:
            self.shared.add(file.place)

    def _try(self, row: int, runs: list[list[int]]) -> None:
        """Whether it read what it did before. Once that is fetched ahead, it no longer shows."""
        if len(self._repeats) >= 2 * TRIAL_SAMPLES or self._does_repeat:
            return
        if before := self._on_trial.pop(row, None):
            pairs = ((a, b) for a in before for b in runs if a[1] == b[1])
            same = sum(max(min(a[4], b[4]) - max(a[2], b[2]), 0) for a, b in pairs)
            least = min(sum(run[4] - run[2] for run in each) for each in (before, runs))
            self._repeats.append(same / least)
        elif len(self._on_trial) < _MOST_ON_TRIAL:
            self._on_trial[row] = runs

    def _fit_family(self, files: list[_File], runs: np.ndarray, is_mapped: bool) -> None:
        pages = _first_pages(runs, is_mapped)
        runs, pages = runs[pages >= 0], pages[pages >= 0]
        rows = runs["row"].astype(np.int64)
        of_batch = np.flatnonzero(runs["flags"] & _OF_BATCH)
        if len(of_batch):
            rows[of_batch] = self._likeliest_rows(files, runs[of_batch], pages[of_batch])
        for number, its in _by_file(runs).items():
            tracks = find_tracks(rows[its], pages[its], runs["stop"][its] - pages[its], is_mapped)
            self._tracks += [(number, track) for track in tracks]

    def _likeliest_rows(
        self, files: list[_File], runs: np.ndarray, pages: np.ndarray
    ) -> np.ndarray:
        """Of each run's batch, the row that would lie nearest if all were spread over these files.

        Rows of one batch lie far apart, and tracks pass over the wrong guesses.
        """
        before, total = np.empty(len(self.places)), 0
        for file in sorted(files, key=lambda file: _natural(file.place)):
            before[file.number], total = total, total + file.size
        expected = (before[runs["file"]] + pages * PAGE_BYTES) / total * self._row_count
        keys = np.frombuffer(self._batch_rows, np.int64)
        wanted = runs["row"].astype(np.int64) << 32 | expected.astype(np.int64)
        after = np.searchsorted(keys, wanted)
        # A key of another batch is further away than any row.
        below, above = keys.take(after - 1, mode="clip"), keys.take(after, mode="clip")
        return np.where(abs(wanted - below) <= abs(above - wanted), below, above) & 0xFFFFFFFF

    def _recall(self, samples: np.ndarray, rows: np.ndarray, tracked: np.ndarray) -> np.ndarray:
        """What they read before, in files where no track places them."""
        runs = self._remembered
        firsts = np.searchsorted(runs["row"], rows.astype(np.uint32))
        counts = np.searchsorted(runs["row"], rows.astype(np.uint32), "right") - firsts
        samples = np.repeat(samples, counts)
        runs = runs[
            np.repeat(firsts + counts - np.cumsum(counts), counts) + np.arange(len(samples))
        ]
        found = np.array([samples, runs["file"], runs["start"], runs["stop"]], np.int64)
        found[2:] *= PAGE_BYTES
        return found[:, ~np.isin(found[0] << 16 | found[1], tracked[0] << 16 | tracked[1])]


def _by_file(runs: np.ndarray) -> dict[int, np.ndarray]:
    """The places of each file's runs."""
    order = np.argsort(runs["file"], kind="stable")
    numbers, firsts = np.unique(runs["file"][order], return_index=True)
    return dict(zip(numbers.tolist(), np.split(order, firsts[1:]), strict=False))


def _pieces(reads: list[Read]) -> int:
    return max(sum(read.is_start_own for read in reads), 1)


def _first_pages(runs: np.ndarray, is_mapped: bool) -> np.ndarray:
    """For each run, the first page that the reader itself wanted, or -1 if that does not show.

    For a fault in a map the kernel reads a window around the page, less what it has already.
    """
    starts, stops = runs["start"].astype(np.int64), runs["first_stop"].astype(np.int64)
    start_own, stop_own = runs["flags"] & _START_OWN != 0, runs["flags"] & _STOP_OWN != 0
    lengths = stops - starts
    whole = lengths[start_own & stop_own & (lengths >= _LEAST_AROUND_PAGES)]
    if not is_mapped or not len(whole):
        return np.where(start_own, starts, -1)
    window = int(np.bincount(whole).argmax())
    pages = np.select(
        [
            start_own & stop_own & (lengths == 1),
            start_own & (starts > 0),
            stop_own & (lengths < window),
        ],
        [starts, starts + window // 2, stops - window // 2],
        -1,
    )
    return np.where((pages >= starts + ~start_own) & (pages < stops), pages, -1)


def _merged(runs: np.ndarray) -> np.ndarray:
    """By row, and those of a row that meet as one. Each gains a page that RAM may have hidden."""
    runs = runs[np.lexsort((runs["start"], runs["file"], runs["row"]))]
    runs["start"] -= (runs["flags"] & _START_OWN == 0) & (runs["start"] > 0)
    runs["stop"] += runs["flags"] & _STOP_OWN == 0
    is_first = np.ones(len(runs), bool)
    is_first[1:] = runs[["row", "file"]][1:] != runs[["row", "file"]][:-1]
    is_first[1:] |= runs["start"][1:] > runs["stop"][:-1]
    merged = runs[is_first]
    if len(merged):
        merged["stop"] = np.maximum.reduceat(runs["stop"], np.flatnonzero(is_first))
    return merged


def _natural(place: bytes) -> list[int]:
    return list(map(int, _NUMBERS.findall(place)))
