"""Background work on the origin, a bounded number of tasks at once.

Readers' own requests never pass through here, so they never queue behind look-ahead.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from cachefs.origin.affinity import SHARED_CPU
from cachefs.origin.pace import LEVELS, Concurrency
from cachefs.state.health import Health

# Returns how many bytes it read from the origin, or None if it had nothing to read.
Task = Callable[[], int | None]


class Workers:
    def __init__(self, name: str, health: Health, pace: Concurrency | int) -> None:
        self._health, self._pace = health, pace
        self._threads = ThreadPoolExecutor(LEVELS[-1], name)
        self._lock = threading.Lock()
        self._urgent: deque[tuple[Task, int]] = deque()  # each with its ticket
        self._patient: deque[tuple[Task, int]] = deque()
        self._working = 0
        self._threads.submit(int)  # one thread that stays, should no other be had

    @property
    def limit(self) -> int:
        return self._pace if isinstance(self._pace, int) else self._pace.limit

    def submit(self, tasks: list[Task], urgent: bool) -> None:
        ticketed = [(task, self._health.work.begin()) for task in tasks]
        with self._lock:
            (self._urgent if urgent else self._patient).extend(ticketed)
            self._hire(len(tasks))

    def _hire(self, most: int) -> None:
        for _ in range(min(most, self.limit - self._working)):
            self._working += 1
            with contextlib.suppress(RuntimeError):  # no new thread: it waits for one that is there
                self._threads.submit(self._work)

    def _work(self) -> None:
        size = None
        while taken := self._next(size):
            task, ticket = taken
            try:
                SHARED_CPU.join()
                size = task()
            except Exception:
                size = None
                self._health.unforeseen()
            self._health.work.end(ticket)

    def _next(self, size: int | None) -> tuple[Task, int] | None:
        with self._lock:
            queue = self._urgent or self._patient
            if isinstance(self._pace, Concurrency):
                if not queue:
                    self._pace.interrupt()
                elif size is not None:
                    self._pace.finished(size, time.monotonic())
            if not queue or self._working > (limit := self.limit):
                self._working -= 1
                return None
            task = queue.popleft()
            if self._working < limit:
                self._hire(len(queue))
            return task


class Backlog:
    """Counts one driver's unfinished tasks, so that it can keep a crew fed but not swamped."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._awaited = -1
        self.count = 0

    def tracked(self, task: Task) -> Task:
        def run() -> int | None:
            try:
                return task()
            finally:
                with self._lock:
                    self.count -= 1
                    if self.count <= self._awaited:
                        self._changed.notify()

        with self._lock:
            self.count += 1
        return run

    def wait(self, at_most: int = 0, timeout_s: float | None = None) -> bool:
        with self._changed:
            self._awaited = at_most
            return self._changed.wait_for(lambda: self.count <= at_most, timeout_s)
