"""When a cached dataset is put into RAM for a reader with no known order, and when that stops."""

import math
import random
import stat

import numpy as np
import pytest

from cachefs import limits
from cachefs.attrs import Attrs
from cachefs.config import MountConfig
from cachefs.fetch.bulk_load import BulkLoad
from cachefs.state.columns import FED, FED_AND_OPENED, QUEUED, ROOT, Count
from cachefs.state.mount import MountState
from cachefs.store.label import Label
from tests.harness import cachefs, eventually, make_files

FILE_BYTES = 4000


class Scene:
    """The policy between a reader and a feeder that does all it is asked at once."""

    def __init__(self):
        self.state = MountState(MountConfig("/o", "/m"), Label("/o", "", 1 << 20, False), lanes=2)
        self.tables, self.editor = self.state.tables, self.state.editor
        self.editor.reset()
        self.editor.reindex()
        self.rng, self.now = random.Random(0), 1000.0
        self.train, self.val = self.dataset(b"train", 12_000), self.dataset(b"val", 1000)
        self.queued, self.in_ram, self.is_stalled = [], set(), False
        self.policy = BulkLoad(self.state, self.queue)

    def add(self, folder, name, kind):
        entry = self.editor.ensure_entry(folder, name)
        node = self.editor.add_node(entry, Attrs(entry, FILE_BYTES, 0, 0, 0, 0, kind, 1, 0, 0, 0))
        self.editor.point(entry, node)
        self.editor.trust(entry, 0.0, math.inf)
        return entry, node

    def dataset(self, name, count):
        top, nodes = self.add(ROOT, name, stat.S_IFDIR)[0], []
        folders = [self.add(top, b"%d" % number, stat.S_IFDIR)[0] for number in range(10)]
        for number, page in enumerate(self.rng.sample(range(count), count)):
            nodes.append(node := self.add(folders[number % 10], b"%d" % number, stat.S_IFREG)[1])
            self.editor.ensure_stamp(node)
            record = self.tables.node_data[node], range(FILE_BYTES), page * 4096, FILE_BYTES
            self.editor.place(len(name), [record])
        return nodes

    def queue(self, entries):
        nodes = self.tables.nodes_of(entries).tolist()
        self.queued += nodes
        for node in [] if self.is_stalled else nodes:
            self.tables.fed[node] = FED
            self.in_ram.add(node)
        return len(entries)

    def read(self, nodes, is_order_known=False):
        for start in range(0, len(nodes), 50):
            for node in (batch := nodes[start : start + 50]):
                was_fed = self.tables.fed[node] == FED
                self.tables.fed[node] = FED_AND_OPENED if was_fed else 0
                if node not in self.in_ram:
                    self.state.board.count(Count.SSD_BYTES, FILE_BYTES)
                    self.state.board.count(Count.FED_BUT_DROPPED, was_fed)
                    self.in_ram.add(node)
            self.now += 0.02
            self.policy.step(np.array(batch, np.uint32), is_order_known, self.now)

    def shuffled(self, nodes):
        return self.rng.sample(nodes, len(nodes))


@pytest.fixture
def scene(monkeypatch):
    monkeypatch.setattr(limits, "available_memory_bytes", lambda: 1 << 30)
    return Scene()


def test_the_readers_dataset_is_loaded_once_and_in_storage_order(scene):
    scene.read(scene.val[:3] + scene.shuffled(scene.train))
    offsets = [scene.tables.block_offset[scene.tables.node_data[node]] for node in scene.queued]
    assert offsets == sorted(set(offsets))
    assert len(offsets) > 11_000
    assert not set(scene.queued) & set(scene.val)
    scene.read(scene.shuffled(scene.train))
    assert len(scene.queued) == len(offsets)


def test_the_next_dataset_is_loaded_too(scene):
    scene.read(scene.shuffled(scene.train))
    scene.now += 60
    scene.read(scene.shuffled(scene.val))
    assert len(set(scene.queued) & set(scene.val)) > 700


@pytest.mark.parametrize("reason", ["too large", "in RAM", "order known", "few files"])
def test_nothing_is_loaded(scene, monkeypatch, reason):
    if reason == "too large":
        monkeypatch.setattr(limits, "available_memory_bytes", lambda: 12_000 * FILE_BYTES * 2)
    if reason == "in RAM":
        scene.in_ram.update(scene.train)
    order = scene.train[:40] * 100 if reason == "few files" else scene.shuffled(scene.train)
    scene.read(order, is_order_known=reason == "order known")
    assert scene.queued == []


def test_a_reader_that_goes_over_the_same_files_gets_no_more(scene):
    scene.read(scene.shuffled(scene.train)[:200] * 30)
    assert 0 < len(scene.queued) <= 200 * 32


def test_loading_stops_for_a_reader_that_wants_other_files(scene, monkeypatch):
    monkeypatch.setattr("cachefs.fetch.bulk_load._LOADED_PER_OPEN", 4)
    offset = lambda node: scene.tables.block_offset[scene.tables.node_data[node]]  # noqa: E731
    scene.read(scene.shuffled(sorted(scene.train, key=offset)[-3000:]))
    assert 0 < len(scene.queued) < 3500


@pytest.mark.parametrize("trouble", ["pages are dropped", "the job grows"])
def test_loading_stops_and_calls_back_what_is_queued(scene, monkeypatch, trouble):
    order = scene.shuffled(scene.train)
    scene.read(order[:200])
    scene.is_stalled = True
    scene.read(order[200:250])
    assert QUEUED in scene.tables.fed[: len(order)]
    count = len(scene.queued)
    if trouble == "pages are dropped":
        scene.in_ram.clear()
    else:
        monkeypatch.setattr(limits, "available_memory_bytes", lambda: 1 << 20)
    scene.read(order[250:])
    assert len(scene.queued) == count
    assert QUEUED not in scene.tables.fed[: len(order) + 100]


def test_a_mount_serves_most_of_a_shuffled_epoch_from_ram(data, mount):
    files, fast = make_files(data, 800, (1, 20_000)), mount(data, "--ttl", "inf")
    fast.warm(files)
    cachefs("warm", "--mount", fast.path, "--cancel")
    fast.remount()
    order = random.Random(0).sample(list(files), len(files))
    assert [fast.read(name) for name in order[:200]] == [files[name] for name in order[:200]]
    eventually(lambda: fast.status()["fed_bytes"] >= sum(len(files[name]) for name in order[200:]))
    assert [fast.read(name) for name in order[200:]] == [files[name] for name in order[200:]]
    assert fast.status()["opens_by_tier"]["ram"] >= 590
    assert fast.status()["origin_bytes"] == 0
