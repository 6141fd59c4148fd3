"""Promise 4, for changes that timestamps do not show or that inotify loses."""

import mmap
import os
import signal
import time
from pathlib import Path

import pytest

from tests.harness import cachefs, eventually
from tests.semantics.object_store import object_store
from tests.semantics.sites import BLOCK, PROMISED_S, noise, opened, outcome


@pytest.fixture
def store(data, tmp_path):
    with object_store(data, tmp_path / "store") as path:
        yield path


def test_stores_to_a_mapping_of_the_origin_are_seen_after_its_close(local):
    local.put("f", b"000")
    with open(local.data / "f", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[:1] = b"1"
        assert local.read("f") == b"100"
        mapping[1:2] = b"2"  # the page is dirty already, so no timestamp moves
    eventually(lambda: outcome(local.read, "f") == b"120", PROMISED_S)


def test_an_outsiders_close_without_a_write_disturbs_no_reader(local):
    content = local.put("f", noise(8 << 20))
    with opened(local.fast / "f") as fd:
        assert os.pread(fd, BLOCK, 0) == content[:BLOCK]
        os.close(os.open(local.data / "f", os.O_RDWR))
        time.sleep(0.3)
        assert os.pread(fd, BLOCK, len(content) - BLOCK) == content[-BLOCK:]


def test_a_rename_onto_a_file_of_the_same_size_and_times_is_seen(engine, data, store, mount):
    for name in "xy":
        (data / name).write_text(name)
    fast = mount(store, "--engine", engine)
    assert fast.read("y") == b"y"
    os.rename(store / "x", store / "y")
    eventually(lambda: outcome(fast.read, "y") == b"x", PROMISED_S)


def test_a_folder_whose_times_never_move_is_listed_again(data, store, mount):
    (data / "d").mkdir()
    fast = mount(store)
    assert os.listdir(fast / "d") == []
    (data / "d/one").touch()
    assert os.listdir(fast / "d") == [], "or this test proves nothing"
    cachefs("refresh", fast.path)
    assert os.listdir(fast / "d") == ["one"]
    fast.remount("--ttl", "0.2s")
    (data / "d/two").touch()
    eventually(lambda: sorted(os.listdir(fast / "d")) == ["one", "two"], PROMISED_S)


def test_ttl_inf_knows_from_a_listing_exactly_which_names_are_absent(data, slow, mount):
    names = [f"name{number}" for number in range(100)]
    for name in names:
        (data / name).touch()
    time.sleep(0.02)  # a folder that has only just changed is not cached
    fast = mount(slow.path, "--ttl", "inf")
    assert sorted(os.listdir(fast.path)) == sorted(names)
    slow.reset()
    assert not any((fast / name).exists() for name in ("name", "ame1", "other"))
    assert slow.counters()["calls"] == 0
    assert all((fast / name).exists() for name in names)


def test_a_change_whose_report_was_lost_is_seen_without_checking_everything(data, mount):
    (data / "a/b").mkdir(parents=True)
    names = [f"a/b/{number}" for number in range(200)]
    for name in names:
        (data / name).write_bytes(b"old")
    fast = mount(data)
    assert {fast.read(name) for name in names} == {b"old"}
    (keeper,), calls = fast.pids_of("keeper"), fast.status()["origin_calls"]
    os.kill(keeper, signal.SIGSTOP)
    try:
        for number in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()) + 1):
            os.utime(data / names[1 + number % 2])
        (data / names[0]).write_bytes(b"new")
    finally:
        os.kill(keeper, signal.SIGCONT)
    time.sleep(0.5)
    assert fast.status()["origin_calls"] - calls < len(names) / 2
    eventually(lambda: outcome(fast.read, names[0]) == b"new", PROMISED_S)


def test_hard_links_are_still_known_as_such_after_a_remount(data, mount):
    (data / "first").write_bytes(b"content")
    os.link(data / "first", data / "second")
    fast = mount(data)
    assert fast.read("first") == fast.read("second") == b"content"
    fast.remount()
    before = fast.status()["origin_bytes"]
    os.unlink(fast / "first")
    assert fast.read("second") == b"content"
    assert fast.status()["origin_bytes"] == before
