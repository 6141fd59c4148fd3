"""Keeps readers safe although libfuse 2 gives all files that ever have one path one kernel inode.

The kernel cuts a read at that inode's size, or pads it with zeros up to there. So the size of a new
file must not be told while a reader of the old one may be in the middle of a read, and an open that
races with the telling of two sizes must not rely on the kernel's.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from cachefs.attrs import Attrs
from cachefs.errors import changed_at_origin
from cachefs.hits.hits import Found

_RACE_S = 0.25  # how long after its answer a thread may still be acting on it
_RENAME_S = 0.01  # how long after a rename libfuse may still take the path for the old file
_MOST_PATHS = 1 << 14


@dataclass(slots=True)
class _Inode:
    """Its nodes are known by their births, as a newer one may have a lower row, or the same."""

    newest: int = 0  # the node that the path was last found to lead to
    version: tuple[int, int] = (0, 0)  # the node and the size that were last told
    told: dict[int, float] = field(default_factory=dict)  # by thread: when it was told those
    rivals: dict[int, float] = field(default_factory=dict)  # the same, for earlier versions
    changed_at: tuple[float, float] = (0.0, 0.0)  # the last two times that the version did
    renamed_until: float = 0.0
    opens: dict[int, int] = field(default_factory=dict)  # by handle: the node
    used_at: dict[int, float] = field(default_factory=dict)  # by handle, if it uses the pages

    def take_over(self, earlier: _Inode) -> None:
        self.rivals = _recent(earlier.rivals | earlier.told)
        self.changed_at = earlier.changed_at[1], time.monotonic()


class SharedInodes:
    def __init__(self, birth_of: Callable[[int], int]) -> None:
        self._birth_of = birth_of
        self._changed = threading.Condition()
        self._by_path: dict[str, _Inode] = {}  # the least recently asked about first
        self._by_handle: dict[int, _Inode] = {}

    def tell(
        self, path: str, find: Callable[[], Found], is_ours: Callable[[int], bool], thread: int
    ) -> Found:
        """What `find` says is at the path, once the kernel may be told so.

        `is_ours` says of a node whether the kernel has made its last change, and so knows of it.
        """
        while True:
            with self._changed:
                while (wait_s := (inode := self._at(path)).renamed_until - time.monotonic()) > 0:
                    self._changed.wait(min(wait_s, _RENAME_S))
            row, attrs, _ = found = find()
            node = self._birth_of(row)
            with self._changed:
                if self._by_path.get(path) is not inode or inode.renamed_until > time.monotonic():
                    continue
                # An older node only comes back by a rename, not while it is open under this path.
                inode.newest = max(inode.newest, node) if node in inode.opens.values() else node
                while (wait_s := _others_busy_s(inode, node)) > 0:
                    self._changed.wait(wait_s)
                version = node, Attrs._make(attrs).size
                if inode.version != version and not (is_ours(row) and inode.version[0] == node):
                    inode.take_over(inode)
                    inode.told = {}
                inode.version = version
                inode.told = _recent(inode.told) | {thread: time.monotonic()}
                return found

    def opened(self, path: str, handle: int, row: int, thread: int) -> bool:
        """Returns whether this open may use the kernel's size and pages.

        One that may not cannot be mapped, so a single race is rather waited out.
        """
        node = self._birth_of(row)
        with self._changed:
            inode = self._by_handle[handle] = self._at(path)
            inode.opens[handle], inode.newest = node, max(inode.newest, node)

            def race_s() -> float:
                times = [at for other, at in inode.rivals.items() if other != thread]
                return max(times, default=0.0) + _RACE_S - time.monotonic()

            changes = inode.changed_at
            while (
                race_s() > 0
                and inode.changed_at == changes
                and changes[1] - changes[0] > 4 * _RACE_S
            ):
                self._changed.wait(race_s())
            is_alone = all(other == node for other in inode.opens.values())
            if is_safe := is_alone and race_s() <= 0 and inode.newest == node:
                inode.used_at[handle] = time.monotonic()
            return is_safe

    def require_current(self, handle: int, is_read: bool) -> None:
        """ESTALE if the answer would become the size or the pages of a newer file."""
        with self._changed:
            inode = self._by_handle[handle]
            uses_pages = handle in inode.used_at
            if inode.newest != inode.opens[handle] and (uses_pages or not is_read):
                raise changed_at_origin()
            if uses_pages:
                inode.used_at[handle] = time.monotonic()

    def closed(self, handle: int) -> None:
        with self._changed:
            inode = self._by_handle.pop(handle)
            del inode.opens[handle]
            inode.used_at.pop(handle, None)
            self._changed.notify_all()

    def forget(self, path: str) -> None:
        """An unlink through the mount, after which libfuse does give the path a new inode."""
        with self._changed:
            self._by_path.pop(path, None)

    @contextlib.contextmanager
    def renaming(self, old: str, new: str) -> Iterator[None]:
        """libfuse goes on looking the new path up meanwhile, and may pair it with either inode."""
        with self._changed:
            replaced = self._at(new)
            replaced.renamed_until = math.inf
        try:
            yield
            with self._changed:
                moved = self._by_path[new] = self._by_path.pop(old, _Inode())
                moved.take_over(replaced)
                moved.renamed_until = time.monotonic() + _RENAME_S * bool(replaced.opens)
        finally:
            replaced.renamed_until = 0.0

    def _at(self, path: str) -> _Inode:
        inode = self._by_path[path] = self._by_path.pop(path, _Inode())
        if len(self._by_path) > _MOST_PATHS:
            oldest = next(iter(self._by_path))
            if (dropped := self._by_path.pop(oldest)).opens:
                self._by_path[oldest] = dropped
        return inode


def _recent(times: dict[int, float]) -> dict[int, float]:
    since = time.monotonic() - _RACE_S
    return {thread: at for thread, at in times.items() if at > since}


def _others_busy_s(inode: _Inode, node: int) -> float:
    times = [at for handle, at in inode.used_at.items() if inode.opens[handle] != node]
    return max(times, default=0.0) + _RACE_S - time.monotonic()
