"""Epochs over more data than the cache holds."""

import contextlib
import errno
import os

import pytest

from tests.capacity.loads import (
    FILE_BYTES,
    MIB,
    fetched,
    live_plans,
    make_large,
    read_all,
    read_at_leisure,
    shuffled,
    total,
    until_quiet,
)
from tests.faults import sabotage
from tests.harness import cachefs, eventually, make_files

SIZE, FITTING = "24M", 24 * MIB // FILE_BYTES
COUNT = int(FITTING / 0.4)


@pytest.fixture
def files(data):
    return make_files(data, COUNT, FILE_BYTES)


@pytest.fixture
def fast(files, slow, mount):
    return mount(slow.path, "--size", SIZE)


def halves(files):
    return [{name: files[name] for name in list(files)[half::2]} for half in range(2)]


def read_without_origin(slow, file):
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    slow.fail("read", errno.EIO, os.path.basename(file.name))
    return file.readall()


@pytest.mark.parametrize(
    ("seeds", "engine"), [((0, 1, 2), "direct"), ((0, 0, 0), "fusepy")], ids=["shuffled", "fixed"]
)
def test_a_cache_of_40_percent_refetches_about_60(files, slow, mount, seeds, engine):
    fast = mount(slow.path, "--size", SIZE, "--engine", engine)
    for seed in seeds:
        fast.verify()  # waits for blocks on their way to the store, which would count as more cache
        slow.reset()
        read_all(fast, files, shuffled(files, seed))
    assert 0.6 < fetched(slow) / total(files) < 0.7


