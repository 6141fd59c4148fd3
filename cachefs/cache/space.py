"""The cache's disk space: what it may use, and getting under that *before* each write.

Owns the segments and the blocks' places in the tables. `lock` serialises work on the files.
`discard` alone does not need it, and leaves the disk work to the next `reclaim`.

What to evict is decided for all disks together. One that is over its own limit while others have
room hands them whole segments.
"""

from __future__ import annotations

import contextlib
import errno
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cachefs.cache.disks import Disk
from cachefs.cache.usage import Usage
from cachefs.state.columns import BLOCKS, Count, Flag
from cachefs.state.mount import MountState
from cachefs.store.environment import STORE_ERRORS, is_shortage
from cachefs.store.folder import claim
from cachefs.store.label import ensure_label
from cachefs.store.segments import KEY, disk_bytes, empty_deleted_segments, segment_path

MOST_PINNED_SHARE = 0.9  # the rest lets other files pass through
_STEPS_PER_CACHE = 64  # eviction goes in steps of this share, as each ranks every block
_SLACK_SHARE = 0.025  # kept out of plans' reach, so that a step of eviction spares what they need
_TOLERATED_WASTE_BYTES = 128 << 10  # LMDB's own pages in a segment
_MOVE_BYTES = 8 << 20


class Record(NamedTuple):
    row: int
    stamp: int
    span: range  # of the file's bytes
    value: bytes


def no_room() -> OSError:
    return OSError(
        errno.ENOSPC,
        "it has no room; free some of its disk, unpin files, or see --size and --min-free",
    )


