"""Reading and warming, judged by the calls that reach the origin."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

from tests.harness import cachefs, eventually, make_files
from tests.semantics.sites import BLOCK, attributes, contents, noise, opened


def test_reading_fills_the_cache_without_warm(remote):
    files = make_files(remote.data, 30, (0, 5 * BLOCK))
    for _ in range(2):
        assert {name: remote.read_from_daemon(name) for name in files} == files
        assert remote.slow.counters()["read_bytes"] == sum(map(len, files.values()))


def test_misses_are_parallel(remote):
    files = make_files(remote.data, 160, 1000)
    remote.slow.hold("read")
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(remote.read, files)
        try:
            remote.slow.wait_held(8)
        finally:
            remote.slow.release()
        assert list(results) == list(files.values())
    assert remote.slow.counters()["peak_concurrency"] >= 8


def test_a_stuck_read_holds_up_no_other_file(remote):
    files = make_files(remote.data, 20, 3 * BLOCK, folders=1)
    stuck, *others = files
    remote.warm(others[:10])
    remote.slow.hold("read", remote.relative(stuck))
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(remote.read, stuck)
        try:
            remote.slow.wait_held()
            assert all(remote.read_from_daemon(name) == files[name] for name in others)
            assert not waiting.done()
        finally:
            remote.slow.release()
        assert waiting.result() == files[stuck]


def test_concurrent_misses_are_fetched_once(remote):
    files = {"small": remote.put("small", noise(100)), "large": remote.put("large", noise(300_000))}
    remote.slow.hold("read")
    with ThreadPoolExecutor(17) as pool:
        results = pool.map(remote.read, [*files] * 8)
        warming = pool.submit(remote.warm, files)
        try:
            remote.slow.wait_held(2)
        finally:
            remote.slow.release()
        assert list(results) == [*files.values()] * 8
        assert warming.result()["failed"] == 0
    assert remote.slow.counters()["read_bytes"] == 300_100


def test_55000_names_in_two_listings_at_once(local):
    local.put("0", b"")
    for number in range(1, 55_000):
        os.link(local.data / "0", local.data / str(number))
    expected = os.listdir(local.data)
    with ThreadPoolExecutor(2) as pool:
        for _ in "cold", "warm":
            assert list(pool.map(os.listdir, [local.fast] * 2)) == [expected] * 2


def test_awkward_names_are_read_warmed_and_hit_under_lc_all_c(
    engine, data, slow, mount, monkeypatch
):
    monkeypatch.setenv("LC_ALL", "C")
    monkeypatch.setenv("PYTHONUTF8", "0")
    deep = "/".join(["d" * 224] * 4) + "/f"
    names = [os.fsdecode(b"caf\xe9"), os.fsdecode("café".encode()), "new\nline", "-rf", deep]
    (data / deep).parent.mkdir(parents=True)
    for name in names:
        (data / name).write_bytes(os.fsencode(name))
    fast = mount(slow.path, "--engine", engine)
    listed = "".join(f"{name}\0" for name in names)
    cachefs("warm", "-", "--strict", "--mount", fast.path, input=listed)
    assert slow.counters()["read_bytes"] == sum(len(os.fsencode(name)) for name in names)
    slow.reset()
    assert contents(fast.path) == contents(data)
    assert slow.counters()["read_bytes"] == 0


def test_a_list_of_500_good_and_3_missing_paths(remote):
    files = make_files(remote.data, 500, 200)
    names = [*files, "c0/absent", "absent/too", "c1/000001.bin/below"]
    random.Random(0).shuffle(names)
    report = remote.mount.warm(map(remote.relative, names))
    assert (report["fetched"], report["missing"]) == (500, 3)
    remote.slow.reset()
    assert {name: remote.read(name) for name in files} == files
    assert (remote.slow.counters()["open"], remote.slow.counters()["read"]) == (0, 0)


def test_metadata_listings_and_content_survive_a_remount(engine, data, slow, mount):
    files = make_files(data, 40, (0, 100_000))
    (data / "text").write_bytes(b"compresses well " * 100_000)
    (data / "link").symlink_to("text")
    fast = mount(slow.path, "--engine", engine)
    assert contents(fast.path) == contents(data)
    before = [attributes(fast / name) for name in files], os.listdir(fast / "c0")
    fast.remount("--engine", "direct" if engine == "fusepy" else "fusepy")
    slow.reset()
    assert contents(fast.path) == contents(data)
    assert ([attributes(fast / name) for name in files], os.listdir(fast / "c0")) == before
    calls = slow.counters()
    assert (calls["open"], calls["read"], calls["readdir"]) == (0, 0, 0)


def test_a_warmed_order_is_fed_also_after_the_pages_were_dropped(data, slow, mount):
    files = make_files(data, 200, 20_000)
    order = random.Random(0).sample(list(files), len(files))
    fast = mount(slow.path)
    fast.warm(order)
    slow.reset()
    for _ in "just warmed", "dropped and warmed again":
        assert all(fast.read(name) == files[name] for name in order[:20])
        eventually(lambda: max(plan["fed_ahead"] for plan in fast.status()["plans"]) == 180)
        before = fast.status()
        assert all(fast.read(name) == files[name] for name in order[20:])
        after = fast.status()
        assert after["opens_by_tier"]["ram"] - before["opens_by_tier"]["ram"] == 180
        assert after["ssd_bytes"] == before["ssd_bytes"]
        random.Random(1).shuffle(order)
        fast.forget_pages(files)
        fast.warm(order)
    assert slow.counters()["read_bytes"] == 0


def test_pages_that_the_kernel_drops_are_fed_again(data, mount):
    files = make_files(data, 200, 20_000)
    order, fast = list(files), mount(data)
    fast.warm(order)
    assert all(fast.read(name) == files[name] for name in order[:20])
    eventually(lambda: fast.status()["plans"][0]["fed_ahead"] == 180)
    fed_bytes = fast.status()["fed_bytes"]
    for name in order[20:]:
        # An open for reading would be taken for the reader's progress.
        with opened(fast / name, os.O_WRONLY) as fd:
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    assert all(fast.read(name) == files[name] for name in order[20:25])
    eventually(lambda: fast.status()["fed_bytes"] >= fed_bytes + 175 * 20_000)
    before = fast.status()["opens_by_tier"]["ram"]
    assert all(fast.read(name) == files[name] for name in order[25:])
    assert fast.status()["opens_by_tier"]["ram"] - before >= 174  # the last may still be on its way
