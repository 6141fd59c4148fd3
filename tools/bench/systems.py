"""The things that are compared. Each shows a dataset under `root`, and is a context manager."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from tools.bench import BenchError, machine

ORIGIN, SSD, RCLONE, FUSEPY, DIRECT = NAMES = ("origin", "ssd", "rclone", "fusepy", "direct")
ENGINES = (FUSEPY, DIRECT)
BASELINE = "baseline"  # the direct engine of another installed cachefs
OURS = (*ENGINES, BASELINE)
CACHES = (RCLONE, *OURS)

CACHEFS = (sys.executable, "-m", "cachefs")
_RCLONE = ("rclone", "--config", os.devnull)
_FOREVER = "1000h"

_Self = TypeVar("_Self", bound="System")


def run(*command: object, stdin: str = "") -> str:
    """Runs a command to its end and returns its output."""
    words = [str(word) for word in command]
    try:
        done = subprocess.run(words, input=stdin, capture_output=True, text=True)
    except FileNotFoundError:
        raise BenchError(f"{words[0]} is not installed; `tools/setup bench` installs it") from None
    if done.returncode:
        raise BenchError(f"`{' '.join(words)}` failed: {done.stderr.strip()}")
    return done.stdout


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class System:
    """A plain folder: the origin itself, or the copy on the SSD."""

    def __init__(self, name: str, root: Path) -> None:
        self.name, self.root = name, root

    def __enter__(self: _Self) -> _Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def start(self) -> None:
        pass

    def stop(self) -> None:
        pass

    def fill(self, paths: Sequence[str]) -> None:
        """Gets these files into the cache, if there is one, and leaves no word of an order."""

    def announce(self, paths: Sequence[str], wait: bool = True) -> None:
        """Tells the system, if it can be told, in which order files will be read."""

    def chill(self) -> None:
        machine.chill()

    def pids(self) -> list[int]:
        return []


class Cache(System):
    """A mount at `folder`/mount that keeps its cache in `folder`/cache."""

    def __init__(self, name: str, origin: Path, folder: Path, size_bytes: int | None) -> None:
        super().__init__(name, folder / "mount")
        self.origin, self.cache_dir, self.size_bytes = origin, folder / "cache", size_bytes
        self.root.mkdir(parents=True)


class Rclone(Cache):
    def start(self) -> None:
        run(*_RCLONE, "version")
        command = [*_RCLONE, "mount", str(self.origin), str(self.root), "--quiet"]
        command += ["--vfs-cache-mode", "full", "--cache-dir", str(self.cache_dir)]
        command += ["--vfs-fast-fingerprint"]  # or it would hash the origin's file at each open
        for option in ("--dir-cache-time", "--attr-timeout", "--vfs-cache-max-age"):
            command += [option, _FOREVER]
        if self.size_bytes:
            # It enforces the size only when it polls, by default once a minute.
            command += ["--vfs-cache-max-size", f"{self.size_bytes}B"]
            command += ["--vfs-cache-poll-interval", "500ms"]
        self._process = subprocess.Popen(command, start_new_session=True)
        machine.wait_until(self.root.is_mount, "rclone to mount")

    def stop(self) -> None:
        subprocess.run(["umount", "--lazy", self.root], check=False)
        self._process.kill()
        self._process.wait()

    def fill(self, paths: Sequence[str]) -> None:
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(self._read_through, paths))

    def pids(self) -> list[int]:
        return [self._process.pid]

    def _read_through(self, path: str) -> None:
        with open(self.root / path, "rb", buffering=0) as file:
            while file.read(machine.MIB):
                pass


def rclone_copy(origin: Path, target: Path) -> None:
    run(*_RCLONE, "copy", "--transfers", 32, origin, target)


class Cachefs(Cache):
    def __init__(
        self,
        name: str,
        origin: Path,
        folder: Path,
        size_bytes: int | None = None,
        options: Sequence[str] = (),
        command: Sequence[str] = CACHEFS,
    ) -> None:
        super().__init__(name, origin, folder, size_bytes)
        self.command, engine = command, DIRECT if name == BASELINE else name
        self.options = ["--engine", engine, "--cache-dir", str(self.cache_dir), *options]
        if size_bytes:
            self.options += ["--size", f"{size_bytes // 1024}K"]

    def start(self) -> None:
        try:
            run(*self.command, "mount", self.origin, self.root, *self.options)
        except BenchError as error:
            log = self.cache_dir / "cachefs.log"  # about to be deleted with the scenario's folder
            raise BenchError(f"{error}\n{log.read_text() if log.exists() else ''}") from None

    def stop(self) -> None:
        try:
            run(*self.command, "unmount", self.root)
        except BenchError:
            subprocess.run(["umount", "--force", "--lazy", self.root], check=False)
            raise

    def warm(self, paths: Sequence[str], *options: str) -> str:
        command = (*self.command, "warm", "--mount", self.root, "--strict", *options, "-")
        return run(*command, stdin="\n".join(paths))

    def cancel_plans(self) -> None:
        run(*self.command, "warm", "--mount", self.root, "--cancel")

    def status(self) -> dict[str, Any]:
        return json.loads(run(*self.command, "status", self.root, "--json"))

    def fill(self, paths: Sequence[str]) -> None:
        self.warm(paths)
        self.cancel_plans()

    def announce(self, paths: Sequence[str], wait: bool = True) -> None:
        self.warm(paths) if wait else self.warm(paths, "--no-wait")

    def chill(self) -> None:
        machine.chill(self.cache_dir)

    def pids(self) -> list[int]:
        return self.status()["pids"]
