"""What an engine asks about names, attributes and folders, when shared memory cannot say."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import stat
import time
from collections.abc import Iterator

from cachefs.errors import changed_at_origin
from cachefs.fs.bulk_stat import BulkStat
from cachefs.fs.reading import Reading
from cachefs.fs.replaced_files import ReplacedFiles
from cachefs.fs.walks import Walks
from cachefs.fs.writing import Writing
from cachefs.hits.hits import Found
from cachefs.origin.caller import Caller, acting_as
from cachefs.origin.folder import TRANSIENT, Origin
from cachefs.state.columns import DIRTY, NO_XATTRS, PRIVATE, RETIRED, UNSURE, Count
from cachefs.state.invalidations import Invalidations
from cachefs.state.mount import MountState
from cachefs.tree.echoes import RecentNodes
from cachefs.tree.handles import READER, Handles, new_handle
from cachefs.tree.listing_store import Listing
from cachefs.tree.listings import Listings
from cachefs.tree.name_locks import NameLocks
from cachefs.tree.readers import Readers
from cachefs.tree.tree import LONGEST_NAME_BYTES, Tree
from cachefs.tree.versions import Versions

_ACL = b"system.posix_acl_access"
_RETRY_S = 2.0  # by when the kernel has repeated an open that got ESTALE


class Operations:
    def __init__(
        self,
        state: MountState,
        origin: Origin,
        tree: Tree,
        versions: Versions,
        readers: Readers,
        listings: Listings,
        handles: Handles,
        locks: NameLocks,
        invalidations: Invalidations,
        reading: Reading,
        writing: Writing,
        bulk_stat: BulkStat,
        walks: Walks,
        replaced_files: ReplacedFiles,
    ) -> None:
        self._tables, self._editor, self._origin = state.tables, state.editor, origin
        self._tree, self._versions, self._listings = tree, versions, listings
        self._handles, self._locks, self._invalidations = handles, locks, invalidations
        self._reading, self._writing = reading, writing
        self._bulk_stat, self._replaced_files = bulk_stat, replaced_files
        self._readers, self._board, self._walks = readers, state.board, walks
        self._immutable = state.config.ttl_s == math.inf
        self._follows_links = state.config.follow_symlinks
        self._open_listings: dict[int, Listing] = {}
        self._sent_back = RecentNodes(_RETRY_S)  # each with the thread that tried to open it

    def note_caller(self, caller: Caller) -> None:
        """Before each request."""
        if self._origin.may_refuse_us:
            self._origin.users.note(caller)

    def lookup(self, parent: int, name: bytes) -> Found | None:
        tables, tree = self._tables, self._tree
        if len(name) > LONGEST_NAME_BYTES:
            raise OSError(errno.ENAMETOOLONG, "name too long")
        folder = tree.entry_of(parent)
        entry = tables.find(folder, name)
        if not (tree.is_fresh(entry) or self._readers.may_finish(tables.entry_node[entry])):
            if self._immutable and tree.is_fresh(folder) and self._listings.lacks(parent, name):
                return None
            with self._waiting_for_origin():
                entry = tree.lookup(folder, name)
            if entry:
                self._bulk_stat.note_wait(entry)
            else:
                self._invalidations.note_absent(folder, name)
        return self.found(entry)

    @contextlib.contextmanager
    def _waiting_for_origin(self, unless: bool = False) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            if not unless:
                self._board.count(Count.ORIGIN_WAIT_US, int((time.monotonic() - began) * 1e6))

    def found(self, entry: int) -> Found | None:
        tables = self._tables
        with tables.lock:
            node = tables.entry_node[entry]
            trusted = not tables.has(node, RETIRED | DIRTY)
            valid_s = max(tables.fresh_until[entry] - time.monotonic(), 0) if trusted else 0
            return (node, tables.attrs(node), valid_s) if node else None

    def getattr(self, node: int) -> Found:
        tables, tree = self._tables, self._tree
        entry = tables.node_entry[node]
        if tables.has(node, DIRTY) and tables.writers[node]:
            with self._locks.hold(node):
                attrs = self._origin.attrs(self._handles.reach(node))
                if self._versions.follow(node, attrs):
                    return node, attrs, 0
        if not tables.has(node, RETIRED) and tables.entry_node[entry] == node:
            try:
                if not self._readers.may_finish(node, if_expired=True):
                    with self._waiting_for_origin(unless=tree.is_fresh(entry)):
                        tree.check(entry)
            except OSError as error:  # every read asks this, and one of cached bytes must not fail
                if error.errno not in (errno.EACCES, *TRANSIENT) or not tables.open_count(node):
                    raise
            found = self.found(entry)
            if found and found[0] == node:
                return found
        attrs = tables.attrs(node)
        # A link that led to a deleted file still has that file's node in the kernel.
        may_dangle = self._follows_links and stat.S_ISREG(attrs.mode)
        if tables.open_count(node) or not (attrs.nlink or may_dangle):
            return node, attrs, 0  # the version that was opened
        self._replaced_files.note_miss(entry)
        raise changed_at_origin()

    def readlink(self, node: int) -> bytes:
        return self._tables.link_target(node)

    def open(self, node: int, flags: int, caller: Caller) -> int:
        try:
            return self._open(node, flags, caller)
        except OSError as error:
            if error.errno == errno.ESTALE:
                self._replaced_files.note_miss(self._tables.node_entry[node])
                self._check_if_doubted(node)  # so that the kernel's one retry finds the truth
            raise

    def _open(self, node: int, flags: int, caller: Caller) -> int:
        handle, attempt = READER, caller.pid << 32 | node
        knows_size = flags & os.O_TRUNC or attempt in self._sent_back
        self._check_if_doubted(node)
        if flags & (os.O_ACCMODE | os.O_TRUNC):
            handle = self._writing.open(node, flags, caller)
        elif self._handles.nameless(node):
            self._editor.count_open(node, 1)
        else:
            self._readers.opening.append(node)
            try:
                self._reading.open(node)
            finally:
                self._readers.opening.remove(node)
            try:
                self._require_admission(node, caller)
            except BaseException:
                self.release(node, READER)
                raise
        # The kernel would go by the file's old size. Its notice may be stuck behind a slow read of
        # another file, but the lookup that ESTALE brings about tells it too.
        if not (self._invalidations.wait_for_node(node) or knows_size):
            self._sent_back.add(attempt)
            self.release(node, handle)
            raise changed_at_origin()
        return handle

    def _check_if_doubted(self, node: int) -> None:
        if self._tables.has(node, UNSURE) and not self._tables.has(node, RETIRED):
            self._tree.check(self._tables.node_entry[node])

    def _require_admission(self, node: int, caller: Caller) -> None:
        """What one user's rights brought into the cache is not thereby another's, nor root's."""
        if self._tables.has(node, PRIVATE) and self._tables.admitted[node] != caller.uid + 1:
            self._origin.require_readable(self._tree.path_of(node), caller)
            self._editor.admit(node, caller.uid)

    def release(self, node: int, handle: int, counted: bool = False) -> None:
        """`counted`: a server has already taken a reader's open off the count."""
        if handle != READER:
            self._writing.release(node, handle)
        elif not counted:
            self._editor.count_open(node, -1)
        self._handles.let_go_if_closed(node)
        self._versions.drop_if_dead(node)

    def opendir(self) -> int:
        """Asks the origin nothing, so that commands work while it hangs."""
        return new_handle()

    def listing(self, node: int, handle: int, from_start: bool, caller: Caller) -> Listing:
        """One open folder reads one listing to its end, whatever changes meanwhile."""
        if from_start or handle not in self._open_listings:
            self._open_listings[handle] = self.list_now(node, caller)
        return self._open_listings[handle]

    def list_now(self, node: int, caller: Caller) -> Listing:
        with self._waiting_for_origin():
            listing = self._listings.get(node)
        self._require_admission(node, caller)
        self._walks.note_listing(self._tables.node_entry[node])
        return listing

    def releasedir(self, handle: int) -> None:
        self._open_listings.pop(handle, None)

    def statfs(self) -> os.statvfs_result:
        return self._origin.statfs()

    def access(self, node: int, mask: int, caller: Caller) -> None:
        attrs = self._tables.attrs(node)
        granted = attrs.mode >> 6 if attrs.uid == caller.uid else attrs.mode & attrs.mode >> 3
        if not mask & os.W_OK and granted & mask == mask:
            return
        file = self._handles.reach(node)
        if not os.access(file.path, mask):
            self._origin.attrs(file, ask_server=True)  # a folder that is gone has refused nothing
            read_only = mask & os.W_OK and os.fstatvfs(file.fd).f_flag & os.ST_RDONLY
            raise OSError(errno.EROFS if read_only else errno.EACCES, "refused by the origin")

    def require_acl(self, node: int, caller: Caller, to_search: bool = False) -> None:
        """For a kernel that judges by the mode alone: let the origin judge a read or a search."""
        if caller.is_owner or _ACL not in self.xattr_names(node):
            return
        if os.geteuid() != 0:
            raise OSError(errno.EACCES, "only root can ask the origin on another's behalf")
        file = self._handles.reach(node)
        path, flags = (file.path + b"/.", os.O_PATH) if to_search else (file.path, os.O_RDONLY)
        with acting_as(caller):
            os.close(os.open(path, flags))

    def getxattr(self, node: int, name: bytes, caller: Caller) -> bytes:
        if name not in self.xattr_names(node):
            raise OSError(errno.ENODATA, "no such attribute")
        file = self._handles.reach(node)
        with acting_as(caller):
            return os.getxattr(file.path, name)

    def listxattr(self, node: int, caller: Caller) -> bytes:
        names = self.xattr_names(node)
        return b"".join(n + b"\0" for n in names if not caller.uid or not n.startswith(b"trusted."))

    def xattr_names(self, node: int) -> list[bytes]:
        """Most files have none, which is remembered until their ctime moves."""
        tables, origin = self._tables, self._origin
        if tables.has(node, NO_XATTRS):
            return []
        with self._locks.hold(node):
            file = self._handles.reach(node)
            try:
                names = origin.retrying(
                    lambda: origin.as_whoever_may(lambda: os.listxattr(file.path), file.user)[0]
                )
            except OSError as error:
                if error.errno != errno.EOPNOTSUPP:
                    raise
                names = []
            if not names and not stat.S_ISLNK(tables.modes[node]):
                self._editor.mark(node, NO_XATTRS)
        return [os.fsencode(name) for name in names]

    def recover(self, node: int, names: list[tuple[int, bytes]]) -> None:
        """A keeper died while changing these, so the kernel may hold what is no longer true."""
        tables = self._tables
        with tables.lock:
            entries = [tables.find(tables.node_entry[folder], name) for folder, name in names]
            for entry in filter(None, entries):
                self._editor.doubt_below(entry)
                self._invalidations.entry(entry)
            self._editor.doubt(tables.node_entry[node])
            self._invalidations.node(node)
