"""An unchanged PyTorch script, with and without `cachefs run`."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tools.bench import BenchError
from tools.bench.datasets import Photos
from tools.bench.lab import Lab
from tools.bench.results import Table
from tools.bench.scenarios.capacity import cache_bytes
from tools.bench.systems import CACHEFS, DIRECT, ENGINES, ORIGIN, SSD, System, free_port

SCRIPT = Path(__file__).resolve().parent.parent / "training_script.py"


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
            times = _last_epoch(system, command, epochs=1 if name == ORIGIN else 2)
        rows = [(hooked, hooked_first)] if under_run else [(plain, plain_first)]
        for epoch, first_step in rows + [(hooked, hooked_first)] * (name == SSD):
            epoch.add(name, times["epoch_s"])
            first_step.add(name, times["first_step_s"] * 1e3)
    return table


def _launcher(ranks: int) -> list[str]:
    if ranks == 1:
        return [sys.executable]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    return [*torchrun, "--master-addr=127.0.0.1", f"--master-port={free_port()}"]


def _last_epoch(system: System, launcher: Sequence[str], epochs: int) -> dict[str, float]:
    times = []
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(
            [*launcher, str(SCRIPT), str(system.root), str(epochs)],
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
                times.append(json.loads(line))
        if job.wait():
            errors.seek(0)
            raise BenchError(f"the script failed on {system.name}:\n{errors.read()}")
    return times[-1]
