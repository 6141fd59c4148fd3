"""What a keeper's successor makes of the open files and the work that it inherits."""

import errno
import os

import pytest

from tests.faults import sabotage
from tests.faults.checks import await_exit, errno_of, kill, origin_bytes_for
from tests.harness import eventually, make_files
from tests.semantics.object_store import object_store


@pytest.mark.parametrize("rotated", [False, True])
def test_a_writer_carries_on_in_its_own_file_or_not_at_all(data, mount, tmp_path, rotated):
    (data / "log").touch()
    with object_store(data, tmp_path / "store") as store:
        fast = mount(store)
        fast.expect_faults = True
        with open(fast / "log", "r+b", 0) as log:
            log.write(b"mine")
            keepers = fast.pids_of("keeper")
            kill(*keepers)
            await_exit(keepers)
            if rotated:
                (data / "log").rename(data / "log.1")
                (data / "log").write_bytes(b"someone else's file")
                assert errno_of(log.write, b"more") == errno.EIO
            else:
                log.write(b"more")
    assert (data / "log").read_bytes() == (b"someone else's file" if rotated else b"minemore")


def test_a_change_that_a_keeper_died_before_checking_is_seen(data, mount, trigger):
    (data / "d").mkdir()
    (data / "d/f").write_bytes(b"old")
    (data.parent / "next").write_bytes(b"new")
    trap = sabotage.command(
        "queue background work",
        sabotage.kill_process_once,
        trigger,
        matching="Rechecks._check",
    )
    fast = mount(data, command=trap)
    fast.expect_faults = True
    assert fast.read("d/f") == b"old"
    eventually(lambda: fast.status()["cached_files"] == 1)
    (fast / "d/f").stat()  # a read has the kernel ask for the attributes once more
    trigger.touch()
    os.rename(data.parent / "next", data / "d/f")
    eventually(lambda: not trigger.exists())
    eventually(lambda: fast.read("d/f") == b"new", 5)


@pytest.mark.parametrize("point", ["settle a written file", "close a written file"])
def test_a_close_that_a_keeper_died_in_counts_once(data, mount, trigger, point):
    trap = sabotage.command(point, sabotage.kill_process_once, trigger, after=True)
    fast = mount(data, command=trap)
    fast.expect_faults = True
    trigger.touch()
    (fast / "f").write_bytes(b"first")
    eventually(lambda: fast.status()["errors"]["restarts"] == 1)
    (fast / "f").write_bytes(b"second")
    eventually(lambda: not origin_bytes_for(fast, {"f": b"second"}), 5)


def test_a_status_that_a_keeper_died_in_is_answered_by_its_successor(data, mount, trigger):
    trap = sabotage.command("answer a command", sabotage.kill_process_once, trigger)
    fast = mount(data, command=trap)
    fast.expect_faults = True
    trigger.touch()
    assert fast.status()["errors"]["restarts"] == 1


@pytest.mark.parametrize(
    ("shortage", "plans"), [(sabotage.lack_memory_ten_times, [20]), (sabotage.lack_memory, [])]
)
def test_a_successor_waits_out_a_shortage_but_not_for_ever(data, mount, trigger, shortage, plans):
    files = make_files(data, 20, 10_000)
    trap = sabotage.command("load a column", shortage, trigger)
    fast = mount(data, command=trap)
    fast.expect_faults = True
    fast.warm(files)
    trigger.touch()
    keepers = fast.pids_of("keeper")
    kill(*keepers)
    await_exit(keepers)
    assert [plan["files"] for plan in fast.status()["plans"]] == plans
    assert origin_bytes_for(fast, files) == 0
