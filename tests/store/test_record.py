import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cachefs.store.record import PIECE_BYTES, Codec, DamagedError, plain_length

STAMP, OFFSET = 0xFFFFFFFFFFFFFFF1, 1 << 20


def decode(record, length, start=0, stop=None, stamp=STAMP, offset=OFFSET):
    stop = length if stop is None else stop
    place = offset, offset + length, offset + start, offset + stop
    return b"".join(Codec().decode(memoryview(record), stamp, *place))


def mixed(length, noise_bytes):
    return random.Random(length).randbytes(min(noise_bytes, length)).ljust(length, b"a")


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(1, 4 * PIECE_BYTES), st.integers(0, 4 * PIECE_BYTES), st.booleans(), st.data())
def test_any_range_comes_back(length, noise_bytes, compress, data):
    block = mixed(length, noise_bytes)
    start = data.draw(st.integers(0, length - 1))
    stop = data.draw(st.integers(start + 1, length))
    record = Codec(compress).encode(block, STAMP, OFFSET)
    assert len(record) <= plain_length(length)
    assert decode(record, length, start, stop) == block[start:stop]


@pytest.mark.parametrize(
    ("length", "noise_bytes", "shrinks"),
    [(100_000, 0, True), (100_000, 100_000, False), (4095, 0, False), (4096, 0, True)],
)
def test_only_what_pays_is_compressed(length, noise_bytes, shrinks):
    block = mixed(length, noise_bytes)
    assert (len(Codec(True).encode(block, STAMP, 0)) < plain_length(length)) == shrinks
    assert len(Codec(False).encode(block, STAMP, 0)) == plain_length(length)


@pytest.mark.parametrize("block", [mixed(200, 200), mixed(70_000, 20)], ids=["plain", "zstd"])
def test_every_flip_and_every_cut_is_noticed(block):
    record = Codec(True).encode(block, STAMP, OFFSET)
    for place in range(len(record)):
        flipped = bytearray(record)
        flipped[place] ^= 1
        for damaged in (bytes(flipped) + bytes(PIECE_BYTES), record[:place]):
            with pytest.raises(DamagedError):
                decode(damaged, len(block))


def test_another_version_another_place_and_a_hole_fail_alike():
    record = Codec().encode(b"content", STAMP, OFFSET)
    for stored, stamp, offset in [
        (record, STAMP - 2, OFFSET),
        (record, STAMP, 0),
        (bytes(len(record)), STAMP, OFFSET),
    ]:
        with pytest.raises(DamagedError):
            decode(stored, 7, stamp=stamp, offset=offset)
