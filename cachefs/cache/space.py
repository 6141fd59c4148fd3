"""The cache folder's disk space: what it may use, and getting under that *before* each write.

Owns the segments and the blocks' places in the tables. `lock` serialises work on the files.
`discard` alone does not need it, and leaves the disk work to the next `reclaim`.
"""

from __future__ import annotations

import contextlib
import errno
import os
import threading
from collections import Counter

import numpy as np

from cachefs.cache.usage import Usage
from cachefs.state.columns import BLOCKS, Count, Flag
from cachefs.state.mount import MountState
from cachefs.store.disk import spare_bytes
from cachefs.store.environment import is_shortage
from cachefs.store.folder import claim
from cachefs.store.segments import (
    KEY,
    SEGMENT_NAME,
    Segments,
    disk_bytes,
    empty_deleted_segments,
    segment_path,
)

_SEGMENTS_PER_CACHE = 64  # eviction, too, goes in steps of this share, as each ranks every block
_SEGMENT_BYTES = (1 << 20, 256 << 20)
_SLACK_SHARE = 0.025  # kept out of plans' reach, so that a step of eviction spares what they need
_TOLERATED_WASTE_BYTES = 128 << 10  # LMDB's own pages in a segment
_MOVE_BYTES = 8 << 20


def no_room() -> OSError:
    return OSError(
        errno.ENOSPC,
        "it has no room; free some of its disk, unpin files, or see --size and --min-free",
    )


