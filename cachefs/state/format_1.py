"""Loads the columns of format 1 into today's. Its records are read as they are.

There a pin was one byte, and a file had a row for each of its zones, one after another.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np


def load_format_1(
    columns: dict[str, np.ndarray], load: Callable[[str, np.ndarray], None], block_bytes: int
) -> None:
    """`load` fills an array with the saved column of that name."""
    for name in columns.keys() - {"entry_pinned", "block_start", "block_size"}:
        load(name, columns[name])
    pinned = np.zeros(len(columns["entry_pinned"]), np.uint8)
    load("entry_pinned", pinned)
    columns["entry_pinned"][:] = pinned != 0

    rows = np.flatnonzero(columns["block_segment"])
    nodes = columns["block_node"][rows]
    starts = (rows - columns["node_data"][nodes]) * block_bytes
    file_sizes = columns["node_attrs"].view(np.int64)[nodes, 1]
    columns["block_start"][rows] = starts
    columns["block_size"][rows] = np.minimum(file_sizes - starts, block_bytes)
