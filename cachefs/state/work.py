"""The work that is under way, any of which may still act on a row that it came by earlier."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Hashable, Iterator

_POLL_S = 0.02


class Work:
    """Any thread may call."""

    def __init__(self) -> None:
        self._tickets = itertools.count()
        self._open: set[Hashable] = set()
        # Each tells what some are doing that take no tickets, by names that never recur.
        self.others: list[Callable[[], set[Hashable]]] = []

    def begin(self) -> int:
        self._open.add(ticket := next(self._tickets))
        return ticket

    def end(self, ticket: int) -> None:
        self._open.discard(ticket)

    @contextlib.contextmanager
    def under_way(self) -> Iterator[None]:
        ticket = self.begin()
        try:
            yield
        finally:
            self.end(ticket)

    def outlast(self) -> None:
        """Wait until all that is under way now has ended, however long that takes."""
        for look in (self._open.copy, *self.others):
            waiting = look()
            while waiting := waiting & look():
                time.sleep(_POLL_S)
