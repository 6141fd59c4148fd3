"""Many names at once, as arrays: a plan of millions of files cannot afford a call for each."""

from __future__ import annotations

import numpy as np
from xxhash import xxh32_intdigest

from cachefs.state.tables import GOLDEN, Tables


class NameBatch:
    def __init__(self, folders: np.ndarray, names: list[bytes]) -> None:
        self.folders, self._names = folders, names
        self.digests = np.fromiter(map(xxh32_intdigest, names), np.uint32, len(names))
        self.codes = self.digests + folders * np.uint32(GOLDEN)
        # As in the tables' text: each name behind its length.
        self._text = np.frombuffer(bytearray(b"\0\0".join([b"", *names])), np.uint8)
        lengths = np.fromiter(map(len, names), np.int64, len(names))
        self._sizes = lengths + 2
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._text[self._starts], self._text[self._starts + 1] = lengths & 0xFF, lengths >> 8

    def find(self, tables: Tables) -> np.ndarray:
        """Each name's entry, or 0."""
        hashes, parents = np.asarray(tables.entry_hash), np.asarray(tables.entry_parent)
        entries = np.asarray(tables.name_heads)[self.codes & np.uint32(tables.name_mask[0])]
        walking = np.flatnonzero(entries)
        while len(walking):
            at = entries[walking]
            is_other = (hashes[at] != self.digests[walking]) | (
                parents[at] != self.folders[walking]
            )
            walking = walking[is_other]
            entries[walking] = following = np.asarray(tables.name_links)[at[is_other]]
            walking = walking[following != 0]
        if len(found := np.flatnonzero(entries)):
            ours, starts = self.text_of(found)
            places = _spans(np.asarray(tables.entry_name)[entries[found]], self._sizes[found])
            differs = ours != np.asarray(tables.text).take(places, mode="clip")
            for i in found[np.logical_or.reduceat(differs, starts)].tolist():  # only the same hash
                entries[i] = tables.find(int(self.folders[i]), self._names[i])
        return entries

    def firsts(self, among: np.ndarray) -> np.ndarray:
        """In order, the first of those `among` them with each folder and hash."""
        chosen = np.flatnonzero(among)
        keys = self.folders[chosen].astype(np.uint64) << np.uint64(32) | self.digests[chosen]
        return chosen[np.sort(np.unique(keys, return_index=True)[1])]

    def text_of(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The text of some names, and where in it each starts."""
        if len(chosen) == len(self._sizes):
            return self._text, self._starts
        sizes = self._sizes[chosen]
        return self._text[_spans(self._starts[chosen], sizes)], np.cumsum(sizes) - sizes


def _spans(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    ends = np.cumsum(sizes)
    return np.repeat(starts - (ends - sizes), sizes) + np.arange(ends[-1])
