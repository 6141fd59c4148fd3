"""Large files are fetched by range."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

from tests.capacity.loads import (
    FILE_BYTES,
    MIB,
    du_within,
    fetched,
    make_large,
    read_all,
    until_quiet,
)
from tests.harness import make_files


def make_sparse(path, size):
    with open(path, "wb") as file:
        file.write(b"head")
        file.seek(size - 4)
        file.write(b"tail")


def scan(path, content):
    with open(path, "rb") as file:
        for offset in range(0, len(content), MIB):
            assert file.read(MIB) == content[offset : offset + MIB]
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def test_both_ends_of_a_5_gib_file_cost_a_few_mib(data, slow, mount, engine):
    make_sparse(data / "video", 5 << 30)
    with open(mount(slow.path, "--engine", engine) / "video", "rb") as file:
        assert file.read(4096).startswith(b"head")
        file.seek(-4096, os.SEEK_END)
        assert file.read().endswith(b"tail")
    assert fetched(slow) <= 3 * MIB


def test_seeks_fetch_only_their_neighbourhood(data, slow, mount):
    make_sparse(data / "video", 400 * MIB)
    rng = random.Random(0)
    with open(mount(slow.path) / "video", "rb", 0) as file:
        for _ in range(60):
            assert len(os.pread(file.fileno(), 300_000, rng.randrange(399 * MIB))) == 300_000
    assert fetched(slow) < 60 * 1.7 * MIB


def test_a_scan_is_read_ahead(data, slow, mount):
    make_sparse(data / "video", 400 * MIB)
    with open(mount(slow.path) / "video", "rb", 0) as file:

        def is_ahead():  # the lead is renewed at each miss, so at any one place it may be short
            for _ in range(8):
                file.read(MIB)
            until_quiet(slow)
            return slow.counters()["read_bytes"] >= file.tell() + 8 * MIB

        assert any(is_ahead() for _ in range(20))


def test_the_tail_does_not_wait_for_the_middle(data, slow, mount):
    make_sparse(data / "video", 400 * MIB)
    with open(mount(slow.path) / "video", "rb", 0) as file, ThreadPoolExecutor(1) as pool:
        slow.hold("read", times=1)
        middle = pool.submit(os.pread, file.fileno(), 4, 200 * MIB)
        slow.wait_held()
        assert os.pread(file.fileno(), 4, 400 * MIB - 4) == b"tail"
        assert not middle.done()
        slow.release()


def test_workers_that_each_scan_a_file_read_the_origin_once(data, slow, mount):
    content = make_large(data / "video", 40 * MIB + 123)
    fast = mount(slow.path)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(scan, [fast / "video"] * 8, [content] * 8))
    assert fast.status()["origin_bytes"] == len(content)
    # The workers' first opens can race, and each makes a FUSE origin drop pages in flight.
    assert fetched(slow) < 1.15 * len(content)


def test_a_file_larger_than_the_cache_works_and_keeps_a_part_cached(data, slow, mount):
    content = make_large(data / "video", 160 * MIB)
    fast = mount(slow.path, "--size", "64M")
    with du_within(fast, 64 * MIB):
        scan(fast / "video", content)
        assert fetched(slow) < 1.05 * len(content)
        scan(fast / "video", content)
        assert fetched(slow) < 0.75 * len(content)


def test_warm_stores_the_head_of_a_file_larger_than_the_cache(data, slow, mount):
    content = make_large(data / "video", 80 * MIB)
    fast = mount(slow.path, "--size", "32M")
    assert fast.warm(["video"])["deferred"] == 1
    assert 26 * MIB < slow.counters()["read_bytes"] <= 32 * MIB
    scan(fast / "video", content)
    assert fetched(slow) < 1.1 * len(content)


def test_a_long_scan_leaves_the_dataset_in_the_cache(data, slow, mount):
    files, content = make_files(data, 300, FILE_BYTES), make_large(data / "video", 128 * MIB)
    fast = mount(slow.path, "--size", "64M")
    read_all(fast, files)
    scan(fast / "video", content)
    slow.reset()
    read_all(fast, files)
    assert fetched(slow) < 0.15 * len(files) * FILE_BYTES


def test_a_scan_of_headers_costs_the_origin_one_read_a_file(data, slow, mount):
    files = make_files(data, 100, FILE_BYTES)
    fast = mount(slow.path)
    for name, content in files.items():
        with open(fast / name, "rb", 0) as file:
            assert file.read(4096) == content[:4096]
    counters = slow.counters()
    assert counters["open"] == counters["read"] == len(files)