@pytest.mark.heavy
@pytest.mark.parametrize("planned", [False, True])
def test_ranking_a_slice_at_a_time_refetches_no_more(files, slow, mount, planned):
    command = sabotage.constant("blocks in a slice", FITTING // 4)
    fast = mount(slow.path, "--size", SIZE, command=command)
    for seed in range(3):
        fast.verify()
        slow.reset()
        if planned:
            fast.warm(shuffled(files, seed))
        read_all(fast, files, shuffled(files, seed))
    assert 0.58 < fetched(slow) / total(files) < 0.72


def test_the_cache_gives_way_to_another_dataset(files, slow, mount):
    fast = mount(slow.path, "--size", "12M")
    for dataset, epochs in zip(halves(files), (2, 3), strict=True):
        for epoch in range(epochs):
            slow.reset()
            read_all(fast, dataset, shuffled(dataset, epoch))
    assert fetched(slow) / total(dataset) < 0.72


def test_the_tail_of_a_long_list_does_not_push_out_its_head(files, slow, fast):
    order = shuffled(files, 0)
    report = fast.warm(order)
    assert 0.85 * FITTING < report["fetched"] <= FITTING
    assert report["fetched"] + report["deferred"] == COUNT
    assert fetched(slow) == report["fetched"] * FILE_BYTES
    assert live_plans(fast)[0]["stored_ahead"] == report["fetched"]
    assert fast.warm(order)["fetched"] <= 2


def test_look_ahead_rolls_through_epochs_and_across_their_boundaries(files, slow, fast):
    orders = [shuffled(files, epoch) for epoch in range(3)]
    fast.warm(orders[0])
    for epoch in range(2):
        slow.reset()
        assert fast.warm(orders[epoch + 1])["fetched"] < 0.05 * FITTING
        read_at_leisure(fast, files, orders[epoch])
    assert fetched(slow) / total(files) < 0.68
    assert fast.status()["opens_by_tier"]["origin"] == 0


@pytest.mark.parametrize(
    ("size", "epochs", "engine"),
    [(6 * MIB, 1, "direct"), (6 * MIB, 2, "fusepy"), (FILE_BYTES, 2, "direct")],
)
def test_an_open_file_stays_until_its_reader_has_had_it(data, slow, mount, size, epochs, engine):
    """Once it is open, the plans have no use for it, or none before every other file."""
    content, files = make_large(data / "shard", size), make_files(data, 30, MIB)
    fast = mount(slow.path, "--size", SIZE, "--engine", engine)
    read_all(fast, {"shard": content})
    for order in (["shard", *files], [*shuffled(files, 0), "shard"])[:epochs]:
        fast.warm(order)
    with open(fast / "shard", "rb", 0) as shard:
        read_at_leisure(fast, files, list(files), batch=1)
        until_quiet(slow)
        assert fast.status()["evicted_bytes"] > 6 * MIB
        assert read_without_origin(slow, shard) == content


def test_an_open_file_stays_in_a_second_pass_through_a_short_plan(data, slow, mount):
    shards = {"shard": make_large(data / "shard", 6 * MIB)}
    files = make_files(data, 30, MIB)
    fast = mount(slow.path, "--size", SIZE)
    fast.warm(shards)
    read_all(fast, shards, readers=1)
    with open(fast / "shard", "rb", 0) as shard:
        fast.warm(files)
        read_at_leisure(fast, files, list(files)[:8], batch=1)
        until_quiet(slow)
        assert fast.status()["evicted_bytes"] > 0
        assert read_without_origin(slow, shard) == shards["shard"]


@pytest.mark.parametrize(("planned", "reopened"), [(False, False), (True, False), (False, True)])
def test_files_that_stay_open_give_way_to_another_dataset(data, slow, mount, planned, reopened):
    shards = {f"shard{n}": make_large(data / f"shard{n}", 2 * MIB, n) for n in range(6)}
    files = make_files(data, 48, 128 << 10)
    fast = mount(slow.path, "--size", "13M")
    assert fast.warm(shards)["fetched"] == len(shards)
    with contextlib.ExitStack() as held:
        for name in shards:
            held.enter_context(open(fast / name, "rb", 0))
        for epoch in range(6):  # their claim lapses in the third or the fourth
            fast.verify()
            slow.reset()
            for name in shards if reopened else ():
                os.close(os.open(fast / name, os.O_RDONLY))
            if planned:
                fast.warm(shuffled(files, epoch))
                fast.warm(shuffled(files, epoch + 1))
            read_all(fast, files, shuffled(files, epoch), readers=1)
    assert fetched(slow) < 0.2 * total(files)


def test_the_next_list_is_fetched_before_its_reader_arrives(files, slow, fast):
    """Its head is in no part of this epoch, as when a machine reads one slice of each."""
    now, others = (list(half) for half in halves(files))
    fast.warm(now)
    fast.warm(others[:20] + shuffled(now, 1))
    read_at_leisure(fast, files, now)
    eventually(lambda: fast.status()["plans"][-1]["stored_ahead"] >= 8)
    assert fast.status()["plans"][-1]["state"] == "waiting"


def test_look_ahead_does_not_count_on_room_that_has_been_filled_since(files, slow, fast):
    order = shuffled(files, 0)
    short, long = order[:40], order[40:]
    fast.warm(short)
    cachefs("evict", fast.path)
    read_all(fast, files, short[:4], readers=1)  # the look-ahead finds the cache empty
    eventually(lambda: live_plans(fast)[0]["stored_ahead"] == 36)
    read_all(fast, files, short[4:], readers=1)
    fast.warm(long)
    slow.reset()
    read_all(fast, files, long[:4], readers=1)
    until_quiet(slow)
    assert fetched(slow) < 0.25 * FITTING * FILE_BYTES


def test_plans_survive_a_remount_with_their_place(files, slow, fast):
    order = shuffled(files, 0)
    fast.warm(order)
    read_at_leisure(fast, files, order[:100])
    fast.unmount()
    slow.reset()
    fast.mount()
    until_quiet(slow)
    assert fetched(slow) == 0
    assert [(plan["files"], plan["position"]) for plan in live_plans(fast)] == [(COUNT, 100)]
    read_at_leisure(fast, files, order[100:400])
    assert fast.status()["opens_by_tier"]["origin"] == 0


def test_lists_share_the_cache_whichever_came_first(files, fast):
    order = shuffled(files, 0)
    for rank in range(4):
        fast.warm(order[rank::4])
    heads = [plan["stored_ahead"] for plan in fast.status()["plans"]]
    assert min(heads) > 0.75 * FITTING / 4


def test_a_plan_that_nobody_reads_stops_costing_anything(files, slow, mount):
    fast = mount(slow.path, "--size", "12M")
    unread, read = halves(files)
    fast.warm(unread)
    slow.reset()
    until_quiet(slow)
    assert fetched(slow) == 0
    read_all(fast, read)
    eventually(lambda: fast.status()["plans"][0]["state"] == "dormant")
    for epoch in range(3):
        slow.reset()
        read_all(fast, read, shuffled(read, epoch))
    assert fetched(slow) / total(read) < 0.72


def test_the_plan_keeps_its_place_when_workers_open_twice_and_out_of_order(files, fast):
    order = shuffled(files, 0)
    fast.warm(order)
    for start in (0, 160):  # sixteen threads, each with a batch of ten
        batches = [order[first : first + 10] for first in range(start, start + 160, 10)]
        opens = [name for names in zip(*batches, strict=True) for name in 2 * names]
        read_all(fast, files, opens, readers=16)
    (plan,) = fast.status()["plans"]
    assert (plan["state"], plan["position"]) == ("following", 320)
    assert plan["accuracy"] > 0.8
