"""An open file, and all that the kernel ties to it, outlives a change at the origin."""

import errno
import fcntl
import functools
import itertools
import mmap
import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness import cachefs
from tests.origins.servers import NFS, REMOTE, SHARES, SMB, Exported, Sshfs, run
from tests.origins.sites import LARGE, SLACK_S, Child, on, which
from tests.semantics.sites import noise, opened, outcome

LINE = b"step and loss\n"
METADATA_CHANGES = {
    "chmod": lambda path: os.chmod(path, 0o700),
    "chown": lambda path: os.chown(path, 41001, 41001),
    "touch": os.utime,
    "setfattr": lambda path: os.setxattr(path, "user.checked", b"yes"),
    "ln": lambda path: os.link(path, f"{path}.link"),
}
FOLDER_CHANGES = {
    **{name: change for name, change in METADATA_CHANGES.items() if name != "ln"},
    "mkdir": lambda path: os.mkdir(path / "new"),
}


@pytest.fixture
def growing(site):
    """What "log" starts with. A line is appended to it at the origin every 20 ms."""
    start, stop = site.put("log", noise(LARGE)), threading.Event()

    def append():
        with open(site.data / "log", "ab", 0) as log:
            while not stop.wait(0.02):
                log.write(LINE)

    with ThreadPoolExecutor(1) as pool:
        appender = pool.submit(append)
        yield start
        stop.set()
    appender.result()


def is_lines(tail, site):
    """The kernel's NFS and SMB clients themselves may show zeros for what was just appended."""
    pairs = zip(tail, itertools.cycle(LINE))
    return all(a == b or (a == 0 and isinstance(site.server, Exported)) for a, b in pairs)


@on("local", *SHARES, "sshfs", proved=True)
def test_a_growing_file_can_be_read(site, growing):
    for _ in range(5):
        seen = site.read("log")
        assert seen.startswith(growing)
        assert is_lines(seen[LARGE:], site)
        time.sleep(0.03)


@on("local", *SHARES, heavy=["sshfs"])
def test_a_growing_file_is_followed_through_its_descriptors(site, growing):
    site.put("polled", b"")
    with opened(site.fast / "log") as log, opened(site.fast / "polled") as polled:
        site.overwrite("polled", LINE)
        wanted = os.stat(site.data / "log").st_size + 3 * len(LINE)
        site.soon(lambda: LARGE + len(os.pread(log, 1 << 16, LARGE)) >= wanted)  # by reads alone
        assert is_lines(os.pread(log, 1 << 16, LARGE), site)
        site.soon(lambda: os.fstat(polled).st_size == len(LINE))
        assert os.read(polled, 99) == LINE


@on("local", *SHARES)
def test_nothing_that_was_read_while_a_file_grew_spoils_what_is_stored(site):
    site.put("log", b"")
    with opened(site.fast / "log") as fd, open(site.data / "log", "ab", 0) as log:
        for _ in range(20):
            log.write(LINE)
            site.command("refresh", "log")
            log.write(LINE)
            os.pread(fd, 1 << 16, 0)
    site.notice()
    assert site.read_from_daemon("log") == LINE * 40


