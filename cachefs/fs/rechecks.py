"""Asks the origin about whatever inotify has reported, without waiting for a reader to want it.

Our own writes are reported too. Asking would make an NFS client flush them, so that waits until
they pause.
"""

from __future__ import annotations

import functools
import queue
import time

from cachefs.origin.workers import Task, Workers
from cachefs.state.invalidations import Invalidations
from cachefs.tree.inotify import PAUSE_S, Inotify
from cachefs.tree.tree import Tree


class Rechecks:
    def __init__(
        self, inotify: Inotify, tree: Tree, invalidations: Invalidations, workers: Workers
    ) -> None:
        self._inotify, self._tree = inotify, tree
        self._invalidations, self._workers = invalidations, workers
        self._put_off: set[int] = set()

    def take_next(self) -> None:
        """The thread's step."""
        inotify = self._inotify
        try:
            at, suspects, echoes = inotify.reports.get(timeout=PAUSE_S if self._put_off else None)
        except queue.Empty:
            at, suspects, echoes = time.monotonic(), set(), set()
        echoes |= self._put_off
        self._put_off = set(filter(inotify.is_being_written, echoes))
        due = suspects | (echoes - self._put_off)
        tasks: list[Task] = [functools.partial(self._check, entry, at) for entry in due]
        self._workers.submit(tasks, urgent=True)

    def _check(self, entry: int, since: float) -> None:
        try:
            self._tree.check(entry, since)
        except OSError:  # it stays in doubt; have the kernel ask again too
            self._invalidations.entry(entry)
