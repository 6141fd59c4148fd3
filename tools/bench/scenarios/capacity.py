"""More data than cache."""

from __future__ import annotations

import itertools
import os
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cachefs
from tools.bench import BenchError, machine
from tools.bench.datasets import PIECE_BYTES, Files, Shards, shuffled
from tools.bench.lab import Lab
from tools.bench.readers import Training, file_loader, read_epoch, train
from tools.bench.results import Table
from tools.bench.systems import (
    CACHES,
    DIRECT,
    FUSEPY,
    NAMES,
    ORIGIN,
    RCLONE,
    SSD,
    Cachefs,
    System,
    run,
)
from tools.slow_origin import SlowOrigin

CACHE_SHARE = 0.4
SMALLEST_CACHE_BYTES = 8 * machine.MIB  # only --quick comes near it
IDLE_READERS = 16
SETTLING_EPOCHS = 2
RANKS = 8
WAYS = {
    "one": "One `warm` of the whole order, as the epoch starts",
    "warm": "Each rank warms its slice as it starts",
    "script": "A script warms the slices one by one, then starts the ranks",
    "early": "Each rank gives its next slice to `warm --no-wait`",
    "announce": "Each rank announces its slice as it starts",
}


def cache_bytes(dataset: Files, share: float = CACHE_SHARE) -> int:
    return max(int(dataset.total_bytes * share), SMALLEST_CACHE_BYTES)


def refetch(lab: Lab) -> Table:
    """What shuffled epochs fetch again without a plan, and after a change of dataset."""
    first, second = (Files(lab.scaled(2500), 110_000, part=part) for part in (0, 1))
    table = Table(
        f"{first.count:,} files of 110 kB on a 2 ms origin, cache 40%, shuffled, no order given. "
        f"{IDLE_READERS} idle readers run four epochs, then three of another such dataset. The "
        "best possible hit rate is 40%."
    )
    steady = table.row("Origin data in epochs 3 and 4, the larger, %", at_most=(68,))
    changed = table.row("Hit rate in the other dataset's third epoch, %", at_least=(35,))
    origin = lab.origin(lab.in_ram(first, second))

    def fetched_percent(system: System, dataset: Files, epoch: int) -> float:
        origin.reset()
        read_epoch(system, dataset, shuffled(dataset.count, epoch), IDLE_READERS)
        return 100 * origin.counters()["read_bytes"] / dataset.total_bytes

    for name in lab.chosen(CACHES):
        with lab.cache(name, origin.path, cache_bytes(first)) as system:
            steady.add(name, max([fetched_percent(system, first, e) for e in range(4)][2:]))
            changed.add(name, 100 - [fetched_percent(system, second, e) for e in range(3)][-1])
    return table


