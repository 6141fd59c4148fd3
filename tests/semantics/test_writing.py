"""What writes do to the cache, and what the origin's refusals do to the writer."""

import errno
import itertools
import mmap
import os
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from cachefs.fs.rechecks import PAUSE_S
from tests.harness import eventually, make_files
from tests.semantics.sites import BLOCK, contents, fails_with, noise, opened, outcome


def write_to(path):
    with opened(path, os.O_WRONLY) as fd:
        os.write(fd, b"new")


def allocate(path):
    with opened(path, os.O_WRONLY) as fd:
        os.posix_fallocate(fd, 0, 1 << 20)


# By the name of the call that each makes to the origin.
CHANGES = {
    "write": lambda root: write_to(root / "f"),
    "fallocate": lambda root: allocate(root / "f"),
    "open": lambda root: write_to(root / "f"),
    "create": lambda root: (root / "new").write_bytes(b""),
    "setattr": lambda root: os.truncate(root / "f", 1),
    "setxattr": lambda root: os.setxattr(root / "f", "user.k", b"v"),
    "mkdir": lambda root: os.mkdir(root / "new"),
    "mknod": lambda root: os.mkfifo(root / "new"),
    "symlink": lambda root: os.symlink("f", root / "new"),
    "link": lambda root: os.link(root / "f", root / "new"),
    "unlink": lambda root: os.unlink(root / "f"),
    "rmdir": lambda root: os.rmdir(root / "empty"),
    "rename": lambda root: os.rename(root / "f", root / "g"),
}


def populate(site):
    site.put("f", noise(3 * BLOCK, 1))
    site.put("g", noise(3 * BLOCK, 2))
    (site.data / "empty").mkdir()
    return contents(site.fast)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, errno.EACCES])
def test_the_origins_errors_reach_the_writer(remote, code):
    before = populate(remote)
    for call, change in CHANGES.items():
        remote.slow.fail(call, code)
        assert outcome(change, remote.fast) == ("errno", code), call
        remote.slow.heal()
        assert contents(remote.fast) == contents(remote.data) == before, call


def test_promise_3_fsync_and_its_errors_are_the_origins_own(remote):
    with opened(remote.fast / "f", os.O_WRONLY | os.O_CREAT) as fd:
        os.write(fd, b"x")
        os.fsync(fd)
        assert remote.slow.counters()["fsync"] == 1
        remote.slow.fail("fsync", errno.EIO)
        with fails_with(errno.EIO):
            os.fsync(fd)
    with opened(remote.fast / "f", os.O_WRONLY | os.O_SYNC) as fd, fails_with(errno.EIO):
        os.write(fd, b"x")


def test_read_only_gives_erofs_and_os_access_agrees(engine, shared_site):
    site = shared_site(engine, "--read-only")
    before = populate(site)
    for call, change in CHANGES.items():
        assert outcome(change, site.fast) == ("errno", errno.EROFS), call
    assert os.access(site.fast / "f", os.R_OK)
    assert not os.access(site.fast / "f", os.W_OK) and not os.access(site.fast, os.W_OK)
    assert os.statvfs(site.fast).f_flag & os.ST_RDONLY
    assert site.warm(["f", "g"])["cached"] == 2
    assert contents(site.data) == before


def test_opening_for_writing_evicts_nothing_and_writing_does(remote):
    content = remote.put("f", noise(5 * BLOCK))
    remote.warm(["f"])
    remote.slow.reset()
    for flags in os.O_RDWR | os.O_CREAT, os.O_WRONLY | os.O_APPEND:
        with opened(remote.fast / "f", flags):
            assert remote.read_from_daemon("f") == content
    assert remote.read_from_daemon("f") == content
    assert remote.slow.counters()["read_bytes"] == 0
    write_to(remote.fast / "f")
    assert remote.read_from_daemon("f") == b"new" + content[3:]
    assert remote.slow.counters()["read_bytes"] >= len(content)


def test_changing_names_and_attributes_evicts_nothing(local):
    content = local.put("a/f", noise(5 * BLOCK))
    local.warm(["a/f"])
    before = local.origin_bytes()
    os.chmod(local.fast / "a/f", 0o600)
    os.utime(local.fast / "a/f", (1, 2))
    os.setxattr(local.fast / "a/f", "user.k", b"v")
    os.link(local.fast / "a/f", local.fast / "a/g")
    os.unlink(local.fast / "a/f")
    os.rename(local.fast / "a/g", local.fast / "a/h")
    os.rename(local.fast / "a", local.fast / "b")
    time.sleep(0.2)  # inotify reports our own changes too
    assert local.read_from_daemon("b/h") == content
    assert local.origin_bytes() == before


