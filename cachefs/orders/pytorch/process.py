"""Runs a command as if nothing stood between it and its caller.

It shares our descriptors, terminal and process group. A signal sent to us alone is passed on; one
sent to the whole group (Ctrl-C, `timeout`, a scheduler) has reached it already, and a second copy
would cut short the checkpoint that the first one started. Call from the main thread.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import sys
import time
from typing import NoReturn

from cachefs.errors import CachefsError

PASSED_ON = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    signal.SIGWINCH,
}
BROADCAST_S = 0.05  # a sender that signals every process of a job in turn is done within this
PR_SET_PDEATHSIG = 1


class Child:
    """Create it before any thread: threads must inherit the mask that holds our signals."""

    def __init__(self, command: list[str], environment: dict[str, str]) -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, the exit status would be lost
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON | {signal.SIGCHLD})
        prctl = ctypes.CDLL(None).prctl

        def prepare() -> None:
            prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL))  # the one signal we cannot pass on
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

        try:
            self._process = subprocess.Popen(
                command, env=environment, close_fds=False, preexec_fn=prepare
            )
        except OSError as error:
            raise CachefsError(
                f"cannot run {command[0]}: {error.strerror}; "
                "give a command, as in `cachefs run -- python train.py`"
            ) from None

    def wait(self) -> int:
        """Pass signals on until the command ends. Returns its exit code, or minus its signal."""
        witness = _Witness()
        while (status := self._process.poll()) is None:
            first = signal.sigwait(PASSED_ON | {signal.SIGCHLD})
            if first == signal.SIGCHLD:
                continue
            time.sleep(BROADCAST_S)
            received = {int(first)}
            while pending := signal.sigtimedwait(PASSED_ON, 0):
                received.add(pending.si_signo)
            witness, used = _Witness(), witness
            broadcast = used.dismiss()
            if os.getpgid(self._process.pid) == os.getpgrp():
                received -= broadcast
            for number in received:
                self._process.send_signal(number)
        witness.dismiss()
        return status


class _Witness:
    """An idle process in our group, with our signals blocked, that only a broadcast would reach."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        with contextlib.suppress(OSError):  # without one, every signal is passed on
            self._process = subprocess.Popen(
                ["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL
            )

    def dismiss(self) -> set[int]:
        """End it, and return the signals that it was sent."""
        if self._process is None:
            return set()
        with self._process, open(f"/proc/{self._process.pid}/status") as status:
            pending = next(int(line[7:], 16) for line in status if line.startswith("ShdPnd:"))
            self._process.kill()
        return {number for number in PASSED_ON if pending >> (number - 1) & 1}


def exit_like(status: int) -> NoReturn:
    """End as the command did. A shell stops a loop only for a command that died of the signal."""
    sys.stderr.flush()
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would overwrite the command's
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        signal.raise_signal(-status)
    sys.exit(status if status >= 0 else 128 - status)
