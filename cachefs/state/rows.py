"""Hands out the tables' rows, and takes back those that `tree/recycling.py` has found unused.

It is the editor's, whose lock it shares. `take`, `append`, `revive` and `unrevived` need it held.
"""

from __future__ import annotations

import contextlib
import errno
import stat
from collections.abc import Iterator, Mapping

import numpy as np

from cachefs.state.changes import Changes
from cachefs.state.columns import BLOCKS, ENTRIES, NODES, PROFILES, RETIRED, TABLES, TEXT, Writer
from cachefs.state.memory import release
from cachefs.state.tables import Tables
from cachefs.state.vacancies import Vacancies


class Rows:
    def __init__(self, tables: Tables, lasting: Mapping[str, np.ndarray], changes: Changes) -> None:
        self._tables, self._lock, self._lasting = tables, tables.lock, lasting
        self._changes = changes
        self._counts, self._turnovers = tables.writable["counts"], tables.writable["turnovers"]
        self._vacancies = {kind: Vacancies() for kind in (ENTRIES, NODES, BLOCKS, TEXT, PROFILES)}
        self._revived: dict[int, np.ndarray] = {}  # by kind, while `noting_revivals`

    def take(self, kind: int, count: int = 1) -> int:
        """The first of so many blank rows, or bytes of text: vacant ones if there are any."""
        return self._vacancies[kind].take(count) or self.append(kind, count)

    def append(self, kind: int, count: int) -> int:
        first = self._counts[kind]
        if first + count > len(self._tables.text if kind == TEXT else self._tables.entry_node):
            raise OSError(errno.ENOMEM, "more files than this machine's memory can describe")
        self._counts[kind] = first + count
        return first

    @contextlib.contextmanager
    def noting_revivals(self) -> Iterator[None]:
        """Rows that anybody takes up meanwhile are not withdrawn."""
        rows = len(self._tables.entry_node)
        with self._lock:
            self._revived = {kind: np.zeros(rows, bool) for kind in (ENTRIES, NODES)}
            self._turnovers[0] += 1  # whoever merely remembers an entry must take it up again
        try:
            yield
        finally:
            with self._lock:
                self._revived = {}

    def revive(self, kind: int, rows: np.ndarray | list[int] | int) -> None:
        if self._revived:
            self._revived[kind][rows] = True

    def unrevived(self, kind: int, rows: np.ndarray) -> np.ndarray:
        return rows[~self._revived[kind][rows]]

    def vacate(self, kind: int, rows: np.ndarray) -> None:
        """Wipe withdrawn rows, for other files to have, and give back the RAM that they fill."""
        lasting, text = self._lasting, self._lasting["text"]
        with self._lock:
            self._turnovers[0] += 1
            places = rows[:0]
            if kind == ENTRIES:
                places = lasting["entry_name"][rows]
            elif kind == NODES:
                places = lasting["node_data"][rows[self._tables.kinds(rows) == stat.S_IFLNK]]
                self._changes.note_all("node_flags", rows)
                lasting["node_flags"][rows] = RETIRED
            for name, array in self._wiped(kind):
                used = rows[array[rows].reshape(len(rows), -1).any(1)]
                if name in lasting:
                    self._changes.note_all(name, used)
                array[used] = 0
            self._note_vacant(kind, rows, np.ones(len(rows), int))
            places = places[places != 0].astype(int)
            self._note_vacant(TEXT, places, 2 + text[places] + 256 * text[places + 1].astype(int))

    def vacant(self, kind: int) -> np.ndarray:
        with self._lock:
            return self._vacancies[kind].starts()

    def _wiped(self, kind: int) -> list[tuple[str, np.ndarray]]:
        """The columns in which a vacant row has zeros. An index's heads are no rows."""
        found = []
        for column in TABLES:
            name, views = column.name, self._tables.writable[column.name]
            if column.rows == kind and name != "node_flags" and not name.endswith("_heads"):
                lanes = views if column.writers == Writer.LANE else [self._lasting.get(name, views)]
                found += [(name, np.asarray(lane)) for lane in lanes]
        return found

    def _note_vacant(self, kind: int, starts: np.ndarray, lengths: np.ndarray) -> None:
        if not len(starts):
            return
        self._counts[kind], runs = self._vacancies[kind].add(starts, lengths, self._counts[kind])
        for name, array in self._wiped(kind):
            for run in runs:
                if kind == TEXT:  # all else is zero already
                    self._changes.note(name, run.start, run.stop - run.start)
                release(array[run])
