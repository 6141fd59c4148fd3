"""The entries that gave no file to fetch: how many of each sort, and the first few."""

from __future__ import annotations

from collections import Counter, defaultdict

from cachefs.orders.lists.view import FAILED, MISSING, OUTSIDE

SORTS = {MISSING: "missing", FAILED: "failed", OUTSIDE: "outside"}  # as `plan.progress` names them
_EXAMPLES = 5
_EXAMPLE_CHARS = 300


class Tally:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.examples: defaultdict[str, list[str]] = defaultdict(list)

    def add(self, kind: str, entry: str) -> None:
        sort = SORTS[kind]
        self.counts[sort] += 1
        if len(self.examples[sort]) < _EXAMPLES:
            self.examples[sort].append(entry[:_EXAMPLE_CHARS])