def test_a_written_file_is_cached_again_once_it_is_closed(remote):
    (remote.fast / "labels.cache").write_bytes(content := noise(5 * BLOCK))

    def is_a_hit():
        remote.slow.reset()
        assert remote.read_from_daemon("labels.cache") == content
        return not remote.slow.counters()["read_bytes"]

    eventually(is_a_hit)


def test_sqlite_select_leaves_the_file_cached(remote):
    def select(root):
        database = sqlite3.connect(root / "db")
        rows = [database.execute("select * from t where n = ?", [n]).fetchall() for n in (1, 499)]
        database.close()
        return rows

    with sqlite3.connect(remote.data / "db") as database:
        database.execute("create table t (n, video)")
        database.executemany("insert into t values (?, ?)", ((n, noise(99, n)) for n in range(500)))
    database.close()
    remote.warm(["db"])
    remote.slow.reset()
    for _ in range(3):
        remote.mount.forget_pages([remote.relative("db")])
        assert select(remote.fast) == select(remote.data)
    assert remote.slow.counters()["read_bytes"] == 0


def test_a_checkpoint_does_not_push_the_dataset_out(engine, shared_site):
    site = shared_site(engine, "--size", "16M")
    files = make_files(site.data, 80, 100_000)
    assert site.warm(files)["fetched"] == 80
    before = site.origin_bytes()
    for epoch in range(2):
        (site.fast / "tmp").write_bytes(noise(1 << 20, epoch) * 24)
        os.rename(site.fast / "tmp", site.fast / "last.pth")
    assert {name: site.read_from_daemon(name) for name in files} == files
    assert site.origin_bytes() == before


def test_the_origin_is_asked_about_a_file_only_when_our_writes_to_it_pause(slow, mount):
    fast = mount(slow.path)

    def lookups():
        return slow.counters()["lookup"]

    with opened(fast / "log", os.O_WRONLY | os.O_CREAT) as fd:
        time.sleep(2 * PAUSE_S)  # the new name is reported too
        before, times = lookups(), []
        for _ in range(100):
            times.append(time.monotonic())
            os.write(fd, b"x")
            time.sleep(0.01)
        asked = lookups() - before
        pauses = sum(b - a > PAUSE_S / 2 for a, b in itertools.pairwise([*times, time.monotonic()]))
        assert asked <= 2 * pauses
        eventually(lambda: lookups() > before)
        os.write(fd, b"x")
        with open(slow.path / "log", "ab") as log:
            log.write(b"theirs")
        eventually(lambda: fast.read("log") == b"x" * 101 + b"theirs")


def test_a_mapping_sees_a_write_at_the_origin_between_our_own(data, mount):
    (data / "f").write_bytes(b"a" * 16384)
    fast = mount(data)
    with opened(fast / "f", os.O_RDWR) as ours, mmap.mmap(ours, 4096) as mapped:

        def is_seen():
            os.pwrite(ours, b"w", 12000)
            time.sleep(PAUSE_S / 2)
            assert mapped[:1] in b"aB"
            with opened(data / "f", os.O_WRONLY) as theirs:
                os.pwrite(theirs, b"B", 0)
            time.sleep(2 * PAUSE_S)
            return mapped[:1] == b"B"

        eventually(is_seen)


def truncate_and_write(path, content):
    path.write_bytes(content)


def write_in_place(path, content):
    with opened(path, os.O_WRONLY) as fd:
        os.write(fd, content)


def rename_over(path, content):
    path.with_name("tmp").write_bytes(content)
    path.with_name("tmp").rename(path)


@pytest.mark.parametrize("replace", [truncate_and_write, write_in_place, rename_over])
def test_a_fetch_in_flight_never_brings_back_replaced_bytes(remote, replace):
    remote.put("f", b"old" * 100)
    remote.slow.hold("read", times=1, after=True)
    with ThreadPoolExecutor(2) as pool:
        warming = pool.submit(remote.warm, ["f"])
        try:
            remote.slow.wait_held()
            writing = pool.submit(replace, remote.fast / "f", b"new" * 100)
            # The origin's own kernel may make the write wait for the read.
            wait([writing], timeout=0.3)
        finally:
            remote.slow.release()
        writing.result(), warming.result()
    assert remote.read("f") == remote.read_from_daemon("f") == b"new" * 100


def test_the_feeder_never_brings_back_replaced_bytes(shared_site):
    site = shared_site("direct")
    for round_, replace in enumerate([truncate_and_write, write_in_place, rename_over] * 2):
        names = [f"{round_}/{name}" for name in make_files(site.data / str(round_), 60, 200_000)]
        site.warm(names)
        fed_bytes = site.mount.status()["fed_bytes"]
        for name in names[:10]:
            site.read(name)
        new = noise(200_000, round_)
        eventually(lambda before=fed_bytes: site.mount.status()["fed_bytes"] > before)
        for name in names[10:]:
            replace(site.fast / name, new)
        assert [name for name in names[10:] if site.read(name) != new] == []
