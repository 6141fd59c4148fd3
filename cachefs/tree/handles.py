"""The origin's descriptors behind open files.

A reader needs none, and its handle is 0. A writer has its own; its handle carries the access mode,
so that a keeper's successor can open the file again. Besides, one read-only descriptor may be
*held* for a node until its last close: for a large file's next blocks, or to outlive its name.
Neither kind may take the last descriptors, which lookups, fetches and the store need.
"""

from __future__ import annotations

import errno
import itertools
import os
import time
from collections.abc import Container

from cachefs.attrs import Attrs
from cachefs.errors import changed_at_origin
from cachefs.origin.caller import Caller, acting_as
from cachefs.origin.descriptor import Descriptor
from cachefs.origin.folder import ABSENT, Origin
from cachefs.state.columns import DIRTY, HELD, PRIVATE, RETIRED, ROOT
from cachefs.state.mount import MountState
from cachefs.tree.tree import Tree
from cachefs.tree.versions import Versions, grants_the_same

READER = 0

_RESERVED_SHARE, _LEAST_RESERVED = 3 / 8, 256  # a quarter may go to reading the store

_serials = itertools.count(time.monotonic_ns())  # no successor repeats one


def new_handle(access: int = os.O_RDONLY) -> int:
    return (next(_serials) << 2 | access) & (1 << 63) - 1


