"""Gives back the rows of files that are gone, while mounted.

A number that passed to another file too early would give its holder that file's bytes. So a row is
given up only once each who could hold it is known not to:

- The tables: no name leads to a node; an entry has no node, child or pin, and is in no plan,
  not even one that was dropped while a `warm` still fills it.
- The kernel: the feeder tries to invalidate the node, and is told that there is no such inode.
- Requests, in the servers too, and the keeper's tasks: all that were under way have ended.
- What the keeper remembers of recent nodes has lapsed, or is dropped.

The tables are searched without the lock. Meanwhile the editor notes the rows that come back into
use, and those are spared.
"""

from __future__ import annotations

import time

import numpy as np

from cachefs.cache.usage import Usage
from cachefs.plan.plan import Plan
from cachefs.state.board import FEEDER_LANE
from cachefs.state.columns import ASKED_OF_KERNEL, BLOCKS, ENTRIES, HELD, NODES, RETIRED, ROOT
from cachefs.state.invalidations import Invalidations
from cachefs.state.mount import MountState
from cachefs.tree.readers import Readers
from cachefs.tree.versions import Versions

_LAPSE_S = 10.0  # the longest that any `RecentNodes` remembers
_LEAST_DEATHS = 1024
_AT_ONCE = 512
_MOST_TIME_SHARE = 0.05
_POLL_S = 0.005


class Recycling:
    def __init__(
        self,
        state: MountState,
        versions: Versions,
        readers: Readers,
        usage: Usage,
        invalidations: Invalidations,
        filling: set[Plan],
    ) -> None:
        self._tables, self._editor, self._work = state.tables, state.editor, state.health.work
        self._versions, self._readers = versions, readers
        self._usage, self._invalidations, self._filling = usage, invalidations, filling
        self._kernel_holds_nodes = FEEDER_LANE in state.roles  # else libfuse has its own numbers
        self._deaths = -1  # as of the last round, whose nodes were all found
        self._is_on = False

    def recycle_when_due(self) -> None:
        """The thread's step. Once begun it goes on to the last death, which holds a table's end."""
        time.sleep(_LAPSE_S / 10)
        deaths, began = self._editor.deaths, time.thread_time()
        if self._deaths < 0:  # those of earlier keepers count too
            self._deaths = deaths - len(self._retired())
        self._is_on = deaths - self._deaths >= (1 if self._is_on else _LEAST_DEATHS)
        if self._is_on:
            self._deaths = deaths
            with self._editor.rows.noting_revivals():
                self._recycle()
            time.sleep((time.thread_time() - began) / _MOST_TIME_SHARE)

    def _recycle(self) -> None:
        editor = self._editor
        nodes = self._nameless(self._retired())
        time.sleep(_LAPSE_S)
        self._work.outlast()
        nodes = np.concatenate([nodes[:0], *map(self._withdraw, _batches(nodes))])
        self._usage.forget(nodes)
        entries = self._unused_entries(nodes)
        entries = np.concatenate([entries[:0], *map(editor.withdraw_entries, _batches(entries))])
        blocks = self._blocks_of(nodes)
        for batch in _batches(blocks):
            editor.withdraw_blocks(batch)
        self._work.outlast()
        for kind, rows in ((BLOCKS, blocks), (NODES, nodes), (ENTRIES, entries)):
            for batch in _batches(rows, 64 * _AT_ONCE):
                editor.rows.vacate(kind, batch)
                time.sleep(_POLL_S)  # for whoever waits for the lock

    def _retired(self) -> np.ndarray:
        tables = self._tables
        with tables.lock:
            is_retired = tables.have(slice(tables.counts[NODES]), RETIRED)
            is_retired[self._editor.rows.vacant(NODES)] = False
        return np.flatnonzero(is_retired)

    def _nameless(self, nodes: np.ndarray) -> np.ndarray:
        tables = self._tables
        is_named = np.zeros(len(tables.node_flags), bool)
        for entries in tables.batches(ENTRIES):
            is_named[np.asarray(tables.entry_node)[entries]] = True
        return nodes[~is_named[nodes]]

    def _withdraw(self, nodes: np.ndarray) -> np.ndarray:
        """Those that nobody has, or can come by from now on."""
        tables = self._tables
        if self._kernel_holds_nodes:
            in_kernel = np.asarray(tables.in_kernel)
            in_kernel[nodes] = ASKED_OF_KERNEL
            self._invalidations.node(nodes)
            while any(map(self._invalidations.is_pending, nodes[::-1].tolist())):
                time.sleep(_POLL_S)
            nodes = nodes[in_kernel[nodes] == 0]
        time.sleep(_POLL_S)
        with tables.lock:
            nodes = nodes[~tables.are_open(nodes) & ~tables.have(nodes, HELD)]
            nodes = self._editor.withdraw_nodes(nodes)
            for node in nodes.tolist():
                self._versions.forget(node)
                self._readers.forget(node)
        return nodes

    def _unused_entries(self, gone: np.ndarray) -> np.ndarray:
        tables = self._tables
        is_used, is_gone = (np.zeros(len(tables.entry_node), bool) for _ in range(2))
        with self._usage.lock, tables.lock:
            listed = [plan.files for plan in (*self._usage.follower.plans, *self._filling.copy())]
            is_used[self._editor.rows.vacant(ENTRIES)] = is_gone[gone] = True
        for entries in (np.array([ROOT]), tables.pinned(), *listed):
            is_used[entries] = True
        for nodes in tables.batches(NODES):
            is_used[np.asarray(tables.node_entry)[nodes][~is_gone[nodes]]] = True
        found = []
        for batch in tables.batches(ENTRIES):
            is_used[np.asarray(tables.entry_parent)[batch]] = True
            found.append(batch.start + np.flatnonzero(np.asarray(tables.entry_node)[batch] == 0))
        dead = np.concatenate(found)
        return dead[~is_used[dead]]

    def _blocks_of(self, nodes: np.ndarray) -> np.ndarray:
        tables, owners = self._tables, np.asarray(self._tables.block_node)
        is_gone = np.zeros(len(owners), bool)
        is_gone[nodes] = True
        batches = tables.batches(BLOCKS)
        return np.concatenate([b.start + np.flatnonzero(is_gone[owners[b]]) for b in batches])


def _batches(rows: np.ndarray, size: int = _AT_ONCE) -> list[np.ndarray]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]
