"""The arithmetic, against the orders that PyTorch's own samplers and loaders give."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

from cachefs.infer import search, tracks, twister, unseeded
from cachefs.infer.evidence import Sighting, batches_taken
from cachefs.infer.shuffles import Kind, Share, Shuffle


def trails(order, batch_size=32, workers=2, opens=32):
    """What each worker opens first, if they share `opens` between them."""
    order = list(itertools.islice(order, batch_size * workers * opens))
    batches = [order[start : start + batch_size] for start in range(0, len(order), batch_size)]
    return [
        list(itertools.chain(*batches[worker::workers]))[: opens // workers]
        for worker in range(workers)
    ]


def epoch(loader):
    return torch.cat(list(loader)).tolist()


def first_match(*searches):
    return next(filter(None, itertools.chain(*searches)), None)


def by_small_seeds(*sightings):
    return first_match(search.likely_seeds(sightings), search.small_seeds(sightings))


def seeded(seed):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize("count", [1, 2, 3, 100, 4097, 200_000])
def test_a_shuffle_and_any_head_of_it_are_those_of_randperm(count):
    for seed in (0, 42, 2**32 - 1, 2**40 + 5):
        real = torch.randperm(count, generator=seeded(seed)).tolist()
        assert Shuffle(Kind.STEPPED, seed).order(count).tolist() == real
        assert Shuffle(Kind.STEPPED, seed).order(count, 70).tolist() == real[:70]


def test_many_seeds_at_once_draw_what_each_does_alone():
    seeds = np.array([0, 1, 42, 2**31, 2**32 - 1], np.uint32)
    alone = [twister.draws(int(seed), 0, twister.LAG).tolist() for seed in seeds]
    assert twister.first_draws(seeds, twister.LAG).T.tolist() == alone
    assert twister.draws(42, 100, 5).tolist() == alone[2][100:105]


@pytest.mark.parametrize(
    ("count", "seed", "world", "ranks", "batch_size", "workers"),
    [
        (1600, 0, 2, [0, 1], 16, 1),
        (1600, 42, 8, [3], 4, 4),
        (300, 7, 3, [2], 32, 1),
        (50_000, 31337, 4, [1], 2, 3),
        (50_000, 65535, 64, [63], 256, 8),
        (118_287, 3407, 16, [8, 9, 10, 11], 3, 2),
        (1_281_167, 0, 1024, [700], 64, 4),
    ],
)
def test_a_distributed_sampler_is_found_within_64_opens(
    count, seed, world, ranks, batch_size, workers
):
    samplers = [DistributedSampler(range(count), world, rank, seed=seed) for rank in ranks]
    seen = [t for each in samplers for t in trails(each, batch_size, workers, 64 // len(ranks))]
    match = by_small_seeds(Sighting(count, seen))
    order = match.shuffle.order(count)
    assert [share.of(order).tolist() for share in match.shares] == list(map(list, samplers))
    assert match.shuffle.describe(match.shares).startswith(f"DistributedSampler, seed {seed}, rank")


def test_with_batches_of_one_each_worker_is_taken_for_a_rank():
    sampler = DistributedSampler(range(5000), 2, 1)
    match = by_small_seeds(Sighting(5000, trails(sampler, batch_size=1, workers=3, opens=48)))
    assert match.shares == [Share(6, 1), Share(6, 3), Share(6, 5)]


def test_files_opened_before_or_twice_do_not_spoil_a_trail():
    order = list(DistributedSampler(range(5000), 4, 2, seed=9))
    match = by_small_seeds(Sighting(5000, [[0, 4999, *np.repeat(order[:16], 2).tolist()]]))
    assert (match.shuffle.seed, match.shares) == (9, [Share(4, 2)])


def test_the_right_list_is_told_from_those_that_are_nearly_right():
    seen = trails(DistributedSampler(range(5000), 2, 0, seed=777))
    swapped = [[sample ^ 1 if sample % 8 < 2 else sample for sample in trail] for trail in seen]
    right = Sighting(5000, seen)
    assert by_small_seeds(Sighting(5001, seen), Sighting(5000, swapped), right).sighting is right


@pytest.mark.parametrize("seed", [42, 20_000])
def test_a_loaders_generator_is_found_and_gives_the_next_epochs(seed):
    loader = DataLoader(range(3000), 32, shuffle=True, generator=seeded(seed))
    shuffle = by_small_seeds(Sighting(3000, trails(real := epoch(loader)))).shuffle
    for _ in range(3):
        assert shuffle.order(3000).tolist() == real
        shuffle = shuffle._replace(offset=shuffle.offset + shuffle.usual_gap(3000))
        real = epoch(loader)


def test_a_samplers_generator_is_told_from_a_stepped_seed_in_the_second_epoch():
    loader = DataLoader(range(3000), 32, sampler=RandomSampler(range(3000), generator=seeded(5)))
    first = by_small_seeds(Sighting(3000, trails(epoch(loader)))).shuffle
    second = search.sequel(Sighting(3000, trails(real := epoch(loader))), first).shuffle
    assert second.kind is Kind.GENERATOR and second.order(3000).tolist() == real


@pytest.mark.parametrize(
    ("seed", "parameters"), [(54321, 0), (42, 200_001), (0, 30_000), (123, 999)]
)
def test_shuffle_after_manual_seed_is_found_behind_a_models_initialisation(seed, parameters):
    torch.manual_seed(seed)
    torch.empty(parameters).normal_()
    loader = DataLoader(range(3000), 32, shuffle=True)
    sightings = [Sighting(3000, trails(real := epoch(loader)))]
    stretches = itertools.islice(search.stretches(), 96)
    match = by_small_seeds(*sightings) or first_match(search.global_streams(sightings, stretches))
    assert match.shuffle[:2] == (Kind.GLOBAL, seed) and match.shuffle.order(3000).tolist() == real

    torch.rand(100)
    second = search.sequel(Sighting(3000, trails(real := epoch(loader))), match.shuffle).shuffle
    assert second.order(3000).tolist() == real


@pytest.mark.parametrize(("batch_size", "workers"), [(256, 8), (64, 3)])
def test_any_seed_is_worked_out_on_a_long_list(batch_size, workers):
    count = 2_000_000
    real = torch.randperm(count, generator=seeded(random.Random(workers).getrandbits(63))).numpy()
    sighting = Sighting(count, trails(real[:99_999].tolist(), batch_size, workers, 230 * workers))
    assert not unseeded.awaits_opens(sighting)
    match = first_match(unseeded.any_seed([sighting], set()))
    assert np.array_equal(match.shuffle.order(count), real)


def random_sightings(streams, counts):
    rng = np.random.default_rng(streams)
    for count in itertools.islice(itertools.cycle(counts), streams):
        opens, workers = rng.choice([8, 16, 64]), rng.choice([1, 2, 4])
        yield Sighting(count, rng.choice(count, opens, False).reshape(workers, -1).tolist())


def test_no_false_lock_on_random_streams():
    for sighting in random_sightings(100, [64, 200, 1600, 50_000]):
        assert not first_match(search.likely_seeds([sighting]))
    assert not by_small_seeds(*random_sightings(8, [64, 200, 1600, 50_000]))


def test_threads_that_read_the_same_files_are_no_more_evidence_than_one():
    order = Shuffle(Kind.STEPPED, 1).order(1000).tolist()
    assert not Sighting(1000, [order[:4]] * 16).match(Shuffle(Kind.STEPPED, 1))


@pytest.mark.parametrize("share", [Share(), Share(8, 3), Share(96, 32, 32), Share(1000, 999)])
def test_a_long_plan_made_in_parts_is_the_readers_whole_share(share):
    shuffle = Shuffle(Kind.STEPPED, 3)
    parts = list(tracks._samples(shuffle, 70_001, share))
    assert np.array_equal(np.concatenate(parts), share.of(shuffle.order(70_001)))


def test_whole_batches_dealt_to_other_machines_are_noticed():
    places = np.arange(4000)
    opened = (places % 96 >= 32) & (places % 96 < 64) & (places > 50) & (places < 1500)
    assert batches_taken(opened) == Share(96, 32, 32)
    workers_under_way = (places < 300) | (places < 600) & (places % 32 < 5)
    assert batches_taken(workers_under_way) is None
    assert batches_taken(places < 0) is None


@pytest.mark.parametrize(
    ("shuffle", "shares", "words"),
    [
        (Shuffle(Kind.STEPPED, 42), [Share(8, 3)], "DistributedSampler, seed 42, rank 3 of 8"),
        (Shuffle(Kind.STEPPED, 0), [Share(2, 1), Share(2, 0)], "seed 0, ranks 0, 1 of 2"),
        (Shuffle(Kind.STEPPED, 0), [Share(16, r) for r in range(8, 16)], "ranks 8 to 15 of 16"),
        (Shuffle(Kind.STEPPED, 42), [Share()], "seeded sampler, seed 42"),
    ],
)
def test_a_shuffle_is_named_as_its_script_would(shuffle, shares, words):
    assert shuffle.describe(shares).endswith(words)