@on("local", "nfs4", proved=True)
def test_tail_f_shows_new_lines(site):
    site.put("log", b"first\n")
    command = ["timeout", str(3 * SLACK_S), "tail", "-f", "-s", "0.1", site.fast / "log"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as tail:
        try:
            assert tail.stdout.readline() == b"first\n"
            with open(site.data / "log", "ab") as log:
                log.write(LINE)
            assert tail.stdout.readline() == LINE
        finally:
            tail.terminate()


@on("local", *SHARES, engines=["direct"])
def test_a_folder_with_a_growing_file_is_warmed(site, growing):
    sample = site.put_old("sample", noise(5000))
    cachefs("warm", site.fast)
    with site.fetching_at_most(0):
        assert site.read("sample") == sample


@on(*SHARES)
def test_a_file_that_changed_while_it_was_open_is_stored_as_it_is_now(site):
    """Samba does not tell those who have a file open of a change made on the server itself."""
    old = site.put_old("f", noise(20_000))
    with open(site.origin / "f", "rb") as bystander, open(site.fast / "f", "rb") as reader:
        assert bystander.read() == reader.read() == old
        new = site.overwrite("f", noise(30_000, 1))
        site.notice()
        assert which(site.read("f"), new=new) == "new"
    assert which(site.read_from_daemon("f"), new=new) == "new"


# Not on sshfs, where nothing tells a change in place from a replacement.
@on("local", *NFS)
@pytest.mark.parametrize("noticed", [True, False], ids=["refreshed", "unaided"])
def test_an_open_file_follows_changes_in_place(site, noticed):
    sizes = {"same": 20_000, "longer": 30_000, "shorter": 100, "emptied": 0}
    files = {}
    for name in sizes:
        old = site.put(name, noise(20_000))
        files[name] = open(site.fast / name, "rb", 0)  # noqa: SIM115
        assert files[name].read() == old
    site.tick()
    new = {name: site.overwrite(name, noise(size, 1)) for name, size in sizes.items()}

    def behind():
        fds = {name: file.fileno() for name, file in files.items()}
        seen = {name: outcome(os.pread, fd, 1 << 16, 0) for name, fd in fds.items()}
        return [n for n in sizes if (seen[n], os.fstat(fds[n]).st_size) != (new[n], sizes[n])]

    try:
        site.notice() if noticed else site.soon(lambda: not behind())
        assert behind() == []
    finally:
        for file in files.values():
            file.close()


@on("local", *NFS, engines=["direct"])
def test_a_mapping_follows_a_change_in_place(site):
    site.put("f", noise(LARGE, 1))

    def job():
        with opened(site.fast / "f") as fd:
            mapping = mmap.mmap(fd, 0, prot=mmap.PROT_READ)
        mapping[0]
        new = site.overwrite("f", noise(LARGE, 2))
        site.notice()
        return which(mapping[:], new=new)

    assert Child(job).result() == "new"


@on("local", *SHARES, proved=True)
@pytest.mark.parametrize("noticed", [True, False], ids=["refreshed", "unaided"])
def test_a_partly_read_mapping_outlives_changes_of_metadata(site, noticed):
    changes = {**METADATA_CHANGES, "append": lambda path: path.open("ab", 0).write(LINE)}
    content = noise(LARGE)

    def job(name):
        with opened(site.fast / name) as fd:
            mapping = mmap.mmap(fd, 0, prot=mmap.PROT_READ)
        mapping.madvise(mmap.MADV_RANDOM)
        mapping[0]
        changes[name](site.data / name)
        if noticed and site.mount:
            site.command("refresh", name)
        return all(mapping[at : at + 9] == content[at : at + 9] for at in (LARGE - 9, 5 << 20, 0))

    for name in changes:
        site.put_old(name, content)
    assert {name: Child(job, name).result() for name in changes} == dict.fromkeys(changes, True)


@on("local", *NFS, proved=True)
def test_an_open_file_is_read_on_after_it_or_its_folder_is_renamed_at_the_origin(site):
    content = noise(LARGE)
    for name in "f", "d/f":
        site.put_old(name, content)
    with opened(site.fast / "f") as one, opened(site.fast / "d/f") as other:
        assert os.pread(one, 9, 0) == os.pread(other, 9, 0) == content[:9]
        for name in "f", "d":
            os.rename(site.data / name, site.data / f"{name}.moved")
        site.notice()
        assert os.pread(one, 9, LARGE - 9) == os.pread(other, 9, LARGE - 9) == content[-9:]


LOCKS = {
    "flock": lambda fd: fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB),
    "fcntl": lambda fd: fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB),
}


def is_locked(path, lock):
    """Whether another process is refused the lock."""
    flags = os.O_RDONLY if lock == "flock" else os.O_RDWR
    result = Child(lambda: LOCKS[lock](os.open(path, flags))).result()
    assert result in (None, ("errno", errno.EAGAIN), ("errno", errno.EACCES))
    return result is not None


@on("local", *SHARES, heavy=["sshfs"])
@pytest.mark.parametrize("lock", LOCKS)
def test_a_lock_outlives_changes_that_leave_it_the_same_file(site, lock):
    changes = {**METADATA_CHANGES, "write": lambda path: path.write_bytes(b"other bytes")}
    if isinstance(site.server, Sshfs):  # where that counts as a replacement
        del changes["write"]
    held = {}
    try:
        for name in changes:
            site.put_old(name, b"content")
            held[name] = os.open(site.fast / name, os.O_RDONLY if lock == "flock" else os.O_RDWR)
            LOCKS[lock](held[name])
        site.tick()
        for name, change in changes.items():
            change(site.data / name)
        site.notice()
        assert [name for name in changes if not is_locked(site.fast / name, lock)] == []
        for name, fd in held.items():
            assert os.path.samestat(os.fstat(fd), os.stat(site.fast / name))
            assert os.readlink(f"/proc/self/fd/{fd}") == str(site.fast / name)
    finally:
        for fd in held.values():
            os.close(fd)


