"""Tells a scan of a large file from seeks in it, and says how far to read ahead.

Only misses are seen: what was fetched ahead becomes a hit, so a scan may next turn up anywhere in
that stretch or just beyond. The caller serialises calls.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

_SCAN_FROM_BYTES = 1 << 20
_LONG_FROM_BYTES = 16 << 20  # a shorter run from the middle of a file may be one large sample
_DISORDER_BYTES = 256 << 10  # the kernel has several requests of one reader under way
_MOST_RUNS_PER_FILE = 16
_MOST_FILES = 256

_ALLOWED_RATIO = 1.2
_FIRST_ALLOWANCE_BYTES, _MOST_ALLOWANCE_BYTES = 2 << 20, 128 << 20


class Allowance:
    """What may be fetched on a guess, so that the origin gives little more than readers ask for.

    A guess that was right is paid back when its bytes are asked for.
    """

    def __init__(self, asked_bytes: Callable[[], int]) -> None:
        self._asked_bytes = asked_bytes
        self._counted_bytes = asked_bytes()
        self._left_bytes = _FIRST_ALLOWANCE_BYTES

    @property
    def left_bytes(self) -> int:
        before, self._counted_bytes = self._counted_bytes, self._asked_bytes()
        earned = int((self._counted_bytes - before) * _ALLOWED_RATIO)
        self._left_bytes = min(self._left_bytes + earned, _MOST_ALLOWANCE_BYTES)
        return self._left_bytes

    def spend(self, fetched_bytes: int) -> None:
        """On anything that readers cause, guessed or not. Old debts are not held against them."""
        self._left_bytes = max(self.left_bytes - fetched_bytes, -_MOST_ALLOWANCE_BYTES // 8)


@dataclass(slots=True)
class _Run:
    start: int
    read_to: int
    asked_to: int  # what lies before this was read, or has been asked for ahead
    length: int  # less what it skipped
    was_continued: bool = False


class Scans:
    def __init__(self, is_open: Callable[[int], bool]) -> None:
        self._is_open = is_open
        self._runs: dict[int, deque[_Run]] = {}

    def missed(self, file: int, read: range, room_bytes: int, most_bytes: int, step: int) -> range:
        """The bytes to fetch ahead now, at most `most_bytes`. They end on a multiple of `step`.

        All scans together stay within `room_bytes` of their readers.
        """
        runs = self._runs.pop(file, deque(maxlen=_MOST_RUNS_PER_FILE))
        self._runs[file] = runs
        if len(self._runs) > _MOST_FILES:
            del self._runs[next(iter(self._runs))]
        run = next((run for run in runs if _continues(run, read)), None)
        if run is None:
            runs.appendleft(_Run(read.start, read.stop, read.stop, len(read)))
            return range(0)
        runs.remove(run)
        runs.appendleft(run)
        run.was_continued = True
        run.length += len(read) + max(min(read.start, run.asked_to) - run.read_to, 0)
        run.start, run.read_to = min(run.start, read.start), max(run.read_to, read.stop)
        start = run.asked_to = max(run.asked_to, read.stop)
        if run.length < _SCAN_FROM_BYTES:
            return range(0)
        is_stream = not run.start or run.length >= _LONG_FROM_BYTES
        depth = min(run.length * 4 if is_stream else run.length // 8, room_bytes // self._count())
        stop = min(run.read_to + depth, start + most_bytes)
        run.asked_to = max(start, stop - stop % step)
        return range(start, run.asked_to)

    def has_just_sought(self, file: int) -> bool:
        """Its latest miss continued nothing."""
        return not self._runs[file][0].was_continued

    def _count(self) -> int:
        """Files that are being scanned."""
        self._runs = {file: runs for file, runs in self._runs.items() if self._is_open(file)}
        longest = (max(run.length for run in runs) for runs in self._runs.values())
        return max(sum(length >= _SCAN_FROM_BYTES for length in longest), 1)


def _continues(run: _Run, read: range) -> bool:
    return (
        run.read_to - _DISORDER_BYTES <= read.stop and read.start <= run.asked_to + _DISORDER_BYTES
    )
