"""Each way in which a mount ends, and what it leaves."""

import errno
import fcntl
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from cachefs.daemon import unmount
from cachefs.origin.folder import Descriptor
from tests.faults import sabotage
from tests.faults.checks import DEAD, assert_reads, await_exit, errno_of, kill, origin_bytes_for
from tests.harness import COMMAND, Mount, cachefs, is_running, make_files


@pytest.fixture
def files(data):
    return make_files(data, 6, 20_000)


def test_unmount_names_who_is_in_the_way_and_then_waits_for_the_daemon(data, files, mount, engine):
    fast = mount(data, "--engine", engine)
    with open(fast / next(iter(files))) as file:
        holder = subprocess.Popen(["sleep", "60"], stdin=file)
    try:
        result = cachefs("unmount", fast.path, check=False, timeout=10)
    finally:
        holder.kill()
        holder.wait()
    assert result.returncode == 1
    assert f"sleep (pid {holder.pid})" in result.stderr
    assert_reads(fast, files)
    fast.unmount()
    assert not fast.is_mounted()
    await_exit(fast.pids)
    assert origin_bytes_for(fast.mount(), files) == 0  # without a warm, and at once
    assert "not a cachefs mount" in cachefs("unmount", data, check=False).stderr


def test_unmount_does_not_wait_for_a_stranger_with_the_daemons_number(data, mount, monkeypatch):
    """A daemon in a container reports the numbers that its processes have in there."""
    fast = mount(data)
    stranger = subprocess.Popen(["sleep", "20"])
    monkeypatch.setattr(unmount, "_daemon_pids", lambda mountpoint: [stranger.pid])
    try:
        unmount.unmount(str(fast.path), lazy=False)
        assert stranger.poll() is None
    finally:
        stranger.kill()
        stranger.wait()
    await_exit(fast.pids)


def test_after_a_lazy_unmount_open_files_work_until_the_last_closes(data, mount, engine):
    ((name, content),) = make_files(data, 1, 3 << 20).items()
    fast = mount(data, "--engine", engine)
    with open(fast / name, "rb") as file:
        cachefs("unmount", "--lazy", fast.path)
        assert os.listdir(fast.path) == []
        successor = mount(data, path=fast.path)
        assert file.read() == content
        assert is_running(fast.pids[0])
    await_exit(fast.pids)
    assert successor.read(name) == content


@pytest.mark.parametrize(
    ("engine", "ending"),
    [("direct", signal.SIGTERM), ("fusepy", signal.SIGINT), ("direct", "unmount")],
)
def test_the_foreground_ends_cleanly(data, files, tmp_path, engine, ending):
    fast = Mount(data, tmp_path / "fast", tmp_path / "cache")
    arguments = data, fast.path, "--cache-dir", fast.cache, "--min-free", "0", "--engine", engine
    with subprocess.Popen(
        [*COMMAND, "mount", *arguments, "--foreground"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as daemon:
        try:
            assert daemon.stdout.readline().startswith("Mounted")
            fast.pids = fast.status()["pids"]
            assert fast.pids[0] == daemon.pid
            assert_reads(fast, files)
            if ending == "unmount":
                fast.unmount()
            else:
                with Descriptor(os.open(fast.path, os.O_PATH)):  # a busy mount must stop, too
                    os.killpg(daemon.pid, ending)
                    daemon.wait(20)
            assert daemon.wait(20) == 0
            assert "serving" in daemon.stderr.read()
            assert not fast.is_mounted()
        finally:
            fast.abort()
    with fast:
        assert origin_bytes_for(fast, files) == 0


def test_unmount_clears_a_dead_mount(data, mount, engine):
    fast = mount(data, "--engine", engine)
    kill(fast.pids[-1 if engine == "fusepy" else 0])  # that engine does not outlive its keeper
    await_exit(fast.pids)
    assert errno_of(os.listdir, fast.path) in DEAD
    assert "cachefs mount" in cachefs("status", fast.path, check=False).stderr
    fast.unmount()
    assert os.listdir(fast.path) == []


def test_a_lazy_unmount_frees_the_callers_of_a_daemon_that_does_not_answer(data, files, mount):
    fast = mount(data)
    for pid in fast.pids[1:]:
        os.kill(pid, signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(errno_of, fast.read, next(iter(files)))
        impatient = "from cachefs.daemon import unmount as u; u._ANSWER_PATIENCE_S = 0.3; "
        subprocess.run(
            [sys.executable, "-c", f"{impatient}u.unmount('{fast.path}', True)"], timeout=20
        )
        assert waiting.result() in DEAD
    assert not fast.is_mounted()


def test_a_dead_mount_over_its_own_origin_is_cleared(data, files, mount, engine):
    fast = mount(data, "--engine", engine, path=data)
    fast.warm(files)
    kill(fast.pids[0])
    await_exit(fast.pids)
    assert origin_bytes_for(fast.mount(), files) == 0


def test_the_daemon_keeps_nothing_of_its_callers(data, files, tmp_path):
    fast = Mount(data, tmp_path / "fast", tmp_path / "cache")
    arguments = "mount", data, fast.path, "--cache-dir", fast.cache, "--json"
    without_input = ["sh", "-c", '"$@" <&-', "-", *COMMAND]
    try:
        with open(tmp_path / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            result = cachefs(*arguments, command=without_input, pass_fds=[lock.fileno()])
        fast.pids = json.loads(result.stdout)["pids"]
        with open(tmp_path / "lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert os.readlink(f"/proc/{fast.pids[0]}/cwd") == "/"
        assert_reads(fast, files)
    finally:
        fast.abort()


def test_a_kernel_without_openat2(data, files, mount, tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/000000.bin").write_bytes(b"not in the origin")
    trap = sabotage.command("openat2", sabotage.lack_the_call, data)
    fast = mount(data, "--ttl", "inf", command=trap)
    (fast / "c0/000000.bin").stat()
    (data / "c0").rename(data / "moved")
    (data / "c0").symlink_to(tmp_path / "outside")
    assert errno_of(fast.read, "c0/000000.bin") in (errno.ENOENT, errno.ESTALE)
    assert_reads(fast, {name: content for name, content in files.items() if "c0" not in name})
    (fast / "c1/deep").mkdir()
    (fast / "c1/deep/new").write_bytes(b"written")
    assert (data / "c1/deep/new").read_bytes() == b"written"