@on("local", *NFS, engines=["direct"])
def test_a_lock_does_not_pass_to_the_file_that_takes_the_name(site):
    site.put("f", b"old")
    with opened(site.fast / "f") as fd:
        LOCKS["flock"](fd)
        site.replace("f", b"new")
        site.notice()
        assert not is_locked(site.fast / "f", "flock")


@on("local", *SHARES, proved=True, heavy=["sshfs"])
def test_a_working_folder_and_a_mount_below_it_outlive_changes_to_the_folder(site):
    (site.data / "a/b/scratch").mkdir(parents=True)
    scratch = site.fast / "a/b/scratch"
    run("mount", "-t", "tmpfs", "none", scratch)
    (scratch / "f").touch()

    def job():
        os.chdir(site.fast / "a/b")
        for change in FOLDER_CHANGES.values():
            for folder in "a", "a/b":
                change(site.data / folder)
            site.notice() if change is os.utime else time.sleep(0.05)
            os.listdir(site.fast / "a/b")
        site.notice()
        return os.getcwd(), os.listdir("scratch"), os.listdir(scratch)

    try:
        assert Child(job).result() == (str(site.fast / "a/b"), ["f"], ["f"])
    finally:
        subprocess.run(["umount", "--lazy", scratch], capture_output=True)


@on(*SMB, "rclone", "rclone-writes", "sshfs", "nfs3", "nfs4", proved=True)
def test_a_file_that_was_just_written_is_read_back(site):
    script = "for n in 1 2 3 4; do echo hello $n > f$((n / 3)); cat f$((n / 3)); done"
    shell = subprocess.run(["sh", "-c", script], cwd=site.fast, capture_output=True, text=True)
    assert (shell.stderr, shell.stdout) == ("", "".join(f"hello {n}\n" for n in range(1, 5)))


@on(*SMB, "nfs3", "nfs4", proved=True)
def test_a_file_that_was_just_closed_can_be_replaced_moved_and_removed(site):
    for step in range(5):
        (folder := site.fast / f"saving{step}").mkdir()
        for name in "new", "last":
            (folder / name).write_bytes(name.encode())
        os.replace(folder / "new", folder / "last")
        (folder / "lock").write_bytes(b"held")
        os.unlink(folder / "lock")
        assert os.listdir(folder) == ["last"]
        (folder / "state").write_bytes(b"state")
        os.rename(folder, site.fast / f"saved{step}")
        assert site.read(f"saved{step}/last") == b"new"


