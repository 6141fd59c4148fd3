"""What is fetched and stored of a file is what is read of it."""

import mmap
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.capacity.loads import MIB, du_within, fetched, make_large, shuffled, until_quiet
from tests.harness import cachefs, eventually, make_files
from tools.bench.object_store import ObjectStore

ROW = 48_000


def read_rows(path, content, offsets, size=ROW):
    """Leaves no page in RAM."""
    with open(path, "rb", 0) as file:
        for offset in offsets:
            assert os.pread(file.fileno(), size, offset) == content[offset : offset + size]
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def map_rows(path, content, offsets):
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        for offset in offsets:
            assert mapped[offset : offset + ROW] == content[offset : offset + ROW]


def read_runs(path, content, offsets):
    """As a decoder does: a little in order, from each place."""
    with open(path, "rb", 0) as file:
        for offset in offsets[:20]:
            file.seek(offset)
            run = b"".join(file.read(32 << 10) for _ in range(12))
            assert run == content[offset : offset + len(run)]


def read_large_rows(path, content, offsets):
    read_rows(path, content, offsets[:8], 2 * MIB)


def anywhere(content, count, seed=0):
    return random.Random(seed).sample(range(len(content) - ROW), count)


@pytest.mark.parametrize("read", [read_rows, map_rows, read_runs, read_large_rows])
def test_seeks_cost_the_origin_little_more_than_without_the_mount(data, slow, mount, read):
    content = make_large(data / "rows", 80 * MIB)
    fast, offsets = mount(slow.path, "--size", "32M"), anywhere(content, 100)
    read(slow.path / "rows", content, offsets)
    without = fetched(slow)
    read(fast / "rows", content, offsets)
    until_quiet(slow, 0.1)
    assert fetched(slow) <= 1.25 * without


def test_the_mount_gets_its_own_read_ahead_back(data, mount):
    content = make_large(data / "rows", 4 * MIB)
    fast = mount(data)
    setting = Path(f"/sys/class/bdi/0:{os.minor(fast.path.stat().st_dev)}/read_ahead_kb")
    before = setting.read_text()
    read_rows(fast / "rows", content, [MIB])
    eventually(lambda: setting.read_text() == before)
    assert int(before) > 128


def test_a_shuffled_epoch_of_rows_finds_most_of_the_caches_share(data, slow, mount):
    content = make_large(data / "rows", 80 * MIB)
    fast, rows = mount(slow.path, "--size", "32M"), range(0, len(content) - ROW, ROW)
    with du_within(fast, 32 * MIB):
        for epoch in range(2):
            slow.reset()
            read_rows(fast / "rows", content, shuffled(rows, epoch))
    assert fetched(slow) <= 0.75 * len(content)


def test_parts_survive_a_remount_and_only_the_gaps_are_fetched(data, slow, mount, engine):
    content = make_large(data / "rows", 6 * MIB + 123)
    fast, offsets = mount(slow.path, "--engine", engine), [0, *anywhere(content, 8)]
    read_rows(fast / "rows", content, offsets)
    assert (parts := fetched(slow)) < MIB
    read_rows(fast.remount() / "rows", content, offsets)
    assert fetched(slow) == 0
    assert fast.warm(["rows"])["fetched"] == 1
    assert len(content) - parts <= fetched(slow) < len(content)
    assert fast.remount().read("rows") == content
    assert (fetched(slow), fast.verify()["bytes"]) == (0, len(content))


def test_readers_of_overlapping_parts_get_the_right_bytes_while_they_are_evicted(data, mount):
    content = make_large(data / "rows", 12 * MIB)
    fast = mount(data, "--size", "5M")

    def read(seed):
        rng = random.Random(seed)
        for offset in anywhere(content, 150, seed):
            read_rows(fast / "rows", content, [offset], rng.choice([1, 5000, ROW, 300_000]))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(read, range(4)))
    assert fast.verify()["damaged"] == 0
    assert fast.status()["evicted_bytes"] and not fast.status()["errors"]["checksum"]


def test_a_row_that_comes_a_page_at_a_time_wastes_little_room(data, mount):
    content = make_large(data / "rows", 16 * MIB)
    fast = mount(data)
    with open(fast / "rows", "rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    with mapped:
        mapped.madvise(mmap.MADV_RANDOM)  # as LMDB does for data larger than RAM
        assert mapped[MIB : MIB + 800_000] == content[MIB : MIB + 800_000]
    assert fast.verify()["bytes"] < 810_000
    assert sum(path.stat().st_blocks * 512 for path in fast.cache.glob("content-*")) < 1_100_000


@pytest.mark.parametrize(("files", "is_filled"), [(1, True), (4, False)])
def test_the_rest_is_filled_in_only_if_the_dataset_fits(data, slow, mount, files, is_filled):
    for number in range(files):
        content = make_large(data / str(number), 20 * MIB)
    fast = mount(slow.path, "--size", "48M")
    read_rows(fast / "0", content, anywhere(content, 100))
    assert (fetched(slow) > 1.25 * 100 * ROW) == is_filled


def test_a_stream_leaves_the_rows_that_are_read_again(data, slow, mount):
    rows, stream = make_large(data / "rows", 80 * MIB), make_large(data / "stream", 96 * MIB, 1)
    fast, hot = mount(slow.path, "--size", "32M"), anywhere(rows, 300)
    read_rows(fast / "rows", rows, hot)
    assert fast.read("stream") == stream
    slow.reset()
    read_rows(fast / "rows", rows, hot)
    assert fetched(slow) < 0.1 * len(hot) * ROW


def test_small_files_stop_coming_whole_if_only_their_heads_are_read(data, slow, mount):
    files = make_files(data, 160, 400_000)
    fast = mount(slow.path, "--size", "16M")
    for names in list(files)[:80], list(files)[80:]:
        slow.reset()
        for name in names:
            read_rows(fast / name, files[name], [0], 4096)
    assert fetched(slow) <= 1.25 * 80 * (16 << 10)
    assert all(fast.read(name) == content for name, content in files.items())


def test_status_counts_the_bytes_that_were_asked_for_by_tier(data, mount, engine):
    content = make_large(data / "rows", 8 * MIB)
    fast, offsets = mount(data, "--engine", engine), range(MIB, 8 * MIB, MIB)
    for _ in range(3):
        read_rows(fast / "rows", content, offsets, 64 << 10)
        fast.verify()  # which waits until all is stored
    status, once = fast.status(), len(offsets) * (64 << 10)
    assert status["bytes_by_tier"] == {"ram": 0, "ssd": 2 * once, "shared": 0, "origin": once}
    assert (status["asked_bytes"], status["origin_bytes"]) == (3 * once, once)
    assert "66.7% SSD, 33.3% origin" in cachefs("status", fast.path).stdout


def test_an_object_store_is_read_in_order(data, tmp_path, mount):
    contents = [make_large(data / str(number), 24 * MIB, number) for number in range(5)]

    def stream(path, offset=0):
        with open(path, "rb", 0) as file:
            file.seek(offset)
            return b"".join(file.read(128 << 10) for _ in range(8 * 24))

    def requests_for(work):
        before = store.requests
        work()
        return store.requests - before

    with ObjectStore(data, tmp_path).running() as store:
        fast = mount(store.path)
        assert len(os.listdir(fast.path)) == len(contents)
        direct = requests_for(lambda: stream(store.path / "0"))
        assert requests_for(lambda: stream(fast / "1")) <= 2 * direct
        assert requests_for(lambda: fast.warm(["2", "3", "4"])) <= 2 * 3 * direct
        assert [fast.read(str(number)) for number in range(5)] == contents
