"""The slow origin behaves like a folder, counts what it is asked, and fails when told to."""

import contextlib
import ctypes
import errno
import json
import mmap
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tools import CHECKOUT
from tools.slow_origin import SlowOrigin
from tools.slow_origin.models import DISK_BYTES_PER_S, HALF_ROTATION_S, Disk, Network


@pytest.fixture
def backing(tmp_path):
    folder = tmp_path / "backing"
    (folder / "d").mkdir(parents=True)
    for number in range(8):
        (folder / "d" / str(number)).write_bytes(bytes([number]) * 8192)
    return folder


@pytest.fixture
def slow(backing, tmp_path):
    with SlowOrigin(backing, tmp_path / "slow", latency_s=0, trace=True) as origin:
        yield origin
    assert os.listdir(origin.path) == []


def described(path):
    st = os.lstat(path)
    return st.st_ino, st.st_mode, st.st_nlink, st.st_size, st.st_uid, st.st_mtime_ns, st.st_ctime_ns


def test_it_looks_like_its_backing(slow, backing):
    for number in range(1500):
        (backing / os.fsdecode(b"\xff\n%d" % number)).touch()
    (backing / "link").symlink_to("d/1")
    os.mkfifo(backing / "fifo")
    names = os.listdir(backing)
    assert os.listdir(slow.path) == names
    assert [described(slow.path / n) for n in names] == [described(backing / n) for n in names]
    assert (slow.path / "link").read_bytes() == b"\1" * 8192
    assert os.statvfs(slow.path).f_blocks == os.statvfs(backing).f_blocks


def test_changes_reach_the_backing(slow, backing):
    new = slow.path / "new"
    with new.open("w+b", buffering=0) as file:
        file.write(b"x" * 3_000_000)
        file.truncate(10)
        os.posix_fallocate(file.fileno(), 0, 4096)
        with mmap.mmap(file.fileno(), 4096) as mapped:
            mapped[:2] = b"ab"
        os.fsync(file.fileno())
    new.chmod(0o640)
    os.utime(new, ns=(1, 1_234_567_891))
    os.setxattr(new, "user.a", b"1\0002")
    (slow.path / "e").mkdir()
    os.link(new, slow.path / "e/second")
    new.unlink()
    (slow.path / "e").rename(slow.path / "f")
    (slow.path / "f/link").symlink_to("second")
    for root in (backing, slow.path):
        assert (root / "f/link").read_bytes() == (b"ab" + b"x" * 8).ljust(4096, b"\0")
        st = (root / "f/second").stat()
        assert (st.st_mode & 0o777, st.st_mtime_ns) == (0o640, 1_234_567_891)
        assert os.listxattr(root / "f/second") == ["user.a"]
        assert os.getxattr(root / "f/second", "user.a") == b"1\0002"
    assert slow.counters()["write_bytes"] >= 3_000_000


@pytest.mark.parametrize("behind_the_mount", [False, True])
def test_an_open_file_outlives_its_name(slow, backing, behind_the_mount):
    folder = (backing if behind_the_mount else slow.path) / "d"
    with (slow.path / "d/0").open("rb", buffering=0) as file:
        (folder / "1").rename(folder / "0")
        assert file.read() == bytes(8192)
        assert os.fstat(file.fileno()).st_nlink == 0
        assert (slow.path / "d/0").read_bytes() == b"\1" * 8192


def test_an_open_sees_changes_from_elsewhere(slow, backing):
    assert len((slow.path / "d/0").read_bytes()) == 8192
    (backing / "d/0").write_bytes(b"longer" * 5000)
    assert (slow.path / "d/0").read_bytes() == b"longer" * 5000
    (backing / "d/0").unlink()
    with pytest.raises(FileNotFoundError):
        (slow.path / "d/0").read_bytes()


def test_every_read_is_counted(slow):
    for _ in range(3):
        (slow.path / "d/0").read_bytes()
    counters = slow.counters()
    assert (counters["open"], counters["read_bytes"]) == (3, 3 * 8192)
    assert slow.trace().count(("open", "d/0")) == 3
    slow.reset()
    assert slow.counters()["calls"] == 0


def test_a_failure_hits_only_its_path_and_only_so_often(slow):
    slow.fail("open", errno.EIO, "d/1", times=1)
    slow.fail("*", errno.ENOSPC, slow.path / "full")
    assert (slow.path / "d/0").read_bytes()
    with pytest.raises(OSError, match="Input/output"):
        (slow.path / "d/1").read_bytes()
    assert (slow.path / "d/1").read_bytes()
    with pytest.raises(OSError, match="No space"):
        (slow.path / "full").mkdir()
    slow.heal()
    (slow.path / "full").mkdir()
    with pytest.raises(ValueError, match="no operation 'stat'"):
        slow.fail("stat", errno.EIO)


