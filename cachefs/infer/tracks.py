"""Keeps each reader whose shuffle was found in plans: this epoch's, and the next if it follows."""

from __future__ import annotations

import functools
import time
import uuid
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from cachefs.infer.evidence import batches_taken
from cachefs.infer.lists import FileList
from cachefs.infer.service import News, Service
from cachefs.infer.shuffles import Indices, Kind, Share, Shuffle

_OPENS_TO_BELIEVE = 8  # that the foreseen epoch has begun
_DEFAULT_SEEDS = (0, 42)  # PyTorch's and Hugging Face's
_PAUSE_S = 2.0  # a reader that has been quiet for longer may have been replaced
_RECENT_S = 60.0
_MOST_TRACKS = 64
_SAMPLES_AT_ONCE = 256  # whose names the keeper takes in a millisecond
_KNOWN_AT_ONCE = 1 << 16
_WATCHED_OPENS = 1 << 16


@dataclass(eq=False)
class Track:
    """One rank's way through the epochs."""

    files: FileList
    uid: int
    share: Share
    first: Shuffle
    current: Shuffle
    gap: int  # from one epoch's offset to the next's; 0 if not known
    epoch: int = 0  # counted from the first that was seen
    plans: dict[Shuffle, int] = field(default_factory=dict)  # their numbers
    group: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    predicted: int = 0
    read_at: float = field(default_factory=time.monotonic)
    # For a reader of the whole order, the start of its plan and which of that it has opened.
    head: np.ndarray | None = None
    opened: np.ndarray | None = None

    @property
    def upcoming(self) -> Shuffle | None:
        return self.current._replace(offset=self.current.offset + self.gap) if self.gap else None


