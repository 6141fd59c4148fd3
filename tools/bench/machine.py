"""What the kernel can tell about, and do to, the machine under test."""

from __future__ import annotations

import ctypes
import mmap
import os
import platform
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cachefs import limits
from tools.bench import BenchError

MIB = 1 << 20
GIB = 1 << 30
# What a cache folder may still have in memory and count as cold: lock files and LMDB's first pages.
COLD_BYTES = 512 << 10
_CHILL_ATTEMPTS = 10
_MAP_NORESERVE = 0x4000  # lets a private mapping be larger than memory

_libc = ctypes.CDLL(None, use_errno=True)


def chill(folder: Path | None = None) -> None:
    """Empties the kernel's caches, and makes sure that no part of `folder` stayed in memory."""
    for _ in range(_CHILL_ATTEMPTS):  # a daemon that is still storing brings pages back
        os.sync()
        Path("/proc/sys/vm/drop_caches").write_text("3")
        resident = {path: resident_bytes(path) for path in files_below(folder)} if folder else {}
        if sum(resident.values()) <= COLD_BYTES:
            return
        time.sleep(0.1)
    worst = max(resident, key=resident.__getitem__)
    raise BenchError(
        f"RAM is not cold: {sum(resident.values()):,} bytes of {folder} survive drop_caches, "
        f"{resident[worst]:,} of them in {worst.name}; is it mapped by a process, or on a tmpfs?"
    )


def touch_memory(size_bytes: int) -> None:
    """A virtual machine may have handed its free RAM back, which makes a page's first use slow."""
    with mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE):
        pass


@contextmanager
def memory_limit(pids: Iterable[int], spare_bytes: int) -> Iterator[None]:
    """Moves these processes to a new cgroup, in which they may take only so much more RAM."""
    is_v1 = (limits.CGROUPS / "memory").is_dir()
    own = next(folder for folder in limits.cgroup_folders("memory") if folder.is_dir())
    # In v2, only the root may have both processes and limited children.
    group = (own if is_v1 else limits.CGROUPS) / f"cachefs-bench-{os.getpid()}"
    group.mkdir()
    try:
        (group / ("memory.limit_in_bytes" if is_v1 else "memory.max")).write_text(str(spare_bytes))
        for pid in pids:
            (group / "cgroup.procs").write_text(str(pid))
        yield
    finally:
        for word in (group / "cgroup.procs").read_text().split():
            with suppress(ProcessLookupError):
                (own / "cgroup.procs").write_text(word)
        group.rmdir()


def files_below(folder: Path) -> list[Path]:
    return [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]


def resident_bytes(path: Path) -> int:
    """How much of the file is in the page cache, by mincore."""
    try:
        with path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    except (OSError, ValueError):  # deleted meanwhile, or empty
        return 0
    with mapped:
        pages = ctypes.create_string_buffer(-(-len(mapped) // mmap.PAGESIZE))
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapped)))
        if _libc.mincore(address, ctypes.c_size_t(len(mapped)), pages):
            raise BenchError(f"mincore failed on {path}: {os.strerror(ctypes.get_errno())}")
    return (len(pages) - pages.raw.count(0)) * mmap.PAGESIZE


def disk_usage_bytes(folder: Path) -> int:
    """What `du` would say of the files."""
    total = 0
    for path in files_below(folder):
        with suppress(FileNotFoundError):
            total += path.lstat().st_blocks * 512
    return total


def cpu_s(pids: Iterable[int]) -> float:
    """User and system time of these processes so far, from their CPU clocks."""
    clock, total = ctypes.c_int(), 0.0
    for pid in pids:
        if _libc.clock_getcpuclockid(pid, ctypes.byref(clock)):
            raise BenchError(f"process {pid} died during the measurement; see its log")
        total += time.clock_gettime(clock.value)
    return total


def anonymous_bytes(pids: Iterable[int]) -> int:
    return sum(_proc_bytes(f"/proc/{pid}/status", "RssAnon") for pid in pids)


def shared_bytes(pids: Iterable[int]) -> int:
    """Shared memory that these processes have touched, each page counted once."""
    return sum(_proc_bytes(f"/proc/{pid}/smaps_rollup", "Pss_Shmem") for pid in pids)


@contextmanager
def sampling(probe: Callable[[], float], every_s: float) -> Iterator[list[float]]:
    """Collects the probe's values during the block, and once after it."""
    samples: list[float] = []
    done = threading.Event()

    def sample() -> None:
        while not done.wait(every_s):
            samples.append(probe())

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()
    samples.append(probe())


def wait_until(condition: Callable[[], object], what: str, timeout_s: float = 30.0) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            raise BenchError(f"gave up waiting for {what} after {timeout_s:g} s")
        time.sleep(0.02)


def describe() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory_gib = _proc_bytes("/proc/meminfo", "MemTotal") / GIB
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"{memory_gib:.0f} GiB, Linux {platform.release().split('-')[0]}, "
        f"Python {platform.python_version()}"
    )


def _proc_bytes(path: str, field: str) -> int:
    found = re.search(rf"^{field}:\s*(\d+) kB", Path(path).read_text(), re.MULTILINE)
    if not found:
        raise BenchError(f"{path} has no {field}; the process died, or the kernel is too old")
    return int(found[1]) * 1024
