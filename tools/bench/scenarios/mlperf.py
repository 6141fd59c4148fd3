"""MLPerf Storage's small-file workload: imitated at its real pace, and by DLIO at a slower one."""

from __future__ import annotations

import json
import shutil
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tools.bench import BenchError
from tools.bench.datasets import Files, Photos, shuffled
from tools.bench.lab import Lab
from tools.bench.readers import read_epoch
from tools.bench.results import Table
from tools.bench.scenarios.capacity import IDLE_READERS, cache_bytes, planned_epochs
from tools.bench.systems import CACHES, NAMES, ORIGIN, System
from tools.slow_origin import SlowOrigin

FILE_BYTES, READERS, BATCH, STEP_S = 323_000, 8, 24, 0.04755
LATENCY_S = 0.01  # at 3 ms, eight readers pass without any cache
# DLIO decodes each file. At the real pace that alone takes more than two cores.
DLIO_SLOWDOWN = 4


def imitation(lab: Lab) -> Table:
    """An imitation of MLPerf Storage's small-file workload, at its real pace."""
    dataset = Files(lab.scaled(1920), FILE_BYTES)
    table = Table(
        f"An imitation of MLPerf Storage: {dataset.count:,} shuffled files of 323 kB on a 10 ms "
        "origin, cache 40%, each next epoch given to `warm --no-wait`. Eight readers, which do not "
        "decode, feed a step of 47.55 ms with batches of 24. The third epoch, without its first "
        "batch. The pass mark is 85%."
    )
    utilisation = table.row("Accelerator utilisation, %", at_least=(95,))
    origin = lab.origin(lab.in_ram(dataset), LATENCY_S)
    for name in lab.chosen():
        with lab.system(name, dataset, origin.path, cache_bytes(dataset)) as system:
            run, _ = next(planned_epochs(system, origin, dataset, READERS, BATCH, STEP_S))
        utilisation.add(name, 100 * run.utilisation)
    return table


@dataclass(frozen=True)
class DlioPhotos(Photos):
    def path(self, number: int) -> str:
        return f"train/img_{number:04}_of_{self.count}.jpeg"

    def write(self, root: Path) -> None:
        (root / "valid").mkdir()
        super().write(root)


def dlio(lab: Lab) -> Table:
    """The same with DLIO itself. Only when named; needs `dlio_benchmark` on PATH."""
    if not shutil.which("dlio_benchmark"):
        raise BenchError("dlio_benchmark is not on PATH; docs/benchmark.md says how to get it")
    count = max(lab.scaled(30), 4) * BATCH
    dataset, latency_s = DlioPhotos(count, FILE_BYTES, count), LATENCY_S * DLIO_SLOWDOWN
    table = Table(
        f"`dlio-benchmark` itself on {count} such JPEG files, cache 40%. It decodes them, which "
        f"two cores cannot do at the real pace, so its step and the origin's latency are "
        f"{DLIO_SLOWDOWN} times as long. Its seeded order, recorded on the origin, is given to "
        "`warm --no-wait` after another shuffled epoch."
    )
    utilisation = table.row("Accelerator utilisation, %", at_least=(95,))
    mountpoint = lab.scratch() / "origin"
    origin = lab.enter_context(SlowOrigin(lab.in_ram(dataset), mountpoint, latency_s, trace=True))
    utilisation.add(ORIGIN, _run_dlio(System(ORIGIN, origin.path), count, lab.scratch()))
    order = [path for op, path in origin.trace() if op == "open"]
    for name in lab.chosen(NAMES[1:]):
        with lab.system(name, dataset, origin.path, cache_bytes(dataset)) as system:
            if name in CACHES:
                origin.set_latency(0)
                read_epoch(system, dataset, shuffled(count, 0), IDLE_READERS)
                origin.set_latency(latency_s)
            system.announce(order, wait=False)
            utilisation.add(name, _run_dlio(system, count, lab.scratch()))
    return table


def _run_dlio(system: System, files: int, output: Path) -> float:
    settings = {
        "framework": "pytorch",
        "workflow.generate_data": False,
        "workflow.evaluation": False,
        "dataset.data_folder": system.root,
        "dataset.format": "jpeg",
        "dataset.num_files_train": files,
        "dataset.num_files_eval": 0,
        "dataset.num_subfolders_train": 0,
        "dataset.num_subfolders_eval": 0,
        "dataset.num_samples_per_file": 1,
        "dataset.record_length": FILE_BYTES,
        "reader.data_loader": "pytorch",
        "reader.batch_size": BATCH,
        "reader.read_threads": READERS,
        "reader.sample_shuffle": "seed",
        "train.epochs": 1,
        "train.computation_time": STEP_S * DLIO_SLOWDOWN,
        "output.folder": output,
    }
    command = ["dlio_benchmark", *(f"++workload.{key}={value}" for key, value in settings.items())]
    pipe, log = subprocess.PIPE, []
    with subprocess.Popen(command, cwd=output, stdout=pipe, stderr=subprocess.STDOUT) as job:
        for line in job.stdout or ():
            log.append(line.decode(errors="replace"))
            if b"Max steps per epoch" in line:  # imports are done, and the readers not yet started
                job.send_signal(signal.SIGSTOP)
                try:
                    system.chill()
                finally:
                    job.send_signal(signal.SIGCONT)
    if job.returncode:
        raise BenchError(f"DLIO failed on {system.name}:\n{''.join(log[-20:])}")
    return json.loads((output / "summary.json").read_text())["metric"]["train_au_mean_percentage"]
