"""The status object. It asks the origin nothing, so it works while that hangs."""

from __future__ import annotations

import math
import stat
import time
from typing import TYPE_CHECKING, Any

import numpy as np

from cachefs import __version__
from cachefs.fetch.lookahead import readiness
from cachefs.hits.hits import FED
from cachefs.origin.caller import Caller
from cachefs.plan.plan import WAITING, Plan
from cachefs.state.board import Count, Flag
from cachefs.state.tables import BLOCKS, ENTRIES, NODES, RETIRED

if TYPE_CHECKING:
    from cachefs.daemon.keeper import Core

_TIERS = {
    "ram": Count.RAM_OPENS,
    "ssd": Count.SSD_OPENS,
    "shared": Count.SHARED_OPENS,
    "origin": Count.ORIGIN_OPENS,
}
_MOST_POSITIONS_COUNTED = 1 << 17
_OPENS_TO_JUDGE = 16


def status(core: Core, caller: Caller | None = None) -> dict[str, Any]:
    state, usage = core.state, core.usage
    config, tables, board, now = state.config, state.tables, state.board, time.monotonic()
    core.space.measure()
    with usage.lock:
        usage.catch_up()
        plans = [_plan(core, plan, caller) for plan in usage.follower.plans]
        look_ahead = _look_ahead(core)
    opens = {tier: max(board.total(counter), 0) for tier, counter in _TIERS.items()}
    nodes = tables.counts[NODES]
    current = np.asarray(tables.node_flags)[:nodes] & RETIRED == 0
    is_file = current & (tables.kinds(slice(nodes)) == stat.S_IFREG)
    stored = tables.used(tables.block_segment, BLOCKS) != 0
    cached = (np.asarray(tables.sizes)[:nodes] == 0) & (np.asarray(tables.node_stamp)[:nodes] != 0)
    owners = np.asarray(tables.block_node)[: len(stored)][stored]
    cached[owners[owners < nodes]] = True
    pinned = np.flatnonzero(tables.used(tables.entry_pinned, ENTRIES) != 0)
    return {
        "origin": config.origin,
        "mountpoint": config.mountpoint,
        "cache_dir": config.cache_path,
        "engine": config.engine,
        "version": __version__,
        "read_only": config.read_only,
        "uptime_s": round(now - state.started_at, 3),
        "ttl_s": None if config.ttl_s == math.inf else config.ttl_s,
        "pids": [state.supervisor_pid, *(board.pids[lane] for lane in state.roles)],
        "roles": ["supervisor", *state.roles.values()],
        "used_bytes": core.space.used_bytes,
        "limit_bytes": core.space.limit_bytes,
        "pinned_bytes": usage.stored_bytes(pinned) if len(pinned) else 0,
        "known_files": int(is_file.sum()),
        "cached_files": int((is_file & cached).sum()),
        "opens": sum(opens.values()),
        "opens_by_tier": opens,
        "hit_rates": {tier: count / max(sum(opens.values()), 1) for tier, count in opens.items()},
        "origin_bytes": board.total(Count.ORIGIN_BYTES),
        "origin_calls": board.total(Count.ORIGIN_CALLS),
        "origin_wait_s": board.total(Count.ORIGIN_WAIT_US) / 1e6,
        "origin_concurrency": core.prefetcher.pace.limit,
        "ssd_bytes": board.total(Count.SSD_BYTES),
        "fed_bytes": board.total(Count.FED_BYTES),
        "written_bytes": board.total(Count.WRITTEN_BYTES),
        "evicted_bytes": board.total(Count.EVICTED_BYTES),
        "look_ahead": look_ahead,
        "plans": plans,
        "bottleneck": core.bottleneck.report(now),
        "shared": core.shared.status() if core.shared else None,
        "errors": {
            "origin": board.total(Count.ORIGIN_ERRORS),
            "checksum": board.total(Count.CHECKSUM_ERRORS),
            "store": board.total(Count.STORE_ERRORS),
            "restarts": board.flags[Flag.RESTARTS],
            "internal": board.total(Count.INTERNAL_ERRORS),
        },
        "warnings": core.health.warnings,
    }


def _look_ahead(core: Core) -> str:
    follower = core.usage.follower
    if not follower.plans:
        return "no plan"
    if follower.recent_predicted > 0.2 * follower.recent_opens:
        return "following"
    return "order differs" if follower.recent_opens >= _OPENS_TO_JUDGE else WAITING


def _plan(core: Core, plan: Plan, caller: Caller | None) -> dict[str, Any]:
    tables = core.state.tables
    ahead = plan.files[plan.front : plan.front + _MOST_POSITIONS_COUNTED]
    nodes, _, stored = readiness(tables, ahead)
    ready = stored | (nodes == 0) & (np.arange(len(ahead)) < plan.fetched_to - plan.front)
    may_see = caller is None or caller.is_owner or caller.uid == plan.uid
    return {
        "id": plan.number,
        "name": plan.name if may_see else f"(uid {plan.uid})",
        "group": plan.group if may_see else None,
        "state": plan.state,
        "files": len(plan),
        "position": plan.front,
        "stored_ahead": int(np.argmin(np.append(ready, False))),
        "fed_ahead": int((np.asarray(tables.fed)[nodes] == FED).sum()),
        "accuracy": plan.predicted / plan.opens if plan.opens else None,
    }
