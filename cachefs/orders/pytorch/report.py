"""The report with which `cachefs run` ends: what the script waited for, and what would help.

The wait for batches is divided among its causes in the proportions in which they filled the
workers' time. Advice is given only for a cause that the figures show. Does no I/O.
"""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from cachefs.orders.pytorch.mounts import Traffic
from cachefs.orders.pytorch.timing import Times
from cachefs.units import format_count, format_duration, format_size

KEEPS_UP_SHARE = 0.1  # of the training time; a smaller wait needs no advice
NOTABLE_SHARE = 0.25  # of the whole that a cause is part of
OPENS_PER_SAMPLE = 0.25  # with fewer, samples lie inside files, and opens say nothing of them
WIDTH = 80

_TIERS = {"ram": "RAM", "ssd": "SSD", "shared": "shared", "origin": "origin"}
_LABELS = {
    "origin": "the origin",
    "decoding": "decoding (CPU)",
    "workers": "starting and stopping workers",
    "other_io": "other I/O or sleep",
    "handover": "handing batches over",
}


@dataclass(frozen=True)
class Findings:
    times: Times
    traffic: Traffic | None  # None: the script is not known to read a mount
    first_epoch: Traffic | None  # the part of `traffic` before the second, if there was one
    plans: int
    planned_files: int
    cores: int
    omp_threads: str | None  # the script's OMP_NUM_THREADS


def summarize(findings: Findings) -> dict[str, Any]:
    """The report as `--json` prints it."""
    times, traffic = findings.times, findings.traffic
    causes = _causes(findings)
    share = times.waiting_s / times.training_s
    verdict = max(causes, key=causes.__getitem__) if share >= KEEPS_UP_SHARE else "keeps_up"
    notable = [
        cause
        for cause in sorted(causes, key=causes.__getitem__, reverse=True)
        if cause == verdict or causes[cause] >= NOTABLE_SHARE * times.waiting_s
    ]
    if verdict == "keeps_up":
        advice = ["The loader keeps up: neither storage nor decoding holds this script back."]
    else:
        advice = [line for cause in notable for line in _ADVISERS[cause](findings)]
    return {
        **asdict(times),
        "waiting_share": share,
        "waiting_s_by_cause": causes,
        "origin_bytes": traffic.origin_bytes if traffic else None,
        "asked_bytes": sum(traffic.bytes_by_tier.values()) if traffic else None,
        "bytes_by_tier": traffic.bytes_by_tier if traffic else None,
        "opens": traffic.opens if traffic else None,
        "origin_opens": traffic.origin_opens if traffic else None,
        "plans": findings.plans,
        "planned_files": findings.planned_files,
        "verdict": verdict,
        "advice": advice,
    }


def render(report: dict[str, Any]) -> str:
    """The report for a person."""
    lines = [
        f"cachefs: waited for batches {report['waiting_share']:.0%} of the time "
        f"({format_duration(report['waiting_s'])} of {format_duration(report['training_s'])}, "
        f"{format_count(report['epochs'], 'epoch')})"
    ]
    watched = report["origin_bytes"] is not None
    for cause, seconds in report["waiting_s_by_cause"].items():
        share = seconds / report["waiting_s"]
        if share >= 0.01 or (cause == "origin" and watched):
            lines.append(f"  {_LABELS[cause]:<30}{format_duration(seconds):>9}{share:>6.0%}")
    stall = f"  stall at an epoch's start: {format_duration(report['first_stall_s'])}"
    if report["later_stall_s"] is not None:
        stall += f" at the first, then {format_duration(report['later_stall_s'])}"
    lines.append(stall)
    if watched:
        lines.append(
            f"  {format_count(report['plans'], 'plan')} announced; "
            f"{format_size(report['origin_bytes'])} read from the origin, "
            f"{format_size(report['asked_bytes'])} asked for"
        )
    if report["asked_bytes"]:
        shares = (
            f"{size / report['asked_bytes']:.1%} {_TIERS[tier]}"
            for tier, size in report["bytes_by_tier"].items()
            if size or tier == "origin"
        )
        lines.append(f"  bytes served: {', '.join(shares)}")
    if report["opens"] and report["opens"] >= report["samples"] * OPENS_PER_SAMPLE:
        lines.append(
            f"  {report['origin_opens']:,} of {format_count(report['opens'], 'open')} "
            f"waited for the origin ({report['origin_opens'] / report['opens']:.1%})"
        )
    for advice in report["advice"]:
        lines += textwrap.wrap(
            advice, WIDTH, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False
        )
    return "\n".join(lines)


