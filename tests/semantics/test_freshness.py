"""Promises 1 and 4: what is seen of changes that do not go through the mount, and when."""

import contextlib
import errno
import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness import backdate, cachefs, eventually, make_files
from tests.semantics.sites import (
    BLOCK,
    PROMISED_S,
    SMALL_BLOCKS,
    attributes,
    contents,
    fails_with,
    noise,
    opened,
    outcome,
)

LARGE = 8 << 20  # more than the kernel reads ahead
STALE = "errno", errno.ESTALE


def by_read_and_mmap(path):
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapping:
        return file.read(), mapping[:]


def overwrite_keeping_mtime(path, content):
    before = path.stat()
    with open(path, "r+b") as file:
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace_keeping_mtime(path, content):
    before, temporary = path.stat(), path.with_name("temporary")
    temporary.write_bytes(content)
    os.utime(temporary, ns=(before.st_atime_ns, before.st_mtime_ns))
    temporary.rename(path)


QUIET_CHANGES = [overwrite_keeping_mtime, replace_keeping_mtime]


def soon_agrees(site):
    eventually(lambda: outcome(contents, site.fast) == contents(site.data), PROMISED_S)


# Promise 1


@pytest.mark.parametrize("change", QUIET_CHANGES)
@pytest.mark.parametrize("noticed_by", ["the read", "refresh", "chmod", "a writer"])
def test_promise_1_an_open_file_follows_a_rewrite_but_never_a_replacement(
    engine, shared_site, change, noticed_by
):
    site = shared_site(engine, remote=True)
    old, new = site.put("f", noise(LARGE, 1)), noise(LARGE, 2)
    with opened(site.fast / "f") as fd:
        assert os.pread(fd, 10, 0) == old[:10]
        change(site.data / "f", new)
        if noticed_by == "refresh":
            site.command("refresh", "f")
        elif noticed_by == "chmod":
            os.chmod(site.fast / "f", 0o600)
        elif noticed_by == "a writer":
            os.close(os.open(site.fast / "f", os.O_RDWR))
        for _ in "before", "after the new version has been read":
            for offset in LARGE - 10, LARGE // 2, 0:
                piece = slice(offset, offset + 10)
                if change is replace_keeping_mtime:
                    assert outcome(os.pread, fd, 10, offset) in (old[piece], STALE)
                else:
                    eventually(lambda at=offset, piece=piece: os.pread(fd, 10, at) == new[piece])
            site.command("refresh", "f")
            assert site.read("f") == new


def test_promise_1_an_open_file_keeps_the_old_bytes_that_are_at_hand(shared_site):
    site = shared_site("direct", *SMALL_BLOCKS)
    old = site.put("f", noise(9 * BLOCK, 1))
    site.warm(["f"])
    with opened(site.fast / "f") as fd:
        replace_keeping_mtime(site.data / "f", new := noise(5 * BLOCK, 2))
        eventually(lambda: outcome(site.read, "f") == new, PROMISED_S)
        assert os.pread(fd, 1 << 20, 0) == old
        assert os.fstat(fd).st_size == len(old)


@pytest.mark.parametrize("size", [LARGE, LARGE + 1], ids=["same size", "longer"])
def test_promise_1_an_open_after_an_unnoticed_rewrite_reads_one_version(remote, size):
    old = remote.put("f", noise(LARGE, 1))
    backdate(remote.data / "f")
    remote.warm(["f"])
    new = remote.put("f", noise(size, 2))
    time.sleep(0.05)
    with opened(remote.fast / "f") as fd:
        assert os.pread(fd, 10, 0) == old[:10]
        remote.command("refresh", "f")
        assert outcome(os.pread, fd, 10, LARGE - 10) in (old[-10:], STALE)
    assert remote.read("f") == new


def test_promise_1_a_read_gives_the_origins_bytes_or_an_error(remote):
    content = remote.put("f", noise(3 * BLOCK))
    remote.slow.fail("read", errno.EACCES, remote.relative("f"))
    with fails_with(errno.EACCES):
        remote.read("f")
    remote.slow.heal()
    assert remote.read("f") == content


def test_promise_1_deleting_the_cache_loses_nothing(engine, data, mount):
    files = make_files(data, 10, 5000)
    fast = mount(data, "--engine", engine)
    fast.warm(files)
    (fast / "written").write_bytes(b"through")
    fast.unmount()
    for path in fast.cache.iterdir():
        path.unlink()
    fast.mount()
    assert {name: fast.read(name) for name in files} == files
    assert fast.read("written") == b"through"