def test_lookups_in_one_folder_overlap(slow):
    (slow.path / "d").stat()
    slow.hold("lookup", "d")
    with ThreadPoolExecutor(8) as pool:
        sizes = pool.map(os.path.getsize, [slow.path / "d" / str(n) for n in range(8)])
        slow.wait_held(8)
        slow.release()
        assert list(sizes) == [8192] * 8
    assert slow.counters()["peak_concurrency"] == 8


@pytest.mark.parametrize(("after", "expected"), [(False, b"n"), (True, b"\0")])
def test_a_read_is_held_before_or_after_it_takes_effect(slow, backing, after, expected):
    slow.hold("read", "d/0", after=after)
    with ThreadPoolExecutor(1) as pool:
        content = pool.submit((slow.path / "d/0").read_bytes)
        assert slow.wait_held() == [("read", "d/0")]
        (backing / "d/0").write_bytes(b"n" * 8192)
        slow.release()
        assert content.result() == expected * 8192


def test_a_held_caller_can_be_killed(slow):
    slow.hold("open")
    with subprocess.Popen(["cat", slow.path / "d/0"]) as reader:
        slow.wait_held()
        reader.kill()
        assert reader.wait(10) == -signal.SIGKILL


def test_a_remount_ends_old_descriptors(slow):
    fd = os.open(slow.path / "d", os.O_PATH)
    slow.unmount()
    assert os.listdir(slow.path) == []
    slow.remount()
    with pytest.raises(OSError, match="not connected"):
        os.stat("0", dir_fd=fd)
    os.close(fd)
    assert (slow.path / "d/2").read_bytes() == b"\2" * 8192


def test_the_command_serves_until_interrupted(backing, tmp_path):
    command = [sys.executable, "-m", "tools.slow_origin", backing, tmp_path / "slow", "--disk"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, cwd=CHECKOUT, stdout=pipe, stderr=pipe) as process:
        process.stderr.readline()
        content = (tmp_path / "slow/d/3").read_bytes()
        process.terminate()
        assert json.load(process.stdout)["read_bytes"] == len(content) == 8192
    assert not os.path.ismount(tmp_path / "slow")


def test_calls_share_the_link_but_not_the_latency():
    network = Network(latency_s=0.5, bytes_per_s=1000)
    assert [network.due(0, size) for size in (0, 1000, 1000, 0)] == [0.5, 1.5, 2.5, 0.5]


def test_the_arm_seeks_unless_files_come_in_inode_order(backing):
    inodes = sorted(path.stat().st_ino for path in (backing / "d").iterdir())

    def finish(order):
        disk = Disk(str(backing))
        return [disk.transfer(0, inode, 0, 8192, writing=False) for inode in order][-1]

    assert finish(inodes) == pytest.approx(8 * 8192 / DISK_BYTES_PER_S)
    assert finish(inodes[::-1]) > 7 * HALF_ROTATION_S


def test_the_disk_reads_metadata_once(backing):
    disk = Disk(str(backing))
    assert disk.metadata(0, 7, listing=False) > HALF_ROTATION_S
    assert disk.metadata(0, 8, listing=False) == 0


