"""How hard to press the origin: requests at once, and bytes a second. No I/O happens here."""

from __future__ import annotations

import threading
import time

LEVELS = (1, 4, 16, 32, 64)

_BYTES_PER_REQUEST = 256 << 10  # a file's fixed cost, as bytes, when comparing throughput
_LONGEST_REST_S = 8.0
_ARM_LEVEL = 1


class Concurrency:
    """Finds the fewest requests at once that keep the origin busy, by trying the next level.

    A disk arm gains little from company, and ends up at 1 or 4. A network gains in proportion,
    and climbs within a few round trips. The caller serialises calls.
    """

    def __init__(self) -> None:
        self.settled = False  # the first climb is over
        self._level = self._trying = _ARM_LEVEL
        self._direction = 1
        self._rate = 0.0  # measured at `_level`
        self._rest_s = self._rest_until = 0.0
        self._arm_test_at = 0.0
        self.interrupt()

    @property
    def limit(self) -> int:
        return LEVELS[self._trying]

    @property
    def has_arm(self) -> bool:
        """Requests are served one after another, so their order decides the speed."""
        return self.settled and self._level <= _ARM_LEVEL

    @property
    def may_have_arm(self) -> bool:
        """Small files in order come off a disk so fast that it can pass for a network at first."""
        return self._level <= _ARM_LEVEL + 1

    def interrupt(self) -> None:
        """The work ran out, so the sample under way says nothing about the origin."""
        self._started: float | None = None
        self._skip = self.limit  # they began under other conditions
        self._requests = self._work = 0

    def finished(self, size: int, now: float) -> None:
        if self._started is None:
            self._skip -= 1
            if self._skip <= 0:
                self._started = now
            return
        self._requests += 1
        self._work += _BYTES_PER_REQUEST + size
        elapsed_s = now - self._started
        if self._requests >= 2 * self.limit + 2 and elapsed_s > (0.1 if self.settled else 0.01):
            self._decide(self._work / elapsed_s, now)
            self.interrupt()

    def _decide(self, rate: float, now: float) -> None:
        if self._trying != self._level:
            upward = self._trying > self._level
            gain = rate / self._rate if upward else self._rate / rate
            # A disk's own queue wins a little from depth, but less than sorting does.
            worthwhile = gain > (1.6 if min(self._trying, self._level) <= _ARM_LEVEL else 1.05)
            if worthwhile != upward:
                self._trying, self._direction, self.settled = self._level, -self._direction, True
                self._rest_s = min(2 * self._rest_s + 0.25, _LONGEST_REST_S)
                self._rest_until = now + self._rest_s
                return
            self._level, self._rest_s = self._trying, 0.0
        self._rate = rate
        if not 0 <= self._level + self._direction < len(LEVELS):
            self._direction, self.settled = -self._direction, True
            self._rest_until = now + max(self._rest_s, 1.0)
        if now >= self._rest_until:
            self._trying = self._level + self._direction
            # A disk whose first files were in its host's RAM has climbed, and every single step
            # down from there loses a little.
            if not self.settled or self._level <= _ARM_LEVEL:
                self._arm_test_at = now + _LONGEST_REST_S
            elif self._direction < 0 and now >= self._arm_test_at:
                self._trying, self._arm_test_at = _ARM_LEVEL, now + 4 * _LONGEST_REST_S


class Throttle:
    """Keeps reads under --max-bandwidth. A reader books its turn; look-ahead takes what is left."""

    def __init__(self, bytes_per_s: int | None) -> None:
        self._bytes_per_s = bytes_per_s
        self._free_at = 0.0
        self._lock = threading.Lock()

    def wait(self, size: int, demand: bool) -> None:
        while self._bytes_per_s:
            with self._lock:
                now = time.monotonic()
                delay_s = self._free_at - now
                booked = demand or delay_s <= 0
                if booked:
                    # A sleep overshoots a little; that time is not lost.
                    self._free_at = max(self._free_at, now - 0.02) + size / self._bytes_per_s
            time.sleep(max(delay_s, 0))
            if booked:
                return
