"""Several disks, each within its own limit, and a size that changes while mounted."""

import json
import shutil

import pytest

from tests.capacity.loads import FILE_BYTES, MIB, du_within, fetched, read_all, total
from tests.harness import cachefs, disk_usage, eventually, make_files
from tools.soak.disk import Disk


def content_bytes(folder):
    return sum(path.stat().st_blocks * 512 for path in folder.glob("content-*"))


def resize(fast, size, **options):
    return cachefs("resize", fast.path, size, "--json", **options)


def test_content_is_spread_and_each_disk_keeps_its_limit(data, slow, tmp_path, mount, engine):
    files, extras = make_files(data, 600, FILE_BYTES), [tmp_path / "b", tmp_path / "c=d"]
    options = "--extra-cache", f"{extras[0]}=24M", "--extra-cache", f"{extras[1]}=12M"
    fast = mount(slow.path, "--engine", engine, "--size", "12M", *options)
    read_all(fast, files)
    fast.verify()
    for folder, limit in zip([fast.cache, *extras], [12, 24, 12], strict=True):
        assert 0.8 * limit * MIB < disk_usage(folder) <= 1.05 * limit * MIB
    assert extras[0].stat().st_mode & 0o777 == 0o700
    status = fast.status()
    assert status["limit_bytes"] == 48 * MIB
    assert [disk["path"] for disk in status["disks"]] == [str(f) for f in [fast.cache, *extras]]
    slow.reset()
    read_all(fast.remount(), files)
    assert fetched(slow) < 0.45 * total(files)


def test_a_disk_that_is_left_out_costs_its_own_part_and_may_come_back(data, slow, tmp_path, mount):
    files, extra = make_files(data, 200, FILE_BYTES), tmp_path / "extra"
    both = "--size", "64M", "--extra-cache", f"{extra}=64M"
    fast = mount(slow.path, *both)
    fast.warm(files)
    part = content_bytes(extra)
    assert 0.3 < part / total(files) < 0.7
    slow.reset()
    read_all(fast.remount("--size", "64M"), files)
    assert fetched(slow) <= part
    assert not any(fast.status()["errors"].values())
    read_all(fast.remount(*both), files)  # with segments whose numbers have been used again
    assert (fetched(slow), content_bytes(extra)) == (0, 0)


def test_a_disk_that_is_wiped_costs_its_own_part(data, slow, tmp_path, mount):
    files, extra = make_files(data, 200, FILE_BYTES), tmp_path / "extra"
    fast = mount(slow.path, "--size", "64M", "--extra-cache", f"{extra}=64M")
    fast.warm(files)
    part = content_bytes(extra)
    shutil.rmtree(extra)
    fast.verify()
    slow.reset()
    read_all(fast, files)
    assert 0 < fetched(slow) <= part
    eventually(lambda: content_bytes(extra))


@pytest.mark.parametrize("trouble", ["full", "failing"])
def test_the_other_disks_go_on_when_one_fails(data, slow, tmp_path, mount, trouble):
    files = make_files(data, 100, FILE_BYTES)
    options = "--size", "32M", "--extra-cache", tmp_path / "ssd/extra"
    with Disk(tmp_path / "ssd", 48 << 20) as disk:
        fast = mount(slow.path, *options)
        with getattr(disk, trouble)():
            assert fast.warm(files)["fetched"] == len(files)
            slow.reset()
            read_all(fast, files)
            assert fetched(slow) == 0
            if trouble == "failing":
                assert [str(disk.path) in line for line in fast.status()["warnings"]] == [True]
        fast.unmount()


def test_a_disk_that_shrinks_hands_its_content_to_the_others(data, slow, tmp_path, mount):
    files = make_files(data, 300, FILE_BYTES)
    fast = mount(slow.path, "--size", "64M", "--extra-cache", f"{tmp_path / 'extra'}=64M")
    cachefs("pin", fast.path)
    resize(fast, "4M")
    assert disk_usage(fast.cache) <= 4 * MIB
    slow.reset()
    read_all(fast, files)
    assert fetched(slow) == 0


def test_folders_that_cannot_be_an_extra_cache_are_refused(data, tmp_path, mount):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/notes.txt").touch()
    used = mount(data, "--extra-cache", tmp_path / "busy")
    for folder, words in [
        (tmp_path / "other", "holds other files"),
        (tmp_path / "busy", "another mount"),
        (used.cache, "a whole cache"),
        (data / "inside", "overlaps"),
        (tmp_path / "cache/inside", "overlaps"),
        (f"{tmp_path / 'new'}=200", "no unit"),
    ]:
        options = "--cache-dir", tmp_path / "cache", "--extra-cache", folder
        result = cachefs("mount", data, tmp_path / "fast", *options, check=False)
        assert result.returncode and words in result.stderr, result.stderr
    assert [path.name for path in (tmp_path / "other").iterdir()] == ["notes.txt"]


def test_resize_takes_effect_at_once_both_ways(data, slow, mount):
    files = make_files(data, 400, FILE_BYTES)
    fast = mount(slow.path, "--size", "16M")
    assert json.loads(resize(fast, "64M").stdout)["limit_bytes"] == 64 * MIB
    assert fast.warm(files)["fetched"] == len(files)
    resize(fast, "20M")
    with du_within(fast, 20 * MIB):
        read_all(fast, files)


def test_resize_refuses_to_lose_pins(data, mount):
    make_files(data, 100, FILE_BYTES)
    fast = mount(data, "--size", "64M")
    cachefs("pin", fast.path)
    for size, code, words in ("8M", 1, "pinned"), ("0", 2, "unmount"), ("8", 2, "no unit"):
        result = resize(fast, size, check=False)
        assert result.returncode == code and words in result.stderr
    assert fast.status()["limit_bytes"] == 64 * MIB
