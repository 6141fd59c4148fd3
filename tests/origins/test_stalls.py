"""While the origin stalls: signals to those who wait, and readers of what is cached."""

import ctypes
import errno
import glob
import os
import signal
import threading
import time

from tests.origins.servers import SHARES
from tests.origins.sites import SLACK_S, Child, on
from tests.semantics.sites import noise, opened

libc = ctypes.CDLL(None, use_errno=True)


def once(result):
    """Python would call again after EINTR; most programs do not."""
    return result if result >= 0 else errno.errorcode[ctypes.get_errno()]


def cat(path):
    fd, buffer = once(libc.open(bytes(path), os.O_RDONLY)), ctypes.create_string_buffer(9)
    return fd if isinstance(fd, str) else (once(libc.read(fd, buffer, 9)), buffer.value)


CALLS = {
    "exists": (lambda folder: os.path.exists(folder / "f"), True),
    "glob": (lambda folder: len(glob.glob(f"{folder}/*")), 1),
    "walk": (lambda folder: [files for _, _, files in os.walk(folder)], [["f"]]),
    "cat": (lambda folder: cat(folder / "f"), (5, b"hello")),
    "mkdir": (lambda folder: once(libc.mkdir(bytes(folder / "new"), 0o755)), 0),
    "unlink": (lambda folder: once(libc.unlink(bytes(folder / "f"))), 0),
    "statvfs": (lambda folder: once(libc.statvfs(bytes(folder), (ctypes.c_char * 256)())), 0),
}


@on(*SHARES, heavy=["sshfs"])
def test_a_signal_that_does_not_kill_changes_no_result(site):
    signals = {"handled": [signal.SIGUSR1] * 2, "stopped": [signal.SIGSTOP, signal.SIGCONT]}
    folders = {(how, name): site.fast / f"{how}-{name}" for how in signals for name in CALLS}
    for folder in folders.values():
        site.put(f"{folder.name}/f", b"hello")
    assert all(folder.is_dir() for folder in folders.values())
    previous = signal.signal(signal.SIGUSR1, lambda *_: None)
    signal.siginterrupt(signal.SIGUSR1, False)  # SA_RESTART
    with site.server.stalled():
        children = {key: Child(CALLS[key[1]][0], folder) for key, folder in folders.items()}
        signal.signal(signal.SIGUSR1, previous)
        for step in 0, 1:
            time.sleep(0.2)
            for (how, _), child in children.items():
                os.kill(child.pid, signals[how][step])
        time.sleep(2.6)
    results = {key: child.result() for key, child in children.items()}
    assert results == {key: CALLS[key[1]][1] for key in children}


@on(*SHARES, engines=["direct"])
def test_a_fatal_signal_ends_the_wait_even_after_one_that_was_not(site):
    fatal = ["SIGKILL", "SIGTERM", "SIGINT"] * 2
    for number in range(len(fatal)):
        site.put(f"{number}/f", b"hello")
    folders = [site.fast / name for name in os.listdir(site.fast)]
    assert all(folder.is_dir() for folder in folders)
    with site.server.stalled():
        children = [Child(cat, folder / "f") for folder in folders]
        for number in signal.SIGSTOP, signal.SIGCONT:
            time.sleep(0.15)
            for child in children[:3]:
                os.kill(child.pid, number)
        time.sleep(0.15)
        for child, name in zip(children, fatal, strict=True):
            os.kill(child.pid, signal.Signals[name])
        assert [child.result(SLACK_S + 1) for child in children] == fatal
    assert site.read("0/f") == b"hello"


@on("like-nfs", "nfs4", own=True, engines=["direct"])
def test_a_pinned_file_is_read_at_once_while_256_readers_wait_for_the_origin(site):
    pinned = site.put_old("pinned", noise(1 << 20))
    site.command("pin", "pinned")
    names = [f"videos/{number}" for number in range(256)]
    for name in names:
        site.put(name, b"")
        os.truncate(site.data / name, 1 << 30)
        os.utime(site.data / name, (1e9, 1e9))
    started, stalled = os.pipe(), os.pipe()

    def read_on(fd):
        for offset in range(32 << 20, 48 << 20, 1 << 20):
            os.posix_fadvise(fd, offset, 1 << 20, os.POSIX_FADV_WILLNEED)  # as read-ahead does
        os.pread(fd, 1 << 20, 32 << 20)

    def read_all():
        fds = [os.open(site.fast / name, os.O_RDONLY) for name in names]
        os.write(started[1], b".")
        os.read(stalled[0], 1)
        for fd in fds:
            threading.Thread(target=read_on, args=[fd]).start()
        signal.pause()

    def read_pinned():
        with opened(site.fast / "pinned") as fd:
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
            return os.read(fd, 2 << 20) == pinned

    readers = Child(read_all)
    os.read(started[0], 1)
    with site.server.stalled():
        try:
            os.write(stalled[1], b".")
            time.sleep(1)
            assert Child(read_pinned).result() is True  # the origin answers only after this
        finally:
            os.kill(readers.pid, signal.SIGKILL)
            site.mount.abort()
    readers.result()
