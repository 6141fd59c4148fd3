"""Reading what is cached."""

from __future__ import annotations

import os
import time

from tools.bench import BenchError, machine
from tools.bench.datasets import PIECE_BYTES, Files, LargeFile, noise, shuffled
from tools.bench.lab import Lab
from tools.bench.readers import read_epoch
from tools.bench.results import Table
from tools.bench.systems import (
    BASELINE,
    DIRECT,
    ENGINES,
    FUSEPY,
    NAMES,
    ORIGIN,
    RCLONE,
    SSD,
    System,
)

WORK_S = 0.001
SLOW = (ORIGIN, RCLONE, FUSEPY)
ORIGIN_SHARE = 10  # the bare origin is slow and has no state, so it reads one file in so many
TTL_S = 2
RAM_SHARE = 5  # in `tight`, RAM holds one file in so many


def wait(lab: Lab, file_bytes: int) -> Table:
    """Wait per file of a working loader, in the warmed order."""
    large = file_bytes > 100_000
    dataset = Files(lab.scaled(2500), file_bytes)
    table = Table(
        f"{dataset.count:,} cached files of {file_bytes // 1000} kB from a 2 ms origin, in the "
        "warmed order. One loader works 1 ms after each file."
    )
    waited = table.row("Wait per file, µs", SSD, at_most=(0.6, 0.4) if large else (0.9, 0.5))
    floor = table.row("The same from the page cache, µs")
    cpu = table.row("Daemon CPU per file, µs", BASELINE, at_most=(0.6, 0.4))
    fetched = table.row("Origin data read, MB", at_most=(0,))
    remounted = table.row("The same after a remount, MB", at_most=(0,))
    origin = lab.origin(lab.in_ram(dataset))
    systems = lab.filled(dataset, origin, dataset.paths(range(dataset.count)))
    for repeat, name in lab.rounds(NAMES, once=SLOW):
        system, order = systems[name], shuffled(dataset.count, repeat)
        if name == ORIGIN:
            order = order[::ORIGIN_SHARE]
        system.announce(dataset.paths(order))
        pids = system.pids()
        origin.reset()
        system.chill()  # so that forgetting the last epoch is not billed to this one
        cpu_before_s = machine.cpu_s(pids)
        waited.add(name, read_epoch(system, dataset, order, work_s=WORK_S).wait_us)
        if pids:
            cpu.add(name, (machine.cpu_s(pids) - cpu_before_s) / len(order) * 1e6)
            fetched.add(name, origin.counters()["read_bytes"] / 1e6)
        if name == SSD and repeat == 0:
            floor.add(name, read_epoch(system, dataset, order, 1, WORK_S, cold=False).wait_us)
    for name in lab.chosen(ENGINES):
        systems[name].stop()
        origin.reset()
        systems[name].start()
        read_epoch(systems[name], dataset, shuffled(dataset.count, 0), readers=8)
        remounted.add(name, origin.counters()["read_bytes"] / 1e6)
    return table


def rate(lab: Lab, file_bytes: int) -> Table:
    """Files per second of four idle readers, with and without the order."""
    large = file_bytes > 100_000
    dataset = Files(lab.scaled(5000 if large else 8000), file_bytes)
    table = Table(
        f"{dataset.count:,} cached files of {file_bytes // 1000} kB from a 2 ms origin, shuffled. "
        "Four readers do nothing but read."
    )
    unordered = table.row("Files/s, no order given", SSD, at_least=(0.8 if large else 0.85, 1))
    ordered = table.row("Files/s, warmed order", SSD, at_least=(1 if large else 0.9, 1.3))
    origin = lab.origin(lab.in_ram(dataset))
    systems = lab.filled(dataset, origin, dataset.paths(range(dataset.count)))
    for repeat, name in lab.rounds(NAMES, once=SLOW):
        order = shuffled(dataset.count, repeat)[:: ORIGIN_SHARE if name == ORIGIN else 1]
        unordered.add(name, read_epoch(systems[name], dataset, order, readers=4).files_per_s)
    for repeat, name in lab.rounds((SSD, *ENGINES), once=SLOW):
        order = shuffled(dataset.count, 100 + repeat)
        systems[name].announce(dataset.paths(order))
        ordered.add(name, read_epoch(systems[name], dataset, order, readers=4).files_per_s)
    return table


