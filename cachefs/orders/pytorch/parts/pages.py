"""Has the kernel read parts of files into its page cache, in a thread of its own.

The mount's feeder cannot do that for a file that is open: its stores could meet the reader's page
locks. Asked from this side they are ordinary reads, in the plan's order, so the mount follows them.
A part that is in RAM when its worker comes also spares it the kernel's reading around a fault.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections import deque
from collections.abc import Iterable

_STEP_BYTES = 128 << 10  # the kernel takes no more at once than it would read ahead
_MOST_OPEN_FILES = 256
_MOST_QUEUED = 1 << 16
_IDLE_S = 2.0


class Pages:
    def __init__(self) -> None:
        self._queue: deque[tuple[str, int, int]] = deque(maxlen=_MOST_QUEUED)
        self._changed = threading.Condition()
        self._is_running = False

    def load(self, parts: Iterable[tuple[str, int, int]]) -> None:
        """Each is a path, an offset and a length. Does not wait."""
        with self._changed:
            self._queue.extend(parts)
            self._changed.notify()
            if self._queue and not self._is_running:
                threading.Thread(target=self._run, name="pages", daemon=True).start()
                self._is_running = True

    def forget(self) -> None:
        with self._changed:
            self._queue.clear()

    def _run(self) -> None:
        files: dict[str, int] = {}  # the latest last
        while part := self._next():
            path, offset, length = part
            with contextlib.suppress(OSError):  # the worker will meet it
                fd = (
                    files.pop(path) if path in files else os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                )
                files[path] = fd
                for start in range(offset, offset + length, _STEP_BYTES):
                    size = min(_STEP_BYTES, offset + length - start)
                    os.posix_fadvise(fd, start, size, os.POSIX_FADV_WILLNEED)
            if len(files) > _MOST_OPEN_FILES:
                _close(files.pop(next(iter(files))))
        for fd in files.values():
            _close(fd)

    def _next(self) -> tuple[str, int, int] | None:
        with self._changed:
            self._is_running = bool(self._changed.wait_for(lambda: self._queue, _IDLE_S))
            return self._queue.popleft() if self._is_running else None


def _close(fd: int) -> None:
    with contextlib.suppress(OSError):
        os.close(fd)
