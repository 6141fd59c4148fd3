"""Which bytes a sample needs is learned from what a kernel would show of it."""

import numpy as np
import pytest

from cachefs.orders.pytorch.parts.layout import Layout
from cachefs.orders.pytorch.reads import PAGE_BYTES, ReadLog

COUNT, ROW, BATCH, WINDOW_PAGES = 1600, 48_000, 32, 32


def rows(file="rows", count=COUNT, first=128, sizes=ROW):
    """For each sample, its file and the bytes in it."""
    stops = first + np.cumsum(np.broadcast_to(sizes, count))
    return [[(file, *span)] for span in zip([first, *stops[:-1]], stops, strict=True)]


def both(one, other):
    return [a + b for a, b in zip(one, other, strict=True)]


class Job:
    def __init__(self, samples, is_mapped=False, is_stamped=True, subset=None):
        self.samples, self.is_mapped, self.is_stamped = samples, is_mapped, is_stamped
        self.subset, self.layout, self.log, self.now = subset, Layout(set()), ReadLog(), 0
        self.sizes = {}
        for file, _, stop in (part for parts in samples for part in parts):
            self.sizes[file] = max(self.sizes.get(file, 0), int(stop))
        for file in self.sizes if is_mapped else ():
            self.layout.note_mapped(f"1:{file}".encode())

    def parts_of(self, index):
        return self.samples[index if self.subset is None else self.subset[index]]

    def epoch(self, seed, count=COUNT):
        """RAM starts empty, and keeps all that is read."""
        in_ram, order = set(), np.random.default_rng(seed).permutation(COUNT)[:count]
        for indices in order.reshape(-1, BATCH).tolist():
            start, stamps = self.tick(), []
            for index in indices:
                stamps.append(self.tick())
                for part in self.parts_of(index):
                    self.read(in_ram, *part)
            stamps = stamps if self.is_stamped else []
            fetch = {"threads": [7], "indices": indices, "stamps": stamps, "start": start}
            under = None if self.subset is None else self.subset[indices].tolist()
            batch = self.log.claim({**fetch, "end": self.tick()})
            self.layout.observe(indices, under, batch, epoch=seed)
        self.layout.fit(is_last_chance=True)
        return self

    def tick(self):
        self.now += 1
        return self.now * 1e9

    def read(self, in_ram, file, start, stop):
        wanted = range(start // PAGE_BYTES, -(-stop // PAGE_BYTES))
        for page in (page for page in wanted if (file, page) not in in_ram):
            around = range(max(page - WINDOW_PAGES // 2, 0), page + WINDOW_PAGES // 2)
            new = [p for p in (around if self.is_mapped else wanted) if (file, p) not in in_ram]
            in_ram.update((file, page) for page in new)
            for run in np.split(new, np.flatnonzero(np.diff(new) > 1) + 1):
                told = {"paths": [file], "sizes": [self.sizes[file]], "files": [0], "pids": [7]}
                span = {"offsets": [int(run[0]) * PAGE_BYTES], "lengths": [len(run) * PAGE_BYTES]}
                self.log.add(1, {**told, **span, "times": [self.tick() / 1e9]})

    def outcome(self, exact_only=False):
        """The share of samples whose pages are all foreseen, and pages foreseen for each needed."""
        foreseen = [set() for _ in range(COUNT)]
        for index, file, offset, length in zip(
            *self.layout.parts(np.arange(COUNT), exact_only), strict=True
        ):
            foreseen[index] |= pages(self.layout.places[file][2:].decode(), offset, offset + length)
        needed = [set().union(*(pages(*part) for part in self.parts_of(i))) for i in range(COUNT)]
        covered = np.mean([need <= have for need, have in zip(needed, foreseen, strict=True)])
        return covered, sum(map(len, foreseen)) / sum(map(len, needed))


def pages(file, start, stop):
    return {(file, page) for page in range(start // PAGE_BYTES, -(-stop // PAGE_BYTES))}


SHARDS = [rows(f"shard-{n}", COUNT // 4) for n in range(4)]
EVEN = {
    "one array": rows(),
    "shards": [sample for shard in SHARDS for sample in shard],
    "shards dealt in turn": [sample for turn in zip(*SHARDS, strict=True) for sample in turn],
    "two files": both(rows("images"), rows("masks", sizes=100_000)),
    "two columns": both(rows(), rows(first=COUNT * ROW + 5000)),
    "a header now and then": rows(sizes=ROW + 9000 * (np.arange(COUNT) % 500 == 499)),
}


@pytest.mark.parametrize("is_mapped", [False, True])
@pytest.mark.parametrize("name", EVEN)
def test_rows_of_one_size_are_placed_to_the_page(name, is_mapped):
    covered, cost = Job(EVEN[name], is_mapped).epoch(0).outcome()
    assert covered > 0.97 and cost < 1.06


@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_few_batches_place_all_of_an_array(is_mapped):
    covered, cost = Job(rows(), is_mapped).epoch(0, 3 * BATCH).outcome(exact_only=True)
    assert covered > 0.95 and cost < 1.06


@pytest.mark.parametrize("is_mapped", [False, True])
def test_rows_of_any_size_get_a_margin_once_all_has_been_seen(is_mapped):
    job = Job(rows(sizes=np.random.default_rng(0).integers(24_000, 72_000, COUNT)), is_mapped)
    assert job.epoch(0).outcome(exact_only=True) == (0, 0)
    covered, cost = job.outcome()
    assert covered > 0.85 and cost < 2


@pytest.mark.parametrize("name", ["one array", "shards"])
def test_a_dataset_that_takes_a_batch_at_once(name):
    covered, cost = Job(EVEN[name], is_mapped=True, is_stamped=False).epoch(0).outcome()
    assert covered > 0.95 and cost < 1.1


def test_a_random_split_is_placed_by_the_rows_underneath():
    subset = np.random.default_rng(1).permutation(2000)[:COUNT]
    covered, cost = Job(rows(count=2000), is_mapped=True, subset=subset).epoch(0).outcome()
    assert covered > 0.97 and cost < 1.06


def scattered(seed):
    return [EVEN["one array"][row] for row in np.random.default_rng(seed).permutation(COUNT)]


def test_scattered_rows_are_remembered_once_they_prove_to_repeat():
    job = Job(scattered(0)).epoch(10)
    assert job.outcome()[1] < 0.01
    covered, cost = job.epoch(11).outcome()
    assert covered > 0.97 and cost < 1.15


def test_an_index_that_reads_anywhere_gets_nothing():
    job = Job(scattered(0)).epoch(10)
    job.samples = scattered(1)
    assert job.epoch(11).outcome()[1] < 0.01


@pytest.mark.parametrize("is_stamped", [False, True])
def test_a_video_that_one_sample_reads_in_every_epoch_is_its_own(is_stamped):
    clips = [
        [(f"{index}.mp4", 0, 8000), (f"{index}.mp4", 10**7, 10**7 + 1)] for index in range(COUNT)
    ]
    job = Job(clips[:50] + [[]] * (COUNT - 50), is_stamped=is_stamped)
    for epoch in range(5):
        job.epoch(epoch)
    assert not job.layout.shared


def test_what_is_kept_of_whole_batches_is_bounded(monkeypatch):
    monkeypatch.setattr("cachefs.orders.pytorch.parts.layout._MOST_RUNS", 100)
    job = Job([parts * (index % BATCH == 0) for index, parts in enumerate(rows())], False, False)
    assert len(job.epoch(0).layout._batch_rows) < 100 + BATCH


def test_files_that_are_read_whole_are_left_to_plans_of_files():
    job = Job([[(f"{index % 50}.png", 0, 2 << 20)] for index in range(COUNT)]).epoch(0, 4 * BATCH)
    assert not job.layout.shared and job.outcome() == (0, 0)
