"""What is wrong right now, and background threads that outlive their own mistakes."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable

from cachefs.state.board import Board, Count

log = logging.getLogger(__name__)


class Health:
    def __init__(self, board: Board) -> None:
        self._board = board
        self._warnings: dict[str, str] = {}

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(list(self._warnings.values())))

    def has(self, topic: str) -> bool:
        return topic in self._warnings

    def warn(self, topic: str, message: str) -> None:
        """Show `message` in `status` until `clear`. It is logged once."""
        if topic not in self._warnings:
            log.warning("%s", message)
        self._warnings[topic] = message

    def clear(self, topic: str) -> None:
        if self._warnings.pop(topic, None):
            log.info("%s: working again", topic)

    def store_failed(self, topic: str, error: Exception) -> None:
        self._board.count(Count.STORE_ERRORS)
        cause = getattr(error, "strerror", None) or error
        self.warn(topic, f"cannot write to the cache ({cause}); reads go to the origin meanwhile")

    def unforeseen(self) -> None:
        """Record the exception being handled as a bug."""
        self._board.count(Count.INTERNAL_ERRORS)
        log.exception("internal error")

    def repeat(self, name: str, step: Callable[[], object]) -> None:
        """Call `step`, which does its own waiting, for ever on a thread of its own."""

        def loop() -> None:
            while True:
                try:
                    step()
                except Exception:
                    self.unforeseen()
                    time.sleep(1)

        threading.Thread(target=loop, name=name, daemon=True).start()
