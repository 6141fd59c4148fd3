"""Asks the origin about whatever inotify has reported, without waiting for a reader to want it.

Our own writes are reported too. Asking would make an NFS client flush them, so that waits until
they pause.
"""

from __future__ import annotations

import contextlib
import functools
import queue
import time

from cachefs.origin.workers import Task, Workers
from cachefs.state.invalidations import Invalidations
from cachefs.tree.inotify import PAUSE_S, Inotify
from cachefs.tree.tree import Tree

_GATHER_S = 0.02  # a folder in which files come and go is reported with each of them


class Rechecks:
    def __init__(
        self, inotify: Inotify, tree: Tree, invalidations: Invalidations, workers: Workers
    ) -> None:
        self._inotify, self._tree = inotify, tree
        self._invalidations, self._workers = invalidations, workers
        self._put_off: set[int] = set()

    def take_next(self) -> None:
        """The thread's step."""
        inotify, reports = self._inotify, []
        with contextlib.suppress(queue.Empty):
            reports.append(inotify.reports.get(timeout=PAUSE_S if self._put_off else None))
            reports += [inotify.reports.get() for _ in range(inotify.reports.qsize())]
        echoes = self._put_off.union(*(report.echoes for report in reports))
        self._put_off = set(filter(inotify.is_being_written, echoes))
        due = {entry: report.at for report in reports for entry in report.suspects}
        due |= dict.fromkeys(echoes - self._put_off, time.monotonic())
        tasks: list[Task] = [functools.partial(self._check, *each) for each in due.items()]
        self._workers.submit(tasks, urgent=True)
        time.sleep(_GATHER_S)

    def _check(self, entry: int, since: float) -> None:
        try:
            self._tree.check(entry, since)
        except OSError:  # it stays in doubt; have the kernel ask again too
            self._invalidations.entry(entry)