class Tracks:
    def __init__(self, keeper: Service) -> None:
        self._keeper = keeper
        self.all: list[Track] = []
        self._writers: deque[Iterator[None]] = deque()

    @property
    def is_busy(self) -> bool:
        return bool(self._writers)

    def work(self) -> None:
        """Hand the keeper one piece of one plan."""
        if next(self._writers[0], True):
            self._writers.popleft()
        else:
            self._writers.rotate(-1)

    def found(self, files: FileList, uid: int, shuffle: Shuffle, share: Share) -> None:
        own = [each for each in self.all if (each.files, each.uid) == (files, uid)]
        track = next((t for t in own if t.share == share and _continues(t, shuffle)), None)
        if track is None:
            kin = next((each for each in own if _continues(each, shuffle)), None)
            first = kin.first if kin else shuffle
            track = Track(files, uid, share, first, first, first.usual_gap(len(files)))
            self._make_way_for(track)
            self.all.append(track)
        if shuffle.kind is Kind.STEPPED:
            track.epoch = shuffle.seed + shuffle.offset - track.first.seed
            shuffle = track.first._replace(offset=track.epoch)
        elif shuffle.offset > track.current.offset:
            track.gap, track.epoch = shuffle.offset - track.current.offset, track.epoch + 1
        elif shuffle.offset < track.current.offset:
            track.epoch = 0
        if shuffle.kind is not track.first.kind:
            track.first = Shuffle(shuffle.kind, shuffle.seed)
        self._begin(track, shuffle)

    def follow(self, news: News, now: float) -> None:
        for track in list(self.all):
            upcoming = track.upcoming
            counts = {each: news.predicted.get(number) for each, number in track.plans.items()}
            if upcoming and (counts.get(upcoming) or 0) >= _OPENS_TO_BELIEVE:
                track.epoch += 1
                self._begin(track, upcoming)
            elif counts and all(count is None for count in counts.values()):
                self.all.remove(track)  # cancelled, or another gives the order
            elif (predicted := sum(filter(None, counts.values()))) != track.predicted:
                track.predicted, track.read_at = predicted, now
                self._narrow(track, news.opens["entry"])

    def describe(self, uid: int) -> list[str]:
        """A line for each recent job, with its ranks."""
        jobs: dict[tuple[Shuffle, int], list[Share]] = {}
        latest = max((track.read_at for track in self.all), default=0.0)
        for track in self.all:
            if track.uid == uid and track.predicted and latest - track.read_at < _RECENT_S:
                jobs.setdefault((track.first, track.share.period), []).append(track.share)
        return [first.describe(shares) + _caveat(first) for (first, _), shares in jobs.items()]

    def _begin(self, track: Track, shuffle: Shuffle) -> None:
        track.current, track.read_at = shuffle, time.monotonic()
        wanted = [shuffle, *filter(None, [track.upcoming])]
        if track.plans and shuffle not in track.plans:
            self._withdraw(
                track
            )  # what was foreseen was wrong, and plans of a group keep their order
        track.plans = {each: number for each, number in track.plans.items() if each in wanted}
        for ahead, each in enumerate(wanted):
            if each not in track.plans:
                writer = self._write(track, each, ahead)
                next(writer)
                self._writers.append(writer)

    def _withdraw(self, track: Track) -> None:
        self._keeper.drop_plans(list(track.plans.values()))
        track.plans = {}

    def _make_way_for(self, new: Track) -> None:
        """Drops earlier jobs on the same dataset. Should one go on after all, it is found again."""
        now = time.monotonic()
        for number, track in enumerate(reversed(list(self.all)), 1):
            is_alike = (track.uid, len(track.files)) == (new.uid, len(new.files))
            is_over = is_alike and track.first != new.first and now - track.read_at > _PAUSE_S
            if is_over or number >= _MOST_TRACKS:
                self._withdraw(track)
                self.all.remove(track)

    def _narrow(self, track: Track, entries: np.ndarray) -> None:
        """Accelerate deals whole batches to its ranks, which shows only after a few rounds."""
        if track.head is None or track.opened is None:
            return
        track.opened |= np.isin(track.head, entries)
        if share := batches_taken(track.opened):
            self._withdraw(track)
            track.share, track.head = share, None
            self._begin(track, track.current)
        elif track.predicted > len(track.head):
            track.head = None

    def _write(self, track: Track, shuffle: Shuffle, ahead: int) -> Iterator[None]:
        keeper, parts = self._keeper, _samples(shuffle, len(track.files), track.share)
        pieces = (piece for part in parts for piece in self._entries(track.files, part))
        name = f"{track.first.describe([track.share])}, epoch {track.epoch + ahead}"
        piece = next(pieces)
        number = keeper.open_plan(name, track.group, track.uid, piece, not ahead)
        track.plans[shuffle] = number
        head = [piece]
        yield
        for piece in pieces:
            if not keeper.extend_plan(number, piece):
                return
            head.append(piece)
            yield
        keeper.extend_plan(number, piece[:0])
        if track.share == Share() and shuffle == track.first:
            files = max(len(track.files.layout.files), 1)
            track.head = np.concatenate(head)[::files][:_WATCHED_OPENS].copy()
            track.opened = np.zeros(len(track.head), bool)

    def _entries(self, files: FileList, samples: Indices) -> Iterator[np.ndarray]:
        """Names that the keeper has not been given before are registered, a few at a time."""
        rows = files.rows[samples]
        step = _KNOWN_AT_ONCE if files.entries[rows].all() else _SAMPLES_AT_ONCE
        for start in range(0, len(rows), step):
            some = rows[start : start + step]
            if len(new := some[~files.entries[some].all(axis=1)]):
                entries = self._keeper.register(files.paths(new))
                files.entries[new] = np.reshape(entries, (len(new), -1))
            yield files.entries[some].ravel()


def _caveat(first: Shuffle) -> str:
    """Only the sum of seed and epoch shows in a shuffle."""
    is_plain = first.kind is not Kind.STEPPED or first.seed in _DEFAULT_SEEDS
    return "" if is_plain else " (if resumed: its seed plus the epoch at which it resumed)"


def _continues(track: Track, shuffle: Shuffle) -> bool:
    """Whether it is an epoch of the same script."""
    first, current = track.first, track.current
    if first.kind is shuffle.kind is Kind.STEPPED:
        return first.seed <= shuffle.seed + shuffle.offset <= first.seed + current.offset + 3
    is_alike = first.kind is shuffle.kind or (first.kind, shuffle.kind) == (
        Kind.STEPPED,
        Kind.GENERATOR,
    )
    return is_alike and first.seed == shuffle.seed


def _samples(shuffle: Shuffle, count: int, share: Share) -> Iterator[Indices]:
    """The first few by themselves, so that fetching starts before a long list is shuffled."""
    head: Indices = np.zeros(0, np.int64)
    places = _SAMPLES_AT_ONCE * share.period
    if count > max(places, _KNOWN_AT_ONCE):
        yield (head := share.of(shuffle.order(count, places)))
    yield share.of(_order(shuffle, count))[len(head) :]


@functools.lru_cache(maxsize=2)  # ranks ask for the same
def _order(shuffle: Shuffle, count: int) -> Indices:
    return shuffle.order(count)
