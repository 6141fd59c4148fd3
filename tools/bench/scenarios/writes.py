"""Writing through the mount."""

from __future__ import annotations

import os
import time

from tools.bench import BenchError
from tools.bench.datasets import PIECE_BYTES, noise
from tools.bench.lab import Lab
from tools.bench.machine import touch_memory
from tools.bench.results import Table
from tools.bench.systems import ENGINES, FUSEPY, ORIGIN, OURS, SSD, System

TENSOR_BYTES = 8 * PIECE_BYTES


def checkpoint(lab: Lab) -> Table:
    """Writing a checkpoint of 1 GiB."""
    tensors = lab.scaled(128)
    table = Table(
        f"{tensors * TENSOR_BYTES >> 20:,} MiB written to a 2 ms origin in calls of 8 MiB, then "
        "`fsync`. rclone is left out: its writes return before the origin has them."
    )
    speed = table.row("MB/s", ORIGIN, at_least=(0.5, 0.8))
    origin = lab.origin(lab.in_ram())
    tensor = b"".join(noise(number, PIECE_BYTES) for number in range(8))
    for repeat, name in lab.rounds((ORIGIN, SSD, *ENGINES), once=(FUSEPY,)):
        if name in OURS:
            system: System = lab.cachefs(name, origin.path)
        else:
            system = System(name, origin.path if name == ORIGIN else lab.scratch())
        file_name = f"{name}-{repeat}.pt"
        with system:
            touch_memory(3 * tensors * TENSOR_BYTES)  # two page caches, and the origin's RAM
            start = time.perf_counter()
            with open(system.root / file_name, "wb", buffering=0) as file:
                for _ in range(tensors):
                    file.write(tensor)
                os.fsync(file.fileno())
            speed.add(name, tensors * TENSOR_BYTES / 1e6 / (time.perf_counter() - start))
        written = (system.root if name == SSD else origin.backing) / file_name
        with open(written, "rb") as stored:
            if any(stored.read(TENSOR_BYTES) != tensor for _ in range(tensors)):
                raise BenchError(f"{name} wrote wrong bytes")
        written.unlink()
    return table
