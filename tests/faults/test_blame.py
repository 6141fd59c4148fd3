"""A command counts what was really done, and names the right culprit for the rest."""

import json
import os
import pkgutil
import subprocess

import pytest

from cachefs.channel import Channel, ChannelError
from tests import internals
from tests.faults import sabotage
from tests.harness import cachefs, eventually, make_files


@pytest.mark.parametrize("point", internals.POINTS)
def test_every_point_of_sabotage_exists(point):
    assert pkgutil.resolve_name(internals.POINTS[point]) is not None


@pytest.fixture
def disk(tmp_path):
    (tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", tmp_path / "disk"], check=True)
    yield tmp_path / "disk"
    subprocess.run(["umount", "--lazy", tmp_path / "disk"], check=True)


def make_read_only(disk):
    """As a failing disk does. It is refused while a checkpoint has a file open for writing."""
    eventually(lambda: not subprocess.call(["mount", "-o", "remount,ro", disk]))


def test_warm_and_pin_fail_when_the_caches_disk_takes_nothing(data, disk, mount):
    files = make_files(data, 20, 1000)
    fast = mount(data, cache=disk / "cache")
    make_read_only(disk)
    for command in ["pin", fast.path], ["warm", fast.path], ["warm", fast.path, "--json"]:
        result = cachefs(*command, check=False)
        assert result.returncode == 1, result.stdout
        assert f"cache's disk at {fast.cache}: Read-only file system" in result.stderr
        assert "origin" not in result.stderr and "Pinned" not in result.stdout
    report = json.loads(result.stdout)
    assert (report["fetched"], report["fetched_bytes"], report["deferred"]) == (0, 0, 20)
    assert {name: fast.read(name) for name in files} == files
    assert fast.status()["pinned_bytes"] == 0


def test_a_file_that_is_being_written_is_left_for_later(data, mount, engine):
    make_files(data, 3, 1000)
    fast = mount(data, "--engine", engine)
    with open(fast / "log", "ab", 0) as log:
        log.write(b"step 1\n")
        result = cachefs("warm", fast.path, "--strict")
    assert "3 fetched" in result.stdout and "1 left for later" in result.stdout
    assert "being written" in result.stdout + result.stderr


def test_listings_outlive_a_compaction(data, slow, mount):
    make_files(data, 20, 10, folders=20)
    (data / "scratch").mkdir()
    fast = mount(slow.path, "--ttl", "inf")
    for number in range(2200):
        os.mknod(fast / f"scratch/{number}")
        os.unlink(fast / f"scratch/{number}")

    def listed():
        return [os.listdir(fast / f"c{number}") for number in range(20)]

    before, known = listed(), fast.status()["known_files"]
    for _ in range(2):  # the first compacts, and the second reads what that wrote
        fast.remount()
        slow.reset()
        assert listed() == before
        assert fast.status()["origin_calls"] == 0 and fast.status()["known_files"] == known


def test_warm_goes_on_with_the_threads_that_it_has(data, mount, trigger):
    files = make_files(data, 200, 1000)
    trap = sabotage.command("start a thread", sabotage.lack_threads, trigger, matching="ch")
    fast = mount(data, command=trap)
    trigger.touch()  # the threads that check and fetch
    assert fast.warm(files)["fetched"] == 200


@pytest.mark.parametrize(
    ("point", "action", "message", "internal"),
    [
        ("report the status", sabotage.have_a_bug, "internal error", 1),
        ("report the status", sabotage.lack_memory, "ran into a limit", 0),
        ("report the status", sabotage.lack_support, "cache's disk", 0),
    ],
)
def test_a_failed_command_is_not_blamed_on_its_sender_or_the_origin(
    data, mount, trigger, point, action, message, internal
):
    fast = mount(data, command=sabotage.command(point, action, trigger))
    fast.expect_faults = True
    trigger.touch()
    with pytest.raises(ChannelError, match=message):
        fast.status()
    trigger.unlink()
    assert fast.status()["errors"]["internal"] == internal
    assert ("KeyError: 'a bug'" in fast.log()) == bool(internal)


def test_a_malformed_command_is_called_that(data, mount):
    with Channel(str(mount(data).path)) as channel:
        for command, fields in ("plan.open", {}), ("plan.seal", {"plan": []}), (7, {}):
            with pytest.raises(ChannelError, match="malformed command"):
                channel.call(command, **fields)
