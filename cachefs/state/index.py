"""A chained hash index over the rows of a table, with one writer and lock-free readers.

It stores no keys: callers walk a chain and compare each row themselves. So a reader that races
the writer can miss a row, and then asks the keeper, but can never be given a wrong one.

That also lets it grow without a pause. The buckets are doubled by copying their heads, so that two
share each chain, and the chains are parted a few at a time as further rows are added.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from cachefs.state.memory import Column
from cachefs.state.ordering import fence

_LEAST_BUCKETS = 1 << 12
_PARTED_AT_ONCE = 1 << 11
_FEW_CHAINS = 16  # are walked faster one by one


class Index:
    def __init__(
        self,
        columns: tuple[Column, Column, Column],
        codes_of: Callable[[np.ndarray | slice], np.ndarray],
        rows_per_bucket: int = 1,
    ) -> None:
        """`columns`: the heads, the links and the mask. `codes_of` hashes rows."""
        self.heads, self.links, self.mask = columns
        self._heads, self._links = np.asarray(self.heads), np.asarray(self.links)
        self._most_buckets = 1 << len(self.heads).bit_length() - 1
        self._codes_of, self._rows_per_bucket = codes_of, rows_per_bucket
        self._count = 0
        self._shared = 0  # the buckets before this one have a twin in the upper half

    def add(self, code: int, row: int) -> None:
        bucket = code & self.mask[0]
        self.links[row] = self.heads[bucket]
        self.heads[bucket] = row
        self._count += 1
        if not self._count % _PARTED_AT_ONCE:
            self._grow(_PARTED_AT_ONCE)

    def add_many(self, codes: np.ndarray, rows: np.ndarray) -> None:
        self._push(codes, rows)
        self._count += len(rows)
        self._grow(len(rows))

    def remove(self, code: int, row: int) -> None:
        if (lower := code & self.mask[0] >> 1) < self._shared:
            self._part(np.array([lower]))
        column, place = self.heads, code & self.mask[0]
        while column[place] and column[place] != row:
            column, place = self.links, column[place]
        if column[place]:
            column[place] = self.links[row]
            self._count -= 1

    def remove_many(self, rows: np.ndarray) -> None:
        """By making their chains anew: files that are gone often had one inode number."""
        half = (self.mask[0] + 1) // 2
        self._part(np.unique(self._codes_of(rows) & half - 1).astype(np.intp), without=rows)
        self._count -= len(rows)

    def rebuild(self, count: int, batches: Iterable[np.ndarray | slice]) -> None:
        """Index just these rows, of which there are about `count`. The last come first."""
        buckets = max(_LEAST_BUCKETS, 1 << (count // self._rows_per_bucket).bit_length())
        self.mask[0] = min(buckets, self._most_buckets) - 1
        self._heads[: self.mask[0] + 1] = self._count = self._shared = 0
        for batch in batches:
            rows = np.r_[batch].astype(np.uint32)
            self._push(self._codes_of(batch), rows)
            self._count += len(rows)

    def _grow(self, added: int) -> None:
        buckets = self.mask[0] + 1
        if self._shared:
            start = max(self._shared - 2 * added, 0)
            self._part(np.arange(start, self._shared))
            self._shared = start
        elif self._count > buckets * self._rows_per_bucket and buckets < self._most_buckets:
            self._heads[buckets : 2 * buckets] = self._heads[:buckets]
            fence()
            self.mask[0], self._shared = 2 * buckets - 1, buckets

    def _part(self, lower: np.ndarray, without: np.ndarray | int = 0) -> None:
        """Give these buckets and their twins chains of their own."""
        pairs = np.append(lower, lower + (self.mask[0] + 1) // 2)
        rows, found = self._heads[pairs], []
        while len(rows := rows[rows != 0]) > _FEW_CHAINS:
            found.append(rows)
            rows = self._links[rows]
        rest = []
        for row in rows.tolist():
            while row:
                rest.append(row)
                row = self.links[row]
        rows = np.sort(np.concatenate([*found, np.array(rest, np.uint32)]))
        rows = rows[(np.diff(rows, prepend=0) != 0) & ~np.isin(rows, without)]
        buckets = self._codes_of(rows) & self.mask[0]
        self._chain(buckets, rows, 0)
        self._heads[pairs[~np.isin(pairs, buckets)]] = 0

    def _push(self, codes: np.ndarray, rows: np.ndarray) -> None:
        """Few of them meet in a bucket, and only those need sorting."""
        buckets = (codes & self.mask[0]).astype(np.intp)
        self._links[rows] = self._heads.take(buckets)
        self._heads[buckets[::-1]] = rows[::-1]
        later = np.flatnonzero(self._heads.take(buckets) != rows)
        self._chain(buckets[later], rows[later], self._heads[buckets[later]])

    def _chain(self, buckets: np.ndarray, rows: np.ndarray, tails: np.ndarray | int) -> None:
        """Have each bucket lead to its rows, last first, and from there to its tail."""
        order = np.argsort(buckets, kind="stable")
        links = np.broadcast_to(tails, len(rows))[order]
        buckets, rows = buckets[order], rows[order]
        follows = buckets[1:] == buckets[:-1]
        links[1:][follows] = rows[:-1][follows]
        self._links[rows] = links
        last = np.append(~follows, True)[: len(rows)]
        self._heads[buckets[last]] = rows[last]
