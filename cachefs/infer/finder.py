"""The finder's loop: takes the keeper's news, looks for shuffles, and keeps to a budget.

Whenever the unexplained trails have grown, it takes a *glance*: at the shuffles that it knows, and
then at the likely seeds for each list. Between glances the *long search* goes on, which starts
anew only when another thread joins. One thread, in a process of its own.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator, MutableMapping
from weakref import WeakKeyDictionary

from cachefs.infer import search, unseeded
from cachefs.infer.evidence import Match, Sighting
from cachefs.infer.lists import FileList, Lists
from cachefs.infer.search import Search
from cachefs.infer.service import Findings, News, Service
from cachefs.infer.shuffles import Shuffle
from cachefs.infer.tracks import Tracks
from cachefs.infer.trails import Trail, Trails
from cachefs.state.tables import Tables

FOUND, SEARCHING, NO_MATCH, NO_LIST, UNSHUFFLED = (
    "found",
    "searching",
    "no match",
    "no list",
    "not shuffled",
)

_CPU_SHARE = 0.015  # of a core, over time, for searches that find nothing
_SAMPLES_PER_BURST_S, _BURST_S = 60_000, (3.0, 10.0)  # a long list is worth more at once
_GRACE_S = 1.0  # beyond the burst, for the next epoch of a shuffle that is known
_OPENS_TO_GLANCE, _OPENS_TO_SEARCH = 8, 32
_MOST_DATASETS, _MOST_SIGHTINGS = 3, 12
# Of the global streams: before the small seeds; for each start. Later ones are tried only once.
_FIRST_STRETCHES, _EARLY_STRETCHES = 33, 96
_REST_S, _TIRED_REST_S, _WATCH_S, _IDLE_S = 0.01, 0.2, 0.25, 5.0
_LIFE_S, _LIFE_WITH_TRACKS_S = 60.0, 3600.0  # after the last open


class Budget:
    """CPU time is a debt, which time pays off."""

    def __init__(self) -> None:
        self.debt_s = 0.0
        self._at, self._cpu_s = time.monotonic(), time.process_time()

    def settle(self, others_cpu_s: float) -> None:
        now, cpu_s = time.monotonic(), time.process_time()
        spent_s = cpu_s - self._cpu_s + others_cpu_s
        self.debt_s = max(self.debt_s - (now - self._at) * _CPU_SHARE, 0) + spent_s
        self._at, self._cpu_s = now, cpu_s

    def forgive(self) -> None:
        self.settle(0)
        self.debt_s = 0.0


class Finder:
    def __init__(self, tables: Tables, keeper: Service) -> None:
        self._keeper, self._budget = keeper, Budget()
        self._trails, self._lists, self._tracks = Trails(), Lists(tables, keeper), Tracks(keeper)
        self._looked_at: list[Trail] = []
        self._size = 0  # of those trails, as a power of two
        self._sightings: list[Sighting] = []  # the long search reads this very list
        self._sources: MutableMapping[Sighting, tuple[FileList, list[Trail]]] = WeakKeyDictionary()
        self._recall: Search | None = None
        self._glance: Search | None = None
        self._long_search: Search | None = None
        self._tried: set[unseeded.Clue] = set()
        self._late_stretches = self._stretches(_EARLY_STRETCHES, None)
        self._states: dict[int, str] = {}  # by uid
        self._opened_at = time.monotonic()

    def run(self) -> None:
        """Returns when nobody has read for a while, so that the memory goes back."""
        while not self._is_done():
            if not self.step():
                time.sleep(_REST_S if self._spare_s > 0 else _TIRED_REST_S)

    def step(self) -> bool:
        """False if there was nothing to do, or no time for it."""
        is_pending = self._tracks.is_busy or self._recall or self._glance or self._may_search_long
        is_asleep = time.monotonic() - self._opened_at > _IDLE_S
        patience_s = (
            0 if is_pending else _WATCH_S if self._tracks.all and not is_asleep else _IDLE_S
        )
        awaits_opens = any(map(unseeded.awaits_opens, self._sightings))
        if not (is_pending or self._long_search or awaits_opens):
            self._conclude(NO_MATCH)
        self._take(self._keeper.news(self._findings(), patience_s, is_asleep))
        if self._recall and self._spare_s + _GRACE_S > 0:
            self._recall = self._advance(self._recall)
        elif self._tracks.is_busy:
            self._tracks.work()
            self._budget.forgive()
        elif self._recall or self._spare_s <= 0:
            self._conclude(NO_MATCH)
            return False
        elif self._glance:
            self._glance = self._advance(self._glance)
        elif self._long_search and self._may_search_long:
            self._long_search = self._advance(self._long_search)
        else:
            return False
        return True

    @property
    def _may_search_long(self) -> bool:
        return bool(self._long_search and self._sightings and self._size >= _OPENS_TO_SEARCH)

    @property
    def _spare_s(self) -> float:
        burst_s = min(max(self._lists.most_files / _SAMPLES_PER_BURST_S, _BURST_S[0]), _BURST_S[1])
        return burst_s - self._budget.debt_s

    def _is_done(self) -> bool:
        life_s = _LIFE_WITH_TRACKS_S if self._tracks.all else _LIFE_S
        return time.monotonic() - self._opened_at > max(life_s, self._budget.debt_s / _CPU_SHARE)

    def _findings(self) -> dict[int, Findings]:
        return {uid: Findings(s, self._tracks.describe(uid)) for uid, s in self._states.items()}

    def _take(self, news: News) -> None:
        now = time.monotonic()
        self._budget.settle(news.keeper_cpu_s)
        if len(news.opens):
            self._opened_at = now
        self._tracks.follow(news, now)
        self._trails.take(news.opens, now)
        trails = self._trails.unexplained()
        size = 1 << sum(len(trail.entries) for trail in trails).bit_length() >> 1
        if size < _OPENS_TO_GLANCE:
            self._stop()
        elif (trails, size) != (self._looked_at, self._size):
            if not set(trails) & set(self._looked_at):
                self._lists.renew(news.listings_revision)
            if set(trails) - set(self._looked_at):
                self._long_search = self._search_long()
            self._looked_at, self._size = trails, size
            self._recall, self._glance = self._search_known(trails), self._search_likely(trails)

    def _stop(self) -> None:
        self._conclude(NO_MATCH)
        self._looked_at, self._sightings[:] = [], []
        self._recall = self._glance = self._long_search = None

    def _conclude(self, state: str) -> None:
        self._states = {uid: state if s == SEARCHING else s for uid, s in self._states.items()}

    def _advance(self, job: Search) -> Search | None:
        """Returns the job if it has more to do."""
        for match in itertools.islice(job, 1):
            if match is None:
                return job
            self._accept(match)
        return None

    def _accept(self, match: Match) -> None:
        files, trails = self._sources[match.sighting]
        for number in match.trails:
            trails[number].is_explained = True
        uid = trails[0].uid
        for share in match.shares:
            self._tracks.found(files, uid, match.shuffle, share)
        self._states[uid] = FOUND
        self._late_stretches = self._stretches(_EARLY_STRETCHES, None)
        self._tried.clear()
        self._budget.forgive()
        self._looked_at = []

    def _search_known(self, trails: list[Trail]) -> Search:
        known: dict[tuple[FileList, int], dict[Shuffle, None]] = {}
        for track in self._tracks.all:
            shuffles = known.setdefault((track.files, track.uid), {})
            shuffles.update(dict.fromkeys([track.current, track.first]))
        for (files, uid), shuffles in known.items():
            if sighting := self._sight(files, uid, trails):
                yield from (search.sequel(sighting, shuffle) for shuffle in shuffles)

    def _search_likely(self, trails: list[Trail]) -> Search:
        sightings: list[Sighting] = []
        states: dict[int, str] = {}
        left = trails[::-1]
        for _ in range(_MOST_DATASETS):
            if not left:
                break
            lead = next((each for each in left if len(each.entries) >= _OPENS_TO_GLANCE), left[0])
            own: list[Sighting] = []
            state, covered = NO_LIST, {lead}
            for files in self._candidates(lead):
                sighting = files and self._sight(files, lead.uid, trails)
                if not sighting or any(sighting.is_like(other) for other in sightings + own):
                    yield None
                    continue
                covered.update(self._sources[sighting][1])
                if sighting.is_unshuffled:
                    state, own = UNSHUFFLED, []
                    break
                state = SEARCHING
                own.append(sighting)
                yield from search.likely_seeds([sighting])
            states.setdefault(lead.uid, state)  # the newest reader's
            sightings += own
            left = [trail for trail in left if trail not in covered]
        if self._size >= _OPENS_TO_SEARCH:
            self._states.update(states)
        had_any = bool(self._sightings)
        self._sightings[:] = sightings[:_MOST_SIGHTINGS]
        if not sightings:
            self._long_search = None
        elif not self._long_search:
            self._long_search = self._search_deep() if had_any else self._search_long()

    def _candidates(self, lead: Trail) -> Iterator[FileList | None]:
        yield from dict.fromkeys(t.files for t in self._tracks.all if t.uid == lead.uid)
        yield from self._lists.around(lead.entries, lead.uid)

    def _sight(self, files: FileList, uid: int, trails: list[Trail]) -> Sighting | None:
        # Threads are numbered as they start, and so in the order of a loader's workers.
        trails = sorted((each for each in trails if each.uid == uid), key=lambda each: each.thread)
        index_of = files.indices({entry for trail in trails for entry in trail.entries})
        samples = {
            trail: [index_of[entry] for entry in dict.fromkeys(trail.entries) if entry in index_of]
            for trail in trails
        }
        samples = {trail: own for trail, own in samples.items() if len(own) > 2}
        if not samples:
            return None
        sighting = Sighting(len(files), list(samples.values()))
        self._sources[sighting] = files, list(samples)
        return sighting

    def _search_long(self) -> Search:
        yield from search.global_streams(self._sightings, self._stretches(0, _FIRST_STRETCHES))
        yield from search.small_seeds(self._sightings)
        yield from self._search_deep()

    def _search_deep(self) -> Search:
        """It ends early, and so saves the budget, while a long list's trails are too short."""
        yield from unseeded.any_seed(self._sightings, self._tried)
        if not any(map(unseeded.awaits_opens, self._sightings)):
            early = self._stretches(_FIRST_STRETCHES, _EARLY_STRETCHES)
            yield from search.global_streams(self._sightings, early)
            yield from search.global_streams(self._sightings, self._late_stretches)

    def _stretches(self, start: int, stop: int | None) -> Iterator[search.Stretch]:
        known = list(dict.fromkeys(track.current for track in self._tracks.all))
        return itertools.islice(search.stretches(known), start, stop)
