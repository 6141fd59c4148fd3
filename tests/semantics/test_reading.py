"""Reading and warming, judged by the calls that reach the origin."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

from tests.harness import cachefs, eventually, make_files
from tests.semantics.sites import BLOCK, attributes, contents, noise, opened

MOSTLY = 160  # of the 230 files left: a feeder that is overtaken skips a batch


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
    # By the daemon's count: the origin's kernel reads ahead afresh for each open of a large file.
    before = remote.origin_bytes()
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
    assert remote.origin_bytes() - before == 300_100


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


def test_a_path_of_hundreds_of_folders(data, mount, engine):
    deep = "d/" * 400 + "f"
    (data / deep).parent.mkdir(parents=True)
    (data / deep).write_bytes(b"bottom")
    assert mount(data, "--engine", engine).read(deep) == b"bottom"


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


def read_all(fast, files, names):
    """Returns how many of the opens found their file fed, and how many bytes the SSD served."""
    before = fast.status()
    assert all(fast.read(name) == files[name] for name in names)
    after = fast.status()
    from_ram = after["opens_by_tier"]["ram"] - before["opens_by_tier"]["ram"]
    return from_ram, after["ssd_bytes"] - before["ssd_bytes"]


def drop_pages(fast, names):
    for name in names:
        # An open for reading would be taken for the reader's progress.
        with opened(fast / name, os.O_WRONLY) as fd:
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)


def wait_for_the_feeder(fast, fed_bytes=0):
    """Until it has fed most files since `fed_bytes`, and then nothing more."""
    history = [fed_bytes]

    def has_settled():
        history.append(fast.status()["fed_bytes"])
        return history[-1] >= fed_bytes + MOSTLY * 20_000 and len(set(history[-10:])) == 1

    eventually(has_settled)


def test_a_warmed_order_is_fed_also_after_the_pages_were_dropped(data, slow, mount):
    files = make_files(data, 250, 20_000)
    fast = mount(slow.path)
    for epoch in range(2):
        order = random.Random(epoch).sample(list(files), len(files))
        fast.warm(order)
        drop_pages(fast, files)
        slow.reset()
        fed_bytes = fast.status()["fed_bytes"]
        read_all(fast, files, order[:20])
        wait_for_the_feeder(fast, fed_bytes)
        from_ram, ssd_bytes = read_all(fast, files, order[20:])
        assert from_ram >= MOSTLY and ssd_bytes <= (230 - MOSTLY) * 20_000
        assert slow.counters()["read_bytes"] == 0


def test_fed_pages_that_the_kernel_drops_are_fed_again(data, mount):
    files = make_files(data, 250, 20_000)
    order, fast = list(files), mount(data)
    fast.warm(order)
    read_all(fast, files, order[:20])
    wait_for_the_feeder(fast)
    drop_pages(fast, order[20:])
    fed_bytes = fast.status()["fed_bytes"]
    read_all(fast, files, order[20:55])
    wait_for_the_feeder(fast, fed_bytes)
    assert read_all(fast, files, order[55:])[0] >= MOSTLY - 35
