"""The origin fails, hangs, goes away, or changes under a fetch."""

import errno
import fcntl
import mmap
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from cachefs.channel import Channel
from tests.faults import sabotage
from tests.faults.checks import DEAD, assert_reads, await_exit, errno_of, kill, origin_bytes_for
from tests.harness import cachefs, eventually, make_files
from tools.soak.clients import read_directly
from tools.soak.dataset import Dataset

READER = "import sys; open(sys.argv[1], 'rb').read()"


@pytest.fixture
def files(data):
    return make_files(data, 8, 20_000)


def warm_all_but_one(fast, files):
    """Returns the cached files, and the name of the other."""
    *names, cold = files
    fast.warm(names)
    with Channel(str(fast.path)) as channel:
        channel.call("plan.cancel")
    return {name: files[name] for name in names}, cold


@pytest.mark.parametrize(("code", "engine"), [(errno.EIO, "fusepy"), (errno.ESTALE, "direct")])
def test_a_failing_origin(files, slow, mount, code, engine):
    fast = mount(slow.path, "--engine", engine)
    cached, cold = warm_all_but_one(fast, files)
    slow.fail("*", code)
    slow.reset()
    assert_reads(fast, cached)
    assert slow.counters()["calls"] == 0
    assert errno_of(fast.read, cold) == code
    assert slow.counters()["calls"] < 50
    assert "the origin fails" in fast.status()["warnings"][0]
    slow.heal()
    assert_reads(fast, files)  # at once: the error was not remembered as "not found"
    assert fast.status()["warnings"] == []


@pytest.mark.parametrize("operation", ["lookup", "open", "read", "readdir"])
def test_a_passing_error_is_retried_unseen(data, files, slow, mount, operation):
    fast = mount(slow.path)
    slow.fail(operation, errno.EIO, times=3)
    assert os.listdir(fast / "c0") == os.listdir(data / "c0")
    assert_reads(fast, files)
    assert fast.status()["errors"]["origin"] > 0


def test_a_failed_listing_is_not_remembered_as_empty(data, files, slow, mount):
    fast = mount(slow.path, "--ttl", "inf")
    slow.fail("readdir", errno.EIO)
    assert errno_of(os.listdir, fast / "c0") == errno.EIO
    slow.heal()
    assert os.listdir(fast / "c0") == os.listdir(data / "c0")


def test_a_hung_origin_stops_neither_cached_files_nor_status(data, slow, mount, engine):
    files = make_files(data, 48, 5000)
    cached, cold = list(files)[:8], list(files)[8:]
    fast = mount(slow.path, "--engine", engine)
    fast.warm(cached)
    slow.hold("read")
    with ThreadPoolExecutor(len(cold)) as pool:
        try:
            waiting = pool.map(fast.read, cold)
            slow.wait_held(len(cold))
            slow.hold("*")
            assert_reads(fast, {name: files[name] for name in cached})
            assert cachefs("status", fast.path).stdout
        finally:
            slow.heal()
    assert list(waiting) == [files[name] for name in cold]


def test_readers_that_wait_for_the_origin_can_be_interrupted(data, slow, mount):
    names = list(make_files(data, 3, 1000))
    fast = mount(slow.path)
    fast.expect_faults = True
    slow.hold("read")
    readers = [
        subprocess.Popen([sys.executable, "-S", "-c", READER, fast / name], stderr=subprocess.PIPE)
        for name in names
    ]
    try:
        slow.wait_held(3)
        for process, number in zip(readers, (signal.SIGINT, signal.SIGTERM), strict=False):
            process.send_signal(number)
            process.communicate(timeout=10)
            assert process.returncode == -number
        readers[2].kill()
        kill(*fast.pids_of("keeper"))  # its successor must hear of the interrupt, too
        readers[2].communicate(timeout=10)
    finally:
        slow.heal()


@pytest.mark.parametrize("manner", ["direct", "fullblock"])
def test_a_reader_that_waits_in_a_read_can_be_killed(data, slow, mount, manner):
    (name,) = make_files(data, 1, 3 << 20)
    fast = mount(slow.path)
    slow.hold("read")
    reader = subprocess.Popen(
        ["dd", f"if={fast / name}", "of=/dev/null", "bs=4k", f"iflag={manner}"]
    )
    try:
        slow.wait_held()
        reader.kill()
        assert reader.wait(10) == -signal.SIGKILL
    finally:
        slow.heal()


