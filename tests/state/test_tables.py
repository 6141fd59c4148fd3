import itertools
import os
import random
import stat

import numpy as np
import pytest

from cachefs.attrs import Attrs
from cachefs.state.board import EVENT, Board, TrailReader
from cachefs.state.columns import (
    BLOCKS,
    DIRTY,
    ENTRIES,
    EVENT_BYTES,
    HELD,
    NODES,
    PROFILES,
    RETIRED,
    ROOT,
    TABLES,
    TRAIL_EVENTS,
    Writer,
)
from cachefs.state.editor import Editor
from cachefs.state.invalidations import unsent
from cachefs.state.tables import Stored, Tables


@pytest.fixture
def tables():
    return Tables(block_bytes=4096, lanes=2, rows=1 << 15)


@pytest.fixture
def editor(tables):
    made = Editor(tables)
    made.reset()
    made.reindex()
    return made


def file_attrs(ino, size=0):
    return Attrs(ino, size, 0, 0, 0, 0, stat.S_IFREG | 0o644, 1, 0, 0, 0)


def test_names_agree_with_a_dictionary_through_growth_moves_and_reindexing(tables, editor):
    rng, model = random.Random(0), {}
    folders = [editor.ensure_entry(ROOT, b"folder%d" % number) for number in range(20)]
    for step in range(12_000):
        place = rng.choice(folders), rng.randbytes(rng.randint(1, 3))
        if step % 10 == 9 and place not in model:
            old, entry = model.popitem()
            editor.place_entry(entry, *place)
            model[place] = entry
            assert tables.find(*old) == 0
        else:
            entry = editor.ensure_entry(*place)
            assert model.setdefault(place, entry) == entry
    assert len(set(model.values())) == len(model) > 4096
    for _ in range(2):
        assert {place: tables.find(*place) for place in model} == model
        assert tables.find(folders[0], b"absent") == 0
        editor.reindex()


def test_children_and_below_agree_with_a_scan(tables, editor):
    rng, folders = np.random.default_rng(0), [ROOT]
    for step in range(40):
        folders.append(editor.ensure_entry(int(rng.choice(folders)), b"folder%d" % step))
        among = folders if step % 13 == 0 else folders[-1:]
        names = [b"%d-%d" % (step, number) for number in range(700)]
        made = editor.ensure_entries(rng.choice(among, 700).astype(np.uint32), names)
        editor.place_entry(int(made[0]), int(rng.choice(folders)), b"moved%d" % step)
    for _ in range(2):
        parents = tables.used(tables.entry_parent, ENTRIES)
        for folder in folders:
            assert tables.children(folder).tolist() == np.flatnonzero(parents == folder).tolist()
            inside = np.arange(len(parents)) == folder
            for _ in folders:
                inside |= inside[parents]
            assert tables.below([folder]).tolist() == np.flatnonzero(inside).tolist()
        editor.reindex()


def test_attributes_come_back_as_they_were_and_share_what_they_can(tables, editor):
    rng = random.Random(0)
    for number in range(500):
        size, blocks = rng.choice([(0, 8), (1 << 62, 0), (4000, 8), (1, (1 << 64) - 1)])
        attrs = Attrs(number, size, blocks, -5, 6, 7, 0o100644, 2, 1 << 31, number % 2, 9)
        assert tables.attrs(editor.add_node(ROOT, attrs)) == attrs
    assert tables.counts[PROFILES] == 2 + 8


