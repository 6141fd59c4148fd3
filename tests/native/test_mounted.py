"""What only the native loop does, seen from outside."""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.faults.checks import kill
from tests.harness import cachefs, eventually, make_files
from tools import CHECKOUT


@pytest.fixture(autouse=True)
def _native(monkeypatch):
    monkeypatch.delenv("CACHEFS_NATIVE", raising=False)


def threads_of(server):
    return [int(name) for name in os.listdir(f"/proc/{server}/task")]


def proc_number(path, field):
    return int(Path(path).read_text().partition(f"\n{field}:")[2].split()[0])


def disk_bytes_read(fast):
    return proc_number(f"/proc/{fast.pids_of('server')[0]}/io", "read_bytes")


def test_status_and_doctor_say_which_loop_runs(data, mount, monkeypatch):
    fast = mount(data)
    assert (fast.status()["loop"], fast.status()["loop_advice"]) == ("native", None)
    monkeypatch.setenv("CACHEFS_NATIVE", "0")
    assert fast.remount().status()["loop"] == "python"
    assert "CACHEFS_NATIVE=0 is set" in cachefs("status", fast.path).stdout
    assert "CACHEFS_NATIVE=0 is set" in cachefs("doctor", check=False).stdout


def test_a_build_from_other_sources_is_not_used(tmp_path):
    shutil.copytree(CHECKOUT / "cachefs/native", tmp_path / "cachefs/native")
    (tmp_path / "cachefs/__init__.py").touch()
    ask = [sys.executable, "-c", "from cachefs.native import loading; print(loading.obstacle())"]
    assert subprocess.check_output(ask, cwd=tmp_path) == b"None\n"
    with open(tmp_path / "cachefs/native/hits.h", "a") as header:
        header.write("\n")
    assert b"built from other sources" in subprocess.check_output(ask, cwd=tmp_path)


def test_a_lookup_starts_the_read_but_a_walk_does_not_read_everything(data, mount):
    files, fast = make_files(data, 300, 20_000), mount(data, "--ttl", "inf")
    fast.warm(files)
    fast.remount()
    before = disk_bytes_read(fast)
    for name in files:
        (fast / name).stat()
    assert 20_000 <= disk_bytes_read(fast) - before <= 50 * 20_000


def test_files_that_are_in_ram_are_hardly_read_from_the_store(data, mount):
    files, fast = make_files(data, 100, 20_000), mount(data)
    fast.warm(files)
    cachefs("warm", "--mount", fast.path, "--cancel")
    assert {name: fast.read(name) for name in files} == files
    before = disk_bytes_read(fast)
    for _ in range(5):
        assert {name: fast.read(name) for name in files} == files
    assert disk_bytes_read(fast) - before <= 50 * 20_000


def test_a_stream_survives_the_deaths_of_its_server(data, mount):
    """Reads that wait for the disk are in no intake, and must not be lost."""
    content = os.urandom(24 << 20)
    (data / "large").write_bytes(content)
    fast = mount(data)
    fast.expect_faults = True
    fast.warm(["large"])
    with open(fast / "large", "rb", 0) as file:
        for start in range(0, len(content), 3 << 20):
            (server,) = fast.pids_of("server")
            assert file.read(3 << 20) == content[start : start + (3 << 20)]
            kill(server)  # while the kernel reads ahead
            eventually(lambda server=server: fast.pids_of("server") != [server])
    assert fast.status()["origin_bytes"] == len(content)


def test_loops_that_were_called_up_go_back_to_sleep(data, mount):
    files, fast = make_files(data, 200, 100_000), mount(data, "--servers", "8")
    fast.warm(files)
    readers = [
        subprocess.Popen(["cat", *files], cwd=fast.path, stdout=subprocess.DEVNULL)
        for _ in range(8)
    ]
    assert [reader.wait() for reader in readers] == [0] * 8
    threads = threads_of(*fast.pids_of("server"))
    assert len(threads) == 10  # with the main one and the companion

    def switches():
        return [proc_number(f"/proc/{tid}/status", "voluntary_ctxt_switches") for tid in threads]

    def all_sleep():
        before = switches()
        time.sleep(0.3)
        return switches() == before

    eventually(all_sleep)


def test_the_companion_joins_a_lone_reader_and_leaves_when_it_stops(data, mount):
    files, fast = make_files(data, 20, 100), mount(data)
    (server,), everywhere = fast.pids_of("server"), os.sched_getaffinity(0)
    own_cpu = {max(everywhere)}

    def companion():
        assert {name: fast.read(name) for name in files} == files
        idle = [tid for tid in threads_of(server) if os.sched_getscheduler(tid) == os.SCHED_IDLE]
        return next((tid for tid in idle if os.sched_getaffinity(tid) == own_cpu), None)

    os.sched_setaffinity(0, own_cpu)
    try:
        joined = eventually(companion, 60)
    finally:
        os.sched_setaffinity(0, everywhere)
    eventually(lambda: os.sched_getaffinity(joined) == everywhere)


def test_no_request_is_lost_when_lone_readers_take_turns(data, mount):
    """Each new thread dismisses the companion, with the very request that has woken it."""
    files = make_files(data, 12, 100)
    fast = mount(data, "--infer-order", "off")
    fast.warm(files)
    for _ in range(300):
        with ThreadPoolExecutor(1) as pool:
            reading = pool.submit(lambda: {name: fast.read(name) for name in files})
            try:
                assert reading.result(timeout=20) == files
            except BaseException:
                fast.abort()
                raise
