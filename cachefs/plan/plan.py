"""One plan: the order in which some reader is expected to open files, and how far it has come."""

from __future__ import annotations

import sys
from bisect import bisect_left
from collections.abc import Iterator, Sequence

import numpy as np

from cachefs.plan.parts import Parts, Read

WAITING, FOLLOWING, DONE, DORMANT = "waiting", "following", "done", "dormant"

# Marks on positions, for the present pass through the plan.
SEEN, ASKED = 1, 2  # opened; handed to the feeder

_PART = 1 << 31  # above every file's number
_NO_ITEM = 0xFFFFFFFF


class Plan:
    """Files are any positive integers. A plan grows until it is sealed, and works meanwhile.

    A reader is followed by *items*. A whole file is its own item, and is seen being opened. A part
    of a file has a number of its own, and is seen being read.
    """

    def __init__(self, number: int, name: str, group: str | None, uid: int) -> None:
        self.number, self.name, self.group, self.uid = number, name, group, uid
        self.state = WAITING
        self.sealed = False
        self.rear = 0  # every reader is at or past this position
        self.front = 0  # and none is past this one
        self.fetched_to = 0  # the look-ahead has dealt with the positions before this
        self.revision = 0  # counts up when what the look-ahead has chosen no longer holds
        self.paused = False  # the look-ahead leaves it alone until a reader follows it
        self.opens = self.predicted = 0  # opens of its files; those that came in its order
        self.active_at = 0.0
        # How many plans like it were read at once, itself included: in this pass, and in the last.
        self.company = self.company_before = 1.0
        # The follower's counts of opens: when this plan was last read or added, and when it first
        # let another's epoch end without taking its turn.
        self.opens_at_activity = self.strays_at_activity = 0
        self.opens_at_missed_turn: int | None = None
        self.files = self._room = np.zeros(0, np.uint32)
        self.marks = self._marks_room = np.zeros(0, np.uint8)
        self.parts: Parts | None = None
        self._items_room = self._room  # the same array, unless there are parts
        self._replaced: list[int] = []  # positions at which the index has another file
        self.extend([])
        self.reindex()

    def __len__(self) -> int:
        return len(self.files)

    @property
    def is_live(self) -> bool:
        return self.state in (WAITING, FOLLOWING)

    @property
    def remaining(self) -> int:
        return len(self) - self.rear

    @property
    def expected_company(self) -> float:
        """Ranks never start in the same instant, but those that ran together will again."""
        return max(self.company, self.company_before)

    def shares_group(self, other: Plan) -> bool:
        """Two users may well choose the same name for theirs."""
        return (self.uid, self.group) == (other.uid, other.group)

    def has_order_of(self, other: Plan) -> bool:
        ours, theirs = (plan.parts.spans if plan.parts else () for plan in (self, other))
        return np.array_equal(self.files, other.files) and np.array_equal(ours, theirs)

    def extend(self, files: Sequence[int] | np.ndarray, spans: np.ndarray | None = None) -> None:
        """`spans` has a row of (offset, length) for each. With no length, it is the whole file."""
        start, stop = len(self), len(self) + len(files)
        if spans is not None and not self.parts:
            self.parts, self._items_room = Parts(start), self._room.copy()
        if stop > len(self._room):
            spare = max(stop, len(self._room) * 3 // 2) - start
            self._room, self._marks_room = _padded(self.files, spare), _padded(self.marks, spare)
            self._items_room = (
                np.resize(self._items_room, start + spare) if self.parts else self._room
            )
        self._room[start:stop] = files
        if self.parts:
            self.parts.extend(np.zeros((len(files), 2)) if spans is None else spans)
            is_part = self.parts.spans[start:, 1] != 0
            self._items_room[start:stop] = np.where(is_part, _PART + np.arange(start, stop), files)
        self.marks, self.files = self._marks_room[:stop], self._room[:stop]
        self._items = self._items_room[:stop]
        # The follower reads single positions, which memoryviews do several times faster.
        self.item_at, self.mark_at = self._items.data, self.marks.data
        # The furthest that one reader is taken to step; a random one does so once in eight times.
        self.reach = max(1, min(stop // 8, 512))

    def part(self, position: int) -> range | None:
        """The bytes that it names, unless that is the whole file."""
        offset, length = self.parts.spans[position].tolist() if self.parts else (0, 0)
        return range(offset, offset + length) if length else None

    def are_whole(self, positions: np.ndarray | slice) -> np.ndarray:
        return self._items[positions] < _PART

    def item_of(self, read: Read, near: int) -> int:
        """The part that was read; of several, the first from position `near` on."""
        position = self.parts.position_of(read, near) if self.parts else -1
        return _NO_ITEM if position < 0 else _PART + position

    def lists(self, file: int) -> bool:
        return self.find(file) >= 0 or bool(self.parts and file in self.parts.files)

    def replace(self, position: int, file: int, is_whole: bool = True) -> None:
        """The listed name is an alias of `file`, under which it is seen, or all of it is meant."""
        self.files[position] = file
        if is_whole and self.parts:
            self._items[position], self.parts.spans[position] = file, 0
        self._replaced.append(position)

    def index_is_stale(self) -> bool:
        unindexed = len(self) - len(self._keys)
        return unindexed > (0 if self.sealed else len(self._keys)) or (
            len(self._replaced) > len(self) // 256
        )

    def reindex(self) -> None:
        """Needs no lock: until it returns, the old index serves."""
        replaced = len(self._replaced)
        items = self._items
        if self.parts:  # a mount that starts renumbers `files`
            np.copyto(items, self.files[: len(items)], where=items < _PART)
            self.parts.reindex(self.files[: len(items)])
        keys = np.arange(len(items), dtype=np.uint64)
        keys.view(np.uint32)[sys.byteorder == "little" :: 2] = items  # the upper halves
        keys.sort()
        self._keys = keys.data
        del self._replaced[:replaced]

    def positions(self, file: int) -> Iterator[int]:
        """Where `file` is listed."""
        keys = self._keys
        for place in range(bisect_left(keys, file << 32), len(keys)):
            if keys[place] >> 32 != file:
                return
            yield keys[place] & 0xFFFFFFFF

    def find(self, file: int, start: int = 0) -> int:
        """The first such position from `start` on, or -1."""
        keys = self._keys
        place = bisect_left(keys, file << 32 | start)
        return keys[place] & 0xFFFFFFFF if place < len(keys) and keys[place] >> 32 == file else -1

    def find_all(self, files: np.ndarray, start: int = 0, unless: int = 0) -> np.ndarray:
        """As `find` for each of `files`, which ascend, passing over positions marked `unless`.

        It also sees what the index lacks, and otherwise takes no longer for a longer plan.
        """
        found = np.full(len(files), len(self))
        keys = np.asarray(self._keys)[: 0 if len(self) <= len(files) else None]
        sought = np.arange(len(files) if len(keys) else 0)
        places = np.searchsorted(keys, files[sought].astype(np.uint64) << 32 | int(start))
        while len(sought):
            listed = (places < len(keys)) & (keys.take(places, mode="clip") >> 32 == files[sought])
            sought, places = sought[listed], places[listed]
            at = keys[places].astype(np.uint32)
            counts = (self._items[at] == files[sought]) & (self.marks[at] & unless == 0)
            found[sought[counts]] = at[counts]
            sought, places = sought[~counts], places[~counts] + 1
        at = np.append(np.array(self._replaced, int), np.arange(max(len(keys), start), len(self)))
        items = self._items[at]  # read once, since `replace` may run meanwhile
        counts = (at >= start) & (self.marks[at] & unless == 0) & np.isin(items, files)
        at = at[counts]
        np.minimum.at(found, np.searchsorted(files, items[counts]), at)
        found = found[np.searchsorted(files, files)] if len(at) else found  # a file may recur
        return np.where(found < len(self), found, -1)

    def next_places(self, files: np.ndarray) -> np.ndarray:
        """Where each of these, which ascend, is yet to be read, or -1. If sealed, needs no lock."""
        return self.find_all(files, self.rear, unless=SEEN)

    def unseen(self, start: int, stop: int) -> np.ndarray:
        """The positions in a range that nobody has opened yet."""
        return start + np.flatnonzero(self.marks[start:stop] & SEEN == 0)

    def look_anew(self) -> None:
        self.fetched_to, self.revision = min(self.fetched_to, self.rear), self.revision + 1

    def rewind(self, position: int = 0) -> None:
        """Begin another pass."""
        if self.marks.any():  # else they take no RAM yet
            self.marks[:] = 0
        if self.parts:
            self.parts.start_over(position)
        self.company_before, self.company = self.company, 1.0
        self.rear = self.front = self.fetched_to = position


def _padded(array: np.ndarray, zeros: int) -> np.ndarray:
    padded = np.zeros(len(array) + zeros, array.dtype)
    padded[: len(array)] = array
    return padded
