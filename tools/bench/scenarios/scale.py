"""Many files, many readers, and nothing to do."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import threading
import time
from functools import partial
from pathlib import Path

from cachefs.channel import Channel
from cachefs.store.label import FORMAT
from tools.bench import BenchError, machine
from tools.bench.datasets import Files, shuffled
from tools.bench.lab import Lab
from tools.bench.millions import UNCACHED, Millions
from tools.bench.readers import read_epoch
from tools.bench.results import Table
from tools.bench.systems import CACHEFS, DIRECT, ENGINES, ORIGIN, OURS, SSD, Cachefs, run

SMALL_FILES, LARGE_FILES = 128_000, 1_280_000
FILE_BYTES = 1000
PER_FOLDER = 1280
CROWD = 256
IDLE_S = 5
MILLIONS = 1_000_000, 10_000_000
EPOCH_FILES = 100_000
ROWS_PER_PAGE = 512  # of the widest column that a check writes
TEMPORARY_FILES = 343_500
SETTLE_S = 30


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


def millions(lab: Lab) -> Table:
    """One million and ten million files. Building their caches takes a minute, once."""
    table = Table(
        "A full cache of 1 to 4 kB files in folders of 1,000, with a plan of them all. The daemon, "
        "its tables and its checkpoints are real. The origin computes its files, and the tables "
        "were filled in bulk; only the files that are read have records of their own. After a "
        "mount with RAM cold, another with `--ttl inf` checks one file in "
        f"{ROWS_PER_PAGE}, which touches as much memory as checking all. Then "
        f"{lab.scaled(EPOCH_FILES):,} files are read in the plan's order, while misses cause "
        "evictions and checkpoints, and `status` and `evict` run. Memory is the proportional set "
        "of all the daemon's processes. A stall is a wait for the keeper's locks, or the feeder's "
        "search for a file's siblings."
    )
    for count in MILLIONS if lab.chosen([DIRECT]) else ():
        dataset = Millions(lab.scaled(count), readable=lab.scaled(EPOCH_FILES + EPOCH_FILES // 5))
        for label, (value, most) in _with_millions(lab, dataset).items():
            table.row(f"{dataset.count:,} files: {label}", at_most=(most,)).add(DIRECT, value)
    return table


def _with_millions(lab: Lab, dataset: Millions) -> dict[str, tuple[float, float]]:
    home = lab.settings.data / f"millions-{FORMAT}-{dataset.count}-{dataset.readable}"
    origin, found = home / "origin", {}
    with Lab(lab.settings) as trial:
        trial.enter_context(dataset.served(origin))
        mount, stalls = trial.cachefs(DIRECT, origin, None, "--min-free", "0"), trial.scratch()
        if not (home / "cache").exists():
            dataset.build_cache(origin, mount.root, mount.cache_dir)
            mount.cache_dir.rename(home / "cache")
        shutil.copytree(home / "cache", mount.cache_dir)
        order = dataset.order()[: dataset.readable].tolist()

        mount.chill()
        machine.touch_memory(200 * dataset.count)
        run(*mount.command, "mount", "--help")  # the program is in RAM, and its cache is not
        start = time.perf_counter()
        with mount:
            dataset.check(order[-1], (mount.root / dataset.path(order[-1])).read_bytes())
            found["from `mount` to the first read, s"] = time.perf_counter() - start, 2.0
            status = mount.status()
            if (status["cached_files"], status["origin_bytes"]) != (dataset.count, 0):
                raise BenchError(f"the cache did not open whole: {status}")
            found["memory after `mount`, MiB"] = _memory_mib(status["pids"][0]), 1536

        mount.command = [sys.executable, "-m", "tools.bench.stalls", str(stalls)]
        mount.options += ["--ttl", "inf", "--size", f"{status['used_bytes']}B"]
        with mount, machine.sampling(partial(_memory_mib, mount.pids()[0]), 2) as memory:
            checked = dataset.listed()[::ROWS_PER_PAGE].tolist()
            mount.warm([dataset.path(number) for number in checked])
            for path in stalls.iterdir():
                path.unlink()
            _read_under_churn(mount, dataset, order[: lab.scaled(EPOCH_FILES)])
            waits = [float(line) for path in stalls.iterdir() for line in path.read_text().split()]
        found["most memory while reading, MiB"] = max(memory), 1536
        found["longest stall of feeding, ms"] = max(waits, default=0) * 1000, 50
    return found


def _read_under_churn(mount: Cachefs, dataset: Millions, order: list[int]) -> None:
    def read(number: int) -> None:
        dataset.check(number, (mount.root / dataset.path(number)).read_bytes())

    def manage() -> float:
        with Channel(str(mount.root)) as channel:
            return channel.call("status")["fed_bytes"]

    misses, before = iter(range(dataset.count, dataset.count + UNCACHED)), mount.status()
    evicting = threading.Timer(2, run, (*CACHEFS, "evict", mount.root / "00000"))
    evicting.start()
    with machine.sampling(manage, 2):
        for place, number in enumerate(order):
            read(number)
            if place % 25 == 0:
                read(next(misses))
    evicting.join()
    after = mount.status()
    if any(after["errors"].values()) or any(
        after[key] == before[key] for key in ("fed_bytes", "evicted_bytes")
    ):
        raise BenchError(f"there were errors, or nothing was fed or evicted: {after}")


def _memory_mib(top: int) -> float:
    """Of a process and all below it. Shared pages count once, and files' pages if mapped."""
    parents = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):  # it has ended meanwhile
            parents[int(path.parent.name)] = int(path.read_text().rpartition(") ")[2].split()[1])
    family, total_kib = [top], 0
    for pid in family:
        family += [child for child, parent in parents.items() if parent == pid]
        with contextlib.suppress(OSError):
            rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
            total_kib += int(rollup.partition("Pss:")[2].partition("kB")[0] or 0)
    return total_kib / 1024


