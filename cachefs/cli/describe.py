"""Puts a mount's status object (docs/protocol.md) into plain words, for `status` and `top`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from cachefs.units import format_count, format_duration, format_size

Status = dict[str, Any]

TIERS = {"ram": "RAM", "ssd": "SSD", "shared": "shared", "origin": "origin"}

_LOOK_AHEAD = {
    "following": "on: the reader follows a plan, and files are fetched ahead of it",
    "waiting": "ready: there is a plan, and no reader has started on it",
    "order differs": "off, SSD hits only: the reader's order is not the plan's",
    "no plan": "off, SSD hits only: no order was given or found",
}
_HOOK = "run `cachefs hook install` once, in the script's environment"
# By the state of the inference, for a reader that no plan predicts.
_REMEDIES = {
    "off": f"warm a list in the loader's own order, or {_HOOK}",
    "searching": "looking for the seed of its shuffle",
    "no match": f"no seed fits its opens; {_HOOK}",
    "no list": f"its list of files is not known; `cachefs warm` that list, or {_HOOK}",
    "not shuffled": "it does not shuffle; `cachefs warm` its list or folder to fetch ahead",
}
_ERRORS = {
    "origin": "from the origin",
    "checksum": "bad checksums",
    "store": "from the cache disk",
    "restarts": "processes replaced",
    "internal": "internal",
}


def look_ahead(status: Status) -> str:
    state, share = status["look_ahead"], status.get("predicted_share")
    if state == "no plan" and not status["opens"]:
        return "idle: nothing has been read yet"
    if state == "no plan" and share and share > 0.5:
        return f"idle: the last reader's plans have ended; they predicted {share:.0%} of its opens"
    return _LOOK_AHEAD[state]


def _order(status: Status) -> list[str]:
    """What was inferred, or what to do for a reader that gets no look-ahead."""
    inference = status.get("inference", {"state": "off", "found": []})  # an older daemon has none
    is_off = look_ahead(status).startswith("off")
    found = [f"inferred{' earlier' * is_off}: {line}" for line in inference["found"]]
    return [*found, _REMEDIES.get(inference["state"], "") if is_off else ""]


def bottleneck(status: Status) -> list[str]:
    """Why the origin is the limit and what would lift it; nothing if it is not."""
    limit = status["bottleneck"]
    if not limit:
        return []
    gives, wants = (format_size(limit[f"{who}_bytes_per_s"]) for who in ("origin", "loader"))
    return [
        f"the origin gives {gives}/s, too little for a loader that reads {wants}/s",
        f"a cache of {format_size(limit['cache_bytes_needed'])} would keep up; "
        f"this one may hold {format_size(status['limit_bytes'])}",
    ]


def errors(status: Status) -> str:
    counts = status["errors"].items()
    return ", ".join(f"{count:,} {_ERRORS.get(kind, kind)}" for kind, count in counts if count)


def heading(status: Status) -> str:
    return f"{status['mountpoint']} shows {status['origin']}"


def rows(status: Status) -> Iterator[tuple[str, str]]:
    """The whole status as labels and lines. An empty label continues the row above."""
    ttl = "inf" if status["ttl_s"] is None else format_duration(status["ttl_s"])
    mode = "read-only" if status["read_only"] else "writable"
    sections = {
        "Daemon": [
            f"pid {status['pids'][0]}, up {format_duration(status['uptime_s'])}, "
            f"{status['engine']} engine, {mode}, ttl {ttl}"
        ],
        "Cache": [_fill(status), *_disks(status)],
        "Opens": [_opens(status)],
        "Reads": [_reads(status)],
        "Origin": [
            f"{format_size(status['origin_bytes'])} read{_share_of_asked(status)}, "
            f"{format_size(status['written_bytes'])} written, "
            f"{format_count(status['origin_calls'], 'call')}; "
            f"readers waited {format_duration(status['origin_wait_s'])}"
        ],
        "Shared": _shared(status["shared"]),
        "Look-ahead": [look_ahead(status), *_order(status)],
        "Plans": [line for plan in status["plans"] for line in _plan(plan)],
        "Bottleneck": bottleneck(status),
        "Errors": [errors(status) or "none"],
        "Warnings": status["warnings"],
    }
    for label, lines in sections.items():
        for number, line in enumerate(filter(None, lines)):
            yield "" if number else label, line


def _fill(status: Status) -> str:
    line = (
        f"{format_size(status['used_bytes'])} of {format_size(status['limit_bytes'])}, "
        f"{format_count(status['cached_files'], 'file')}"
    )
    for key in ("pinned", "evicted"):
        if status[f"{key}_bytes"]:
            line += f", {format_size(status[f'{key}_bytes'])} {key}"
    return line


def _disks(status: Status) -> list[str]:
    if len(disks := status.get("disks", ())) < 2:
        return [status["cache_dir"]]
    return [
        f"{disk['path']}: {format_size(disk['used_bytes'])} of {format_size(disk['limit_bytes'])}"
        for disk in disks
    ]


def _reads(status: Status) -> str:
    if not (asked := status.get("asked_bytes")):
        return ""
    by_tier = status["bytes_by_tier"]
    shares = (f"{by_tier[tier] / asked:.1%} {name}" for tier, name in tiers_of(status).items())
    return f"{format_size(asked)} asked for: {', '.join(shares)}"


def _share_of_asked(status: Status) -> str:
    asked = status.get("asked_bytes")
    return f" ({status['origin_bytes'] / asked:.2f} times what was asked for)" if asked else ""


def tiers_of(status: Status) -> dict[str, str]:
    """The tiers that this mount has, with their names for people."""
    return {tier: name for tier, name in TIERS.items() if tier != "shared" or status["shared"]}


def _opens(status: Status) -> str:
    if not status["opens"]:
        return "none yet"
    shares = (f"{status['hit_rates'][tier]:.1%} {name}" for tier, name in tiers_of(status).items())
    return f"{status['opens']:,}: {', '.join(shares)}"


def _shared(shared: Status | None) -> list[str]:
    if not shared:
        return []
    return [
        f"{shared['url']} is {shared['state']}",
        f"hits {shared['hits']:,}, misses {shared['misses']:,}, errors {shared['errors']:,}; "
        f"{format_size(shared['read_bytes'])} read, {format_size(shared['offered_bytes'])} offered",
    ]


def _plan(plan: Status) -> Iterator[str]:
    line = f"{plan['name']}: {plan['state']}, at {plan['position']:,} of {plan['files']:,}"
    has_parts = plan.get("has_parts")  # an older daemon does not say
    if plan["accuracy"] is not None and plan["files"] > 1:  # one file has no order to predict
        line += f", predicted {plan['accuracy']:.0%} of {'reads' if has_parts else 'opens'}"
    yield line
    if plan["state"] in ("waiting", "following") and has_parts:
        yield f"  ahead of the reader: {format_count(plan['stored_ahead'], 'part')} on the SSD"
    elif plan["state"] in ("waiting", "following"):
        stored = format_count(plan["stored_ahead"], "file")
        yield f"  ahead of the reader: {stored} on the SSD, {plan['fed_ahead']:,} in RAM"