# /dev/fuse may be closed to users, so this runs in a mount namespace with a device node of its own.
# It gives up root after the imports, since the interpreter may lie where only root can read.
AS_A_USER = """
import os, subprocess, threading
from multiprocessing import Pipe
from tools.slow_origin.models import Network
from tools.slow_origin.server import Server

subprocess.run("mount -t tmpfs none /mnt && mknod -m 666 /mnt/fuse c 10 229 && "
               "mount --bind /mnt/fuse /dev/fuse", shell=True, check=True)
os.chdir("/mnt")
os.setgid(65534)
os.setuid(65534)
os.mkdir("backing")
os.mkdir("slow")
server = Server("/mnt/backing", "/mnt/slow", Network(0, None), False, 1.0, False)
ours, theirs = Pipe()
threading.Thread(target=server.serve, args=[theirs], daemon=True).start()
subprocess.run("echo through > slow/a && cat backing/a", shell=True, check=True)
ours.send(("unmount", ()))
ours.recv()
print(os.listdir("slow"))
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="without root, every other test here shows this")
def test_a_user_mounts_through_fusermount():
    command = ["unshare", "--mount", sys.executable, "-c", AS_A_USER]
    assert subprocess.check_output(command, cwd=CHECKOUT, timeout=30) == b"through\n[]\n"


@pytest.fixture
def quirky(backing, tmp_path):
    with contextlib.ExitStack() as stack:
        yield (
            lambda quirk, timeout_s=0: (
                stack.enter_context(
                    SlowOrigin(
                        backing, tmp_path / quirk, 0, attr_timeout_s=timeout_s, quirks=[quirk]
                    )
                ).path
            )
        )


def ask_the_server(path):
    subprocess.run(["stat", "--cached=never", path], check=True, capture_output=True)


def test_remembered_attributes_answer_stat_but_not_open_or_a_forced_statx(quirky, backing):
    file = quirky("name_cache", 60) / "d/0"
    for size, revalidate in (1, ask_the_server), (2, lambda path: path.open().close()):
        before = file.stat().st_size
        os.truncate(backing / "d/0", size)
        assert file.stat().st_size == before
        revalidate(file)
        assert file.stat().st_size == size


@pytest.mark.parametrize("revalidate", [ask_the_server, os.listdir])
def test_names_are_remembered_until_their_folder_is_seen_to_change(quirky, backing, revalidate):
    folder = quirky("name_cache", 60) / "d"
    assert ((folder / "0").exists(), (folder / "new").exists()) == (True, False)
    time.sleep(0.02)
    (backing / "d/0").rename(backing / "d/new")
    assert ((folder / "0").exists(), (folder / "new").exists()) == (True, False)
    revalidate(folder)
    assert ((folder / "0").exists(), (folder / "new").exists()) == (False, True)


def test_subvolumes_repeat_inode_numbers(quirky, backing):
    root = quirky("subvolumes")
    for name in "a.subvolume", "b.subvolume":
        (backing / name).mkdir()
        (backing / name / "f").write_text(name)
        assert [entry.inode() for entry in os.scandir(root / name)] == [257]
        assert (root / name / "f").read_text() == name
    assert os.path.samefile(root / "a.subvolume/f", root / "b.subvolume/f")


def test_unknown_types(quirky):
    listing = os.open(quirky("unknown_types") / "d", os.O_RDONLY)
    record = ctypes.create_string_buffer(4096)
    assert ctypes.CDLL(None).getdents64(listing, record, len(record)) > 0
    os.close(listing)
    assert record.raw[18] == 0  # the d_type of "."


def test_root_squash(quirky, backing):
    root = quirky("root_squash")
    (backing / "d/0").chmod(0o600)
    (backing / "d").chmod(0o777)
    with pytest.raises(PermissionError):
        (root / "d/0").read_bytes()
    (root / "d/new").touch()
    assert (backing / "d/new").stat().st_uid == 65534


def test_late_mtime(quirky):
    file = quirky("late_mtime") / "new"
    with file.open("wb", 0) as writer:
        writer.write(b"x")
        times = {os.fstat(writer.fileno()).st_mtime_ns}
    for pause_s in 0.1, 1.1:
        time.sleep(pause_s)
        times.add(file.stat().st_mtime_ns)
    assert len(times) == 3


def test_ignore_case(quirky, backing):
    root = quirky("ignore_case")
    (root / "D/Labels.txt").write_text("old")
    (root / "d/temporary").write_text("new")
    (root / "d/TEMPORARY").rename(root / "d/LABELS.TXT")
    assert (root / "d/labels.txt").read_text() == (backing / "d/Labels.txt").read_text() == "new"


def test_no_ctime(quirky):
    file = quirky("no_ctime") / "d/0"
    os.utime(file, ns=(1, 10**18 + 5))
    assert os.stat(file).st_ctime_ns == 10**18 + 5


def test_busy_files(quirky):
    folder = quirky("busy_files") / "d"
    with open(folder / "0"):
        for source, target in (folder / "1", folder / "0"), (folder, folder.with_name("e")):
            with pytest.raises(PermissionError):
                source.rename(target)
    (folder / "1").rename(folder / "0")


def test_uploads_need_o_trunc_and_end_at_their_own_processs_close(quirky):
    file = quirky("uploads") / "d/0"
    with pytest.raises(PermissionError):
        os.open(file, os.O_WRONLY)
    with file.open("wb", 0) as writer:
        writer.write(b"a")
        subprocess.run(["true"], stdout=writer, check=True)
        writer.write(b"b")
        os.close(os.dup(writer.fileno()))
        with pytest.raises(OSError, match="Bad file descriptor"):
            writer.write(b"c")
    assert file.read_bytes() == b"ab"
