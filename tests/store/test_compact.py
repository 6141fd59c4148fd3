"""Compaction renumbers every row and must change nothing that a name leads to."""

import random
import stat

import numpy as np
import pytest

from cachefs.attrs import Attrs
from cachefs.state.columns import BLOCKS, ENTRIES, NODES, RETIRED, ROOT
from cachefs.state.compact import compact
from cachefs.state.editor import Editor
from cachefs.state.tables import Tables

BLOCK_BYTES = 4096


def churned(seed, files, dead_share):
    rng, tables = random.Random(seed), Tables(BLOCK_BYTES, 1, 1 << 16)
    editor = Editor(tables)
    editor.reset()
    editor.reindex()
    folders, entries = [ROOT], []
    for number in range(files):
        entry = editor.ensure_entry(rng.choice(folders), b"name %d" % number)
        kind = rng.choices([stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR], [20, 2, 1])[0]
        size = rng.randrange(3 * BLOCK_BYTES)
        node = editor.add_node(
            entry, Attrs(number + 9, size, 0, 0, 0, 0, kind, 1, 0, 0, 0), b"target %d" % number
        )
        editor.point(entry, node)
        if kind == stat.S_IFDIR:
            folders.append(entry)
            continue
        entries.append(entry)
        if kind == stat.S_IFREG and rng.random() < 0.8:
            editor.ensure_stamp(node)
            for zone in tables.zones(0, size):
                row = editor.add_block(node, zone, lambda row: False)
                if segment := rng.randrange(3):
                    editor.place(segment, [(row, zone, row, 1)])
        if rng.random() < 0.05:  # a hard link, which outlives the first name
            editor.point(editor.ensure_entry(ROOT, b"link %d" % number), node)
            editor.point(entry, 0)
        elif rng.random() < dead_share:
            editor.point(entry, 0)
            editor.mark(node, RETIRED)
        editor.set_pinned(entry, rng.random() < 0.02)
    return tables, editor, np.array(rng.sample(entries, 50), np.uint32)


def described(tables):
    found = {}
    for entry in range(ROOT, tables.counts[ENTRIES]):
        node = tables.entry_node[entry]
        if node or tables.entry_pinned[entry]:
            is_link = stat.S_ISLNK(tables.modes[node])
            found[tables.path(entry)] = (
                tables.entry_pinned[entry],
                tables.attrs(node),
                tables.node_stamp[node],
                is_link and tables.text_at(tables.node_data[node]),
                [
                    tables.record(row)
                    for row, *_ in tables.locate(node, 0, 0 if is_link else tables.sizes[node])
                ],
                all(tables.block_node[row] == node for row in tables.blocks(node)),
            )
    return found


@pytest.mark.parametrize("seed", range(3))
def test_names_pins_plans_and_blocks_survive(seed):
    tables, editor, plan = churned(seed, 4000, dead_share=0.7)
    before, planned = described(tables), [tables.path(entry) for entry in plan]
    rows = sum(tables.counts[kind] for kind in (ENTRIES, NODES, BLOCKS))
    assert compact(tables, editor, [plan])
    editor.reindex()
    assert described(tables) == before
    assert [tables.path(entry) for entry in plan] == planned
    assert sum(tables.counts[kind] for kind in (ENTRIES, NODES, BLOCKS)) < rows / 2
    for entry in range(ROOT + 1, tables.counts[ENTRIES]):
        assert tables.find(tables.entry_parent[entry], tables.name(entry)) == entry
    for node in range(ROOT, tables.counts[NODES]):
        assert tables.entry_node[tables.node_entry[node]] == node
    assert not compact(tables, editor, [plan])


def test_few_dead_rows_are_left_alone():
    tables, editor, plan = churned(0, 4000, dead_share=0.1)
    counts = list(tables.counts)
    assert not compact(tables, editor, [plan])
    assert list(tables.counts) == counts


def test_tables_that_were_saved_while_rows_were_given_back_are_compacted():
    tables, editor, plan = churned(0, 4000, dead_share=0.7)
    before = described(tables)
    node = editor.add_node(ROOT, Attrs(1, 9, 0, 0, 0, 0, stat.S_IFREG, 1, 0, 0, 0))
    editor.ensure_stamp(node), editor.clear_stamp(node), editor.mark(node, RETIRED)
    editor.withdraw_blocks(rows := np.array([tables.node_data[node]]))
    editor.rows.vacate(BLOCKS, rows)
    assert compact(tables, editor, [plan])
    editor.reindex()
    assert described(tables) == before