class Handles:
    def __init__(self, state: MountState, origin: Origin, tree: Tree, versions: Versions) -> None:
        self._tables, self._editor, self._origin = state.tables, state.editor, origin
        self._tree, self._versions = tree, versions
        self._writers: dict[int, dict[int, Descriptor]] = {}
        self._held: dict[int, Descriptor] = {}
        self._held_under: dict[int, Attrs] = {}  # the attributes that let each be opened
        self._irreplaceable: set[int] = set()  # held nodes that may have no name to be opened by
        self._most_held = state.descriptor_limit // 4
        self._limit, self._health = state.descriptor_limit, state.health
        reserved = max(int(self._limit * _RESERVED_SHARE), min(_LEAST_RESERVED, self._limit // 2))
        self._most_kept, self._writer_count = self._limit - reserved, 0

    def require_room_for_writer(self) -> None:
        """Before the open, which may create or truncate the file."""
        if self._room() <= 0:
            self._health.warn(
                "writers",
                f"{self._writer_count:,} files are open for writing, all that the daemon's limit "
                f"of {self._limit:,} open files allows, so more are refused; close some, or raise "
                "`ulimit -Hn` (systemd: LimitNOFILE=) and mount again",
            )
            raise OSError(errno.EMFILE, "too many files are open for writing")

    def add_writer(self, node: int, file: Descriptor, access: int) -> int:
        """From here on the feeder starts no store of the file's pages."""
        handle = new_handle(access)
        with self._tables.lock:
            self._writers.setdefault(node, {})[handle] = file
            self._editor.count_writer(node, 1)
            self._writer_count += 1
        return handle

    def remove_writer(self, node: int, handle: int) -> None:
        with self._tables.lock:
            files = self._writers.get(node, {})
            file = files.pop(handle, None)
            if not files:
                self._writers.pop(node, None)
            self._editor.count_writer(node, -1)
            self._writer_count -= file is not None
        del file  # closes it, outside the lock
        if self._room() > self._most_kept // 2:
            self._health.clear("writers")

    def is_only_written(self, node: int) -> bool:
        """It is open, and nobody could read or map it without another open."""
        with self._tables.lock:
            modes = [handle & os.O_ACCMODE for handle in self._writers.get(node, ())]
            return 0 < modes.count(os.O_WRONLY) == self._tables.open_count(node)

    def writer(self, node: int, handle: int) -> Descriptor:
        """Not for a change, which needs `writer_to_change`."""
        file = self._writers.get(node, {}).get(handle)
        return file or self.open_by_name(node, handle & os.O_ACCMODE)

    def writer_to_change(
        self, node: int, handle: int, caller: Caller, sizes: Container[int]
    ) -> Descriptor:
        """If it died with a keeper, the name must be shown to lead to the same file still.

        Some origins number names rather than files. There the file must be as it was last seen,
        or have one of `sizes`, which show that it ends where its writer left off.
        """
        if file := self._writers.get(node, {}).get(handle):
            return file
        with acting_as(caller):
            file = self.writer(node, handle)
        tables, attrs = self._tables, self._origin.attrs(file)
        untouched = not tables.has(node, DIRTY) and self._versions.is_same_version(node, attrs)
        if not (self._origin.is_stable(attrs.ino) or untouched or attrs.size in sizes):
            raise OSError(errno.EIO, "its name may lead to another file by now")
        with tables.lock:
            files = self._writers.setdefault(node, {})
            self._writer_count += handle not in files
            return files.setdefault(handle, file)

    def hold(self, node: int, file: Descriptor, must: bool = False) -> None:
        if must or node in self._held or (len(self._held) < self._most_held and self._room() > 0):
            with self._tables.lock:
                last, self._held[node] = self._held.get(node), file
                if file is not last:
                    self._held_under[node] = self._tables.attrs(node)
                if must:
                    self._irreplaceable.add(node)
                self._editor.mark(node, HELD)
            del last  # closes it, outside the lock
            self.let_go_if_closed(node)

    def let_go(self, node: int) -> None:
        with self._tables.lock:
            is_needed = node in self._irreplaceable or self._may_be_barred(node)
            if is_needed and self._tables.open_count(node):
                return
            self._held_under.pop(node, None)
            self._irreplaceable.discard(node)
            file = self._held.pop(node, None)
            self._editor.unmark(node, HELD)
        del file

    def let_go_if_closed(self, node: int) -> None:
        if not self._tables.open_count(node):
            self.let_go(node)

    def readable(self, node: int, of_any_version: bool = False) -> Descriptor | None:
        """One that was opened before a change may go on showing what its cache has kept."""
        for handle, file in list(self._writers.get(node, {}).items()):
            if handle & os.O_ACCMODE == os.O_RDWR and self._tables.has(node, DIRTY | RETIRED):
                return file
        if not (held := self._held.get(node)):
            return None
        of_any_version = of_any_version or self._origin.traits.is_local  # a disk has no such cache
        is_all_we_have = node in self._irreplaceable or self._tables.has(node, DIRTY | RETIRED)
        is_current = of_any_version or held.version == self._tables.version(node)
        return held if is_current or is_all_we_have or self._is_barred(node) else None

    def reach(self, node: int) -> Descriptor:
        """A descriptor of any kind for the node's file, even if it has lost its name."""
        return self._any(node) or self.open_by_name(node, os.O_PATH)

    def nameless(self, node: int) -> Descriptor | None:
        """The descriptor that keeps an unlinked file alive, as /proc/PID/fd can open it again."""
        is_unlinked = self._tables.has(node, RETIRED) and not self._tables.attrs(node).nlink
        return self._any(node) if is_unlinked else None

    def open_by_name(self, node: int, flags: int) -> Descriptor:
        """ESTALE if the name now leads to another file, or none."""
        # A file that is being written is often about to be renamed, so needs no name to be read.
        is_written = flags == os.O_RDONLY and self._tables.has(node, DIRTY)
        if kept := self._any(node) if is_written else self.nameless(node):
            return self._reopen(node, kept, flags)
        origin, path = self._origin, self._tree.path_of(node)
        try:
            file = origin.retrying(lambda: origin.open(path, flags))
            seen = origin.seen(file)
            # No version vouches for a file whose writers' descriptors died with a keeper.
            is_orphan = self._tables.writers[node] and node not in self._writers
            is_renumbered = self._tables.inodes[node] != seen.attrs.ino
            is_another = self._versions.is_replaced(node, seen) or (is_orphan and is_renumbered)
            if node == ROOT or not is_another:  # the root is whichever folder has the origin's path
                file.version = self._tables.version(node)
                if file.user is not None:
                    self._editor.mark(node, PRIVATE)
                return file
        except OSError as error:
            if error.errno not in ABSENT:
                raise
        self._editor.doubt(self._tables.node_entry[node])
        raise changed_at_origin()

    def _reopen(self, node: int, kept: Descriptor, flags: int) -> Descriptor:
        if flags != os.O_RDONLY:  # a change is the caller's alone
            return Descriptor(os.open(kept.path, flags))
        file = Descriptor(*self._origin.as_whoever_may(lambda: os.open(kept.path, flags)))
        if file.user is not None:
            self._editor.mark(node, PRIVATE)
        return file

    def _may_be_barred(self, node: int) -> bool:
        """We may have lost the right to open the file that we hold."""
        then = self._held_under.get(node)
        return then is not None and not grants_the_same(then, self._tables.attrs(node))

    def _is_barred(self, node: int) -> bool:
        """Asks the origin, if it may be."""
        try:
            if self._may_be_barred(node):
                self._origin.open(self._tree.path_of(node), os.O_RDONLY)
        except OSError as error:
            return isinstance(error, PermissionError)
        return False

    def _room(self) -> int:
        return self._most_kept - self._writer_count - len(self._held)

    def _any(self, node: int) -> Descriptor | None:
        return [*self._writers.get(node, {}).values(), self._held.get(node)][0]
