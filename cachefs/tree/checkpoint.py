"""Saves the tables, plans and listings to the metadata environment, when they have changed.

A crash of the whole daemon loses what changed since the last checkpoint, which is fetched again.
"""

from __future__ import annotations

import dataclasses
import json
import threading
import time
from typing import TYPE_CHECKING, Any

from cachefs.cache.blocks import BlockCache
from cachefs.cache.space import Space, no_room
from cachefs.cache.usage import Usage
from cachefs.plan.plan import Plan
from cachefs.state.columns import Flag
from cachefs.state.health import Health
from cachefs.state.mount import MountState
from cachefs.store import folder, snapshot
from cachefs.store.label import FORMAT, ensure_label
from cachefs.store.record import DamagedError
from cachefs.tree.listing_store import ListingStore
from cachefs.tree.saved import Saved

if TYPE_CHECKING:
    from cachefs.redis_tier.tier import SharedTier

_INTERVAL_S = 1.0
_CLEAN_ATTEMPTS = 3
_CROWDED_SHARE = 0.8
_MOST_TIME_SHARE = 0.03
_MOST_SPACE_SHARE = 0.5  # of the cache folder's limit


class Checkpoints:
    def __init__(
        self,
        state: MountState,
        saved: Saved,
        listings: ListingStore,
        cache: BlockCache,
        space: Space,
        usage: Usage,
        health: Health,
        shared: SharedTier | None,
    ) -> None:
        self._state, self._tables, self._editor = state, state.tables, state.editor
        self._saved, self._listings, self._cache = saved, listings, cache
        self._space, self._usage, self._health = space, usage, health
        self._shared, self._flags = shared, state.board.flags
        self._lock = threading.Lock()
        self._last: object = None  # the revisions that the last checkpoint holds
        self._pause_s = _INTERVAL_S

    def flush(self, clean: bool = False) -> OSError | None:
        """Make all that has been fetched so far survive a crash. Returns as `save` does."""
        self._cache.flush()
        failure = self.save(clean)
        if self._shared:
            self._shared.flush()
        return failure

    def verify(self) -> None:
        """Read back all that is saved. If it is damaged, the next checkpoint writes it anew."""
        with self._lock:
            self._saved.verify()

    def save_when_due(self) -> None:
        """The checkpoint thread's step."""
        time.sleep(self._pause_s)
        began = time.monotonic()
        self.save()
        if self._tables.fullness > _CROWDED_SHARE:
            self._health.warn(
                "tables",
                "the mount knows nearly as many files as this machine's memory or `ulimit -v` "
                "lets it describe; a remount forgets all that are gone",
            )
        self._pause_s = max(_INTERVAL_S, (time.monotonic() - began) / _MOST_TIME_SHARE)

    def save(self, clean: bool = False) -> OSError | None:
        """Returns the disk's refusal, if any.

        A `clean` one is the keeper's last: the store is left locked, to stay as it says.
        """
        saved = self._saved
        with self._lock:
            if clean:
                self._space.lock.acquire()
            try:
                if not saved.metadata.is_intact():
                    saved.note_damage()
                revisions = self._revisions(clean)
                if revisions != self._last:
                    if not (clean and any(self._save(True) for _ in range(_CLEAN_ATTEMPTS))):
                        self._save(clean=False)
                    self._last = revisions
                    self._health.store_worked("metadata")
            except DamagedError:
                saved.note_damage()
            except OSError as error:
                self._health.store_failed("metadata", error)
                return error
            finally:
                saved.metadata.close()  # mapped pages are the last that the kernel gives up
        return None

    def _revisions(self, clean: bool) -> object:
        plans = [(plan, plan.sealed, plan.state) for plan in self._usage.follower.plans]
        marks = self._flags[Flag.MUTATED], self._saved.is_damaged, clean
        return self._editor.revision, self._listings.revision, plans, marks

    def _save(self, clean: bool) -> bool:
        """False if a `clean` one was not written, as making room evicted blocks that it lists."""
        was_saved = False
        try:
            return (was_saved := self._write(clean))
        finally:
            with self._tables.lock:
                self._editor.changes.end(was_saved)

    def _write(self, clean: bool) -> bool:
        state, saved, space = self._state, self._saved, self._space
        folder.claim(state.config.cache_path)
        carried = saved.listings() if saved.is_renumbered and not saved.is_damaged else {}
        if saved.is_damaged or saved.is_renumbered:
            saved.discard()
        listings = dict(self._listings.unsaved)
        draft = snapshot.Draft(saved.hashes)
        placements, values = self._snapshot(draft, clean), draft.values
        for key, value in (carried | listings).items():
            draft.put(key, value)
        size = sum(len(value) + 4096 for value in values.values() if value)
        try:
            with space.lock:
                space.measure()
                most_bytes = space.disks[0].limit_bytes * _MOST_SPACE_SHARE
                fits = saved.metadata.used_bytes + size < most_bytes
                if not fits and saved.hashes:
                    saved.discard()  # an old copy could contradict our own writes
                if not fits or not space.make_room(size):
                    raise no_room()
                if clean and self._editor.placements != placements:
                    listings = {}
                    return False
                space.reserved_bytes = size
            ensure_label(state.config.cache_path, state.label)  # first, to turn older releases away
            saved.metadata.commit(values)
        except BaseException:
            # A listing can be read again, but one that is outdated must still be deleted.
            listings = {key: value for key, value in listings.items() if value or not saved.hashes}
            raise
        finally:
            space.reserved_bytes = 0
            self._listings.note_saved(listings)
        saved.hashes = draft.hashes
        return True

    def _snapshot(self, draft: snapshot.Draft, clean: bool) -> int:
        """Add the tables and plans as they are now. Returns `placements` at this moment."""
        tables, editor = self._tables, self._editor
        saved_pages = {name: len(hashes) for name, hashes in self._saved.hashes.items()}
        with self._usage.lock, tables.lock:
            plans = [plan for plan in self._usage.follower.plans if plan.sealed]
            rows = {n: tables.counts[kind] for n, (_, kind) in editor.lasting_columns().items()}
            pages, placements = editor.changes.begin(rows, saved_pages), editor.placements
            manifest = {
                "format": FORMAT,
                "label": dataclasses.asdict(self._state.label),
                "counts": list(tables.counts),
                "extra_caches": self._state.config.content_folders[1:],
                "pages": draft.hashes,
                "plans": [_describe(plan) for plan in plans],
                "clean": clean,
                "mutated": bool(self._flags[Flag.MUTATED]),
            }

        def read(name: str, page: int) -> bytes | None:
            if not editor.changes.is_wanted(name, page):
                return None
            with tables.lock:
                return editor.changes.read(name, page)

        for name, numbers in pages.items():
            draft.add(name, (read(name, page) for page in numbers))
        for plan in plans:
            draft.add(f"plan-{plan.number}", snapshot.pages_of(plan.files))
            if plan.parts:
                draft.add(f"parts-{plan.number}", snapshot.pages_of(plan.parts.spans))
        draft.delete_the_rest()
        draft.put(snapshot.MANIFEST_KEY, json.dumps(manifest).encode())
        return placements


def _describe(plan: Plan) -> dict[str, Any]:
    return {
        "number": plan.number,
        "name": plan.name,
        "group": plan.group,
        "uid": plan.uid,
        "files": len(plan),
        "state": plan.state,
        "position": plan.rear,
    }
