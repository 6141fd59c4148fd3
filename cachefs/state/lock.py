"""A lock for short sections that dozens of threads pass through."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

from cachefs.state.ordering import fence

Method = TypeVar("Method", bound=Callable[..., Any])

_FIRST_WAIT_S, _LONGEST_WAIT_S = 0.0001, 0.004


class BriefLock:
    """Reentrant. Only a thread that is running can come to hold it.

    An ordinary lock is handed to a waiter that must then wait for the GIL. The thread that has the
    GIL soon blocks on the lock in turn, and from then on every section costs two context switches.

    Each section is fenced, a nested one too, so other processes see the sections in their order.
    """

    __slots__ = ("_lock",)

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        wait_s = _FIRST_WAIT_S
        while not self._lock.acquire(False):
            time.sleep(wait_s)
            wait_s = min(2 * wait_s, _LONGEST_WAIT_S)
        fence()

    def __exit__(self, *_: object) -> None:
        fence()
        self._lock.release()


def locked(method: Method) -> Method:
    """Run a method under its object's `lock`."""

    @functools.wraps(method)
    def run(self: Any, *arguments: Any, **keywords: Any) -> Any:
        with self.lock:
            return method(self, *arguments, **keywords)

    return cast(Method, run)
