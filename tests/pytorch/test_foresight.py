"""Orders and paths are read out of samplers and datasets of many shapes, which stay untouched."""

import itertools
import json
import math
import pickle
import random
from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils import data

from cachefs.orders.pytorch.hook.guesses import Guesser
from cachefs.orders.pytorch.hook.lengths import sampler_length
from cachefs.orders.pytorch.hook.peek import as_indices, peek
from cachefs.orders.pytorch.hook.tracker import Tracker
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


def sliced(order):
    for start in range(0, len(order), 4):
        yield order[start : start + 4]


def looked_up(table):
    holder = SimpleNamespace(inner=SimpleNamespace(table=table))
    return (holder.inner.table[place] for place in ORDER)


class Counting:
    def __init__(self):
        self.source, self.order, self.place = list(range(100)), ORDER, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.place == len(self.order):
            raise StopIteration
        self.place += 1
        return self.order[self.place - 1]


WALKS = {
    "counter": (lambda: batched(Counting()), 1),
    "counter_resumed": (lambda: itertools.islice(batched(Counting()), 3, None), 1),
    "slices": (lambda: sliced(ORDER), 1),
    "slices_of_a_tensor": (lambda: sliced(torch.tensor(ORDER)), 1),
    "looked_up": (lambda: batched(looked_up(range(500, 0, -5))), 1),
    "looked_up_in_an_array": (lambda: batched(looked_up(np.arange(100) * 3)), 1),
    "looked_up_and_dealt": (lambda: itertools.islice(batched(looked_up(ORDER)), 1, None, 2), 2),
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
    foreseen = as_indices(peek(iterator, first, shards)[:])
    assert foreseen == first + [index for batch in iterator for index in as_indices(batch)]
    assert len(foreseen) > 30


def test_a_last_turn_that_is_filled_up_from_the_start_is_foreseen():
    iterator = itertools.islice(batched(ORDER), 1, None, 2)
    order = peek(iterator, next(iterator), 2, batches=13)
    assert order[-8:] == BATCHES[23] + BATCHES[0]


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


class Dealer:
    def __init__(self, inner=None):
        self.inner, self.dice = inner, random.Random(0)

    def deal(self):
        return self.dice.sample(range(40), 40)

    def __iter__(self):
        return iter(self.inner or self.deal())

    def __bool__(self):
        return True

    dealt = property(deal)


COUNTS = {
    "by a loop": lambda self: sum(1 for _ in self),
    "by a list": lambda self: len(list(self)),
    "by a method": lambda self: len(self.deal()),
    "by a property": lambda self: len(self.dealt),
}


def dealer(count, inner=None):
    return type("Counted", (Dealer,), {"__len__": count})(inner)


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("count", COUNTS)
def test_a_sampler_that_shuffles_to_count_is_not_asked_its_length(count, wrapped):
    sampler, once = dealer(COUNTS[count]), Dealer()
    outer = dealer(lambda self: len(self.inner), sampler) if wrapped else sampler
    loader = data.DataLoader(range(40), 4, sampler=outer)
    iterator, tracker = iter(loader), Tracker(loader)
    tracker.before_index(iterator)
    batch = iterator._next_index()
    tracker.after_index(batch)
    assert batch == once.deal()[:4]
    assert sampler.dice.getstate() == once.dice.getstate()


def test_a_sampler_that_only_counts_is_asked_its_length():
    dataset = data.TensorDataset(torch.arange(50))
    samplers = [
        data.RandomSampler(dataset),
        data.DistributedSampler(range(100), 2, 0),
        torch.arange(50),
        dealer(lambda self: max(math.ceil(len(self.inner) / 2), 1), ORDER),
    ]
    for sampler in samplers:
        assert sampler_length(data.BatchSampler(sampler, 4, False), dataset) == 13


class Holder(data.Dataset):
    def __init__(self, size=3, **attributes):
        self.__dict__.update(attributes, size=size)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        raise AssertionError("guessing must load nothing")


NAMES = ["0.jpg", "1 b.jpg", "2.jpg"]
Row = namedtuple("Row", "label path")


@dataclass(slots=True)
class Record:
    label: int
    path: object


class Explosive:
    def __reduce__(self):
        return pytest.fail, ("unpickling must run nothing",)


def packed(records, as_array=np.array):
    buffer = np.frombuffer(b"".join(records), np.uint8).copy()
    ends = np.cumsum(list(map(len, records)))
    return SimpleNamespace(buffer=as_array(buffer), ends=as_array(ends))


def pickled(low):
    return [pickle.dumps(OrderedDict(a=Explosive(), b=Record(1, low / name))) for name in NAMES]


HOLDERS = {
    "nested": lambda low: Holder(reader=SimpleNamespace(splits={"a": (low, NAMES)})),
    "objects": lambda low: Holder(rows=[Record(1, {"image": [low / name]}) for name in NAMES]),
    "lines": lambda low: Holder(root=low, lines=[f"7\t{name}\n" for name in NAMES]),
    "json": lambda low: Holder(root=low, rows=[json.dumps({"file": name}) for name in NAMES]),
    "pickles": lambda low: Holder(rows=pickled(low)),
    "packed_pickles": lambda low: Holder(rows=packed(pickled(low))),
    "packed_in_tensors": lambda low: Holder(rows=packed(pickled(low), torch.tensor)),
    "packed_names": lambda low: Holder(root=low, rows=packed([name.encode() for name in NAMES])),
    "by_id": lambda low: Holder(
        root=low, ids=[70, 5, 31], images=dict(zip([70, 5, 31], NAMES, strict=True))
    ),
    "chosen_rows": lambda low: Holder(2, root=low, rows=np.array([2, 1]), names=NAMES[::-1]),
    "reordered": lambda low: Holder(root=low, order=[2, 1, 0], names=NAMES[::-1]),
    "labels_are_no_order": lambda low: Holder(root=low, labels=[2, 2, 0], names=NAMES),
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


def test_looking_changes_nothing_and_runs_none_of_the_datasets_code(folders):
    class Lazy(list):
        def fail(self, *_):
            raise AssertionError

        __getitem__ = __iter__ = __len__ = __getattr__ = __fspath__ = fail

    images = defaultdict(str, {"a": "low/0.jpg", "b": "low/2.jpg"})
    assert Guesser(Holder(lazy=Lazy("abc"), ids=["a", "x", "b"], images=images)).files([0]) is None
    assert len(images) == 2


STEMS = [f"{number * 7919 % 1000}x" for number in range(100)]
LABELS = [number % 3 for number in range(100)]
FITS = {
    "index": ({}, lambda i: [f"/d/{i}.npy"]),
    "padded_index": ({}, lambda i: [f"/d/2017_{i:06}.jpg"]),
    "stems": ({"ids": STEMS}, lambda i: [f"/d/a/{STEMS[i]}.jpg", f"/d/b/{STEMS[i]}.xml"]),
    "label_beside_image": (
        {"paths": [f"/d/images/{i % 3}/{STEMS[i]}.jpg" for i in range(100)]},
        lambda i: [f"/d/images/{i % 3}/{STEMS[i]}.jpg", f"/d/labels/{i % 3}/{STEMS[i]}.txt"],
    ),
    "repeated": ({"ids": STEMS[:25]}, lambda i: [f"/d/{STEMS[i % 25]}.jpg"]),
    "clips": ({"videos": STEMS[:25]}, lambda i: [f"/d/{STEMS[i // 4]}.mp4"]),
    "chosen": ({"rows": ORDER, "ids": STEMS}, lambda i: [f"/d/{STEMS[ORDER[i]]}.jpg"]),
}


@pytest.mark.parametrize("name", FITS)
def test_the_first_opens_show_how_paths_are_made(name):
    attributes, paths_of = FITS[name]
    dataset = data.Subset(Holder(100, labels=LABELS, **attributes), range(99, -1, -1))
    guesser = Guesser(dataset, [(index, paths_of(99 - index)) for index in ORDER[:32]])
    assert guesser.files(range(100)) == ["\0".join(paths_of(99 - i)) for i in range(100)]


def test_opens_that_no_record_explains_give_no_guess():
    examples = [(index, [f"/d/{ORDER[index]}.jpg"]) for index in range(32)]
    assert Guesser(Holder(100, labels=LABELS, ids=STEMS), examples).files([0]) is None


def test_odd_attributes_give_no_guess(folders):
    odd = [None, {"a": 1}, "x\0y"]
    dataset = Holder(a=odd, b=odd[::-1], c=[[], [], []], d=np.zeros(3), e="\0", f=np.array("x"))
    dataset.more = torch.eye(3, dtype=torch.int64).to_sparse(), [b"\x80.", b"\x80\x04.", '{"']
    assert Guesser(dataset).files([0, 1, 2]) is None
