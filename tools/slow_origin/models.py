"""What a call costs. A model never sleeps: it says when the reply is due.

Network: every call takes one round trip, any number of them at once. With a bandwidth, file data
also queues for one link that all calls share.

Disk: a 7,200 rpm drive with one arm serves calls in the order of their arrival. Files lie end to
end in inode order, and the tree is taken to fill the platter, so that a small dataset seeks as a
large one would. Reading on from where the head is costs only the transfer. Metadata costs one seek
when first seen and nothing afterwards, since the host keeps it in memory.
"""

from __future__ import annotations

import math
import os
from dataclasses import dataclass

DISK_BYTES_PER_S = 150e6
SHORTEST_SEEK_S = 0.001
LONGEST_SEEK_S = 0.015
HALF_ROTATION_S = 0.5 * 60 / 7200
INODES_PER_READ = 512  # ext4 reads 32 blocks of its inode table at a time
SECTOR_BYTES = 4096


@dataclass
class Network:
    latency_s: float
    bytes_per_s: float | None
    _link_free_at: float = 0.0

    def due(self, now: float, data_bytes: int) -> float:
        if data_bytes and self.bytes_per_s:
            now = self._link_free_at = max(now, self._link_free_at) + data_bytes / self.bytes_per_s
        return now + self.latency_s


class Disk:
    def __init__(self, backing: str) -> None:
        self._backing = backing
        self._starts: dict[int, int] = {}
        self._end = 0
        self._head = 0
        self._free_at = 0.0
        self._seen: set[tuple[str, int]] = set()
        self._lay_out()

    def transfer(self, now: float, inode: int, offset: int, size: int, *, writing: bool) -> float:
        if inode not in self._starts and not writing:
            self._lay_out()  # somebody added files behind the mount
        start = self._starts.setdefault(inode, self._end) + offset
        self._end = max(self._end, start + size)
        cost_s = self._reach_s(start) + size / DISK_BYTES_PER_S
        self._head = start + size
        return self._queue(now, cost_s)

    def metadata(self, now: float, inode: int, *, listing: bool) -> float:
        block = ("folder", inode) if listing else ("table", inode // INODES_PER_READ)
        if block in self._seen:
            return now
        self._seen.add(block)
        return self._queue(now, _seek_s(1 / 3))  # the mean distance between two random places

    def _reach_s(self, start: int) -> float:
        gap = start - self._head
        seek_s = _seek_s(abs(gap) / max(self._end, 1))
        # A short gap ahead passes under the head sooner than the arm could move.
        return min(gap / DISK_BYTES_PER_S, seek_s) if gap >= 0 else seek_s

    def _queue(self, now: float, cost_s: float) -> float:
        self._free_at = max(now, self._free_at) + cost_s
        return self._free_at

    def _lay_out(self) -> None:
        sizes = {}
        for folder, _, names in os.walk(self._backing):
            for name in names:
                try:
                    st = os.lstat(os.path.join(folder, name))
                except OSError:
                    continue
                sizes[st.st_ino] = st.st_size
        self._end = 0
        for inode in sorted(sizes):
            self._starts[inode] = self._end
            self._end += -(-sizes[inode] // SECTOR_BYTES) * SECTOR_BYTES


def _seek_s(share_of_platter: float) -> float:
    travel_s = (LONGEST_SEEK_S - SHORTEST_SEEK_S) * math.sqrt(share_of_platter)
    return SHORTEST_SEEK_S + travel_s + HALF_ROTATION_S
