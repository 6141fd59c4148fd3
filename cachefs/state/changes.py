"""Which pages of the lasting columns a checkpoint must save, and what they held when it began.

A checkpoint is of one moment, yet holds `tables.lock` only for a page at a time: a page that is
about to change before its turn has come is copied first. The caller holds that lock throughout
each call.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from cachefs.state.memory import release
from cachefs.store.snapshot import PAGE_BYTES, ZERO_PAGE, page_count


class Changes:
    def __init__(self, columns: Mapping[str, np.ndarray]) -> None:
        self._views = {name: each.reshape(-1).data for name, each in columns.items()}
        self._bytes = {name: each.reshape(-1).view(np.uint8) for name, each in columns.items()}
        self._row_bytes = {name: each.strides[0] for name, each in columns.items()}
        self._changed: dict[str, set[int]] = {name: set() for name in columns}
        self._due: dict[str, set[int]] = {name: set() for name in columns}  # yet to be read
        self._copies: dict[tuple[str, int], bytes] = {}
        self._taken: dict[str, set[int]] = {}
        self._lengths: dict[str, int] = {}
        self.count = 0  # of all that were ever noted

    def put(self, name: str, row: int, value: int) -> None:
        """Note and write one number. A page that is noted already has had its copy."""
        view = self._views[name]
        if row * view.itemsize // PAGE_BYTES not in self._changed[name]:
            self.note(name, row)
        self.count += 1
        view[row] = value

    def note(self, name: str, row: int, count: int = 1) -> None:
        """Before these rows are written."""
        self.count += 1
        start = row * (row_bytes := self._row_bytes[name])
        for page in range(start // PAGE_BYTES, (start + count * row_bytes - 1) // PAGE_BYTES + 1):
            self._changed[name].add(page)
            if page in self._due[name]:
                self._copy(name, page)

    def note_all(self, name: str, rows: np.ndarray) -> None:
        """Likewise."""
        self.count += 1
        row_bytes, rows = self._row_bytes[name], np.atleast_1d(rows)
        if PAGE_BYTES % row_bytes:  # a row may lie on two pages
            starts = rows.astype(np.int64) * row_bytes
            numbers = np.append(starts, starts + row_bytes - 1) // PAGE_BYTES
        else:
            numbers = rows // (PAGE_BYTES // row_bytes)
        pages = set(np.flatnonzero(np.bincount(numbers)).tolist())
        self._changed[name] |= pages
        for page in pages & self._due[name]:
            self._copy(name, page)

    def begin(self, rows: Mapping[str, int], saved: Mapping[str, int]) -> dict[str, range]:
        """Take the moment. Returns each column's pages; `saved` is how many the last one had."""
        self._taken, self._changed = self._changed, {name: set() for name in self._bytes}
        self._lengths = {name: count * self._row_bytes[name] for name, count in rows.items()}
        pages = {name: range(page_count(length)) for name, length in self._lengths.items()}
        for name, numbers in pages.items():
            ends = numbers[max(min(saved.get(name, 0), len(numbers)) - 1, 0) :]
            self._taken[name].update(ends)
            self._due[name] = {page for page in self._taken[name] if page in numbers}
        return pages

    def is_wanted(self, name: str, page: int) -> bool:
        """If not, it is as saved. Needs no lock."""
        return page in self._taken[name]

    def read(self, name: str, page: int) -> bytes:
        """Once for each page that is wanted: as it was at that moment."""
        if page in self._due[name]:
            self._copy(name, page)
        return self._copies.pop((name, page))

    def end(self, was_saved: bool) -> None:
        for name, pages in self._taken.items():
            self._changed[name] |= set() if was_saved else pages
            self._due[name].clear()
        self._copies, self._taken = {}, {}

    def _copy(self, name: str, page: int) -> None:
        self._due[name].remove(page)
        memory = self._bytes[name][page * PAGE_BYTES : (page + 1) * PAGE_BYTES]
        value = memory.tobytes()
        if value == ZERO_PAGE:  # even reading shared memory makes it take RAM
            release(memory)
        self._copies[name, page] = value[: self._lengths[name] - page * PAGE_BYTES]
