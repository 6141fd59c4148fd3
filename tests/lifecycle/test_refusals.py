"""Layouts and cache folders that cannot work are refused before anything is mounted."""

import json
import os

import pytest
import zstandard

from cachefs.channel import list_mounts
from cachefs.store.label import FORMAT
from cachefs.store.metadata import Metadata, seal
from tests.faults import sabotage
from tests.harness import COMMAND, cachefs, make_files, patched
from tests.lifecycle.refusal import assert_refused


def refuse(origin, mountpoint, cache, cause, *options, command=COMMAND):
    existed = os.path.lexists(mountpoint)
    arguments = origin, mountpoint, "--cache-dir", cache, *options
    result = cachefs("mount", *arguments, check=False, command=command)
    mounted = os.path.realpath(mountpoint) in [mount.mountpoint for mount in list_mounts()]
    if mounted:
        cachefs("unmount", mountpoint)
    assert not mounted
    assert_refused(result, mountpoint, cause)
    assert os.path.lexists(mountpoint) == existed


@pytest.mark.parametrize(
    ("origin", "mountpoint", "cache", "cause"),
    [
        ("absent", "fast", "cache", "cannot open the origin"),
        ("file", "fast", "cache", "Not a directory"),
        ("data", "file", "cache", "name an empty folder"),
        ("data", "occupied", "cache", "--cache-dir"),
        ("data", "fast", "file/cache", "cannot use"),
        ("data", "fast", "occupied", "holds other files"),
        ("data", "fast", "fast/cache", "overlaps"),
        ("data", "fast", "to-data/cache", "overlaps"),
        ("data", "data", "data/cache", "overlaps"),
        ("occupied/inner", "fast", "occupied", "overlaps"),
        ("data", "to-data/fast", "cache", "one inside the other"),
        ("to-inner", "occupied", "cache", "one inside the other"),
    ],
)
def test_a_wrong_path_or_layout(data, tmp_path, origin, mountpoint, cache, cause):
    (tmp_path / "file").touch()
    (tmp_path / "occupied/inner").mkdir(parents=True)
    (tmp_path / "to-data").symlink_to("data")
    (tmp_path / "to-inner").symlink_to("occupied/inner")
    before = sorted(tmp_path.rglob("*"))
    refuse(tmp_path / origin, tmp_path / mountpoint, tmp_path / cache, cause)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_cache_on_fuse(data, slow, tmp_path):
    refuse(data, tmp_path / "fast", slow.path / "new/cache", "is on FUSE")
    assert os.listdir(data) == []


def test_a_log_among_other_files_does_not_make_a_folder_a_cache(data, tmp_path):
    (ssd := tmp_path / "ssd").mkdir()
    ssd.chmod(0o755)
    for name in ("cachefs.log", "thesis"):
        (ssd / name).touch()
    refuse(data, tmp_path / "fast", ssd, "holds other files")
    assert ssd.stat().st_mode & 0o777 == 0o755


def test_a_cache_on_a_network_filesystem(slow, tmp_path):
    (tmp_path / "origin").mkdir()
    refuse(tmp_path / "origin", tmp_path / "fast", slow.path / "cache", "give a local SSD")
    assert os.listdir(slow.path) == []


def test_a_cache_or_a_mount_point_that_is_taken(data, mount, tmp_path):
    files = make_files(data, 2, 100)
    fast = mount(data)
    refuse(data, tmp_path / "second", fast.cache, "another mount uses the cache")
    again = cachefs("mount", data, fast.path, "--cache-dir", tmp_path / "other", check=False)
    assert "already shows" in again.stderr
    assert {name: fast.read(name) for name in files} == files


def test_a_cache_of_another_origin_even_without_its_label(data, mount, tmp_path):
    fast = mount(data)
    fast.unmount()
    (tmp_path / "other").mkdir()
    refuse(tmp_path / "other", fast.path, fast.cache, f"is the cache of {data}")
    (fast.cache / "cachefs.json").unlink()
    refuse(tmp_path / "other", fast.path, fast.cache, f"is the cache of {data}")


def test_a_cache_of_another_user(data, mount):
    fast = mount(data)
    fast.unmount()
    os.chown(fast.cache, 41001, 41001)
    refuse(data, fast.path, fast.cache, "belongs to another user")


@pytest.mark.parametrize("told_by", ["label", "metadata"])
def test_a_newer_format_is_refused_untouched(data, tmp_path, told_by):
    cache, newer = tmp_path / "cache", {"format": FORMAT + 1, "news": True}
    cache.mkdir(0o750)
    (cache / "content-00000001.mdb").write_bytes(b"of the future")
    if told_by == "label":
        (cache / "cachefs.json").write_text(json.dumps(newer))
    else:
        manifest = json.dumps({"format": FORMAT + 1, "label": newer}).encode()
        metadata = Metadata(str(cache), lambda inside: None)
        metadata.commit({b"manifest": seal(b"manifest", manifest, zstandard.ZstdCompressor())})
        metadata.close()

    def state():
        return [(path, path.stat().st_ctime_ns) for path in [cache, *sorted(cache.iterdir())]]

    before = state()
    refuse(data, tmp_path / "fast", cache, "upgrade cachefs")
    assert state() == before


def test_a_missing_libfuse(data, tmp_path):
    without = ["env", f"FUSE_LIBRARY_PATH={tmp_path}/absent.so", *COMMAND]
    arguments = data, tmp_path / "fast", tmp_path / "cache", "install libfuse2"
    refuse(*arguments, "--engine", "fusepy", command=without)


def test_a_daemon_that_cannot_start(data, tmp_path, engine):
    trap = sabotage.command("start a keeper", sabotage.lack_memory, data)
    arguments = data, tmp_path / "fast", tmp_path / "cache", "see its log"
    refuse(*arguments, "--engine", engine, command=trap)
    assert "Cannot allocate memory" in (tmp_path / "cache/cachefs.log").read_text()


def test_a_mount_over_the_interpreter(data, tmp_path):
    inside = patched("import sys", f"sys.prefix = '{data}/venv'")
    refuse(data, data, tmp_path / "cache", "would wait for its own mount", command=inside)


def test_a_cache_that_there_is_no_room_to_map_is_refused_and_stays_whole(data, mount):
    files = make_files(data, 10, 5000)
    fast = mount(data)
    fast.warm(files)
    fast.unmount()
    cramped = sabotage.constant("least metadata map", 1 << 60)
    refuse(data, fast.path, fast.cache, "could not start", command=cramped)
    assert "Cannot allocate memory" in fast.log()
    assert fast.mount().status()["cached_files"] == len(files)
