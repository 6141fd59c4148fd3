"""The lists that a dataset may have been made from: warmed ones, and walks of its folders.

A list must be exact, since its length enters every step of a shuffle. Walks are made of the
listings that the mount already has, so they cost the origin nothing, and a folder that nobody has
listed is in no script's list either.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from cachefs.infer.evidence import FEWEST_SAMPLES
from cachefs.infer.samples import Layout, Test, passing
from cachefs.infer.service import Service
from cachefs.infer.shuffles import Indices
from cachefs.limits import available_memory_bytes
from cachefs.state.columns import ROOT
from cachefs.state.tables import Tables
from cachefs.tree.listing_store import DT_DIR, DT_REG, OFFSET_BITS, RECORD, VERSION

MOST_FILES = 20_000_000
_RAM_PER_FILE_BYTES = 1024  # a few times what it takes, as that memory is the job's too

_FOLDERS_AT_ONCE = 64
_PATHS_AT_ONCE = 1 << 14
_SPOT_CHECKS = 251  # a prime, so that they meet each of a sample's files
_OPENS_FOR_LAYOUT = 128
_MOST_CATALOGUES = 4


class Catalogue(Protocol):
    """Files by row, of which each list is a choice in some order."""

    entries: np.ndarray  # 0 where not known

    def paths(self, rows: Indices) -> np.ndarray: ...

    def rows(self, entries: Iterable[int]) -> dict[int, int]:
        """For those of them that it has."""

    def choices(self, layout: Layout) -> Iterator[Indices]:
        """The rows that scripts would take, in their order; the likeliest first."""


class FileList:
    def __init__(self, catalogue: Catalogue, rows: Indices, layout: Layout) -> None:
        self.catalogue, self.rows, self.layout = catalogue, rows.astype(np.int32), layout
        self._index_at = np.full(len(catalogue.entries), -1, np.int32)
        self._index_at[rows] = np.arange(len(rows), dtype=np.int32)

    def __len__(self) -> int:
        return len(self.rows)

    @functools.cached_property
    def entries(self) -> np.ndarray:
        """For each row of the catalogue, those of the sample's files; 0 until they are known."""
        entries = np.zeros((len(self._index_at), max(len(self.layout.files), 1)), np.uint32)
        entries[:, 0] = self.catalogue.entries
        return entries

    def paths(self, rows: Indices) -> list[bytes]:
        """Of these samples' files."""
        firsts = self.catalogue.paths(rows).tolist()
        return [path for first in firsts for path in self.layout.paths(first)]

    def indices(self, entries: Iterable[int]) -> dict[int, int]:
        """For those of them that are its samples."""
        found = self.catalogue.rows(entries)
        indices = self._index_at[list(found.values())].tolist()
        return {entry: index for entry, index in zip(found, indices, strict=True) if index >= 0}


