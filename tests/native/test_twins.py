"""The native core and the Python loop give the same answers, and leave the same tables."""

import collections
import contextlib
import random

import numpy as np
import pytest

from cachefs.engines.direct import abi, native
from cachefs.engines.direct.pages import PythonPages
from cachefs.native import _core
from cachefs.state.board import FEEDER_LANE
from tests.native.rig import PASSED_ON, Rig, random_request


def converse(rig, loop, seed):
    rng, exchanges = random.Random(seed), []
    with loop() as ask:
        for _ in range(1500):
            message = random_request(rng, rig)
            wanted = rng.sample(rig.nodes, 20)  # there are as many entries
            np.asarray(rig.state.board.priming)[:21] = [20, *wanted]
            exchanges.append((message, ask(message), rig.state.board.priming[0]))
    return exchanges


@pytest.mark.parametrize("seed", range(3))
def test_the_loops_agree(tmp_path, seed):
    python, c = Rig(tmp_path / "python", seed), Rig(tmp_path / "c", seed)
    expected = converse(python, python.python_loop, seed)
    for got, wanted in zip(converse(c, c.native_loop, seed), expected, strict=True):
        assert got == wanted
    assert c.written() == python.written()

    outcomes = collections.defaultdict(set)
    for message, answer, _ in expected:
        _, opcode, _, node, *_ = abi.IN_HEADER.unpack_from(message)
        outcomes[opcode].add(answer == PASSED_ON)
        if opcode == abi.READ and answer != PASSED_ON:
            _, offset, size = abi.READ_IN.unpack_from(message, abi.IN_HEADER.size)
            assert answer[abi.OUT_HEADER.size :] == c.content[node][offset : offset + size]
    assert all(outcomes[opcode] == {False, True} for opcode in (abi.OPEN, abi.READ, abi.GETATTR))


def feed_all(rig, pages):
    nodes, stores = np.array(list(rig.content), np.uint32), []
    rig.state.editor.count_open(int(nodes[2]), 1)
    rig.kernel.setblocking(False)
    while len(nodes):
        count = pages.start_batch(nodes)
        pages.finish_batch()
        for node in nodes[:count].tolist():
            pages.feed(node)
            with contextlib.suppress(BlockingIOError):
                stores.append(rig.kernel.recv(2 << 20))
        nodes = nodes[count:]
    return stores


@pytest.mark.parametrize("seed", range(3))
def test_the_feeders_agree(tmp_path, seed):
    python, c = Rig(tmp_path / "python", seed), Rig(tmp_path / "c", seed)
    stores = feed_all(c, native.pages(c.state, c.slots, c.device.fileno()))
    assert stores == feed_all(python, PythonPages(python.state, python.device.fileno()))
    assert c.written() == python.written()
    assert len(stores) >= 5
    for store in stores:
        node = abi.STORE_OUT.unpack_from(store, abi.OUT_HEADER.size)[0]
        assert store[abi.OUT_HEADER.size + abi.STORE_OUT.size :] == c.content[node]


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda values: values.pop("BARS_OPEN"), KeyError),
        (lambda values: values.update(node_flags=values["writers"]), TypeError),
        (lambda values: values.update(PIECE_BYTES=4096), ValueError),
    ],
)
def test_a_layout_that_the_core_does_not_expect_is_refused(tmp_path, monkeypatch, change, error):
    rig, attach = Rig(tmp_path / "cache", 0), _core.attach
    monkeypatch.setattr(_core, "attach", lambda values: (change(values), attach(values)))
    with pytest.raises(error):
        native.attach(rig.state, rig.slots, FEEDER_LANE)
    with pytest.raises(ValueError, match="attach first"):
        _core.open_loops(rig.slots.server_fds)
