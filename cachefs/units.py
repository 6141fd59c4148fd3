"""Sizes and durations, as people type and read them."""

from __future__ import annotations

import math
import re

from cachefs.errors import UsageError

DEFAULT_MIN_FREE = "10%"

_NUMBER = r"(\d{1,24}(?:\.\d*)?|\.\d+)\s*"
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def parse_size(text: str) -> int:
    """Bytes in `200G`, `200gb` or `1.5TiB`. Every unit is binary."""
    match = re.fullmatch(_NUMBER + r"(?:([kmgtp])(?:i?b|i)?|(b))?", text.strip().lower())
    if not match:
        raise UsageError(f"{text!r} is not a size; write it like 200G or 1.5TiB")
    number, prefix, plain = match.groups()
    if not prefix and not plain and float(number):
        raise UsageError(f"the size {text!r} has no unit; write it like {number}G or {number}M")
    return int(float(number) * 1024 ** ("kmgtp".index(prefix) + 1 if prefix else 0))


def parse_rate(text: str) -> int:
    """Bytes a second in `100M` or `100MiB/s`."""
    rate = parse_size(re.sub(r"/[sS]\s*$", "", text))
    if not rate:
        raise UsageError("a rate of 0 would fetch nothing; write it like 100M, or leave it out")
    return rate


def parse_reserve(text: str) -> tuple[int, float]:
    """`50G` or `10%`, as bytes and as a share of a disk. One of the two is 0."""
    if "%" not in text:
        return parse_size(text), 0.0
    match = re.fullmatch(_NUMBER + "%", text.strip())
    if not match or float(match[1]) > 100:
        raise UsageError(f"{text!r} is not a share of the disk; write it like 10% or 50G")
    return 0, float(match[1]) / 100


def parse_duration(text: str) -> float:
    """Seconds in `30s`, `10m`, `1h`, `0` or `inf`. A bare number is seconds."""
    lowered = text.strip().lower()
    if lowered == "inf":
        return math.inf
    match = re.fullmatch(_NUMBER + f"({'|'.join(_SECONDS)})?", lowered)
    if not match:
        raise UsageError(f"{text!r} is not a duration; write it like 30s, 10m, 1h, 0 or inf")
    return float(match[1]) * _SECONDS[match[2] or "s"]


def format_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(count) < 1024 or unit == "TiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


def format_duration(seconds: float) -> str:
    if seconds == 0:
        return "0 s"
    if seconds < 1:
        return f"{seconds * 1000:.2f} ms" if seconds < 0.01 else f"{seconds * 1000:.0f} ms"
    for unit in ("d", "h", "min"):
        if seconds >= 2 * _SECONDS[unit] or seconds == _SECONDS[unit]:
            return f"{seconds / _SECONDS[unit]:.0f} {unit}"
    return f"{seconds:.1f} s"


def format_count(count: int, noun: str) -> str:
    """`1 file`, `1,280 files`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