class Lists:
    """Finds the candidates for a trail, and keeps the latest."""

    def __init__(self, tables: Tables, keeper: Service) -> None:
        self._tables, self._keeper = tables, keeper
        self._catalogues: dict[int | bytes, Catalogue] = {}  # by plan's number, or by root
        self._made: dict[tuple[int | bytes, Layout], tuple[list[FileList], Iterator[Indices]]] = {}
        self._revision = 0
        self.most_files = 0  # in any catalogue so far

    def renew(self, revision: int) -> None:
        """Have folders walked again if any listing has changed."""
        if revision != self._revision:
            self._revision = revision
            for key, catalogue in list(self._catalogues.items()):
                if isinstance(catalogue, _Walk) and catalogue.is_done:
                    self._forget(key)

    def around(self, entries: Sequence[int], uid: int) -> Iterator[FileList | None]:
        """The likeliest first, with None wherever it is a good moment to pause."""
        opened = [path_of(self._tables, entry) for entry in entries[:_OPENS_FOR_LAYOUT]]
        layout = Layout.of(opened)
        for number, files in self._keeper.warmed(entries[:_OPENS_FOR_LAYOUT], uid):
            self.most_files = max(self.most_files, len(files))
            warmed = self._catalogue(number, functools.partial(_Warmed, self._tables, files))
            yield from self._lists(number, warmed, layout)
        if samples := passing(layout.tests()[0], opened):
            # The latest only, as a script may have read other files before its first sample.
            root = os.path.commonpath(
                [os.path.dirname(path) for path in samples[len(samples) // 4 :]]
            )
            walk = self._catalogue(root, lambda: _Walk(self._tables, self._keeper, root))
            while not walk.is_done:
                walk.advance()
                self.most_files = max(self.most_files, walk.count)
                yield None
            yield from self._lists(root, walk, layout)

    def _catalogue(self, key: int | bytes, make: Callable[[], Any]) -> Any:
        if key not in self._catalogues:
            if len(self._catalogues) >= _MOST_CATALOGUES:
                self._forget(next(iter(self._catalogues)))
            self._catalogues[key] = make()
        return self._catalogues[key]

    def _forget(self, key: int | bytes) -> None:
        del self._catalogues[key]
        self._made = {each: lists for each, lists in self._made.items() if each[0] != key}

    def _lists(
        self, key: int | bytes, catalogue: Catalogue, layout: Layout
    ) -> Iterator[FileList | None]:
        """A caller may stop at any point, and the next goes on from there."""
        made, choices = self._made.setdefault((key, layout), ([], catalogue.choices(layout)))
        yield from made
        for rows in choices:
            is_new = not any(np.array_equal(rows, other.rows) for other in made)
            if is_new and FEWEST_SAMPLES <= len(rows) <= MOST_FILES:
                made.append(FileList(catalogue, rows, layout))
                yield made[-1]


class _Warmed:
    def __init__(self, tables: Tables, entries: np.ndarray) -> None:
        self._tables, self.entries = tables, entries

    def paths(self, rows: Indices) -> np.ndarray:
        paths = [path_of(self._tables, entry) for entry in self.entries[rows].tolist()]
        return np.array(paths, "S")

    def rows(self, entries: Iterable[int]) -> dict[int, int]:
        rows = np.flatnonzero(np.isin(self.entries, np.fromiter(entries, np.uint32)))
        return dict(zip(self.entries[rows].tolist(), rows.tolist(), strict=True))

    def choices(self, layout: Layout) -> Iterator[Indices]:
        rows = np.arange(len(self.entries))
        spots = self.paths(rows[np.arange(_SPOT_CHECKS) * (len(rows) - 1) // (_SPOT_CHECKS - 1)])
        for test in layout.tests():
            yield rows if test(spots).all() else rows[_passing(self, test)]


class _Walk:
    """All files below a folder but hidden ones: folders in listing order, each one's sorted."""

    def __init__(self, tables: Tables, keeper: Service, root: bytes) -> None:
        self._tables, self._keeper, self._root = tables, keeper, root
        entry = functools.reduce(tables.find, root.split(b"/"), ROOT) if root else ROOT
        self._pending = [(entry, root)]
        self._listings: dict[int, bytes] = {}  # of the next of those
        self._folders: dict[bytes, range] = {}  # their rows
        self._pieces: list[np.ndarray] = [np.zeros(0, "S1")]
        self._listed: list[np.ndarray] = [np.zeros(0, np.int64)]  # the rows in listing order
        self._most = min(MOST_FILES, available_memory_bytes() // _RAM_PER_FILE_BYTES)
        self.count = 0
        self.is_done = False

    def advance(self) -> None:
        for _ in range(_FOLDERS_AT_ONCE):
            if not self._pending or self.count > self._most:
                self._paths = np.concatenate(self._pieces)
                self._pieces, self._listed = [], [np.concatenate(self._listed)]
                self.entries, self.is_done = np.zeros(self.count, np.uint32), True
                return
            if self._pending[-1][0] not in self._listings:
                coming = [folder for folder, _ in self._pending[: -_FOLDERS_AT_ONCE - 1 : -1]]
                wanted = [folder for folder in coming if folder not in self._listings]
                self._listings.update(zip(wanted, self._keeper.listings(wanted), strict=False))
            self._add(*self._pending.pop())

    def paths(self, rows: Indices) -> np.ndarray:
        return self._paths.take(rows)

    def rows(self, entries: Iterable[int]) -> dict[int, int]:
        found = {}
        for entry in entries:
            path = path_of(self._tables, entry)
            rows = self._folders.get(os.path.dirname(path))
            if rows and len(path) <= self._paths.itemsize:
                row = rows.start + int(self._paths[rows.start : rows.stop].searchsorted(path))
                if row in rows and self._paths[row] == path:
                    found[entry] = row
        return found

    def choices(self, layout: Layout) -> Iterator[Indices]:
        masks: list[np.ndarray] = []
        for test in layout.tests():
            mask = _passing(self, test)
            top = self._folders.get(self._root, range(0))
            below = mask.copy()
            below[top.start : top.stop] = False  # ImageFolder takes nothing from beside its classes
            for each in (below, mask):
                if each.any() and not any(np.array_equal(each, other) for other in masks):
                    masks.append(each)
                    yield from (rows[each[rows]] for rows in self._orders())

    def _add(self, folder: int, path: bytes) -> None:
        if not (listing := self._listings.pop(folder)):
            return
        start, (names, kinds) = path + b"/" * bool(path), _columns(listing)
        is_file = names.view(np.uint8)[:: names.itemsize] != ord(".")
        for at in np.flatnonzero(is_file & (kinds != DT_REG))[::-1].tolist():
            name = bytes(names[at])
            entry = self._tables.find(folder, name)
            if kinds[at] == DT_DIR or (entry and self._keeper.listings([entry])[0]):
                self._pending.append((entry, start + name))
                is_file[at] = False
        if len(names := names[is_file]):
            order = names.argsort()
            self._folders[path] = range(self.count, self.count + len(names))
            self._pieces.append(_joined(start, names.take(order)))
            self._listed.append(self.count + order.argsort())
            self.count += len(names)

    def _orders(self) -> Iterator[Indices]:
        def by_class(path: bytes) -> tuple[bytes, bytes]:
            return path[len(self._root) :].lstrip(b"/").partition(b"/")[0], path

        listed, in_order = self._listed[0], np.arange(self.count)
        yield self._arranged(in_order, by_class)  # ImageFolder
        yield self._arranged(in_order, lambda path: path + b"/")  # sorted strings
        yield self._arranged(in_order, lambda path: path.split(b"/"))  # sorted pathlib paths
        yield listed  # os.walk, glob
        yield self._arranged(listed, by_class)  # sorted classes, each as listed
        numbered = in_order.copy()  # as timm sorts: 9.jpg before 10.jpg
        for rows in self._folders.values():
            lengths = np.char.str_len(self._paths[rows.start : rows.stop])
            numbered[rows.start : rows.stop] = rows.start + lengths.argsort(kind="stable")
        yield self._arranged(numbered, _natural)

    def _arranged(self, rows: Indices, key: Callable[[bytes], Any]) -> Indices:
        """Puts the folders in another order, and keeps that within each."""
        spans = (self._folders[path] for path in sorted(self._folders, key=key))
        return np.concatenate([rows[span.start : span.stop] for span in spans])


def path_of(tables: Tables, entry: int) -> bytes:
    """Empty if it has none any more."""
    with contextlib.suppress(OSError):
        return tables.path(entry)
    return b""


def _columns(listing: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Its names and their types, several times as fast as record by record.

    A record is known by its second word, the cookie, which says where its third word makes it end.
    """
    words, head = np.frombuffer(listing, "<u8", offset=VERSION.size), RECORD.size // 8
    if not len(words):
        return np.zeros(0, "S1"), words
    widths = (words[2:] & 0xFFFFFFFF) + 7 >> 3
    ends = (np.arange(head, head + len(widths), dtype=np.uint64) + widths) * 8
    tag = np.uint64(int(words[1]) >> OFFSET_BITS << OFFSET_BITS)
    starts = np.flatnonzero(words[1:-1] == ends | tag)
    widths = widths[starts]
    names = np.zeros((len(starts), int(widths.max())), "<u8")
    for column in range(names.shape[1]):
        names[:, column] = words.take(starts + head + column, mode="clip") * (widths > column)
    return names.view(f"S{8 * names.shape[1]}").ravel(), words[starts + 2] >> 32


def _joined(start: bytes, names: np.ndarray) -> np.ndarray:
    paths = np.empty(len(names), [("start", "S", len(start)), ("name", names.dtype)])
    paths["start"], paths["name"] = start, names
    return paths.view(f"S{paths.itemsize}")


def _passing(catalogue: Catalogue, test: Test) -> np.ndarray:
    rows = np.arange(len(catalogue.entries))
    pieces = np.array_split(rows, len(rows) // _PATHS_AT_ONCE + 1)
    return np.concatenate([test(catalogue.paths(piece)) for piece in pieces])


def _natural(folder: bytes) -> list[Any]:
    return [
        int(part) if part.isdigit() else part for part in re.split(rb"(\d+)", folder.lower() + b"/")
    ]
