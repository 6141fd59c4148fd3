"""Real mounts for tests, made through the command line as a user would, and always cleared."""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from cachefs import linux
from cachefs.channel import Channel, list_mounts

ENGINES = ["direct", "fusepy"]
COMMAND = [sys.executable, "-m", "cachefs"]
STUCK_AFTER_S = 100  # before pytest's own timeout, whose signal cannot free a stuck request

preloaded = None  # set by tests/conftest.py for the tests that may use it


def cachefs(*arguments, check=True, timeout=60, command=COMMAND, **options):
    is_plain = command is COMMAND and options.keys() <= {"input"} and "run" not in arguments
    if is_plain and preloaded and preloaded.is_current():
        result = preloaded.run(arguments, timeout, **options)
    else:
        result = subprocess.run(
            [*command, *map(os.fspath, arguments)],
            capture_output=True,
            text=True,
            errors="surrogateescape",
            timeout=timeout,
            **options,
        )
    assert "Traceback" not in result.stderr, result.stderr
    assert not check or result.returncode == 0, result.stderr
    return result


def patched(*statements):
    """The command, in an interpreter that has run these statements first."""
    assert "cachefs" not in "".join(statements), "use `sabotage`, which checks the product's names"
    start = "from cachefs.cli.main import main; main()"
    return [sys.executable, "-c", "; ".join([*statements, start])]


def backdate(path):
    """As a dataset is: old enough to be trusted for the whole ttl."""
    then_ns = time.time_ns() - 365 * 86400 * 10**9
    os.utime(path, ns=(then_ns, then_ns))


def make_files(root, count, size, folders=4, seed=0):
    """Incompressible files; `size` may be a (least, most) pair. Returns {relative path: bytes}."""
    rng, files = random.Random(seed), {}
    for number in range(count):
        name = f"c{number % folders}/{number:06}.bin"
        files[name] = rng.randbytes(rng.randint(*size) if isinstance(size, tuple) else size)
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_bytes(files[name])
        backdate(Path(root, name))
    for folder in {Path(root, name).parent for name in files} | {Path(root)}:
        backdate(folder)
    return files


def eventually(condition, timeout_s=10):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout_s} s"
        time.sleep(0.01)
    return value


def disk_usage(folder):
    total = 0
    for path in [Path(folder), *Path(folder).iterdir()]:
        with contextlib.suppress(FileNotFoundError):
            total += path.lstat().st_blocks * 512
    return total


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


class Mount:
    """`cachefs mount ORIGIN PATH --cache-dir CACHE *options`, as a context manager.

    Leaving it asserts that the daemon met no internal error and replaced no child, unless
    `expect_faults` is set. A mount that is still there after STUCK_AFTER_S is aborted.
    """

    def __init__(self, origin, path, cache, *options, command=COMMAND, stuck_after_s=STUCK_AFTER_S):
        self.origin, self.path, self.cache = Path(origin), Path(path), Path(cache)
        self.options, self.command = options, command
        self.expect_faults = False
        self.stuck_after_s = stuck_after_s
        self.pids = []
        self._watchdog = None

    def __enter__(self):
        return self.mount()

    def __exit__(self, *exception):
        try:
            if self.is_mounted() and not self.expect_faults and not any(exception):
                errors = self.status()["errors"]
                assert (errors["internal"], errors["restarts"]) == (0, 0), self.log()
        finally:
            self.abort()

    def __truediv__(self, name):
        return self.path / name

    def mount(self, *options):
        """Options, if any are given, replace the earlier ones."""
        self.options = options or self.options
        arguments = self.origin, self.path, "--cache-dir", self.cache, "--min-free", "0"
        result = cachefs("mount", *arguments, *self.options, "--json", command=self.command)
        self.pids = json.loads(result.stdout)["pids"]
        if self._watchdog:
            self._watchdog.cancel()
        self._watchdog = threading.Timer(self.stuck_after_s, self.abort)
        self._watchdog.daemon = True
        self._watchdog.start()
        return self

    def unmount(self):
        """The daemon lasts while another test's namespace has a copy of the mount."""
        cachefs("unmount", self.path)
        eventually(lambda: not any(map(is_running, self.pids[:1])), 60)

    def remount(self, *options):
        self.unmount()
        return self.mount(*options)

    def is_mounted(self):
        return any(mount.mountpoint == str(self.path) for mount in list_mounts())

    def abort(self):
        """Fail every request, detach, and end the daemon."""
        if self._watchdog:
            self._watchdog.cancel()
        if self.is_mounted():
            with contextlib.suppress(OSError):
                linux.unmount(os.fsencode(self.path), linux.MNT_FORCE | linux.MNT_DETACH)
        if self.pids and is_running(self.pids[0]):
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pids[0], signal.SIGKILL)
        self.pids = []

    def status(self):
        with Channel(str(self.path)) as channel:
            return channel.call("status")

    def pids_of(self, role):
        status = self.status()
        return [
            pid for pid, its in zip(status["pids"], status["roles"], strict=True) if its == role
        ]

    def warm(self, names, *options):
        """Warm a list of relative paths, and return the JSON report."""
        listed = "".join(f"{name}\n" for name in names)
        result = cachefs("warm", "-", "--mount", self.path, "--json", *options, input=listed)
        return json.loads(result.stdout)

    def verify(self):
        return json.loads(cachefs("verify", self.path, "--json").stdout)

    def read(self, name):
        return (self.path / name).read_bytes()

    def forget_pages(self, names):
        """Drop these files from the kernel's page cache, so that reads reach the daemon."""
        for name in names:
            with open(self.path / name, "rb", 0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def log(self):
        with contextlib.suppress(OSError):
            return (self.cache / "cachefs.log").read_text()
        return ""
