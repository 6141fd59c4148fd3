"""Neighbours in the look-ahead's queue, which share one pipelined request to the shared tier.

The request is made when the first of them has its turn, so little is held in memory however long
the queue is, and the answer includes what other machines fetched while they waited.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from cachefs.redis_tier.entry import Entry

if TYPE_CHECKING:
    from cachefs.redis_tier.tier import Answer, SharedTier

_MOST_BLOCKS = 32
_MOST_BYTES = 2 << 20


class Parcel:
    def __init__(self, entry_of: Callable[[int, int], Entry | None]) -> None:
        """`entry_of` a node and a block's index is None if that is not to be asked for."""
        self._entry_of = entry_of
        self._blocks: list[tuple[int, int]] = []
        self._bytes = 0
        self._answers: dict[Entry, Answer] | None = None
        self._lock = threading.Lock()

    def including(self, node: int, index: int, size: int) -> Parcel:
        """This parcel with one more block, or, if it is full, the next."""
        is_full = len(self._blocks) >= _MOST_BLOCKS or self._bytes >= _MOST_BYTES
        parcel = Parcel(self._entry_of) if is_full else self
        parcel._blocks.append((node, index))
        parcel._bytes += size
        return parcel

    def take(self, tier: SharedTier, entry: Entry) -> Answer | None:
        """None if the tier did not have it when it was asked."""
        with self._lock:
            if self._answers is None:
                entries = (self._entry_of(*block) for block in self._blocks)
                self._answers = tier.get_many([entry for entry in entries if entry])
            return self._answers.pop(entry, None)
