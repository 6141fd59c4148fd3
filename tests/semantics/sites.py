"""A test's own folder on a mount that it shares with others, and quick ways to command it."""

import contextlib
import errno
import os
import random
import stat
from dataclasses import dataclass
from pathlib import Path

import pytest

from cachefs.channel import Channel, pack_paths
from tests.harness import Mount
from tools.slow_origin import SlowOrigin

BLOCK = 4096
SMALL_BLOCKS = "--block-size", "4k"
# What libfuse 2 answers, by itself, if a name is replaced between its lookup and its open.
LOST_TO_A_RENAME = "errno", errno.ENOENT
PROMISED_S = 2  # for a change made on this machine, a new name, or a listing
ON_SERVERS = "CACHEFS_TEST_SERVERS" in os.environ  # in a guest; see conftest.py
SETTLING_S = 3 * PROMISED_S * ON_SERVERS  # a server goes on changing a file after its close
SLOWDOWN = int(os.environ.get("CACHEFS_TEST_SLOWDOWN", "1"))  # of an emulated machine


@dataclass
class Site:
    """`fast` shows `data`. Behind a `slow` origin, a change to `data` comes from elsewhere."""

    data: Path
    fast: Path
    mount: Mount | None = None  # None: `fast` is `data` itself, which proves the test
    slow: SlowOrigin | None = None
    engine: str = "plain"

    def relative(self, name=""):
        return os.path.relpath(self.fast / name, self.mount.path)

    def put(self, name, content):
        (self.data / name).parent.mkdir(parents=True, exist_ok=True)
        (self.data / name).write_bytes(content)
        return content

    def read(self, name):
        return (self.fast / name).read_bytes()

    def read_from_daemon(self, name):
        """Read past the kernel's page cache."""
        self.mount.forget_pages([self.relative(name)])
        return self.read(name)

    def origin_bytes(self):
        return self.mount.status()["origin_bytes"]

    def command(self, command, *names):
        """`refresh` or `evict`, without the cost of starting the command line."""
        with Channel(str(self.mount.path)) as channel:
            job = channel.call(command, self._paths(names or [""]))
            while not job["done"]:
                job = channel.call("job")
        return job

    def warm(self, names):
        with Channel(str(self.mount.path)) as channel:
            plan = channel.call("plan.open", name="test")["plan"]
            channel.call("plan.add", self._paths(names), plan=plan)
            channel.call("plan.seal", plan=plan)
            while not (progress := channel.call("plan.progress", plan=plan))["done"]:
                pass
        return progress

    def _paths(self, names):
        return pack_paths(os.fsencode(self.relative(name)) for name in names)


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


@contextlib.contextmanager
def opened(path, flags=os.O_RDONLY, mode=0o644):
    fd = os.open(path, flags, mode)
    try:
        yield fd
    finally:
        os.close(fd)


@contextlib.contextmanager
def fails_with(code):
    with pytest.raises(OSError) as caught:
        yield
    assert caught.value.errno == code, caught.value


def outcome(call, *arguments):
    """The result, or the errno, so that two folders can be compared whichever it is."""
    try:
        return call(*arguments)
    except OSError as error:
        return "errno", error.errno


def attributes(path):
    """All that `lstat` must show as the origin does."""
    s = os.lstat(path)
    times = s.st_mtime_ns, s.st_ctime_ns
    return s.st_ino, s.st_mode, s.st_nlink, s.st_uid, s.st_gid, s.st_size, s.st_rdev, times


def contents(root):
    """A tree's names, modes, link counts and bytes: what equal operations make equal."""
    tree = {}
    for name in os.listdir(root):
        path = root / name
        s = path.lstat()
        if stat.S_ISDIR(s.st_mode):
            held = contents(path)
        else:
            held = s.st_size, os.readlink(path) if stat.S_ISLNK(s.st_mode) else path.read_bytes()
        tree[name] = s.st_mode, s.st_nlink, held
    return tree
