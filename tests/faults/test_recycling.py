"""The rows of deleted files go to new ones, and nobody who held an old one gets to see those."""

import contextlib
import ctypes
import errno
import os

import pytest

from cachefs import linux
from cachefs.channel import Channel, pack_paths, unpack_paths
from cachefs.state.columns import BLOCKS, ENTRIES, NODES
from cachefs.store.metadata import Metadata
from cachefs.store.snapshot import read_manifest
from tests.faults import sabotage
from tests.faults.checks import assert_reads, origin_bytes_for
from tests.harness import backdate, eventually, make_files
from tests.semantics.sites import opened, outcome
from tools.slow_origin import SlowOrigin

SOON = {"rest before recycling": 0.05, "deaths before recycling": 1}
EAGER = sabotage.with_constants(sabotage.constant("rest before recycling", 0.05), SOON)
BATCH = 30


def refresh(fast, name):
    with Channel(str(fast.path)) as channel:
        channel.call("refresh", pack_paths([name]))
        eventually(lambda: channel.call("job")["done"])


def saved_rows(fast):
    refresh(fast, b"kept")  # ends with a checkpoint
    with contextlib.closing(Metadata(str(fast.cache), lambda inside: None)) as metadata:
        counts = read_manifest(metadata)["counts"]
    return [counts[kind] for kind in (ENTRIES, NODES, BLOCKS)]


def cached_batch(data, fast, number):
    """No two files of any batches have one size."""
    sizes = range(100 + number * BATCH, 100 + (number + 1) * BATCH)
    files = {f"tmp-{size}": os.urandom(size) for size in sizes}
    for name, content in files.items():
        (data / name).write_bytes(content)
        backdate(data / name)
    assert_reads(fast, files)
    return files


def assert_own_or_stale(look, expected):
    try:
        assert look() == expected
    except OSError as error:
        assert error.errno in (errno.ESTALE, errno.ENOENT)


