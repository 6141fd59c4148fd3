"""Locks on names and nodes, held across a call to the origin.

Whoever asks the origin about a name holds its lock until the answer is in the tables. So an old
answer can never overwrite a newer one, or the effect of a write. A thread takes all of its locks
at once and never nests them, which rules out deadlock.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable


class NameLocks:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._released = threading.Condition(self._lock)
        self._held: set[Hashable] = set()
        self._holders = self._waiters = 0
        self._exclusive = False

    def __contains__(self, key: Hashable) -> bool:
        return key in self._held

    def hold(self, *keys: Hashable, everything: bool = False) -> _Hold:
        """For `with`. False keys are ignored. Moving a folder changes many paths: `everything`."""
        wanted = set(filter(None, keys))
        with self._lock:
            while self._exclusive or not self._held.isdisjoint(wanted):
                self._wait()
            self._held |= wanted
            self._holders += 1
            self._exclusive = everything
            while everything and self._holders > 1:
                self._wait()
        return _Hold(self, wanted, everything)

    def release(self, keys: set[Hashable], everything: bool) -> None:
        with self._lock:
            self._held -= keys
            self._holders -= 1
            if everything:
                self._exclusive = False
            if self._waiters:
                self._released.notify_all()

    def _wait(self) -> None:
        self._waiters += 1
        self._released.wait()
        self._waiters -= 1


class _Hold:
    """Not a generator, which takes more calls, as each check of a name passes through here."""

    def __init__(self, locks: NameLocks, keys: set[Hashable], everything: bool) -> None:
        self._locks, self._keys, self._everything = locks, keys, everything

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._locks.release(self._keys, self._everything)
