"""An unchanged PyTorch script: after the plain steps, and under `cachefs run`."""

from __future__ import annotations

import itertools
import json
import os
import subprocess
import sys
import tempfile
import venv
from collections.abc import Iterator, Sequence
from pathlib import Path

from tools.bench import BenchError
from tools.bench.datasets import Photos
from tools.bench.lab import Lab
from tools.bench.results import Table
from tools.bench.scenarios.capacity import cache_bytes
from tools.bench.systems import (
    CACHEFS,
    DIRECT,
    ENGINES,
    NAMES,
    ORIGIN,
    SSD,
    Cachefs,
    System,
    free_port,
    run,
)

SCRIPT = Path(__file__).resolve().parent.parent / "training_script.py"


def plain_steps(lab: Lab, ranks: int = 1, seed: int | None = None) -> Table:
    """`mount`, `warm index.txt`, and a script that shuffles; if it has no seed, with the hook."""
    dataset, hooked = Photos(lab.scaled(1600), 110_000), ranks == 1 and seed is None
    loader = f"`DistributedSampler` under `torchrun` with {ranks} ranks"
    if ranks == 1:
        how = "with no seed and the hook installed" if hooked else f"after `manual_seed({seed})`"
        loader = f"`DataLoader(shuffle=True)` {how}"
    table = Table(
        f"{loader} decodes {dataset.count:,} JPEG files of 110 kB from a 3 ms origin, cache 40%, "
        "after `warm` of their sorted list. Two workers in all feed a step of 80 ms with batches "
        "of 32. RAM is emptied before each of three epochs."
    )
    first = table.row("First epoch, s", SSD)
    later = table.row("The slower of the next two, s", SSD, at_most=(1.1,))
    first_waits = table.row("Opens that waited for the origin in the first, %")
    later_waits = table.row("In the worse of the next two, %")
    origin = lab.origin(lab.in_ram(dataset), latency_s=0.003)
    python = _hooked_python(lab) if hooked else sys.executable
    # Three epochs are the repeats. A seed means nothing to the origin and rclone, so once will do.
    for name in lab.chosen(NAMES if seed is not None else (SSD, *ENGINES)):
        seconds, waits = [], [0]
        with lab.system(name, dataset, origin.path, cache_bytes(dataset)) as system:
            system.announce(dataset.paths(range(dataset.count)))
            launcher = _launcher(ranks, python if name in ENGINES else sys.executable)
            for times in epochs_of(
                system, [*launcher, str(SCRIPT)], 3, *[seed] * (seed is not None)
            ):
                seconds.append(times["epoch_s"])
                if isinstance(system, Cachefs):
                    waits.append(system.status()["opens_by_tier"]["origin"])
        first.add(name, seconds[0])
        later.add(name, max(seconds[1:]))
        if shares := [100 * (b - a) / dataset.count for a, b in itertools.pairwise(waits)]:
            first_waits.add(name, shares[0])
            later_waits.add(name, max(shares[1:]))
    return table


def script(lab: Lab, ranks: int) -> Table:
    """An unchanged DataLoader script under `cachefs run`, alone or with `torchrun`."""
    dataset = Photos(lab.scaled(1600), 110_000)
    loader = "`DataLoader(shuffle=True)`" if ranks == 1 else f"`torchrun` with {ranks} ranks"
    table = Table(
        f"{loader} decodes {dataset.count:,} JPEG files of 110 kB from a 3 ms origin, cache 40%. "
        "Two workers in all feed a step of 80 ms with batches of 32. The second epoch; the origin, "
        "which has no state, runs only one. The SSD has the script alone in every row."
    )
    hooked = table.row("Epoch under `cachefs run`, s", SSD, at_most=(1.1,))
    hooked_first = table.row("Its first step, ms", SSD)
    plain, plain_first = table.row("Epoch of the script alone, s"), table.row("Its first step, ms")
    origin = lab.origin(lab.in_ram(dataset), latency_s=0.003)
    runs = [(name, False) for name in lab.chosen() if name not in ENGINES or name == DIRECT]
    for name, under_run in runs + [(name, True) for name in lab.chosen(ENGINES)]:
        with lab.system(name, dataset, origin.path, cache_bytes(dataset)) as system:
            command = [*CACHEFS, "run", "--quiet", "--"] * under_run + _launcher(ranks)
            *_, times = epochs_of(system, [*command, str(SCRIPT)], 1 if name == ORIGIN else 2)
        rows = [(hooked, hooked_first)] if under_run else [(plain, plain_first)]
        for epoch, first_step in rows + [(hooked, hooked_first)] * (name == SSD):
            epoch.add(name, times["epoch_s"])
            first_step.add(name, times["first_step_s"] * 1e3)
    return table


def _hooked_python(lab: Lab) -> str:
    """Of a new environment that has the hook, and sees this one's packages."""
    folder = lab.scratch()
    venv.create(folder, symlinks=True)
    packages = "".join(f"{path}\n" for path in sys.path if path.endswith("-packages"))
    (next(folder.glob("lib/*/site-packages")) / "packages.pth").write_text(packages)
    run(*CACHEFS, "hook", "install", "--python", folder / "bin" / "python")
    return str(folder / "bin" / "python")


def _launcher(ranks: int, python: str = sys.executable) -> list[str]:
    if ranks == 1:
        return [python]
    torchrun = [python, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    return [*torchrun, "--master-addr=127.0.0.1", f"--master-port={free_port()}"]


def epochs_of(
    system: System, script: Sequence[str], *arguments: object
) -> Iterator[dict[str, float]]:
    """The times of each, while the script waits to start the next."""
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(
            [*script, str(system.root), *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            env={**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
        ) as job,
    ):
        assert job.stdin and job.stdout
        for line in job.stdout:
            if line == "ready\n":
                system.chill()
                print(file=job.stdin, flush=True)
            else:
                yield json.loads(line)
        if job.wait():
            errors.seek(0)
            raise BenchError(f"the script failed on {system.name}:\n{errors.read()}")
