"""The last checkpoint, in the metadata environment: loading it, and knowing if it is sound.

While mounted, memory is the authority and the environment a copy of it: one that is deleted,
damaged or unwritable is simply written again when it can be.
"""

from __future__ import annotations

import errno
import logging
import math
import time
from typing import Any

import numpy as np

from cachefs.plan.plan import FOLLOWING, WAITING, Plan
from cachefs.state.columns import ENTRIES, PROFILES, ROOT, Count, Flag
from cachefs.state.compact import compact
from cachefs.state.format_1 import load_format_1
from cachefs.state.mount import MountState
from cachefs.state.parallel import run_all
from cachefs.store import snapshot
from cachefs.store.environment import is_shortage
from cachefs.store.label import FORMAT
from cachefs.store.metadata import Metadata
from cachefs.store.record import DamagedError

log = logging.getLogger(__name__)

LISTING_PREFIX = b"listing/"

_SHORTAGE_PATIENCE_S, _SHORTAGE_POLL_S = 3.0, 0.1


class Saved:
    def __init__(self, state: MountState) -> None:
        self._state, self._editor, self._flags = state, state.editor, state.board.flags
        self.metadata = Metadata(state.config.cache_path, self._note_entered)
        self.hashes: snapshot.Hashes = {}
        self.is_damaged = False
        self.is_renumbered = False  # every page differs, so a new file would be smaller
        self.after_crash = False
        self.disks_left_out = False  # this mount lacks an --extra-cache of the last one

    def load(self) -> list[Plan]:
        """Ready the tables for a keeper, and return the plans."""
        editor, flags = self._editor, self._flags
        first = not flags[Flag.LOADED]
        plans: list[Plan] = []
        manifest = None
        if first:
            editor.reset()
        try:
            if flags[Flag.METADATA_CRASHED]:
                raise DamagedError
            manifest, plans = self._read(with_tables=True) if first else self._read_as_successor()
        except (DamagedError, OSError) as error:
            if first and is_shortage(error):
                raise  # better no mount than an emptied cache
            self.note_damage()
            if first:
                editor.reset()
        flags[Flag.METADATA_CRASHED] = 0
        if first:
            self.after_crash = manifest is not None and not manifest["clean"]
            earlier = manifest.get("extra_caches", ()) if manifest else ()
            self.disks_left_out = not set(earlier) <= set(self._state.config.content_folders)
            editor.forget_last_mount(unsure=manifest is not None and self._misleads(manifest))
            self.is_renumbered = compact(self._state.tables, editor, [plan.files for plan in plans])
            if self._state.config.ttl_s == math.inf:
                editor.trust_for_ever()
        if not first or (manifest and manifest["format"] != FORMAT):
            editor.note_all_changed()
        self.metadata.close()
        editor.reindex()
        return plans

    def listing(self, key: bytes) -> bytes | None:
        """Leaves the file open for the next, until the checkpoint thread's next step."""
        try:
            return None if self.is_damaged else self.metadata.get(key)
        except DamagedError:
            self.note_damage()
        except OSError:
            pass
        return None

    def listings(self) -> dict[bytes, bytes]:
        keys = (key for key in self.metadata.keys() if key.startswith(LISTING_PREFIX))  # noqa: SIM118
        return {key: self.metadata.get(key) or b"" for key in keys}

    def verify(self) -> None:
        try:
            for key in self.metadata.keys() if self.hashes else ():
                self.metadata.get(key)
            for name, hashes in self.hashes.items():
                snapshot.verify_array(self.metadata, name, hashes)
        except (DamagedError, OSError) as error:
            if is_shortage(error):
                raise
            self.note_damage()

    def discard(self) -> None:
        self.metadata.discard()
        self.hashes, self.is_damaged, self.is_renumbered = {}, False, False

    def note_damage(self) -> None:
        if not self.is_damaged:
            self._state.board.count(Count.CHECKSUM_ERRORS)
            log.warning("the cache's metadata is damaged or gone, and will be written anew")
        self.is_damaged = True

    def _read(self, with_tables: bool) -> tuple[dict[str, Any] | None, list[Plan]]:
        manifest = snapshot.read_manifest(self.metadata)
        if not manifest:
            return None, []
        self._require_own(manifest)
        self.hashes = manifest["pages"]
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
        def load(name: str, target: np.ndarray) -> None:
            snapshot.load_array(self.metadata, name, self.hashes, target)

        editor, columns, counts = self._editor, {}, [*manifest["counts"], 0]
        for name, (column, kind) in editor.lasting_columns().items():
            if (rows := counts[kind]) > len(column):
                raise OSError(errno.ENOMEM, "the cache has more files than there is memory for")
            editor.set_count(kind, rows)
            columns[name] = column[:rows]
        if manifest["format"] == 1:
            profiles = load_format_1(columns, load, self._state.label.block_bytes)
            editor.set_count(PROFILES, len(profiles))
            editor.lasting_columns()["profiles"][0][: len(profiles)] = profiles
        else:
            steps = [self.metadata.read_ahead]
            for name, column in sorted(columns.items()):  # as they lie in a new file
                steps += snapshot.loading_steps(self.metadata, name, self.hashes, column)
            run_all(steps)
        pins = columns["entry_pinned"]
        if manifest["format"] == 1 or not snapshot.is_zero(
            self.hashes["entry_pinned"], pins.nbytes
        ):
            editor.note_pins()

    def _load_plan(self, fields: dict[str, Any]) -> Plan:
        plan = Plan(fields["number"], fields["name"], fields["group"], fields["uid"])
        files = np.zeros(fields["files"], np.uint32)
        snapshot.load_array(self.metadata, f"plan-{plan.number}", self.hashes, files)
        # It is saved a moment after the tables, and a successor's may have shrunk since.
        files[files >= self._state.tables.counts[ENTRIES]] = ROOT
        spans = None
        if (name := f"parts-{plan.number}") in self.hashes:
            spans = np.zeros((len(files), 2), np.uint64)
            snapshot.load_array(self.metadata, name, self.hashes, spans)
        plan.extend(files, spans)
        plan.rewind(fields["position"])
        plan.state = WAITING if fields["state"] == FOLLOWING else fields["state"]
        plan.sealed = plan.paused = True
        return plan

    def _note_entered(self, inside: bool) -> None:
        self._flags[Flag.IN_METADATA] = inside
