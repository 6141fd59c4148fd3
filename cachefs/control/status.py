"""The status object. It asks the origin nothing, so it works while that hangs."""

from __future__ import annotations

import functools
import math
import time
from typing import TYPE_CHECKING, Any

import numpy as np

from cachefs import __version__
from cachefs.cache.space import Space
from cachefs.cache.usage import Usage
from cachefs.fetch.bottleneck import Bottleneck
from cachefs.fetch.prefetch import Prefetcher
from cachefs.infer.inference import Inference
from cachefs.native import loading
from cachefs.origin.caller import Caller
from cachefs.plan.plan import WAITING, Plan
from cachefs.state.columns import ASKED, FED, Count, Flag
from cachefs.state.health import Health
from cachefs.state.mount import MountState
from cachefs.state.tables import Stored

if TYPE_CHECKING:
    from cachefs.redis_tier.tier import SharedTier

_TIERS = {
    "ram": Count.RAM_OPENS,
    "ssd": Count.SSD_OPENS,
    "shared": Count.SHARED_OPENS,
    "origin": Count.ORIGIN_OPENS,
}
_MOST_POSITIONS_COUNTED = 1 << 17
_OPENS_TO_JUDGE = 16


class Status:
    def __init__(
        self,
        state: MountState,
        space: Space,
        usage: Usage,
        prefetcher: Prefetcher,
        bottleneck: Bottleneck,
        inference: Inference,
        shared: SharedTier | None,
        health: Health,
    ) -> None:
        self._state, self._space, self._usage, self._prefetcher = state, space, usage, prefetcher
        self._bottleneck, self._shared, self._health = bottleneck, shared, health
        self._inference = inference
        self._census = functools.lru_cache(1)(self._count)

    def report(self, caller: Caller | None = None) -> dict[str, Any]:
        state, usage = self._state, self._usage
        config, board, now = state.config, state.board, time.monotonic()
        self._space.measure()
        with usage.lock:
            usage.catch_up()
            listed, look_ahead = list(usage.follower.plans), self._look_ahead()
        plans = [self._plan(plan, caller) for plan in listed]
        opens = {tier: max(board.total(counter), 0) for tier, counter in _TIERS.items()}
        asked = {"ram": board.total(Count.FED_BYTES)}
        asked |= {tier: board.total(counter) for tier, counter in ASKED.items()}
        known_files, cached_files, pinned_bytes = self._census(state.editor.revision)
        is_direct = config.engine == "direct"
        return {
            "origin": config.origin,
            "mountpoint": config.mountpoint,
            "cache_dir": config.cache_path,
            "engine": config.engine,
            "loop": "native" if is_direct and not loading.obstacle() else "python",
            "loop_advice": loading.obstacle() if is_direct else None,
            "version": __version__,
            "read_only": config.read_only,
            "uptime_s": round(now - state.started_at, 3),
            "ttl_s": None if config.ttl_s == math.inf else config.ttl_s,
            "pids": [state.supervisor_pid, *(board.pids[lane] for lane in state.roles)],
            "roles": ["supervisor", *state.roles.values()],
            "used_bytes": self._space.used_bytes,
            "limit_bytes": self._space.limit_bytes,
            "disks": [
                {"path": d.folder, "used_bytes": d.used_bytes, "limit_bytes": d.limit_bytes}
                for d in self._space.disks
            ],
            "pinned_bytes": pinned_bytes,
            "known_files": known_files,
            "cached_files": cached_files,
            "opens": sum(opens.values()),
            "opens_by_tier": opens,
            "hit_rates": {
                tier: count / max(sum(opens.values()), 1) for tier, count in opens.items()
            },
            "asked_bytes": sum(asked.values()),
            "bytes_by_tier": asked,
            "origin_bytes": board.total(Count.ORIGIN_BYTES),
            "origin_calls": board.total(Count.ORIGIN_CALLS),
            "origin_wait_s": board.total(Count.ORIGIN_WAIT_US) / 1e6,
            "origin_concurrency": self._prefetcher.pace.limit,
            "ssd_bytes": board.total(Count.SSD_BYTES),
            "fed_bytes": board.total(Count.FED_BYTES),
            "written_bytes": board.total(Count.WRITTEN_BYTES),
            "evicted_bytes": board.total(Count.EVICTED_BYTES),
            "look_ahead": look_ahead,
            "predicted_share": usage.follower.predicted_share,
            "inference": self._inference.report(caller),
            "plans": plans,
            "bottleneck": self._bottleneck.report(now),
            "shared": self._shared.status() if self._shared else None,
            "errors": {
                "origin": board.total(Count.ORIGIN_ERRORS),
                "checksum": board.total(Count.CHECKSUM_ERRORS),
                "store": board.total(Count.STORE_ERRORS),
                "restarts": board.flags[Flag.RESTARTS],
                "internal": board.total(Count.INTERNAL_ERRORS),
            },
            "warnings": self._health.warnings,
        }

    def _count(self, unless_changed: int) -> tuple[int, int, int]:
        """The files that are known and cached, and the pinned bytes."""
        tables = self._state.tables
        pinned = tables.pinned()
        return *tables.count_files(), self._usage.stored_bytes(pinned) if len(pinned) else 0

    def _look_ahead(self) -> str:
        follower = self._usage.follower
        if not follower.plans:
            return "no plan"
        opens = follower.recent_opens + follower.recent_seeks
        if follower.recent_predicted > 0.2 * opens:
            return "following"
        return "order differs" if opens >= _OPENS_TO_JUDGE else WAITING

    def _plan(self, plan: Plan, caller: Caller | None) -> dict[str, Any]:
        tables = self._state.tables
        with self._usage.lock:
            front, fetched_to = plan.front, plan.fetched_to
            ahead = plan.files[front : front + _MOST_POSITIONS_COUNTED]
            is_whole = plan.are_whole(slice(front, front + len(ahead)))
        nodes = tables.nodes_of(ahead)
        stored = tables.how_stored(nodes) >= Stored.START
        dealt_with = np.arange(len(ahead)) < fetched_to - front
        ready = np.where(is_whole, stored | (nodes == 0) & dealt_with, dealt_with)
        may_see = caller is None or caller.is_owner or caller.uid == plan.uid
        return {
            "id": plan.number,
            "name": plan.name if may_see else f"(uid {plan.uid})",
            "group": plan.group if may_see else None,
            "state": plan.state,
            "files": len(plan),
            "has_parts": plan.parts is not None,
            "position": front,
            "stored_ahead": int(np.argmin(np.append(ready, False))),
            "fed_ahead": int((np.asarray(tables.fed)[nodes[is_whole]] == FED).sum()),
            "accuracy": plan.predicted / plan.opens if plan.opens else None,
        }
