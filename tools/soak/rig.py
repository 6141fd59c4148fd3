"""The mount under trial: a slow origin, a cache disk too small for it, and the daemon between."""

from __future__ import annotations

import contextlib
import json
import math
import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cachefs.channel import Channel, ChannelError
from tools.slow_origin import SlowOrigin
from tools.soak.dataset import Dataset
from tools.soak.disk import Disk

LIMIT_BYTES = 64 << 20

_DISK_BYTES = 128 << 20
_PATIENCE_S = 30.0


class Rig:
    def __init__(self, folder: Path, seed: int) -> None:
        self.rng = rng = random.Random(seed)
        self.data, self.path = folder / "data", folder / "fast"
        sizes = [rng.randint(8, 200_000) for _ in range(800)] + [3_500_000] * 4
        self.steady = Dataset(self.data, sizes)
        self.changing = Dataset(self.data, [50_000, 1_500_000], "changing")
        self.origin = SlowOrigin(self.data, folder / "slow")
        self.disk = Disk(folder / "ssd", _DISK_BYTES)
        self.cache = self.disk.path / "cache"
        self.pids: list[int] = []
        self.excuses: list[tuple[float, float]] = []  # from when to when clients may fail
        self.internal_errors = 0  # of daemons that have gone

    def __enter__(self) -> Rig:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.origin)
            stack.enter_context(self.disk)
            self.mount()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            subprocess.run(["umount", "--force", "--lazy", self.path], capture_output=True)

    def command(self, *arguments: str | Path, lines: list[str] | None = None) -> Any:
        result = subprocess.run(
            [sys.executable, "-m", "cachefs", *arguments, "--json"],
            input="\n".join(lines or []),
            capture_output=True,
            text=True,
            timeout=4 * _PATIENCE_S,
        )
        if result.returncode:
            raise AssertionError(f"`cachefs {arguments[0]}` failed: {result.stderr}")
        return json.loads(result.stdout)

    def mount(self) -> None:
        options = "--size", f"{LIMIT_BYTES >> 20}M", "--min-free", "0", "--ttl", "20s"
        status = self.command(
            "mount", self.origin.path, self.path, "--cache-dir", self.cache, *options
        )
        self.pids = status["pids"]

    def status(self) -> dict[str, Any]:
        """Asks again if the keeper dies meanwhile."""
        deadline = time.monotonic() + _PATIENCE_S
        while True:
            try:
                with Channel(str(self.path)) as channel:
                    return channel.call("status")
            except ChannelError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.05)

    def kill_daemon(self) -> None:
        self.internal_errors += self.status()["errors"]["internal"]
        os.kill(self.pids[0], signal.SIGKILL)

    @contextlib.contextmanager
    def excusing_failures(self) -> Iterator[None]:
        began_at = time.monotonic()
        self.excuses.append((began_at, math.inf))
        yield
        self.excuses[-1] = began_at, time.monotonic()

    def cache_files(self) -> list[Path]:
        return sorted([*self.cache.glob("*.mdb"), *self.cache.glob("*.json")])

    def cache_bytes(self) -> int:
        total = 0
        for path in self.cache.glob("*"):
            with contextlib.suppress(FileNotFoundError):
                total += path.stat().st_blocks * 512
        return total

    def daemon_use(self) -> tuple[int, int]:
        """Its processes' anonymous memory in bytes, and their open descriptors."""
        memory_bytes = descriptors = 0
        for pid in self.status()["pids"]:
            with contextlib.suppress(OSError, IndexError):
                rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
                memory_bytes += int(rollup.split("Pss_Anon:")[1].split()[0]) << 10
                descriptors += len(os.listdir(f"/proc/{pid}/fd"))
        return memory_bytes, descriptors
