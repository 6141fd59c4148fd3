"""Keeps the keeper's bulk threads together on one CPU.

They can only run Python one at a time, and each call to the origin passes the GIL on. Passing it
to another CPU wakes that CPU, which doubled the cost of a small file.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time

from cachefs import linux

_STAY_S = 0.5


class _Thread(threading.local):
    cpu = -1


class SharedCpu:
    def __init__(self) -> None:
        self._cpu, self._until = -1, 0.0
        self._thread = _Thread()

    def join(self) -> None:
        """Call before each task."""
        if (now := time.monotonic()) <= self._until and self._thread.cpu == self._cpu:
            return
        with contextlib.suppress(OSError):  # the CPUs that we may use have changed
            if now > self._until:
                # This CPU may have become busy with other work. The scheduler knows a good one.
                self._until, self._thread.cpu = now + _STAY_S, -1
                os.sched_setaffinity(0, os.sched_getaffinity(os.getpid()))
                time.sleep(0.0001)
                self._cpu = linux.current_cpu()
            if self._thread.cpu != self._cpu:
                self._thread.cpu = self._cpu
                os.sched_setaffinity(0, (self._thread.cpu,))


SHARED_CPU = SharedCpu()  # one for the process, as there is one GIL
