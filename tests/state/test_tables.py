import random
import stat

import pytest

from cachefs.attrs import Attrs
from cachefs.state.board import EVENT, TRAIL_EVENTS, Board, TrailReader
from cachefs.state.tables import ROOT, Tables


@pytest.fixture
def tables():
    made = Tables(block_bytes=4096, lanes=2, rows=1 << 15)
    made.reset()
    made.reindex()
    return made


def file_attrs(ino, size=0):
    return Attrs(ino, size, 0, 0, 0, 0, stat.S_IFREG | 0o644, 1, 0, 0, 0)


def test_names_agree_with_a_dictionary_through_growth_moves_and_reindexing(tables):
    rng, model = random.Random(0), {}
    folders = [tables.ensure_entry(ROOT, b"folder%d" % number) for number in range(20)]
    for step in range(12_000):
        place = rng.choice(folders), rng.randbytes(rng.randint(1, 3))
        if step % 10 == 9 and place not in model:
            old, entry = model.popitem()
            tables.place_entry(entry, *place)
            model[place] = entry
            assert tables.find(*old) == 0
        else:
            entry = tables.ensure_entry(*place)
            assert model.setdefault(place, entry) == entry
    assert len(set(model.values())) == len(model) > 4096
    for _ in range(2):
        assert {place: tables.find(*place) for place in model} == model
        assert tables.find(folders[0], b"absent") == 0
        tables.reindex()


def test_a_moved_folder_takes_what_is_below_it(tables):
    old, new = tables.ensure_entry(ROOT, b"old"), tables.ensure_entry(ROOT, b"new")
    inner = tables.ensure_entry(old, b"inner")
    leaf = tables.ensure_entry(inner, b"\xff\n")
    tables.place_entry(inner, new, b"moved")
    assert tables.path(leaf) == b"new/moved/\xff\n"
    assert tables.below([new]).tolist() == [new, inner, leaf]
    assert tables.below([old]).tolist() == [old]


def test_an_inode_leads_to_its_newest_node(tables):
    newest = {}
    for number in range(10_000):
        ino = (number % 3000) << 20 | 1 << 63
        newest[ino] = tables.add_node(ROOT, file_attrs(ino))
    assert {ino: tables.newest_with_inode(ino) for ino in newest} == newest
    assert tables.newest_with_inode(7) == 0


def test_a_file_that_grows_gets_rows_that_are_no_other_files(tables):
    first, second = (tables.add_node(ROOT, file_attrs(ino, 5000)) for ino in (1, 2))
    old_stamp, _ = tables.ensure_stamp(first), tables.ensure_stamp(second)
    tables.node_stamp[first] = 0
    tables.set_attrs(first, file_attrs(1, 9000))
    assert tables.ensure_stamp(first) != old_stamp
    assert len(tables.blocks(first)) == 3
    assert not set(tables.blocks(first)) & set(tables.blocks(second))


def test_full_tables_refuse_rather_than_overflow(tables):
    with pytest.raises(OSError, match="memory"):
        tables.ensure_stamp(tables.add_node(ROOT, file_attrs(1, 1 << 40)))


def test_the_trail_merges_lanes_in_time_and_counts_what_it_lost():
    board = Board(lanes=2)
    reader = TrailReader(board)

    def note(lane, number):
        place = board.trail_ends[lane][0] % TRAIL_EVENTS * EVENT.size
        EVENT.pack_into(board.trails[lane], place, number, 0, 0, 0, number)
        board.trail_ends[lane][0] += 1

    for number in range(10):
        note(number % 2, number)
    assert reader.take()["node"].tolist() == list(range(10))
    for number in range(TRAIL_EVENTS + 5):
        note(0, number)
    assert reader.take()["node"].tolist() == list(range(5, TRAIL_EVENTS + 5))
    assert (reader.lost, len(reader.take())) == (5, 0)