class Space:
    def __init__(self, state: MountState, usage: Usage) -> None:
        self._tables, self._board, self._config = state.tables, state.board, state.config
        self._editor, self._usage = state.editor, usage
        self._folder = state.config.cache_path
        self._segments = Segments(self._folder, self._next_segment)
        self._live: Counter[int] = Counter()  # bytes, by segment
        self._dead: list[np.ndarray] = []  # rows of (segment, offset, length) to punch
        self._other_bytes = 0  # metadata, label and log
        self.lock = threading.RLock()
        self.reserved_bytes = 0  # for a checkpoint under way
        self.limit_bytes = 0

    @property
    def used_bytes(self) -> int:
        # Some filesystems count a file's blocks late (ZFS) or never (ramfs).
        return max(self._segments.used_bytes, self.live_bytes) + self._other_bytes

    @property
    def live_bytes(self) -> int:
        return sum(list(self._live.values()))

    @property
    def capacity_bytes(self) -> int:
        """What blocks may count on."""
        overhead = min(self._segments.used_bytes - self.live_bytes, self.limit_bytes // 8)
        room = self.limit_bytes * (1 - _SLACK_SHARE) - self._other_bytes - max(overhead, 0)
        return max(0, int(room))

    @property
    def step_bytes(self) -> int:
        return self.limit_bytes // _SEGMENTS_PER_CACHE

    def adopt(self, after_crash: bool) -> None:
        """Take over whatever is on the disk, when a keeper starts."""
        tables = self._tables
        with self.lock:
            rows = self._tables.stored_rows()
            self._count(rows, 1)
            self._note_segment_numbers()
            self.audit()
            # Evictions since the last checkpoint left holes where the tables expect blocks.
            for segment, rows in (
                self._by_segment(self._tables.stored_rows()) if after_crash else ()
            ):
                extent = self._segments.files[segment]
                if extent.on_disk < extent.length:
                    starts, stops = self._segments.holes(segment)
                    offsets = np.asarray(tables.block_offset)[rows]
                    hole = np.searchsorted(starts, offsets, "right") - 1
                    self.discard(rows[offsets < np.append(stops, 0)[hole]])

    def audit(self) -> None:
        """Forget the blocks whose files were deleted or cut behind our back."""
        tables = self._tables
        with self.lock:
            before = dict(self._segments.files)
            claim(self._folder)
            self._segments.survey()
            self._note_segment_numbers()
            self.measure()
            files = self._segments.files
            if before.keys() - files.keys():
                for pid in self._board.pids:
                    empty_deleted_segments(self._folder, pid)
            for segment in list(self._live):
                length = files[segment].length if segment in files else 0
                if not length or segment not in before or length < before[segment].length:
                    break
            else:
                return
            for segment, rows in self._by_segment(self._tables.stored_rows()):
                ends = np.asarray(tables.block_offset)[rows] + np.asarray(tables.block_length)[rows]
                lost = rows[ends > (files[segment].length if segment in files else 0)]
                self._board.count(Count.CHECKSUM_ERRORS, len(lost))
                self.discard(lost)

    def measure(self) -> None:
        """Work out the limit afresh, as others use the same disk."""
        config, folder, other_bytes = self._config, self._folder, 0
        with contextlib.suppress(OSError), os.scandir(folder) as listing:
            other_bytes = os.stat(folder).st_blocks * 512
            for item in listing:
                if not SEGMENT_NAME.fullmatch(item.name):
                    other_bytes += item.stat(follow_symlinks=False).st_blocks * 512
        self._other_bytes = other_bytes
        spare = spare_bytes(folder, config.min_free_bytes, config.min_free_share)
        room = max(0, self.used_bytes + spare)
        self.limit_bytes = room if config.size_bytes is None else min(room, config.size_bytes)

    def make_room(self, incoming_bytes: int) -> bool:
        """Evict until `incoming_bytes` more would fit. False if they cannot."""
        with self.lock:
            while True:
                self.reclaim()
                over = self.used_bytes + self.reserved_bytes - self.limit_bytes
                if over + incoming_bytes <= 0:
                    return True
                if self._rewrite_worst(0.3):
                    continue
                wanted = max(over + incoming_bytes, self.step_bytes)
                victims = self._usage.victims(self.capacity_bytes, wanted, pins_too=False)
                if not len(victims) and self.used_bytes > self.limit_bytes:
                    victims = self._usage.victims(self.capacity_bytes, over, pins_too=True)
                if not len(victims):
                    return False
                self._board.count(Count.EVICTED_BYTES, self.discard(victims))

    def store(self, blocks: list[tuple[int, int, bytes]]) -> list[int]:
        """Commit (row, stamp, record)s, for which room was made. Returns the rows now stored."""
        tables = self._tables
        with self.lock:
            keyed = [
                (KEY.pack(stamp, max(0, row - tables.node_data[tables.block_node[row]])), record)
                for row, stamp, record in blocks
            ]
            segment_bytes = min(max(self.step_bytes, _SEGMENT_BYTES[0]), _SEGMENT_BYTES[1])
            segment, offsets = self._segments.append(keyed, segment_bytes)
            placed, outdated = {}, []
            with tables.lock:
                self.discard(np.array([b[0] for b in blocks if self._is_current(*b[:2])], int))
                for (row, stamp, record), offset in zip(blocks, offsets, strict=True):
                    if self._is_current(row, stamp):
                        placed[row] = row, offset, len(record)
                    else:
                        outdated.append((segment, offset, len(record)))
                if outdated:
                    self._dead.append(np.array(outdated))
                self._editor.place(segment, placed.values())
                self._count(np.array(list(placed), int), 1)
            return list(placed)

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
        """Give discarded blocks' space back to the disk."""
        with self.lock:
            claim(self._folder)
            with self._tables.lock:
                dead, self._dead = self._dead, []
            for segment in list(self._segments.files):
                if segment not in self._live:
                    self._segments.delete(segment)
            if dead:
                places = np.concatenate(dead)
                for segment in set(places[:, 0].tolist()) & set(self._segments.files):
                    self._segments.punch(segment, *places[places[:, 0] == segment, 1:].T)

    def tidy(self) -> None:
        """Rewrite segments that are mostly waste or holes, so that their number stays bounded."""
        with self.lock:
            self.reclaim()
            self._rewrite_worst(0.5)
            for segment, extent in list(self._segments.files.items()):
                if segment != self._segments.open_number and 8 * extent.on_disk < extent.length:
                    self._rewrite(segment)

    def close(self) -> None:
        with self.lock:
            self._segments.seal()

    def _rewrite_worst(self, waste_share: float) -> bool:
        """Where holes cannot be punched, this is the only way that space comes back."""
        waste = {
            segment: (extent.on_disk - self._live[segment] - _TOLERATED_WASTE_BYTES)
            / extent.on_disk
            for segment, extent in self._segments.files.items()
            if extent.on_disk and segment != self._segments.open_number  # XFS allocates ahead
        }
        worst = max(waste, key=waste.__getitem__, default=0)
        if worst and waste[worst] > waste_share:
            self._rewrite(worst)
            return True
        return False

    def _rewrite(self, segment: int) -> None:
        tables, batch, batch_bytes = self._tables, [], 0
        rows = np.flatnonzero(tables.used(tables.block_segment, BLOCKS) == segment)
        try:
            with open(segment_path(self._folder, segment), "rb", 0) as file:
                for row in rows.tolist():
                    with tables.lock:
                        stamp = tables.node_stamp[tables.block_node[row]]
                        place = tables.block_length[row], tables.block_offset[row]
                        unmoved = tables.block_segment[row] == segment
                    if unmoved:
                        batch.append((row, stamp, os.pread(file.fileno(), *place)))
                        batch_bytes += place[0]
                    if batch and (batch_bytes > _MOVE_BYTES or row == rows[-1]):
                        self.store(batch)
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

    def _is_current(self, row: int, stamp: int) -> bool:
        return self._tables.node_stamp[self._tables.block_node[row]] == stamp

    def _by_segment(self, rows: np.ndarray) -> list[tuple[int, np.ndarray]]:
        segments = np.asarray(self._tables.block_segment)[rows]
        order = np.argsort(segments, kind="stable")
        numbers, starts = np.unique(segments[order], return_index=True)
        return list(zip(numbers.tolist(), np.split(rows[order], starts[1:]), strict=False))

    def _count(self, rows: np.ndarray, sign: int) -> int:
        total, lengths = 0, np.asarray(self._tables.block_length)
        for segment, members in self._by_segment(rows):
            size = int(np.sum(disk_bytes(lengths[members].astype(np.int64))))
            total += size
            self._live[segment] += sign * size
            if self._live[segment] <= 0:
                del self._live[segment]
        return total

    def _note_segment_numbers(self) -> None:
        """A number must not recur while a block, a file or a reader's descriptor may bear it."""
        flags = self._board.flags
        flags[Flag.LAST_SEGMENT] = max(
            [flags[Flag.LAST_SEGMENT], *self._segments.files, *self._live]
        )

    def _next_segment(self) -> int:
        self._board.flags[Flag.LAST_SEGMENT] += 1
        return self._board.flags[Flag.LAST_SEGMENT]
