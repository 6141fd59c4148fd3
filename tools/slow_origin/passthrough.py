"""Applies requests to the backing folder, at once. Each method returns a reply's body or raises.

The kernel remembers what an NFS client would: names and attributes for a short time, rechecked by
each open. Unlike NFS it keeps no missing names, no listings and no data across opens, and does not
delay writes, so that the counters see every byte. Locks stay within the mount.
"""

from __future__ import annotations

import ctypes
import errno
import os
import stat
from collections.abc import Callable
from contextlib import suppress

from tools.slow_origin import wire
from tools.slow_origin.mounting import checked, libc
from tools.slow_origin.nodes import Node, Nodes
from tools.slow_origin.wire import Request

# Not O_APPEND, since the kernel sends offsets; not O_DIRECT, since our buffers are not aligned.
_OPEN_FLAGS = os.O_ACCMODE | os.O_TRUNC | os.O_EXCL
_RENAME_EXCHANGE = 2
_NO_ENTRY = bytes(wire.ENTRY_OUT.size + wire.ATTR.size)

Listing = list[tuple[bytes, int, int]]  # name, inode, d_type
Method = Callable[[Node, Request], bytes]


class Passthrough:
    def __init__(self, backing: str, timeout_s: float, expire: Callable[[int], None]) -> None:
        """`expire` makes the kernel forget the attributes of the node with that id."""
        self.nodes = Nodes(backing)
        self._name_timeout = self._attr_timeout = divmod(int(timeout_s * 1e9), 10**9)
        self._expire = expire
        self._files: dict[int, Node] = {}  # by descriptor, which is also the kernel's handle
        self._listings: dict[int, Listing] = {}

    def method(self, name: str) -> Method:
        return getattr(self, name)

    def close(self) -> None:
        for fd in (*self._files, *self._listings):
            os.close(fd)
        self.nodes.close()

    # Attributes

    def lookup(self, node: Node, request: Request) -> bytes:
        return self._entry(node, request.body[:-1])

    def getattr(self, node: Node, request: Request) -> bytes:
        st = self._stat(node)
        return wire.ATTR_OUT.pack(*self._attr_timeout) + self._attr(node, st)

    def setattr(self, node: Node, request: Request) -> bytes:
        valid, _, size, atime, mtime, atime_ns, mtime_ns, mode, uid, gid = (
            wire.SETATTR_IN.unpack_from(request.body)
        )
        path, follow = self._target(node)
        if valid & (wire.SET_UID | wire.SET_GID):
            uid, gid = uid if valid & wire.SET_UID else -1, gid if valid & wire.SET_GID else -1
            os.chown(path, uid, gid, follow_symlinks=follow)
        if valid & wire.SET_MODE:
            os.chmod(path, stat.S_IMODE(mode))
        if valid & wire.SET_SIZE:
            os.truncate(path, size)
        if valid & (wire.SET_ATIME | wire.SET_MTIME):
            st = self._stat(node)
            accessed = atime * 10**9 + atime_ns if valid & wire.SET_ATIME else st.st_atime_ns
            modified = mtime * 10**9 + mtime_ns if valid & wire.SET_MTIME else st.st_mtime_ns
            os.utime(path, ns=(accessed, modified), follow_symlinks=follow)
        return self.getattr(node, request)

    def readlink(self, node: Node, request: Request) -> bytes:
        node.stat()
        return (
            os.readlink(b"", dir_fd=node.fd) if node.fd >= 0 else os.readlink(node.backing_path())
        )

    def statfs(self, node: Node, request: Request) -> bytes:
        fs = os.statvfs(self.nodes.by_id[wire.ROOT_ID].fd)
        return wire.STATFS_OUT.pack(
            fs.f_blocks, fs.f_bfree, fs.f_bavail, fs.f_files, fs.f_ffree,
            fs.f_bsize, fs.f_namemax, fs.f_frsize,
        )  # fmt: skip

    def getxattr(self, node: Node, request: Request) -> bytes:
        path, follow = self._target(node)
        return _sized(request, os.getxattr(path, request.names(8)[0], follow_symlinks=follow))

    def listxattr(self, node: Node, request: Request) -> bytes:
        path, follow = self._target(node)
        names = os.listxattr(path, follow_symlinks=follow)
        return _sized(request, b"".join(os.fsencode(name) + b"\0" for name in names))

    def setxattr(self, node: Node, request: Request) -> bytes:
        _, flags = wire.U32_PAIR.unpack_from(request.body)
        name, _, value = request.body[8:].partition(b"\0")
        path, follow = self._target(node)
        os.setxattr(path, name, value, flags, follow_symlinks=follow)
        return b""

    def removexattr(self, node: Node, request: Request) -> bytes:
        path, follow = self._target(node)
        os.removexattr(path, request.names()[0], follow_symlinks=follow)
        return b""

    # Names

    def mknod(self, node: Node, request: Request) -> bytes:
        mode, device = wire.U32_PAIR.unpack_from(request.body)
        name = request.names(16)[0]
        os.mknod(name, mode, device, dir_fd=node.fd)
        return self._new_entry(node, name, request)

    def mkdir(self, node: Node, request: Request) -> bytes:
        name = request.names(8)[0]
        os.mkdir(name, wire.U32.unpack_from(request.body)[0], dir_fd=node.fd)
        return self._new_entry(node, name, request)

    def symlink(self, node: Node, request: Request) -> bytes:
        name, target = request.names()[:2]
        os.symlink(target, name, dir_fd=node.fd)
        return self._new_entry(node, name, request)

    def link(self, node: Node, request: Request) -> bytes:
        path, follow = self._target(self.nodes.by_id[wire.U64.unpack_from(request.body)[0]])
        name = request.names(8)[0]
        os.link(path, name, dst_dir_fd=node.fd, follow_symlinks=follow)
        return self._entry(node, name)

    def unlink(self, node: Node, request: Request) -> bytes:
        name = request.names()[0]
        if victim := self.nodes.known(node, name):
            victim.hold()
        os.unlink(name, dir_fd=node.fd)
        return b""

    def rmdir(self, node: Node, request: Request) -> bytes:
        os.rmdir(request.names()[0], dir_fd=node.fd)
        return b""

    def rename(self, node: Node, request: Request) -> bytes:
        return self._rename(node, request, 0)

    def rename2(self, node: Node, request: Request) -> bytes:
        return self._rename(node, request, wire.U32.unpack_from(request.body, 8)[0])

    def _rename(self, parent: Node, request: Request, flags: int) -> bytes:
        new_parent = self.nodes.by_id[wire.U64.unpack_from(request.body)[0]]
        name, new_name = request.names(wire.NAME_OFFSETS[request.opcode])[:2]
        moved, replaced = self.nodes.known(parent, name), self.nodes.known(new_parent, new_name)
        if replaced:
            replaced.hold()
        checked(libc.renameat2(parent.fd, name, new_parent.fd, new_name, flags))
        if moved:
            moved.parent, moved.name = new_parent, new_name
        if replaced and flags & _RENAME_EXCHANGE:
            replaced.parent, replaced.name = parent, name
        return b""

    # Files

    def create(self, node: Node, request: Request) -> bytes:
        flags, mode = wire.U32_PAIR.unpack_from(request.body)
        name = request.names(16)[0]
        fd = os.open(name, flags & _OPEN_FLAGS | os.O_CREAT, mode, dir_fd=node.fd)
        entry = self._new_entry(node, name, request)
        self._files[fd] = self.nodes.by_id[wire.U64.unpack_from(entry)[0]]
        return entry + wire.OPEN_OUT.pack(fd)

    def open(self, node: Node, request: Request) -> bytes:
        flags = wire.U32.unpack_from(request.body)[0] & _OPEN_FLAGS
        st = node.stat()
        if node.fd < 0 and node.parent:
            fd = os.open(node.name, flags, dir_fd=node.parent.fd)
        else:
            fd = os.open(node.backing_path(), flags)
        if node.version != (st.st_size, st.st_ctime_ns):
            self._expire(node.id)
        self._files[fd] = node
        return wire.OPEN_OUT.pack(fd)

    def read(self, node: Node, request: Request) -> bytes:
        fd, offset, size = wire.IO_IN.unpack_from(request.body)
        return os.pread(fd, size, offset)

    def write(self, node: Node, request: Request) -> bytes:
        fd, offset, _ = wire.IO_IN.unpack_from(request.body)
        return wire.U32.pack(os.pwrite(fd, memoryview(request.body)[wire.IO_IN.size :], offset))

    def fallocate(self, node: Node, request: Request) -> bytes:
        fd, offset, size, mode = wire.FALLOCATE_IN.unpack_from(request.body)
        checked(libc.fallocate(fd, mode, ctypes.c_int64(offset), ctypes.c_int64(size)))
        return b""

    def flush(self, node: Node, request: Request) -> bytes:
        raise OSError(errno.ENOSYS, "so the kernel never asks again")

    def fsync(self, node: Node, request: Request) -> bytes:
        os.fsync(wire.U64.unpack_from(request.body)[0])
        return b""

    fsyncdir = fsync

    def release(self, node: Node, request: Request) -> bytes:
        (fd,) = wire.U64.unpack_from(request.body)
        del self._files[fd]
        os.close(fd)
        return b""

    # Listings

    def opendir(self, node: Node, request: Request) -> bytes:
        fd = os.open(node.backing_path(), os.O_RDONLY | os.O_DIRECTORY)
        self._listings[fd] = []
        return wire.OPEN_OUT.pack(fd)

    def readdir(self, node: Node, request: Request) -> bytes:
        return self._list(node, request, with_attributes=False)

    def readdirplus(self, node: Node, request: Request) -> bytes:
        return self._list(node, request, with_attributes=True)

    def releasedir(self, node: Node, request: Request) -> bytes:
        (fd,) = wire.U64.unpack_from(request.body)
        del self._listings[fd]
        os.close(fd)
        return b""

    def _list(self, node: Node, request: Request, with_attributes: bool) -> bytes:
        fd, offset, room = wire.IO_IN.unpack_from(request.body)
        if offset == 0 or not self._listings[fd]:
            self._listings[fd] = self._listing(node)
        listing, records = self._listings[fd], []
        for index in range(offset, len(listing)):
            name, inode, kind = listing[index]
            record = wire.DIRENT.pack(inode, index + 1, len(name), kind) + name
            record += bytes(-len(record) % 8)
            room -= len(record) + with_attributes * len(_NO_ENTRY)
            if room < 0:
                break
            if with_attributes:
                entry = _NO_ENTRY
                if name not in (b".", b".."):
                    with suppress(OSError):
                        entry = self._entry(node, name)
                records.append(entry)
            records.append(record)
        return b"".join(records)

    # Shared steps

    def _listing(self, folder: Node) -> Listing:
        kind = stat.S_IFDIR >> 12
        listing = [(b".", folder.inode, kind), (b"..", (folder.parent or folder).inode, kind)]
        with os.scandir(folder.backing_path()) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    regular = entry.is_file(follow_symlinks=False)
                    mode = stat.S_IFREG if regular else entry.stat(follow_symlinks=False).st_mode
                    listing.append((entry.name, entry.inode(), stat.S_IFMT(mode) >> 12))
        return listing

    def _entry(self, parent: Node, name: bytes) -> bytes:
        return self._describe(*self.nodes.look_up(parent, name))

    def _describe(self, node: Node, st: os.stat_result) -> bytes:
        (name_s, name_ns), (attr_s, attr_ns) = self._name_timeout, self._attr_timeout
        header = wire.ENTRY_OUT.pack(node.id, 0, name_s, attr_s, name_ns, attr_ns)
        return header + self._attr(node, st)

    def _attr(self, node: Node, st: os.stat_result) -> bytes:
        node.version = st.st_size, st.st_ctime_ns
        return wire.attr(st)

    def _new_entry(self, parent: Node, name: bytes, request: Request) -> bytes:
        if os.geteuid() == 0 and (request.uid or request.gid):
            gid = -1 if parent.stat().st_mode & stat.S_ISGID else request.gid
            os.chown(name, request.uid, gid, dir_fd=parent.fd, follow_symlinks=False)
        return self._entry(parent, name)

    def _stat(self, node: Node) -> os.stat_result:
        try:
            return node.stat()
        except OSError:
            return os.fstat(self._open_descriptor(node))

    def _target(self, node: Node) -> tuple[bytes, bool]:
        """A path to the node itself, and whether its last step must be followed to get there."""
        try:
            node.stat()
        except OSError:
            return b"/proc/self/fd/%d" % self._open_descriptor(node), True
        return node.backing_path(), node.fd >= 0 or not node.is_symlink

    def _open_descriptor(self, node: Node) -> int:
        """A file that lost its name behind the mount lives on for those who have it open."""
        for fd, owner in self._files.items():
            if owner is node:
                return fd
        raise OSError(errno.ESTALE, "gone from the backing folder")


def _sized(request: Request, value: bytes) -> bytes:
    (room,) = wire.U32.unpack_from(request.body)
    if room == 0:
        return wire.U32.pack(len(value))
    if len(value) > room:
        raise OSError(errno.ERANGE, "the caller's buffer is too small")
    return value
