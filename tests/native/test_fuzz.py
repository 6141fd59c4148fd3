"""Mangled requests and records: no crash and no wrong byte. tools/test-loops adds sanitizers."""

import random

import pytest
from xxhash import xxh3_64_intdigest

from cachefs.engines.direct import abi, native
from cachefs.native import _core
from cachefs.state.board import FEEDER_LANE
from cachefs.store.record import PIECE_BYTES, PIECE_HEADER, Codec
from tests.native.rig import PASSED_ON, Rig, random_request, request
from tests.semantics.effort import SCALE, SEED

EDGES = [0, 1, 0x7F, 0xFF, 0xFFFF, 1 << 16, 1 << 20, 1 << 31, (1 << 32) - 1, 1 << 63, (1 << 64) - 1]


def mangled(rng, data, keep=0):
    """The first `keep` bytes are never cut off."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        place = rng.choice([rng.randrange(len(data) + 1), rng.randrange(16) * 4])
        edge = rng.choice(EDGES).to_bytes(8, "little")[: rng.choice([4, 8])]
        new = rng.choice([rng.randbytes(1), edge, edge, rng.randbytes(rng.randrange(300)), None])
        if new is None:
            del data[max(place, keep) :]
        else:
            data[place : place + len(new)] = new
    return bytes(data)


def test_any_request_is_answered_rightly_or_passed_on(tmp_path):
    rng, rig = random.Random(SEED), Rig(tmp_path / "cache", SEED)
    with rig.native_loop() as ask:
        for _ in range(10_000 * SCALE):
            message = mangled(rng, random_request(rng, rig), abi.IN_HEADER.size)
            _, opcode, unique, node, *_ = abi.IN_HEADER.unpack_from(message)
            answer = ask(request(opcode, node, body := message[abi.IN_HEADER.size :], 1, unique))
            if answer in (None, PASSED_ON):
                assert answer or opcode in (abi.FORGET, abi.BATCH_FORGET)
                continue
            assert abi.OUT_HEADER.unpack_from(answer)[::2] == (len(answer), unique)
            if opcode == abi.READ:
                _, offset, size = abi.READ_IN.unpack_from(body)
                assert answer[abi.OUT_HEADER.size :] == rig.content[node][offset : offset + size]


def test_a_request_of_another_length_than_it_states_is_dropped(tmp_path):
    rig = Rig(tmp_path / "cache", 0)
    with rig.native_loop() as ask:
        for message in (b"\1", request(abi.DESTROY, 0)[:-1], request(abi.DESTROY, 0) + b"\0"):
            rig.kernel.send(message)
        assert ask(request(abi.DESTROY, 0, unique=8)) == abi.OUT_HEADER.pack(16, 0, 8)


@pytest.fixture
def rng(tmp_path):
    rig = Rig(tmp_path / "cache", 0)
    native.attach(rig.state, rig.slots, FEEDER_LANE)
    return random.Random(SEED)


def some_data(rng):
    size = rng.choice([1, 5000, PIECE_BYTES, PIECE_BYTES + 1, 3 * PIECE_BYTES - 7])
    return rng.choice([rng.randbytes(size), rng.randbytes(50) * (size // 50 + 1)])[:size]


def test_a_mangled_record_gives_the_right_bytes_or_none(rng):
    verdicts = set()
    for _ in range(150 * SCALE):
        data, stamp, offset = some_data(rng), rng.choice(EDGES), rng.randrange(100) << 20
        record = Codec(compress=True).encode(data, stamp, offset)
        for _ in range(20):
            start, stop = sorted(rng.sample(range(len(data) + 1), 2))
            arguments = stamp, offset, offset + len(data), offset + start, offset + stop
            assert _core.decode(record, *arguments) == data[start:stop]
            decoded = _core.decode(mangled(rng, record), *arguments)
            assert decoded in (None, data[start:stop])
            verdicts.add(decoded is None)
    assert verdicts == {False, True}


def test_a_mangled_frame_behind_a_good_checksum_never_overruns(rng):
    for _ in range(2000 * SCALE):
        data = rng.randbytes(50) * rng.randint(100, 1300)
        frame = mangled(rng, Codec(compress=True).encode(data, 1, 0)[PIECE_HEADER.size :])
        record = PIECE_HEADER.pack(len(frame), xxh3_64_intdigest(frame, 1)) + frame
        size = rng.choice([len(data), len(data) - 1, len(data) + 1])
        decoded = _core.decode(record, 1, 0, size, 0, size)
        assert decoded is None or len(decoded) == size