class Space:
    def __init__(self, state: MountState, usage: Usage) -> None:
        self._tables, self._board, self._config = state.tables, state.board, state.config
        self._editor, self._usage = state.editor, usage
        self._label, self._health = state.label, state.health
        size_bytes = self._board.flags[Flag.RESIZED_TO] or self._config.size_bytes
        self._main = Disk(self._config.cache_path, size_bytes, self._next_segment)
        extras = (Disk(*extra, self._next_segment) for extra in self._config.extra_caches)
        self.disks = [self._main, *extras]
        self._dead: list[np.ndarray] = []  # rows of (segment, offset, length) to punch
        self._measured_at = 0.0
        self.lock = threading.RLock()
        self.reserved_bytes = 0  # for a checkpoint under way

    @property
    def limit_bytes(self) -> int:
        return sum(disk.limit_bytes for disk in self.disks)

    @property
    def used_bytes(self) -> int:
        return sum(disk.used_bytes for disk in self.disks)

    @property
    def live_bytes(self) -> int:
        return sum(disk.live_bytes for disk in self.disks)

    @property
    def capacity_bytes(self) -> int:
        """What blocks may count on."""
        room = sum(disk.content_limit_bytes for disk in self.disks)
        return max(0, int(room - self.limit_bytes * _SLACK_SHARE))

    @property
    def step_bytes(self) -> int:
        return self.limit_bytes // _STEPS_PER_CACHE

    def adopt(self, after_crash: bool, disks_left_out: bool) -> None:
        """Take over whatever is on the disks, when a keeper starts."""
        tables = self._tables
        with self.lock:
            for rows in self._stored_batches():
                self._count(rows, 1)
            self._note_segment_numbers()
            self.audit(losses_are_errors=not disks_left_out)
            # Evictions since the last checkpoint left holes where the tables expect blocks.
            for segment, rows in self._by_segment(tables.stored_rows()) if after_crash else ():
                disk = self._disk_of(segment)
                extent = disk.segments.files[segment]
                if extent.on_disk < extent.length:
                    with self._working_on(disk):
                        starts, stops = disk.segments.holes(segment)
                        offsets = np.asarray(tables.block_offset)[rows]
                        hole = np.searchsorted(starts, offsets, "right") - 1
                        self.discard(rows[offsets < np.append(stops, 0)[hole]])

    def audit(self, losses_are_errors: bool = True) -> None:
        """Forget the blocks whose files were deleted or cut behind our back."""
        tables = self._tables
        with self.lock:
            before = self._lengths()
            for disk in self.disks:
                self._survey(disk)
            self._assign_segments()
            self._note_segment_numbers()
            self.measure()
            lengths = self._lengths()
            live = [segment for disk in self.disks for segment in list(disk.live)]
            if all(0 < before.get(segment, 0) <= lengths.get(segment, 0) for segment in live):
                return
            by_number = np.zeros(self._board.flags[Flag.LAST_SEGMENT] + 1, np.int64)
            by_number[list(lengths)] = list(lengths.values())
            for batch in tables.batches(BLOCKS):
                segments = np.asarray(tables.block_segment)[batch]
                ends = (
                    np.asarray(tables.block_offset)[batch] + np.asarray(tables.block_length)[batch]
                )
                lost = batch.start + np.flatnonzero(
                    (ends > by_number.take(segments)) & (segments != 0)
                )
                self._board.count(Count.CHECKSUM_ERRORS, len(lost) * losses_are_errors)
                self.discard(lost)

    def measure(self, unless_within_s: float = 0.0) -> None:
        """Work out the limits afresh, as others use the same disks."""
        if time.monotonic() - self._measured_at < unless_within_s:
            return
        promised: Counter[int] = Counter()
        for disk in self.disks:
            with self._working_on(disk):
                disk.measure(self._config, promised)
        self._measured_at = time.monotonic()

    def resize(self, size_bytes: int) -> None:
        """Of the cache folder, until the unmount."""
        with self.lock:
            self._main.size_bytes = self._board.flags[Flag.RESIZED_TO] = size_bytes
            self.measure()
            self.make_room(0)

    def make_room(self, metadata_bytes: int, content_bytes: int = 0) -> bool:
        """Evict until this much more would fit. False if it cannot."""
        with self.lock:
            while True:
                self.reclaim()
                room = self._room()
                if self._main in room:
                    room[self._main] -= metadata_bytes
                overfull = next((disk for disk in room if room[disk] < 0 and disk.live), None)
                if not overfull and metadata_bytes:
                    return room.get(self._main, 0) >= 0
                if not overfull and max(room.values()) >= content_bytes:
                    return True
                if self._rewrite_worst(0.3) or (overfull and self._relieve(overfull, room)):
                    continue
                victims = self._victims(content_bytes - sum(room.values()), overfull)
                if not len(victims):
                    return False
                self._board.count(Count.EVICTED_BYTES, self.discard(victims))

    def store(self, records: list[Record], moved_from: int = 0) -> list[int]:
        """Commit records for which room was made. Returns the rows that are now stored."""
        tables = self._tables

        def is_current(record: Record) -> bool:
            is_its_version = tables.node_stamp[tables.block_node[record.row]] == record.stamp
            return is_its_version and tables.block_segment[record.row] == moved_from

        with self.lock:
            segment, offsets = self._append(
                records, self._disk_of(moved_from) if moved_from else None
            )
            if not segment:
                return []
            placed, outdated = [], []
            with tables.lock:
                for record, offset in zip(records, offsets, strict=True):
                    if is_current(record):
                        placed.append((record.row, record.span, offset, len(record.value)))
                    else:
                        outdated.append((segment, offset, len(record.value)))
                if outdated:
                    self._dead.append(np.array(outdated))
                rows = np.array([row for row, *_ in placed], int)
                self.discard(rows)
                self._editor.place(segment, placed)
                self._count(rows, 1)
            return rows.tolist()

    def discard(self, rows: np.ndarray) -> int:
        """Forget these blocks, if they are stored. Returns the bytes that will be freed."""
        tables = self._tables
        with tables.lock:
            rows = rows[np.asarray(tables.block_segment)[rows] != 0]
            if not len(rows):
                return 0
            columns = (tables.block_segment, tables.block_offset, tables.block_length)
            self._dead.append(np.stack([np.asarray(column)[rows] for column in columns], 1))
            freed = self._count(rows, -1)
            self._editor.unplace(rows)
            return freed

    def reclaim(self) -> None:
        """Give discarded blocks' space back to the disks."""
        with self.lock:
            with self._tables.lock:
                dead, self._dead = self._dead, []
            places = np.concatenate([np.zeros((0, 3), int), *dead])
            for disk in self.disks:
                with self._working_on(disk):
                    claim(disk.folder)
                    for segment in disk.segments.files.keys() - set(disk.live):
                        disk.segments.delete(segment)
                    for segment in disk.segments.files.keys() & set(places[:, 0].tolist()):
                        disk.segments.punch(segment, *places[places[:, 0] == segment, 1:].T)

    def tidy(self) -> None:
        """Rewrite segments that are mostly waste or holes, so that their number stays bounded."""
        with self.lock:
            self.reclaim()
            self._rewrite_worst(0.5)
            for disk in self._room():
                for segment, extent in list(disk.segments.files.items()):
                    if segment != disk.segments.open_number and 8 * extent.on_disk < extent.length:
                        self._rewrite(disk, segment)

    @contextlib.contextmanager
    def _working_on(self, disk: Disk) -> Iterator[None]:
        """A disk's failure is the cache's only if no other disk is left."""
        try:
            yield
        except STORE_ERRORS as error:
            if is_shortage(error) or all(d.is_resting for d in self.disks if d is not disk):
                raise
            disk.note_failure(error)
            self._board.count(Count.STORE_ERRORS)
            self._health.warn(
                disk.folder, f"cannot write to {disk.folder} ({disk.error}); the other disks go on"
            )

    def _room(self) -> dict[Disk, int]:
        """Of each disk that works. Negative if it is over its limit."""
        return {
            disk: disk.limit_bytes - disk.used_bytes - self.reserved_bytes * (disk is self._main)
            for disk in self.disks
            if not disk.is_resting
        }

    def _append(self, records: list[Record], source: Disk | None) -> tuple[int, list[int]]:
        """To the least full disk that has room, so that all of them share the reading."""
        keyed = [(KEY.pack(r.stamp, r.span.start), r.value) for r in records]
        room, size = self._room(), sum(len(record.value) for record in records)
        fitting = [disk for disk in room if room[disk] >= size]
        fitting.sort(key=lambda disk: (disk is source, disk.used_bytes / max(disk.limit_bytes, 1)))
        for disk in fitting or [source or max(room, key=room.__getitem__)]:
            with self._working_on(disk):
                if disk is not self._main and not disk.segments.open_number:
                    ensure_label(disk.folder, self._label)
                place = disk.segments.append(keyed, disk.segment_bytes)
                disk.error = None
                self._health.clear(disk.folder)
                return place
        return 0, []

    def _victims(self, wanted_bytes: int, overfull: Disk | None) -> np.ndarray:
        """Pins go only for a limit that has shrunk, not to let something else in."""
        tables, usage, capacity_bytes = self._tables, self._usage, self.capacity_bytes
        victims = usage.victims(capacity_bytes, max(wanted_bytes, self.step_bytes), pins_too=False)
        if len(victims) or not overfull or overfull.used_bytes <= overfull.limit_bytes:
            return victims
        if self.used_bytes > self.limit_bytes:
            return usage.victims(capacity_bytes, self.used_bytes - self.limit_bytes, pins_too=True)
        return np.flatnonzero(tables.used(tables.block_segment, BLOCKS) == overfull.smallest)

    def _relieve(self, disk: Disk, room: dict[Disk, int]) -> bool:
        """Move one of its segments to another disk, if any has room."""
        segment = disk.smallest
        if not segment or max(room.values()) < disk.live[segment] + _TOLERATED_WASTE_BYTES:
            return False
        disk.segments.seal()
        self._rewrite(disk, segment)
        return True

    def _rewrite_worst(self, waste_share: float) -> bool:
        """Where holes cannot be punched, this is the only way that space comes back."""
        waste = {
            (disk, segment): 1 - (disk.live[segment] + _TOLERATED_WASTE_BYTES) / extent.on_disk
            for disk in self._room()
            for segment, extent in disk.segments.files.items()
            if extent.on_disk and segment != disk.segments.open_number  # XFS allocates ahead
        }
        worst = max(waste, key=waste.__getitem__, default=None)
        if worst and waste[worst] > waste_share:
            self._rewrite(*worst)
            return True
        return False

    def _rewrite(self, disk: Disk, segment: int) -> None:
        tables, batch, batch_bytes = self._tables, [], 0
        rows = np.flatnonzero(tables.used(tables.block_segment, BLOCKS) == segment)
        try:
            with open(segment_path(disk.folder, segment), "rb", 0) as file:
                for row in rows.tolist():
                    with tables.lock:
                        stamp, span = tables.node_stamp[tables.block_node[row]], tables.span(row)
                        found, offset, length = tables.place(row)
                    if found == segment:
                        value = os.pread(file.fileno(), length, offset)
                        batch.append(Record(row, stamp, span, value))
                        batch_bytes += length
                    if batch and (batch_bytes > _MOVE_BYTES or row == rows[-1]):
                        self.store(batch, moved_from=segment)
                        batch, batch_bytes = [], 0
        except FileNotFoundError:
            pass  # a clean-up job came first
        except OSError as error:
            if is_shortage(error):
                rows = rows[:0]  # they can be moved another time
            raise
        finally:  # what could not be moved is lost, but the space is not
            self.discard(rows[np.asarray(tables.block_segment)[rows] == segment])
            self.reclaim()

    def _survey(self, disk: Disk) -> None:
        before = set(disk.segments.files)
        with self._working_on(disk):
            claim(disk.folder)
            disk.segments.survey()
        if before - disk.segments.files.keys():
            for pid in self._board.pids:
                empty_deleted_segments(disk.folder, pid)

    def _assign_segments(self) -> None:
        """A disk that was away may come back with numbers that have been given out again."""
        found = [(e.changed_ns, n, d) for d in self.disks for n, e in d.segments.files.items()]
        homes: dict[int, Disk] = {}
        for _, segment, disk in sorted(found, key=lambda each: -each[0]):
            if homes.setdefault(segment, disk) is not disk:
                with self._working_on(disk):
                    disk.segments.delete(segment)
                disk.segments.files.pop(segment, None)
        with self._tables.lock:
            for disk in self.disks:
                for segment in [n for n in disk.live if homes.get(n, disk) is not disk]:
                    homes[segment].live[segment] = disk.live.pop(segment)

    def _lengths(self) -> dict[int, int]:
        return {n: e.length for disk in self.disks for n, e in disk.segments.files.items()}

    def _disk_of(self, segment: int) -> Disk:
        counting = (disk for disk in self.disks if segment in disk.live)
        holding = (disk for disk in self.disks if segment in disk.segments.files)
        return next(counting, None) or next(holding, self._main)

    def _stored_batches(self) -> Iterator[np.ndarray]:
        segments = np.asarray(self._tables.block_segment)
        for batch in self._tables.batches(BLOCKS):
            if len(rows := np.flatnonzero(segments[batch] != 0)):
                yield batch.start + rows

    def _by_segment(self, rows: np.ndarray) -> list[tuple[int, np.ndarray]]:
        segments = np.asarray(self._tables.block_segment)[rows]
        order = np.argsort(segments, kind="stable")
        numbers, starts = np.unique(segments[order], return_index=True)
        return list(zip(numbers.tolist(), np.split(rows[order], starts[1:]), strict=False))

    def _count(self, rows: np.ndarray, sign: int) -> int:
        if not len(rows):
            return 0
        segments = np.asarray(self._tables.block_segment).take(rows)
        total, first = 0, int(segments.min())
        lengths = np.asarray(self._tables.block_length).take(rows)
        sizes = np.bincount(segments - first, disk_bytes(lengths))
        for segment in (first + np.flatnonzero(sizes)).tolist():
            size = int(sizes[segment - first])
            total += size
            live = self._disk_of(segment).live
            live[segment] += sign * size
            if live[segment] <= 0:
                del live[segment]
        self._usage.note_stored(sign * len(rows), sign * total)
        return total

    def _note_segment_numbers(self) -> None:
        """A number must not recur while a block, a file or a reader's descriptor may bear it."""
        flags, live = self._board.flags, [n for disk in self.disks for n in list(disk.live)]
        flags[Flag.LAST_SEGMENT] = max([flags[Flag.LAST_SEGMENT], *self._lengths(), *live])

    def _next_segment(self) -> int:
        self._board.flags[Flag.LAST_SEGMENT] += 1
        return self._board.flags[Flag.LAST_SEGMENT]
