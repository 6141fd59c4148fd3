"""What any program may expect of a filesystem. Each test runs on a plain folder first."""

import errno
import fcntl
import mmap
import os
import shutil
import socket
import sqlite3
import stat
import struct
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import lmdb
import numpy as np
import pytest

from cachefs import linux
from tests.harness import eventually
from tests.semantics.sites import (
    BLOCK,
    LOST_TO_A_RENAME,
    SETTLING_S,
    attributes,
    contents,
    fails_with,
    noise,
    opened,
    outcome,
)

CREATE = os.O_RDWR | os.O_CREAT
RENAME_NOREPLACE, PUNCH_HOLE = 1, 3


@pytest.fixture
def site(anywhere):
    """Whatever a test has done, the mount and the origin end up agreeing."""
    yield anywhere
    deadline = time.monotonic() + SETTLING_S
    while (found := list(differences(anywhere))) and time.monotonic() < deadline:
        time.sleep(0.3)
    assert found == []


def differences(site):
    for folder, _, files in os.walk(site.data):
        shown = site.fast / os.path.relpath(folder, site.data)
        for look, name in (os.listdir, "."), *((attributes, name) for name in [".", *files]):
            seen, right = outcome(look, shown / name), outcome(look, os.path.join(folder, name))
            if seen != right:
                yield shown / name, seen, right


def in_child(work):
    """Returns the exit code of a forked child: 0 if `work()` was true."""
    pid = os.fork()
    if not pid:
        try:
            os._exit(0 if work() else 1)
        finally:
            os._exit(2)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


# Reading


@pytest.mark.parametrize("size", [0, 1, BLOCK - 1, BLOCK, BLOCK + 1, 70 * BLOCK + 5])
def test_reads_at_any_offset(site, size):
    content = site.put("f", noise(size))
    with opened(site.fast / "f") as fd:
        for offset in size + 9, size, max(size - 3, 0), size // 2, 0:
            assert os.pread(fd, BLOCK + 7, offset) == content[offset : offset + BLOCK + 7]
        assert os.lseek(fd, 0, os.SEEK_END) == size
    assert site.read("f") == content


def test_direct_io(site):
    content, buffer = site.put("f", noise(4 * BLOCK)), mmap.mmap(-1, 2 * BLOCK)
    with opened(site.fast / "f", os.O_RDWR | os.O_DIRECT) as fd:
        assert os.preadv(fd, [buffer], BLOCK) == 2 * BLOCK
        os.pwritev(fd, [buffer], 0)
    assert site.read("f") == content[BLOCK : 3 * BLOCK] + content[2 * BLOCK :]


@pytest.mark.parametrize("mode", ["r", "c"])
def test_np_load_with_mmap_also_in_a_forked_child(site, mode):
    array = np.arange(50_000)
    np.save(site.data / "a.npy", array)
    mapped = np.load(site.fast / "a.npy", mmap_mode=mode)
    assert in_child(lambda: np.array_equal(mapped, array)) == 0
    assert np.array_equal(mapped, array)
    if mode == "c":
        mapped[:] = 0
        assert np.array_equal(np.load(site.fast / "a.npy"), array)


def test_a_program_runs(site):
    shutil.copy(shutil.which("echo"), site.fast / "echo")
    assert subprocess.check_output([site.fast / "echo", "hello"]) == b"hello\n"
    os.chmod(site.fast / "echo", 0o644)
    assert not os.access(site.fast / "echo", os.X_OK)


