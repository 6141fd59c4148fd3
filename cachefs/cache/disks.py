"""The folders that hold content, each on a disk of its own and within a limit of its own.

The first is the cache folder, which has the metadata too. Segments are numbered across all of
them, so a block's place need not name its disk. The caller serialises work on the files.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable

from cachefs.config import MountConfig
from cachefs.store.disk import nearest_existing, spare_bytes
from cachefs.store.segments import SEGMENT_NAME, Segments

_SEGMENTS_PER_DISK = 64
_SEGMENT_BYTES = (1 << 20, 256 << 20)
_REST_S = 2.0


class Disk:
    def __init__(self, folder: str, size_bytes: int | None, number: Callable[[], int]) -> None:
        self.folder, self.size_bytes = folder, size_bytes
        self.segments = Segments(folder, number)
        self.live: Counter[int] = Counter()  # bytes of stored blocks, by segment
        self.other_bytes = 0  # metadata, label and log
        self.limit_bytes = 0
        self.error: str | None = None  # until it has next taken a write
        self._rests_until = 0.0

    @property
    def live_bytes(self) -> int:
        return sum(list(self.live.values()))

    @property
    def used_bytes(self) -> int:
        # Some filesystems count a file's blocks late (ZFS) or never (ramfs).
        return max(self.segments.used_bytes, self.live_bytes) + self.other_bytes

    @property
    def content_limit_bytes(self) -> int:
        """The limit, less what goes to anything but blocks."""
        overhead = min(self.segments.used_bytes - self.live_bytes, self.limit_bytes // 8)
        return max(self.limit_bytes - self.other_bytes - max(overhead, 0), 0)

    @property
    def segment_bytes(self) -> int:
        least, most = _SEGMENT_BYTES
        return min(max(self.limit_bytes // _SEGMENTS_PER_DISK, least), most)

    @property
    def smallest(self) -> int:
        """The segment that holds least; 0 if none holds anything."""
        return min(list(self.live), key=self.live.__getitem__, default=0)

    @property
    def is_resting(self) -> bool:
        """It has just failed, and the others do the work for now."""
        return time.monotonic() < self._rests_until

    def note_failure(self, error: Exception) -> None:
        self.error = str(getattr(error, "strerror", None) or error)
        self._rests_until = time.monotonic() + _REST_S

    def measure(self, config: MountConfig, promised: Counter[int]) -> None:
        """Work out the limit afresh. `promised`: free space that others count on, by device."""
        other_bytes = 0
        with contextlib.suppress(OSError), os.scandir(self.folder) as listing:
            other_bytes = os.stat(self.folder).st_blocks * 512
            for item in listing:
                if not SEGMENT_NAME.fullmatch(item.name):
                    other_bytes += item.stat(follow_symlinks=False).st_blocks * 512
        self.other_bytes = other_bytes
        used_bytes, device = self.used_bytes, os.stat(nearest_existing(self.folder)).st_dev
        spare = spare_bytes(self.folder, config.min_free_bytes, config.min_free_share)
        room = max(0, used_bytes + spare - promised[device])
        room = min(room, used_bytes) if self.is_resting else room
        self.limit_bytes = room if self.size_bytes is None else min(room, self.size_bytes)
        promised[device] += self.limit_bytes - used_bytes
