"""What the planner makes of loaders of rows, on a mount that only takes notes."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from cachefs.orders.pytorch import planner
from cachefs.orders.pytorch.parts.pages import Pages
from cachefs.orders.pytorch.reads import PAGE_BYTES
from tests.pytorch.test_layout import BATCH, COUNT, ROW, both, pages, rows, scattered

PID = 7
LOADER = {"loader": "Rows", "dataset": "Rows", "dataset_id": 1}
FAR = COUNT * ROW


class Mounts:
    mountpoint, bypassed, watched = "/fast", False, ()
    locator = SimpleNamespace(
        place=lambda path: b"1:" + path,
        path=lambda place: place[2:].decode(),
        mount_of=lambda path: None,
    )

    def __init__(self, chosen, log, say):
        self.log, self.plans, self.opened, self.most_parts = log, {}, 0, 0

    def session(self, mount):
        return self

    def call(self, command, blob=b"", **fields):
        if command == "plan.open":
            self.opened += 1
            self.plans[self.opened] = SimpleNamespace(**fields, whole=Counter(), parts=0)
        elif command == "plan.add":
            self.plans[fields["plan"]].whole.update(blob.split(b"\0"))
        elif command == "plan.add_parts":
            self.plans[fields["plan"]].parts += len(fields["offsets"])
            self.most_parts = max(self.most_parts, self.plans[fields["plan"]].parts)
        elif command == "plan.cancel":
            self.cancel(fields["group"])
        return {"plan": self.opened, "pending": 0}

    def cancel(self, group):
        self.plans = {n: plan for n, plan in self.plans.items() if plan.group != group}

    def __getattr__(self, name):
        return lambda *arguments: None


class Script:
    """RAM keeps a page for two batches, as when the data is far larger, unless it is `warm`."""

    def __init__(self, monkeypatch):
        monkeypatch.setattr(planner, "Mounts", Mounts)
        monkeypatch.setattr(Pages, "load", lambda _, parts: self.loaded.extend(parts))
        self.said, self.loaded, self.now, self.warm = [], [], 0, set()
        self.planner = planner.Planner([], self.said.append)
        self.mounts = self.planner.mounts

    def epoch(self, samples, is_stamped=True, names_files=False):
        """Pages that the workers waited for, and that were read in all, for each one needed."""
        order = np.random.default_rng(self.now).permutation(COUNT).tolist()
        guesses = [samples[index][0][0] for index in order] if names_files else None
        start = {"sharded": False, "rank": None, "workers": [], "streamed": False, "hints": []}
        self.planner.on_pass(PID, {**LOADER, **start, "places": []})
        self.planner.on_epoch(PID, {**LOADER, "foreseen": False, "interrupted": False})
        self.planner.on_order(PID, {**LOADER, "indices": order, "last": True, "guesses": guesses})
        self.size = int(max(stop for parts in samples for _, _, stop in parts))
        waited = ahead = needed = 0
        latest = set()
        for first in range(0, COUNT, BATCH):
            while self.planner.work():
                pass
            before = latest
            latest = set().union(*(pages(file, at, at + size) for file, at, size in self.loaded))
            self.loaded.clear()
            ahead += len(latest - self.warm)
            indices, began, stamps = order[first : first + BATCH], self.tick(), []
            for index in indices:
                stamps.append(self.tick())
                for part in samples[index]:
                    needed += len(wanted := pages(*part))
                    waited += self.read(sorted(wanted - latest - before - self.warm))
            times = {"start": began, "stamps": stamps * is_stamped, "end": self.tick()}
            self.planner.on_fetch(PID, {**LOADER, **times, "indices": indices, "threads": [PID]})
            self.planner.learn()
        return waited / needed, (waited + ahead) / needed

    def tick(self):
        self.now += 1
        return self.now * 1e9

    def read(self, lacking):
        if lacking:
            (file, first), (_, last) = lacking[0], lacking[-1]
            told = {"paths": [file], "sizes": [self.size], "files": [0], "pids": [PID]}
            span = {"offsets": [first * PAGE_BYTES], "lengths": [(last + 1 - first) * PAGE_BYTES]}
            self.mounts.log.reads.add(1, {**told, **span, "times": [self.tick() / 1e9]})
        return len(lacking)


@pytest.fixture
def script(monkeypatch):
    return Script(monkeypatch)


def one_of(seed, *choices):
    drawn = np.random.default_rng(seed).integers(len(choices), size=COUNT)
    return [choices[choice][index] for index, choice in enumerate(drawn)]


def cropped(seed):
    starts = 3 * ROW * np.arange(COUNT) + np.random.default_rng(seed).integers(2 * ROW, size=COUNT)
    return [[("rows", start, start + ROW)] for start in starts.tolist()]


MISLEADING = {
    "rearranged after the first epoch": lambda epoch: scattered(epoch) if epoch else rows(),
    "moved on in each epoch": lambda epoch: rows(first=epoch * FAR),
    "one of two views": lambda epoch: one_of(epoch, rows(), rows(first=FAR)),
    "cropped at random": cropped,
}


@pytest.mark.parametrize("name", MISLEADING)
def test_a_layout_that_misleads_is_given_up_and_the_user_is_told(script, name):
    costs = [script.epoch(MISLEADING[name](epoch))[1] for epoch in range(3)]
    assert max(costs) <= 1.25
    assert not script.mounts.plans
    assert ["could not be learned" in line for line in set(script.said)] == [True]


def test_a_layout_that_holds_again_is_planned_again(script):
    for samples in rows(), scattered(0):
        script.epoch(samples)
    assert script.epoch(rows())[0] < 0.7


@pytest.mark.parametrize("is_stamped", [False, True])
@pytest.mark.parametrize("in_ram_share", [0, 0.5])
def test_a_right_layout_is_announced_once_an_epoch(script, is_stamped, in_ram_share):
    kept = scattered(0)[: int(COUNT * in_ram_share)]
    script.warm = set().union(*(pages(*part) for (part,) in kept))
    script.epoch(rows(), is_stamped)
    before = script.mounts.opened
    waited, cost = script.epoch(rows(), is_stamped)
    assert waited < 0.1 and cost < 1.1
    assert script.mounts.opened == before + 1 and not script.said


def test_what_is_right_is_planned_though_samples_read_more(script):
    for epoch in range(2):
        waited, cost = script.epoch(both(rows("own"), scattered(epoch)))
    assert waited < 0.6 and cost < 1.1 and not script.said


def test_fits_that_confirm_the_last_do_not_announce_the_epoch_anew(script, monkeypatch):
    monkeypatch.setattr(Pages, "load", lambda _, parts: None)  # so every read teaches
    script.epoch(rows())
    assert script.mounts.opened <= 3


def test_a_long_epoch_is_planned_a_stretch_at_a_time(script, monkeypatch):
    monkeypatch.setattr("cachefs.orders.pytorch.parts.plans._MOST_INDICES", 512)
    script.epoch(rows())
    assert script.epoch(rows())[0] < 0.1 and script.mounts.most_parts == 512


def test_shards_leave_the_plan_of_whole_files_before_their_parts_are_known(script):
    sizes = np.random.default_rng(0).integers(24_000, 72_000, COUNT // 20)
    shards = [row for n in range(20) for row in rows(f"shard-{n}", len(sizes), sizes=sizes)]
    script.planner.mounts.log.claim = lambda fetch: SimpleNamespace(places=[], samples=[])
    script.epoch(shards, names_files=True)
    assert not any(plan.whole for plan in script.mounts.plans.values())
