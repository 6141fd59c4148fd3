"""Tries a sample of entries against the origin, to find the folder that they are relative to.

The cheap and likely places come first: the root, the list's own folder and those above it, and the
working folder. Only if these fail is a foreign prefix dropped or are subfolders searched.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, TypeVar

from cachefs.orders.lists.spelling import fragments, is_absolute, is_url, likely_names, plainest
from cachefs.orders.lists.view import FOLDER, PRESENT, Child, Mapper, Place, View, join

GOOD_SHARE = 0.5  # of a sample found, to look no further
_RIVAL_SHARE = 0.8  # of the best place's finds, for another place to fit as well
_SCOUTS = 3  # entries tried in each subfolder
_SCOUTING_ROUNDS = 8
_MAX_PLACES = 32
_MAX_PREFIX_FOLDERS = 12
MAX_DEPTH = 5
_LEVEL_FOLDERS = 300
_LEVEL_LISTINGS = 48
_LISTING_NAMES = 2000
_CROWD_FOLDERS = 64  # more siblings than this are classes or clips: a base at most, not above one
_LARGE_FOLDER_BYTES = 64 << 10
_THREADS = 8

T = TypeVar("T")


class Hit(NamedTuple):
    path: str
    kind: str


Hits = dict[str, Hit]  # by entry


@dataclass
class Fit:
    places: list[Place]
    hits: Hits = field(default_factory=dict)
    in_each: bool = False  # an entry is expected in every place, not just in one of them
    rivals: list[Place] = field(default_factory=list)  # other files have the same names there


def spread(items: Sequence[T], count: int) -> list[T]:
    """Up to `count` of `items`, evenly from the first to the last."""
    if len(items) <= count:
        return list(items)
    return [items[i * (len(items) - 1) // (count - 1)] for i in range(count)]


class Survey:
    def __init__(
        self, view: View, mapper: Mapper, bases: Sequence[str], near: Sequence[str]
    ) -> None:
        """`bases` are the user's, and exclude all others; `near` are the likely ones."""
        self.mapper = mapper
        self.bases, self.near = list(bases), list(near)
        self.subfolders = Subfolders(view, bases or near)
        self.view = view
        self._kinds: dict[str, str] = {}
        self._scouted: dict[tuple[str, ...], list[Place]] = {}

    def unfound(self) -> Fit:
        """Where entries are taken to be when none was found."""
        return Fit([Place(base) for base in self.bases or [""]])

    def fit(self, entries: Sequence[str], depth: int, stated: str | None = None) -> Fit:
        """The place for `entries`, at most `depth` folders down. The list may have `stated` one."""

        def found_enough() -> bool:
            return len({e for hits in tried.values() for e in hits}) > len(entries) * GOOD_SHARE

        tried: dict[Place, Hits] = {}
        if stated is not None and not self.bases:
            tried = self.look(entries, [Place(stated)])
            if found_enough():
                return _best(tried)
        near = self.subfolders.level(0)
        tried |= self.look(entries, map(Place, near))
        for prefix in self._prefixes(entries):
            if not found_enough():
                tried |= self.look(entries, [Place(base, prefix) for base in near])
        if self.bases:
            return self._given(tried)
        if not found_enough():
            for level in range(1, depth + 1):
                if found_enough():  # one level more, since a twin may lie a little deeper
                    found = [place.base for place in tried if tried[place]]
                    self._search(entries, self.subfolders.level(level, found), tried)
                    break
                self._search(entries, self.subfolders.level(level), tried)
        return _best(tried) if any(tried.values()) else self.unfound()

    def look(self, entries: Sequence[str], places: Iterable[Place]) -> dict[Place, Hits]:
        names = {entry: likely_names(entry) for entry in entries}
        asked = {p: {e: self.mapper.paths(names[e], p) for e in names} for p in places}
        paths = (path for by_entry in asked.values() for ps in by_entry.values() for path in ps)
        new = [path for path in dict.fromkeys(paths) if path not in self._kinds]
        self._kinds.update(zip(new, self.view.kinds(new), strict=True))
        return {
            place: {
                entry: Hit(path, self._kinds[path])
                for entry, candidates in by_entry.items()
                for path in reversed(candidates)  # so that the first present one stays
                if self._kinds[path] in PRESENT
            }
            for place, by_entry in asked.items()
        }

    def _prefixes(self, entries: Sequence[str]) -> list[str]:
        """Leading folders that may belong to another machine or layout, the shortest first."""
        if self.mapper.prefixes:
            return []
        prefixes = []
        for name in map(plainest, spread(entries, _SCOUTS)):
            folders = name.split("/")[:-1]
            is_ours = name.startswith("/") and self.mapper.path(name, Place()) is not None
            if ".." in folders or is_url(name) or is_ours:
                continue
            if not is_absolute(name) and folders[-1:] != [os.path.basename(self.view.origin)]:
                folders = folders[:-1]  # `val/a.jpg` is not evidence enough for another `a.jpg`
            ends = range(1, len(folders) + 1)[-_MAX_PREFIX_FOLDERS:]
            prefixes += ["/".join(folders[:end]) + "/" for end in ends]
        names = list(map(plainest, entries))
        likely = [prefix for prefix in set(prefixes) - {"./"} if _is_prefix(prefix, names)]
        return sorted(likely, key=lambda prefix: (prefix.count("/"), prefix))

    def _search(self, entries: Sequence[str], folders: list[str], tried: dict[Place, Hits]) -> None:
        """Adds those of `folders` that hold some of `entries`."""
        scouts = spread(entries, _SCOUTS)
        for _ in range(_SCOUTING_ROUNDS):
            places = [p for s in scouts for p in self._scout(s, folders) if p not in tried]
            if not places:
                return
            tried |= self.look(entries, list(dict.fromkeys(places))[:_MAX_PLACES])
            left = [e for e in entries if not any(e in hits for hits in tried.values())]
            scouts = spread(left, _SCOUTS)

    def _scout(self, entry: str, folders: list[str]) -> list[Place]:
        key = (entry, *folders)
        if key not in self._scouted:
            name = self.mapper.replace_prefix(plainest(entry))
            prefixes = self._prefixes([entry]) if is_absolute(name) else [""]
            found: list[Place] = []
            for prefix in [] if ".." in name.split("/") else prefixes:
                if not found:
                    looked = self.look([entry], [Place(folder, prefix) for folder in folders])
                    found = [place for place, hits in looked.items() if hits]
            self._scouted[key] = found
        return self._scouted[key]

    def _given(self, tried: dict[Place, Hits]) -> Fit:
        dropped = max(tried, key=lambda place: len(tried[place])).dropped
        places = [Place(base, dropped) for base in self.bases]
        hits = {entry: hit for place in reversed(places) for entry, hit in tried[place].items()}
        everywhere = sum(all(entry in tried[place] for place in places) for entry in hits)
        return Fit(places, hits, in_each=everywhere > len(hits) * GOOD_SHARE)


