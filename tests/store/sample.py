"""A tiny cache with one of everything. `python -m tests.store.sample` stores one of a new format.

A cache belongs to its origin's path, so all happens in a namespace that has /mnt to itself.
"""

import contextlib
import json
import os
import random
import time
from pathlib import Path

from cachefs.store.label import FORMAT
from tests.cli.namespace import namespace
from tests.harness import COMMAND

_NOISE = random.Random(0).randbytes(4096)
FILES = {
    "small": b"small\n",
    "empty": b"",
    "folder/not utf-8 \udcff": _NOISE[:300],
    "folder/compressed, two blocks": b"0123456789" * 20_000,
    "folder/plain, two pieces": bytes(40_000) + _NOISE + bytes(40_000),
}
# Since format 2: a file of which only parts are stored, and a second disk.
IN_PART = _NOISE * 100
PARTS = [slice(8192, 12288), slice(200 << 10, 208 << 10), slice(240 << 10, 244 << 10)]
EXTRA = ("--size", "64M", "--extra-cache", "/mnt/extra=64M")
MTIME_NS = 1_234_567_890_123_456_789


def archive(format_number):
    return Path(__file__).with_name(f"format-{format_number}.tar.gz")


class Sample:
    def __init__(self, space):
        self.space = space
        space.cover("/mnt")
        space.run("mkdir", "/mnt/origin")
        self.root = Path(f"/proc/{space.entry[1].partition('=')[2]}/root/mnt")

    def cachefs(self, *arguments):
        return self.space.run(*COMMAND, *arguments)

    @contextlib.contextmanager
    def mounted(self, *options):
        places = "/mnt/origin", "/mnt/fast", "--cache-dir", "/mnt/cache"
        self.cachefs("mount", *places, "--min-free", "0", *options)
        try:
            yield self.root / "fast"
        finally:
            self.cachefs("unmount", "/mnt/fast")

    def status(self):
        return json.loads(self.cachefs("status", "/mnt/fast", "--json"))


def read_parts(fast):
    with open(fast / "in part", "rb", 0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        for part in PARTS:
            assert os.pread(file.fileno(), part.stop - part.start, part.start) == IN_PART[part]


def write_sample(sample, target):
    origin = sample.root / "origin"
    (origin / "folder").mkdir()
    for name, content in FILES.items():
        (origin / name).write_bytes(content)
        (origin / name).chmod(0o640)
        os.utime(origin / name, ns=(0, MTIME_NS))
    (origin / "symlink").symlink_to("small")
    os.link(origin / "small", origin / "hard link")
    time.sleep(0.1)  # a listing is not kept until its folder's timestamps have settled
    with sample.mounted("--block-size", "128K", *EXTRA) as fast:
        sample.cachefs("warm", "/mnt/fast")
        (origin / "in part").write_bytes(IN_PART)  # in no plan, which would fetch the rest
        os.utime(origin / "in part", ns=(0, MTIME_NS))
        time.sleep(0.1)
        read_parts(fast)
        sample.cachefs("pin", "/mnt/fast/small")
        for path in fast.rglob("*"):
            path.lstat()
    sample.space.run("tar", "-czf", target, "-C", "/mnt", "--exclude=*.log", "cache", "extra")


if __name__ == "__main__":
    with namespace() as private:
        write_sample(Sample(private), archive(FORMAT))
