"""What these tests do to a mount, and how they watch it."""

import contextlib
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.harness import backdate, disk_usage, eventually

MIB = 1 << 20
FILE_BYTES = 110_000


def shuffled(names, seed):
    return random.Random(seed).sample(list(names), len(names))


def total(files):
    return sum(map(len, files.values()))


def read_all(fast, files, order=None, readers=4, pause_s=0):
    """Readers take turns through `order`, check every byte, and leave no page in RAM."""
    order = list(files if order is None else order)

    def read(names):
        for name in names:
            with open(fast / name, "rb", 0) as file:
                assert file.readall() == files[name], name
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            time.sleep(pause_s)

    with ThreadPoolExecutor(readers) as pool:
        list(pool.map(read, (order[reader::readers] for reader in range(readers))))


def read_at_leisure(fast, files, order, batch=4):
    """A loader that needs less than the origin gives: each batch waits for the look-ahead."""
    for start in range(0, len(order), batch):
        wanted = min(batch, len(order) - start)
        eventually(lambda w=wanted: any(plan["stored_ahead"] >= w for plan in live_plans(fast)))
        for name in order[start : start + batch]:
            assert fast.read(name) == files[name]


def live_plans(fast):
    """The plans being read, or else the next in line."""
    plans = fast.status()["plans"]
    following = [plan for plan in plans if plan["state"] == "following"]
    return following or [plan for plan in plans if plan["state"] == "waiting"][:1]


def fetched(slow):
    """Origin bytes since the last call."""
    count = slow.counters()["read_bytes"]
    slow.reset()
    return count


def until_quiet(slow, quiet_s=0.3):
    """Wait for a moment in which the origin hears nothing."""

    def is_quiet():
        calls = slow.counters()["calls"]
        time.sleep(quiet_s)
        return slow.counters()["calls"] == calls

    eventually(is_quiet)


@contextlib.contextmanager
def du_within(fast, limit_bytes):
    """Samples `du` all through the block, and requires that the cache was put to use."""
    samples, done = [], threading.Event()

    def sample():
        while not done.wait(0.002):
            samples.append(disk_usage(fast.cache))

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield
        eventually(lambda: max(samples, default=0) > 0.8 * limit_bytes)  # storing lags reading
    finally:
        done.set()
        thread.join()
    assert max(samples) <= 1.05 * limit_bytes, max(samples) / limit_bytes


def make_large(path, size, seed=0):
    """Every MiB differs, and none compresses."""
    noise = random.Random(seed).randbytes(2 * MIB)
    content = b"".join(noise[n * 997 :][:MIB] for n in range(-(-size // MIB)))[:size]
    path.write_bytes(content)
    backdate(path)
    return content
