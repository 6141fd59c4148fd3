"""What must stay flat as files, folders and clients grow in number, told by counts."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cachefs.channel import Channel, pack_paths
from cachefs.state.columns import ENTRIES
from cachefs.store.metadata import Metadata
from cachefs.store.snapshot import read_manifest
from tests.faults.checks import assert_reads, origin_bytes_for
from tests.harness import COMMAND, cachefs, eventually, make_files
from tools.soak.clients import Clients, reader
from tools.soak.dataset import Dataset


def descriptors(fast):
    return sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in fast.pids)


def anonymous_bytes(fast):
    rollups = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in fast.pids)
    return sum(int(rollup.split("Anonymous:")[1].split()[0]) << 10 for rollup in rollups)


def rows_saved(fast):
    fast.unmount()
    metadata = Metadata(str(fast.cache), lambda inside: None)
    counts = read_manifest(metadata)["counts"]
    metadata.close()
    fast.mount()
    return counts[ENTRIES]


def walk(top):
    return [os.path.join(folder, name) for folder, _, names in os.walk(top) for name in names]


def test_5000_folders_under_a_limit_of_256_descriptors_with_flat_memory(data, mount):
    files = make_files(data, 5000, 10, folders=5000)
    fast = mount(data, command=["prlimit", "--nofile=256", *COMMAND])
    assert fast.warm(files)["fetched"] == 5000
    for name in list(files)[:500]:  # threads and buffers come with the first, whatever the number
        assert fast.read(name) == files[name] and os.listdir((fast / name).parent)
    before = anonymous_bytes(fast)
    assert origin_bytes_for(fast, files) == 0
    assert len(walk(fast.path)) == 5000
    assert anonymous_bytes(fast) < before + (16 << 20)
    assert fast.status()["errors"]["store"] == 0


@pytest.mark.parametrize(("ttl", "stats"), [("1h", 1), ("inf", 0)])
def test_a_walk_after_a_remount_asks_one_stat_a_folder(data, mount, ttl, stats):
    make_files(data, 400, 10, folders=20)
    fast = mount(data, "--ttl", ttl)
    eventually(lambda: walk(fast.path) == walk(fast.path))
    fast.remount()
    assert fast.status()["origin_calls"] <= stats
    assert len(walk(fast.path)) == 400
    assert fast.status()["origin_calls"] == 21 * stats


def test_a_walk_is_checked_ahead_and_still_sees_what_changed(data, slow, mount):
    make_files(data, 60, 10, folders=60)
    fast = mount(slow.path)
    eventually(lambda: walk(fast.path) == walk(fast.path))
    fast.unmount()
    (data / "c41/new").touch()
    fast.mount()
    for folder in ("", "c0", "c1"):
        os.listdir(fast / folder)
    eventually(lambda: fast.status()["origin_calls"] > 30)
    assert sorted(walk(fast.path)) == sorted(
        p.replace(str(data), str(fast.path)) for p in walk(data)
    )


def test_a_listing_is_whole_wherever_its_last_name_falls_in_a_reply(data, mount):
    counts = [*range(30), *range(198, 208)]  # around a page of records, and around eight
    folders = {f"of-{count}": {f"{n:08}" for n in range(count)} for count in counts}
    for folder, names in folders.items():
        (data / folder).mkdir()
        for name in names:
            (data / folder / name).touch()
    fast = mount(data)
    for folder, names in folders.items():
        assert sorted(os.listdir(fast / folder)) == sorted(names)


def test_a_remount_drops_the_rows_of_deleted_files_and_keeps_the_rest(data, mount):
    kept, doomed = make_files(data / "kept", 10, 5000), make_files(data / "doomed", 2500, 10)
    fast = mount(data, "--ttl", "inf")
    fast.warm(["doomed", "kept"])
    cachefs("warm", "--cancel", "--mount", fast.path)
    shutil.rmtree(fast / "doomed")
    before = rows_saved(fast)
    assert origin_bytes_for(fast, {f"kept/{name}": content for name, content in kept.items()}) == 0
    assert rows_saved(fast) < 100 < len(doomed) < before
    assert os.listdir(fast.path) == ["kept"]


def test_256_readers_meet_no_error(data, mount, engine):
    dataset = Dataset(data, [5000] * 500)
    fast = mount(data, "--engine", engine)
    with Clients([reader(fast.path, dataset, seed) for seed in range(256)], 0.2) as readers:
        readers.await_progress(2)
    assert (readers.failures, readers.wrongs) == ([], [])
    assert fast.status()["origin_bytes"] <= 500 * 5000


def test_150_commands_that_end_midway_leave_nothing_behind(data, mount):
    files = make_files(data, 50, 1000)
    fast = mount(data)
    assert_reads(fast, files)
    eventually(lambda: fast.status()["cached_files"] == 50)
    before = descriptors(fast)

    def abandon(number):
        with Channel(str(fast.path)) as channel:  # a killed process closes it just so
            plan = channel.call("plan.open", name=str(number))["plan"]
            channel.call("plan.add", pack_paths(map(os.fsencode, files)), plan=plan)
            channel.call("opens.watch")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(abandon, range(150)))
    eventually(lambda: not fast.status()["plans"])
    assert descriptors(fast) <= before + 8
    assert origin_bytes_for(fast, files) == 0


def test_two_filesystems_with_equal_inode_numbers_stay_distinct(data, mount, engine):
    for part in ("a", "b"):
        (data / part).mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", data / part], check=True)
        (data / part / "file").write_text(part)
        os.link(data / part / "file", data / part / "link")
    try:
        assert (data / "a/file").stat().st_ino == (data / "b/file").stat().st_ino
        fast = mount(data, "--engine", engine)
        assert_reads(fast, {"a/file": b"a", "b/file": b"b", "a/link": b"a", "b/link": b"b"})
        names = ".", "a", "b", "a/file", "b/file"
        assert len({(fast / name).stat().st_ino for name in names}) == len(names)
        assert (fast / "b/file").stat().st_ino == (fast / "b/link").stat().st_ino
    finally:
        subprocess.run(["umount", "--lazy", data / "a", data / "b"], check=True)


def test_the_soak_runs():
    soak = [sys.executable, "-m", "tools.soak", "--minutes", "0.01"]
    checkout = Path(__file__).parents[2]
    result = subprocess.run(soak, capture_output=True, text=True, cwd=checkout, timeout=100)
    assert "Passed: 1 faults" in result.stdout, result.stdout + result.stderr
