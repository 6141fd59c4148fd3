"""Reads from an object store's mount, where a descriptor is one download.

Such a mount starts the download again at each read that does not follow the last. So reads of one
stretch of a file take turns on one descriptor, in order, and another stretch gets another
descriptor. Any thread may call.
"""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field

from cachefs.channel import mount_of
from cachefs.errors import changed_at_origin
from cachefs.origin.descriptor import Descriptor

# The kernel cuts a longer direct read into requests that it sends at once, and which race.
REQUEST_BYTES = 120 << 10

_BY_NAME = {"fuse.rclone", "fuse.goofys"}  # the others ask for the version that was opened
_OBJECT_STORES = {*_BY_NAME, "fuse.gcsfuse", "mountpoint-s3"}
_MOST_PER_FILE = 16
_NEAR_BYTES = 2 << 20  # a read this far ahead may only have overtaken another
_PATIENCE_S = 0.02  # for that other one
_STREAM_BYTES = 1 << 20


def is_object_store(fd: int) -> bool:
    mount = mount_of(fd)
    return bool(mount and _OBJECT_STORES & {mount.filesystem, mount.source})


def downloads_by_name(fd: int) -> bool:
    """Whether an open file's next download is of whatever has its name by then."""
    mount = mount_of(fd)
    return bool(mount and mount.filesystem in _BY_NAME)


@dataclass
class _Download:
    file: Descriptor | None = None  # None: the one that its reads came with
    began: int = 0
    position: int = 0
    queue: list[tuple[int, int]] = field(default_factory=list)  # reads, as a start and a stop
    is_busy: bool = False
    changed: threading.Condition = field(default_factory=threading.Condition)

    def leads_to(self, start: int) -> bool:
        reach = max([self.position, *(stop for _, stop in self.queue)])
        return self.position <= start <= reach + _NEAR_BYTES

    def wait_for_turn(self, read: tuple[int, int]) -> None:
        def is_next() -> bool:
            return not self.is_busy and min(self.queue) == read

        def has_no_gap() -> bool:
            return not 0 < read[0] - self.position <= _NEAR_BYTES

        while self.changed.wait_for(is_next) and not has_no_gap():
            if not self.changed.wait_for(lambda: has_no_gap() or not is_next(), _PATIENCE_S):
                return


class Downloads:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._of = weakref.WeakKeyDictionary[Descriptor, list[_Download]]()

    @contextlib.contextmanager
    def turn(self, file: Descriptor, start: int, stop: int) -> Iterator[Descriptor]:
        """The descriptor of `file` on which to read these bytes, when it is time to.

        ESTALE afterwards, if they may be another file's.
        """
        read = start, stop
        with self._lock:
            downloads = self._of.setdefault(file, [])
            download = _choose(downloads, start)
            is_new = download is None
            if download is None:
                download = _Download(began=start, position=start)
                needs_descriptor = bool(downloads)
            else:
                needs_descriptor = False
                downloads.remove(download)
            downloads.append(download)
            with download.changed:
                download.queue.append(read)
                download.is_busy |= needs_descriptor
                download.changed.notify_all()
        if not needs_descriptor:
            with download.changed:
                download.wait_for_turn(read)
                download.is_busy = True
        try:
            if needs_descriptor:
                with contextlib.suppress(OSError):
                    download.file = Descriptor(os.open(file.path, os.O_RDONLY))
            sample = file.sample if is_new or download.position != start else None
            yield download.file or file
            if sample:
                _require_same_bytes(file, *sample)
        finally:
            with download.changed:
                download.began = download.began if download.position == start else start
                download.position, download.is_busy = stop, False
                download.queue.remove(read)
                download.changed.notify_all()


def _require_same_bytes(file: Descriptor, offset: int, sample: bytes) -> None:
    """Its attributes prove nothing, as the mount goes on showing the old file's for a while."""
    with contextlib.suppress(FileNotFoundError), Descriptor(os.open(file.path, os.O_RDONLY)) as now:
        os.posix_fadvise(now.fd, 0, 0, os.POSIX_FADV_RANDOM)
        if os.pread(now.fd, len(sample), offset) != sample:
            raise changed_at_origin()


def _choose(downloads: list[_Download], start: int) -> _Download | None:
    """The one that is about to get there; else one that nobody will miss. Oldest use first."""
    if near := [each for each in downloads if each.leads_to(start)]:
        return max(near, key=lambda each: each.position)
    for each in downloads:
        if not each.queue and each.position - each.began < _STREAM_BYTES:
            return each
    return downloads[0] if len(downloads) >= _MOST_PER_FILE else None