def test_errors(site):
    site.put("file", b"x")
    site.put("full/file", b"x")
    os.symlink("loop", site.data / "loop")
    for code, call, *names in [
        (errno.ENOENT, os.stat, "absent"),
        (errno.ENOENT, os.unlink, "absent"),
        (errno.ENOENT, os.mkdir, "absent/below"),
        (errno.ENOENT, os.rename, "absent", "other"),
        (errno.ENOTDIR, os.stat, "file/below"),
        (errno.ENOTDIR, os.rmdir, "file"),
        (errno.ENOTDIR, os.rename, "full", "file"),
        (errno.EISDIR, os.rename, "file", "full"),
        (errno.EEXIST, os.mkdir, "file"),
        (errno.EEXIST, os.link, "file", "full/file"),
        (errno.EEXIST, lambda path: os.open(path, CREATE | os.O_EXCL), "file"),
        (errno.ENOTEMPTY, os.rmdir, "full"),
        (errno.EINVAL, os.rename, "full", "full/inner"),
        (errno.EINVAL, os.readlink, "file"),
        (errno.ELOOP, os.stat, "loop"),
        (errno.ENAMETOOLONG, os.stat, "n" * 256),
        (errno.ENAMETOOLONG, os.mkdir, "n" * 256),
    ]:
        assert outcome(call, *(site.fast / name for name in names)) == ("errno", code), names


# Writing


def test_promise_3_the_origin_has_the_bytes_when_write_returns(site):
    expected = b""
    with opened(site.fast / "f", CREATE) as fd:
        for size in 1, BLOCK, 3 << 20:
            expected += (piece := noise(size, size))
            assert os.write(fd, piece) == size
            assert (site.data / "f").read_bytes() == expected
        os.fsync(fd)
        os.fdatasync(fd)
    with opened(site.fast) as folder:
        os.fsync(folder)


def test_promise_3_stores_to_a_shared_mapping_arrive_by_msync_or_munmap(site):
    content = bytearray(site.put("f", noise(5 * BLOCK)))
    assert site.read("f") == content
    with opened(site.fast / "f", os.O_RDWR) as fd:
        mapping = mmap.mmap(fd, 0)
    mapping[10:13] = content[10:13] = b"one"
    mapping.flush()
    assert (site.data / "f").read_bytes() == content
    mapping[-3:] = content[-3:] = b"two"
    mapping.close()
    assert (site.data / "f").read_bytes() == site.read("f") == content


def test_promise_4_a_change_through_the_mount_is_seen_at_once(site):
    content = site.put("f", noise(3 * BLOCK))
    with opened(site.fast / "f") as earlier:
        assert os.pread(earlier, 1 << 20, 0) == content
        for round_ in range(20):
            content = noise(3 * BLOCK + round_ % 3 * 1000, round_)
            (site.fast / "f").write_bytes(content)
            assert os.pread(earlier, 1 << 20, 0) == site.read("f") == content
            assert os.stat(site.fast / "f").st_size == len(content)


def test_one_byte_written_over_eight_with_o_trunc(site):
    site.put("f", b"12345678")
    assert site.read("f") == b"12345678"
    (site.fast / "f").write_bytes(b"x")
    assert site.read("f") == (site.data / "f").read_bytes() == b"x"


def test_truncate_cuts_and_pads(site):
    content = site.put("f", noise(3 * BLOCK))
    assert site.read("f") == content
    os.truncate(site.fast / "f", 10)
    with opened(site.fast / "f", os.O_WRONLY) as fd:
        os.ftruncate(fd, 2 * BLOCK)
        os.pwrite(fd, b"end", 4 * BLOCK)
    assert site.read("f") == content[:10].ljust(4 * BLOCK, b"\0") + b"end"


def test_appenders_lose_nothing(site):
    def append(number):
        with opened(site.fast / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND) as fd:
            for line in range(50):
                os.write(fd, b"%d %d\n" % (number, line))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(append, range(4)))
    expected = [b"%d %d" % (number, line) for number in range(4) for line in range(50)]
    assert sorted(site.read("log").splitlines()) == sorted(expected)


def test_o_append_can_be_switched_off(site):
    with opened(site.fast / "f", CREATE | os.O_APPEND) as fd:
        os.write(fd, b"abc")
        fcntl.fcntl(fd, fcntl.F_SETFL, 0)
        os.pwrite(fd, b"X", 0)
    assert (site.data / "f").read_bytes() == b"Xbc"


