"""Checks known folders ahead of one who walks the tree, who would else wait for each in turn.

A listing is served only if its folder was checked a moment ago, so nothing can be checked far
ahead. Each folder that the walker had to wait for buys a batch of checks, as many as it will reach
in time. The sweep thus stops with the walker, and passes each folder once. The walker waits for the
batch: side by side, the two spend more on passing the GIL than on their work.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import stat
import threading
import time
from collections import deque
from collections.abc import Iterator

from cachefs.origin.workers import Backlog, Workers
from cachefs.state.mount import MountState
from cachefs.tree.echoes import RecentNodes
from cachefs.tree.listing_store import DT_DIR, DT_UNKNOWN
from cachefs.tree.listings import RECHECK_S, Listings
from cachefs.tree.tree import LEAST_TTL_S, Tree

_CHECKS_PER_WAIT = (32, 256)
_PATIENCE_S = 0.1  # for a batch, in which a folder may hang
_STEPS_TO_START = 2  # `ls` of a folder and then of one inside is no walk yet
_PAUSE_S = 2.0  # after which the walk is over
_MOST_FOLDERS = 1 << 16
_LINKS_OF_A_LEAF = 2


class Walks:
    def __init__(self, state: MountState, tree: Tree, listings: Listings, workers: Workers) -> None:
        self._tables, self._tree, self._listings = state.tables, tree, listings
        self._workers, self._is_of_use = workers, LEAST_TTL_S < state.config.ttl_s < float("inf")
        self._lock = threading.Lock()
        self._ready = RecentNodes(RECHECK_S)  # entries, as all else here
        self._listed: set[int] = set()
        self._entered: set[int] = set()  # their subfolders are in `_ahead`, or have been
        self._ahead: deque[Iterator[int]] = deque()
        self._steps, self._moved_at = 0, 0.0
        self._latest: deque[float] = deque(maxlen=_CHECKS_PER_WAIT[1] // 4)  # times of listings

    def note_listing(self, entry: int) -> None:
        """Of a reader, who may go on to the folder's subfolders, and then to its siblings."""
        if not self._is_of_use:
            return
        parent, now = self._tables.entry_parent[entry], time.monotonic()
        if now - self._moved_at > _PAUSE_S or len(self._listed) > _MOST_FOLDERS:
            self._listed, self._entered, self._ahead, self._steps = set(), set(), deque(), 0
        self._moved_at = now
        self._listed.add(entry)
        self._steps += parent in self._listed
        self._latest.append(now)
        if self._steps >= _STEPS_TO_START:
            self._enter(parent)
            self._enter(entry)
            if entry not in self._ready:
                self._check_batch(4 * sum(now - at < RECHECK_S / 8 for at in list(self._latest)))

    def _check_batch(self, count: int) -> None:
        entries = itertools.islice(iter(self._next, 0), max(count, _CHECKS_PER_WAIT[0]))
        backlog = Backlog()
        checks = [backlog.tracked(functools.partial(self._check, entry)) for entry in entries]
        self._workers.submit(checks, urgent=True)
        backlog.wait(0, _PATIENCE_S)

    def _check(self, entry: int) -> None:
        self._ready.add(entry)
        with contextlib.suppress(OSError):
            self._tree.check(entry, time.monotonic() - RECHECK_S / 2)
            self._enter(entry)

    def _next(self) -> int:
        with self._lock:
            ahead = self._ahead
            while ahead:
                folders = ahead.pop()
                if entry := next(folders, 0):
                    ahead.append(folders)
                    return entry
            return 0

    def _enter(self, folder: int) -> None:
        tables = self._tables
        is_leaf = tables.attrs(tables.entry_node[folder]).nlink == _LINKS_OF_A_LEAF
        if folder and not is_leaf and folder not in self._entered:
            self._entered.add(folder)
            self._ahead.append(self._subfolders(folder))

    def _subfolders(self, folder: int) -> Iterator[int]:
        tables = self._tables
        with contextlib.suppress(OSError):
            for name, _, kind in self._listings.cached(tables.entry_node[folder]) or ():
                entry = tables.find(folder, name) if kind in (DT_DIR, DT_UNKNOWN) else 0
                is_folder = stat.S_ISDIR(tables.modes[tables.entry_node[entry]])
                if is_folder and entry not in self._listed:
                    yield entry
