"""Asks for the kernel to forget a name or a node.

A notification can block behind a request that the keeper has yet to answer, so the keeper never
sends one. It counts up in shared memory, which cannot block, fill or be lost in a crash, and a
process that answers no requests follows.
"""

from __future__ import annotations

import time
from collections import deque

import numpy as np

from cachefs.state.columns import ENTRIES, GROUP_ROWS, NODES, Flag
from cachefs.state.mount import MountState
from cachefs.state.ordering import fence
from cachefs.state.tables import Tables, runs_of

SHORT_TIMEOUT_S = 1.0  # for names that are absent

_PATIENCE_S = 10.0
_MOST_ABSENT = 4096


def unsent(tables: Tables, kind: int) -> list[int]:
    """The ENTRIES or NODES that the kernel has yet to be told to forget."""
    columns = (
        (tables.entry_asked, tables.entry_sent, tables.entry_groups_asked)
        if kind == ENTRIES
        else (tables.node_asked, tables.node_sent, tables.node_groups_asked)
    )
    asked, sent, groups = (np.asarray(column) for column in columns)
    rows = tables.counts[kind]
    runs = runs_of(groups[: rows // GROUP_ROWS + 1], 0, rows)
    found = (run.start + np.flatnonzero(asked[run] != sent[run]) for run in runs)
    return [row for each in found for row in each.tolist()]


class Invalidations:
    def __init__(self, state: MountState) -> None:
        self._tables, self._editor, self._board = state.tables, state.editor, state.board
        self._absent: deque[tuple[float, int, bytes]] = deque(maxlen=_MOST_ABSENT)

    def entry(self, entries: np.ndarray | int) -> None:
        self._editor.ask_to_forget(ENTRIES, entries)
        self._board.invalidation_bell.ring()

    def node(self, node: np.ndarray | int) -> None:
        """Its attributes and its pages."""
        self._editor.ask_to_forget(NODES, node)
        self._board.invalidation_bell.ring()

    def note_absent(self, folder: int, name: bytes) -> None:
        """The kernel is about to be told so, and will remember it for a moment."""
        self._absent.append((time.monotonic() + SHORT_TIMEOUT_S, folder, name))

    def wait_until_sent(self) -> None:
        """For a command, after which the kernel must hold nothing outdated, not even an absence."""
        absent = {
            (folder, name) for until, folder, name in list(self._absent) if until > time.monotonic()
        }
        if absent:
            self.entry(np.array([self._editor.ensure_entry(*place) for place in absent]))
        deadline = time.monotonic() + _PATIENCE_S
        while time.monotonic() < deadline:
            if not unsent(self._tables, ENTRIES) and not unsent(self._tables, NODES):
                return
            time.sleep(0.002)

    def is_pending(self, node: int) -> bool:
        return self._tables.node_asked[node] != self._tables.node_sent[node]

    def wait_for_node(self, node: int) -> bool:
        """False if it gave up. Not for a request during which the kernel locks the node's pages."""
        deadline = time.monotonic() + SHORT_TIMEOUT_S
        while self.is_pending(node):
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.0005)
        return True

    def wait_for_feeder(self, node: int) -> None:
        """Once the feeder would refuse `node`, wait out a store of its pages that is under way."""
        fence()
        while self._board.flags[Flag.FEEDING] == node:
            time.sleep(0.0005)
