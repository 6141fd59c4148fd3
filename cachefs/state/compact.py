"""Drops the rows that deleted and replaced files have left behind.

Rows are renumbered, which is safe only as a mount begins: the kernel then holds no node, and
stored content is known by its stamp.
"""

from __future__ import annotations

import stat

import numpy as np

from cachefs.state.columns import BLOCKS, ENTRIES, NODES, PROFILES, RETIRED, ROOT, TEXT
from cachefs.state.editor import Editor
from cachefs.state.memory import release
from cachefs.state.tables import Tables

_TOLERATED_DEAD_ROWS = 4096
_TOLERATED_DEAD_SHARE = 0.3


def compact(tables: Tables, editor: Editor, plans: list[np.ndarray]) -> bool:
    """Returns whether it was worth doing. `plans` hold entries, and are renumbered in place."""
    columns = editor.lasting_columns()

    def used(name: str) -> np.ndarray:
        column, kind = columns[name]
        return column[: tables.counts[kind]]

    parents, nodes = used("entry_parent"), used("entry_node")
    retired = used("node_flags") & RETIRED != 0
    if not _may_be_worth_it(tables, retired):
        return False
    entries = ((nodes != 0) & ~retired[nodes]) | (used("entry_pinned") != 0)
    for files in plans:
        entries[files] = True
    entries[[0, ROOT]] = True
    while not entries[above := parents[entries]].all():
        entries[above] = True
    live = np.zeros(len(retired), bool)
    live[nodes[entries]] = True
    live &= ~retired
    live[0] = True
    profiles, shared = (
        used("node_attrs").view(np.uint32)[:, -1],
        np.zeros(len(used("profiles")), bool),
    )
    shared[profiles[live]] = True
    keep = {ENTRIES: entries, NODES: live, BLOCKS: _current_blocks(tables, live), PROFILES: shared}
    total = sum(map(len, keep.values()))
    dead = total - sum(int(rows.sum()) for rows in keep.values())
    if dead < max(_TOLERATED_DEAD_ROWS, total * _TOLERATED_DEAD_SHARE):
        return False

    new = {kind: ((np.cumsum(rows) - 1) * rows).astype(np.uint32) for kind, rows in keep.items()}
    is_link = tables.kinds(slice(len(live))) == stat.S_IFLNK
    data = used("node_data")
    data[~is_link] = new[BLOCKS][data[~is_link]]
    names = used("entry_name")
    texts = [(names, np.flatnonzero(entries)[2:]), (data, np.flatnonzero(live & is_link))]
    values = [[tables.text_at(place) for place in column[rows].tolist()] for column, rows in texts]
    editor.set_count(TEXT, 2)
    for (column, rows), strings in zip(texts, values, strict=True):
        column[rows] = [editor.add_text(string) for string in strings]
    for column, kind in (
        (parents, ENTRIES),
        (nodes, NODES),
        (used("node_entry"), ENTRIES),
        (used("block_node"), NODES),
        (profiles, PROFILES),
        *((files, ENTRIES) for files in plans),
    ):
        column[:] = new[kind][column]
    for column, kind in columns.values():
        if kind != TEXT:
            kept = column[: len(keep[kind])][keep[kind]]
            column[: len(kept)] = kept
            release(column[len(kept) : len(keep[kind])])
    for kind, rows in keep.items():
        editor.set_count(kind, int(rows.sum()))
    # A hard link's node may have been known by a name that is gone.
    named = np.flatnonzero(used("entry_node"))
    owners, primary = used("entry_node")[named], used("node_entry")
    nameless = used("entry_node")[primary[owners]] != owners
    primary[owners[nameless]] = named[nameless]
    return True


def _may_be_worth_it(tables: Tables, retired: np.ndarray) -> bool:
    """By a count that is quick, and too high if anything."""
    total = sum(tables.counts[kind] for kind in (ENTRIES, NODES, BLOCKS, PROFILES))
    named = np.count_nonzero(tables.used(tables.entry_node, ENTRIES))
    stored = np.count_nonzero(tables.used(tables.block_segment, BLOCKS))
    live = 2 * (min(int(named), len(retired)) - np.count_nonzero(retired)) + stored
    return bool(total - live >= max(_TOLERATED_DEAD_ROWS, total * _TOLERATED_DEAD_SHARE))


def _current_blocks(tables: Tables, live: np.ndarray) -> np.ndarray:
    owners = tables.used(tables.block_node, BLOCKS)
    is_first = np.asarray(tables.node_data)[owners] == np.arange(len(owners))
    current = live[owners] & (np.asarray(tables.node_stamp)[owners] != 0)
    current &= is_first | (tables.used(tables.block_segment, BLOCKS) != 0)
    current[0] = True
    return current
