"""Signals and changes that are meant for others must not disturb the mount or its clients."""

import errno
import os
import signal
import subprocess
import sys
import time

from tests.harness import eventually, is_running, make_files

SYNC_UNDER_A_HANDLER = """
import ctypes, os, signal, sys
signal.signal(signal.SIGUSR1, lambda *_: None)
fd = os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT)
os.write(fd, b"weights")
libc = ctypes.CDLL(None, use_errno=True)  # os.fsync would hide EINTR by trying again
sys.exit(libc.fsync(fd) and ctypes.get_errno())
"""


def test_a_schedulers_warning_signals_leave_the_mount_alone(data, mount, engine):
    files, fast = make_files(data, 4, 1000), mount(data, "--engine", engine)
    for pid in fast.pids:
        os.kill(pid, signal.SIGUSR1)
        os.kill(pid, signal.SIGUSR2)
    assert fast.warm(files)["fetched"] == 4
    assert {name: fast.read(name) for name in files} == files
    assert all(map(is_running, fast.pids))


def test_a_signal_does_not_cost_a_slow_fsync_the_origins_verdict(slow, mount):
    fast = mount(slow.path)
    slow.hold("fsync")
    with subprocess.Popen([sys.executable, "-c", SYNC_UNDER_A_HANDLER, fast / "last.pt"]) as writer:
        try:
            slow.wait_held()
            writer.send_signal(signal.SIGUSR1)
            time.sleep(1.5)  # longer than a read would be left waiting
            slow.fail("fsync", errno.ENOSPC)
        finally:
            slow.release()
        assert writer.wait(10) == errno.ENOSPC


def test_a_working_folder_keeps_its_path_when_its_mode_changes_at_the_origin(data, mount):
    (data / "run").mkdir()
    fast = mount(data)
    folder = os.open(fast / "run", os.O_RDONLY)
    try:
        (data / "run").chmod(0o775)
        eventually(lambda: os.fstat(folder).st_mode & 0o777 == 0o775)
        assert os.readlink(f"/proc/self/fd/{folder}") == str(fast / "run")
    finally:
        os.close(folder)
