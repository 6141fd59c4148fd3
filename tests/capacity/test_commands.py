"""pin, unpin, evict, and stopping a warm."""

import json
import signal
import subprocess

import pytest

from tests.capacity.loads import FILE_BYTES, MIB, fetched, read_all, total, until_quiet
from tests.harness import COMMAND, cachefs, disk_usage, eventually, make_files


@pytest.fixture
def files(data):
    return make_files(data, 240, FILE_BYTES)


def below(files, folder):
    return {name: content for name, content in files.items() if name.startswith(folder)}


def report(*arguments):
    return json.loads(cachefs(*arguments, "--json").stdout)


def test_pins_outlast_other_data_evict_and_a_remount_until_unpinned(files, slow, mount):
    fast, pinned = mount(slow.path, "--size", "10M"), below(files, "c0")
    assert report("pin", fast / "c0")["files"] == len(pinned)
    assert fetched(slow) == total(pinned)
    fast.remount()
    others = [name for name in files if name not in pinned]
    fast.warm(others)
    read_all(fast, files, others)
    assert report("evict", fast.path)["pinned"] == len(pinned)
    slow.reset()
    read_all(fast, pinned)
    assert fetched(slow) == 0
    assert fast.status()["pinned_bytes"] == pytest.approx(total(pinned), rel=0.02)
    assert report("unpin", fast / "c0")["files"] == len(pinned)
    assert report("evict", fast / "c0")["files"] == len(pinned)


def test_a_pin_that_cannot_fit_is_refused_with_the_sizes(files, slow, mount):
    fast = mount(slow.path, "--size", "10M")
    cachefs("pin", fast / "c0")
    slow.reset()
    result = cachefs("pin", fast / "c1", check=False)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "cannot pin 6.3" in line
    assert "10" in line
    assert fetched(slow) == 0
    assert fast.status()["pinned_bytes"] < 7 * MIB


def test_evict_gives_the_space_back_and_leaves_the_rest(files, slow, mount):
    fast, evicted = mount(slow.path), below(files, "c1")
    read_all(fast, files)
    one = next(iter(below(files, "c2")))
    assert report("evict", fast / "c1", fast / one)["files"] == len(evicted) + 1
    assert disk_usage(fast.cache) < total(files) - total(evicted) + 2 * MIB
    slow.reset()
    read_all(fast, files)
    assert fetched(slow) == total(evicted) + FILE_BYTES


@pytest.fixture
def listing(files, slow, tmp_path):
    """A list that takes half a minute to fetch."""
    slow.set_bandwidth(total(files) / 30)
    (tmp_path / "list.txt").write_text("\n".join(files))
    return tmp_path / "list.txt"


def test_cancel_stops_the_fetching_and_drops_only_that_plan(files, slow, mount, listing):
    fast = mount(slow.path)
    fast.warm(list(files)[-1:])
    cachefs("warm", listing, "--mount", fast.path, "--no-wait")
    eventually(lambda: slow.counters()["read"] > 3)
    assert report("warm", "--cancel", listing, "--mount", fast.path) == {"cancelled": 1}
    until_quiet(slow, 0.5)
    assert fetched(slow) < total(files) / 3
    assert [plan["files"] for plan in fast.status()["plans"]] == [1]


def test_ctrl_c_stops_the_fetching_and_a_rerun_skips_what_is_stored(files, slow, mount, listing):
    fast = mount(slow.path)
    command = [*COMMAND, "warm", listing, "--mount", fast.path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as warm:
        eventually(lambda: slow.counters()["read"] > 3)
        warm.send_signal(signal.SIGINT)
        assert "interrupted" in warm.communicate(timeout=10)[1]
    until_quiet(slow, 0.5)
    assert slow.counters()["read_bytes"] < total(files) / 3
    slow.set_bandwidth(None)
    assert fast.warm(files)["cached"] >= 3
    assert fetched(slow) == total(files)
