"""Spreads a keeper's start over the cores. Its steps spend their time outside the GIL."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable

from cachefs import limits

_MOST_THREADS = 8


def run_all(steps: Iterable[Callable[[], object]]) -> None:
    """Returns when none is running any more, and raises what the first to fail did."""
    waiting, errors, threads = deque(steps), list[BaseException](), []

    def work() -> None:
        while not errors:
            try:
                step = waiting.popleft()
            except IndexError:
                return
            try:
                step()
            except BaseException as error:
                errors.append(error)

    with contextlib.suppress(RuntimeError):  # at the limit on threads
        for _ in range(min(limits.usable_cores(), _MOST_THREADS, len(waiting) - 1)):
            (thread := threading.Thread(target=work, name="start", daemon=True)).start()
            threads.append(thread)
    work()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
