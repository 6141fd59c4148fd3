"""A lock for short sections that dozens of threads pass through."""

from __future__ import annotations

import threading
import time

_FIRST_WAIT_S, _LONGEST_WAIT_S = 0.0001, 0.004


class BriefLock:
    """Reentrant. Only a thread that is running can come to hold it.

    An ordinary lock is handed to a waiter that must then wait for the GIL. The thread that has the
    GIL soon blocks on the lock in turn, and from then on every section costs two context switches.
    """

    __slots__ = ("_lock",)

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        wait_s = _FIRST_WAIT_S
        while not self._lock.acquire(False):
            time.sleep(wait_s)
            wait_s = min(2 * wait_s, _LONGEST_WAIT_S)

    def __exit__(self, *_: object) -> None:
        self._lock.release()
