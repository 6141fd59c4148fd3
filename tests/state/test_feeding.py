"""What the feeder does for a reader, seen from outside."""

import os
import random

from cachefs import limits, linux
from tests.faults import sabotage
from tests.harness import eventually, make_files

MS_REMOUNT = 32


def read_at_the_feeders_pace(fast, files, order):
    for name in order[:4]:
        assert fast.read(name) == files[name]
    eventually(lambda: fast.status()["plans"][-1]["fed_ahead"] == len(order) - 4)
    for name in order[4:]:
        assert fast.read(name) == files[name]


def test_pages_that_are_still_in_ram_are_not_fed_again(data, mount):
    files, fast = make_files(data, 100, 10_000), mount(data)
    order = list(files)
    for epoch in range(2):
        random.Random(epoch).shuffle(order)
        fast.warm(order)
        read_at_the_feeders_pace(fast, files, order)
    status = fast.status()
    assert status["opens_by_tier"]["ram"] >= 2 * 96
    assert status["fed_bytes"] <= 104 * 10_000


def test_files_are_fed_again_after_the_kernel_has_dropped_their_inodes(data, mount):
    files, fast = make_files(data, 200, (1, 150_000), folders=2), mount(data)
    order = list(files)
    for epoch in range(3):
        random.Random(epoch).shuffle(order)
        fast.warm(order)
        linux.mount(b"", os.fsencode(fast.path), b"", MS_REMOUNT, b"")  # drops unused names
        before = fast.status()
        assert [fast.read(name) for name in order[:4]] == [files[name] for name in order[:4]]
        due = before["fed_bytes"] + sum(len(files[name]) for name in order[4:])
        eventually(lambda due=due: fast.status()["fed_bytes"] >= due)
        assert {name: fast.read(name) for name in order[4:]} == {n: files[n] for n in order[4:]}
        assert fast.status()["opens_by_tier"]["ram"] >= before["opens_by_tier"]["ram"] + 196


def test_the_lead_fits_the_memory_that_there_is(data, mount):
    share = 12e6 / limits.available_memory_bytes()
    files = make_files(data, 40, 1_000_000)
    fast = mount(data, command=sabotage.constant("lead's share of RAM", share))
    fast.warm(files)
    for name in list(files)[:20]:
        assert fast.read(name) == files[name]
        eventually(lambda: fast.status()["plans"][0]["fed_ahead"] >= 8)
        assert fast.status()["plans"][0]["fed_ahead"] <= 16


def test_an_open_file_is_not_fed(data, mount):
    """A store can wait, unkillably, for a page that the file's reader has locked."""
    files, fast = make_files(data, 100, 10_000), mount(data)
    order = list(files)
    fast.warm(order)
    with open(fast / order[50], "rb", 0) as held:
        fast.warm(order)
        assert [fast.read(name) for name in order[:4]] == [files[name] for name in order[:4]]
        eventually(lambda: fast.status()["plans"][-1]["fed_ahead"] >= 95)
        served = fast.status()["ssd_bytes"]
        assert held.read() == files[order[50]]
        assert fast.status()["ssd_bytes"] == served + 10_000


def test_feeding_leaves_listings_and_deleted_names_as_they_are(data, mount):
    files, fast = make_files(data, 300, (1, 200_000), folders=1), mount(data)
    order = random.Random(0).sample(list(files), 100)
    fast.warm(files)
    fast.warm(order)
    gone = sorted(set(files) - set(order))[:20]
    for name in gone:
        (fast / name).unlink()
    read_at_the_feeders_pace(fast, files, order)
    assert fast.status()["opens_by_tier"]["ram"] >= 96
    assert not any((fast / name).exists() for name in gone)
    assert os.listdir(fast / "c0") == os.listdir(data / "c0")
