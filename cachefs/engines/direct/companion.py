"""A server that answers a lone reader from that reader's own CPU.

A thread that waits for each file leaves its CPU idle while it does. An answer from another CPU
costs two wake-ups from idle, several times as much as the work itself; one from the same CPU is a
context switch. The companion is pinned there, and runs as SCHED_IDLE so that the scheduler does
not move the reader away from it.

Such a process can be starved. So it serves only while one thread makes all the opens and the
machine has a CPU for everything that wants one, and meanwhile the ordinary servers look now and
then for requests that it has left waiting.
"""

from __future__ import annotations

import os
import time

from cachefs.state.board import Board, Flag

_BACKSTOP_S = 0.01
_OPENS_TO_BE_ALONE = 8
_RECHECK_S = 0.02
_CROWDED_CHECKS = 3
_STARVED_S = 0.25
_REST_S = (0.05, 30.0)
_PROCESSOR_FIELD = 36  # of /proc/PID/stat, counted from after the name
_THREAD, _OPENS = int(Flag.LONE_THREAD), int(Flag.LONE_OPENS)


def note_open(board: Board, thread: int) -> None:
    """Every server calls this. They may race, which at worst miscounts."""
    flags = board.flags
    if thread != flags[_THREAD]:
        flags[_THREAD], flags[_OPENS] = thread, 0
        return
    flags[_OPENS] += 1
    if flags[_OPENS] == _OPENS_TO_BE_ALONE:
        board.companion_bell.ring()


def dismiss(board: Board) -> None:
    """The reader gains more from a second CPU, as when it reads a large file."""
    board.flags[_OPENS] = 0


def backstop_s(board: Board) -> float | None:
    """How long an ordinary server may sleep before it looks for a request unprompted."""
    return _BACKSTOP_S if board.flags[_OPENS] >= _OPENS_TO_BE_ALONE else None


class Companion:
    def __init__(self, board: Board) -> None:
        self._board, self._flags = board, board.flags
        self._allowed = os.sched_getaffinity(0)
        self._machine_cpus = os.cpu_count() or 1
        self._cpu = -1
        self._checked_at = 0.0
        self._opens = self._crowded = 0
        self._rest_s = _REST_S[0]

    def wait_until_wanted(self) -> float:
        """Call before each request. Returns how long to wait for one before calling again."""
        flags = self._flags
        while flags[_OPENS] < _OPENS_TO_BE_ALONE or not self._may_stay():
            self._leave()
            dismiss(self._board)
            self._board.companion_bell.wait()
            self._checked_at, self._opens, self._crowded = 0.0, -1, 0
        return _RECHECK_S

    def _may_stay(self) -> bool:
        flags, now = self._flags, time.monotonic()
        away_s = now - self._checked_at
        if away_s < _RECHECK_S:
            return True
        if flags[_OPENS] == self._opens:
            return False  # the reader has paused
        starved = bool(self._checked_at) and away_s > _STARVED_S
        self._checked_at, self._opens = now, flags[_OPENS]
        try:
            # Of the runnable tasks, one is this one, which yields to the reader.
            runnable = int(_read("/proc/loadavg").split()[3].partition(b"/")[0])
            self._crowded = self._crowded + 1 if runnable - 1 > self._machine_cpus else 0
            if starved or self._crowded >= _CROWDED_CHECKS:
                self._rest(_REST_S[1] if starved else 2 * self._rest_s)
                return False
            self._rest_s = max(self._rest_s * 0.99, _REST_S[0])
            return self._join(flags[_THREAD])
        except (OSError, IndexError):  # the thread has gone, or lives in another pid namespace
            return False

    def _join(self, thread: int) -> bool:
        fields = _read(f"/proc/{thread}/task/{thread}/stat").rpartition(b") ")[2].split()
        cpu = int(fields[_PROCESSOR_FIELD])
        if cpu != self._cpu and cpu in self._allowed:
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
            os.sched_setaffinity(0, (cpu,))
            self._cpu = cpu
        return cpu == self._cpu

    def _rest(self, seconds: float) -> None:
        self._leave()
        self._rest_s = min(seconds, _REST_S[1])
        time.sleep(self._rest_s)

    def _leave(self) -> None:
        if self._cpu >= 0:
            self._cpu = -1
            os.sched_setaffinity(0, self._allowed)


def _read(path: str) -> bytes:
    fd = os.open(path, os.O_RDONLY)
    try:
        return os.read(fd, 2048)
    finally:
        os.close(fd)
