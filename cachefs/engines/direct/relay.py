"""The keeper's threads for the requests that servers pass on. Each answers the kernel itself.

One thread is always left waiting, so however many are stuck on the origin, the next request, a
command or an interrupt is still taken up at once.
"""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import threading
import time

from cachefs.engines.direct import abi
from cachefs.engines.direct.requests import Handlers, Request
from cachefs.engines.direct.slots import FREE, MOST_ATTEMPTS, NUMBER, QUEUED, STARTED, Slots
from cachefs.origin.caller import Caller
from cachefs.state.health import Health
from cachefs.store.record import Buffer

_MOST_IDLE_THREADS = 32
# A disk never interrupts a call, and programs take EINTR for "no such file". So only a signal
# that kills ends a wait. Ctrl-C may also end a long wait for bytes, where an error gets noticed.
_CTRL_C_AFTER_S = 5.0
_HARMLESS = (signal.SIGCHLD, signal.SIGCONT, signal.SIGURG, signal.SIGWINCH)
_STOPPING = (signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_NOT_FATAL = sum(1 << number - 1 for number in _HARMLESS + _STOPPING)
# The kernel sends only so many reads ahead at once (512), those of cached files included.
_MOST_READS_AHEAD, _STALLED_S = 384, 0.5
_DEATHS_UNTIL_SUSPECT = 2
_ALONE_S = 1.0  # how long a suspect has before the next is tried
_POLL_S = 0.02


class Relay:
    def __init__(self, handlers: Handlers, slots: Slots, health: Health) -> None:
        self._handlers, self._slots, self._health = handlers, slots, health
        self._lock = threading.Lock()
        self._idle = 0
        self._reads_ahead, self._stalled_at = threading.Semaphore(_MOST_READS_AHEAD), 0.0
        self._running: dict[int, tuple[int, Request]] = {}  # by unique

    def start(self) -> None:
        slots = self._slots
        left = [(slot, state) for slot, state in enumerate(slots.states[:]) if state >= QUEUED]
        for slot, state in left:
            if state == STARTED:
                self._recover(slot)
        queued = sorted((slots.attempts[n], n) for n, _ in left if slots.states[n] == QUEUED)
        suspects = [slot for deaths, slot in queued if deaths >= _DEATHS_UNTIL_SUSPECT]
        self._hire()
        for _, slot in queued[: len(queued) - len(suspects)]:
            slots.ring(slot)
        if suspects:
            threading.Thread(target=self._try_in_turn, args=(suspects,), daemon=True).start()

    def _recover(self, slot: int) -> None:
        """The last keeper died during this request, and may or may not have carried it out."""
        slots = self._slots
        request = Request.parse(slots.request(slot))
        slots.attempts[slot] += 1
        if request.opcode == abi.INTERRUPT:
            slots.attempts[slot], slots.states[slot] = 0, QUEUED
            return
        if not slots.is_awaited(request.unique):
            pass  # its caller has moved on, and a write repeated now could undo the next one
        elif request.is_repeatable() and slots.attempts[slot] < MOST_ATTEMPTS:
            slots.states[slot] = QUEUED
            return
        elif request.opcode == abi.IOCTL:
            self._reply(slot, request, errno.ECONNRESET)
        else:
            self._handlers.recover(request)
            self._reply(slot, request, errno.EIO)
        slots.states[slot] = FREE

    def _try_in_turn(self, suspects: list[int]) -> None:
        """So that a request that kills keepers does not get its bystanders blamed with it."""
        slots = self._slots
        for slot in suspects:
            deadline = time.monotonic() + _ALONE_S
            slots.ring(slot)
            while slots.states[slot] and slots.attempts[slot] and time.monotonic() < deadline:
                time.sleep(_POLL_S)

    def _hire(self) -> None:
        with contextlib.suppress(RuntimeError):  # at the limit on threads, requests just queue
            threading.Thread(target=self._work, name="request", daemon=True).start()

    def _work(self) -> None:
        slots = self._slots
        while True:
            with self._lock:
                if self._idle >= _MOST_IDLE_THREADS:
                    return
                self._idle += 1
            (slot,) = NUMBER.unpack(os.read(slots.bell_out, NUMBER.size))
            with self._lock:
                self._idle -= 1
                last = not self._idle
                mine = slots.states[slot] == QUEUED  # a slot may be rung twice after a death
                if mine:
                    slots.states[slot] = STARTED
            if last:
                self._hire()
            if mine:
                self._serve(slot, Request.parse(slots.request(slot)))

    def _serve(self, slot: int, request: Request) -> None:
        if request.opcode == abi.INTERRUPT:
            self._interrupt(request.handle)
            self._slots.states[slot] = FREE  # only now, so that a successor hears of it too
            return
        self._running[request.unique] = slot, request
        ticket = self._health.work.begin()
        try:
            answer = self._answer(request)
            if not self._reply(slot, request, 0, answer):
                self._handlers.undo(request, answer)
        except OSError as error:
            # ENOSYS from the origin would make the kernel stop asking for good.
            unsupported = error.errno == errno.ENOSYS and self._handlers.knows(request)
            self._reply(
                slot, request, errno.EOPNOTSUPP if unsupported else error.errno or errno.EIO
            )
        except Exception:
            self._health.unforeseen()
            self._reply(slot, request, errno.EIO)
        finally:
            self._health.work.end(ticket)
            del self._running[request.unique]
            self._slots.states[slot] = FREE

    def _answer(self, request: Request) -> Buffer:
        """While the origin hangs, reading ahead must leave room for files that are cached."""
        if not request.is_read_ahead():
            return self._handlers.answer(request)
        while not self._reads_ahead.acquire(timeout=max(self._stalled_at - time.monotonic(), 0)):
            if time.monotonic() >= self._stalled_at:
                raise OSError(errno.EAGAIN, "the origin is not answering")
        try:
            self._stalled_at = time.monotonic() + _STALLED_S
            return self._handlers.answer(request)
        finally:
            self._reads_ahead.release()

    def _interrupt(self, unique: int) -> None:
        """Let a caller go who is being killed. The work goes on, and its answer is dropped."""
        began = time.monotonic()
        while self._slots.is_awaited(unique):
            waited_s = time.monotonic() - began
            time.sleep(min(5 * _POLL_S + waited_s / 4, 0.5))
            if running := self._running.get(unique):
                slot, request = running
                may_end = waited_s > _CTRL_C_AFTER_S and request.opcode in (abi.OPEN, abi.READ)
                if _wants_out(request.caller, by_ctrl_c=may_end):
                    self._reply(slot, request, errno.EINTR)
                    return

    def _reply(self, slot: int, request: Request, code: int, body: Buffer = b"") -> bool:
        header = abi.OUT_HEADER.pack(abi.OUT_HEADER.size + len(body), -code, request.unique)
        try:
            os.writev(self._slots.reply_fd(slot), (header, body))
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENODEV):
                raise
            return False
        return True


def _wants_out(caller: Caller, by_ctrl_c: bool) -> bool:
    """Whether a signal is about to kill it. The kernel tells only of the first that came."""
    fields = [
        caller.status_field(n) for n in (b"SigPnd", b"ShdPnd", b"SigBlk", b"SigIgn", b"SigCgt")
    ]
    if not all(fields):
        return by_ctrl_c  # it lives in a pid namespace that we cannot see
    own, shared, blocked, ignored, caught = (int(field[0], 16) for field in fields)
    if by_ctrl_c:
        caught &= ~(1 << signal.SIGINT - 1)
    return bool((own | shared) & ~(blocked | ignored | caught | _NOT_FATAL))
