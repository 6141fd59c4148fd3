"""What is wrong right now, and background threads that outlive their own mistakes."""

from __future__ import annotations

import errno
import logging
import os
import resource
import threading
import time
from collections.abc import Callable

from cachefs.state.board import Board
from cachefs.state.columns import Count
from cachefs.state.work import Work

log = logging.getLogger(__name__)

_STORE = "cache disk"


def is_out_of_descriptors(error: Exception) -> bool:
    """LMDB's errors carry no number."""
    return os.strerror(errno.EMFILE) in str(error)


def descriptor_limit_reached() -> str:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return f"the daemon has reached its limit of {limit:,} open files (`ulimit -Hn`)"


class Health:
    def __init__(self, board: Board) -> None:
        self._board = board
        self.work = Work()
        self._warnings: dict[str, str] = {}
        self._failing_writers: set[str] = set()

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

    def store_failed(self, writer: str, error: Exception) -> None:
        """One warning stands for all of the cache's writers, until the last `store_worked`."""
        self._failing_writers.add(writer)
        cause = getattr(error, "strerror", None) or error
        if is_out_of_descriptors(error):
            cause = descriptor_limit_reached()
        else:
            self._board.count(Count.STORE_ERRORS)
        self.warn(_STORE, f"cannot write to the cache, so reads go to the origin: {cause}")

    def store_worked(self, writer: str) -> None:
        self._failing_writers.discard(writer)
        if not self._failing_writers:
            self.clear(_STORE)

    def note_origin(self, error: OSError | None) -> None:
        """The origin failed in spite of retries, or (None) has answered again."""
        if error is None:
            self.clear("origin")
        else:
            self.warn(
                "origin",
                f"the origin fails ({error.strerror}), so only cached files can be read; "
                "is its share mounted?",
            )

    def unforeseen(self, error: Exception | None = None) -> None:
        """Record a bug: `error`, or the exception being handled."""
        self._board.count(Count.INTERNAL_ERRORS)
        log.error("internal error", exc_info=error or True)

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
