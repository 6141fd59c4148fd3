"""Promise: --size is what `du` sees, at every moment."""

import contextlib
import os
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.capacity.loads import FILE_BYTES, MIB, du_within, fetched, make_large, read_all, shuffled
from tests.faults import sabotage
from tests.harness import cachefs, disk_usage, eventually, make_files

LIMIT = 64 * MIB
WITHOUT_HOLES = """
import errno
from cachefs import linux
from cachefs.cli.main import main

def refuse(*arguments):
    raise OSError(errno.EOPNOTSUPP, "not supported")

linux.fallocate = refuse
main()
"""


@pytest.fixture
def disk(tmp_path):
    """A filesystem of 64 MiB. Ask for it before `mount`."""
    folder = tmp_path / "disk"
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64M", "tmpfs", folder], check=True)
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def mixed_files(data, size):
    """From 1 KiB to 4 MiB."""
    files = make_files(data, 300, (1024, 64 << 10))
    while sum(map(len, files.values())) < size:
        name = f"large{len(files)}"
        files[name] = make_large(
            data / name, 100_001 + len(files) * 777_777 % (4 * MIB), len(files)
        )
    return files


def test_twenty_large_files_held_open_stay_within_the_size(data, slow, mount):
    contents = [make_large(data / str(number), 8 * MIB, number) for number in range(20)]
    fast, step = mount(slow.path, "--size", "64M"), 256 << 10
    with du_within(fast, LIMIT), contextlib.ExitStack() as stack:
        opened = [stack.enter_context(open(fast / str(number), "rb")) for number in range(20)]
        for offset in range(0, 8 * MIB, step):
            for file, content in zip(opened, contents, strict=True):
                assert file.read(step) == content[offset : offset + step]
    assert fetched(slow) < 1.2 * 160 * MIB


def test_disk_use_levels_off_when_twenty_times_the_size_passes_through(data, mount):
    files = mixed_files(data, 96 * MIB)
    fast, segments = mount(data, "--size", "24M"), []
    with du_within(fast, 24 * MIB):
        while fast.status()["origin_bytes"] < 20 * 24 * MIB:
            read_all(fast, files, shuffled(files, len(segments)))
            segments.append(len(os.listdir(fast.cache)))
    # Of hundreds of segments, each of 1 MiB, only those that are an eighth full may remain.
    assert max(segments) < 8 * 24
    assert fast.status()["used_bytes"] == pytest.approx(disk_usage(fast.cache), rel=0.05)


def test_the_size_holds_where_holes_cannot_be_punched(data, slow, mount):
    files = make_files(data, int(2.5 * LIMIT / FILE_BYTES), FILE_BYTES)
    fast = mount(slow.path, "--size", "64M", command=[sys.executable, "-c", WITHOUT_HOLES])
    with du_within(fast, LIMIT):
        for epoch in range(2):
            slow.reset()
            read_all(fast, files, shuffled(files, epoch))
    assert fetched(slow) < 0.75 * len(files) * FILE_BYTES


def test_a_remount_with_a_smaller_size_shrinks_the_cache_before_it_serves(data, mount):
    files = mixed_files(data, 2 * LIMIT)
    fast = mount(data)
    fast.warm(files)
    assert disk_usage(fast.cache) > 2 * LIMIT
    fast.remount("--size", "64M")
    assert 0.8 * LIMIT < disk_usage(fast.cache) <= 1.05 * LIMIT
    with du_within(fast, LIMIT):
        read_all(fast, files)


def test_tiny_files_count_with_their_pages_and_metadata(data, mount):
    files = make_files(data, 3000, 300)
    fast = mount(data, "--size", "8M")
    with du_within(fast, 8 * MIB):
        assert fast.warm(files)["fetched"] == pytest.approx(fast.status()["cached_files"], rel=0.05)
        read_all(fast, files)


def test_min_free_is_kept_also_when_others_fill_the_disk(data, disk, mount):
    files = make_files(data, 80, MIB // 2)
    fast = mount(data, "--min-free", "50%", cache=disk / "cache")
    with du_within(fast, 32 * MIB):
        read_all(fast, files)
    (disk / "another program's").write_bytes(bytes(16 * MIB))
    eventually(lambda: shutil.disk_usage(disk).free >= 32 * MIB)
    assert disk_usage(fast.cache) > 12 * MIB


def test_readers_see_every_byte_while_warm_evicts_around_them(data, mount):
    files = mixed_files(data, 40 * MIB)
    fast, names = mount(data, "--size", "12M"), shuffled(files, 0)
    with ThreadPoolExecutor(1) as pool:

        def churn():
            for part in range(3):
                fast.warm(names[part::3])
                cachefs("warm", "--cancel", "--mount", fast.path)

        warming = pool.submit(churn)
        while not warming.done():
            read_all(fast, files, names[:100], readers=8)
        warming.result()
    status = fast.status()
    assert status["evicted_bytes"] > 12 * MIB
    assert status["errors"]["checksum"] == 0


def test_what_the_last_checkpoint_evicts_is_not_missed_after_a_remount(data, mount):
    files = make_files(data, 60, 50_000)
    names = [random.Random(number).randbytes(100).hex() for number in range(3000)]
    for name in names:
        (data / name).touch()
    lazy = sabotage.constant("checkpoint interval", 3600)
    fast = mount(data, "--size", "2M", command=lazy)
    fast.warm(files)
    stored = fast.status()["cached_files"]
    assert all((fast / name).exists() for name in names)
    assert 0 < fast.remount().status()["cached_files"] < stored
    assert fast.verify()["damaged"] == 0
    assert fast.status()["errors"]["checksum"] == 0
