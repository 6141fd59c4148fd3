"""Runs the faults in shuffled rounds, and stops at the first broken promise."""

from __future__ import annotations

import errno
import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import click

from cachefs.units import format_size
from tools.soak.clients import Clients, Mutator, lister, reader
from tools.soak.faults import FAULTS
from tools.soak.rig import LIMIT_BYTES, Rig

_CLIENT_PAUSE_S = 0.1  # with the next, keeps the whole run well under half a core
_FAULT_PAUSE_S = 2.0
_MOST_MEMORY_BYTES = 400 << 20
_RECOVERY_S = 15.0


class Trial:
    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        steady = [reader(rig.path, rig.steady, seed) for seed in (1, 2)]
        steady += [reader(rig.path, rig.steady, 3, Path.read_bytes), lister(rig.path, rig.steady)]
        # Each group, with the errors that it may meet even while the origin and the daemon work.
        self._groups = {
            Clients(steady, _CLIENT_PAUSE_S): (),
            Clients([reader(rig.path, rig.changing, 4)], 2 * _CLIENT_PAUSE_S): (errno.ESTALE,),
            Clients([Mutator(rig.path, rig.data, "out")], 2 * _CLIENT_PAUSE_S): (errno.EIO,),
        }
        self._faults: Counter[str] = Counter()
        self._peak_memory_bytes = self._peak_descriptors = 0

    def run(self, seconds: float) -> None:
        rig, began_at = self._rig, time.monotonic()
        steady, changing, mutating = self._groups
        with steady, changing, mutating:
            while time.monotonic() < began_at + seconds:
                for fault in rig.rng.sample(FAULTS, len(FAULTS)):
                    if time.monotonic() < began_at + seconds:
                        click.echo(f"{time.monotonic() - began_at:6.0f} s  {fault.__name__}")
                        fault(rig)
                        self._faults[fault.__name__] += 1
                        time.sleep(_FAULT_PAUSE_S)
                        self._check()

    def summary(self) -> str:
        rounds = sum(sum(clients.rounds) for clients in self._groups)
        failures = sum(len(clients.failures) for clients in self._groups)
        return (
            f"{self._faults.total()} faults of {len(self._faults)} kinds; {rounds} checked rounds "
            f"of the clients, and {failures} excused failures; the daemon held at most "
            f"{format_size(self._peak_memory_bytes)} and {self._peak_descriptors} descriptors"
        )

    def _check(self) -> None:
        rig = self._rig
        for clients, tolerated in self._groups.items():
            clients.await_progress()
            _require(not clients.wrongs, f"{clients.wrongs[:3]}")
            for began_at, ended_at, error in clients.failures:
                excused = any(began_at <= stop and start <= ended_at for start, stop in rig.excuses)
                _require(excused or error.errno in tolerated, f"a client failed: {error}")
        deadline = time.monotonic() + _RECOVERY_S
        while lasting := [w for w in rig.status()["warnings"] if "damaged data" not in w]:
            _require(time.monotonic() < deadline, f"no recovery from {lasting}")
            time.sleep(0.2)
        _require(not rig.internal_errors + rig.status()["errors"]["internal"], "an internal error")
        _require(rig.cache_bytes() <= 1.05 * LIMIT_BYTES, "the cache outgrew --size")
        memory_bytes, descriptors = rig.daemon_use()
        _require(memory_bytes <= _MOST_MEMORY_BYTES, "the daemon holds too much memory")
        self._peak_memory_bytes = max(self._peak_memory_bytes, memory_bytes)
        self._peak_descriptors = max(self._peak_descriptors, descriptors)


def _require(condition: bool, broken: str) -> None:
    if not condition:
        raise AssertionError(broken)


@click.command(help=__doc__)
@click.option("--minutes", type=click.FloatRange(0, min_open=True), default=20.0, show_default=True)
@click.option("--seed", type=int, default=0, show_default=True, help="Picks the faults' order.")
def main(minutes: float, seed: int) -> None:
    if os.geteuid() != 0:
        raise click.ClickException("the soak mounts a loop device; run it as root")
    with (
        tempfile.TemporaryDirectory(prefix="cachefs-soak-") as folder,
        Rig(Path(folder).resolve(), seed) as rig,
    ):
        trial = Trial(rig)
        try:
            trial.run(minutes * 60)
        except AssertionError as broken:
            for log in rig.cache.glob("cachefs.log"):
                click.echo(log.read_text()[-4000:], err=True)
            click.echo(f"FAILED: {broken}\nAfter {trial.summary()}.")
            sys.exit(1)
        click.echo(f"Passed: {trial.summary()}.")


if __name__ == "__main__":
    main()
