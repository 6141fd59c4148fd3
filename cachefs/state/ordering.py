"""Orders Python's plain accesses to shared memory, for the processes that read without a lock.

Arm may reorder any two accesses, and x86 a write with a later read. So wherever a handshake says
"first this, then that", both sides call `fence` in between. The native core's own accesses are
sequentially consistent atomics.
"""

from __future__ import annotations

import threading

try:
    from cachefs.native._core import fence
except ImportError:

    def fence() -> None:
        """A release and then an acquire, which neither x86 nor 64-bit Arm lets anything pass."""
        lock = threading.Lock()
        lock.acquire()
        lock.release()
        lock.acquire()


__all__ = ["fence"]