# Made to the origin from this machine


@pytest.mark.parametrize("change", QUIET_CHANGES)
def test_promise_4_a_change_from_this_machine_is_seen_within_2_s(local, change):
    local.put("a/b/f", noise(3 * BLOCK))
    for seed in range(1, 4):
        local.read("a/b/f")
        change(local.data / "a/b/f", new := noise(3 * BLOCK, seed))
        eventually(
            lambda new=new: outcome(by_read_and_mmap, local.fast / "a/b/f") == (new, new),
            PROMISED_S,
        )


def test_a_file_grows_and_then_shrinks(local):
    versions = [noise(size, size) for size in (2 * BLOCK, 9 * BLOCK + 1, 100)]
    local.put("f", versions[0])
    assert local.read("f") == versions[0]

    def shows(version):
        seen = outcome(local.read, "f")
        assert seen in (*versions, ("errno", errno.ESTALE))
        return seen == version

    for version in versions[1:]:
        with open(local.data / "f", "r+b") as file:
            file.write(version)
            file.truncate()
        eventually(lambda version=version: shows(version), PROMISED_S)


def test_every_kind_of_change_from_this_machine_is_seen(local):
    for name in "gone", "mode", "kind", "moved/f", "a/inner/x", "b/inner/y":
        local.put(name, name.encode())
    os.symlink("gone", local.data / "link")
    soon_agrees(local)
    data = local.data
    (data / "gone").unlink()
    (data / "mode").chmod(0o600)
    (data / "kind").unlink()
    local.put("kind/inner", b"a folder now")
    (data / "link").unlink()
    (data / "link").symlink_to("mode")
    for old, new in ("moved", "there"), ("a", "c"), ("b", "a"), ("c", "b"):
        (data / old).rename(data / new)
    soon_agrees(local)
    # A listing can be right a moment before the kernel has been told to forget the old names.
    eventually(lambda: not any((local.fast / n).exists() for n in ("gone", "moved/f")), PROMISED_S)
    local.put("there/f", b"changed in its new place")
    os.setxattr(data / "mode", "user.k", b"v")
    soon_agrees(local)
    eventually(lambda: os.listxattr(local.fast / "mode") == ["user.k"], PROMISED_S)


def test_a_change_shows_under_every_link_even_while_one_is_open(local):
    local.put("a/f", b"old")
    (local.data / "b").mkdir()
    os.link(local.data / "a/f", local.data / "b/f")
    assert local.read("a/f") == local.read("b/f") == b"old"
    with opened(local.fast / "a/f"):
        local.put("b/f", b"longer")
        eventually(lambda: os.stat(local.fast / "a/f").st_size == 6, PROMISED_S)
        assert local.read("a/f") == b"longer"


def test_a_file_that_was_opened_after_its_change_is_not_outdated_by_the_report(local):
    assert os.listdir(local.fast) == []
    written = {str(number): noise(3 * BLOCK, number) for number in range(5)}
    with contextlib.ExitStack() as stack:
        files = {}
        for name, content in written.items():
            local.put(name, content)
            files[name] = stack.enter_context(open(local.fast / name, "rb"))
        time.sleep(0.2)
        assert {name: file.read() for name, file in files.items()} == written


def test_a_change_during_the_first_lookup_is_not_lost(local):
    assert os.listdir(local.fast) == []
    with ThreadPoolExecutor(1) as pool:
        for name in map(str, range(100)):
            local.put(name, b"")
            looking = pool.submit(os.stat, local.fast / name)
            time.sleep(int(name) * 1e-5)
            local.put(name, b"grown")
            looking.result()
    eventually(lambda: {e.stat().st_size for e in os.scandir(local.fast)} == {5}, PROMISED_S)


def test_a_change_right_after_a_write_through_the_mount_is_seen(local):
    for number in range(5):
        (local.fast / "f").write_bytes(b"mount %d" % number)
        local.read("f")
        new = local.put("f", b"other %d" % number)
        eventually(lambda new=new: outcome(local.read, "f") == new, PROMISED_S)


