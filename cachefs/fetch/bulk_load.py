"""Has a cached dataset put into the page cache, for a reader whose order is not known.

In storage order a file costs a fraction of what it does when a reader asks for it. That pays only
if the reader goes on to open it, and finds it still there. So the dataset must fit in half of the
available RAM, loading keeps pace with the files that the reader opens for the first time, and it
ends when pages are dropped or the loaded files are not the ones being opened.

One thread of the keeper calls, with each batch of opens.
"""

from __future__ import annotations

import mmap
import stat
import time
from collections.abc import Callable

import numpy as np

from cachefs import limits
from cachefs.hits.hits import MOST_FED_BYTES
from cachefs.state.columns import FED, FED_AND_OPENED, QUEUED, ROOT, Count
from cachefs.state.mount import MountState
from cachefs.state.tables import Stored

_OPENS_TO_JUDGE = 128
_SAMPLE_OPENS = 256
_SAMPLE_FILES = 4096
_GONE_S = 30.0  # without a new file, after which the reader counts as gone
_DONE_S = 1.0  # or this, if there is nothing left to load
_SHARE_INSIDE = 0.9  # of the opens, for a folder to be the dataset
_RAM_SHARE = 0.5
_INODE_BYTES = 1200  # with its dentry
_LOADED_PER_OPEN = 32
_MOST_QUEUED_FILES, _MOST_QUEUED_BYTES = 8192, 256 << 20
_EXPECTED_HITS_TO_JUDGE, _LEAST_HIT_SHARE = 64, 0.25
_STRAY_DROPS, _STRAY_DROP_SHARE = 2, 0.02  # some kernels drop idle pages with RAM to spare
_REST_S = (30.0, 3600.0)  # after a load that had to be stopped; it doubles each time
_UNFIT_REST_S = 10.0
_SURVEY_REST_FACTOR = 50  # a survey passes over all entries, so it gets this share of the time


class _Load:
    """A dataset's files in storage order, and how far the feeder and the reader have come."""

    def __init__(self, entries: np.ndarray, nodes: np.ndarray, sizes: np.ndarray) -> None:
        self.entries, self.nodes = entries, nodes
        self.bytes_before = np.append(0, np.cumsum(sizes))
        self.queued = self.stored = 0
        self.opened = 0  # distinct files
        self.hits, self.expected_hits = 0, 0.0
        self._sorted_nodes = np.sort(nodes)
        self._is_opened = np.zeros(len(nodes), bool)

    def first_opens(self, nodes: np.ndarray) -> np.ndarray:
        """Takes note of these opens, and returns those that are its files' first."""
        nodes = np.unique(nodes)
        places = np.minimum(np.searchsorted(self._sorted_nodes, nodes), len(self.nodes) - 1)
        is_first = (self._sorted_nodes[places] == nodes) & ~self._is_opened[places]
        self._is_opened[places[is_first]] = True
        self.opened += int(is_first.sum())
        return nodes[is_first]

    def were_opened(self, nodes: np.ndarray) -> np.ndarray:
        return self._is_opened[np.searchsorted(self._sorted_nodes, nodes)]


