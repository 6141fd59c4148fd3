"""Getting what is not cached yet: by `warm`, or by reading it."""

from __future__ import annotations

import os
import subprocess
import time
from pathlib import Path

from tools.bench.datasets import Files, shuffled
from tools.bench.lab import Lab
from tools.bench.machine import touch_memory
from tools.bench.readers import read_epoch
from tools.bench.results import Table
from tools.bench.systems import (
    CACHES,
    FUSEPY,
    NAMES,
    ORIGIN,
    OURS,
    RCLONE,
    System,
    rclone_copy,
)

GIGABIT_BYTES_PER_S = 125e6
LIST_ORDER_FILES = 200  # enough to time one reader on the bare origin


def warm(lab: Lab, file_bytes: int) -> Table:
    """`warm` from a network origin, beside `rclone copy`."""
    dataset = Files(lab.scaled(4000), file_bytes)
    table = Table(
        f"A shuffled list of {dataset.count:,} files of {file_bytes // 1000} kB on a 2 ms origin, "
        "into an empty cache. rclone is `rclone copy --transfers 32`; the origin is one reader."
    )
    speed = table.row("Files/s", RCLONE, at_least=(1,))
    origin = lab.origin(lab.in_ram(dataset))
    for repeat, name in lab.rounds((ORIGIN, *CACHES), once=(ORIGIN, FUSEPY)):
        speed.add(name, _fetch_rate(lab, name, origin.path, dataset, repeat))
    return table


def disk(lab: Lab) -> Table:
    """`warm` from a disk with one arm."""
    dataset = Files(lab.scaled(1500), 110_000)
    table = Table(
        f"A shuffled list of {dataset.count:,} files of 110 kB on the one-arm disk, into an empty "
        "cache. rclone is `rclone copy --transfers 32`; the origin is one reader in list order."
    )
    speed = table.row("Files/s", ORIGIN, at_least=(4,))
    backing = lab.in_ram(dataset)
    for repeat, name in lab.rounds((ORIGIN, *CACHES), once=(ORIGIN, RCLONE, FUSEPY)):
        origin = lab.origin(backing, disk=True)  # a new one has seen no metadata
        speed.add(name, _fetch_rate(lab, name, origin.path, dataset, repeat))
    return table


def _fetch_rate(lab: Lab, name: str, origin: Path, dataset: Files, seed: int) -> float:
    """The commands' start-up counts. Nothing is cold but the origin, which keeps no data."""
    order = shuffled(dataset.count, seed)
    if name == ORIGIN:
        return read_epoch(System(name, origin), dataset, order[:LIST_ORDER_FILES]).files_per_s
    with Lab(lab.settings) as trial:
        if name in OURS:
            mount = trial.enter_context(trial.cachefs(name, origin))
            copy: System = mount
        else:
            copy = System(name, trial.scratch())
        os.sync()  # or this trial would pay for writing the last one's files
        touch_memory(3 * dataset.count * dataset.file_bytes)
        start = time.perf_counter()
        mount.warm(dataset.paths(order)) if name in OURS else rclone_copy(origin, copy.root)
        seconds = time.perf_counter() - start
        read_epoch(copy, dataset, order[::10], cold=False)
    return dataset.count / seconds


def first_read(lab: Lab) -> Table:
    """The first read of files that nobody warmed."""
    dataset = Files(lab.scaled(3000), 110_000)
    table = Table(
        f"One reader takes a random tenth of {dataset.count:,} files of 110 kB from a 2 ms origin, "
        "through an empty cache."
    )
    waited = table.row("Wait per file, ms", ORIGIN, at_most=(1.15,))
    origin = lab.origin(lab.in_ram(dataset))
    for repeat, name in lab.rounds(NAMES, once=(RCLONE, FUSEPY)):
        with lab.system(name, dataset, origin.path) as system:
            order = shuffled(dataset.count, repeat)[::10]
            waited.add(name, read_epoch(system, dataset, order).wait_us / 1e3)
    return table


def headers(lab: Lab) -> Table:
    """A scan of the first 4 KiB of every image."""
    dataset = Files(lab.scaled(400), 110_000)
    table = Table(
        f"One reader takes the first 4 KiB of each of {dataset.count:,} files of 110 kB, in name "
        "order, from a 2 ms origin on a 1 Gbit/s link, through an empty cache. Python's buffer and "
        "the kernel's read-ahead make that 16 KiB on the origin, and the whole file on cachefs."
    )
    took = table.row("Scan, s", ORIGIN, at_most=(1.25,))
    origin = lab.origin(lab.in_ram(dataset), bandwidth=GIGABIT_BYTES_PER_S)
    for _, name in lab.rounds(NAMES, once=(RCLONE, FUSEPY)):
        with lab.system(name, dataset, origin.path) as system:
            scan = read_epoch(system, dataset, range(dataset.count), head_bytes=4096)
            took.add(name, scan.seconds)
    return table


def parallel(lab: Lab) -> Table:
    """Misses overlap, and a stuck one holds up nobody."""
    alone, together = lab.scaled(20), lab.scaled(160)
    dataset = Files(alone + together + 1, 110_000)
    table = Table(
        f"Uncached files of 110 kB on a 50 ms origin: one reader takes {alone}, then eight take "
        f"{together}, while the read of another file is stuck at the origin."
    )
    one, eight = table.row("Files/s, one reader"), table.row("Files/s, eight readers")
    gain = table.row("Eight / one", at_least=(6,))
    cached = table.row("Wait per cached file meanwhile, µs")
    origin = lab.origin(lab.in_ram(dataset), latency_s=0.05)
    stuck, *order = shuffled(dataset.count, 0)
    for name in lab.chosen((ORIGIN, *CACHES)):
        with lab.system(name, dataset, origin.path) as system:
            origin.hold("read", dataset.path(stuck))
            command = ["cat", str(system.root / dataset.path(stuck))]
            with subprocess.Popen(command, stdout=subprocess.DEVNULL):
                try:
                    origin.wait_held(timeout_s=60)
                    one.add(name, read_epoch(system, dataset, order[:alone]).files_per_s)
                    eight.add(name, read_epoch(system, dataset, order[alone:], 8).files_per_s)
                    if name in CACHES:
                        cached.add(name, read_epoch(system, dataset, order).wait_us)
                finally:
                    origin.release()
    gain.add_ratios(eight, one)
    return table
