"""What it costs to find a shuffle, and to find none."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from cachefs.infer.unseeded import FEWEST_SAMPLES
from cachefs.orders.sampler import distributed_order
from tools.bench import BenchError
from tools.bench.datasets import Files, shuffled
from tools.bench.lab import Lab
from tools.bench.results import Table
from tools.bench.systems import DIRECT, Cachefs

WORKERS, BATCH = 4, 64
UNKNOWN_SEED = 3_141_592_653
PATIENCE_S = 120.0


def cost(lab: Lab) -> Table:
    """CPU time until a shuffle is found, and the CPU that a reader costs who fits none."""
    short, long = Files(lab.scaled(50_000), 0), Files(lab.scaled(1_000_000), 0, part=1)
    watched_s = lab.scaled(30)
    table = Table(
        f"{WORKERS} workers open batches of {BATCH} from folders that were listed and not warmed. "
        "CPU time of the search's process, making the list included, until it has a plan."
    )
    origin = lab.in_ram(short, long)
    cases = [("seed 0", short, 0, 8), ("seed 65,000", short, 65_000, 8), ("seed 0", long, 0, 8)]
    cases += [("no seed", long, UNKNOWN_SEED, 1)] * (long.count >= FEWEST_SAMPLES)
    for label, dataset, seed, world in cases if lab.chosen([DIRECT]) else ():
        order = distributed_order(dataset.count, seed, 0, world, [world // 2]).tolist()
        opens, most_s = (1024, 10) if seed == UNKNOWN_SEED else (64, 1)
        with lab.cachefs(DIRECT, origin) as mount:
            _list(mount, dataset)
            _read(mount, dataset, order, opens)
            deadline = time.monotonic() + PATIENCE_S
            while not mount.status()["plans"]:
                if time.monotonic() > deadline:
                    raise BenchError(f"{label} was not found among {dataset.count:,} files")
            row = table.row(
                f"{dataset.count:,} files, {label}, {opens:,} opens, s", at_most=(most_s,)
            )
            row.add(DIRECT, _finder_cpu_s(mount))
    burst = table.row(f"{short.count:,} files in an order that fits nothing: at first, s")
    share = table.row(f"Then, over {watched_s} s, % of a core", at_most=(2,))
    for _ in lab.chosen([DIRECT])[:1]:
        with lab.cachefs(DIRECT, origin) as mount:
            _list(mount, short)
            reader = _endless(mount, short)
            while mount.status()["inference"]["state"] != "no match":
                next(reader)
            began, before_s = time.monotonic(), _finder_cpu_s(mount)
            while time.monotonic() < began + watched_s:
                next(reader)
            burst.add(DIRECT, before_s)
            share.add(DIRECT, 100 * (_finder_cpu_s(mount) - before_s) / (time.monotonic() - began))
    return table


def _list(mount: Cachefs, dataset: Files) -> None:
    for folder in (mount.root / f"part{dataset.part}").iterdir():
        os.listdir(folder)


def _read(mount: Cachefs, dataset: Files, order: Sequence[int], opens: int) -> None:
    """The workers take turns, file by file."""
    with ExitStack() as stack:
        workers = [stack.enter_context(ThreadPoolExecutor(1)) for _ in range(WORKERS)]
        for turn in range(opens):
            batch, within = divmod(turn // WORKERS, BATCH)
            number = order[(batch * WORKERS + turn % WORKERS) * BATCH + within]
            workers[turn % WORKERS].submit((mount.root / dataset.path(number)).read_bytes).result()


def _endless(mount: Cachefs, dataset: Files) -> Iterator[None]:
    """Opens about a thousand files a second, in NumPy's shuffle."""
    while True:
        for turn, number in enumerate(shuffled(dataset.count, 0)):
            (mount.root / dataset.path(number)).read_bytes()
            if turn % BATCH == 0:
                time.sleep(BATCH / 1000)
                yield


def _finder_cpu_s(mount: Cachefs) -> float:
    status = mount.status()
    pid = status["pids"][status["roles"].index("keeper")]
    for _ in ("starter", "finder"):  # each is its parent's youngest child
        pid = int(Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[-1])
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9
