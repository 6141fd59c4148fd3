"""Saves the tables, plans and listings to the metadata environment, and loads them at a mount.

While mounted, memory is the authority and the environment a copy of it: one that is deleted,
damaged or unwritable is simply written again when it can be. A crash of the whole daemon loses
what changed since the last checkpoint, which is then fetched again.
"""

from __future__ import annotations

import dataclasses
import json
import logging
import math
import threading
import time
from typing import TYPE_CHECKING, Any

import numpy as np
import zstandard

from cachefs.cache.space import no_room
from cachefs.plan.plan import FOLLOWING, WAITING, Plan
from cachefs.state.board import Count, Flag
from cachefs.state.compact import compact
from cachefs.state.mount import MountState
from cachefs.state.tables import DIRTY, ENTRIES, HELD, NODES, RETIRED, ROOT, UNSURE
from cachefs.store import folder, snapshot
from cachefs.store.environment import is_shortage
from cachefs.store.label import FORMAT, read_label, write_label
from cachefs.store.metadata import Metadata, seal
from cachefs.store.record import DamagedError

if TYPE_CHECKING:
    from cachefs.daemon.keeper import Core

log = logging.getLogger(__name__)

_INTERVAL_S = 1.0
_CLEAN_ATTEMPTS = 3
_SHORTAGE_PATIENCE_S, _SHORTAGE_POLL_S = 3.0, 0.1
_CROWDED_SHARE = 0.8
_MOST_TIME_SHARE = 0.03
_MOST_SPACE_SHARE = 0.5  # of the limit


