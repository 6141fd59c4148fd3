"""Asks for the kernel to forget a name or a node.

A notification can block behind a request that the keeper has yet to answer, so the keeper never
sends one. It counts up in shared memory, which cannot block, fill or be lost in a crash, and the
direct engine's notifier follows. The fusepy engine lets the kernel keep nothing instead.
"""

from __future__ import annotations

import time

import numpy as np

from cachefs.state.board import FEEDER_LANE, Flag
from cachefs.state.memory import Column
from cachefs.state.mount import MountState
from cachefs.state.tables import ENTRIES, NODES, Tables

SHORT_TIMEOUT_S = 1.0  # for names that are absent

_PATIENCE_S = 10.0


def unsent(tables: Tables, invalidations: tuple[Column, Column], kind: int) -> list[int]:
    rows = tables.counts[kind]
    asked, sent = (np.asarray(column[:rows]) for column in invalidations)
    return np.flatnonzero(asked != sent).tolist()


class Invalidations:
    def __init__(self, state: MountState) -> None:
        self._tables, self._board = state.tables, state.board
        self._has_notifier = FEEDER_LANE in state.roles

    def entry(self, entry: int) -> None:
        self._ask(self._tables.entry_invalidations, entry)

    def entries(self, entries: np.ndarray) -> None:
        asked, sent = map(np.asarray, self._tables.entry_invalidations)
        with self._tables.lock:
            counts = asked[entries] + np.uint8(1)
            asked[entries] = counts + (counts == sent[entries])
        self._board.invalidation_bell.ring()

    def node(self, node: int) -> None:
        """Its attributes and its pages."""
        self._ask(self._tables.node_invalidations, node)

    def wait_until_sent(self) -> None:
        tables, deadline = self._tables, time.monotonic() + _PATIENCE_S
        while self._has_notifier and time.monotonic() < deadline:
            entries = unsent(tables, tables.entry_invalidations, ENTRIES)
            if not entries and not unsent(tables, tables.node_invalidations, NODES):
                return
            time.sleep(0.002)

    def is_pending(self, node: int) -> bool:
        asked, sent = self._tables.node_invalidations
        return self._has_notifier and asked[node] != sent[node]

    def wait_for_node(self, node: int) -> None:
        """Not for a request during which the kernel locks the node's pages."""
        deadline = time.monotonic() + SHORT_TIMEOUT_S
        while self.is_pending(node) and time.monotonic() < deadline:
            time.sleep(0.0005)

    def wait_for_feeder(self, node: int) -> None:
        """Once the feeder would refuse `node`, wait out a store of its pages that is under way."""
        while self._board.flags[Flag.FEEDING] == node:
            time.sleep(0.0005)

    def _ask(self, invalidations: tuple[Column, Column], row: int) -> None:
        asked, sent = invalidations
        with self._tables.lock:
            count = (asked[row] + 1) & 0xFF
            asked[row] = count if count != sent[row] else (count + 1) & 0xFF
        self._board.invalidation_bell.ring()
