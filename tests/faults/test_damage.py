"""Flipped, cut and deleted files in the cache folder cost a fetch, never a byte."""

import contextlib
import json
import os
import random
import resource
import shutil
import subprocess
import sys

import pytest

from cachefs.store.segments import PAGE_BYTES
from tests.faults import sabotage
from tests.faults.checks import assert_caches_again, assert_reads, origin_bytes_for
from tests.harness import cachefs, eventually, make_files
from tools.soak.disk import flip


def flipped(path):
    flip(path, random.Random(0), path.stat().st_size // 200)


def cut(path):
    os.truncate(path, min(path.stat().st_size // 2, 2 * PAGE_BYTES))


def zeroed(path):
    with open(path, "r+b") as file:
        file.write(bytes(path.stat().st_size))


def deleted(path):
    path.unlink()


@pytest.fixture
def files(data):
    """Small, compressed and many-block files."""
    files = make_files(data, 12, (1, 150_000))
    files["text"] = b"".join(b"line %d\n" % number for number in range(30_000))
    files["large"] = random.Random(1).randbytes(2_200_000)
    for name in ("text", "large"):
        (data / name).write_bytes(files[name])
    return files


def test_damage_while_mounted_is_dropped_and_counted(data, files, mount, engine):
    fast = mount(data, "--engine", engine)
    fast.warm(files)
    for damage in (flipped, cut, zeroed, deleted):
        fast.remount()  # LMDB has closed the segments, so not even the keeper dies
        for segment in fast.cache.glob("content-*"):
            damage(segment)
        assert origin_bytes_for(fast, files) > 0
        assert fast.status()["errors"]["checksum"] > 0
        assert_caches_again(fast, files)


def test_damage_to_the_files_that_lmdb_has_open(data, files, mount):
    fast = mount(data)
    fast.expect_faults = True  # it may crash the keeper
    for damage in (flipped, cut, zeroed, deleted):
        fast.warm(files)
        for path in fast.cache.glob("*.mdb"):
            damage(path)
        assert_reads(fast, files)
        fast.verify()
        assert_caches_again(fast, files)
    assert fast.status()["errors"]["internal"] == 0, fast.log()
    assert origin_bytes_for(fast.remount(), files) == 0


@pytest.mark.parametrize("victims", ["content-*", "metadata.mdb", "*"])
def test_damage_while_unmounted(data, files, mount, victims):
    fast = mount(data, "--ttl", "inf")
    for damage in (flipped, cut, deleted):
        fast.warm(files)
        fast.unmount()
        for path in fast.cache.glob(victims):
            damage(path)
        # A flip in the checkpoint's key hides it, as if the file had been deleted.
        starts_empty = not fast.mount().status()["cached_files"]
        assert_reads(fast, files)
        assert sorted(os.listdir(fast.path)) == sorted(os.listdir(data))
        is_hidden = damage is deleted or (damage is flipped and starts_empty)
        assert is_hidden or fast.status()["errors"]["checksum"] > 0
    assert origin_bytes_for(fast.remount(), files) == 0


def test_a_store_that_crashes_lmdb_is_rebuilt(data, files, mount, engine):
    fast = mount(data, "--engine", engine)
    fast.warm(files)
    fast.unmount()
    cut(fast.cache / "metadata.mdb")
    code = "from cachefs.store.metadata import *; import sys; Metadata(sys.argv[1], id).keys()"
    assert subprocess.run([sys.executable, "-c", code, fast.cache], cwd=data.parent).returncode < 0
    fast.mount()
    assert fast.status()["errors"]["checksum"] == 1
    assert_reads(fast, files)
    assert origin_bytes_for(fast.remount(), files) == 0


def test_a_lost_label_loses_nothing(data, files, mount):
    fast = mount(data, "--block-size", "256K")
    fast.warm(files)
    fast.unmount()
    (fast.cache / "cachefs.json").write_text("{")
    assert origin_bytes_for(fast.mount("--ttl", "1h"), files) == 0
    assert json.loads((fast.cache / "cachefs.json").read_text())["block_bytes"] == 256 << 10


def test_the_metadata_of_another_cache_is_not_believed(data, files, mount, tmp_path):
    other_files = make_files(tmp_path / "other", 12, 1000, seed=1)
    other, fast = mount(tmp_path / "other", "--ttl", "inf"), mount(data, "--ttl", "inf")
    other.warm(other_files)
    other.unmount()
    fast.unmount()
    for path in other.cache.glob("*.mdb"):
        shutil.copy(path, fast.cache)
    assert_reads(fast.mount(), files)


def test_verify_finds_damage_before_a_reader_does(data, mount):
    files = make_files(data, 10, 50_000)
    # Or a checkpoint might find the metadata's damage first.
    fast = mount(data, command=sabotage.constant("checkpoint interval", 3600))
    fast.warm(files)
    assert fast.verify()["damaged"] == 0
    (segment,) = fast.cache.glob("content-*")
    with open(segment, "r+b") as file:
        file.seek(file.read().index(files["c3/000003.bin"][-100:]))
        file.write(b"rot")
    assert fast.verify()["damaged"] == 1
    assert origin_bytes_for(fast, files) == 50_000
    assert fast.status()["errors"]["checksum"] == 1
    fast.warm(files)
    zeroed(fast.cache / "metadata.mdb")
    assert fast.verify()["damaged"] == 1
    assert fast.status()["errors"]["checksum"] == 2
    assert origin_bytes_for(fast.remount(), files) == 0


@contextlib.contextmanager
def without_descriptors(pid):
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)


def test_running_out_of_descriptors_is_not_taken_for_damage(data, files, mount):
    fast = mount(data)
    fast.warm(files)
    with contextlib.ExitStack() as shortage:
        for pid in (*fast.pids_of("keeper"), *fast.pids_of("server")):
            shortage.enter_context(without_descriptors(pid))
        with pytest.raises(OSError, match="Too many open files"):
            fast.read(next(iter(files)))
    assert origin_bytes_for(fast, files) == 0
    assert fast.status()["errors"]["checksum"] == 0


def test_nearly_empty_segments_are_merged_and_a_shortage_only_delays_it(data, mount, trigger):
    files = make_files(data, 256, 30_000)
    kept = dict(list(files.items())[::16])
    trap = sabotage.command("store blocks", sabotage.lack_memory, trigger)
    fast = mount(data, "--size", "64M", command=trap)
    assert_reads(fast, files)
    eventually(lambda: fast.status()["cached_files"] == len(files))
    segments = set(fast.cache.glob("content-*"))
    assert len(segments) >= 3
    trigger.touch()
    evicted = [fast / name for name in files.keys() - kept.keys()]
    assert "Cannot allocate memory" in cachefs("evict", *evicted, check=False).stderr
    trigger.unlink()
    eventually(lambda: len(segments & set(fast.cache.glob("content-*"))) <= 1)
    assert origin_bytes_for(fast, kept) == 0


def test_verify_does_not_take_a_shortage_for_damage(data, files, mount, trigger):
    point = "verify a column"
    fast = mount(data, command=sabotage.command(point, sabotage.lack_memory, trigger))
    fast.warm(files)
    fast.remount()
    trigger.touch()
    assert "Cannot allocate memory" in cachefs("verify", fast.path, check=False).stderr
    trigger.unlink()
    assert fast.verify()["damaged"] == fast.status()["errors"]["checksum"] == 0


def test_a_deleted_cache_folder_is_made_private_and_locked_again(data, files, mount, tmp_path):
    fast = mount(data)
    fast.warm(files)
    shutil.rmtree(fast.cache)
    fast.verify()
    assert_caches_again(fast, files)
    assert fast.cache.stat().st_mode & 0o777 == 0o700
    second = cachefs("mount", data, tmp_path / "second", "--cache-dir", fast.cache, check=False)
    assert "another mount uses" in second.stderr
    assert origin_bytes_for(fast.remount(), files) == 0


def test_deleted_segments_give_their_space_back(data, files, disk, mount):
    fast = mount(data, cache=disk.path / "cache")
    fast.warm(files)
    assert_reads(fast, files)  # the servers now have them open
    before = shutil.disk_usage(disk.path).free
    for segment in fast.cache.glob("content-*"):
        segment.unlink()
    eventually(
        lambda: shutil.disk_usage(disk.path).free > before + sum(map(len, files.values())) / 2
    )


def test_another_users_folder_in_the_caches_place_is_left_alone(data, files, mount, tmp_path):
    fast = mount(data)
    theirs = tmp_path / "theirs"
    theirs.mkdir()
    (theirs / "notes").touch()
    os.chown(theirs, 1001, 1001)
    fast.cache.rename(tmp_path / "moved")
    theirs.rename(fast.cache)
    assert_reads(fast, files)
    eventually(lambda: "belongs to another user" in str(fast.status()["warnings"]))
    assert not list(fast.cache.glob("*.mdb"))
