"""How servers take turns with the companion, and what they note for the feeder, without a mount."""

import struct

import pytest

from cachefs.engines.direct import companion, priming
from cachefs.state.board import FEEDER_LANE, FIRST_SERVER_LANE, Board
from cachefs.state.columns import Flag
from cachefs.state.tables import Tables

READER, OTHER, FEEDER = 100, 200, 300


class Scene:
    """One ordinary server beside a lone reader. It logs each wait, and none takes any time."""

    def __init__(self):
        self.board, self.log, self.now = Board(FIRST_SERVER_LANE + 2), [], 1000.0
        self.board.pids[FEEDER_LANE] = FEEDER
        self.board.server_bells[1] = self
        self.server = companion.Ordinary(self.board, 1, self)
        self.has_request = True
        for _ in range(20):
            companion.note_open(self.board, READER)

    def monotonic(self):
        return self.now

    def ring(self):
        self.log.append("summoned")

    def wait(self, timeout_s):
        self.log.append("aside")

    def poll(self, timeout_s, most):
        self.log.append("polls" if timeout_s else "sleeps")
        return [(0, 1)] * self.has_request

    def turn(self, companion_moves=True):
        self.board.flags[Flag.COMPANION_BEATS] += companion_moves
        self.server.wait()
        log, self.log = self.log, []
        return log


@pytest.fixture
def scene(monkeypatch):
    made = Scene()
    monkeypatch.setattr(companion, "time", made)
    return made


def test_a_server_stands_aside_only_while_the_companion_moves(scene):
    assert scene.turn() == ["aside", "polls"]
    assert scene.turn(companion_moves=False) == ["polls"]


def test_another_thread_summons_the_servers_once_and_keeps_them_a_while(scene):
    for thread in (OTHER, OTHER, FEEDER):
        companion.note_other_thread(scene.board, thread)
    scene.now += 0.1
    assert scene.turn() == ["summoned", "polls"]
    scene.now += 1
    assert scene.turn()[0] == "aside"


def test_the_feeder_keeps_them_only_for_a_moment(scene):
    companion.note_other_thread(scene.board, FEEDER)
    assert scene.turn() == ["summoned", "polls"]
    scene.now += 0.1
    assert scene.turn()[0] == "aside"


def test_dismissing_the_companion_summons_the_servers(scene):
    companion.dismiss(scene.board)
    assert scene.turn() == ["summoned", "sleeps"]


def test_servers_stop_polling_when_the_reader_stops_unnoticed_by_the_companion(scene):
    scene.has_request = False
    scene.turn(companion_moves=False)
    assert scene.turn(companion_moves=False) == ["sleeps"]


def test_both_forms_of_forget_are_noted():
    tables = Tables(1 << 20, 3, 1 << 12)
    for node in range(1, 10):
        tables.told_until[node] = 5.0
    priming.note_forgotten(tables, 2, memoryview(struct.pack("<Q", 7)))
    priming.note_forgotten(tables, 0, memoryview(struct.pack("<I4x4Q", 2, 4, 1, 6, 3)))
    assert [node for node in range(1, 10) if not tables.told_until[node]] == [2, 4, 6]
