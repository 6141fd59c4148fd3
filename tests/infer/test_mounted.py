"""Loaders that were told nothing, on real mounts."""

import os
import random
import re
import signal
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import cachefs as package
from cachefs.cli import describe
from cachefs.infer.finder import Budget
from tests.capacity.loads import FILE_BYTES, total
from tests.faults.users import ALICE, BOB, as_user, public_folder
from tests.harness import Mount, cachefs, eventually, is_running, make_files
from tests.infer.readers import (
    PATIENCE_S,
    assert_found,
    inferred,
    plan_named,
    reaches,
    read,
    shuffled,
    walk,
    write,
)

NAMES = [f"train/{number // 100}/{number:03}.jpg" for number in range(400)]
BATCH = 8


class Files:
    def __init__(self, fast, names):
        self.paths = [fast / name for name in names]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return len(self.paths[index].read_bytes())


def train(fast, *loaders):
    """One epoch, each step as slow as the look-ahead needs. Returns the opens that waited."""

    def is_ready():
        plans = [plan for plan in inferred(fast) if plan["state"] in ("waiting", "following")]
        left = [(p["stored_ahead"], p["files"] - p["position"]) for p in plans if p["position"]]
        return bool(plans) and all(stored >= min(rest, BATCH) for stored, rest in left)

    before = fast.status()["opens_by_tier"]["origin"]
    for step, _ in enumerate(zip(*loaders, strict=True)):
        if step < len(loaders[0]) - 5:
            eventually(is_ready, PATIENCE_S)
    return fast.status()["opens_by_tier"]["origin"] - before


def followed(fast, words):
    plan = plan_named(fast, words)
    return plan["position"] == plan["files"] and plan["accuracy"] > 0.9


@pytest.fixture
def fast(data, mount):
    write(data, NAMES)
    fast = mount(data)
    fast.warm(NAMES)
    return fast


