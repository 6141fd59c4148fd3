"""Asks the origin about whatever inotify has reported, without waiting for a reader to want it."""

from __future__ import annotations

import functools

from cachefs.origin.workers import Task, Workers
from cachefs.state.invalidations import Invalidations
from cachefs.tree.inotify import Inotify
from cachefs.tree.tree import Tree


class Rechecks:
    def __init__(
        self, inotify: Inotify, tree: Tree, invalidations: Invalidations, workers: Workers
    ) -> None:
        self._inotify, self._tree = inotify, tree
        self._invalidations, self._workers = invalidations, workers

    def take_next(self) -> None:
        """The thread's step."""
        at, suspects = self._inotify.reports.get()
        tasks: list[Task] = [functools.partial(self._check, entry, at) for entry in suspects]
        self._workers.submit(tasks, urgent=True)

    def _check(self, entry: int, since: float) -> None:
        try:
            self._tree.check(entry, since)
        except OSError:  # it stays in doubt; have the kernel ask again too
            self._invalidations.entry(entry)
