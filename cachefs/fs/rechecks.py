"""Asks the origin about whatever inotify has reported, without waiting for a reader to want it."""

from __future__ import annotations

import contextlib
import functools

from cachefs.fetch.blocks import Fetcher
from cachefs.origin.workers import Task, Workers
from cachefs.state.invalidations import Invalidations
from cachefs.state.mount import MountState
from cachefs.tree.echoes import Echoes
from cachefs.tree.inotify import Inotify
from cachefs.tree.tree import Tree
from cachefs.tree.versions import Versions


class Rechecks:
    def __init__(
        self,
        state: MountState,
        inotify: Inotify,
        tree: Tree,
        versions: Versions,
        fetcher: Fetcher,
        echoes: Echoes,
        invalidations: Invalidations,
        workers: Workers,
    ) -> None:
        self._tables, self._inotify, self._tree = state.tables, inotify, tree
        self._versions, self._fetcher, self._echoes = versions, fetcher, echoes
        self._invalidations, self._workers = invalidations, workers
        self._comparing: dict[int, bool] = {}  # by node: whether it must be done once more

    def take_next(self) -> None:
        """The thread's step."""
        at, suspects, unseen = self._inotify.reports.get()
        tasks: list[Task] = [functools.partial(self._check, entry, at) for entry in suspects]
        tasks += [functools.partial(self._compare, entry, node, at) for entry, node in unseen]
        self._workers.submit(tasks, urgent=True)

    def _check(self, entry: int, since: float) -> None:
        try:
            self._tree.check(entry, since)
        except OSError:  # it stays in doubt; have the kernel ask again too
            self._invalidations.entry(entry)

    def _compare(self, entry: int, node: int, since: float) -> None:
        tables = self._tables
        with contextlib.suppress(OSError):  # `_check` meets it too
            if self._tree.check(entry, since) != node:
                return
        with tables.lock:
            if tables.writers[node] or node in self._echoes.changed:
                return
            self._comparing[node] = under_way = node in self._comparing
        while not under_way:
            try:
                self._fetcher.compare(node)
            except OSError:
                self._versions.outdate(node)
            with tables.lock:
                if not self._comparing.pop(node):
                    return
                self._comparing[node] = False
