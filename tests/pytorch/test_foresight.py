"""Orders and paths are read out of samplers and datasets of many shapes, which stay untouched."""

import itertools
import random
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.utils import data

from cachefs.orders.pytorch.hook.guesses import Guesser
from cachefs.orders.pytorch.hook.peek import as_indices, peek
from cachefs.orders.pytorch.hook.twins import Twin

ORDER = random.Random(0).sample(range(100), 100)
BATCHES = [ORDER[start : start + 4] for start in range(0, 100, 4)]


def looping():
    for index in ORDER:  # noqa: UP028
        yield index


def dealt(rank):
    batches = iter(data.BatchSampler(ORDER, 4, False))
    while turn := list(itertools.islice(batches, 3)):
        yield from turn[rank : rank + 1]


def batched(indices, drop_last=False):
    return iter(data.BatchSampler(indices, 4, drop_last))


WALKS = {
    "list": (lambda: batched(ORDER), 1),
    "drop_last": (lambda: batched(ORDER, True), 1),
    "tuple": (lambda: batched(tuple(ORDER)), 1),
    "range": (lambda: batched(range(5, 300, 3)), 1),
    "array": (lambda: batched(np.array(ORDER)), 1),
    "tensor": (lambda: batched(torch.tensor(ORDER)), 1),
    "for_loop": (lambda: batched(looping()), 1),
    "every_third": (lambda: batched(itertools.islice(looping(), 1, None, 3)), 1),
    "list_of_batches": (lambda: iter(BATCHES), 1),
    "array_of_batches": (lambda: iter(np.array(BATCHES)), 1),
    "dealt_first": (lambda: dealt(0), 3),
    "dealt_last": (lambda: dealt(2), 3),
}


@pytest.mark.parametrize("name", WALKS)
def test_peek_gives_what_the_iterator_goes_on_to_yield(name):
    make, shards = WALKS[name]
    iterator = make()
    first = as_indices(next(iterator))
    foreseen = as_indices(peek(iterator, first, shards))
    assert foreseen == first + [index for batch in iterator for index in as_indices(batch)]
    assert len(foreseen) > 30


def test_peek_rejects_a_list_that_is_not_the_order():
    iterator = batched(index + 100 for index in ORDER)
    assert peek(iterator, next(iterator), 1) is None


@pytest.mark.parametrize("value", ["key", (1, 2), [(1, 224)], 1.5, None, ["a"]])
def test_other_keys_are_not_indices(value):
    assert as_indices(value) is None


SAMPLERS = {
    "random": lambda g: data.RandomSampler(range(50), generator=g),
    "replacement": lambda g: data.RandomSampler(range(50), True, 77, g),
    "oversampled": lambda g: data.RandomSampler(range(50), False, 120, g),
    "subset": lambda g: data.SubsetRandomSampler(ORDER[:30], g),
    "weighted": lambda g: data.WeightedRandomSampler(range(1, 50), 60, generator=g),
}


@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize("name", SAMPLERS)
def test_a_twin_moves_no_generator(name, private):
    generator = torch.Generator().manual_seed(1) if private else torch.manual_seed(1)
    sampler = SAMPLERS[name](generator if private else None)
    states = generator.get_state(), torch.get_rng_state()
    twin = Twin.of(data.BatchSampler(sampler, 4, False))
    order, upcoming = twin.order(), twin.next_order(1, draws_worker_seed=False)
    assert all(map(torch.equal, states, (generator.get_state(), torch.get_rng_state())))
    assert order == list(sampler)
    assert upcoming == (list(sampler) if private else None)


def test_a_sampler_with_its_own_code_gets_no_twin():
    class Own(data.RandomSampler):
        def __iter__(self):
            raise AssertionError

    assert Twin.of(Own(range(5))) is None


class Holder(data.Dataset):
    def __init__(self, size=3, **attributes):
        self.__dict__.update(attributes, size=size)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        raise AssertionError("guessing must load nothing")


NAMES = ["0.jpg", "1 b.jpg", "2.jpg"]
Row = namedtuple("Row", "label path")
HOLDERS = {
    "relative": lambda low: Holder(im_files=[f"low/{name}" for name in NAMES]),
    "path_objects": lambda low: Holder(files=tuple(low / name for name in NAMES)),
    "root_and_names": lambda low: Holder(root="low", split="train", names=NAMES),
    "bytes_array": lambda low: Holder(root=low, names=np.array(NAMES, dtype="S")),
    "table": lambda low: Holder(root=low, rows=np.array([["A cat.", name] for name in NAMES])),
    "named_rows": lambda low: Holder(rows=[Row(1, str(low / name)) for name in NAMES]),
    "wrapped": lambda low: Holder(inner=Holder(root=low, names=NAMES)),
}


@pytest.fixture
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("low", "high"):
        (tmp_path / folder).mkdir()
        for name in NAMES:
            (tmp_path / folder / name).touch()
    return tmp_path / "low", tmp_path / "high"


@pytest.mark.parametrize("name", HOLDERS)
def test_paths_are_found_by_what_attributes_hold(folders, name):
    low = folders[0]
    assert Guesser(HOLDERS[name](low)).files([1, 0]) == [f"{low}/1 b.jpg", f"{low}/0.jpg"]


def test_one_name_in_two_folders_gives_a_pair(folders):
    dataset = Holder(low=folders[0], high=folders[1], names=NAMES)
    assert Guesser(dataset).files([2]) == ["\0".join(f"{folder}/2.jpg" for folder in folders)]


def test_a_list_of_another_length_only_hints_at_the_mount(folders):
    guesser = Guesser(Holder(size=30, videos=[folders[0] / name for name in NAMES]))
    assert guesser.files([0]) is None
    assert guesser.places == [f"{folders[0]}/0.jpg"]


def test_odd_attributes_give_no_guess(folders):
    odd = [None, {"a": 1}, "x\0y"]
    dataset = Holder(a=odd, b=odd[::-1], c=[[], [], []], d=np.zeros(3), e="\0", f=np.array("x"))
    assert Guesser(dataset).files([0, 1, 2]) is None
