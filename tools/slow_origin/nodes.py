"""The kernel's node ids, and the backing files that they stand for.

A folder is held by a descriptor, so it can be renamed behind the mount. A file is held by its
folder and name, since there may be millions, and by a descriptor only once it loses that name.
A file that was replaced or removed behind the mount is ESTALE, as on NFS.
"""

from __future__ import annotations

import errno
import itertools
import os
import stat
from contextlib import suppress

from tools.slow_origin.wire import ROOT_ID

Identity = tuple[int, int, int]


def identity(st: os.stat_result) -> Identity:
    return st.st_dev, st.st_ino, stat.S_IFMT(st.st_mode)


class Node:
    __slots__ = ("fd", "fresh_until", "id", "identity", "lookups", "name", "parent", "version")

    def __init__(self, node_id: int, identity: Identity, parent: Node | None, name: bytes) -> None:
        self.id, self.identity, self.parent, self.name = node_id, identity, parent, name
        self.fd = -1
        self.lookups = 0
        self.version = (0, 0)  # size and ctime, as the kernel last heard them
        self.fresh_until = 0.0

    @property
    def inode(self) -> int:
        return self.identity[1]

    @property
    def is_symlink(self) -> bool:
        return self.identity[2] == stat.S_IFLNK

    def hold(self) -> None:
        if self.fd < 0 and self.parent:
            self.fd = os.open(self.name, os.O_PATH | os.O_NOFOLLOW, dir_fd=self.parent.fd)

    def stat(self) -> os.stat_result:
        if self.fd >= 0 or not self.parent:
            return os.fstat(self.fd)
        try:
            st = os.lstat(self.name, dir_fd=self.parent.fd)
            if identity(st) == self.identity:
                return st
        except FileNotFoundError:
            pass
        raise OSError(errno.ESTALE, "gone from the backing folder")

    def backing_path(self) -> bytes:
        """A short path to the file, however deep it lies."""
        if self.fd >= 0 or not self.parent:
            return b"/proc/self/fd/%d" % self.fd
        return b"/proc/self/fd/%d/%s" % (self.parent.fd, self.name)

    def relative_path(self) -> bytes:
        return os.path.join(self.parent.relative_path(), self.name) if self.parent else b""


class Nodes:
    def __init__(self, backing: str) -> None:
        root = Node(ROOT_ID, identity(os.stat(backing)), None, b"")
        root.fd = os.open(backing, os.O_PATH | os.O_DIRECTORY)
        self.by_id = {ROOT_ID: root}
        self._by_identity: dict[Identity, Node] = {}
        self._ids = itertools.count(ROOT_ID + 1)

    def look_up(self, parent: Node, name: bytes) -> tuple[Node, os.stat_result]:
        """Counts one more reference of the kernel's, which `forget` takes back."""
        st = os.lstat(name, dir_fd=parent.fd)
        file = identity(st)
        node = self._by_identity.get(file)
        if node and (node.parent is not parent or node.name != name):
            try:
                node.stat()
                node.parent, node.name = parent, name
            except OSError:  # not a second link: the inode number may have been reused
                node = None
        if node is None:
            node = Node(next(self._ids), file, parent, name)
            if stat.S_ISDIR(st.st_mode):
                node.hold()
            self.by_id[node.id] = self._by_identity[file] = node
        node.lookups += 1
        return node, st

    def known(self, parent: Node, name: bytes) -> Node | None:
        with suppress(FileNotFoundError):
            return self._by_identity.get(identity(os.lstat(name, dir_fd=parent.fd)))
        return None

    def forget(self, node_id: int, lookups: int) -> None:
        node = self.by_id[node_id]
        node.lookups -= lookups
        if node.lookups > 0 or node_id == ROOT_ID:
            return
        del self.by_id[node_id]
        if self._by_identity.get(node.identity) is node:
            del self._by_identity[node.identity]
        if node.fd >= 0:
            os.close(node.fd)
            node.fd = -1

    def close(self) -> None:
        for node in self.by_id.values():
            if node.fd >= 0:
                os.close(node.fd)