class BulkLoad:
    def __init__(self, state: MountState, queue: Callable[[np.ndarray], int]) -> None:
        """`queue` hands entries to the feeder, and returns how many that has taken."""
        self._tables, self._board, self._queue = state.tables, state.board, queue
        self._fed = np.asarray(state.tables.fed)
        self._load: _Load | None = None
        self._sample: list[np.ndarray] = []
        self._served_before = self._dropped_before = 0
        self._moved_at = self._rest_until = self._next_survey_at = 0.0
        self._rest_s = _REST_S[0]

    @property
    def is_loading(self) -> bool:
        return self._load is not None and self._load.queued < len(self._load.nodes)

    def step(self, opened: np.ndarray, is_order_known: bool, now: float) -> None:
        """`opened` has the nodes that were opened since the last call."""
        if is_order_known or now - self._moved_at > (_GONE_S if self.is_loading else _DONE_S):
            self._end(keep_queue=True)  # a plan may count on the same files being queued
        if is_order_known or now < self._rest_until:
            self._judge_afresh()
        elif self._load:
            self._go_on(self._load, opened, now)
        elif len(opened):
            self._sample.append(opened)
            self._consider(now)
        elif not self._sample:
            self._judge_afresh()

    def _judge_afresh(self) -> None:
        self._sample.clear()
        self._served_before = self._board.total(Count.SSD_BYTES)

    def _consider(self, now: float) -> None:
        tables, opened = self._tables, np.concatenate(self._sample)
        if len(opened) < _OPENS_TO_JUDGE:
            return
        served_bytes = self._board.total(Count.SSD_BYTES) - self._served_before
        self._judge_afresh()
        # Otherwise the files are in RAM already, or not cached, or only their heads are read.
        is_from_store = 2 * served_bytes >= np.asarray(tables.sizes)[opened].sum()
        if not is_from_store or 2 * len(np.unique(opened)) < len(opened):
            return
        began = time.thread_time()
        load = self._survey(self._common_folder(opened[-_SAMPLE_OPENS:]))
        rest_s = (time.thread_time() - began) * _SURVEY_REST_FACTOR
        if load is None:
            self._rest_until = now + max(rest_s, _UNFIT_REST_S)
            return
        self._load, self._moved_at, self._next_survey_at = load, now, now + rest_s
        # Whatever was fed earlier has proved to be gone. From here on, a drop is one of these.
        self._fed[load.nodes[self._fed[load.nodes] >= FED]] = 0
        self._dropped_before = self._board.total(Count.FED_BUT_DROPPED)
        self._go_on(load, opened, now)

    def _common_folder(self, nodes: np.ndarray) -> int:
        """The deepest that holds nearly all of these."""
        parents = np.asarray(self._tables.entry_parent)
        with self._tables.lock:
            levels = [parents[np.asarray(self._tables.node_entry)[nodes]]]
            while levels[-1].any():
                levels.append(parents[levels[-1]])
            folders, counts = np.unique(levels, return_counts=True)
            common = set(folders[counts >= _SHARE_INSIDE * len(nodes)].tolist()) - {0}
            return min(common - {parents[folder] for folder in common}, default=ROOT)

    def _survey(self, folder: int) -> _Load | None:
        tables = self._tables
        entries = tables.below([folder])
        sample = tables.nodes_of(entries[:: len(entries) // _SAMPLE_FILES + 1])
        if _costs(np.asarray(tables.sizes)[sample]).mean() * len(entries) > 2 * _spare_bytes():
            return None  # at a glance, where a survey of millions would take seconds
        nodes = tables.nodes_of(entries)
        is_file = tables.kinds(nodes) == stat.S_IFREG
        nodes, firsts = np.unique(nodes[is_file], return_index=True)  # hard links
        entries, sizes = entries[is_file][firsts], np.asarray(tables.sizes)[nodes]
        costs = _costs(sizes)
        if costs.sum() > _spare_bytes():
            return None
        is_ready = (tables.how_stored(nodes) == Stored.WHOLE) & (tables.fresh_s(entries) > 0)
        wanted = np.flatnonzero((costs != 0) & is_ready)
        blocks = np.asarray(tables.node_data)[nodes[wanted]]
        offsets, segments = np.asarray(tables.block_offset), np.asarray(tables.block_segment)
        wanted = wanted[np.lexsort((offsets[blocks], segments[blocks]))]
        if not len(wanted):
            return None
        return _Load(entries[wanted].astype(np.uint32), nodes[wanted], costs[wanted])

    def _go_on(self, load: _Load, opened: np.ndarray, now: float) -> None:
        firsts = load.first_opens(opened)
        self._moved_at = now if len(firsts) else self._moved_at
        load.hits += int((self._fed[firsts] == FED_AND_OPENED).sum())
        load.expected_hits += len(firsts) * load.stored / len(load.nodes)
        dropped = self._board.total(Count.FED_BUT_DROPPED) - self._dropped_before
        is_dropped = dropped > _STRAY_DROPS + _STRAY_DROP_SHARE * load.hits
        is_sparse = load.hits < _LEAST_HIT_SHARE * load.expected_hits
        if load.opened >= _SHARE_INSIDE * len(load.nodes):
            self._rest_s = _REST_S[0]
            self._end(keep_queue=True)
        elif is_dropped or (is_sparse and load.expected_hits >= _EXPECTED_HITS_TO_JUDGE):
            self._give_up(now)
        elif self.is_loading and len(firsts):
            if load.bytes_before[-1] > _spare_bytes():  # the job has grown meanwhile
                self._give_up(now)
            else:
                self._queue_more(load)

    def _queue_more(self, load: _Load) -> None:
        done = np.flatnonzero(self._fed[load.nodes[load.stored : load.queued]] >= FED)
        load.stored += int(done[-1]) + 1 if len(done) else 0
        byte_limit = load.bytes_before[load.stored] + _MOST_QUEUED_BYTES
        stop = min(
            load.opened * _LOADED_PER_OPEN,
            load.stored + _MOST_QUEUED_FILES,
            int(np.searchsorted(load.bytes_before, byte_limit)),
            len(load.nodes),
        )
        places = load.queued + np.flatnonzero(~load.were_opened(load.nodes[load.queued : stop]))
        self._fed[load.nodes[places]] = QUEUED
        taken = self._queue(load.entries[places])
        load.queued = int(places[taken]) if taken < len(places) else max(stop, load.queued)

    def _give_up(self, now: float) -> None:
        self._end(keep_queue=False)
        self._rest_until, self._rest_s = now + self._rest_s, min(2 * self._rest_s, _REST_S[1])

    def _end(self, keep_queue: bool) -> None:
        if load := self._load:
            waiting = load.nodes[load.stored : load.stored if keep_queue else load.queued]
            self._fed[waiting[self._fed[waiting] == QUEUED]] = 0
            self._load, self._rest_until = None, self._next_survey_at
            self._judge_afresh()


def _costs(sizes: np.ndarray) -> np.ndarray:
    """The RAM that each file would take; 0 for those that are never loaded."""
    is_small = (sizes > 0) & (sizes <= MOST_FED_BYTES)
    return (sizes + -sizes % mmap.PAGESIZE + _INODE_BYTES) * is_small


def _spare_bytes() -> float:
    return limits.available_memory_bytes() * _RAM_SHARE
