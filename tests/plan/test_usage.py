import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

from cachefs.attrs import Attrs
from cachefs.cache.usage import Usage
from cachefs.plan import sparse
from cachefs.plan.plan import FOLLOWING, SEEN, Plan
from cachefs.state.board import Board
from cachefs.state.columns import ROOT
from cachefs.state.editor import Editor
from cachefs.state.tables import Tables

FILES, FILE_BYTES = 100, 4096


@pytest.fixture
def usage():
    """Of a full cache, with a plan of all files in the order of their blocks."""
    tables = Tables(block_bytes=FILE_BYTES, lanes=2, rows=1 << 15)
    editor, plan = Editor(tables), Plan(1, "", None, 0)
    editor.reset()
    editor.reindex()
    for number in range(FILES):
        entry = editor.ensure_entry(ROOT, b"%d" % number)
        node = editor.add_node(entry, Attrs(number, 100, 0, 0, 0, 0, 0o100644, 1, 0, 0, 0))
        editor.point(entry, node)
        editor.ensure_stamp(node)
        editor.place(1, [(tables.node_data[node], range(100), 0, 100)])
        plan.extend([entry])
    made = Usage(SimpleNamespace(tables=tables, board=Board(2)), None)
    made.follower.add(plan, time.monotonic())
    made.follower.seal(plan)
    plan.state = FOLLOWING
    return made


def while_the_plan_is_searched(usage, monkeypatch, change):
    """Another thread makes the change, which it can only if the lock is free."""

    def locked():
        if usage.lock.acquire(timeout=5):
            change(usage.follower.plans[0])
            usage.lock.release()

    def next_places(plan, files, search=Plan.next_places):
        places = search(plan, files)
        (thread := threading.Thread(target=locked)).start()
        thread.join()
        return places

    monkeypatch.setattr(Plan, "next_places", next_places)


def test_a_reader_goes_on_during_a_ranking_and_keeps_what_it_has_just_come_to(usage, monkeypatch):
    def read_ten(plan):
        plan.marks[:10], plan.rear, plan.front = SEEN, 10, 10

    while_the_plan_is_searched(usage, monkeypatch, read_ten)
    assert usage.victims(FILES * FILE_BYTES, 1, pins_too=False).tolist() == [FILES]
    assert usage.follower.plans[0].rear == 10


def test_a_plan_may_end_while_its_room_is_counted(usage, monkeypatch):
    while_the_plan_is_searched(usage, monkeypatch, usage.follower.remove)
    with usage.lock:
        assert usage.room.for_look_ahead(FILES * FILE_BYTES, 0, 0).each == {}


def test_a_sparse_array_keeps_its_values_as_it_grows():
    array = sparse.zeros(0, np.uint32)
    for length in (1, 5000, 3_000_000):
        array = sparse.lengthened(array, length)
        array[-1] = length
    assert array[array != 0].tolist() == [1, 5000, 3_000_000]
