"""Tells a scan of a large file from seeks in it, and says how far to read ahead.

Only misses are seen: what was fetched ahead becomes a hit, so a scan may next turn up anywhere in
that stretch or just beyond. A scan enters each block at its start. A seek does so only when it
straddles a boundary, and then seldom twice running. The caller serialises calls.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

_BLOCKS_BEFORE_STREAMING = 2
_MOST_RUNS_PER_FILE = 8  # with a longer memory, random seeks would chain up into scans
_MOST_FILES = 256


@dataclass(slots=True)
class _Run:
    last: int  # the block that it was last seen to enter
    ahead: int = 0  # blocks after that which were asked for
    length: int = 1


class Scans:
    def __init__(self, is_open: Callable[[int], bool]) -> None:
        self._is_open = is_open
        self._runs: dict[int, deque[_Run]] = {}

    def missed(self, file: int, block: int, at_its_start: bool, room: int) -> range:
        """The blocks to fetch ahead now. All scans together stay within `room` blocks."""
        runs = self._runs.pop(file, deque(maxlen=_MOST_RUNS_PER_FILE))
        self._runs[file] = runs
        if len(self._runs) > _MOST_FILES:
            del self._runs[next(iter(self._runs))]
        run = next((run for run in runs if 0 <= block - run.last <= run.ahead + 1), None)
        if run is None:
            runs.appendleft(_Run(block))
        if run is None or block == run.last or not at_its_start:
            return range(0)
        runs.remove(run)
        runs.appendleft(run)
        asked = run.last + run.ahead - block
        run.last, run.length, depth = block, run.length + 1, 0
        if run.length > _BLOCKS_BEFORE_STREAMING:
            depth = min(1 << min(run.length - 1, 16), room // self._count())
        run.ahead = max(depth, asked)
        return range(block + 1, block + 1 + depth)

    def _count(self) -> int:
        """Files that are being scanned."""
        self._runs = {file: runs for file, runs in self._runs.items() if self._is_open(file)}
        longest = (max(run.length for run in runs) for runs in self._runs.values())
        return max(sum(length > _BLOCKS_BEFORE_STREAMING for length in longest), 1)