def read_anew(fd):
    with open(f"/proc/self/fd/{fd}", "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return file.read()


@pytest.mark.parametrize("kill", [pytest.param(False, marks=pytest.mark.heavy), True])
def test_a_holder_of_a_deleted_file_never_gets_anothers(data, mount, tmp_path, kill):
    kept, trigger = make_files(data / "kept", 5, 3000), tmp_path / "trigger"
    kept = {f"kept/{name}": content for name, content in kept.items()}
    trap = sabotage.command("vacate rows", sabotage.kill_process_once, trigger)
    fast = mount(data, command=sabotage.with_constants(trap, SOON))
    assert_reads(fast, kept)
    before, held, fast.expect_faults = saved_rows(fast), {}, kill
    with contextlib.ExitStack() as stack:
        for number in range(4):
            files = cached_batch(data, fast, number)
            for fd, content in held.items():
                assert_own_or_stale(lambda fd=fd: os.fstat(fd).st_size, len(content))
                assert_own_or_stale(lambda fd=fd: read_anew(fd), content)
            # With O_PATH the kernel keeps a node, and the daemon hears of no open.
            for name, flags in zip(files, [os.O_PATH, os.O_PATH, os.O_RDONLY], strict=False):
                held[fd := os.open(fast / name, flags)] = files[name]
                stack.callback(os.close, fd)
            if kill and number == 1:
                trigger.touch()
            for place, name in enumerate(files):
                os.unlink((fast.path if place % 2 else data) / name)
            if kill and number == 1:  # a command that is under way would be lost with the keeper
                eventually(lambda: not trigger.exists() and fast.status()["errors"]["restarts"], 30)
            eventually(lambda: saved_rows(fast)[1] <= before[1] + len(held), 30)
    assert fast.status()["errors"]["internal"] == 0
    assert (fast.status()["errors"]["restarts"], trigger.exists()) == (kill, False)
    fast.remount()
    assert origin_bytes_for(fast, kept) == 0


def test_the_tables_return_to_their_size(data, mount, engine):
    make_files(data / "kept", 1, 10)
    fast = mount(data, "--engine", engine, command=EAGER)
    before = saved_rows(fast)
    for name in cached_batch(data, fast, 0):
        os.unlink(fast / name)
    eventually(lambda: saved_rows(fast) == before, 30)
    cached_batch(data, fast, 1)


def put_old(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    backdate(path)
    return content


def delete_and_await_rows(fast, name):
    """Of the file that the mount has learned of last."""
    nodes = saved_rows(fast)[1]
    os.unlink(fast / name)
    eventually(lambda: saved_rows(fast)[1] < nodes, 30)


def read_by_handle(fast, handle):
    libc = ctypes.CDLL(None, use_errno=True)
    whole = (len(handle) - 4).to_bytes(4, "little") + handle
    with opened(fast.path) as top:
        if (fd := libc.open_by_handle_at(top, whole, os.O_RDONLY)) < 0:
            raise OSError(ctypes.get_errno(), "refused")
    with open(fd, "rb") as file:
        return file.read()


def test_a_file_handle_never_leads_to_another_file(data, mount):
    """An NFS server that exports the mount holds these."""
    put_old(data / "kept", b"")
    fast, handles = mount(data, command=EAGER), []
    saved_rows(fast)
    for content in b"one", b"two", b"three":
        put_old(data / "f", content)
        refresh(fast, b"f")  # so that a server answers the lookup
        with opened(fast / "f") as fd:
            handles.append(linux.file_handle(fd))
            seen = [outcome(read_by_handle, fast, handle) for handle in handles]
        assert seen == [("errno", errno.ESTALE)] * (len(handles) - 1) + [content]
        delete_and_await_rows(fast, "f")


def test_a_change_shows_under_a_spelling_that_has_a_used_row(data, mount, tmp_path):
    for name in "kept", "labels", "gone", "later", "last":
        put_old(data / name, b"old")
    with SlowOrigin(data, tmp_path / "slow", 0, quirks=["ignore_case"]):
        fast = mount(tmp_path / "slow", command=EAGER)
        for name in "kept", "labels", "gone", "later", "last":
            assert fast.read(name) == b"old"
        os.unlink(fast / "gone")
        delete_and_await_rows(fast, "last")
        os.chmod(fast / "kept", 0o600)  # spellings are sought while the row is vacant
        (fast / "LABELS").write_bytes(b"new bytes")
        assert fast.read("labels") == b"new bytes"


def test_a_long_session_does_not_keep_to_a_folders_old_row(data, mount):
    for name in "kept", "gone", "other/f":
        put_old(data / name, name.encode())
    fast = mount(data, command=EAGER)
    saved_rows(fast)
    with Channel(str(fast.path)) as channel:
        plan = channel.call("plan.open", name="list")["plan"]
        channel.call("plan.add", pack_paths([b"late/.."]), plan=plan)
        fast.read("gone")
        delete_and_await_rows(fast, "gone")
        os.stat(fast / "other")
        files = {"late/f": put_old(data / "late/f", b"wanted")}
        channel.call("plan.add", pack_paths([b"late/f"]), plan=plan)
        channel.call("plan.seal", plan=plan)
        eventually(lambda: channel.call("plan.progress", plan=plan)["done"])
    assert origin_bytes_for(fast, files) == 0


def test_a_slow_listener_is_not_told_of_an_open_under_another_files_name(data, mount):
    for name in "kept", "gone", "unread":
        put_old(data / name, b"content")
    fast = mount(data, command=EAGER)
    with Channel(str(fast.path)) as channel:
        channel.call("opens.watch")
        fast.read("kept"), fast.read("gone")
        delete_and_await_rows(fast, "gone")
        os.stat(fast / "unread")
        reply, paths = channel.exchange("opens.read")
    assert (unpack_paths(paths), reply["lost"]) == ([b"kept"], 1)


def test_a_warm_whose_plan_was_dropped_still_fetches_its_own_files(data, mount, tmp_path):
    put_old(data / "kept", b"kept")
    late, trigger = {f"late-{n}": os.urandom(3000) for n in range(5)}, tmp_path / "trigger"
    trap = sabotage.command("fill a plan", sabotage.pause_once, trigger)
    fast = mount(data, command=sabotage.with_constants(trap, SOON))
    saved_rows(fast)
    trigger.touch()
    with Channel(str(fast.path)) as channel:

        def announce(name, fill):
            plan = channel.call("plan.open", name=name, fill=fill)["plan"]
            channel.call("plan.add", pack_paths(map(os.fsencode, late)), plan=plan)
            channel.call("plan.seal", plan=plan)
            return plan

        first = announce("first", fill=True)
        eventually((tmp_path / "paused").exists)
        announce("twin", fill=False)
        channel.call("plan.cancel", names=["twin"])
        assert not fast.status()["plans"]
        doomed = cached_batch(data, fast, 0)
        most = saved_rows(fast)[0]
        for name in doomed:
            os.unlink(fast / name)
        eventually(lambda: saved_rows(fast)[0] < most)
        cached_batch(data, fast, 1)
        for name, content in late.items():
            put_old(data / name, content)
        (tmp_path / "paused").unlink()
        eventually(lambda: channel.call("plan.progress", plan=first)["done"])
        assert channel.call("plan.progress", plan=first)["fetched"] == len(late)
    assert origin_bytes_for(fast, late) == 0