def planned_epochs(
    system: System, origin: SlowOrigin, dataset: Files, loaders: int, batch: int, step_s: float
) -> Iterator[tuple[Training, float]]:
    """Epochs from the third on, each with the share of the data that it took from the origin.

    Each epoch's order is announced before the one before it starts, as a job script would.
    """
    system.announce(dataset.paths(shuffled(dataset.count, 0)))
    billed = 0  # all that was fetched is some epoch's, also in the pause before it
    for epoch in itertools.count():
        order = shuffled(dataset.count, epoch)
        system.announce(dataset.paths(shuffled(dataset.count, epoch + 1)), wait=False)
        if epoch >= SETTLING_EPOCHS:
            order = order[: len(order) // 4] if system.name == ORIGIN else order
            training = train(
                file_loader(system, dataset), order, system.chill, loaders, batch, step_s
            )
            before, billed = billed, origin.counters()["read_bytes"]
            yield training, (billed - before) / (len(order) * dataset.file_bytes)
        elif system.name in CACHES:
            read_epoch(system, dataset, order, IDLE_READERS)
            billed = origin.counters()["read_bytes"]


def look_ahead(lab: Lab) -> Table:
    """A paced loader with plans, on a cache of 40%."""
    dataset = Files(lab.scaled(2400), 110_000)
    table = Table(
        f"{dataset.count:,} files of 110 kB on a 2 ms origin, cache 40%, each next epoch given to "
        "`warm --no-wait`. Two loaders feed a step of 64 ms with batches of 32. From epoch 3 on."
    )
    speed = table.row("Files/s", SSD, at_least=(0.95,))
    first_batch = table.row("First batch, ms", SSD, at_most=(1.25,))
    fetched = table.row("Origin data per epoch, %", at_most=(68,))
    backing, epochs = lab.in_ram(dataset), {}
    for _, name in lab.rounds(NAMES, once=(ORIGIN, RCLONE, FUSEPY)):
        if name not in epochs:
            origin = lab.origin(backing)  # one each, since look-ahead goes on between epochs
            system = lab.system(name, dataset, origin.path, cache_bytes(dataset))
            epochs[name] = planned_epochs(lab.enter_context(system), origin, dataset, 2, 32, 0.064)
        training, share = next(epochs[name])
        speed.add(name, len(training.results) / training.seconds)
        first_batch.add(name, training.first_batch_s * 1e3)
        if name in CACHES:
            fetched.add(name, 100 * share)
    return table


def ranks(lab: Lab) -> Table:
    """Eight ranks on one machine, and each way of giving their orders."""
    dataset = Files(lab.scaled(2400), 110_000)
    table = Table(
        f"{dataset.count:,} files of 110 kB on a 2 ms origin, cache 42%. {RANKS} ranks read a "
        "slice each of every shuffled epoch, at 100 files a second, and start 50 ms apart. Origin "
        "data in epochs 2 and 3, the larger, %. The least possible is 58."
    )
    origin = lab.origin(lab.in_ram(dataset))

    def listed(epoch: int, rank: int) -> list[str]:
        return dataset.paths(shuffled(dataset.count, epoch)[rank::RANKS])

    def read_slice(mount: Cachefs, way: str, epoch: int, rank: int) -> None:
        time.sleep(0.05 * rank)
        if way == "warm" or (way, epoch) == ("early", 0):
            mount.warm(listed(epoch, rank))
        if way == "early":
            mount.warm(listed(epoch + 1, rank), "--no-wait")
        if way == "announce":
            cachefs.announce(listed(epoch, rank), base=mount.root)
        for path in listed(epoch, rank):
            with open(mount.root / path, "rb", 0) as file:
                file.readall()
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            time.sleep(0.01)

    def fetched_percent(mount: Cachefs, way: str, epoch: int) -> float:
        origin.reset()
        if way == "one":
            mount.warm(dataset.paths(shuffled(dataset.count, epoch)))
        for rank in range(RANKS) if way == "script" else ():
            mount.warm(listed(epoch, rank))
        with ThreadPoolExecutor(RANKS) as pool:
            list(pool.map(partial(read_slice, mount, way, epoch), range(RANKS)))
        run(*mount.command, "verify", mount.root)  # blocks not yet stored would be more cache
        return 100 * origin.counters()["read_bytes"] / dataset.total_bytes

    for way, label in WAYS.items():
        row = table.row(label, at_most=(68,))
        waited = table.row(f"Opens that waited for the origin ({way}), %")
        for name in lab.chosen([DIRECT]):
            with lab.cachefs(name, origin.path, cache_bytes(dataset, 0.42)) as mount:
                row.add(name, max([fetched_percent(mount, way, e) for e in range(3)][1:]))
                opens = mount.status()["opens_by_tier"]
                waited.add(name, 100 * opens["origin"] / sum(opens.values()))
    return table


def shards(lab: Lab) -> Table:
    """Large files that stay open while they are streamed, with plans, on a cache of 40%."""
    dataset = Shards(lab.scaled(50), 24 * PIECE_BYTES)
    table = Table(
        f"{dataset.count} shuffled files of 24 MiB on a 2 ms origin, cache 40%, each next epoch "
        "given to `warm --no-wait`. Two loaders pause for 20 ms after each MiB. The second epoch."
    )
    speed, fetched = table.row("MB/s", SSD), table.row("Origin data, %", at_most=(68,))
    origin = lab.origin(lab.in_ram(dataset))

    def stream(system: System, number: int) -> None:
        with open(system.root / dataset.path(number), "rb") as file:
            for piece in dataset.pieces(number):
                if file.read(PIECE_BYTES) != piece:
                    raise BenchError(f"wrong bytes in {file.name}")
                time.sleep(0.02)

    for name in lab.chosen():
        with lab.system(name, dataset, origin.path, cache_bytes(dataset)) as system:
            system.announce(dataset.paths(shuffled(dataset.count, 0)))
            for epoch in range(2 if name in CACHES else 1):
                origin.reset()
                system.announce(dataset.paths(shuffled(dataset.count, epoch + 1)), wait=False)
                order = shuffled(dataset.count, epoch)
                training = train(partial(stream, system), order, system.chill, loaders=2, batch=1)
            speed.add(name, dataset.total_bytes / 1e6 / training.seconds)
            if name in CACHES:
                fetched.add(name, 100 * origin.counters()["read_bytes"] / dataset.total_bytes)
    return table


def tight_lead(lab: Lab) -> Table:
    """How often a planned file is loaded into RAM when the daemon has little of it."""
    dataset, ram_bytes = Files(600, 1_000_000), 200_000_000
    table = Table(
        f"{dataset.count} cached files of 1 MB in a warmed order, RAM cold. Two loaders use 3 ms "
        f"of CPU after each file, and share with the daemon a cgroup that gives them "
        f"{ram_bytes / 1e6:.0f} MB more than they hold."
    )
    loaded = table.row("Bytes loaded into RAM or read from the SSD / dataset", at_most=(1.1,))
    origin = lab.origin(lab.in_ram(dataset), latency_s=0)
    order = shuffled(dataset.count, 0)
    for name in lab.chosen([DIRECT]):
        with lab.cachefs(name, origin.path) as mount:
            mount.warm(dataset.paths(order))
            read_epoch(mount, dataset, order, readers=2, work_s=0.003, ram_bytes=ram_bytes)
            status = mount.status()
            loaded.add(name, (status["fed_bytes"] + status["ssd_bytes"]) / dataset.total_bytes)
    return table


def churn(lab: Lab) -> Table:
    """Ten times the limit, pushed through the cache."""
    limit_bytes = lab.scaled(2 * machine.GIB)
    table = Table(
        f"New files of 110 kB on an origin without delay, warmed into a cache of "
        f"{limit_bytes // machine.MIB:,} MiB, half of that at a time, until ten times as much has "
        "passed through it."
    )
    second, last = table.row("Second tenth, MB/s"), table.row("Last tenth, MB/s")
    kept_up = table.row("Last / second", at_least=(0.7,))
    used = table.row("Largest `du` / limit", at_most=(1.05,))
    if not lab.chosen([DIRECT]):  # the engines share the store, and this takes long
        return table
    backing = lab.in_ram()
    origin = lab.origin(backing, latency_s=0)
    mount = lab.enter_context(lab.cachefs(DIRECT, origin.path, limit_bytes))
    seconds = []
    with machine.sampling(lambda: machine.disk_usage_bytes(mount.cache_dir), 0.1) as usage:
        for part in range(20):
            dataset = Files(limit_bytes // 2 // 110_000, 110_000, part=part)
            dataset.write(backing)
            order = shuffled(dataset.count, part)
            origin.reset()
            start = time.perf_counter()
            mount.warm(dataset.paths(order))
            seconds.append(time.perf_counter() - start)
            if origin.counters()["read_bytes"] < dataset.total_bytes:
                raise BenchError(f"the cache did not give way to list {part + 1} of 20")
            mount.cancel_plans()
            read_epoch(mount, dataset, order[::100], cold=False)
            shutil.rmtree(backing / f"part{part}")
    second.add(DIRECT, limit_bytes / 1e6 / sum(seconds[2:4]))
    last.add(DIRECT, limit_bytes / 1e6 / sum(seconds[-2:]))
    kept_up.add_ratios(last, second)
    used.add(DIRECT, max(usage) / limit_bytes)
    return table