def tight(lab: Lab, file_bytes: int) -> Table:
    """Files per second without the order, where RAM holds a fifth of the data."""
    # Never scaled down: the readers themselves need some RAM.
    dataset = Files(5000 if file_bytes > 100_000 else 30_000, file_bytes)
    ram_bytes = dataset.total_bytes // RAM_SHARE
    table = Table(
        f"{dataset.count:,} cached files of {file_bytes // 1000} kB, shuffled, no order given. "
        f"Four idle readers and the daemon share a cgroup that gives them {ram_bytes / 1e6:.0f} MB."
    )
    targets = (0.75, 0.9) if file_bytes > 100_000 else (0.55, 0.7)
    speed = table.row("Files/s", SSD, at_least=targets)
    origin = lab.origin(lab.in_ram(dataset), latency_s=0)
    names = lab.chosen((SSD, DIRECT))  # the limit gets rclone killed
    systems = lab.filled(dataset, origin, dataset.paths(range(dataset.count)), names)
    for repeat, name in lab.rounds(names, once=SLOW):
        order = shuffled(dataset.count, repeat)
        epoch = read_epoch(systems[name], dataset, order, readers=4, ram_bytes=ram_bytes)
        speed.add(name, epoch.files_per_s)
    return table


def busy(lab: Lab) -> Table:
    """Files per second of loaders that keep every core busy."""
    dataset, loaders = Files(lab.scaled(3000), 110_000), 2 * len(os.sched_getaffinity(0))
    table = Table(
        f"{dataset.count:,} cached files of 110 kB, shuffled. {loaders} loaders, two for each "
        "core, use 1 ms of CPU after each file."
    )
    unordered = table.row("Files/s, no order given", BASELINE, at_least=(1,))
    ordered = table.row("Files/s, warmed order", BASELINE, at_least=(1,))
    origin = lab.origin(lab.in_ram(dataset), latency_s=0)
    names = lab.chosen((SSD, DIRECT))
    systems = lab.filled(dataset, origin, dataset.paths(range(dataset.count)), names)
    for row in (unordered, ordered):
        for repeat, name in lab.rounds(names):
            order = shuffled(dataset.count, repeat)
            if row is ordered:
                systems[name].announce(dataset.paths(order))
            row.add(name, read_epoch(systems[name], dataset, order, loaders, WORK_S).files_per_s)
    return table


def stream(lab: Lab) -> Table:
    """A cached file of several GB, read straight through."""
    dataset = LargeFile(lab.scaled(2048))
    table = Table(f"One cached file of {dataset.pieces:,} MiB, read in pieces of 1 MiB.")
    speed = table.row("MB/s", SSD, at_least=(0.9, 1.2))
    origin = lab.origin(lab.in_ram(dataset), latency_s=0)
    systems = lab.filled(dataset, origin, [dataset.name])
    origin.set_latency(0.002)
    for _, name in lab.rounds(NAMES, once=SLOW):
        pieces = dataset.pieces // (ORIGIN_SHARE if name == ORIGIN else 1)
        speed.add(name, pieces * PIECE_BYTES / 1e6 / _read_pieces(systems[name], pieces))
    return table


def _read_pieces(system: System, pieces: int) -> float:
    system.chill()
    machine.touch_memory(pieces * PIECE_BYTES)
    start = time.perf_counter()
    with open(system.root / LargeFile.name, "rb") as file:
        tails = [file.read(PIECE_BYTES)[-64:] for _ in range(pieces)]
    seconds = time.perf_counter() - start
    if tails != [noise(number, PIECE_BYTES)[-64:] for number in range(pieces)]:
        raise BenchError(f"wrong bytes in {system.root / LargeFile.name}")
    return seconds


def ttl(lab: Lab) -> Table:
    """An epoch that lasts longer than the ttl."""
    dataset = Files(lab.scaled(4000), 110_000)
    table = Table(
        f"{dataset.count:,} cached files of 110 kB from a 2 ms origin, in the warmed order, all "
        "expired when the epoch starts. One loader works 1 ms after each file."
    )
    usual = table.row("Epoch with the default ttl, s")
    expiring = table.row(f"Epoch with `--ttl {TTL_S}s`, s")
    origin = lab.origin(lab.in_ram(dataset))
    mounts = {
        name: [
            (row, lab.enter_context(lab.cachefs(name, origin.path, None, *options)))
            for row, options in ((usual, ()), (expiring, ("--ttl", f"{TTL_S}s")))
        ]
        for name in lab.chosen(ENGINES)
    }
    for repeat, name in lab.rounds(ENGINES, once=(FUSEPY,)):
        order = shuffled(dataset.count, repeat)
        for row, mount in mounts[name]:
            mount.announce(dataset.paths(order))
            time.sleep(TTL_S if row is expiring else 0)
            row.add(name, read_epoch(mount, dataset, order, work_s=WORK_S).seconds)
    table.row("Expiring / default", at_most=(1.05,)).add_ratios(expiring, usual)
    return table
