"""The files that a stream opens next are read out of its generators, which stay untouched."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest

from cachefs.orders.pytorch.hook import streams

SHARDS = [f"{number:02}.tar" for number in range(30)]


def read(shards):
    for shard in shards:
        with open(shard["url"] if isinstance(shard, dict) else shard) as file:
            yield from ({"url": file.name, "content": b"\0"} for _ in range(4))


def listed():
    for url in SHARDS:
        yield {"url": url}


def shuffled(items, size):
    buffer, dice = [], random.Random(1)

    def pick():
        place = dice.randint(0, len(buffer) - 1)
        buffer[place], buffer[-1] = buffer[-1], buffer[place]
        return buffer.pop()

    for item in items:
        buffer.append(item)
        if len(buffer) == size:
            yield pick()
    while buffer:
        yield pick()


def resampled():
    own = SimpleNamespace(urls=SHARDS, dice=random.Random(2))
    for _ in range(20):
        yield own.dice.choice(own.urls)


def shuffled_in_place():
    dice, urls = random.Random(3), list(SHARDS)
    dice.shuffle(urls)
    yield from read(urls[1::2])


def numbered():
    urls = SHARDS
    for number in np.random.default_rng(4).permutation(len(urls)):
        with open(urls[number]):
            yield from [{"url": urls[number]}] * 4


def interleaved():
    parts = [read(SHARDS[start::3]) for start in range(3)]
    for samples in itertools.zip_longest(*parts):
        yield from samples


STREAMS = {
    "walked": lambda: read(SHARDS),
    "shuffled_in_place": shuffled_in_place,
    "numbered": numbered,
    "split": lambda: read(itertools.islice(itertools.islice(listed(), 1, None, 2), 1, None, 2)),
    "buffer": lambda: read(shuffled(listed(), 8)),
    "split_then_buffer": lambda: read(shuffled(itertools.islice(listed(), 1, None, 2), 100)),
    "buffer_then_split": lambda: read(itertools.islice(shuffled(listed(), 8), 1, None, 2)),
    "samples_in_a_buffer": lambda: shuffled(read(SHARDS), 3),
    "both_in_buffers": lambda: shuffled(read(shuffled(listed(), 8)), 2),
    "resampled": lambda: read(resampled()),
    "interleaved": interleaved,
}


@pytest.fixture
def told(tmp_path, monkeypatch):
    """The plans that the hook sends, each a list of names."""
    plans = []

    def send(kind, paths, anew, **_):
        plans.extend([[]] if anew else [])
        plans[-1] += [path.rpartition("/")[2] for path in paths]

    monkeypatch.chdir(tmp_path)
    for name in SHARDS:
        (tmp_path / name).touch()
    monkeypatch.setattr(streams, "link", SimpleNamespace(send=send))
    monkeypatch.setattr(streams, "EAGER_LOOKS", 10**6)
    return plans


def watched(samples):
    stream, urls = streams.Stream(), []
    for sample in samples:
        urls.append(sample["url"])
        stream.look(None, samples)
    return urls


@pytest.mark.parametrize("name", STREAMS)
def test_all_shards_but_the_first_are_told_once_and_in_order(name, told):
    urls = watched(STREAMS[name]())
    assert urls == [sample["url"] for sample in STREAMS[name]()]
    assert len(told) == 1, told
    plan = told[0]
    if name == "resampled":  # it would go on for ever
        assert plan[:19] == urls[4::4]
    elif name == "both_in_buffers":
        assert plan == [shard["url"] for shard in shuffled(listed(), 8)][1:]
    elif name == "samples_in_a_buffer":
        assert plan == SHARDS[1:]
    else:
        assert plan == list(dict.fromkeys(urls))[3 if name == "interleaved" else 1 :]


def test_a_long_list_is_told_in_pieces(told, monkeypatch):
    monkeypatch.setattr(streams, "HORIZON_FILES", 8)
    watched(read(SHARDS))
    assert told == [SHARDS[1:]]


def test_a_stride_over_samples_is_soon_not_taken_for_one_over_shards(told):
    watched(itertools.islice(read(SHARDS), 0, None, 2))
    assert len(told) <= 4
    assert told[-1] == SHARDS[-len(told[-1]) :]


def test_a_stream_without_files_tells_nothing(told):
    watched({"url": word} for word in ["no", "such", "files"])
    assert told == []
