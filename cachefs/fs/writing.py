"""Changes to a file itself: its bytes, attributes and extended attributes. All go straight through.

Opening for writing costs the cache nothing. The first write *soils* the node: its content is
dropped, and until its last writer closes, reads and attributes come from the origin. Written bytes
are never stored, so a checkpoint pushes nothing out.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass

from cachefs import linux
from cachefs.attrs import Attrs
from cachefs.origin.caller import Caller, acting_as
from cachefs.origin.descriptor import Descriptor
from cachefs.origin.folder import Origin
from cachefs.state.columns import DIRTY, PRIVATE, RETIRED, Count, Flag
from cachefs.state.invalidations import Invalidations
from cachefs.state.mount import MountState
from cachefs.store.record import Buffer
from cachefs.tree.echoes import Echoes
from cachefs.tree.handles import READER, Handles
from cachefs.tree.name_locks import NameLocks
from cachefs.tree.namesakes import Namesakes
from cachefs.tree.readers import Readers
from cachefs.tree.tree import Tree
from cachefs.tree.versions import Versions, grants_the_same

UTIME_NOW, UTIME_OMIT = (0, (1 << 30) - 1), (0, (1 << 30) - 2)


@dataclass
class Edit:
    """What `setattr` should change. Times are (seconds, nanoseconds)."""

    mode: int | None = None
    uid: int = -1
    gid: int = -1
    size: int | None = None
    atime: tuple[int, int] = UTIME_OMIT
    mtime: tuple[int, int] = UTIME_OMIT


class Writing:
    def __init__(
        self,
        state: MountState,
        origin: Origin,
        tree: Tree,
        versions: Versions,
        readers: Readers,
        namesakes: Namesakes,
        handles: Handles,
        locks: NameLocks,
        echoes: Echoes,
        invalidations: Invalidations,
    ) -> None:
        self._tables, self._editor, self._board = state.tables, state.editor, state.board
        self._origin, self._versions, self._handles = origin, versions, handles
        self._locks, self._echoes, self._invalidations = locks, echoes, invalidations
        self._tree, self._readers, self._namesakes = tree, readers, namesakes
        self._openers: dict[int, int] = {}  # by handle: the process

    def note_change(self, node: int) -> None:
        self._board.flags[Flag.MUTATED] = 1
        self._echoes.changed.add(node)

    def is_ours(self, node: int) -> bool:
        """Whether its latest change was probably made through this mount."""
        return node in self._echoes.changed

    def require_origin(self) -> None:
        """Before a change: see that the origin's path still leads where the change would go."""
        self._origin.root.require_in_place()
        self._tree.follow_origin()

    def add_writer(self, node: int, file: Descriptor, access: int, caller: Caller) -> int:
        handle = self._handles.add_writer(node, file, access)
        self._readers.forget(node)
        if self._origin.traits.is_fuse:
            self._openers[handle] = caller.process
        return handle

    def open(self, node: int, flags: int, caller: Caller) -> int:
        """An object store overwrites a file only if the open itself truncates it."""
        access, truncating = flags & os.O_ACCMODE or os.O_RDWR, flags & os.O_TRUNC
        self._handles.require_room_for_writer()
        self.require_origin()
        self._tree.confirm_names(node)
        with self._locks.hold(node):
            if truncating:
                self.note_change(node)
                self._handles.let_go(node)  # and only while nobody reads it
            cutting = self._versions.truncating(node) if truncating else contextlib.nullcontext()
            with cutting, acting_as(caller):
                file = self._handles.open_by_name(node, access | truncating)
            seen = self._origin.seen(file, ask_server=True)
            if not truncating:
                self._tree.learn(node, seen)
            handle = self.add_writer(node, file, access, caller)
            if truncating:
                self._versions.soil(node)
                self._editor.update(node, seen.attrs)
        # A late store must not undo a write. The feeder may be waiting for a page's lock, so this
        # cannot be left to the first write, nor done under a lock that a read may need.
        self._invalidations.wait_for_feeder(node)
        return handle

    def keeps_pages(self, node: int) -> bool:
        """Whether a new open may trust what the kernel has cached."""
        # While we write, a change by others cannot be told from our own.
        return not (self._invalidations.is_pending(node) or self._tables.has(node, DIRTY))

    def write(
        self, node: int, handle: int, offset: int, data: Buffer, append: bool, caller: Caller
    ) -> int:
        # A write that is repeated after a keeper's death may have been applied already.
        with self._rewriting(node, handle, caller, (offset, offset + len(data))) as file:
            if append:  # the kernel's idea of the end is stale if others append at the origin
                count = linux.append(file.fd, bytes(data))
            else:
                count = os.pwrite(file.fd, data, offset)
        self._versions.truncated_until.pop(node, None)
        self._board.count(Count.WRITTEN_BYTES, count)
        return count

    def fallocate(
        self, node: int, handle: int, mode: int, offset: int, length: int, caller: Caller
    ) -> None:
        with self._rewriting(node, handle, caller) as file:
            linux.fallocate(file.fd, mode, offset, length)

    def flush(self, node: int, handle: int, caller: Caller) -> None:
        """A network filesystem reports a failed write at close, so close a copy.

        An object store takes that for the end of the upload, so not when a forked child exits.
        """
        if handle != READER and self._tables.has(node, DIRTY):
            if handle in self._openers and self._openers[handle] != caller.process:
                return
            file = self._handles.writer(node, handle)
            os.close(os.dup(file.fd))
            self._doubt_namesakes(node)

    def fsync(self, node: int, handle: int, data_only: bool) -> None:
        if handle & os.O_ACCMODE:
            file = self._handles.writer(node, handle)
        else:
            file = self._handles.readable(node) or self._handles.open_by_name(node, os.O_RDONLY)
        (os.fdatasync if data_only else os.fsync)(file.fd)

    def release(self, node: int, handle: int, commit: Callable[[], None] = lambda: None) -> None:
        """Until it calls `commit`, a keeper's successor may repeat this."""
        with self._locks.hold(node):
            self._settle(node, handle)
            self._echoes.closed.add(node)
            self._openers.pop(handle, None)
            commit()
            self._handles.remove_writer(node, handle)
            self._handles.let_go_if_closed(node)

    def setattr(self, node: int, handle: int, edit: Edit, caller: Caller) -> None:
        if edit.size is not None:
            self._truncate(node, handle, edit.size, caller)
            self._doubt_namesakes(node)
        times = edit.atime, edit.mtime
        if edit.mode is None and (edit.uid, edit.gid, *times) == (-1, -1, UTIME_OMIT, UTIME_OMIT):
            return
        with self.editing(node) as file, acting_as(caller):
            if (edit.uid, edit.gid) != (-1, -1):
                os.chown(file.path, edit.uid, edit.gid)
            if edit.mode is not None:
                os.chmod(file.path, stat.S_IMODE(edit.mode))
            if times != (UTIME_OMIT, UTIME_OMIT):
                linux.set_times(file.path, *times)

    def setxattr(self, node: int, name: bytes, value: bytes, flags: int, caller: Caller) -> None:
        with self.editing(node) as file, acting_as(caller):
            os.setxattr(file.path, name, value, flags)

    def removexattr(self, node: int, name: bytes, caller: Caller) -> None:
        with self.editing(node) as file, acting_as(caller):
            os.removexattr(file.path, name)

    @contextlib.contextmanager
    def editing(self, node: int) -> Iterator[Descriptor]:
        self.require_origin()
        with self._locks.hold(node):
            file = self._handles.reach(node)
            with self.keeping_content(node, file):
                yield file
        self._doubt_namesakes(node)

    @contextlib.contextmanager
    def keeping_content(self, node: int, file: Descriptor) -> Iterator[None]:
        """Around a change of ours that moves the ctime, not the bytes. Needs the node's lock."""
        before = self._origin.seen(file, ask_server=True)
        self._tree.learn(node, before)
        try:
            yield
        finally:
            self.note_change(node)
            try:
                after = self._origin.attrs(file, ask_server=True)
            except OSError:  # a network filesystem may forget a file with its last name
                after = before.attrs._replace(nlink=0)
            with self._tables.lock:
                self._learn(node, after)

    def _learn(self, node: int, after: Attrs) -> None:
        tables = self._tables
        known = tables.attrs(node)
        if not grants_the_same(known, after):
            if stat.S_ISDIR(after.mode):
                self._editor.doubt_below(tables.node_entry[node])
            if self._origin.may_refuse_us:
                self._editor.mark(node, PRIVATE)
        if stat.S_ISREG(after.mode) and not tables.has(node, DIRTY):
            if tables.has(node, RETIRED) and known.size != after.size:
                return  # under new attributes, its readers would be given the new bytes
            # The origin decides who may open a file that its owner cannot read.
            if known.size != after.size or not after.mode & stat.S_IRUSR:
                self._versions.distrust_content(node)
        self._editor.update(node, after)

    def _doubt_namesakes(self, node: int) -> None:
        if not self._tables.has(node, RETIRED):
            self._namesakes.doubt(self._namesakes.of(self._tables.node_entry[node]))

    def _truncate(self, node: int, handle: int, size: int, caller: Caller) -> None:
        own = not handle & os.O_ACCMODE
        if own:
            handle = self.open(node, os.O_WRONLY, caller)
        try:
            with self._rewriting(node, handle, caller) as file, self._versions.truncating(node):
                os.ftruncate(file.fd, size)
        finally:
            if own:
                self.release(node, handle)

    @contextlib.contextmanager
    def _rewriting(
        self, node: int, handle: int, caller: Caller, sizes: Container[int] = ()
    ) -> Iterator[Descriptor]:
        """Around a change to the bytes, made as the caller for its quota and to clear set-uid."""
        if handle == READER:
            raise OSError(errno.EBADF, "not open for writing")
        file = self._handles.writer_to_change(node, handle, caller, sizes)
        self.note_change(node)
        if not self._tables.has(node, DIRTY):
            with self._locks.hold(node):
                self._versions.soil(node)
        try:
            self._versions.written.add(node)
            with acting_as(caller):
                yield file
        finally:
            self._versions.written.add(node)
            self.note_change(node)

    def _settle(self, node: int, handle: int) -> None:
        """With its last writer's close a file may be cached again."""
        if self._tables.writers[node] <= 1 and self._tables.has(node, DIRTY):
            try:
                attrs = self._origin.attrs(self._handles.writer(node, handle), ask_server=True)
            except OSError:
                return  # it stays dirty, and its next check retires it
            self._versions.settle(node, attrs)
            self.note_change(node)