def test_an_origin_that_is_unmounted_and_mounted_again(data, files, slow, mount, engine):
    fast = mount(slow.path, "--engine", engine)
    cached, cold = warm_all_but_one(fast, files)
    slow.unmount()
    (slow.path / "NOT-MOUNTED").touch()
    assert_reads(fast, cached)
    assert errno_of(fast.read, cold) == errno_of(os.listdir, fast.path) == errno.ENOTCONN
    assert "is its share mounted?" in fast.status()["warnings"][0]
    slow.remount()
    assert origin_bytes_for(fast, files) == len(files[cold])
    cachefs("refresh", fast.path)
    assert origin_bytes_for(fast, files) == 0
    assert os.listdir(fast.path) == os.listdir(data)


def test_a_share_that_is_away_at_the_mount_is_named_and_the_cache_kept(files, slow, mount):
    fast = mount(slow.path)
    fast.warm(files)
    kill(fast.pids[0])
    await_exit(fast.pids)
    slow.unmount()
    result = cachefs("mount", slow.path, fast.path, "--cache-dir", fast.cache, check=False)
    assert result.returncode == 1
    assert "is its share mounted?" in result.stderr
    assert errno_of(os.listdir, fast.path) in DEAD  # and no empty dataset
    slow.remount()
    assert origin_bytes_for(fast.mount(), files) == 0


def test_unmount_works_while_the_origin_hangs(files, slow, mount):
    fast = mount(slow.path)
    cached, cold = warm_all_but_one(fast, files)
    slow.hold("read", cold)
    try:
        fast.warm([cold], "--no-wait")
        slow.wait_held()
        assert origin_bytes_for(fast.remount(), cached) == 0
    finally:
        slow.heal()


@pytest.mark.parametrize("size", [100_000, 3_000_000])
def test_a_change_during_a_fetch_never_mixes_versions(data, slow, mount, engine, size):
    dataset = Dataset(data, [size] * 2)
    fast = mount(slow.path, "--engine", engine)
    for name, already_read in zip(dataset.names, (False, True), strict=True):
        slow.hold("read", name, times=1, after=already_read)
        with ThreadPoolExecutor() as pool:
            reading = pool.submit(read_directly, fast / name)
            slow.wait_held()
            with open(data / name, "r+b") as file:
                file.write(dataset.content(name, 1))
            slow.release()
        if error := reading.exception():
            assert error.errno == errno.ESTALE
        else:
            assert dataset.is_whole(name, reading.result())
    newest = {name: dataset.content(name, 1) for name in dataset.names}
    assert_reads(fast, newest)
    assert origin_bytes_for(fast.remount(), newest) == 0


def test_a_change_between_two_blocks_of_one_open_is_followed(data, slow, mount):
    dataset = Dataset(data, [8 << 20])
    (name,) = dataset.names
    fast = mount(slow.path)
    with open(fast / name, "rb", 0) as file:
        assert file.read(1000) == dataset.content(name, 0)[:1000]
        (data / name).write_bytes(dataset.content(name, 1))
        assert os.pread(file.fileno(), 1000, 7 << 20) == dataset.content(name, 1)[7 << 20 :][:1000]
    assert_reads(fast, {name: dataset.content(name, 1)})


def test_a_read_goes_on_if_its_file_is_dropped_between_two_of_its_parts(data, mount, tmp_path):
    ((name, content),) = make_files(data, 1, 4 << 20).items()
    trigger, paused = tmp_path / "trigger", tmp_path / "paused"
    command = sabotage.command("read a part", sabotage.pause_once, trigger, after=True)
    fast = mount(data, command=command)
    start, stop = (2 << 20) - 4096, (2 << 20) + 4096  # no part crosses a MiB
    seen = mmap.mmap(-1, stop - start)
    with open(fast / name, "rb", 0) as file, ThreadPoolExecutor() as pool:
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)  # or `evict` would wait for its pages
        trigger.touch()
        read = pool.submit(os.preadv, file.fileno(), [seen], start)
        eventually(paused.exists)
        cachefs("evict", fast / name)
        paused.unlink()
        assert (read.result(), seen[:]) == (stop - start, content[start:stop])
