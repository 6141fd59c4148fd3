"""Fetching fits the origin, and readers come first."""

import itertools
import time

import numpy as np
import pytest

from tests.capacity.loads import FILE_BYTES, MIB, read_all, read_at_leisure, shuffled
from tests.harness import cachefs, eventually, make_files
from tools.slow_origin import SlowOrigin


def test_a_disk_is_read_in_physical_order(data, tmp_path, mount):
    files = make_files(data, 500, 20_000)
    with SlowOrigin(data, tmp_path / "disk", disk=True, trace=True) as disk:
        fast = mount(disk.path)
        assert fast.warm(shuffled(files, 0))["fetched"] == len(files)
        inodes = [(data / path).stat().st_ino for op, path in disk.trace() if op == "read"]
    ranks = {inode: rank for rank, inode in enumerate(sorted(inodes))}
    steps = [abs(ranks[b] - ranks[a]) for a, b in itertools.pairwise(inodes)]
    assert sum(steps) / len(steps) < len(files) / 3 / 5  # at random, a third of the way across


def test_warm_keeps_to_inode_order_even_if_the_origin_passes_for_a_network(data, tmp_path, mount):
    files = make_files(data, 1500, 1000)
    names = shuffled(files, 0)
    with SlowOrigin(data, tmp_path / "slow", latency_s=0.01, trace=True) as slow:
        fast = mount(slow.path)
        fast.warm(names[:-256])
        fast.warm(names[-256:])
        inodes = [(data / path).stat().st_ino for op, path in slow.trace() if op == "read"][-256:]
    assert np.corrcoef(np.argsort(inodes), range(256))[0, 1] > 0.5


def test_a_disk_is_given_few_requests(data, tmp_path, mount):
    files = make_files(data, 200, MIB)
    with SlowOrigin(data, tmp_path / "disk", disk=True) as disk:
        fast = mount(disk.path)
        fast.warm(shuffled(files, 0), "--no-wait")
        eventually(lambda: fast.status()["origin_concurrency"] == 1)


def test_a_network_is_given_dozens_of_requests_at_once(data, slow, mount):
    files = make_files(data, 600, 1000)
    fast = mount(slow.path)
    slow.set_latency(0.01)
    fast.warm(shuffled(files, 0), "--no-wait")
    eventually(lambda: fast.status()["origin_concurrency"] >= 32, timeout_s=30)
    slow.hold("read")
    assert len(slow.wait_held(16)) >= 16
    slow.release()


def test_a_reader_does_not_queue_behind_look_ahead(data, slow, mount):
    files = make_files(data, 200, 1000, folders=1)
    (data / "urgent").write_bytes(b"now")
    fast = mount(slow.path)
    slow.hold("read", "c0")
    fast.warm([*files, "urgent"], "--no-wait")
    slow.wait_held()
    assert fast.read("urgent") == b"now"
    assert fast.status()["cached_files"] <= 1
    slow.release()


def test_max_bandwidth_binds_warm_and_readers_together(data, slow, mount):
    files, rate = make_files(data, 100, FILE_BYTES), 6 * MIB
    fast, names = mount(slow.path, "--max-bandwidth", "6M"), list(files)
    began = time.monotonic()
    fast.warm(names[:50], "--no-wait")
    read_all(fast, files, names[50:])
    eventually(lambda: fast.status()["cached_files"] == len(files))
    # A slow machine only makes this easier to meet.
    assert slow.counters()["read_bytes"] <= rate * (time.monotonic() - began) + 4 * FILE_BYTES


@pytest.mark.parametrize("starved", [True, False])
def test_status_says_when_the_origin_cannot_feed_the_loader(data, slow, mount, starved):
    files, rate = make_files(data, 160, FILE_BYTES), 4 * MIB
    fast, order = mount(slow.path, "--size", "6M"), shuffled(files, 0)
    fast.warm(order)
    if not starved:
        for start in range(0, 120, 2):
            read_at_leisure(fast, files, order[start : start + 2])
            time.sleep(0.025)
        assert fast.status()["bottleneck"] is None
        return
    slow.set_bandwidth(rate)
    read_all(fast, files, order, readers=2)
    verdict = fast.status()["bottleneck"]
    assert 0.5 * rate < verdict["origin_bytes_per_s"] < 1.2 * rate
    assert verdict["loader_bytes_per_s"] > verdict["origin_bytes_per_s"]
    assert 6 * MIB < verdict["cache_bytes_needed"] < 1.1 * len(files) * FILE_BYTES
    assert "would keep up" in cachefs("status", fast.path).stdout
