"""A chained hash index over the rows of a table, with one writer and lock-free readers.

It stores no keys: callers walk a chain and compare each row themselves. So a reader that races
the writer can miss a row, and then asks the keeper, but can never be given a wrong one.
"""

from __future__ import annotations

import numpy as np

from cachefs.state.memory import Column

_LEAST_BUCKETS = 1 << 12


class Index:
    def __init__(self, heads: Column, links: Column, mask: Column) -> None:
        self._most_buckets = 1 << len(heads).bit_length() - 1
        self.heads, self.links, self.mask = heads, links, mask

    def is_crowded(self, rows: int) -> bool:
        return self.mask[0] < min(rows, self._most_buckets - 1)

    def add(self, code: int, row: int) -> None:
        bucket = code & self.mask[0]
        self.links[row] = self.heads[bucket]
        self.heads[bucket] = row

    def add_many(self, codes: np.ndarray, rows: np.ndarray) -> None:
        heads, links = np.asarray(self.heads), np.asarray(self.links)
        buckets = codes & np.uint32(self.mask[0])
        order = np.argsort(buckets, kind="stable")
        buckets, rows = buckets[order], rows[order]
        follows = buckets[1:] == buckets[:-1]
        links[rows] = heads[buckets]
        links[rows[1:][follows]] = rows[:-1][follows]
        last = np.append(~follows, True)
        heads[buckets[last]] = rows[last]

    def remove(self, code: int, row: int) -> None:
        column, place = self.heads, code & self.mask[0]
        while column[place] and column[place] != row:
            column, place = self.links, column[place]
        if column[place]:
            column[place] = self.links[row]

    def rebuild(self, codes: np.ndarray, rows: np.ndarray | None = None) -> None:
        """Index `rows` (else all from 1) under their `codes`, newest first, with room to double."""
        buckets = min(max(_LEAST_BUCKETS, 1 << len(codes).bit_length()), self._most_buckets)
        if rows is None:
            rows, codes = np.arange(1, len(codes), dtype=np.uint64), codes[1:]
        keys = (codes.astype(np.uint64) & np.uint64(buckets - 1)) << np.uint64(32)
        keys |= rows.astype(np.uint64, copy=False)
        keys.sort()
        row, bucket = keys.astype(np.uint32), (keys >> np.uint64(32)).astype(np.uint32)
        heads, links = np.asarray(self.heads), np.asarray(self.links)
        heads[:buckets] = 0
        last = np.append(bucket[1:] != bucket[:-1], True)[: len(row)]
        links[row[:1]] = 0
        links[row[1:]] = np.where(last[:-1], 0, row[:-1])
        self.mask[0] = buckets - 1
        heads[bucket[last]] = row[last]