def test_a_checkpoint_sees_one_moment_whatever_changes_while_it_is_read(tables, editor):
    rng, saved, columns = random.Random(0), {}, editor.lasting_columns()

    def change(count):
        for _ in range(count):
            entry = editor.ensure_entry(ROOT, rng.randbytes(30))
            editor.point(entry, node := editor.add_node(entry, file_attrs(entry, 9000)))
            editor.ensure_stamp(node)
            store(tables, editor, node, *rng.choice([(0, 10), (5000, 5010)]))
            old = rng.randint(2, node)
            editor.update(old, file_attrs(old, rng.randrange(9000, 99999)))
            editor.unplace(tables.blocks(old))
            editor.set_pinned(np.array([rng.randint(2, entry)]), rng.randrange(9))

    for count, is_saved in [(2900, True), (3, True), (3, False), (0, True), (0, True)]:
        change(count)
        rows = {name: tables.counts[kind] for name, (_, kind) in columns.items()}
        expected = {name: columns[name][0][: rows[name]].tobytes() for name in rows}
        pages, read = editor.changes.begin(rows, {n: len(p) for n, p in saved.items()}), {}
        for name, numbers in pages.items():
            change(count and 1)
            read[name] = [
                editor.changes.read(name, n)
                if editor.changes.is_wanted(name, n)
                else saved[name][n]
                for n in numbers
            ]
        editor.changes.end(is_saved)
        assert {name: b"".join(each) for name, each in read.items()} == expected
        saved = read if is_saved else saved


def test_vacated_rows_are_used_again_blank_and_the_tables_shrink(tables, editor):
    def make(name):
        is_known, entry = bool(tables.find(ROOT, name)), editor.ensure_entry(ROOT, name)
        editor.point(entry, node := editor.add_node(entry, file_attrs(7, 9000)))
        assert (tables.node_flags[node], tables.node_data[node]) == (0, 0)
        assert (tables.checked_at[entry], tables.admitted[node]) == (is_known, 0)
        editor.trust(entry, 1.0, 2.0), editor.admit(node, 5), editor.ensure_stamp(node)
        return entry, node, store(tables, editor, node, 5000, 5010)

    def give_back(files, revived=()):
        entries, nodes, rows = map(np.array, zip(*files, strict=True))
        editor.unplace(rows)
        for entry, node, _ in files:
            editor.point(entry, 0), editor.clear_stamp(node), editor.mark(node, RETIRED)
        with editor.rows.noting_revivals():
            for name in revived:
                editor.ensure_entry(ROOT, name)
            nodes, entries = editor.withdraw_nodes(nodes), editor.withdraw_entries(entries)
        rows = np.flatnonzero(np.isin(tables.used(tables.block_node, BLOCKS), nodes))
        editor.withdraw_blocks(rows)
        for kind, gone in ((BLOCKS, rows), (NODES, nodes), (ENTRIES, entries)):
            editor.rows.vacate(kind, gone)

    kept = make(b"kept")
    before = list(tables.counts)
    files, last = [make(b"%05d" % number) for number in range(5000)], make(b"last")
    most = list(tables.counts)
    give_back(files, revived=[b"00003"])
    assert (tables.find(ROOT, b"00003"), tables.find(ROOT, b"00004")) == (files[3][0], 0)
    files = [make(b"%05d" % number) for number in range(3, 4000)]
    assert list(tables.counts) == most
    for _ in range(2):
        assert [tables.find(ROOT, b"%05d" % n) for n in range(3, 4000)] == [f[0] for f in files]
        assert sorted(tables.with_inode(7)) == sorted(node for _, node, _ in [kept, last, *files])
        assert all(tables.locate(n, 5000, 5010) == [(row, 5000, 5010)] for _, n, row in files)
        editor.reindex()
    give_back([*files, last])
    assert list(tables.counts) == before
    assert tables.path(kept[0]) == b"kept"


def test_a_moved_folder_takes_what_is_below_it(tables, editor):
    old, new = editor.ensure_entry(ROOT, b"old"), editor.ensure_entry(ROOT, b"new")
    inner = editor.ensure_entry(old, b"inner")
    leaf = editor.ensure_entry(inner, b"\xff\n")
    editor.place_entry(inner, new, b"moved")
    assert tables.path(leaf) == b"new/moved/\xff\n"
    assert tables.below([new]).tolist() == [new, inner, leaf]
    assert tables.below([old]).tolist() == [old]


def test_an_inode_leads_to_its_newest_node(tables, editor):
    newest = {}
    for number in range(10_000):
        ino = (number % 3000) << 20 | 1 << 63
        newest[ino] = editor.add_node(ROOT, file_attrs(ino))
    assert {ino: next(tables.with_inode(ino)) for ino in newest} == newest
    assert list(tables.with_inode(7)) == []


