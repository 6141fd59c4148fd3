"""Large files that are read in part, or for the first time."""

from __future__ import annotations

import json
import mmap
import os
import random
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from tools.bench import BenchError
from tools.bench.datasets import PIECE_BYTES, LargeFile, backdate, noise, shuffled
from tools.bench.lab import Lab
from tools.bench.machine import GIB, MIB, touch_memory
from tools.bench.media import Videos
from tools.bench.object_store import ObjectStore
from tools.bench.results import Row, Table
from tools.bench.rows import ROW_BYTES, Rows
from tools.bench.scenarios.pytorch import epochs_of
from tools.bench.systems import (
    CACHEFS,
    CACHES,
    DIRECT,
    FUSEPY,
    NAMES,
    ORIGIN,
    OURS,
    RCLONE,
    SSD,
    System,
)
from tools.slow_origin import SlowOrigin

CACHE_SHARE = 0.4
STEP_S, BATCH = 0.08, 32

_FORMATS = {
    "pread": "`.npy`, by `pread`",
    "mmap": "`.npy`, through a map",
    "hdf5": "HDF5, by h5py",
    "lmdb": "LMDB",
    "arrow": "Arrow, through a map",
}


def seeks(lab: Lab) -> Table:
    """Random reads in one file that is larger than the cache."""
    dataset, count = LargeFile(lab.scaled(160)), lab.scaled(700)
    size = dataset.pieces * PIECE_BYTES
    table = Table(
        f"{count} random reads of 48 kB in one file of {dataset.pieces} MiB, by `pread` and then "
        "through a map, from a 2 ms origin, through an empty cache with room for 40%."
    )
    origin = lab.origin(lab.in_ram(dataset))
    offsets = random.Random(0).sample(range(size - ROW_BYTES), count)
    for how, read in ("`pread`", _read_rows), ("map", _map_rows):
        rows = _rows(table, how, at_most=1.25)
        for name in lab.chosen():
            with lab.system(name, dataset, origin.path, int(size * CACHE_SHARE)) as system:
                _measure(rows, system, origin, read, system.root, offsets)
    return table


