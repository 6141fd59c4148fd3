"""The cores and the RAM that are there to use, under each kind of cgroup."""

import os

import pytest

from cachefs import limits

V1 = "5:memory:/job/step\n3:cpu,cpuacct:/job/step\n0::/\n"
V2 = "0::/job/step\n"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """64 cores and 1,024,000 bytes available, in the given cgroups with the given files."""
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "PROC", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))

    def make(membership, files):
        files = {"meminfo": "MemAvailable: 1000 kB\n", "self/cgroup": membership, **files}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return make


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        (V2, {"job/step/cpu.max": "max 100000\n"}, 64),
        (V2, {"job/step/cpu.max": "max 100000\n", "job/cpu.max": "250000 100000\n"}, 3),
        (V2, {"cpu.max": "50000 100000\n"}, 1),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n", "cpu,cpuacct/cpu.cfs_period_us": "10\n"}, 64),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "80\n", "cpu,cpuacct/cpu.cfs_period_us": "10\n"}, 8),
    ],
)
def test_a_quota_bounds_the_cores(machine, membership, files, cores):
    machine(membership, files)
    assert limits.usable_cores() == cores


def memory(folder, limit, usage, prefix=""):
    statistics = f"{prefix}active_file 30\n{prefix}inactive_file 20\n"
    return {folder + limit: "1000\n", folder + usage: "900\n", folder + "memory.stat": statistics}


@pytest.mark.parametrize(
    ("membership", "files", "available"),
    [
        (V2, {"job/memory.max": "max\n", "job/memory.current": "900\n"}, 1_024_000),
        (V2, memory("job/", "memory.max", "memory.current"), 150),
        (V2, memory("job/step/", "memory.high", "memory.current"), 150),
        (V1, memory("memory/", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"), 150),
    ],
)
def test_a_limit_bounds_the_memory_and_cached_pages_count_as_free(
    machine, membership, files, available
):
    machine(membership, files)
    assert limits.available_memory_bytes() == available
