"""The rows of deleted files go to new ones, and nobody who held an old one gets to see those."""

import contextlib
import errno
import os

import pytest

from cachefs.state.columns import BLOCKS, ENTRIES, NODES
from cachefs.store.metadata import Metadata
from cachefs.store.snapshot import read_manifest
from tests.faults import sabotage
from tests.faults.checks import assert_reads, origin_bytes_for
from tests.harness import backdate, cachefs, eventually, make_files

SOON = {"rest before recycling": 0.05, "deaths before recycling": 1}
BATCH = 30


def saved_rows(fast):
    cachefs("refresh", fast / "kept")  # ends with a checkpoint
    with contextlib.closing(Metadata(str(fast.cache), lambda inside: None)) as metadata:
        counts = read_manifest(metadata)["counts"]
    return [counts[kind] for kind in (ENTRIES, NODES, BLOCKS)]


def cached_batch(data, fast, number):
    """No two files of any batches have one size."""
    sizes = range(100 + number * BATCH, 100 + (number + 1) * BATCH)
    files = {f"tmp-{size}": os.urandom(size) for size in sizes}
    for name, content in files.items():
        (data / name).write_bytes(content)
        backdate(data / name)
    assert_reads(fast, files)
    return files


def assert_own_or_stale(look, expected):
    try:
        assert look() == expected
    except OSError as error:
        assert error.errno in (errno.ESTALE, errno.ENOENT)


def read_anew(fd):
    with open(f"/proc/self/fd/{fd}", "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return file.read()


@pytest.mark.parametrize("kill", [pytest.param(False, marks=pytest.mark.heavy), True])
def test_a_holder_of_a_deleted_file_never_gets_anothers(data, mount, tmp_path, kill):
    kept, trigger = make_files(data / "kept", 5, 3000), tmp_path / "trigger"
    kept = {f"kept/{name}": content for name, content in kept.items()}
    trap = sabotage.command("vacate rows", sabotage.kill_process_once, trigger)
    fast = mount(data, command=sabotage.with_constants(trap, SOON))
    assert_reads(fast, kept)
    before, held, fast.expect_faults = saved_rows(fast), {}, kill
    with contextlib.ExitStack() as stack:
        for number in range(4):
            files = cached_batch(data, fast, number)
            for fd, content in held.items():
                assert_own_or_stale(lambda fd=fd: os.fstat(fd).st_size, len(content))
                assert_own_or_stale(lambda fd=fd: read_anew(fd), content)
            # With O_PATH the kernel keeps a node, and the daemon hears of no open.
            for name, flags in zip(files, [os.O_PATH, os.O_PATH, os.O_RDONLY], strict=False):
                held[fd := os.open(fast / name, flags)] = files[name]
                stack.callback(os.close, fd)
            if kill and number == 1:
                trigger.touch()
            for place, name in enumerate(files):
                os.unlink((fast.path if place % 2 else data) / name)
            eventually(lambda: saved_rows(fast)[1] <= before[1] + len(held), 30)
    assert fast.status()["errors"]["internal"] == 0
    assert (fast.status()["errors"]["restarts"], trigger.exists()) == (kill, False)
    fast.remount()
    assert origin_bytes_for(fast, kept) == 0


def test_the_tables_return_to_their_size(data, mount, engine):
    make_files(data / "kept", 1, 10)
    rest = sabotage.constant("rest before recycling", 0.05)
    fast = mount(data, "--engine", engine, command=sabotage.with_constants(rest, SOON))
    before = saved_rows(fast)
    for name in cached_batch(data, fast, 0):
        os.unlink(fast / name)
    eventually(lambda: saved_rows(fast) == before, 30)
    cached_batch(data, fast, 1)
