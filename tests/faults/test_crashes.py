"""The whole daemon is killed, or the power goes."""

import os
import random

import pytest

from tests.faults import sabotage
from tests.faults.checks import DEAD, assert_reads, await_exit, errno_of, kill, origin_bytes_for
from tests.harness import cachefs, eventually, make_files
from tools.soak.clients import Clients, lister, reader
from tools.soak.dataset import Dataset

COMMIT_STEPS = [
    ("make a segment", False),
    ("append to a segment", True),
    ("store blocks", True),
    ("open the metadata", True),
    ("commit the metadata", True),
    ("replace the label", False),
]


@pytest.mark.parametrize(("point", "after"), COMMIT_STEPS)
def test_a_kill_at_each_step_of_a_commit_keeps_what_was_committed(
    data, mount, trigger, point, after
):
    files = make_files(data, 40, (1, 200_000))
    committed = dict(list(files.items())[:20])
    fast = mount(data, command=sabotage.command(point, sabotage.kill_daemon, trigger, after))
    fast.warm(committed)
    fast.remount()
    (fast.cache / "cachefs.json").unlink()
    trigger.touch()
    assert cachefs("warm", fast.path, check=False).returncode == 1
    await_exit(fast.pids)
    assert errno_of(os.listdir, fast.path) in DEAD
    trigger.unlink()
    fast.mount()
    assert origin_bytes_for(fast, committed) == 0
    assert_reads(fast, files)
    assert fast.status()["errors"]["checksum"] == 0


def test_a_kill_during_an_eviction_is_not_taken_for_damage(data, mount, trigger):
    files = make_files(data, 20, 50_000, folders=2)
    trap = sabotage.command("punch holes", sabotage.kill_daemon, trigger, after=True)
    fast = mount(data, command=trap)
    fast.warm(files)
    trigger.touch()
    cachefs("evict", fast / "c0", check=False)
    await_exit(fast.pids)
    trigger.unlink()
    fast.mount()
    assert origin_bytes_for(fast, files) == 10 * 50_000
    assert fast.status()["errors"]["checksum"] == 0


def test_clients_of_a_killed_daemon_get_errors_and_never_an_empty_folder(data, mount, engine):
    dataset = Dataset(data, [30_000] * 100)
    fast = mount(data, "--engine", engine)
    fast.warm(dataset.names[:50])
    steps = [*(reader(fast.path, dataset, seed) for seed in range(3)), lister(fast.path, dataset)]
    with Clients(steps) as clients:
        clients.await_progress(20)
        kill(fast.pids[0])
        await_exit(fast.pids)
        eventually(lambda: len(clients.failures) > 20)
    assert clients.wrongs == []
    assert {failure.error.errno for failure in clients.failures} <= DEAD
    fast.mount()
    assert origin_bytes_for(fast, {n: dataset.content(n, 0) for n in dataset.names[:50]}) == 0


def test_a_write_after_the_last_checkpoint_is_seen_even_with_ttl_inf(data, mount):
    files = make_files(data, 2, 1000)
    early, late = files
    fast = mount(data, "--ttl", "inf")
    (fast / early).write_bytes(b"early")
    fast.warm(files)
    (fast / late).write_bytes(b"late")
    kill(fast.pids[0])
    await_exit(fast.pids)
    assert_reads(fast.mount(), {early: b"early", late: b"late"})


def test_a_loss_of_power_gives_no_wrong_byte(data, disk, mount):
    rng = random.Random(0)
    dataset = Dataset(data, [rng.randint(8, 200_000) for _ in range(200)])
    fast = mount(data, "--size", "12M", cache=disk.path / "cache")
    for version in range(1, 4):
        with Clients([reader(fast.path, dataset, version)]) as clients:
            fast.warm(rng.sample(dataset.names, 60))
            clients.await_progress(10 * version)
            copy = disk.copy()
        assert (clients.failures, clients.wrongs) == ([], [])
        kill(fast.pids[0])
        await_exit(fast.pids)
        disk.swap_in(copy)
        for name in dataset.names[::10]:
            dataset.replace(name, version)
        fast.mount()
        assert fast.status()["known_files"] >= 60  # the checkpoint was on the device
        assert_reads(fast, {name: (data / name).read_bytes() for name in dataset.names})
