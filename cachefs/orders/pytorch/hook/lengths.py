"""Asks a sampler for its length only where its code shows that asking changes nothing.

A loader never asks by itself, and many a batch sampler's `__len__` deals a whole epoch to count its
batches, which draws the script's random numbers.
"""

from __future__ import annotations

import dis
import types
from typing import Any

from .guesses import length
from .records import attributes

MAX_DEPTH = 8  # of samplers within samplers

_ARITHMETIC = ("len", "int", "float", "min", "max", "round", "divmod", "ceil", "floor")


def sampler_length(sampler: Any, dataset: Any) -> int | None:
    """None if it has none, or had better not be asked."""
    return length(sampler) if _only_counts(sampler, "__len__", dataset, MAX_DEPTH) else None


def _only_counts(holder: Any, name: str, dataset: Any, depth: int) -> bool:
    """Whether this method or property, and those that it uses, do nothing but arithmetic."""
    member = getattr(type(holder), name, None)
    function = member.fget if isinstance(member, property) else member
    if holder is dataset or not isinstance(function, types.FunctionType):
        return True
    if function.__module__ == "torch._tensor":
        return True
    steps = list(dis.get_instructions(function))
    calls = sum(step.opname.startswith(("CALL", "GET_ITER")) for step in steps)
    sums = sum(step.argval in _ARITHMETIC for step in steps if step.opcode in dis.hasname)
    if calls > sums or not depth:
        return False
    held = attributes(holder)
    used = [
        (held[each], "__len__") if each in held else (holder, each)
        for each in function.__code__.co_names
    ]
    return all(_only_counts(*each, dataset, depth - 1) for each in used)
