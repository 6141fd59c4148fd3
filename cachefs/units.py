"""Sizes and durations, as people type and read them."""

from __future__ import annotations

import math
import re

from cachefs.errors import UsageError

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)\s*"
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