def test_fallocate_reserves_and_punches(site):
    content = site.put("f", noise(3 * BLOCK))
    assert site.read("f") == content
    with opened(site.fast / "f", os.O_RDWR) as fd:
        linux.fallocate(fd, 0, 0, 64 * BLOCK)
        linux.fallocate(fd, PUNCH_HOLE, BLOCK, BLOCK)
    expected = content[:BLOCK] + bytes(BLOCK) + content[2 * BLOCK :]
    assert site.read("f") == expected.ljust(64 * BLOCK, b"\0")
    assert os.stat(site.data / "f").st_blocks * 512 >= 63 * BLOCK


def test_forked_children_exit_with_the_parents_file_open(site):
    with opened(site.fast / "f", CREATE) as fd:
        for piece in b"a", b"b", b"c":
            os.write(fd, piece)
            assert in_child(lambda: True) == 0
    assert site.read("f") == b"abc"


def test_cp_of_a_0444_file(site):
    content = site.put("f", noise(9 * BLOCK))
    os.chmod(site.data / "f", 0o444)
    subprocess.run(["cp", "-p", site.fast / "f", site.fast / "g"], check=True)
    source, copy = os.stat(site.data / "f"), os.stat(site.data / "g")
    assert (copy.st_mode, copy.st_mtime_ns) == (source.st_mode, source.st_mtime_ns)
    assert site.read("g") == content


def test_creating_for_reading_only(site):
    with opened(site.fast / "lock", os.O_RDONLY | os.O_CREAT) as fd:
        (site.fast / "lock").write_bytes(b"pid")
        assert os.read(fd, 9) == b"pid"


# Names


def test_write_a_temporary_file_chmod_and_rename_it_over_while_open(site):
    old = site.put("model", noise(9 * BLOCK, 1))
    with opened(site.fast / "model") as reader, opened(site.fast / "tmp", CREATE, 0o600) as fd:
        os.write(fd, b"new")
        os.fchmod(fd, 0o644)
        os.rename(site.fast / "tmp", site.fast / "model")
        os.write(fd, b"er")
        assert contents(site.fast) == contents(site.data)
        assert contents(site.fast) == {"model": (0o100644, 1, (5, b"newer"))}
        assert os.pread(reader, 1 << 20, 0) == old


def test_a_file_that_keeps_being_replaced_can_always_be_read(site):
    versions = [bytes([number]) * (100 + number) for number in range(150)]
    site.put("state", versions[0])
    allowed = [*versions, LOST_TO_A_RENAME] if site.engine == "fusepy" else versions

    def replace():
        for version in versions:
            (site.fast / "tmp").write_bytes(version)
            os.rename(site.fast / "tmp", site.fast / "state")

    def poll():
        while not writer.done():
            assert outcome(site.read, "state") in allowed

    with ThreadPoolExecutor(4) as pool:
        writer = pool.submit(replace)
        for job in [writer, *(pool.submit(poll) for _ in range(3))]:
            job.result()


def test_hard_link_then_replace_then_symlink(site):
    old = site.put("last.pth", noise(2 * BLOCK))
    assert site.read("last.pth") == old
    os.link(site.fast / "last.pth", site.fast / "ep0.pth")
    assert os.stat(site.fast / "last.pth").st_nlink == 2
    (site.fast / "tmp").write_bytes(b"new")
    os.replace(site.fast / "tmp", site.fast / "last.pth")
    os.symlink("ep0.pth", site.fast / "best.pth")
    assert [site.read(name) for name in ("ep0.pth", "best.pth", "last.pth")] == [old, old, b"new"]


