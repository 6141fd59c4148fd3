"""Every scenario by name. A scenario sets up what it needs in a `Lab`, and returns its table."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tools.bench.lab import Lab
from tools.bench.results import Table
from tools.bench.rows import FORMATS
from tools.bench.scenarios import (
    capacity,
    cluster,
    decoders,
    hits,
    hook,
    indexes,
    inference,
    misses,
    mlperf,
    parts,
    pytorch,
    scale,
    writes,
)

SCENARIOS: dict[str, Callable[[Lab], Table]] = {
    "wait-110k": partial(hits.wait, file_bytes=110_000),
    "wait-4k": partial(hits.wait, file_bytes=4000),
    "rate-110k": partial(hits.rate, file_bytes=110_000),
    "rate-4k": partial(hits.rate, file_bytes=4000),
    "tight-110k": partial(hits.tight, file_bytes=110_000),
    "tight-4k": partial(hits.tight, file_bytes=4000),
    "busy": hits.busy,
    "stream": hits.stream,
    "ttl": hits.ttl,
    "warm-110k": partial(misses.warm, file_bytes=110_000),
    "warm-4k": partial(misses.warm, file_bytes=4000),
    "disk": misses.disk,
    "first-read": misses.first_read,
    "headers": misses.headers,
    "parallel": misses.parallel,
    "refetch": capacity.refetch,
    "lookahead": capacity.look_ahead,
    "ranks": capacity.ranks,
    "shards": capacity.shards,
    "tight-lead": capacity.tight_lead,
    "churn": capacity.churn,
    "part-seeks": parts.seeks,
    "part-epochs": parts.epochs,
    "part-frames": parts.frames,
    "part-frames-run": parts.frames_under_run,
    **{f"rows-{format}": partial(parts.rows, format=format) for format in FORMATS},
    "rows-shards": partial(parts.rows, format="mmap", shards=8),
    "rows-varied": partial(parts.rows, format="lmdb", varied=True),
    "cold-stream": parts.cold_stream,
    "object-store": parts.object_store,
    "checkpoint": writes.checkpoint,
    "plain-distributed": partial(pytorch.plain_steps, ranks=2),
    "plain-seeded": partial(pytorch.plain_steps, seed=42),
    "plain-unseeded": pytorch.plain_steps,
    "infer-cost": inference.cost,
    "run-single": partial(pytorch.script, ranks=1),
    "run-torchrun": partial(pytorch.script, ranks=2),
    "hook-start": hook.start,
    "shared-traffic": cluster.traffic,
    "shared-hit": cluster.local_hit,
    "shared-failure": cluster.failure,
    "mlperf": mlperf.imitation,
    "dlio": mlperf.dlio,
    "decode-crops": decoders.crops,
    "decode-labels": decoders.labels,
    "decode-clips": decoders.clips,
    "decode-seeks": decoders.seeks,
    "indexes": indexes.large,
    "walk": scale.walk,
    "crowd": scale.crowd,
    "scale-folders": partial(scale.growth, flat=False),
    "scale-flat": partial(scale.growth, flat=True),
    "millions": scale.millions,
    "leftovers": scale.leftovers,
}
BY_DEFAULT = [name for name in SCENARIOS if name != "dlio"]


def summary(name: str) -> str:
    scenario = SCENARIOS[name]
    return (scenario.func if isinstance(scenario, partial) else scenario).__doc__ or ""
