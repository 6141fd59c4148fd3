"""A server that answers a lone reader from that reader's own CPU.

A thread that waits for each file leaves its CPU idle while it does. An answer from another CPU
costs two wake-ups from idle, several times as much as the work itself; one from the same CPU is a
context switch. The companion is pinned there, and runs as SCHED_IDLE so that the scheduler does
not move the reader away from it.

The ordinary servers stand aside meanwhile. The reader pre-empts the companion with each answer, so
its next request would otherwise wake one of them, only to lose the race for it.

Such a process can be starved. So it serves only while one thread makes all the opens and the
machine has a CPU for everything that wants one, and the others step back in as soon as it stalls
or another thread makes a request.
"""

from __future__ import annotations

import os
import select
import time

from cachefs.state.board import FEEDER_LANE, Board
from cachefs.state.columns import Flag

COMPANION = 0  # the first server to be woken, whenever it is waiting

_BACKSTOP_S, _RESERVE_S = 0.02, 0.1  # how often the first ordinary server looks, and the rest
_FEEDER_MS, _OTHERS_MS = 5, 500  # how long the ordinary servers stay after a request of theirs
_OPENS_TO_BE_ALONE = 8
_FOLLOW_S, _RECHECK_S = 0.003, 0.02
_CROWDED_CHECKS = 3
_STARVED_S = 0.25
_REST_S = (0.05, 30.0)
_PROCESSOR_FIELD = 36  # of /proc/PID/stat, counted from after the name
_THREAD, _OPENS = int(Flag.LONE_THREAD), int(Flag.LONE_OPENS)
_BEATS, _OTHERS_UNTIL = int(Flag.COMPANION_BEATS), int(Flag.OTHERS_UNTIL_MS)


def note_open(board: Board, thread: int) -> None:
    """Every server calls this. They may race, which at worst miscounts."""
    flags = board.flags
    if thread != flags[_THREAD]:
        flags[_THREAD], flags[_OPENS] = thread, 0
        return
    flags[_OPENS] += 1
    if flags[_OPENS] == _OPENS_TO_BE_ALONE:
        board.server_bells[COMPANION].ring()


def note_other_thread(board: Board, thread: int) -> None:
    """Its requests must not wait until the lone reader next leaves its CPU to the companion."""
    flags = board.flags
    if flags[_OPENS] >= _OPENS_TO_BE_ALONE:
        now_ms = int(time.monotonic() * 1000)
        stay_ms = _FEEDER_MS if thread == board.pids[FEEDER_LANE] else _OTHERS_MS
        was_until = flags[_OTHERS_UNTIL]
        flags[_OTHERS_UNTIL] = max(was_until, now_ms + stay_ms)
        if was_until <= now_ms:
            _summon(board)


def dismiss(board: Board) -> None:
    """The reader gains more from a second CPU, as when it reads a large file."""
    opens, board.flags[_OPENS] = board.flags[_OPENS], 0
    if opens >= _OPENS_TO_BE_ALONE:
        _summon(board)


def _summon(board: Board) -> None:
    for bell in board.server_bells[COMPANION + 1 :]:
        bell.ring()


class Ordinary:
    """How each of the other servers waits for a request."""

    def __init__(self, board: Board, number: int, poller: select.epoll) -> None:
        self._board, self._bell, self._poll = board, board.server_bells[number], poller.poll
        self._aside_s = _BACKSTOP_S if number == COMPANION + 1 else _RESERVE_S
        self._beats = 0

    def wait(self) -> None:
        flags = self._board.flags
        while (opens := flags[_OPENS]) >= _OPENS_TO_BE_ALONE:
            if flags[_BEATS] == self._beats or flags[_OTHERS_UNTIL] > time.monotonic() * 1000:
                # Not for long: a request that wakes a starved companion wakes nobody else.
                if not self._poll(_BACKSTOP_S, 1) and flags[_OPENS] == opens:
                    dismiss(self._board)  # the reader has stopped, and the companion may not notice
                return
            self._beats = flags[_BEATS]
            self._bell.wait(self._aside_s)
        self._poll(None, 1)


class Companion:
    def __init__(self, board: Board, poller: select.epoll) -> None:
        self._board, self._flags, self._poll = board, board.flags, poller.poll
        self._allowed = os.sched_getaffinity(0)
        self._machine_cpus = os.cpu_count() or 1
        self._cpu = -1
        self._checked_at = self._followed_at = 0.0
        self._opens = self._crowded = 0
        self._rest_s = _REST_S[0]
        self._load_fd = self._reader_fd = -1

    def wait(self) -> None:
        flags = self._flags
        while flags[_OPENS] < _OPENS_TO_BE_ALONE or not self._may_stay():
            self._leave()
            self._board.server_bells[COMPANION].wait()
            self._checked_at, self._opens, self._crowded = 0.0, -1, 0
        flags[_BEATS] += 1
        self._poll(_RECHECK_S, 1)

    def _may_stay(self) -> bool:
        now = time.monotonic()
        if now - self._followed_at < _FOLLOW_S:
            return True
        try:
            if now - self._checked_at >= _RECHECK_S and not self._is_of_use(now):
                return False
            self._followed_at = now
            return self._follow()
        except (OSError, IndexError):  # the thread has gone, or lives in another pid namespace
            return False

    def _is_of_use(self, now: float) -> bool:
        if self._flags[_OPENS] == self._opens:
            return False  # the reader has paused
        starved = bool(self._checked_at) and now - self._checked_at > _STARVED_S
        self._checked_at, self._opens = now, self._flags[_OPENS]
        if self._load_fd < 0:
            self._load_fd = os.open("/proc/loadavg", os.O_RDONLY)
        # Of the runnable tasks, one is this one, which yields to the reader.
        runnable = int(os.pread(self._load_fd, 128, 0).split()[3].partition(b"/")[0])
        self._crowded = self._crowded + 1 if runnable - 1 > self._machine_cpus else 0
        if starved or self._crowded >= _CROWDED_CHECKS:
            self._leave()
            self._rest_s = _REST_S[1] if starved else min(2 * self._rest_s, _REST_S[1])
            time.sleep(self._rest_s)
            return False
        self._rest_s = max(self._rest_s * 0.99, _REST_S[0])
        return True

    def _follow(self) -> bool:
        """Move to the reader's CPU, which the scheduler changes every few dozen files."""
        if self._reader_fd < 0:
            thread = self._flags[_THREAD]
            self._reader_fd = os.open(f"/proc/{thread}/task/{thread}/stat", os.O_RDONLY)
        fields = os.pread(self._reader_fd, 2048, 0).rpartition(b") ")[2].split()
        cpu = int(fields[_PROCESSOR_FIELD])
        if cpu != self._cpu and cpu in self._allowed:
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
            os.sched_setaffinity(0, (cpu,))
            self._cpu = cpu
        return cpu == self._cpu

    def _leave(self) -> None:
        dismiss(self._board)
        if self._reader_fd >= 0:
            os.close(self._reader_fd)
        if self._cpu >= 0:
            os.sched_setaffinity(0, self._allowed)
        self._cpu = self._reader_fd = -1
        self._followed_at = 0.0