class Checkpoints:
    def __init__(self, state: MountState) -> None:
        self._state, self._tables, self._flags = state, state.tables, state.board.flags
        self._metadata = Metadata(state.config.cache_path, self._note_entered)
        self._compressor = zstandard.ZstdCompressor(level=1)
        self._lock = threading.Lock()
        self._hashes: snapshot.Hashes = {}
        self._saved: object = None  # the revisions that the last checkpoint holds
        self._damaged = False
        self._pause_s = _INTERVAL_S
        self.after_crash = False

    def load(self) -> list[Plan]:
        """Ready the tables for a keeper, and return the plans."""
        tables, flags = self._tables, self._flags
        first = not flags[Flag.LOADED]
        plans: list[Plan] = []
        manifest = None
        if first:
            tables.reset()
        try:
            if flags[Flag.METADATA_CRASHED]:
                raise DamagedError
            manifest, plans = self._read(with_tables=True) if first else self._read_as_successor()
        except (DamagedError, OSError) as error:
            if first and is_shortage(error):
                raise  # better no mount than an emptied cache
            self._note_damage()
            if first:
                tables.reset()
        flags[Flag.METADATA_CRASHED] = 0
        if first:
            self.after_crash = manifest is not None and not manifest["clean"]
            self._begin_mount(plans, unsure=manifest is not None and self._misleads(manifest))
        tables.reindex()
        return plans

    def listing(self, key: bytes) -> bytes | None:
        try:
            return None if self._damaged else self._metadata.get(key)
        except DamagedError:
            self._note_damage()
        except OSError:
            pass
        finally:
            self._metadata.close()
        return None

    def verify(self) -> bool:
        """Read back all that is saved. If it is damaged, the next checkpoint writes it anew."""
        with self._lock:
            try:
                for key in self._metadata.keys() if self._hashes else ():
                    self._metadata.get(key)
                for name, hashes in self._hashes.items():
                    snapshot.verify_array(self._metadata, name, hashes)
            except (DamagedError, OSError) as error:
                if is_shortage(error):
                    raise
                self._note_damage()
            return not self._damaged

    def save_when_due(self, core: Core) -> None:
        """The checkpoint thread's step."""
        time.sleep(self._pause_s)
        began = time.monotonic()
        self.save(core)
        if self._tables.fullness > _CROWDED_SHARE:
            core.health.warn(
                "tables",
                "the mount has seen nearly as many files and versions as this machine's memory "
                "can describe; remount, which forgets those that are gone",
            )
        self._pause_s = max(_INTERVAL_S, (time.monotonic() - began) / _MOST_TIME_SHARE)

    def save(self, core: Core, clean: bool = False) -> None:
        """A `clean` one is the keeper's last: the store is left locked, to stay as it says."""
        with self._lock:
            if clean:
                core.space.lock.acquire()
            try:
                if not self._metadata.is_intact():
                    self._note_damage()
                revisions = self._revisions(core, clean)
                if revisions != self._saved:
                    if not (clean and any(self._save(core, True) for _ in range(_CLEAN_ATTEMPTS))):
                        self._save(core, clean=False)
                    self._saved = revisions
                    core.health.store_worked("metadata")
            except DamagedError:
                self._note_damage()
            except OSError as error:
                core.health.store_failed("metadata", error)
            finally:
                self._metadata.close()  # mapped pages are the last that the kernel gives up

    def _revisions(self, core: Core, clean: bool) -> object:
        plans = [(plan, plan.sealed, plan.state) for plan in core.usage.follower.plans]
        marks = self._flags[Flag.MUTATED], self._damaged, clean
        return core.tree.revision, core.space.revision, plans, marks

    def _save(self, core: Core, clean: bool) -> bool:
        """False if a `clean` one was not written, as making room evicted blocks that it lists."""
        state, tables, space = self._state, self._tables, core.space
        folder.claim(state.config.cache_path)
        if self._damaged:
            self._metadata.discard()
            self._hashes, self._damaged = {}, False
        listings = dict(core.listings.unsaved)
        with core.usage.lock, tables.lock:
            revision = space.revision
            plans = [plan for plan in core.usage.follower.plans if plan.sealed]
            arrays = {n: c[: tables.counts[k]] for n, (c, k) in tables.lasting_columns().items()}
            arrays.update((f"plan-{plan.number}", plan.files) for plan in plans)
            values, hashes = snapshot.changed_pages(arrays, self._hashes)
            manifest = {
                "format": FORMAT,
                "label": dataclasses.asdict(state.label),
                "counts": list(tables.counts),
                "pages": hashes,
                "plans": [_describe(plan) for plan in plans],
                "clean": clean,
                "mutated": bool(self._flags[Flag.MUTATED]),
            }
        values.update(listings)
        values[snapshot.MANIFEST_KEY] = json.dumps(manifest).encode()
        for key, value in values.items():
            values[key] = value and seal(key, value, self._compressor)
        size = sum(len(value) + 4096 for value in values.values() if value)
        try:
            with space.lock:
                space.measure()
                fits = self._metadata.used_bytes + size < space.limit_bytes * _MOST_SPACE_SHARE
                if not fits and self._hashes:
                    self._metadata.discard()  # an old copy could contradict our own writes
                    self._hashes = {}
                if not fits or not space.make_room(size):
                    raise no_room()
                if clean and space.revision != revision:
                    listings = {}
                    return False
                space.reserved_bytes = size
            self._metadata.commit(values)
        except BaseException:
            # A listing can be read again, but one that is outdated must still be deleted.
            listings = {key: value for key, value in listings.items() if value or not self._hashes}
            raise
        finally:
            space.reserved_bytes = 0
            core.listings.saved(listings)
        self._hashes = hashes
        if read_label(state.config.cache_path) != state.label:
            write_label(state.config.cache_path, state.label)
        return True

    def _read(self, with_tables: bool) -> tuple[dict[str, Any] | None, list[Plan]]:
        manifest = snapshot.read_manifest(self._metadata)
        if not manifest:
            return None, []
        self._require_own(manifest)
        self._hashes = manifest["pages"]
        if with_tables:
            self._load_tables(manifest)
        return manifest, [self._load_plan(fields) for fields in manifest["plans"]]

    def _read_as_successor(self) -> tuple[dict[str, Any] | None, list[Plan]]:
        """The shortage that ended a keeper may outlast it. Misses wait meanwhile, so not long."""
        deadline = time.monotonic() + _SHORTAGE_PATIENCE_S
        while True:
            try:
                return self._read(with_tables=False)
            except OSError as error:
                if not is_shortage(error) or time.monotonic() > deadline:
                    raise
            time.sleep(_SHORTAGE_POLL_S)

    def _require_own(self, manifest: dict[str, Any]) -> None:
        """A file that was copied in from another cache has good checksums, too."""
        label, saved = self._state.label, manifest["label"]
        if manifest["format"] > FORMAT or saved["origin"] != label.origin:
            raise DamagedError
        if saved["block_bytes"] != label.block_bytes:
            raise DamagedError

    def _misleads(self, manifest: dict[str, Any]) -> bool:
        """Writes came after the checkpoint, or its mount saw symlinks the other way."""
        lost_writes = manifest["mutated"] and not manifest["clean"]
        follows = self._state.config.follow_symlinks
        return lost_writes or manifest["label"]["follow_symlinks"] != follows

    def _load_tables(self, manifest: dict[str, Any]) -> None:
        tables = self._tables
        for name, (column, kind) in tables.lasting_columns().items():
            tables.counts[kind] = rows = manifest["counts"][kind]
            snapshot.load_array(self._metadata, name, self._hashes, column[:rows])

    def _load_plan(self, fields: dict[str, Any]) -> Plan:
        plan = Plan(fields["number"], fields["name"], fields["group"], fields["uid"])
        files = np.zeros(fields["files"], np.uint32)
        snapshot.load_array(self._metadata, f"plan-{plan.number}", self._hashes, files)
        plan.extend(files)
        plan.rewind(fields["position"])
        plan.state = WAITING if fields["state"] == FOLLOWING else fields["state"]
        plan.sealed = plan.paused = True
        return plan

    def _begin_mount(self, plans: list[Plan], unsure: bool) -> None:
        """No file is open now, and the kernel knows no node."""
        tables = self._tables
        flags = tables.used(tables.node_flags, NODES)
        flags[flags & DIRTY != 0] |= RETIRED
        flags &= ~np.uint8(HELD)
        if unsure:
            flags |= UNSURE
        if compact(tables, [plan.files for plan in plans]):
            self._damaged = True  # not so, but every page differs, and a new file is smaller
        if self._state.config.ttl_s == math.inf:
            nodes = tables.used(tables.entry_node, ENTRIES)
            trusted = (nodes != 0) & (np.asarray(tables.node_flags)[nodes] & UNSURE == 0)
            trusted[ROOT] &= tables.attrs(ROOT).nlink != 0
            tables.used(tables.fresh_until, ENTRIES)[trusted] = math.inf

    def _note_damage(self) -> None:
        if not self._damaged:
            self._state.board.count(Count.CHECKSUM_ERRORS)
            log.warning("the cache's metadata is damaged or gone, and will be written anew")
        self._damaged = True

    def _note_entered(self, inside: bool) -> None:
        self._flags[Flag.IN_METADATA] = inside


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
