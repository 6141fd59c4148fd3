"""Where the daemon's log goes: the journal, standard error, or a bounded file.

`configure` runs once, before the daemon forks; every process then logs through `logging`. No
thread is started and no descriptor is kept. Logging never raises and never waits long: a record
that cannot be written is dropped.
"""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import sys
import time
from dataclasses import dataclass, field

from cachefs.printable import printable

LOG_NAME = "cachefs.log"
FILE_LIMIT_BYTES = 256 << 10  # for the log, and again for its one predecessor
RECORD_LIMIT_BYTES = 16 << 10
FOLD_WINDOW_S = 600.0
FOLD_VARIANTS = 10  # different messages that one logging call may print in a window

_LOCK_PATIENCE_S = 0.25  # a stopped process may hold the lock for ever
_LOCK_RETRY_S = 0.001
_TIMED_PREFIX = "%(asctime)s [%(process)d] %(levelname)s "


def configure(cache_dir: str, foreground: bool) -> None:
    handler: logging.Handler
    if not foreground:
        handler = BoundedFileHandler(os.path.join(cache_dir, LOG_NAME))
        handler.setFormatter(LineFormatter(_TIMED_PREFIX))
    else:
        handler = logging.StreamHandler()
        handler.setFormatter(JournalFormatter() if _on_journal() else LineFormatter(_TIMED_PREFIX))
    handler.addFilter(RepeatFolder())
    logging.raiseExceptions = False
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    logging.captureWarnings(True)


def _on_journal() -> bool:
    """The variable alone proves nothing: it is inherited by programs whose output is redirected."""
    try:
        stream = os.fstat(sys.stderr.fileno())
    except (OSError, ValueError):
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"


class LineFormatter(logging.Formatter):
    """One line a message, whatever the file names in it hold. A traceback keeps its lines."""

    def __init__(self, prefix: str = "") -> None:
        super().__init__(prefix + "%(message)s%(repeats)s", defaults={"repeats": ""})

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        return "\n".join(map(printable, super().format(record).split("\n")))


class JournalFormatter(LineFormatter):
    """The journal adds the time and the process, and reads a syslog priority off each line."""

    _PRIORITIES = ((logging.ERROR, 3), (logging.WARNING, 4), (logging.INFO, 6), (logging.NOTSET, 7))

    def format(self, record: logging.LogRecord) -> str:
        priority = next(number for level, number in self._PRIORITIES if record.levelno >= level)
        return "\n".join(f"<{priority}>{line}" for line in super().format(record).split("\n"))


@dataclass
class _Burst:
    started: float
    count: int = 0
    left_out: int = 0
    printed: set[str] = field(default_factory=set)


class RepeatFolder(logging.Filter):
    """Folds the warnings and errors that one logging call repeats, within one process.

    Of each window's records, the first few different ones pass, then the 10th, 100th, 1000th and
    so on, each saying how many were left out. That needs no timer, and a process that is killed
    has already told the order of magnitude.
    """

    def __init__(self) -> None:
        super().__init__()
        self._bursts: dict[tuple[str, int], _Burst] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        burst = self._bursts.setdefault((record.pathname, record.lineno), _Burst(record.created))
        if abs(record.created - burst.started) > FOLD_WINDOW_S:
            burst.started, burst.count, burst.printed = record.created, 0, set()
        burst.count += 1
        message = repr((record.msg, record.args, record.exc_info and record.exc_info[1]))
        if message not in burst.printed and len(burst.printed) < FOLD_VARIANTS:
            burst.printed.add(message)
        elif str(burst.count).rstrip("0") != "1":
            burst.left_out += 1
            return False
        if burst.left_out:
            record.repeats = f" (and {burst.left_out} like it)"
            burst.left_out = 0
        return True


class BoundedFileHandler(logging.Handler):
    """Appends to a file that several processes share, and moves it to `.1` when it is full.

    The file is opened for each record, so a rotation by another process, or its deletion by a
    clean-up job, needs no noticing.
    """

    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = os.path.abspath(path)

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(Exception):
            line = self.format(record).encode()[: RECORD_LIMIT_BYTES - 1] + b"\n"
            deadline = time.monotonic() + _LOCK_PATIENCE_S
            while not self._try_append(line) and time.monotonic() < deadline:
                time.sleep(_LOCK_RETRY_S)

    def _try_append(self, line: bytes) -> bool:
        fd = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held = os.fstat(fd)
            if not os.path.samestat(held, os.stat(self._path)):
                return False
            if held.st_size + len(line) > FILE_LIMIT_BYTES:
                os.replace(self._path, self._path + ".1")
                return False
            os.write(fd, line)
            return True
        except (BlockingIOError, FileNotFoundError):  # another process is writing, or rotated
            return False
        finally:
            fcntl.flock(fd, fcntl.LOCK_UN)  # closing would not: a fork may have copied `fd`
            os.close(fd)