def test_a_write_shows_under_every_link(site):
    site.put("a", b"old")
    os.link(site.data / "a", site.data / "b")
    assert site.read("a") == site.read("b") == b"old"
    (site.fast / "a").write_bytes(b"newer")
    assert site.read("b") == b"newer"
    os.rename(site.fast / "a", site.fast / "b")  # two links of one file: both stay
    os.unlink(site.fast / "a")
    assert contents(site.fast) == {"b": (0o100644, 1, (5, b"newer"))}


def test_a_file_is_published_by_link_and_unlink_while_it_is_written(site):
    with opened(site.fast / "tmp", CREATE) as fd:
        os.write(fd, b"one")
        os.link(site.fast / "tmp", site.fast / "final")
        with opened(site.fast / "final") as reader:
            os.unlink(site.fast / "tmp")
            os.write(fd, b"two")
            assert os.read(reader, 9) == b"onetwo"


def test_rename_a_folder_with_cached_children(site):
    content = site.put("old/inner/f", noise(3 * BLOCK))
    unread = site.put("old/inner/g", noise(80 * BLOCK))
    assert site.read("old/inner/f") == content
    with opened(site.fast / "old/inner/g") as fd, opened(site.fast / "old/inner") as folder:
        os.rename(site.fast / "old", site.fast / "new")
        assert os.pread(fd, 1 << 20, 0) == unread
        assert sorted(os.listdir(folder)) == ["f", "g"]
    assert site.read("new/inner/f") == content
    assert not (site.fast / "old").exists()
    os.mkdir(site.fast / "old")
    assert not (site.fast / "old/inner/f").exists()
    os.rename(site.fast / "new", site.fast / "old")  # over an empty folder
    assert site.read("old/inner/f") == content


def test_rename_with_flags(site):
    site.put("a", b"file")
    site.put("b/inner", b"below")
    before = contents(site.fast)
    with opened(site.fast) as folder:
        with fails_with(errno.EEXIST):
            linux.rename(folder, b"a", folder, b"b", RENAME_NOREPLACE)
        result = outcome(linux.rename, folder, b"a", folder, b"b", linux.RENAME_EXCHANGE)
    if site.engine == "fusepy":
        assert (result, contents(site.fast)) == (("errno", errno.EINVAL), before)
    else:
        assert contents(site.fast) == {"a": before["b"], "b": before["a"]}


@pytest.mark.parametrize("links", [1, 2])
def test_an_unlinked_file_stays_readable(site, links):
    content = site.put("f", noise(80 * BLOCK))
    if links == 2:
        os.link(site.data / "f", site.data / "never looked up")
    with opened(site.fast / "f") as fd:
        os.unlink(site.fast / "f")
        assert not (site.fast / "f").exists()
        assert len(os.listdir(site.data)) == links - 1
        (site.fast / "f").write_bytes(b"another")
        assert os.pread(fd, 1 << 20, 0) == content
        if site.engine != "fusepy":
            assert os.fstat(fd).st_nlink == links - 1


def test_tempfile(site):
    with tempfile.TemporaryFile(dir=site.fast) as file:
        file.write(noise(5 * BLOCK))
        file.truncate(4 * BLOCK)
        file.seek(0)
        assert os.listdir(site.data) == []
        assert file.read() == noise(5 * BLOCK)[: 4 * BLOCK]
        if site.engine != "fusepy":
            os.fchmod(file.fileno(), 0o640)
            with open(f"/proc/self/fd/{file.fileno()}", "r+b") as again:
                again.truncate(3)
            with open(f"/proc/self/fd/{file.fileno()}", "rb") as again:
                assert again.read() == noise(5 * BLOCK)[:3]


def test_a_tree_is_copied_and_removed(site):
    for number in range(40):
        site.put(f"tree/{number % 3}/{number % 2}/{number}", noise(number * 500, number))
    shutil.copytree(site.fast / "tree", site.fast / "copy")
    assert contents(site.data / "copy") == contents(site.data / "tree")
    shutil.rmtree(site.fast / "tree")
    assert os.listdir(site.fast) == ["copy"]