def epochs(lab: Lab) -> Table:
    """Shuffled epochs over the rows of one file, with no plan."""
    dataset = LargeFile(lab.scaled(160))
    size = dataset.pieces * PIECE_BYTES
    table = Table(
        f"The third shuffled epoch over the rows of 48 kB in one file of {dataset.pieces} MiB, "
        "from an origin with no delay. The cache has room for 40%, and RAM keeps no row."
    )
    share = table.row("Origin traffic, as a share of the data", at_most=(0.75,))
    origin = lab.origin(lab.in_ram(dataset), latency_s=0)
    for name in lab.chosen((ORIGIN, *CACHES)):
        with lab.system(name, dataset, origin.path, int(size * CACHE_SHARE)) as system:
            for epoch in range(3):
                origin.reset()
                order = shuffled(size // ROW_BYTES, epoch)
                _read_rows(system.root, [row * ROW_BYTES for row in order], forgetting=True)
            share.add(name, origin.counters()["read_bytes"] / size)
    return table


def frames(lab: Lab) -> Table:
    """One frame from each of many videos."""
    media, origin, size = _videos(lab)
    table = Table(
        f"PyAV takes one frame from each of {media.samples} videos of "
        f"{size / media.samples / MIB:.0f} MiB, from a 2 ms origin, through an empty cache with "
        "room for 40%."
    )
    rows = _rows(table, "PyAV", at_most=1.25)
    expected = list(map(media.loader(origin.backing), range(media.samples)))

    def decode(root: Path) -> None:
        if list(map(media.loader(root), range(media.samples))) != expected:
            raise BenchError(f"the decoder saw other data in {root}")

    for name in lab.chosen():
        with lab.system(name, media, origin.path, int(size * CACHE_SHARE)) as system:
            _measure(rows, system, origin, decode, system.root)
    return table


def frames_under_run(lab: Lab) -> Table:
    """One frame from each of many videos, whose order is known."""
    media, origin, size = _videos(lab)
    table = Table(
        f"A shuffling `DataLoader` with two workers has PyAV take one frame from each of "
        f"{media.samples} videos of {size / media.samples / MIB:.0f} MiB, from a 2 ms origin, "
        "through an empty cache with room for 40%. cachefs has the script under `cachefs run`."
    )
    traffic, seconds = _rows(table, "PyAV", at_most=1.25)
    expected = sum(map(media.loader(origin.backing), range(media.samples)))
    for name in lab.chosen():
        with lab.system(name, media, origin.path, int(size * CACHE_SHARE)) as system:
            origin.reset()
            (epoch,) = _train(system, media, 1, batch=2)
            if epoch["checksum"] != expected:
                raise BenchError(f"the decoder saw other data in {system.root}")
            seconds.add(name, epoch["epoch_s"])
            traffic.add(name, origin.counters()["read_bytes"] / MIB)
    return table


def rows(lab: Lab, format: str, shards: int = 1, varied: bool = False) -> Table:
    """A shuffling DataLoader over the rows of large files, under `cachefs run`."""
    dataset = Rows(format, lab.scaled(2560), shards, varied)
    origin = lab.origin(lab.in_ram(dataset), latency_s=0.008)
    size = sum(path.stat().st_size for path in origin.backing.iterdir())
    files = "one file" if shards == 1 else f"{shards} files"
    table = Table(
        f"A shuffling `DataLoader` reads {dataset.samples:,} rows of "
        f"{'24 to 72' if varied else 48} kB from {files} "
        f"({_FORMATS[format]}) on an 8 ms origin, cache 40%. Two workers feed a step of "
        f"{STEP_S * 1e3:.0f} ms with batches of {BATCH}. RAM is emptied before each epoch. cachefs "
        "has the script under `cachefs run`. The origin, which has no state, runs only one epoch."
    )
    seconds = [table.row(f"{nth} epoch, s", SSD) for nth in ("First", "Second")]
    seconds.append(table.row("Third epoch, s", SSD, at_most=(1.15,)))
    share = table.row("Its origin traffic, as a share of the data", at_most=(0.75,))
    most = table.row("Origin traffic in the worst epoch, MiB", ORIGIN, at_most=(1.25,))
    for name in lab.chosen((ORIGIN, SSD, RCLONE, DIRECT)):
        with lab.system(name, dataset, origin.path, int(size * CACHE_SHARE)) as system:
            times: list[float] = []
            fetched: list[int] = []
            origin.reset()
            for epoch in _train(system, dataset, 1 if name == ORIGIN else len(seconds), BATCH):
                times.append(epoch["epoch_s"])
                fetched.append(origin.counters()["read_bytes"] - sum(fetched))
        for row, epoch_s in zip(seconds, times * len(seconds), strict=False):
            row.add(name, epoch_s)
        share.add(name, fetched[-1] / size)
        most.add(name, max(fetched) / MIB)
    return table


def cold_stream(lab: Lab) -> Table:
    """A file that is not cached yet, read straight through."""
    dataset = LargeFile(lab.scaled(512))
    table = Table(f"One file of {dataset.pieces} MiB, in pieces of 1 MiB, through an empty cache.")
    origin = lab.origin(lab.in_ram(dataset))
    for latency_ms in 0, 2:
        speed = table.row(f"MB/s, {latency_ms} ms origin", ORIGIN, at_least=(0.8,))
        origin.set_latency(latency_ms / 1000)
        for _, name in lab.rounds(NAMES, once=(RCLONE, FUSEPY, *[ORIGIN] * latency_ms)):
            with Lab(lab.settings) as trial, trial.system(name, dataset, origin.path) as system:
                seconds = _timed(system, _stream, system.root, _tails(dataset))
            speed.add(name, dataset.pieces * PIECE_BYTES / 1e6 / seconds)
    return table


def object_store(lab: Lab) -> Table:
    """Reading and warming a large file of an object store."""
    dataset, backing = LargeFile(lab.scaled(128)), lab.in_ram() / "bucket"
    backing.mkdir()
    dataset.write(backing)
    backdate(backing)
    store = lab.enter_context(ObjectStore(backing, lab.scratch()).running())
    table = Table(
        f"One file of {dataset.pieces} MiB on `rclone mount` of "
        f"{'S3' if store.is_s3 else 'a web server'} on loopback, through an empty cache."
    )
    read = table.row("Requests for reading it", ORIGIN, at_most=(2,))
    took, warmed = table.row("That took, s", ORIGIN), table.row("Requests for `warm`")
    (store.path / dataset.name).stat()
    for name in lab.chosen((ORIGIN, *CACHES)):
        with lab.system(name, dataset, store.path) as system:
            before = store.requests
            took.add(name, _timed(system, _stream, system.root, _tails(dataset)))
            read.add(name, store.requests - before)
        if name not in (ORIGIN, RCLONE):
            with lab.system(name, dataset, store.path) as system:
                before = store.requests
                system.announce([dataset.name])
                warmed.add(name, store.requests - before)
    return table


def _videos(lab: Lab) -> tuple[Videos, SlowOrigin, int]:
    media = Videos(lab.scaled(40), seconds=52)
    origin = lab.origin(lab.in_ram(media))
    return media, origin, sum(path.stat().st_size for path in origin.backing.iterdir())


def _train(
    system: System, data: Rows | Videos, epochs: int, batch: int
) -> Iterator[dict[str, float]]:
    under_run = [*getattr(system, "command", CACHEFS), "run", "--quiet", "--"] * (
        system.name in OURS
    )
    script = [*under_run, sys.executable, "-m", "tools.bench.parts_script"]
    return epochs_of(system, script, epochs, STEP_S, batch, json.dumps(asdict(data)))


def _rows(table: Table, how: str, at_most: float) -> tuple[Row, Row]:
    traffic = table.row(f"Origin traffic, MiB, {how}", ORIGIN, at_most=(at_most,))
    return traffic, table.row(f"Time, s, {how}", ORIGIN)


def _measure(
    rows: tuple[Row, Row],
    system: System,
    origin: SlowOrigin,
    work: Callable[..., None],
    *arguments: object,
) -> None:
    origin.reset()
    rows[1].add(system.name, _timed(system, work, *arguments))
    rows[0].add(system.name, origin.counters()["read_bytes"] / MIB)


def _timed(system: System, work: Callable[..., None], *arguments: object) -> float:
    system.chill()
    touch_memory(2 * GIB)
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def _read_rows(root: Path, offsets: Sequence[int], forgetting: bool = False) -> None:
    with open(root / LargeFile.name, "rb", 0) as file:
        for offset in offsets:
            _check_row(os.pread(file.fileno(), ROW_BYTES, offset), offset)
            if forgetting:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _map_rows(root: Path, offsets: Sequence[int]) -> None:
    with open(root / LargeFile.name, "rb", 0) as file:
        mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    with mapped:
        for offset in offsets:
            _check_row(mapped[offset : offset + ROW_BYTES], offset)


def _check_row(row: bytes, offset: int) -> None:
    piece, start = divmod(offset, PIECE_BYTES)
    head = noise(piece, min(start + ROW_BYTES, PIECE_BYTES))[start:]
    if row != head + noise(piece + 1, ROW_BYTES - len(head)):
        raise BenchError(f"wrong bytes at {offset} of {LargeFile.name}")


def _stream(root: Path, tails: list[bytes]) -> None:
    with open(root / LargeFile.name, "rb", 0) as file:
        if [file.read(PIECE_BYTES)[-64:] for _ in tails] != tails:
            raise BenchError(f"wrong bytes in {root / LargeFile.name}")


def _tails(dataset: LargeFile) -> list[bytes]:
    return [noise(number, PIECE_BYTES)[-64:] for number in range(dataset.pieces)]
