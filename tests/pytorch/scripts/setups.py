"""An ordinary training script with many loaders: `setups.py DATA [NAME...]`. Knows no cachefs.

For each set-up it prints a line of JSON: the files of each epoch in the order of their batches,
and a digest of every result and random state. Each set-up's dataset has a length of its own, which
shows in the names of its plans.
"""

import hashlib
import itertools
import json
import os
import pickle
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils import data

EPOCHS = 3
BATCH = 8
ROOT = sys.argv[1]


def image(number):
    return f"{ROOT}/images/{number:04}.jpg"


def mask(number):
    return f"{ROOT}/masks/{number:04}.png"


def scrambled(index):
    """No record tells it, so files that are numbered so can only be learned."""
    return (index * 37 + 11) % 300


def read(path):
    with open(path, "rb") as file:
        return sum(file.read())


def load(*paths, read=read):
    noise = random.random() + np.random.rand() + torch.rand(()).item()
    return " ".join(os.path.relpath(path, ROOT) for path in paths), sum(map(read, paths)) + noise


class Folder(data.Dataset):
    def __init__(self, size, first=0):
        self.samples = self.imgs = [(image(first + n), n % 3) for n in range(size)]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return load(self.samples[index][0])


class Sized(data.Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size


class TwoFolders(Sized):
    def __init__(self, size):
        super().__init__(size)
        self.root = Path(ROOT)
        self.rows = [
            {"caption": "A dog.", "x": f"images/{n:04}.jpg", "y": f"masks/{n:04}.png"}
            for n in range(size)
        ]

    def __getitem__(self, index):
        return load(self.root / self.rows[index]["x"], self.root / self.rows[index]["y"])


class Nested(Sized):
    def __init__(self, size):
        super().__init__(size)
        self.reader = SimpleNamespace(samples=[(image(n), 0) for n in range(size)])

    def __getitem__(self, index):
        return load(self.reader.samples[index][0])


class Packed(Sized):
    def __init__(self, size):
        super().__init__(size)
        records = [pickle.dumps({"labels": [n], "image": {"path": image(n)}}) for n in range(size)]
        self.ends = np.cumsum(list(map(len, records)))
        self.buffer = np.frombuffer(b"".join(records), np.uint8)

    def __getitem__(self, index):
        return load(
            pickle.loads(self.buffer[self.ends[index - 1] if index else 0 :])["image"]["path"]
        )


class Numbered(Sized):
    def __getitem__(self, index):
        return load(image(index), mask(index))


class Computed(Sized):
    def __getitem__(self, index):
        return load(image(scrambled(index)), mask(scrambled(index)))


class Batched(Sized):
    def __getitem__(self, index):
        return load(image(scrambled(index)))

    def __getitems__(self, indices):
        assert type(indices) is list
        return [self[index] for index in indices]


class Threaded(Sized):
    pool = None

    def __getitem__(self, index):
        self.pool = self.pool or ThreadPoolExecutor(1)
        return load(
            image(scrambled(index)), read=lambda path: self.pool.submit(read, path).result()
        )


class Labelled(Folder):
    def __getitem__(self, index):
        return load(image(index), mask(index))


class Remapped(Folder):
    def __getitem__(self, index):
        return load(image(scrambled(index)))


class Erratic(Sized):
    def __getitem__(self, index):
        return load(image(random.randrange(300)))


class Stream(data.IterableDataset):
    def __iter__(self):
        return (load(image(n)) for n in torch.randperm(40).tolist())


def buffer_shuffled(items, size, dice):
    buffer = []
    for item in itertools.chain(items, [None] * (size - 1)):
        buffer += [item] if item else []
        if len(buffer) == size or not item:
            place = dice.randint(0, len(buffer) - 1)
            buffer[place], buffer[-1] = buffer[-1], buffer[place]
            yield buffer.pop()


class Shards(data.IterableDataset):
    """Each worker takes every other file, shuffles those in a buffer, and reads them through."""

    def __init__(self):
        self.urls = [image(n) for n in range(40)]

    def __iter__(self):
        worker = data.get_worker_info()
        mine = itertools.islice(({"url": url} for url in self.urls), worker.id, None, 2)
        for shard in buffer_shuffled(mine, 6, random.Random(worker.seed)):
            yield from [load(shard["url"])] * BATCH


class ListSampler(data.Sampler):
    """Counts its runs and draws from two global generators: running it twice would show."""

    def __init__(self, size):
        self.size, self.runs = size, 0

    def __iter__(self):
        self.runs += 1
        order = np.random.permutation(self.size).tolist()
        random.shuffle(order)
        return iter(order[self.runs :] + order[: self.runs])


class Buckets(ListSampler):
    def __iter__(self):
        order = list(super().__iter__())
        yield from [order[start : start + BATCH] for start in range(0, self.size, BATCH)]


class OneByOne(ListSampler):
    def __iter__(self):
        for _ in range(self.size):
            yield random.randrange(self.size)


class Counting:
    """An iterator whose state can be saved."""

    def __init__(self, size):
        self.order, self.place = torch.randperm(size).tolist(), 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.place == len(self.order):
            raise StopIteration
        self.place += 1
        return self.order[self.place - 1]


class Resumable(ListSampler):
    def __iter__(self):
        return Counting(self.size)


class Wrapping(data.DistributedSampler):
    """Deals out what another sampler yields."""

    def __iter__(self):
        self.drawn = list(weighted(self.dataset))
        return (self.drawn[place] for place in super().__iter__())


class Dealing:
    """The second of two processes' batches, after the first few."""

    def __init__(self, sampler):
        self.batch_sampler, self.num_processes = data.BatchSampler(sampler, BATCH, True), 2

    def __iter__(self):
        yield from itertools.islice(self.batch_sampler, 5, None, 2)


class Repeat:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from iter(self.sampler)


class Endless:
    """Makes one iterator, and cuts it into epochs."""

    def __init__(self, dataset):
        self.batches = data.BatchSampler(data.RandomSampler(dataset), BATCH, False)
        self.dataset = dataset
        self.iterator = iter(data.DataLoader(dataset, batch_sampler=Repeat(self.batches)))

    def __iter__(self):
        return itertools.islice(self.iterator, len(self.batches))


def loader(dataset, sampler=None, **options):
    options.setdefault("shuffle", sampler is None)
    options.setdefault("batch_size", BATCH)
    return data.DataLoader(dataset, sampler=sampler and sampler(dataset), **options)


def seeded():
    return torch.Generator().manual_seed(5)


def distributed(dataset):
    return data.DistributedSampler(dataset, num_replicas=2, rank=1, seed=3)


def weighted(dataset):
    return data.WeightedRandomSampler(range(1, len(dataset) + 1), 64)


SETUPS = {
    "shuffle": lambda: loader(Folder(60)),
    "fork": lambda: loader(Folder(61), num_workers=2),
    "persistent": lambda: loader(Folder(62), num_workers=2, persistent_workers=True),
    "unbatched": lambda: loader(Folder(63), batch_size=None),
    "drop_last": lambda: loader(Folder(64), drop_last=True),
    "sequential": lambda: loader(Folder(65), shuffle=False),
    "generator": lambda: loader(Folder(66), generator=seeded()),
    "distributed": lambda: loader(Folder(167), distributed),
    "weighted": lambda: loader(Folder(68), weighted),
    "replacement": lambda: loader(Folder(69), lambda d: data.RandomSampler(d, replacement=True)),
    "subset_sampler": lambda: loader(Folder(70), lambda d: data.SubsetRandomSampler(range(9, 70))),
    "subset": lambda: loader(data.random_split(Folder(100), [71, 29])[0]),
    "concat": lambda: loader(Folder(30) + data.Subset(Folder(90, first=100), range(42))),
    "two_folders": lambda: loader(TwoFolders(73)),
    "custom_sampler": lambda: loader(Folder(74), lambda d: ListSampler(len(d))),
    "custom_batches": lambda: data.DataLoader(Folder(75), batch_sampler=Buckets(75)),
    "endless": lambda: Endless(Folder(76)),
    "nested": lambda: loader(Nested(77)),
    "packed": lambda: loader(Packed(78)),
    "counting": lambda: loader(Folder(79), lambda d: Resumable(len(d))),
    "wrapping": lambda: loader(Folder(59), lambda d: Wrapping(d, 2, 0)),
    "dealing": lambda: data.DataLoader(
        Folder(150), batch_sampler=Dealing(data.SubsetRandomSampler(range(6, 150)))
    ),
    "numbered": lambda: loader(Numbered(89)),
    "shards": lambda: data.DataLoader(Shards(), batch_size=BATCH, num_workers=2),
    "computed": lambda: loader(Computed(80)),
    "computed_fork": lambda: loader(data.Subset(Computed(99), range(9, 90)), num_workers=2),
    "computed_spawn": lambda: loader(
        Computed(82), num_workers=1, multiprocessing_context="spawn", persistent_workers=True
    ),
    "batched": lambda: loader(Batched(83)),
    "threaded": lambda: loader(Threaded(84), num_workers=1),
    "labelled": lambda: loader(Labelled(85)),
    "remapped": lambda: loader(Remapped(86)),
    "erratic": lambda: loader(Erratic(87)),
    "one_by_one": lambda: loader(Folder(88), lambda d: OneByOne(len(d))),
    "stream": lambda: data.DataLoader(Stream(), batch_size=BATCH),
}


def train(name):
    random.seed(1)
    np.random.seed(2)
    torch.manual_seed(3)
    batches, digest, epochs = SETUPS[name](), hashlib.sha256(), []
    for epoch in range(EPOCHS):
        if hasattr(getattr(batches, "sampler", None), "set_epoch"):
            batches.sampler.set_epoch(epoch)
        epochs.append([])
        for names, values in batches:
            epochs[-1] += (names if isinstance(names, str) else " ".join(names)).split()
            digest.update(np.asarray(values * torch.rand(())).tobytes())
        for generator in (torch.default_generator, getattr(batches, "generator", None)):
            digest.update(generator.get_state().numpy().tobytes() if generator else b"")
        digest.update(repr((random.getstate(), np.random.get_state())).encode())
    dataset = batches.dataset
    label = type(dataset).__name__ + (f"[{len(dataset)}]" if hasattr(dataset, "__len__") else "")
    return {"name": name, "dataset": label, "epochs": epochs, "digest": digest.hexdigest()}


if __name__ == "__main__":
    for name in sys.argv[2:] or SETUPS:
        print(json.dumps(train(name)), flush=True)