def test_a_listing_survives_changes_while_it_is_read(site):
    names = {f"{number:0200}" for number in range(400)}
    for name in names:
        site.put(name, b"")
    seen = []
    with os.scandir(site.fast) as listing:
        for entry in listing:
            seen.append(entry.name)
            os.unlink(entry.path)
    assert sorted(seen) == sorted(names)


def test_fifos_and_sockets(site, monkeypatch):
    os.mkfifo(site.fast / "fifo")
    with opened(site.fast / "fifo", os.O_RDWR) as fd:
        os.write(fd, b"through")
        assert os.read(fd, 9) == b"through"
    os.unlink(site.fast / "fifo")
    monkeypatch.chdir(site.fast)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
    assert stat.S_ISSOCK(os.stat(site.data / "socket").st_mode)


# Attributes


def test_modes_owners_and_times_go_through(site):
    site.put("f", b"x")
    os.symlink("f", site.fast / "link")
    os.mkdir(site.fast / "folder")
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    tomorrow = (int(time.time()) + 86_400) * 10**9 + 7  # a check of the link would move a past one
    for number, name in enumerate(["f", "folder", "link"]):
        times = tomorrow + number, -86_400_000_000_123 - number
        os.chown(site.fast / name, owner[0], -1, follow_symlinks=False)
        os.chown(site.fast / name, -1, owner[1], follow_symlinks=False)
        os.utime(site.fast / name, ns=times, follow_symlinks=False)
        s = os.lstat(site.data / name)
        assert (s.st_uid, s.st_gid, s.st_atime_ns, s.st_mtime_ns) == (*owner, *times)
    os.chmod(site.fast / "link", 0o2750)
    assert os.stat(site.data / "f").st_mode == 0o102750
    subprocess.run(["touch", "-m", site.fast / "f"], check=True)
    s = os.stat(site.data / "f")
    assert (s.st_atime_ns, s.st_mtime_ns) == (tomorrow, s.st_ctime_ns)


def test_the_umask_applies_unless_there_is_a_default_acl(site):
    os.mkdir(site.fast / "team")
    subprocess.run(["setfacl", "-d", "-m", "g::rwx,o::-", site.data / "team"], check=True)
    script = "umask 077; touch f team/f; mkdir d team/d"
    subprocess.run(script, shell=True, cwd=site.fast, check=True)
    modes = [os.stat(site.data / name).st_mode & 0o777 for name in ("f", "d", "team/f", "team/d")]
    assert modes == [0o600, 0o700, 0o660, 0o770]


@pytest.mark.parametrize("name", ["f", "."])
def test_extended_attributes_go_through(site, name):
    site.put("f", b"x")
    path = site.fast / name
    assert os.listxattr(path) == []
    os.setxattr(path, "user.empty", b"")
    os.setxattr(path, "user.k", value := b"\0" + noise(1000))
    assert os.getxattr(path, "user.k") == os.getxattr(site.data / name, "user.k") == value
    assert os.getxattr(path, "user.empty") == b""
    with fails_with(errno.EEXIST):
        os.setxattr(path, "user.k", b"", os.XATTR_CREATE)
    os.removexattr(path, "user.k")
    with fails_with(errno.ENODATA):
        os.getxattr(path, "user.k")
    assert os.listxattr(path) == ["user.empty"]


def test_promise_5_the_mount_looks_like_the_origin(site):
    names = [os.fsdecode(name) for name in (b"\xff\xfe", b"new\nline", b"-dash", b"n" * 255)]
    for number, name in enumerate([*names, *map(str, range(60))]):
        site.put(name, noise(number))
    os.utime(site.data / "0", ns=(1, 1_234_567_890_123_456_789))
    os.chmod(site.data / "1", 0o4711)
    os.setxattr(site.data / "2", "user.label", b"cat")
    os.link(site.data / "3", site.data / "hard")
    os.symlink(b"../nowhere/\xff", site.data / "soft")
    os.mkdir(site.data / "folder")
    os.mkfifo(site.data / "fifo")

    def look(root):
        entries = list(os.scandir(root))
        kinds = [
            (e.name, e.inode(), e.is_symlink(), e.is_dir(follow_symlinks=False)) for e in entries
        ]
        return kinds, [attributes(entry.path) for entry in entries]

    assert look(site.fast) == look(site.fast) == look(site.data)
    assert [site.read(name) for name in names] == [noise(number) for number in range(4)]
    assert os.readlink(os.fsencode(site.fast / "soft")) == b"../nowhere/\xff"
    assert os.getxattr(site.fast / "2", "user.label") == b"cat"


