"""Asks the origin about whatever inotify has reported, without waiting for a reader to want it.

Our own writes are reported too, and asking makes an NFS client flush them. So that waits until they
pause, unless someone could be reading the file.
"""

from __future__ import annotations

import contextlib
import functools
import queue
import time

from cachefs.origin.workers import Task, Workers
from cachefs.state.invalidations import Invalidations
from cachefs.state.tables import Tables
from cachefs.tree.echoes import Echoes
from cachefs.tree.handles import Handles
from cachefs.tree.inotify import Inotify
from cachefs.tree.tree import Tree

PAUSE_S = 0.25
_GATHER_S = 0.02  # a folder in which files come and go is reported with each of them


class Rechecks:
    def __init__(
        self,
        tables: Tables,
        inotify: Inotify,
        tree: Tree,
        handles: Handles,
        echoes: Echoes,
        invalidations: Invalidations,
        workers: Workers,
    ) -> None:
        self._tables, self._reports, self._tree = tables, inotify.reports, tree
        self._handles, self._echoes = handles, echoes
        self._invalidations, self._workers = invalidations, workers
        self._put_off: set[int] = set()

    def take_next(self) -> None:
        """The thread's step."""
        reports = []
        with contextlib.suppress(queue.Empty):
            reports.append(self._reports.get(block=not self._put_off))
            reports += [self._reports.get() for _ in range(self._reports.qsize())]
        written = self._put_off.union(*(report.written for report in reports))
        self._put_off = set(filter(self._can_wait, written))
        due = {entry: report.at for report in reports for entry in report.suspects}
        due |= dict.fromkeys(written - self._put_off, time.monotonic())
        tasks: list[Task] = [functools.partial(self._check, *each) for each in due.items()]
        self._workers.submit(tasks, urgent=True)
        time.sleep(_GATHER_S)

    def _can_wait(self, entry: int) -> bool:
        node = self._tables.entry_node[entry]
        return self._echoes.changed.s_ago(node) < PAUSE_S and self._handles.is_only_written(node)

    def _check(self, entry: int, since: float) -> None:
        try:
            self._tree.check(entry, since)
        except OSError:  # it stays in doubt; have the kernel ask again too
            self._invalidations.entry(entry)