def test_a_name_that_was_just_deleted_at_the_origin_is_free(local):
    local.put("f", b"old")
    assert local.read("f") == b"old"
    (local.data / "f").unlink()
    local.command("refresh")
    with fails_with(errno.ENOENT):
        os.rename(local.fast / "f", local.fast / "f")
    (local.fast / "f").write_bytes(b"new")
    assert (local.data / "f").read_bytes() == b"new"


def test_appends_from_both_sides_all_arrive(local):
    with opened(local.fast / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND) as ours:
        with opened(local.data / "log", os.O_WRONLY | os.O_APPEND) as theirs:
            for _ in range(20):
                os.write(ours, b"ours\n")
                os.write(theirs, b"theirs\n")
        assert (local.data / "log").read_bytes() == b"ours\ntheirs\n" * 20
        soon_agrees(local)


# From elsewhere


def test_promise_4_a_new_name_from_elsewhere_is_seen_within_2_s_despite_polling(remote):
    for _ in range(20):
        assert not (remote.fast / "done").exists()
    remote.put("done", b"yes")
    eventually((remote.fast / "done").exists, PROMISED_S)
    assert remote.read("done") == b"yes"


def test_promise_4_a_listing_from_elsewhere_is_seen_within_2_s(remote):
    remote.put("old", b"")
    time.sleep(0.02)  # a folder that has only just changed is not cached
    assert os.listdir(remote.fast) == ["old"] and (remote.fast / "old").exists()
    os.rename(remote.data / "old", remote.data / "new")
    eventually(lambda: os.listdir(remote.fast) == ["new"], PROMISED_S)
    eventually(lambda: not (remote.fast / "old").exists(), PROMISED_S)


def test_promise_4_a_known_file_from_elsewhere_is_seen_within_the_ttl(engine, shared_site):
    site, ttl_s = shared_site(engine, "--ttl", "1s", remote=True), 1
    site.put("f", b"old")
    site.put("gone", b"old")
    assert site.read("f") == site.read("gone") == b"old"
    overwrite_keeping_mtime(site.data / "f", b"new")
    os.unlink(site.data / "gone")
    time.sleep(ttl_s + 0.05)
    assert by_read_and_mmap(site.fast / "f") == (b"new", b"new")
    assert not (site.fast / "gone").exists()


@pytest.mark.parametrize("command", ["warm", "refresh"])
def test_promise_4_a_known_file_is_seen_at_once_after(remote, command):
    for change in QUIET_CHANGES:
        remote.put(change.__name__, b"old")
        assert remote.read(change.__name__) == b"old"
        change(remote.data / change.__name__, b"new")
        assert remote.read(change.__name__) == b"old", "or this test proves nothing"
    cachefs(command, remote.fast)
    for change in QUIET_CHANGES:
        assert by_read_and_mmap(remote.fast / change.__name__) == (b"new", b"new")


def test_refresh_refetches_only_what_changed(remote):
    files = make_files(remote.data, 20, 3000)
    remote.warm(files)
    changed = next(iter(files))
    files[changed] = remote.put(changed, b"fixed label")
    remote.slow.reset()
    assert remote.command("refresh")["changed"] == 1
    assert {name: remote.read_from_daemon(name) for name in files} == files
    assert remote.slow.counters()["read_bytes"] == len(b"fixed label")


def test_folders_that_swap_places_keep_their_own_listings(remote):
    for name in "a/inner/x", "b/inner/y":
        remote.put(name, b"")
    time.sleep(0.02)
    before = contents(remote.fast)
    for old, new in ("a", "c"), ("b", "a"), ("c", "b"):
        os.rename(remote.fast / old, remote.fast / new)
    assert contents(remote.fast) == {"a": before["b"], "b": before["a"]}


@pytest.mark.parametrize("size", [10, 3 * BLOCK])
def test_listed_then_deleted_at_the_origin_then_read(remote, size):
    remote.put("f", noise(size))
    assert [entry.stat().st_size for entry in os.scandir(remote.fast)] == [size]
    os.unlink(remote.data / "f")
    with fails_with(errno.ENOENT):
        remote.read("f")


def test_writing_to_names_that_came_or_went_unnoticed(remote):
    remote.put("went", b"old")
    assert remote.read("went") == b"old" and not (remote.fast / "came").exists()
    os.unlink(remote.data / "went")
    remote.put("came", b"old")
    for name in "came", "went":
        with open(remote.fast / name, "ab") as file:
            file.write(b"+")
    assert (remote.read("came"), remote.read("went")) == (b"old+", b"+")


