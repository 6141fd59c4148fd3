"""Checks a folder's files in bulk once a reader has had to wait for a few of them.

This keeps a reader without a plan from paying one round trip for each file after a remount, when
the ttl runs out, or on its first pass. Each wait buys a fixed number of checks, so the sweep stops
when the reader does, and no file is checked more often than it would be when read.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import stat
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cachefs.origin.workers import Task, Workers
from cachefs.state.mount import MountState
from cachefs.tree.listing_store import DT_REG
from cachefs.tree.listings import Listings
from cachefs.tree.tree import LEAST_TTL_S, Tree

_WAITS_TO_START = 3
_CHECKS_PER_WAIT = 64
_NAMES_PER_WAIT = 4096  # looked at, to find those
_MOST_FOLDERS = 1 << 16


@dataclass(slots=True)
class _Progress:
    began_at: float
    waits: int = 0
    names: Iterator[bytes] | None = None
    is_done: bool = False


class BulkStat:
    def __init__(self, state: MountState, tree: Tree, listings: Listings, workers: Workers) -> None:
        self._tables, self._tree, self._listings, self._workers = (
            state.tables,
            tree,
            listings,
            workers,
        )
        self._ttl_s = state.config.ttl_s
        self._lock = threading.Lock()
        self._folders: dict[int, _Progress] = {}

    def note_wait(self, entry: int) -> None:
        """A reader had to wait for the origin to check this entry."""
        tables, now = self._tables, time.monotonic()
        if self._ttl_s <= LEAST_TTL_S or not stat.S_ISREG(tables.modes[tables.entry_node[entry]]):
            return
        folder = tables.entry_parent[entry]
        progress = self._folders.get(folder)
        if progress is None or now - progress.began_at > tables.fresh_until[entry] - now:
            if len(self._folders) >= _MOST_FOLDERS:
                self._folders.clear()
            progress = self._folders[folder] = _Progress(now)
        progress.waits += 1
        if progress.waits >= _WAITS_TO_START and not progress.is_done:
            self._workers.submit([functools.partial(self._advance, folder, progress)], urgent=False)

    def _advance(self, folder: int, progress: _Progress) -> None:
        tables, tree = self._tables, self._tree
        with self._lock, contextlib.suppress(OSError):
            progress.names = progress.names or self._names(folder)
            first = list(itertools.islice(progress.names, 1))
            progress.is_done = not first
            names = itertools.chain(first, itertools.islice(progress.names, _NAMES_PER_WAIT))
            due = (name for name in names if not tree.is_fresh(tables.find(folder, name)))
            tasks: list[Task] = [
                functools.partial(self._check, folder, name)
                for name in itertools.islice(due, _CHECKS_PER_WAIT)
            ]
            self._workers.submit(tasks, urgent=False)

    def _names(self, folder: int) -> Iterator[bytes]:
        tables = self._tables
        if listing := self._listings.cached(tables.entry_node[folder]):
            return (name for name, _, kind in listing if kind == DT_REG)
        children = tables.children(folder)
        kinds = tables.kinds(np.asarray(tables.entry_node)[children])
        return (tables.name(entry) for entry in children[kinds == stat.S_IFREG])

    def _check(self, folder: int, name: bytes) -> None:
        with contextlib.suppress(OSError):
            self._tree.lookup(folder, name)
