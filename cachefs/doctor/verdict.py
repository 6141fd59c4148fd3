"""Turns measurements into an answer: would a cache help, by how much, and how to start. No I/O."""

from __future__ import annotations

import shlex
from typing import NamedTuple

from cachefs.doctor.sample import OriginSample
from cachefs.units import format_duration, format_size

# Below either figure, the mount's own cost per file eats what the faster disk saves.
MIN_GAIN = 2.0
MIN_SAVING_S = 0.0003
MIN_ROOM_BYTES = 64 << 20  # less holds neither data nor a useful look-ahead


class Verdict(NamedTuple):
    helps: bool
    gain: float  # how many times shorter one reader's wait for a cached file would be, at best
    cached_share: float
    reasons: list[str]
    commands: list[str]


class Machine(NamedTuple):
    cache_latency_s: float
    cache_room_bytes: int
    memory_bytes: int
    same_disk: bool  # the cache would be on the origin's own disk


def judge(origin: str, sample: OriginSample, machine: Machine, mount_options: list[str]) -> Verdict:
    gain = sample.latency_s / machine.cache_latency_s
    share = min(1.0, machine.cache_room_bytes / max(1, sample.total_bytes))
    before, after = format_duration(sample.latency_s), format_duration(machine.cache_latency_s)
    if machine.same_disk:
        cause = "it would be on the same disk as the origin"
    elif share < 1 and machine.cache_room_bytes < MIN_ROOM_BYTES:
        cause = f"there is room for only {format_size(machine.cache_room_bytes)}"
    elif gain < MIN_GAIN or sample.latency_s - machine.cache_latency_s < MIN_SAVING_S:
        cause = f"a read takes {before} from the origin, and {after} from the cache's disk"
    else:
        reasons = [
            f"A cache will help: the wait for a file can fall from {before} to {after} "
            f"({gain:,.0f} times less) when cachefs knows the loader's order.",
            *_limits(sample, machine, share),
        ]
        commands = [
            shlex.join(["cachefs", "mount", *mount_options, origin]) + " ~/fast",
            "cachefs run -- python train.py  # reading ~/fast; or: cachefs warm LIST",
        ]
        return Verdict(True, gain, share, reasons, commands)
    reasons = [
        f"A cache here will not help: {cause}.",
        "If this machine has a faster or emptier disk, ask again with --cache-dir on it. "
        "Otherwise, if the GPU waits, suspect decoding, too many threads, or workers that restart "
        "each epoch; `cachefs run` tells which.",
    ]
    return Verdict(False, gain, share, reasons, ["cachefs run -- python train.py"])


def _limits(sample: OriginSample, machine: Machine, share: float) -> list[str]:
    limits = []
    if share < 1:
        rest = sample.total_bytes - machine.cache_room_bytes
        limits.append(
            f"Only {share:.0%} of the data fits, so each epoch still fetches {format_size(rest)}. "
            f"At the rate measured that takes {format_duration(rest / max(1, sample.bytes_per_s))},"
            " which look-ahead hides only if the epoch is longer."
        )
    if sample.total_bytes < machine.memory_bytes / 2:
        limits.append(
            "The data also fits in this machine's RAM, where the kernel may keep it: expect most "
            "of the gain in a job's first epoch."
        )
    return limits
