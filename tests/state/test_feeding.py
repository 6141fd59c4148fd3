"""What the feeder and the companion do for a reader, seen from outside."""

import os
import random

from tests.harness import eventually, make_files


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


def test_the_companion_joins_a_lone_reader_and_leaves_when_it_stops(data, mount):
    files, fast = make_files(data, 20, 100), mount(data)
    companion, everywhere = fast.pids_of("server")[0], os.sched_getaffinity(0)
    own_cpu = {max(everywhere)}

    def has_joined():
        assert {name: fast.read(name) for name in files} == files
        idle = os.sched_getscheduler(companion) == os.SCHED_IDLE
        return idle and os.sched_getaffinity(companion) == own_cpu

    os.sched_setaffinity(0, own_cpu)
    try:
        eventually(has_joined, 60)
    finally:
        os.sched_setaffinity(0, everywhere)
    eventually(lambda: os.sched_getaffinity(companion) == everywhere)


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
