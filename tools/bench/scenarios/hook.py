"""What an installed hook costs the programs of its environment."""

from __future__ import annotations

import statistics
import subprocess
import time
import venv
from pathlib import Path

from cachefs.orders.pytorch import environment
from tools.bench.lab import Lab
from tools.bench.results import Table
from tools.bench.systems import DIRECT


def start(lab: Lab) -> Table:
    """The start of an interpreter, with and without the hook."""
    starts = lab.scaled(300)
    table = Table(
        f"`python -c pass` in two empty virtual environments in turn, one with the hook; the "
        f"median of {starts} starts each."
    )
    without = table.row("Without the hook, ms")
    added = table.row("Added by the hook, ms", at_most=(1,))
    plain, hooked = _new_python(lab), _new_python(lab)
    environment.install(environment.inspect(str(hooked)))
    for _ in lab.rounds((DIRECT,)):
        pairs = [(_start_ms(plain), _start_ms(hooked)) for _ in range(starts)]
        plain_ms, hooked_ms = map(statistics.median, zip(*pairs, strict=True))
        without.add(DIRECT, plain_ms)
        added.add(DIRECT, hooked_ms - plain_ms)
    return table


def _new_python(lab: Lab) -> Path:
    folder = lab.scratch()
    venv.create(folder, symlinks=True)
    return folder / "bin" / "python"


def _start_ms(python: Path) -> float:
    began = time.perf_counter()
    subprocess.run([python, "-c", "pass"], check=True)
    return (time.perf_counter() - began) * 1000
