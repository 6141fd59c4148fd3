"""A full, read-only or failing cache disk: one warning, and caching resumes by itself."""

import contextlib

import pytest

from tests.faults import sabotage
from tests.faults.checks import assert_caches_again, assert_reads, origin_bytes_for
from tests.harness import cachefs, disk_usage, eventually, make_files
from tools.soak.disk import unwritable


@contextlib.contextmanager
def read_only(disk):
    disk.set_read_only(True)
    yield
    disk.set_read_only(False)


TROUBLES = {
    "full": lambda disk: disk.full(),
    "read-only": read_only,
    "turns read-only": lambda disk: unwritable(disk.path),
    "failing": lambda disk: disk.failing(),
}


def store_warnings(fast):
    return [warning for warning in fast.status()["warnings"] if "damaged data" not in warning]


def assert_reads_with_one_warning(fast, files):
    assert_reads(fast, files)
    (warning,) = eventually(lambda: store_warnings(fast))
    assert "cannot write to the cache" in warning
    assert fast.status()["errors"]["store"] > 0


@pytest.mark.parametrize(
    ("trouble", "engine"),
    [("full", "direct"), ("turns read-only", "fusepy"), ("failing", "direct")],
)
def test_trouble_while_mounted(data, disk, mount, trouble, engine):
    files = make_files(data, 20, (1, 300_000))
    fast = mount(data, "--engine", engine, cache=disk.path / "cache")
    fast.warm(list(files)[:1])
    with TROUBLES[trouble](disk):
        assert_reads_with_one_warning(fast, files)
        (fast / "written").write_bytes(b"goes through")
        assert (data / "written").read_bytes() == b"goes through"
        assert fast.log().count("cannot write") <= 1
    assert_caches_again(fast, files)
    assert origin_bytes_for(fast.remount(), files) == 0


@pytest.mark.parametrize("trouble", ["full", "read-only", "failing"])
def test_trouble_from_the_start(data, disk, mount, trouble):
    files = make_files(data, 20, (1, 300_000))
    with TROUBLES[trouble](disk):
        fast = mount(data, cache=disk.path / "cache")
        assert_reads_with_one_warning(fast, files)
    assert_caches_again(fast, files)


def test_a_read_only_disk_still_serves_what_it_holds(data, disk, mount):
    files = make_files(data, 20, (1, 300_000))
    fast = mount(data, cache=disk.path / "cache")
    fast.warm(files)
    fast.unmount()
    with read_only(disk):
        assert origin_bytes_for(fast.mount(), files) == 0


def test_a_disk_that_cannot_punch_holes_keeps_to_the_size(data, mount):
    files = make_files(data, 240, 100_000)
    trap = sabotage.command("fallocate", sabotage.lack_support, data)
    fast = mount(data, "--size", "12M", command=trap)
    names = list(files)
    for part in range(3):
        fast.warm(names[part::3])
        cachefs("evict", fast / "c0", fast / "c1")
        assert disk_usage(fast.cache) < 14 << 20  # a segment more, while one is rewritten
    assert fast.verify()["files"] >= 20
    assert_reads(fast, files)
    assert not any(fast.status()["errors"].values())


def test_without_a_cache_a_file_is_still_fetched_only_once_for_one_reading(data, disk, mount):
    files = make_files(data, 1, 5 << 20)
    with disk.full():
        assert origin_bytes_for(mount(data, cache=disk.path / "cache"), files) == 5 << 20
