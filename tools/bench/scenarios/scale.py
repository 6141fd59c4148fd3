"""Many files, many readers, and nothing to do."""

from __future__ import annotations

import os
import time
from pathlib import Path

from tools.bench import BenchError, machine
from tools.bench.datasets import Files, shuffled
from tools.bench.lab import Lab
from tools.bench.readers import read_epoch
from tools.bench.results import Table
from tools.bench.systems import DIRECT, ENGINES, ORIGIN, OURS, SSD

SMALL_FILES, LARGE_FILES = 128_000, 1_280_000
FILE_BYTES = 1000
PER_FOLDER = 1280
CROWD = 256
IDLE_S = 5


def growth(lab: Lab, flat: bool) -> Table:
    """From 128,000 files to 1.28 million. Takes several minutes."""
    counts = [lab.scaled(lab.scaled(count)) for count in (SMALL_FILES, LARGE_FILES)]
    layout = "one folder" if flat else f"folders of {PER_FOLDER:,}"
    table = Table(
        f"{counts[0]:,} and {counts[1]:,} files of 1 kB in {layout}, on an origin in RAM. The list "
        f"is shuffled; four idle readers take its first {counts[0]:,} files."
    )
    if not lab.chosen([DIRECT]):
        return table
    small, large = (
        _at_size(lab, Files(count, FILE_BYTES, count if flat else PER_FOLDER), counts[0])
        for count in counts
    )
    for step in ("`warm`", "Walk", "Epoch"):
        table.row(f"{step}, µs per file, {counts[0]:,}").add(DIRECT, small[step])
        table.row(f"{step}, µs per file, {counts[1]:,}").add(DIRECT, large[step])
        table.row(f"{step}, growth", at_most=(1.3,)).add(DIRECT, large[step] / small[step])
    anonymous = table.row("Peak anonymous memory, two plans, MiB", at_most=(400,))
    anonymous.add(DIRECT, large["anonymous"] / machine.MIB)
    table.row("Shared memory, two plans, MiB").add(DIRECT, large["shared"] / machine.MIB)
    table.row("From `mount` to the first read, s", at_most=(2,)).add(DIRECT, large["remount"])
    return table


def _at_size(lab: Lab, dataset: Files, epoch_files: int) -> dict[str, float]:
    found = {}
    order = shuffled(dataset.count, 0)
    paths = dataset.paths(order)
    with Lab(lab.settings) as trial:
        mount = trial.enter_context(trial.cachefs(DIRECT, trial.in_ram(dataset)))
        pids = mount.pids()
        with machine.sampling(lambda: machine.anonymous_bytes(pids), 0.5) as anonymous:
            start = time.perf_counter()
            mount.warm(paths)
            found["`warm`"] = (time.perf_counter() - start) / dataset.count * 1e6
            mount.chill()
            found["Walk"] = _walk_s(mount.root, dataset) / dataset.count * 1e6
            found["Epoch"] = 1e6 / read_epoch(mount, dataset, order[:epoch_files], 4).files_per_s
            if epoch_files < dataset.count:  # so the first plan is still there
                mount.warm(paths[::-1], "--no-wait")
                read_epoch(mount, dataset, order[epoch_files:][: epoch_files // 10], 4, cold=False)
        found["anonymous"], found["shared"] = max(anonymous), machine.shared_bytes(pids)
        mount.stop()
        mount.chill()
        start = time.perf_counter()
        mount.start()
        dataset.check(order[-1], (mount.root / paths[-1]).read_bytes())
        found["remount"] = time.perf_counter() - start
    return found


def _walk_s(root: Path, dataset: Files) -> float:
    start = time.perf_counter()
    seen = sum(len(names) for _, _, names in os.walk(root))
    if seen != dataset.count:
        raise BenchError(f"a walk of {root} found {seen:,} of {dataset.count:,} files")
    return time.perf_counter() - start


def walk(lab: Lab) -> Table:
    """What `os.walk` of a known tree asks the origin after a remount."""
    dataset = Files(lab.scaled(10_000), FILE_BYTES, per_folder=10)
    folders = dataset.count // dataset.per_folder + 2
    table = Table(
        f"`os.walk` of {dataset.count:,} files in {folders:,} folders on a 2 ms origin, which "
        "cachefs has listed before it was remounted. The origin counts the calls."
    )
    took = table.row("Walk, s")
    calls = table.row("Origin calls per folder", at_most=(1.01,))
    immutable = table.row("The same with `--ttl inf`", at_most=(0,))
    origin = lab.origin(lab.in_ram(dataset))
    for name in lab.chosen((ORIGIN, SSD, *ENGINES)):
        for row in (calls, immutable) if name in OURS else (calls,):
            if row is calls:
                system = lab.system(name, dataset, origin.path)
            else:
                system = lab.cachefs(name, origin.path, None, "--ttl", "inf")
            if name in OURS:
                origin.set_latency(0)
                with system:
                    _walk_s(system.root, dataset)
                origin.set_latency(0.002)
            with system:
                system.chill()
                origin.reset()
                seconds = _walk_s(system.root, dataset)
                row.add(name, origin.counters()["calls"] / folders)
            if row is calls:
                took.add(name, seconds)
    return table


def crowd(lab: Lab) -> Table:
    """256 reader processes, and then none."""
    dataset = Files(lab.scaled(8192), 4000)
    table = Table(
        f"{CROWD} processes read {dataset.count:,} cached files of 4 kB from a 2 ms origin, in the "
        f"warmed order; a failed read would end the run. Then the mount idles for {IDLE_S} s."
    )
    speed = table.row("Files/s", SSD)
    cpu = table.row("Idle: share of a core, %", at_most=(1,))
    calls = table.row("Idle: origin calls", at_most=(0,))
    origin = lab.origin(lab.in_ram(dataset))
    order = shuffled(dataset.count, 0)
    for name in lab.chosen((ORIGIN, SSD, *ENGINES)):
        with lab.system(name, dataset, origin.path) as system:
            system.announce(dataset.paths(order))
            speed.add(name, read_epoch(system, dataset, order, CROWD).files_per_s)
            if pids := system.pids():
                time.sleep(1)
                origin.reset()
                before_s = machine.cpu_s(pids)
                time.sleep(IDLE_S)
                cpu.add(name, 100 * (machine.cpu_s(pids) - before_s) / IDLE_S)
                calls.add(name, origin.counters()["calls"])
    return table
