"""Loads the columns of format 1 into today's. Its records are read as they are.

There a pin was one byte, a node had all of its attributes to itself, and a file had a row for each
of its zones, one after another.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

_CHANGED = {"entry_pinned", "node_attrs", "profiles", "block_start", "block_size"}


def load_format_1(
    columns: dict[str, np.ndarray], load: Callable[[str, np.ndarray], None], block_bytes: int
) -> np.ndarray:
    """`load` fills an array with the saved column of that name. Returns the rows of `profiles`."""
    for name in columns.keys() - _CHANGED:
        load(name, columns[name])
    profiles = _load_attrs(columns["node_attrs"], load)
    pinned = np.zeros(len(columns["entry_pinned"]), np.uint8)
    load("entry_pinned", pinned)
    columns["entry_pinned"][:] = pinned != 0

    rows = np.flatnonzero(columns["block_segment"])
    nodes = columns["block_node"][rows]
    starts = (rows - columns["node_data"][nodes]) * block_bytes
    file_sizes = columns["node_attrs"].view(np.int64)[nodes, 1]
    columns["block_start"][rows] = starts
    columns["block_size"][rows] = np.minimum(file_sizes - starts, block_bytes)
    return profiles


def _load_attrs(target: np.ndarray, load: Callable[[str, np.ndarray], None]) -> np.ndarray:
    old = np.zeros((len(target), 9), np.uint64)
    load("node_attrs", old)
    target.view(np.uint64)[:, :5] = old[:, [0, 1, 3, 4, 5]]
    shared = np.empty((len(old), 3), np.uint64)
    shared[:, 0] = old[:, 2] - (old[:, 1] >> np.uint64(9))
    shared.view(np.uint32)[:, 2:] = old.view(np.uint32)[:, 13:17]
    # Row 0 has only zeros, and so stays first.
    profiles, numbers = np.unique(shared.view("V24").ravel(), return_inverse=True)
    target.view(np.uint32)[:, 10] = old.view(np.uint32)[:, 12]
    target.view(np.uint32)[:, 11] = numbers
    return profiles.view(np.uint8).reshape(len(profiles), -1)
