"""Threads that use a mount without pause and check each result.

An OSError is a *failure*, which some faults excuse. Anything else that is amiss is a *wrong*.
"""

from __future__ import annotations

import itertools
import mmap
import os
import random
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tools.soak.dataset import Dataset

Step = Callable[[], object]

_READ_BYTES = 256 << 10
_APPENDS = 4
_PATIENCE_S = 60.0


class Failure(NamedTuple):
    began_at: float
    ended_at: float
    error: OSError


class Clients:
    """Repeats each step on a thread of its own, for the length of a `with` block."""

    def __init__(self, steps: list[Step], pause_s: float = 0.0) -> None:
        self.failures: list[Failure] = []
        self.wrongs: list[str] = []
        self.rounds = [0] * len(steps)  # that ended without a failure
        self._pause_s = pause_s
        self._stopping = threading.Event()
        self._threads = [
            threading.Thread(target=self._repeat, args=each, daemon=True)
            for each in enumerate(steps)
        ]

    def __enter__(self) -> Clients:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        deadline = time.monotonic() + _PATIENCE_S
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                self.wrongs.append("a client hangs")

    def await_progress(self, rounds: int = 1) -> None:
        """Until every client has succeeded so many times more."""
        targets, deadline = [done + rounds for done in self.rounds], time.monotonic() + _PATIENCE_S
        while any(done < target for done, target in zip(self.rounds, targets, strict=True)):
            if time.monotonic() > deadline:
                raise AssertionError(f"a client is stuck: {self.failures[-1:]} {self.wrongs[-1:]}")
            time.sleep(0.002)

    def _repeat(self, number: int, step: Step) -> None:
        while not self._stopping.wait(self._pause_s):
            began_at = time.monotonic()
            try:
                step()
                self.rounds[number] += 1
            except OSError as error:
                self.failures.append(Failure(began_at, time.monotonic(), error))
                time.sleep(0.01)
            except Exception as error:
                self.wrongs.append(repr(error))
                time.sleep(0.01)


def read_directly(path: Path) -> bytes:
    """With O_DIRECT, since the page cache would retry a failed read and hide it."""
    fd, parts = os.open(path, os.O_RDONLY | os.O_DIRECT), []
    try:
        with mmap.mmap(-1, _READ_BYTES, flags=mmap.MAP_PRIVATE) as buffer:
            buffer.write(bytes(_READ_BYTES))  # the daemon's reply must meet no page fault
            while count := os.readv(fd, [buffer]):
                parts.append(buffer[:count])
    finally:
        os.close(fd)
    return b"".join(parts)


def reader(
    mount: Path, dataset: Dataset, seed: int, read: Callable[[Path], bytes] = read_directly
) -> Step:
    rng = random.Random(seed)

    def step() -> None:
        name = rng.choice(dataset.names)
        if not dataset.is_whole(name, read(mount / name)):
            raise AssertionError(f"wrong bytes in {name}")

    return step


def lister(mount: Path, dataset: Dataset) -> Step:
    folder = Path(dataset.names[0]).parent
    expected = os.listdir(dataset.root / folder)

    def step() -> None:
        if os.listdir(mount / folder) != expected:
            raise AssertionError(f"wrong names in {folder}")

    return step


class Mutator:
    """A step that makes each kind of change through the mount, and looks at the origin after each.

    A change that was applied twice shows as EEXIST, as ENOENT, or as a repeated line.
    """

    def __init__(self, mount: Path, origin: Path, name: str) -> None:
        self._mount, self._origin = mount / name, origin / name
        self._origin.mkdir()
        self._numbers = itertools.count()

    def __call__(self) -> None:
        name = str(next(self._numbers))
        here, there = self._mount / name, self._origin / name
        try:
            here.mkdir()
            self._append(here / "log", there / "log")
            self._overwrite(here / "log", there / "log")
            (here / "log").rename(here / "moved")
            _require(os.listdir(there) == ["moved"], "a rename was lost")
            (here / "moved").unlink()
            here.rmdir()
            _require(not there.exists(), "a removal was lost")
        except OSError:
            shutil.rmtree(there, ignore_errors=True)
            raise

    def _append(self, here: Path, there: Path) -> None:
        lines = [b"%d\n" % number for number in range(_APPENDS)]
        with open(here, "ab", 0, opener=lambda p, f: os.open(p, f | os.O_EXCL, 0o644)) as file:
            for line in lines:
                file.write(line)
        _require(there.read_bytes() == b"".join(lines), "an append was lost or repeated")

    def _overwrite(self, here: Path, there: Path) -> None:
        with open(here, "r+b", 0) as file:
            for mark in (b"a", b"b", b"c"):
                os.pwrite(file.fileno(), mark, 0)
                _require(there.read_bytes()[:1] == mark, "an older write came back")


def _require(condition: bool, wrong: str) -> None:
    if not condition:
        raise AssertionError(wrong)
