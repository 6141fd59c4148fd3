"""How many cores and how much memory this process may use, on the machine and in its cgroups."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import resource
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
    available = _field(_read(f"{PROC}/meminfo"), "MemAvailable:") << 10
    for folder, limit, usage, prefix in _memory_limits(_membership(), CGROUPS):
        with contextlib.suppress(OSError, ValueError):
            free = int(_read(f"{folder}/{limit}")) - int(_read(f"{folder}/{usage}"))
            if free < available:
                pages = _read(f"{folder}/memory.stat")
                cached = sum(_field(pages, f"{prefix}{age}active_file") for age in ("", "in"))
                available = min(available, free + cached)
    return max(available, 0)


def spare_address_bytes() -> float:
    """How much more may be mapped under `ulimit -v`, which counts even what is never touched."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit == resource.RLIM_INFINITY:
        return math.inf
    return limit - (_field(_read(f"{PROC}/self/status"), "VmSize:") << 10)


def address_limit_advice() -> str | None:
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit == resource.RLIM_INFINITY:
        return None
    return (
        f"`ulimit -v` allows {limit / (1 << 30):.3g} GiB of address space, most of which would "
        "never be RAM; raise it to 8 GiB and 1 GiB more for each million files, or lift it "
        "(Slurm: VSizeFactor, systemd: LimitAS=)"
    )


def cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it. In a container only the last may exist."""
    for line in _membership().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (CGROUPS / controllers / each for each in (own, *own.parents))


@functools.lru_cache(1)
def _memory_limits(*unless_changed: object) -> list[tuple[Path, str, str, str]]:
    """Remembered, since the keeper asks at every tick and most of these files do not exist."""
    every = ((folder, *files) for folder in cgroup_folders("memory") for files in _MEMORY_FILES)
    return [found for found in every if os.path.exists(found[0] / found[1])]


def _membership() -> str:
    try:
        return _read(f"{PROC}/self/cgroup")
    except FileNotFoundError:  # a kernel without cgroups
        return ""


def _read(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        return os.fsdecode(file.read())


def _field(text: str, name: str) -> int:
    words = text.split()
    return int(words[words.index(name) + 1])