def test_opening_for_writing_shows_the_whole_of_a_file_that_grew_unnoticed(remote):
    for number in range(20):
        remote.put(name := str(number), b"short")
        assert remote.read(name) == b"short"
        remote.put(name, b"a good deal longer")
        with opened(remote.fast / name, os.O_RDWR) as fd:
            assert os.read(fd, 100) == b"a good deal longer"


def test_a_file_held_open_for_writing_follows_every_change(remote):
    remote.put("db", b"version 0")
    with opened(remote.fast / "db", os.O_RDWR) as fd:
        for number in range(1, 4):
            os.pread(fd, 20, 0)
            time.sleep(0.02)
            overwrite_keeping_mtime(remote.data / "db", new := b"version %d" % number)
            remote.command("refresh", "db")
            assert remote.read("db") == os.pread(fd, 20, 0) == new


def test_ttl_0_asks_the_origin_every_time_and_still_caches(engine, shared_site):
    site = shared_site(engine, "--ttl", "0", remote=True)
    for number in range(3):
        assert not (site.fast / f"new{number}").exists()
        site.put(f"new{number}", b"")
        content = site.put("f", noise(5000, number))
        assert site.read("f") == content and (site.fast / f"new{number}").exists()
        assert os.listdir(site.fast) == os.listdir(site.data)
    site.slow.reset()
    assert site.read_from_daemon("f") == content
    assert site.slow.counters()["read_bytes"] == 0


def test_promise_4_files_in_a_plan_are_checked_ahead_of_the_reader(engine, shared_site):
    site = shared_site(engine, "--ttl", "1s", remote=True)
    names = list(files := make_files(site.data, 100, 1000))
    site.warm(names)
    time.sleep(1.05)
    site.slow.hold("*", site.relative(names[-1]))
    try:
        assert all(site.read(name) == files[name] for name in names[:20])
        assert site.slow.wait_held()[0][1] == site.relative(names[-1])
    finally:
        site.slow.heal()


def test_promise_4_an_idle_mount_makes_no_origin_calls(engine, shared_site):
    site = shared_site(engine, "--ttl", "0.2s", remote=True)
    files = make_files(site.data, 10, 1000)
    site.warm(files)
    assert contents(site.fast) == contents(site.data)

    def stays_quiet():  # any program on this machine may look at a mount point now and then
        site.slow.reset()
        time.sleep(1.3)
        return site.slow.counters()["calls"] == 0

    eventually(stays_quiet, 5)


# Remounting


def test_promise_4_a_change_while_unmounted_is_seen_at_first_use(engine, data, slow, mount):
    files = make_files(data, 20, (1, 3 * BLOCK))
    fast = mount(slow.path, "--engine", engine, *SMALL_BLOCKS)
    assert contents(fast.path) == contents(data)
    fast.unmount()
    *changed, gone = list(files)[:3]
    for name, change in zip(changed, QUIET_CHANGES, strict=True):
        change(data / name, noise(len(files[name]), name))
    (data / gone).unlink()
    fast.mount()
    slow.reset()
    for name in changed:
        assert by_read_and_mmap(fast / name) == by_read_and_mmap(data / name)
    assert contents(fast.path) == contents(data)
    assert slow.counters()["read_bytes"] == sum(len(files[name]) for name in changed)
    assert slow.counters()["opendir"] == 2, "only the folders that changed are listed again"
    assert all(attributes(fast / name) == attributes(slow.path / name) for name in changed)


def test_promise_4_ttl_inf_makes_no_origin_call_even_after_a_remount(engine, data, slow, mount):
    name, *_ = make_files(data, 20, (0, 3 * BLOCK))
    (data / "empty").touch()
    (data / "link").symlink_to(name)
    fast = mount(slow.path, "--engine", engine, "--ttl", "inf", *SMALL_BLOCKS)
    expected = contents(data)
    assert contents(fast.path) == expected
    fast.remount()
    (data / name).write_bytes(b"not immutable after all")
    slow.reset()
    assert contents(fast.path) == expected
    assert not (fast / "absent").exists()
    assert slow.counters()["calls"] == 0
    cachefs("refresh", fast.path)
    (fast / "written").write_bytes(b"through")
    assert contents(fast.path) == contents(data)