def test_the_three_plain_steps_fetch_ahead_of_two_ranks(data, slow, mount, engine):
    files = dict(sorted(make_files(data, 600, FILE_BYTES // 4).items()))
    fast = mount(slow.path, "--engine", engine, "--size", f"{total(files) * 0.6 // 1024:.0f}K")
    fast.warm(files)
    dataset = Files(fast, files)
    samplers = [DistributedSampler(dataset, 2, rank, seed=42) for rank in (0, 1)]
    loaders = [
        DataLoader(dataset, BATCH // 2, sampler=each, num_workers=1, prefetch_factor=2)
        for each in samplers
    ]
    waited = []
    for epoch in range(3):
        for sampler in samplers:
            sampler.set_epoch(epoch)
        waited.append(train(fast, *loaders))
    assert waited[0] <= 0.1 * len(files) and max(waited[1:]) <= 0.02 * len(files), waited
    words = cachefs("status", fast.path).stdout
    assert "inferred: DistributedSampler, seed 42, ranks 0, 1 of 2" in words
    assert "rank 1 of 2, epoch 3: waiting" in words


@pytest.mark.parametrize("workers", ["none", "new", "persistent"])
@pytest.mark.parametrize("seeding", ["manual_seed", "generator"])
def test_shuffle_true_is_found_in_each_epoch_and_then_foreseen(fast, seeding, workers):
    torch.manual_seed(42)
    torch.nn.Linear(30, 30)
    loader = DataLoader(
        Files(fast, NAMES),
        BATCH * 2,
        shuffle=True,
        generator=torch.Generator().manual_seed(42) if seeding == "generator" else None,
        num_workers=0 if workers == "none" else 2,
        persistent_workers=workers == "persistent",
    )
    for epoch in range(3):
        if epoch == 2:
            assert plan_named(fast, "epoch 2")["state"] == "waiting"
        for step, _ in enumerate(loader):
            if step == 1 and epoch < 2:
                plan_named(fast, f"seed 42, epoch {epoch + (epoch or seeding == 'generator')}")
        eventually(lambda epoch=epoch: followed(fast, f"epoch {epoch}"))
    assert seeding in fast.status()["inference"]["found"][0]


def test_a_script_that_reads_every_file_first_and_is_then_restarted(fast):
    read(fast, [*random.Random(0).sample(NAMES, len(NAMES)), *shuffled(NAMES, 5)[:64]])
    plan_named(fast, "seed 5, epoch 1")
    read(fast, shuffled(NAMES, 5)[64:] + shuffled(NAMES, 6)[:200])
    plan_named(fast, "seed 5, epoch 2")
    assert_found(fast, NAMES, seed=5)
    assert [plan["name"][-7:] for plan in inferred(fast)] == ["epoch 0", "epoch 1"]


def test_a_resumed_runs_seed_is_not_passed_off_as_the_scripts(fast):
    assert_found(fast, NAMES, seed=42 + 7)
    [line] = eventually(lambda: fast.status()["inference"]["found"], PATIENCE_S)
    assert "seed 49 (if resumed: its seed plus the epoch" in line
    another_reads = {**fast.status(), "look_ahead": "order differs"}
    assert ("", f"inferred earlier: {line}") in describe.rows(another_reads)


def test_batches_that_go_to_other_machines_are_not_fetched(data, mount):
    names = write(data, [f"{number:04}.jpg" for number in range(1536)])
    fast = mount(data)
    walk(fast.path)
    order = [name for place, name in enumerate(shuffled(names, 42)) if place // 16 % 4 == 1]
    read(fast, order[:32])
    eventually(lambda: len(inferred(fast)) == 2 == sum(p["files"] == 1536 for p in inferred(fast)))
    read(fast, order[32:200])
    eventually(lambda: plan_named(fast, "16 samples in every 64, epoch 1")["files"] == len(order))
    read(fast, order[200:])
    assert followed(fast, "16 samples in every 64, epoch 0")


def test_it_stays_silent_when_the_order_is_announced(fast):
    for epoch in range(2):
        order = shuffled(NAMES, epoch)
        package.announce(order, base=fast.path, group="train")
        for start in range(0, len(order), 50):
            read(fast, order[start : start + 50])
    read(fast, NAMES[:1] * 8)
    assert fast.status()["inference"] == {"state": "idle", "found": []} and not inferred(fast)


def test_a_foreseen_plan_gives_way_to_an_announced_one(fast):
    assert_found(fast, NAMES)
    plan_named(fast, "epoch 1")
    package.announce(shuffled(NAMES, 43)[1::2], base=fast.path, group="train")
    eventually(lambda: all(plan["state"] == "done" for plan in inferred(fast)))


def test_status_says_what_to_do_for_a_reader_that_is_not_found(data, mount):
    def advice(order, state):
        read(fast, order)
        reaches(fast, state)
        return cachefs("status", fast.path).stdout

    others = write(data, [name.replace("train", "other") for name in NAMES])
    write(data, NAMES)
    fast = mount(data)
    assert "nothing has been read yet" in cachefs("status", fast.path).stdout
    assert "`cachefs warm` that list" in advice(shuffled(others, 1)[:64], "no list")
    walk(fast / "train")
    assert "does not shuffle" in advice(NAMES, "not shuffled")
    assert "`cachefs hook install`" in advice(shuffled(NAMES, 1 << 31), "no match")
    assert not inferred(fast)


def test_status_after_a_planned_run_does_not_say_that_no_order_was_given(data, mount):
    fast = mount(data)
    order = write(data, NAMES)
    package.announce(order, base=fast.path, group="train")
    read(fast, order)
    cachefs("warm", "--cancel", "--mount", fast.path)
    words = cachefs("status", fast.path).stdout
    assert re.search("plans have ended; they predicted (99|100)% of its opens", words), words
    assert "hook" not in words


def children(pid):
    return [int(each) for each in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def test_off_starts_no_process(data, mount):
    write(data, NAMES)
    fast = mount(data, "--infer-order", "off")
    fast.warm(NAMES)
    read(fast, shuffled(NAMES, 42))
    assert fast.status()["inference"] == {"state": "off", "found": []}
    assert not children(*fast.pids_of("keeper"))


def test_the_search_takes_only_idle_time_holds_nothing_and_ends_with_the_mount(fast):
    assert_found(fast, NAMES)
    [starter] = children(*fast.pids_of("keeper"))
    [spare, finder] = children(starter)
    assert os.sched_getscheduler(finder) == os.SCHED_IDLE
    held = {os.readlink(fd).partition(":")[0] for fd in Path(f"/proc/{finder}/fd").iterdir()}
    assert held <= {"/dev/null", "socket", "pipe"}
    fast.unmount()
    eventually(lambda: not any(map(is_running, [starter, spare, finder])))


def test_a_killed_search_costs_the_mount_nothing(fast):
    assert_found(fast, NAMES)
    os.kill(children(*children(*fast.pids_of("keeper")))[-1], signal.SIGKILL)
    eventually(lambda: "pauses for a minute" in fast.log())
    assert all(fast.read(name) == name.encode() for name in NAMES)


def test_a_killed_starter_or_spare_is_replaced(fast):
    def spare_of(starter, dead):
        return eventually(lambda: next((pid for pid in children(starter) if pid != dead), None))

    [starter] = children(*fast.pids_of("keeper"))
    for _ in range(2):
        os.kill(spare := spare_of(starter, None), signal.SIGKILL)
        spare = spare_of(starter, spare)
        os.kill(starter, signal.SIGKILL)
        starter = spare
    assert_found(fast, NAMES)
    left = [starter, *children(starter)]
    fast.unmount()
    eventually(lambda: not any(map(is_running, left)))


def test_another_user_learns_nothing_of_a_readers_shuffle(tmp_path):
    with public_folder() as folder:
        write(folder / "data", NAMES)
        with Mount(folder / "data", folder / "fast", tmp_path / "cache", "--allow-other") as fast:
            fast.warm(NAMES)
            as_user(ALICE, read, fast, shuffled(NAMES, 1337)[:32])
            plan_named(fast, "seed 1337")
            as_user(ALICE, read, fast, shuffled(NAMES, 1337)[32:])
            eventually(lambda: as_user(ALICE, fast.status)["inference"]["found"])
            seen = as_user(BOB, fast.status)
            assert seen["inference"] == {"state": "idle", "found": []}
            assert "seed" not in str(seen) and "inferred" not in str(seen)


def test_searching_in_vain_is_paid_off_at_under_two_percent_of_a_core(monkeypatch):
    clock = {"monotonic": 0.0, "process_time": 0.0}
    for name in clock:
        monkeypatch.setattr(f"cachefs.infer.finder.time.{name}", lambda name=name: clock[name])
    budget = Budget()
    while clock["monotonic"] < 1000:
        clock["monotonic"] += 0.05
        clock["process_time"] += 0.05 * (budget.debt_s < 1)
        budget.settle(0)
    assert 10 < clock["process_time"] < 20