def leftovers(lab: Lab) -> Table:
    """What files that are gone leave in the daemon's memory. Takes several minutes."""
    count = lab.scaled(TEMPORARY_FILES)
    table = Table(
        f"Through one mount of an origin in RAM, {count:,} files are made and deleted, a hundred "
        "at a time. Then a sparse file of 200 GiB is appended to and read 100 times. Each row is "
        f"the growth of the daemon's shared memory, {SETTLE_S} s later."
    )
    for name in lab.chosen([DIRECT]):
        with lab.cachefs(name, lab.in_ram()) as mount:
            for label, work in (("Temporary files", _make_and_delete), ("Appends", _append)):
                work(mount.root, count // 100)  # what the first requests touch is no leftover
                before = machine.shared_bytes(pids := mount.pids())
                work(mount.root, count)
                time.sleep(SETTLE_S)
                growth_mib = (machine.shared_bytes(pids) - before) / machine.MIB
                table.row(f"{label}, MiB", at_most=(2,)).add(name, growth_mib)
    return table


def _make_and_delete(root: Path, count: int) -> None:
    for start in range(0, count, 100):
        paths = [root / f"tmp-{count}-{number}" for number in range(start, start + 100)]
        for path in paths:
            path.touch()
        for path in paths:
            path.unlink()


def _append(root: Path, count: int) -> None:
    path = root / f"sparse-{count}"
    with path.open("wb") as file:
        file.truncate(200 * machine.GIB)
    for _ in range(100):
        with path.open("ab") as file:
            file.write(b"more")
        time.sleep(0.02)  # or it would count as still changing, and not be stored
        with path.open("rb") as file:
            file.seek(-4, os.SEEK_END)
            if file.read() != b"more":
                raise BenchError(f"wrong bytes read from {path}")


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
    took = table.row("Walk, s", at_most=(0.5,))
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
