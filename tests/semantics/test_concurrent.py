"""Readers, a writer, the feeder and eviction, all at once on the same few files.

Every word of a file holds the number of the version that wrote it. A reader may overlap a write,
but must never see a word older than the last write that had returned when the read began.
"""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.semantics.effort import SCALE, SEED
from tests.semantics.sites import LOST_TO_A_RENAME, contents, opened, outcome

FILES, READERS, WRITES = 24, 3, 120


def content(number, version):
    return np.full(700 * (1 + number), version, np.uint64).tobytes()


@pytest.mark.parametrize("size", ["2M", "64M"])
def test_no_reader_sees_bytes_that_a_write_replaced(stressed, size):
    site = stressed(size)
    fast, names, finished = site.mount, list(map(str, range(FILES))), [1] * FILES
    for number, name in enumerate(names):
        site.put(name, content(number, 1))

    def write():
        rng = random.Random(SEED)
        for version in range(2, WRITES * SCALE):
            number, how = rng.randrange(FILES), rng.choice(["in place", "rename", "chmod", "link"])
            path = fast / names[number]
            if how == "in place":
                with opened(path, rng.choice([os.O_WRONLY, os.O_RDWR])) as fd:
                    os.write(fd, content(number, version))
                    finished[number] = version
            elif how == "rename":
                (fast / "tmp").write_bytes(content(number, version))
                os.rename(fast / "tmp", path)
                finished[number] = version
            elif how == "chmod":
                os.chmod(path, rng.choice([0o600, 0o644]))
            else:
                os.link(path, fast / "link")
                os.unlink(fast / "link")

    def read(name, forget):
        with open(fast / name, "rb", 0) as file:
            if forget:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            return file.read()

    def read_epoch(forget=False):
        for number, name in enumerate(names):
            oldest = finished[number]
            seen = outcome(read, name, forget)
            if seen == LOST_TO_A_RENAME and site.engine == "fusepy":
                continue
            assert isinstance(seen, bytes), seen
            words = np.frombuffer(seen, np.uint64)
            assert words.nbytes == len(content(number, 0))
            assert words.min() >= oldest

    def warm_and_evict():
        site.warm(names * 4)
        read_epoch()
        site.command("evict", *names[::3])
        read_epoch(forget=True)

    def while_writing(step):
        while not writer.done():
            step()

    with ThreadPoolExecutor(READERS + 2) as pool:
        writer = pool.submit(write)
        steps = [warm_and_evict, *[read_epoch] * READERS]
        for job in [writer, *[pool.submit(while_writing, step) for step in steps]]:
            job.result()
    assert contents(fast.path) == contents(site.data)
    assert [site.read(name) for name in names] == list(map(content, range(FILES), finished))
