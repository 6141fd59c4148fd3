"""Schedulers set `ulimit -v`, which counts what is mapped but never touched."""

from tests.faults import sabotage
from tests.harness import COMMAND, cachefs, make_files
from tests.lifecycle.refusal import assert_refused


def limited(gib):
    return ["prlimit", f"--as={gib << 30}", f"--stack={1 << 30}", *COMMAND]


def test_a_mount_fits_itself_to_16_gib_however_many_servers_it_wants(data, mount):
    files = make_files(data, 200, 5000)
    fast = mount(data, "--servers", "32", command=limited(16))
    assert fast.warm(files)["fetched"] == len(files)
    fast.remount()
    assert {name: fast.read(name) for name in files} == files
    assert (fast.status()["origin_bytes"], fast.status()["warnings"]) == (0, [])


def test_too_small_a_limit_is_named(data, tmp_path):
    places = data, tmp_path / "fast", "--cache-dir", tmp_path / "cache"
    result = cachefs("mount", *places, check=False, command=limited(4))
    assert_refused(result, tmp_path / "fast", "`ulimit -v` allows 4 GiB")


def test_a_cache_with_more_files_than_fit_is_refused_and_stays_whole(data, mount):
    files = make_files(data, 100, 10)
    fast = mount(data)
    fast.warm(files)
    fast.unmount()
    places = data, fast.path, "--cache-dir", fast.cache
    result = cachefs("mount", *places, check=False, command=sabotage.constant("most rows", 64))
    assert_refused(result, fast.path, "could not start")
    assert "more files than there is memory for" in fast.log()
    assert fast.mount().status()["cached_files"] == len(files)