class Subfolders:
    """The origin's upper folders, level by level. It is slow and may be vast, so all is bounded."""

    def __init__(self, view: View, starts: Sequence[str]) -> None:
        self._view = view
        self._listings: dict[str, list[Child]] = {}
        self._levels = [list(starts)]
        self._crowded: set[str] = set()

    def level(self, depth: int, not_below: Collection[str] = ()) -> list[str]:
        """The folders `depth` below a start."""
        if not_below:
            return self.below([f for f in self.level(depth - 1) if f not in not_below])
        while len(self._levels) <= depth:
            self._levels.append(self.below(self._levels[-1]))
        return self._levels[depth]

    def listings(self, folders: Sequence[str]) -> list[list[Child]]:
        """The start of each folder's listing."""
        new = [folder for folder in folders if folder not in self._listings]
        with ThreadPoolExecutor(_THREADS) as pool:
            self._listings.update(zip(new, pool.map(self._list, new), strict=True))
        return [self._listings[folder] for folder in folders]

    def below(self, folders: list[str]) -> list[str]:
        parents = [folder for folder in folders if folder not in self._crowded][:_LEVEL_LISTINGS]
        parents = [f for f in parents if f in self._listings or not self._is_large_leaf(f)]
        families = [
            sorted(join(parent, name) for name, kind in children if kind == FOLDER)
            for parent, children in zip(parents, self.listings(parents), strict=True)
        ]
        level: list[str] = []
        for family in sorted(families, key=lambda family: len(family) > _CROWD_FOLDERS):
            level += [folder for folder in family if folder not in self._levels[0]]
            self._crowded.update(family if len(family) > _CROWD_FOLDERS else ())
        return level[:_LEVEL_FOLDERS]

    def _is_large_leaf(self, folder: str) -> bool:
        with contextlib.suppress(OSError):
            status = os.stat(self._view.local(folder))
            return status.st_nlink == 2 and status.st_size > _LARGE_FOLDER_BYTES
        return False

    def _list(self, folder: str) -> list[Child]:
        try:
            children = islice(self._view.children(folder), _LISTING_NAMES)
            return [(name, kind) for name, kind in children if not name.startswith(".")]
        except OSError:
            return []


def _is_prefix(prefix: str, names: Sequence[str]) -> bool:
    """Whether `prefix` is folders, and not the other fields of a line that was split wrongly."""
    if is_absolute(prefix):
        return not fragments(prefix) and not re.search(r"[\t,;|]|\s/", prefix)
    is_shared = sum(name.startswith(prefix) for name in names) >= len(names) * GOOD_SHARE
    return is_shared and not re.search(r"[\s,;|:\"]", prefix)


def _best(tried: dict[Place, Hits]) -> Fit:
    """The place with most finds, and any that hold only what it lacks, as parts of a whole do."""
    best, *others = sorted((p for p in tried if tried[p]), key=lambda p: -len(tried[p]))
    fit = Fit([best], dict(tried[best]))
    for place in others:
        hits = tried[place]
        twins = [e for e in hits if e in fit.hits and hits[e].path != fit.hits[e].path]
        if not hits.keys() & fit.hits.keys() and len(fit.places) < _MAX_PLACES:
            fit.places.append(place)
            fit.hits |= hits
        elif place.dropped == best.dropped and len(twins) >= len(tried[best]) * _RIVAL_SHARE:
            fit.rivals.append(place)
    return fit
