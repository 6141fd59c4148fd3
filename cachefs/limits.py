"""How many cores and how much RAM this process may use, on the machine and in its cgroups."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

CGROUPS, PROC = Path("/sys/fs/cgroup"), Path("/proc")

# In cgroup v2 and v1: the files of the limits and of the usage, and the prefix in `memory.stat`.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_CPU_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    for folder in cgroup_folders("cpu"):
        for names in _CPU_FILES:
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                words = " ".join((folder / name).read_text() for name in names).split()
                quota_us, period_us = map(int, words)
                if quota_us > 0:
                    cores = min(cores, math.ceil(quota_us / period_us))
    return cores


def available_memory_bytes() -> int:
    """What is free, or holds cached pages that the kernel could drop."""
    available = _fields(PROC / "meminfo")["MemAvailable:"] << 10
    for folder in cgroup_folders("memory"):
        for limit, usage, prefix in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):
                free = int((folder / limit).read_text()) - int((folder / usage).read_text())
                if free < available:
                    pages = _fields(folder / "memory.stat")
                    cached = pages[f"{prefix}active_file"] + pages[f"{prefix}inactive_file"]
                    available = min(available, free + cached)
    return max(available, 0)


def cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it. In a container only the last may exist."""
    with contextlib.suppress(FileNotFoundError):
        for line in os.fsdecode((PROC / "self/cgroup").read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (CGROUPS / controllers / each for each in (own, *own.parents))


def _fields(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
