"""Measures storage the way a loader uses it: whole small files, or pieces of large ones, at random.

Every step has a time budget, checked between calls; a call that hangs is the caller's to abandon.
Nothing is written to the origin. Only the pages about to be read are dropped from RAM.
"""

from __future__ import annotations

import contextlib
import math
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

PIECE_BYTES = 1 << 20  # of a larger file, a random read takes this much
PARALLEL_READERS = 16

_WALK_S = 2.5
_SINGLE_READER_S = 2.0
_PARALLEL_S = 2.0
_STREAM_S = 1.0
_CACHE_DISK_S = 0.5
_MIN_READS = 4 * PARALLEL_READERS
_MAX_READS = 400  # a step: enough for a median, and little for a shared server
_MAX_STREAM_BYTES = 256 << 20
_MIN_STREAM_BYTES = 8 << 20
_SCRATCH_FILES = 32


class Dataset(NamedTuple):
    paths: dict[str, float]  # a shuffled sample, each with how many files it stands for
    files: int
    complete: bool  # every folder was listed, so `files` is a count and not an estimate


class Read(NamedTuple):
    path: str
    seconds: float
    read_bytes: int
    file_bytes: int


class OriginSample(NamedTuple):
    files: int
    complete: bool
    total_bytes: int  # estimated from the files read
    read_sizes: list[int]
    unreadable: int
    latency_s: float  # the median read, from the open on, with one reader
    slow_latency_s: float  # one read in twenty takes longer
    parallel_reads_per_s: float
    bytes_per_s: float  # the better of many readers and one stream


def find_files(root: str, budget_s: float = _WALK_S) -> Dataset:
    """List folders by random descents, until all are listed or the time is up.

    The folders that were not reached are taken to be like their listed siblings.
    """
    deadline = time.monotonic() + budget_s
    top = _Folder(root)
    whole = top.scan(deadline)
    paths, refusal = dict(top.sample), None
    while top.unfinished and (not paths or time.monotonic() < deadline):
        trail = [top]
        while trail[-1].listed:
            trail.append(trail[-1].pick())
        try:
            whole &= trail[-1].scan(deadline)
        except OSError as error:
            whole, refusal = False, error
        paths |= trail[-1].sample
        while len(trail) > 1 and not trail[-1].unfinished:
            trail.pop()
            trail[-1].finish_picked()
    if refusal and not paths:
        raise refusal
    chosen = random.sample(list(paths.items()), min(len(paths), 2 * _MAX_READS))
    return Dataset(dict(chosen), round(top.estimate()), whole and not top.unfinished)


class _Folder:
    def __init__(self, path: str) -> None:
        self.path = path
        self.listed = False
        self.files = 0
        self.sample: dict[str, float] = {}
        self.children: list[_Folder] = []
        self.unfinished: list[_Folder] = []  # children with something still to list

    def scan(self, deadline: float) -> bool:
        """Whether the end of the listing was reached in time."""
        self.listed, in_time, files = True, True, []
        with os.scandir(self.path) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    self.children.append(_Folder(entry.path))
                elif entry.is_file(follow_symlinks=False) or (
                    entry.is_symlink() and os.path.isfile(entry.path)
                ):
                    files.append(entry.path)
                if files and time.monotonic() > deadline:
                    in_time = False
                    break
        self.files, self.unfinished = len(files), self.children.copy()
        chosen = random.sample(files, min(len(files), 2 * _MAX_READS))
        self.sample = {path: len(files) / len(chosen) for path in chosen}
        return in_time

    def pick(self) -> _Folder:
        """A random unfinished child, moved to the end of the list for `finish_picked`."""
        pending, index = self.unfinished, random.randrange(len(self.unfinished))
        pending[index], pending[-1] = pending[-1], pending[index]
        return pending[-1]

    def finish_picked(self) -> None:
        self.unfinished.pop()

    def estimate(self) -> float:
        seen = [child.estimate() for child in self.children if child.listed]
        return self.files + (statistics.fmean(seen) * len(self.children) if seen else 0)