def store(tables, editor, node, start, stop):
    row = editor.add_block(node, range(start, stop), lambda row: False)
    editor.place(1, [(row, range(start, stop), 0, 10)])
    return row


@pytest.mark.parametrize("seed", range(3))
def test_locate_agrees_with_a_map_of_every_byte(tables, editor, seed):
    rng, size = random.Random(seed), 10 * 4096 + 5
    nodes = [editor.add_node(ROOT, file_attrs(ino, size)) for ino in range(3)]
    model = {node: np.zeros(size, int) for node in nodes}
    for step in range(2000):
        editor.ensure_stamp(node := rng.choice(nodes))
        start = rng.randrange(size) * (rng.random() < 0.9)
        stop = min(start + rng.choice([1, 300, 9000]), size)
        parts = tables.locate(node, start, stop)
        assert [row for row, a, b in parts for _ in range(a, b)] == model[node][start:stop].tolist()
        assert all(a // 4096 == (b - 1) // 4096 for _, a, b in parts)
        for row, begin, end in parts:
            if not row:
                model[node][begin:end] = store(tables, editor, node, begin, end)
            elif rng.random() < 0.5:
                editor.unplace(np.array([row]))
                model[node][model[node] == row] = 0
        if step % 100 == 0:
            editor.reindex()
        assert tables.stored_bytes[node] == np.count_nonzero(model[node])
        assert set(tables.blocks(node).tolist()) == set(model[node].tolist()) - {0}
    assert tables.counts[BLOCKS] < 1000  # rows are used again


def test_rows_cost_in_proportion_to_what_is_stored(tables, editor):
    node = editor.add_node(ROOT, file_attrs(1))
    for size in range(200 << 30, (200 << 30) + 100):  # a sparse file that is appended to
        editor.update(node, file_attrs(1, size + 1))
        editor.ensure_stamp(node)
        editor.unplace(np.array([store(tables, editor, node, size, size + 1)]))
        editor.clear_stamp(node)
    assert tables.counts[BLOCKS] == 3


def test_blocks_are_found_as_their_index_grows(tables, editor):
    editor.ensure_stamp(node := editor.add_node(ROOT, file_attrs(1, 1 << 40)))
    starts = range(0, 1 << 40, (1 << 27) + 4096)
    rows = {start: store(tables, editor, node, start, start + 9) for start in starts}
    assert all(tables.locate(node, s, s + 9) == [(row, s, s + 9)] for s, row in rows.items())


def test_how_much_is_stored_follows_the_blocks(tables, editor):
    node, empty = (editor.add_node(ROOT, file_attrs(n, size)) for n, size in enumerate([9000, 0]))

    def stored():
        (how,) = tables.how_stored(np.array([node]))
        assert tables.is_stored(node) == (how == Stored.WHOLE)
        return how

    assert stored() == Stored.NOTHING and not tables.is_stored(empty)
    editor.ensure_stamp(node), editor.ensure_stamp(empty)
    assert stored() == Stored.NOTHING and tables.is_stored(empty)
    first, second, third = tables.zones(0, 9000)
    for zone, expected in (second, Stored.PART), (first, Stored.START), (third, Stored.WHOLE):
        store(tables, editor, node, zone.start, zone.stop)
        assert stored() == expected
    editor.reindex()
    assert stored() == Stored.WHOLE
    editor.unplace(tables.blocks(node)[::2])
    assert stored() == Stored.PART
    editor.mark(node, DIRTY)
    assert stored() == Stored.NOTHING


def test_only_the_editor_can_change_the_keepers_columns(tables):
    for column in TABLES:
        if column.writers != Writer.LANE:
            assert getattr(tables, column.name).readonly == (column.writers == Writer.KEEPER)
        assert not column.lasting or column.writers == Writer.KEEPER


def test_a_change_that_a_checkpoint_would_show_is_marked(tables, editor):
    def saved():
        columns = editor.lasting_columns().values()
        return [column[: tables.counts[kind]].tobytes() for column, kind in columns]

    entry = editor.ensure_entry(ROOT, b"f")
    node = editor.add_node(entry, file_attrs(1, 10))
    for change, *arguments in [
        (editor.point, entry, node),
        (editor.place_entry, entry, ROOT, b"g"),
        (editor.set_pinned, np.array([entry]), True),
        (editor.doubt, entry),
        (editor.trust, entry, 0.5, 1.0),
        (editor.doubt_below, ROOT),
        (editor.update, node, file_attrs(1, 20)),
        (editor.set_main_name, node, ROOT),
        (editor.mark, node, DIRTY),
        (editor.unmark, node, DIRTY),
        (editor.ensure_stamp, node),
        (editor.place, 1, [(1, range(20), 0, 10)]),
        (editor.unplace, np.array([1])),
        (editor.clear_stamp, node),
        (editor.retire_unless_open, node),
    ]:
        before, revision = saved(), editor.revision
        change(*arguments)
        assert saved() != before and editor.revision > revision, change
    editor.trust(ROOT, 1.0, 2.0)
    revision = editor.revision
    editor.mark(node, HELD), editor.count_writer(node, 1), editor.trust(ROOT, 2.0, 3.0)
    assert editor.revision == revision


def test_invalidations_are_found_in_whichever_groups_they_lie(tables, editor):
    editor.set_count(NODES, 20_000)
    editor.ask_to_forget(NODES, np.array([4095, 4096, 19_999]))
    editor.ask_to_forget(ENTRIES, ROOT)
    tables.node_sent[4096] = tables.node_asked[4096]
    assert (unsent(tables, NODES), unsent(tables, ENTRIES)) == ([4095, 19_999], [ROOT])


def test_full_tables_refuse_rather_than_overflow(tables, editor):
    with pytest.raises(OSError, match="memory"):
        for ino in range(1 << 15):
            editor.add_node(ROOT, file_attrs(ino))


def test_the_trail_merges_lanes_in_time_and_counts_what_it_lost():
    assert EVENT.size == EVENT_BYTES
    board = Board(lanes=2)
    reader = TrailReader(board)

    def note(lane, number):
        place = board.trail_ends[lane][0] % TRAIL_EVENTS * EVENT.size
        EVENT.pack_into(board.trails[lane], place, number, 0, 0, 0, 0, 0, number)
        board.trail_ends[lane][0] += 1

    for number in range(10):
        note(number % 2, number)
    assert reader.take()["node"].tolist() == list(range(10))
    for number in range(TRAIL_EVENTS + 5):
        note(0, number)
    assert reader.take()["node"].tolist() == list(range(5, TRAIL_EVENTS + 5))
    assert (reader.lost, len(reader.take())) == (5, 0)


def test_a_node_that_the_origin_renumbers_leaves_nothing_behind_in_the_index(tables, editor):
    kept, node = (editor.add_node(ROOT, file_attrs(7)) for _ in range(2))
    editor.update(node, file_attrs(8))
    assert list(tables.with_inode(8)) == [node]
    with editor.rows.noting_revivals():
        editor.rows.vacate(NODES, editor.withdraw_nodes(np.array([node])))
    assert editor.add_node(ROOT, file_attrs(7)) == node
    assert list(itertools.islice(tables.with_inode(7), 3)) == [node, kept]


def test_keepers_that_are_forked_from_one_supervisor_give_out_different_stamps(editor):
    node = editor.add_node(ROOT, file_attrs(7))
    stamps, (reading, writing) = set(), os.pipe()
    for _ in range(3):
        if not (pid := os.fork()):
            try:
                editor.clear_stamp(node)
                os.write(writing, b"%d" % editor.ensure_stamp(node))
            finally:
                os._exit(0)
        os.waitpid(pid, 0)
        os.set_blocking(reading, False)
        stamps.add(os.read(reading, 32))
    os.close(reading)
    os.close(writing)
    assert len(stamps) == 3
