"""The death of any child of the daemon goes unnoticed by readers."""

import errno
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cachefs.engines.direct import abi
from cachefs.engines.direct.slots import MOST_ATTEMPTS
from tests.faults import sabotage
from tests.faults.checks import DEAD, assert_reads, await_exit, errno_of, kill
from tests.harness import eventually, is_running, make_files
from tools.soak.clients import Clients, Mutator, lister, reader
from tools.soak.dataset import Dataset


@pytest.fixture
def point(request, monkeypatch):
    """A trap in a server needs the loop that is written in Python."""
    if "keeper" not in request.param:
        monkeypatch.setenv("CACHEFS_NATIVE", "0")
    return request.param


def children(fast):
    supervisor = fast.pids[0]
    listed = Path(f"/proc/{supervisor}/task/{supervisor}/children").read_text()
    return [pid for pid in map(int, listed.split()) if is_running(pid)]


def test_200_kills_fail_no_read_and_repeat_no_change(data, mount):
    rng = random.Random(0)
    dataset = Dataset(data, [rng.randint(8, 150_000) for _ in range(150)] + [2_500_000])
    fast = mount(data, "--size", "8M")  # too small, so that the keeper always has work
    fast.expect_faults = True
    fast.warm(dataset.names, "--no-wait")
    keeper_first = lambda pid: "keeper" not in Path(f"/proc/{pid}/comm").read_text()  # noqa: E731
    steps = [*(reader(fast.path, dataset, seed) for seed in range(3)), lister(fast.path, dataset)]
    with Clients(steps) as readers, Clients([Mutator(fast.path, data, "out")]) as mutator:
        for number in range(200):
            eventually(lambda: len(children(fast)) == len(fast.pids) - 1)
            victims = sorted(children(fast), key=keeper_first)
            victim = victims[0] if number % 3 == 0 else rng.choice(victims[1:])
            kill(victim)
            await_exit([victim])
            readers.await_progress()
        mutator.await_progress()
    assert (readers.failures, readers.wrongs, mutator.wrongs) == ([], [], [])
    assert {failure.error.errno for failure in mutator.failures} <= {errno.EIO}
    eventually(lambda: fast.status()["errors"]["restarts"] == 200)
    assert fast.status()["errors"]["internal"] == 0, fast.log()


def test_a_new_keeper_has_the_cache_and_the_plan(data, mount):
    files = make_files(data, 20, 10_000)
    fast = mount(data)
    fast.expect_faults = True
    fast.warm(files)
    kill(*fast.pids_of("keeper"))
    assert_reads(fast, files)
    assert fast.status()["origin_bytes"] == 20 * 10_000
    assert [plan["files"] for plan in fast.status()["plans"]] == [20]


def test_open_files_outlive_the_keeper_unless_unlinked_and_uncached(data, mount):
    fast = mount(data)
    fast.expect_faults = True
    with open(fast / "named", "w+b", 0) as named, open(fast / "unlinked", "w+b", 0) as unlinked:
        named.write(b"before ")
        unlinked.write(b"before ")
        os.unlink(fast / "unlinked")
        kill(*fast.pids_of("keeper"))
        named.write(b"after")
        assert errno_of(unlinked.write, b"after") == errno.ESTALE
        with pytest.raises(OSError):
            unlinked.close()
    assert (data / "named").read_bytes() == b"before after"


@pytest.mark.parametrize("point", ["look up in a server", "look up in the keeper"], indirect=True)
def test_a_request_that_kills_every_successor_gets_eio(data, slow, mount, trigger, point):
    files = make_files(data, 1, 1000)
    (name,) = files
    trigger.touch()
    trap = sabotage.command(point, sabotage.crash_process, trigger, matching="poison")
    fast = mount(slow.path, command=trap)
    fast.expect_faults = True
    (fast / name).stat()
    slow.set_latency(0.05)
    with ThreadPoolExecutor() as pool:
        bystander = pool.submit(fast.read, name)
        assert errno_of(os.stat, fast / "poison") == errno.EIO
        assert bystander.result() == files[name]
    assert fast.status()["errors"]["restarts"] == MOST_ATTEMPTS


@pytest.mark.parametrize("applied", [False, True])
def test_a_change_that_the_keeper_died_in_fails_and_the_mount_tells_the_truth(
    data, mount, trigger, applied
):
    (data / "old").write_bytes(b"content")
    trap = sabotage.command("rename", sabotage.kill_process_once, trigger, applied)
    fast = mount(data, command=trap)
    fast.expect_faults = True
    assert fast.read("old") == b"content"
    trigger.touch()
    assert errno_of(os.rename, fast / "old", fast / "new") == errno.EIO
    there, gone = ("new", "old") if applied else ("old", "new")
    assert os.listdir(data) == os.listdir(fast.path) == [there]
    eventually(lambda: (fast / there).exists() and not (fast / gone).exists(), 2)
    assert fast.read(there) == b"content"


@pytest.mark.parametrize(
    ("point", "matching"),
    [
        ("reply from the keeper", f"opcode={abi.WRITE},"),
        ("pass a request on", ""),
    ],
    ids=["keeper after its answer", "server after passing it on"],
    indirect=["point"],
)
def test_a_write_is_not_repeated(data, slow, mount, trigger, point, matching):
    trap = sabotage.command(point, sabotage.kill_process_once, trigger, True, matching)
    fast = mount(slow.path, command=trap)
    fast.expect_faults = True
    with open(fast / "file", "wb", 0) as file:
        file.write(b"one ")
        trigger.touch()
        file.write(b"two")
        eventually(lambda: "replacing" in fast.log())
    assert fast.status()["errors"]["restarts"] == 1
    assert slow.counters()["write"] == 2
    assert (data / "file").read_bytes() == b"one two"


def test_a_keeper_that_is_stuck_in_the_origin_is_replaced(data, slow, mount):
    files = make_files(data, 2, 1000)
    stuck, other = files
    fast = mount(slow.path)
    fast.expect_faults = True
    slow.hold("read", stuck)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(fast.read, stuck)
        slow.wait_held()
        kill(*fast.pids_of("keeper"))
        try:
            assert_reads(fast, {other: files[other]})
        finally:
            slow.heal()
        assert waiting.result() == files[stuck]


def test_a_child_that_cannot_be_forked_now_is_forked_later(data, mount, trigger):
    files = make_files(data, 1, 1000)
    fast = mount(data, command=sabotage.command("fork", sabotage.lack_memory, trigger))
    fast.expect_faults = True
    trigger.touch()
    kill(*fast.pids_of("keeper"))
    eventually(lambda: "cannot start a process" in fast.log())
    trigger.unlink()
    assert_reads(fast, files)


def test_a_keeper_that_can_never_start_again_ends_in_errors_not_in_a_hang(data, mount, trigger):
    files = make_files(data, 1, 1000)
    trap = sabotage.command("start a keeper", sabotage.crash_process, trigger)
    fast = mount(data, command=trap)
    fast.expect_faults = True
    trigger.touch()
    kill(*fast.pids_of("keeper"))
    assert errno_of(fast.read, *files) in DEAD
    assert fast.is_mounted()


def test_children_leave_a_stop_request_to_the_supervisor(data, mount):
    files = make_files(data, 4, 1000)
    fast = mount(data)
    for pid in fast.pids[1:]:
        os.kill(pid, signal.SIGTERM)
    assert_reads(fast, files)
    assert fast.status()["pids"] == fast.pids
