"""Notices when the origin's bandwidth, not its latency, is what the loader waits for.

If the look-ahead always has work and readers still wait, no order can help: a cache holding a
share x leaves 1 - x of each epoch to fetch. The loader's own speed is what it reads in the time
that it does not spend waiting.
"""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from cachefs.cache.usage import Usage
from cachefs.fetch.lookahead import LookAhead
from cachefs.plan.plan import FOLLOWING
from cachefs.state.board import Board
from cachefs.state.columns import Count

_SAMPLE_S = 0.25
_SAMPLES = 20
_LEAST_SAMPLES = 4
_NOTABLE_WAIT_SHARE = 0.15
_VERDICT_LIFE_S = 600.0
_MOST_FILES_SIZED = 4096


class _Sample(NamedTuple):
    at: float
    origin_bytes: int
    opened_bytes: int
    wait_s: float
    behind: bool


class Bottleneck:
    def __init__(self, board: Board, usage: Usage, lookahead: LookAhead) -> None:
        self._board, self._usage, self._lookahead = board, usage, lookahead
        self._samples: deque[_Sample] = deque(maxlen=_SAMPLES)
        self._verdict: dict[str, int] | None = None
        self._judged_at = 0.0

    def report(self, now: float) -> dict[str, int] | None:
        return self._verdict if now - self._judged_at < _VERDICT_LIFE_S else None

    def sample(self, now: float) -> None:
        samples = self._samples
        if samples and now - samples[-1].at < _SAMPLE_S:
            return
        board, usage = self._board, self._usage
        # The loader's speed is told by its opens, which a reader of parts does not make.
        plans = [p for p in usage.follower.plans if p.state == FOLLOWING and not p.parts]
        if not plans or now - usage.read_at > 4 * _SAMPLE_S:
            samples.clear()
            return
        wait_s = board.total(Count.ORIGIN_WAIT_US) / 1e6
        origin_bytes, behind = board.total(Count.ORIGIN_BYTES), self._lookahead.is_behind
        samples.append(_Sample(now, origin_bytes, usage.opened_bytes, wait_s, behind))
        if len(samples) < _LEAST_SAMPLES:
            return
        first, last = samples[0], samples[-1]
        elapsed_s = last.at - first.at
        with usage.lock:
            readers = max(usage.follower.reader_count(), 1)
        waiting = min((last.wait_s - first.wait_s) / readers / elapsed_s, 0.99)
        origin_rate = (last.origin_bytes - first.origin_bytes) / elapsed_s
        loader_rate = (last.opened_bytes - first.opened_bytes) / elapsed_s / (1 - waiting)
        self._verdict, self._judged_at = None, now
        saturated = 2 * sum(sample.behind for sample in samples) > len(samples)
        if saturated and waiting > _NOTABLE_WAIT_SHARE and loader_rate > origin_rate > 0:
            epoch_bytes = sum(
                len(p) * usage.mean_bytes(p.files[: p.front : p.front // _MOST_FILES_SIZED + 1])
                for p in plans
            )
            self._verdict = {
                "origin_bytes_per_s": int(origin_rate),
                "loader_bytes_per_s": int(loader_rate),
                # A sixth of the cache goes to the window, probation and slack.
                "cache_bytes_needed": int(
                    epoch_bytes * min(1.2 * (1 - origin_rate / loader_rate), 1.05)
                ),
            }