def _causes(findings: Findings) -> dict[str, float]:
    times = findings.times
    for_data_s = max(0.0, times.waiting_s - times.restarting_s)
    # The script cannot have waited for loading longer than loading took.
    for_loading_s = min(for_data_s, times.loading_s / times.ranks)
    scale = for_loading_s / times.loading_s if times.loading_s else 0.0
    cpu_s = times.computing_s + times.queued_s
    blocked_s = max(0.0, times.loading_s - cpu_s)
    # The mount's figure includes other programs' waits.
    origin_s = min(blocked_s, findings.traffic.origin_wait_s) if findings.traffic else 0.0
    return {
        "origin": origin_s * scale,
        "decoding": cpu_s * scale,
        "workers": times.restarting_s,
        "other_io": (blocked_s - origin_s) * scale,
        "handover": for_data_s - for_loading_s,
    }


def _advise_on_origin(findings: Findings) -> Iterator[str]:
    traffic = findings.traffic
    assert traffic
    first = findings.first_epoch or traffic
    lasting = traffic.origin_wait_s - first.origin_wait_s > NOTABLE_SHARE * traffic.origin_wait_s
    fetched_bytes = traffic.origin_bytes - (first.origin_bytes if lasting else 0)
    if not fetched_bytes:
        yield (
            "The origin sent no data meanwhile: the wait was for it to list folders, or to confirm "
            "that files are unchanged or missing."
        )
        if traffic.checking_mounts:
            yield "If the data never changes, mount with --ttl inf."
        return
    if traffic.full_caches and (lasting or first.origin_bytes > traffic.limit_bytes):
        size = format_size(traffic.cache_bytes_needed).replace(" ", "")
        yield (
            "Storage is the limit: the cache is full, and what it does not hold comes from the "
            "origin every epoch. Mount with a larger cache"
            + (f" (--size {size})." if traffic.cache_bytes_needed > traffic.limit_bytes else ".")
        )
    elif lasting:
        yield (
            "Storage was the limit while the cache filled: it has room, but later epochs still "
            "read files for the first time. `cachefs warm` fills it beforehand."
        )
    else:
        yield (
            "Storage was the limit while the first epoch filled the cache; `cachefs warm` fills "
            "it beforehand."
        )
    if not findings.plans:
        yield "This script's order was not found; cachefs.announce() can give it."


def _advise_on_decoding(findings: Findings) -> Iterator[str]:
    times, cores = findings.times, findings.cores
    cost = (
        f" ({format_duration(times.computing_s / times.samples)} a sample)" if times.samples else ""
    )
    causes = _causes(findings)
    if causes["origin"] + causes["other_io"] < KEEPS_UP_SHARE * times.waiting_s:
        cost += "; faster storage or a larger cache will not shorten that"
    yield f"Decoding and transforms keep the script waiting{cost}."
    crowded = times.queued_s > NOTABLE_SHARE * times.loading_s
    if crowded and times.helper_threads_s > NOTABLE_SHARE * times.computing_s:
        unset = "" if findings.omp_threads == "1" else "set OMP_NUM_THREADS=1, and "
        yield (
            f"Threads inside the workers compete for {format_count(cores, 'core')}: {unset}"
            "turn off the decoder's own threads, as cv2.setNumThreads(0) does."
        )
    elif crowded and times.workers > cores:
        yield (
            f"{times.workers} workers compete for {format_count(cores, 'core')}: use fewer, about "
            f"num_workers={max(1, cores // times.ranks)}."
        )
    elif crowded:
        yield "The loader often had to wait for a core: other threads or programs are using them."
    elif times.workers + times.ranks < cores or (not times.workers and cores > times.ranks):
        yield f"Cores are idle: use more workers, up to num_workers={cores // times.ranks}."
    else:
        yield "All cores are in use: store the data smaller or decoded, or decode on the GPU."


def _advise_on_workers(findings: Findings) -> Iterator[str]:
    times = findings.times
    if times.persistent_workers or times.later_stall_s is None or times.epochs < 2:
        yield "Starting the workers took much of this run; a longer one would hardly notice."
    else:
        yield "Workers are started anew for each epoch: pass persistent_workers=True to DataLoader."


def _advise_on_other_io(findings: Findings) -> Iterator[str]:
    if findings.traffic:
        yield (
            "The loader was blocked by something other than the origin: the cache's disk, files "
            "outside the mount, the network or a lock. More workers would overlap those waits."
        )
    else:
        yield (
            "The loader was blocked, perhaps by storage, and was not seen to read through a "
            "mount. `cachefs doctor FOLDER` tells what a cache would gain."
        )


def _advise_on_handover(findings: Findings) -> Iterator[str]:
    yield "Batches are loaded faster than they are handed over: use larger batches, fewer tensors."


_ADVISERS = {
    "origin": _advise_on_origin,
    "decoding": _advise_on_decoding,
    "workers": _advise_on_workers,
    "other_io": _advise_on_other_io,
    "handover": _advise_on_handover,
}