def test_promise_5_a_listing_has_the_origins_types_and_dots(site):
    site.put("folder/file", b"")
    os.mkfifo(site.data / "fifo")
    os.symlink("fifo", site.data / "link")

    def records(root):
        with opened(root) as folder:
            data = linux.getdents(folder)
        while data:
            ino, _, length, kind = struct.unpack_from("QqHB", data)
            yield ino, kind, data[19:length].split(b"\0")[0]
            data = data[length:]

    assert list(records(site.fast)) == list(records(site.data))


def test_disk_usage_gives_the_origins_figures(site):
    shown, real = os.statvfs(site.fast), os.statvfs(site.data)
    assert (shown.f_bsize, shown.f_namemax) == (real.f_bsize, real.f_namemax)
    shown, real = shutil.disk_usage(site.fast), shutil.disk_usage(site.data)
    assert shown.total == real.total
    assert shown.free == pytest.approx(real.free, abs=2 << 30)  # others use that disk too


# Locks and databases


@pytest.mark.parametrize("lock", [fcntl.flock, fcntl.lockf])
def test_one_of_two_processes_wins_a_lock(site, lock):
    def try_lock():
        with opened(site.fast / "lock", os.O_RDWR) as fd:
            return outcome(lock, fd, fcntl.LOCK_EX | fcntl.LOCK_NB) is None

    with opened(site.fast / "lock", CREATE) as fd:
        lock(fd, fcntl.LOCK_EX)
        os.write(fd, b"mine")
        assert in_child(try_lock) == 1
    assert in_child(try_lock) == 0


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_sqlite_with_two_writers(site, journal):
    script = """if True:
        import sqlite3, sys
        database = sqlite3.connect(sys.argv[1], timeout=60, isolation_level=None)
        database.execute("pragma synchronous = off")
        for _ in range(25):
            database.execute("update counter set n = n + 1")
    """
    database = sqlite3.connect(site.fast / "db", isolation_level=None)
    database.execute(f"pragma journal_mode = {journal}")
    database.execute("create table counter as select 0 as n")
    command = [sys.executable, "-S", "-c", script, site.fast / "db"]
    assert [child.wait() for child in [subprocess.Popen(command) for _ in range(2)]] == [0, 0]
    assert database.execute("select n from counter").fetchall() == [(50,)]
    database.close()
    database = sqlite3.connect(f"file:{site.data}/db?immutable=1", uri=True)
    assert database.execute("select * from counter, pragma_integrity_check").fetchall() == [
        (50, "ok")
    ]
    database.close()
    eventually(lambda: not any(differences(site)))  # racing writers leave the folder's times behind


@pytest.mark.parametrize("writemap", [False, True])
def test_lmdb_is_written_and_then_read_only(site, writemap):
    items = {b"%04d" % number: noise(number * 50, number) for number in range(100)}
    path = str(site.fast / "db")
    with lmdb.open(path, map_size=4 << 20, writemap=writemap) as database:
        for key, value in items.items():
            with database.begin(write=True) as transaction:
                transaction.put(key, value)
    for root, lock in (site.fast, True), (site.data, False):
        database = lmdb.open(str(root / "db"), readonly=True, lock=lock)
        with database, database.begin() as reading:
            assert dict(reading.cursor()) == items
