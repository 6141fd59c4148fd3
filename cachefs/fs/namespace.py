"""Changes to folders: making, linking, removing and moving names. All go straight through.

Each holds the locks of the names and nodes that it touches from before the origin is called
until the tables agree, and withdraws trust first, so that a crash in between leaves only doubt.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import time
from collections.abc import Callable, Iterator

from cachefs import linux
from cachefs.errors import changed_at_origin
from cachefs.fs.replaced_files import ReplacedFiles
from cachefs.fs.writing import Writing
from cachefs.hits.hits import Found
from cachefs.origin.caller import Caller, acting_as, creation_mode
from cachefs.origin.descriptor import Descriptor
from cachefs.origin.folder import Origin
from cachefs.state.columns import RETIRED
from cachefs.state.editor import Name
from cachefs.state.mount import MountState
from cachefs.tree.handles import Handles
from cachefs.tree.listings import Listings
from cachefs.tree.name_locks import NameLocks
from cachefs.tree.namesakes import Namesakes
from cachefs.tree.tree import Tree
from cachefs.tree.versions import Versions

_LATE_CLOSE_S = 2.0  # `close` returns before we hear of it, and `ReplacedFiles` may add a second
_USUAL_CLOSE_S, _BUSY_DELAYS_S = 0.05, (0.01, 0.05, 0.25, 0.7)
_HIDDEN_PREFIXES = ".nfs", ".fuse_hidden"  # of files unlinked while open


class Namespace:
    def __init__(
        self,
        state: MountState,
        origin: Origin,
        tree: Tree,
        versions: Versions,
        listings: Listings,
        handles: Handles,
        locks: NameLocks,
        namesakes: Namesakes,
        writing: Writing,
        replaced_files: ReplacedFiles,
    ) -> None:
        self._tables, self._editor, self._origin = state.tables, state.editor, origin
        self._tree, self._versions, self._listings = tree, versions, listings
        self._handles, self._locks, self._namesakes = handles, locks, namesakes
        self._writing, self._replaced_files = writing, replaced_files
        self._follows_links = state.config.follow_symlinks

    def create(
        self, parent: int, name: bytes, flags: int, mode: int, umask: int, caller: Caller
    ) -> tuple[Found, int]:
        """Returns the new file, and a handle for writing."""
        tables, tree = self._tables, self._tree
        place = tree.entry_of(parent), name
        # A reader's handle has no descriptor, and a new file may forbid opening it again.
        access = flags & os.O_ACCMODE or os.O_RDWR
        self._handles.require_room_for_writer()
        with self._changing(place):
            asked_at, path = time.monotonic(), tables.path(*place)
            with acting_as(caller):
                mode = creation_mode(stat.S_IMODE(mode), umask)
                try:
                    file = self._origin.open(path, access | os.O_CREAT | os.O_EXCL, mode)
                except FileExistsError:
                    # It came from elsewhere within the last second. Let the kernel find it,
                    # check the caller against it, and open it as any other.
                    raise (
                        OSError(errno.EEXIST, "exists")
                        if flags & os.O_EXCL
                        else changed_at_origin()
                    ) from None
            seen = self._origin.seen(file)
            node = self._versions.observe(self._editor.ensure_entry(*place), seen, asked_at)
            self._writing.note_change(node)
            return (node, seen.attrs, 0), self._writing.add_writer(node, file, access, caller)

    def mkdir(self, parent: int, name: bytes, mode: int, umask: int, caller: Caller) -> int:
        return self._make(
            parent, name, caller, lambda fd: os.mkdir(name, creation_mode(mode, umask), dir_fd=fd)
        )

    def mknod(
        self, parent: int, name: bytes, mode: int, device: int, umask: int, caller: Caller
    ) -> int:
        def make(fd: int) -> None:
            os.mknod(name, creation_mode(mode, umask), device, dir_fd=fd)

        return self._make(parent, name, caller, make)

    def symlink(self, parent: int, name: bytes, target: bytes, caller: Caller) -> Found:
        """The kernel insists on being shown a link, so one is followed only from its next use."""
        tables, tree = self._tables, self._tree
        place = tree.entry_of(parent), name
        with self._changing(place):
            folder, asked_at = self._folder(place), time.monotonic()
            with acting_as(caller):
                os.symlink(target, name, dir_fd=folder.fd)
            link = self._origin.open(tables.path(*place), os.O_PATH, follow=False)
            seen = self._origin.seen(link)
            with tables.lock:
                entry = self._editor.ensure_entry(*place)
                node = self._versions.observe(entry, seen, asked_at)
                self._editor.doubt(entry)
            return node, seen.attrs, 0

    def link(self, node: int, parent: int, name: bytes, caller: Caller) -> int:
        place = self._tree.entry_of(parent), name
        with self._changing(place, nodes=(node,)):
            file, folder = self._handles.reach(node), self._folder(place)
            with self._writing.keeping_content(node, file), acting_as(caller):
                os.link(file.path, name, dst_dir_fd=folder.fd, follow_symlinks=True)
            return self._versions.add_name(place, node)

    def remove(self, parent: int, name: bytes, is_folder: bool, caller: Caller) -> None:
        place = self._tree.entry_of(parent), name
        self._after_late_closes(place, lambda: self._remove(place, is_folder, caller))

    def _remove(self, place: Name, is_folder: bool, caller: Caller) -> None:
        with self._changing(place) as (entry,):
            folder = self._folder(place)
            with self._losing_a_name(entry), acting_as(caller):
                (_rmdir if is_folder else os.unlink)(place[1], dir_fd=folder.fd)
            if is_folder:
                self._listings.forget(self._editor.ensure_entry(*place))

    def rename(
        self, parent: int, name: bytes, new_parent: int, new_name: bytes, flags: int, caller: Caller
    ) -> None:
        old, new = (self._tree.entry_of(parent), name), (self._tree.entry_of(new_parent), new_name)
        self._after_late_closes(new, lambda: self._rename(old, new, flags, caller))

    def _after_late_closes(self, losing: Name, change: Callable[[], None]) -> None:
        """We hear of a close only after it has returned, and the origin later still.

        Until then NFS keeps a removed file under a hidden name, and SMB refuses to replace it or
        to move its folder. No lock may be held meanwhile, as closing needs the node's.
        """
        tables = self._tables
        if not self._origin.traits.is_local:
            with tables.lock:
                node = tables.entry_node[tables.find(*losing)]
            deadline = time.monotonic() + _USUAL_CLOSE_S
            while node and tables.open_count(node) and time.monotonic() < deadline:
                time.sleep(_USUAL_CLOSE_S / 50)
            for delay_s in _BUSY_DELAYS_S:
                try:
                    return change()
                except OSError as error:
                    if error.errno not in (errno.EACCES, errno.EBUSY):
                        raise
                time.sleep(delay_s)
        return change()

    def _rename(self, old: Name, new: Name, flags: int, caller: Caller) -> None:
        tables = self._tables
        with self._changing(old, new, moving=True) as entries, contextlib.ExitStack() as effects:
            folders = self._folder(old), self._folder(new)
            nodes = [tables.entry_node[entry] for entry in entries]
            exchange = flags & linux.RENAME_EXCHANGE
            same_file = nodes[0] == nodes[1]  # two links of one file: the origin keeps both
            for node in () if same_file else nodes if exchange else nodes[:1]:
                effects.enter_context(self._keeping_content(node))
            if not exchange and not same_file:
                effects.enter_context(self._losing_a_name(entries[1]))
            with acting_as(caller):
                linux.rename(folders[0].fd, old[1], folders[1].fd, new[1], flags)
            effects.close()
            if not same_file:
                with tables.lock:
                    self._move(old, new)

    def _move(self, old: Name, new: Name) -> None:
        """Swap what two names lead to. Unless this is an exchange, the second leads nowhere."""
        tables = self._tables
        entries = self._editor.ensure_entry(*old), self._editor.ensure_entry(*new)
        nodes = [tables.entry_node[entry] for entry in entries]
        if any(node and stat.S_ISDIR(tables.modes[node]) for node in nodes):
            # All below a folder hangs on its entry, so the entries themselves change places.
            for entry in entries:
                self._listings.forget_below(entry)
            self._editor.place_entry(entries[0], *new)
            self._editor.place_entry(entries[1], *old)
        else:
            self._versions.swap_files(entries)

    def _make(self, parent: int, name: bytes, caller: Caller, make: Callable[[int], None]) -> int:
        place = self._tree.entry_of(parent), name
        with self._changing(place):
            folder = self._folder(place)
            with acting_as(caller):
                make(folder.fd)
            entry = self._tree.examine(*place)
            if not entry:
                raise OSError(errno.ENOENT, "removed as soon as it was made")
            return entry

    def _folder(self, place: Name) -> Descriptor:
        path = self._tables.path(place[0])
        return self._origin.retrying(lambda: self._origin.open(path, os.O_PATH | os.O_DIRECTORY))

    @contextlib.contextmanager
    def _changing(
        self, *places: Name, nodes: tuple[int, ...] = (), moving: bool = False
    ) -> Iterator[list[int]]:
        """Lock the names and what they lead to. Yields their entries, 0 for unknown ones."""
        tables = self._tables

        def look() -> tuple[list[int], list[int]]:
            with tables.lock:
                entries = [tables.find(*place) for place in places]
                return entries, [tables.entry_node[entry] for entry in entries]

        def doubt() -> None:
            with tables.lock:
                for entry in {place[0] for place in places}:
                    self._tree.doubt_folder(entry)
                    self._listings.forget(entry)

        self._writing.require_origin()
        namesakes = [other for entry in look()[0] for other in self._namesakes.of(entry)]
        while True:
            entries, known = seen = look()
            everything = moving and any(stat.S_ISDIR(tables.modes[node]) for node in known)
            with self._locks.hold(*places, *known, *nodes, everything=everything):
                if look() != seen:
                    continue
                self._writing.note_change(0)
                for entry in filter(None, entries):
                    self._editor.doubt(entry)
                doubt()
                try:
                    yield entries
                finally:
                    doubt()  # the folders may have been checked or listed in between
                break
        if namesakes:
            self._versions.ghosts.update(
                self._namesakes.outwait(tables.path(*places[0]), namesakes)
            )
        self._namesakes.doubt(namesakes)

    @contextlib.contextmanager
    def _keeping_content(self, node: int) -> Iterator[None]:
        file = None
        if node and not stat.S_ISDIR(self._tables.modes[node]):
            with contextlib.suppress(OSError):  # then it is in doubt, and its next check tells
                file = self._handles.reach(node)
        with self._writing.keeping_content(node, file) if file else contextlib.nullcontext():
            yield

    @contextlib.contextmanager
    def _losing_a_name(self, entry: int) -> Iterator[None]:
        """Around a call that unlinks or replaces `entry`. Open files and other links live on."""
        tables = self._tables
        node = tables.entry_node[entry]
        attrs = tables.attrs(node)
        is_file = stat.S_ISREG(attrs.mode) and not tables.has(node, RETIRED)
        is_linked = not stat.S_ISDIR(attrs.mode) and (attrs.nlink > 1 or self._follows_links)
        if is_file:
            self._replaced_files.extend(entry, node)
        # No more is held than must be: NFS leaves a hidden name behind for such a file.
        survives = is_linked or (
            not self._editor.retire_unless_open(node) if is_file else tables.open_count(node)
        )
        # Nor would SMB replace it. Whoever opens it meanwhile can read it by its other name.
        needs_no_hold = is_linked and not (self._origin.traits.is_local or tables.open_count(node))
        holds = is_file and survives and not needs_no_hold
        with self._held(node) if holds else contextlib.nullcontext():
            try:
                with self._keeping_content(node if survives else 0):
                    # Going by the count afterwards, such a hidden name would pass for a link.
                    is_last_name = is_file and not is_linked and tables.attrs(node).nlink == 1
                    yield
            except BaseException:
                if is_file and not survives:
                    self._editor.unmark(node, RETIRED)
                raise
            if node:
                with tables.lock:
                    if is_last_name or not survives:
                        self._editor.update(node, tables.attrs(node)._replace(nlink=0))
                    self._versions.detach(entry)

    @contextlib.contextmanager
    def _held(self, node: int) -> Iterator[None]:
        """Have the file open ourselves, so that it is held for whoever opens it meanwhile."""
        handles = self._handles
        self._editor.count_open(node, 1)
        try:
            with contextlib.suppress(OSError):
                file = handles.readable(node) or handles.open_by_name(node, os.O_RDONLY)
                handles.hold(node, file, must=True)
            yield
        finally:
            self._editor.count_open(node, -1)
            handles.let_go_if_closed(node)
            self._versions.drop_if_dead(node)


def _rmdir(name: bytes, dir_fd: int) -> None:
    """A file that was closed and then unlinked may linger for a moment under a hidden name."""
    deadline = time.monotonic() + _LATE_CLOSE_S
    while True:
        try:
            return os.rmdir(name, dir_fd=dir_fd)
        except OSError as error:
            is_late = error.errno == errno.ENOTEMPTY and time.monotonic() < deadline
            if not (is_late and _holds_only_hidden_names(name, dir_fd)):
                raise
        time.sleep(_LATE_CLOSE_S / 400)


def _holds_only_hidden_names(name: bytes, dir_fd: int) -> bool:
    flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    try:
        folder = Descriptor(os.open(name, flags, dir_fd=dir_fd))
        with folder, os.scandir(folder.fd) as rest:
            return all(each.name.startswith(_HIDDEN_PREFIXES) for each in rest)
    except OSError as error:  # a hidden name may vanish while it is being listed
        return error.errno != errno.EACCES