def sample_origin(root: str) -> OriginSample | None:
    """None if it holds no file. Raises OSError if it cannot be listed, or no file can be read."""
    dataset = find_files(root)
    paths = list(dataset.paths)
    if not paths:
        return None
    errors: list[OSError] = []
    half = (len(paths) + 1) // 2  # different files for each step: the server caches too
    alone = _read_until(_enough(paths[:half]), time.monotonic() + _SINGLE_READER_S, errors)
    started = time.monotonic()
    queue = _enough(paths[half:] or paths)
    with ThreadPoolExecutor(PARALLEL_READERS) as pool:
        readers = [
            pool.submit(_read_until, queue, started + _PARALLEL_S, errors)
            for _ in range(PARALLEL_READERS)
        ]
    elapsed_s = time.monotonic() - started
    together = [read for reader in readers for read in reader.result()]
    reads = alone + together
    if not reads:
        raise errors[0]
    latencies = sorted(read.seconds for read in alone or together)
    largest = max(reads, key=lambda read: read.file_bytes)
    sizes = {read.path: read.file_bytes for read in reads}
    weights = {path: dataset.paths[path] for path in sizes}
    mean_bytes = sum(sizes[path] * weights[path] for path in sizes) / sum(weights.values())
    return OriginSample(
        files=dataset.files,
        complete=dataset.complete,
        total_bytes=round(mean_bytes * dataset.files),
        read_sizes=[read.read_bytes for read in reads],
        unreadable=len({error.filename for error in errors}),
        latency_s=statistics.median(latencies),
        slow_latency_s=latencies[len(latencies) * 19 // 20],
        parallel_reads_per_s=len(together) / elapsed_s,
        bytes_per_s=max(sum(read.read_bytes for read in together) / elapsed_s, _stream(largest)),
    )


def sample_cache_disk(folder: str, read_sizes: Sequence[int]) -> float:
    """The median seconds that reads of these sizes take from `folder`'s disk.

    The scratch files have no names, so none is left behind and no cache's size counts them.
    """
    with contextlib.ExitStack() as stack:
        paths = []
        for size in random.choices(read_sizes, k=_SCRATCH_FILES):
            scratch = stack.enter_context(tempfile.TemporaryFile(dir=folder))
            scratch.write(os.urandom(size))
            scratch.flush()
            os.fdatasync(scratch.fileno())  # dirty pages cannot be dropped
            paths.append(f"/proc/self/fd/{scratch.fileno()}")
        errors: list[OSError] = []
        queue = iter(random.choices(paths, k=_MAX_READS))
        reads = _read_until(queue, time.monotonic() + _CACHE_DISK_S, errors)
    if errors:
        raise errors[0]
    return statistics.median(read.seconds for read in reads)


def _enough(paths: list[str]) -> Iterator[str]:
    """`paths`, repeated if they are few, as when a dataset is a handful of long videos."""
    return iter(paths * math.ceil(_MIN_READS / len(paths)))


def _read_until(paths: Iterator[str], deadline: float, errors: list[OSError]) -> list[Read]:
    reads = []
    for path in paths:
        try:
            reads.append(_read_cold(path))
        except OSError as error:
            error.filename = path
            errors.append(error)
        if time.monotonic() > deadline:
            break
    return reads


def _read_cold(path: str) -> Read:
    started = time.perf_counter()
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        opening_s = time.perf_counter() - started
        offset = random.randrange(max(1, size // PIECE_BYTES)) * PIECE_BYTES
        os.posix_fadvise(file.fileno(), offset, PIECE_BYTES, os.POSIX_FADV_DONTNEED)
        started = time.perf_counter()
        count = len(os.pread(file.fileno(), min(size, PIECE_BYTES), offset))
        return Read(path, opening_s + time.perf_counter() - started, count, size)


def _stream(read: Read) -> float:
    """Bytes a second from the start of a file; 0 if it is too small to tell."""
    if read.file_bytes < _MIN_STREAM_BYTES:
        return 0.0
    with open(read.path, "rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, _MAX_STREAM_BYTES, os.POSIX_FADV_DONTNEED)
        started = time.monotonic()
        while file.read(PIECE_BYTES) and file.tell() < _MAX_STREAM_BYTES:
            if time.monotonic() > started + _STREAM_S:
                break
        return file.tell() / (time.monotonic() - started)
