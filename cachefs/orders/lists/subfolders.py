"""The origin's upper folders, level by level: the places where a list's base may be.

The origin is slow and may be vast, so everything here is bounded and each listing is read once.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from cachefs.orders.lists.view import FOLDER, Child, View, join

MAX_DEPTH = 5
_LEVEL_FOLDERS = 300
_LEVEL_LISTINGS = 48
_LISTING_NAMES = 2000
_CROWD_FOLDERS = 64  # more siblings than this are classes or clips: a base at most, not above one
_THREADS = 8


class Subfolders:
    def __init__(self, view: View, starts: Sequence[str]) -> None:
        self._view = view
        self._listings: dict[str, list[Child]] = {}
        self._levels = [list(starts)]
        self._crowded: set[str] = set()

    def level(self, depth: int, not_below: Collection[str] = ()) -> list[str]:
        """The folders `depth` below a start."""
        if not_below:
            return self._below([f for f in self.level(depth - 1) if f not in not_below])
        while len(self._levels) <= depth:
            self._levels.append(self._below(self._levels[-1]))
        return self._levels[depth]

    def listings(self, folders: Sequence[str]) -> list[list[Child]]:
        """The start of each folder's listing."""
        if new := [folder for folder in folders if folder not in self._listings]:
            pool = ThreadPoolExecutor(_THREADS)
            try:
                self._listings.update(zip(new, pool.map(self._list, new), strict=True))
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
        return [self._listings[folder] for folder in folders]

    def _below(self, folders: list[str]) -> list[str]:
        parents = [folder for folder in folders if folder not in self._crowded][:_LEVEL_LISTINGS]
        parents = [f for f in parents if f in self._listings or not self._view.is_large_leaf(f)]
        families = [
            sorted(join(parent, name) for name, kind in children if kind == FOLDER)
            for parent, children in zip(parents, self.listings(parents), strict=True)
        ]
        level: list[str] = []
        for family in sorted(families, key=lambda family: len(family) > _CROWD_FOLDERS):
            level += [folder for folder in family if folder not in self._levels[0]]
            self._crowded.update(family if len(family) > _CROWD_FOLDERS else ())
        return level[:_LEVEL_FOLDERS]

    def _list(self, folder: str) -> list[Child]:
        try:
            children = islice(self._view.children(folder), _LISTING_NAMES)
            return [child for child in children if not child.name.startswith(".")]
        except OSError:
            return []
