"""Locks on names and nodes, held across a call to the origin.

Whoever asks the origin about a name holds its lock until the answer is in the tables. So an old
answer can never overwrite a newer one, or the effect of a write. A thread takes all of its locks
at once and never nests them, which rules out deadlock.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Hashable, Iterator


class NameLocks:
    def __init__(self) -> None:
        self._released = threading.Condition(threading.Lock())
        self._held: set[Hashable] = set()
        self._holders = 0
        self._exclusive = False

    def __contains__(self, key: Hashable) -> bool:
        return key in self._held

    @contextlib.contextmanager
    def hold(self, *keys: Hashable, everything: bool = False) -> Iterator[None]:
        """False keys are ignored. Moving a folder changes many paths, so needs `everything`."""
        wanted = {key for key in keys if key}
        with self._released:
            while self._exclusive or not self._held.isdisjoint(wanted):
                self._released.wait()
            self._held |= wanted
            self._holders += 1
            self._exclusive = everything
            while everything and self._holders > 1:
                self._released.wait()
        try:
            yield
        finally:
            with self._released:
                self._held -= wanted
                self._holders -= 1
                if everything:
                    self._exclusive = False
                self._released.notify_all()