@on(*SMB, "nfs4")
@pytest.mark.parametrize("before", ["linked", "partly read"])
def test_a_checkpoint_that_no_program_has_open_can_be_replaced(site, before):
    site.put_old("last", noise(LARGE))
    site.put_old("new", b"new")
    assert sorted(os.listdir(site.fast)) == ["last", "new"]
    if site.slow:
        site.slow.set_bandwidth(50e6)  # so that fetching ahead outlasts the reader
    try:
        if before == "linked":
            os.link(site.fast / "last", site.fast / "best")
        else:
            with opened(site.fast / "last") as fd:
                os.read(fd, LARGE // 4)
        replace = functools.partial(os.replace, site.fast / "new", site.fast / "last")
        if (site.engine, before) == ("fusepy", "partly read"):
            site.soon(lambda: replace() is None)  # libfuse holds a close back during a rename
        else:
            replace()
    finally:
        if site.slow:
            site.slow.set_bandwidth(None)
    assert site.read("last") == b"new"


@on(*SMB, "rclone-writes")
def test_a_checkpoint_is_read_slowly_while_the_origin_still_moves_its_mtime(site):
    content = noise(LARGE)
    (site.fast / "checkpoint").write_bytes(content)
    with opened(site.fast / "checkpoint") as fd:
        for offset in range(0, LARGE, LARGE // 4):
            assert os.pread(fd, 9, offset) == content[offset : offset + 9]
            time.sleep(0.45)


@on(*REMOTE)
def test_a_file_that_was_removed_elsewhere_while_open_gives_its_bytes_or_an_error(site):
    content = site.put_old("f", noise(LARGE))
    with opened(site.fast / "f") as fd:
        assert os.pread(fd, 9, 0) == content[:9]
        os.unlink(site.data / "f")
        allowed = content[-9:], ("errno", errno.ESTALE), ("errno", errno.ENOENT)
        assert outcome(os.pread, fd, 9, LARGE - 9) in allowed


@on(*NFS, engines=["direct"])
def test_a_reader_that_opens_a_file_again_and_again_gets_whole_versions(site):
    def read_slowly():
        with open(site.fast / "f", "rb", 0) as file:
            return b"".join(time.sleep(0.01) or file.read(40_000) for _ in range(10))

    old, new = site.put("f", noise(400_000, 1)), noise(400_000, 2)
    assert [read_slowly() for _ in range(5)] == [old] * 5
    site.overwrite("f", new)
    deadline = time.monotonic() + 2 * SLACK_S
    while (seen := which(outcome(read_slowly), old=old, new=new)) != "new":
        assert seen in ("old", ("errno", errno.ESTALE)) and time.monotonic() < deadline


@on(*NFS)
@pytest.mark.parametrize("size", [400_000, LARGE], ids=["small", "large"])
def test_a_reader_that_came_after_a_change_gets_no_blend_for_an_earlier_ones_sake(site, size):
    old, new = site.put_old("f", noise(size, 1)), noise(size, 2)
    with opened(site.fast / "f") as early:
        assert os.pread(early, len(old), 0) == old
        site.tick()
        site.overwrite("f", new)
        site.tick()
        with opened(site.fast / "f") as late:
            assert os.pread(late, 9, 0) == old[:9]
            site.notice()
            assert outcome(os.pread, late, 9, len(old) - 9) in (old[-9:], ("errno", errno.ESTALE))
    assert which(site.read("f"), new=new) == "new"


@on(*NFS, engines=["direct"])
def test_a_large_file_that_is_read_without_a_pause_follows_a_change(site):
    old, new = site.put("f", noise(LARGE, 1)), noise(LARGE, 2)
    with opened(site.fast / "f") as fd:

        def head():
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
            return os.pread(fd, 9, 0)

        assert os.pread(fd, LARGE, 0) == old
        site.overwrite("f", new)
        site.soon(lambda: head() == new[:9])


@on(*NFS)
@pytest.mark.parametrize("size", [400_000, LARGE], ids=["cached", "partly cached"])
def test_an_open_file_follows_a_change_although_others_have_opened_it_since(site, size):
    old, new = site.put_old("f", noise(size, 1)), noise(size, 2)
    with opened(site.fast / "f") as early:
        assert os.pread(early, 400_000, 0) == old[:400_000]
        site.tick()
        site.overwrite("f", new)
        site.tick()
        assert which(site.read("f"), old=old, new=new) in ("old", "new")
        site.notice()
        assert os.pread(early, 9, 0) == new[:9]


@on("local", "nfs3", "nfs4", engines=["direct"])
def test_a_file_that_is_renamed_at_the_origin_keeps_its_lock_and_is_followed(site):
    site.put_old("f", b"one")
    with opened(site.fast / "f") as fd:
        LOCKS["flock"](fd)
        os.rename(site.data / "f", site.data / "g")
        site.notice()
        with open(site.data / "g", "ab") as file:
            file.write(b" two")
        assert is_locked(site.fast / "g", "flock")
        site.soon(lambda: os.pread(fd, 9, 0) == b"one two")


@on("local", *NFS, "sshfs", engines=["direct"])
def test_a_file_that_is_replaced_while_open_can_be_opened_again(site):
    """As by an open that looked the name up just before. The origin keeps it by a hidden name."""
    site.put_old("f", b"old")
    with opened(site.fast / "f") as fd:
        (site.fast / "tmp").write_bytes(b"newer")
        os.rename(site.fast / "tmp", site.fast / "f")
        with opened(f"/proc/self/fd/{fd}") as again:
            assert os.read(again, 100) == b"old"
        assert os.fstat(fd).st_nlink == 0
    assert site.read("f") == b"newer"
