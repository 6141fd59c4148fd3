"""The fusepy engine: libfuse 2's threads inside the keeper, calling the filesystem by path.

libfuse keeps one kernel inode for each path and has no notifications, so this engine lets the
kernel keep only pages, until the next open. Even a name that is kept for a second does harm: it
gives EIO if the file has changed its kind, and if the file has gone, renaming it to itself
deadlocks libfuse.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import os
import stat
import threading
from typing import Any

from cachefs import channel
from cachefs.attrs import PREFERRED_IO_BYTES, Attrs
from cachefs.config import MountConfig
from cachefs.control.commands import Commands
from cachefs.engines.mounting import mount_options
from cachefs.engines.reopener import reopen_changed_files
from cachefs.engines.shared_inodes import SharedInodes
from cachefs.errors import CachefsError, changed_at_origin
from cachefs.fs.filesystem import Filesystem
from cachefs.fs.writing import Edit
from cachefs.hits.hits import Found, Hits
from cachefs.origin.caller import Caller
from cachefs.state.board import FIRST_SERVER_LANE, KEEPER_LANE
from cachefs.state.columns import ROOT
from cachefs.state.mount import MountState
from cachefs.tree.handles import READER, new_handle

try:
    import fuse
except OSError:
    raise CachefsError(
        "the fusepy engine needs libfuse 2; install libfuse2 (or libfuse2t64), or drop --engine"
    ) from None

_ENCODING = "latin-1"  # one character a byte, so that every name passes unchanged
_WANTED = 1 << 3 | 1 << 6 | 1 << 11  # ATOMIC_O_TRUNC, DONT_MASK and IOCTL_DIR
_REOPENER_LANE = FIRST_SERVER_LANE


class _Context(ctypes.Structure):
    """libfuse's `fuse_context`, of which fusepy leaves out the last field."""

    _fields_ = [*fuse.fuse_context._fields_, ("umask", fuse.c_mode_t)]


class _Table(ctypes.Structure):
    """libfuse's `fuse_operations`, to the end."""

    _fields_ = [
        *fuse.fuse_operations._fields_,
        *((name, ctypes.c_void_p) for name in ("poll", "write_buf", "read_buf", "flock")),
        (
            "fallocate",
            ctypes.CFUNCTYPE(
                ctypes.c_int,
                ctypes.c_char_p,
                ctypes.c_int,
                fuse.c_off_t,
                fuse.c_off_t,
                ctypes.POINTER(fuse.fuse_file_info),
            ),
        ),
    ]


class FusepyEngine:
    survives_deaths = False

    def __init__(self, config: MountConfig) -> None:
        self._config = config
        self.roles = {KEEPER_LANE: "keeper", _REOPENER_LANE: "reopener"}

    def mount(self) -> None:
        """libfuse mounts for itself, in the keeper."""

    def keep(self, state: MountState, filesystem: Filesystem, commands: Commands) -> None:
        config = self._config
        source = config.origin.replace("\\", "\\\\").replace(",", "\\,")
        options = dict.fromkeys(mount_options(config), True)
        fuse.fuse_operations = _Table
        _Binding(
            _Operations(state, filesystem, commands),
            os.fsencode(config.mountpoint).decode(_ENCODING),
            raw_fi=True,
            encoding=_ENCODING,
            foreground=True,
            fsname=os.fsencode(source).decode(_ENCODING),
            subtype="cachefs",
            use_ino=True,
            hard_remove=True,
            big_writes=True,
            nonempty=config.origin == config.mountpoint,
            entry_timeout=0,
            attr_timeout=0,
            **options,
        )

    def assist(self, state: MountState, lane: int) -> None:
        reopen_changed_files(state)


class _Binding(fuse.FUSE):
    """Passes on what fusepy drops: the handshake, fallocate, and times as they were given."""

    def init(self, conn: int) -> None:
        ctypes.cast(conn, ctypes.POINTER(ctypes.c_uint))[6] |= _WANTED

    def fallocate(self, path: bytes, mode: int, offset: int, length: int, info: Any) -> None:
        self.operations("fallocate", mode, offset, length, info.contents)

    def utimens(self, path: bytes, times: Any) -> None:
        pairs = [(t.tv_sec, t.tv_nsec) for t in (times.contents.actime, times.contents.modtime)]
        self.operations("utimens", path.decode(_ENCODING), *pairs)

    def ioctl(self, path: bytes, number: int, _: int, info: Any, flags: int, data: int) -> None:
        if number != channel.IOCTL_NUMBER:
            raise OSError(errno.ENOTTY, "not a command")
        answer = self.operations(
            "ioctl", info.contents.fh, ctypes.string_at(data, channel.FRAME_BYTES)
        )
        ctypes.memmove(data, answer, len(answer))


class _Operations:
    use_ns = True
    flag_nullpath_ok = flag_utime_omit_ok = 1

    def __init__(self, state: MountState, filesystem: Filesystem, commands: Commands) -> None:
        self._files, self._reading, self._writing, self._namespace = filesystem
        self._tables, self._health, self._commands = state.tables, state.health, commands
        self._hits = Hits(state, KEEPER_LANE)
        self._open: dict[int, tuple[int, int]] = {}  # libfuse's handle -> node, the keeper's handle
        self._new_links: dict[int, Found] = {}  # by thread, for the getattr that libfuse adds
        self._inodes, self._pids = SharedInodes(state.tables.birth), state.board.pids

    def __call__(self, name: str, *arguments: Any) -> Any:
        ticket = self._health.work.begin()
        try:
            self._files.note_caller(_caller())
            return getattr(self, name)(*arguments)
        except OSError as error:
            # ENOSYS from the origin would make the kernel stop asking for good.
            code = errno.EOPNOTSUPP if error.errno == errno.ENOSYS else error.errno
            raise OSError(code or errno.EIO, error.strerror) from None
        except Exception:
            self._health.unforeseen()
            raise OSError(errno.EIO, "internal error") from None
        finally:
            self._health.work.end(ticket)

    def init(self) -> None:
        """Its presence makes fusepy call `_Binding.init`."""

    def getattr(self, path: str | None, info: Any = None) -> dict[str, int]:
        if info and info.fh in self._open:
            found = self._files.getattr(self._open[info.fh][0])
            self._inodes.require_current(info.fh, is_read=False)
        elif threading.get_ident() in self._new_links:
            found = self._new_links.pop(threading.get_ident())
        else:
            find = functools.partial(self._found, path)
            found = self._inodes.tell(path or "", find, self._writing.is_ours, _caller().pid)
        attrs = Attrs._make(found[1])
        fields = {
            f"st_{name.removesuffix('_ns')}": value for name, value in attrs._asdict().items()
        }
        return {**fields, "st_blksize": PREFERRED_IO_BYTES}

    def readlink(self, path: str) -> str:
        return self._files.readlink(self._still(stat.S_IFLNK, path)).decode(_ENCODING)

    def open(self, path: str, info: Any) -> None:
        caller = _caller()
        if caller.pid == self._pids[_REOPENER_LANE]:
            info.fh = 0  # it wants nothing but that the kernel drops the pages
            return
        node, access = self._still(stat.S_IFREG, path), info.flags & (os.O_ACCMODE | os.O_TRUNC)
        if access == os.O_RDONLY:  # the origin itself judges a writer
            self._files.require_acl(node, caller)
        with self._tables.lock:
            hit = self._hits.open(node, access, caller.pid, caller.uid)
        self._opened(
            path, info, node, READER if hit else self._files.open(node, info.flags, caller)
        )

    def create(self, path: str, mode: int, info: Any) -> None:
        found, handle = self._namespace.create(
            *self._split(path), info.flags, mode, _umask(), _caller()
        )
        self._inodes.forget(path)
        self._opened(path, info, found[0], handle)

    def read(self, path: str | None, size: int, offset: int, info: Any) -> bytes:
        node, caller = self._open[info.fh][0], _caller()
        with self._tables.lock:
            self._hits.note_read(node, offset, size, caller.pid, caller.uid)
        data = self._reading.read(node, offset, size)
        self._inodes.require_current(info.fh, is_read=True)
        return data

    def write(self, path: str | None, data: bytes, offset: int, info: Any) -> int:
        append = bool(info.flags & os.O_APPEND and not info.writepage)
        return self._writing.write(*self._open[info.fh], offset, data, append, _caller())

    def fallocate(self, mode: int, offset: int, length: int, info: Any) -> None:
        self._writing.fallocate(*self._open[info.fh], mode, offset, length, _caller())

    def truncate(self, path: str | None, size: int, info: Any = None) -> None:
        node, handle = self._open[info.fh] if info else (self._node(path), READER)
        self._writing.setattr(node, handle, Edit(size=size), _caller())

    def flush(self, path: str | None, info: Any) -> None:
        if info.fh in self._open:
            self._writing.flush(*self._open[info.fh], _caller())

    def fsync(self, path: str | None, data_only: int, info: Any) -> None:
        self._writing.fsync(*self._open[info.fh], bool(data_only))

    def release(self, path: str | None, info: Any) -> None:
        if info.fh in self._open:
            self._inodes.closed(info.fh)
            self._files.release(*self._open.pop(info.fh))

    def opendir(self, path: str) -> int:
        if not (caller := _caller()).is_owner:
            self._files.require_acl(self._node(path), caller)
        return self._files.opendir()

    def readdir(self, path: str | None, handle: int) -> list[tuple[str, dict[str, int], int]]:
        return [
            (name.decode(_ENCODING), {"st_ino": ino, "st_mode": kind << 12}, 0)
            for name, ino, kind in self._files.list_now(self._node(path), _caller())
        ]

    def fsyncdir(self, path: str | None, data_only: int, handle: int) -> None:
        self._writing.fsync(self._node(path), READER, bool(data_only))

    def releasedir(self, path: str | None, handle: int) -> None:
        self._files.releasedir(handle)
        self._commands.end_session(handle)

    def ioctl(self, handle: int, frame: bytes) -> bytes:
        return self._commands.frame(handle, _caller(), frame)

    def mkdir(self, path: str, mode: int) -> None:
        self._namespace.mkdir(*self._split(path), mode, _umask(), _caller())

    def mknod(self, path: str, mode: int, device: int) -> None:
        self._namespace.mknod(*self._split(path), mode, device, _umask(), _caller())

    def symlink(self, path: str, target: str) -> None:
        found = self._namespace.symlink(*self._split(path), target.encode(_ENCODING), _caller())
        self._new_links[threading.get_ident()] = found

    def link(self, path: str, existing: str) -> None:
        self._namespace.link(self._node(existing), *self._split(path), _caller())

    def unlink(self, path: str) -> None:
        self._namespace.remove(*self._split(path), False, _caller())
        self._inodes.forget(path)

    def rmdir(self, path: str) -> None:
        self._namespace.remove(*self._split(path), True, _caller())

    def rename(self, old: str, new: str) -> None:
        with self._inodes.renaming(old, new):
            self._namespace.rename(*self._split(old), *self._split(new), 0, _caller())

    def chmod(self, path: str, mode: int) -> None:
        self._edit(path, Edit(mode=mode))

    def chown(self, path: str, uid: int, gid: int) -> None:
        self._edit(path, Edit(uid=uid, gid=gid))

    def utimens(self, path: str, atime: tuple[int, int], mtime: tuple[int, int]) -> None:
        self._edit(path, Edit(atime=atime, mtime=mtime))

    def access(self, path: str, mask: int) -> None:
        self._files.access(self._node(path), mask, _caller())

    def statfs(self, path: str) -> dict[str, int]:
        figures = self._files.statfs()
        return {name: getattr(figures, name) for name in dir(figures) if name.startswith("f_")}

    def getxattr(self, path: str, name: str) -> bytes:
        return self._files.getxattr(self._node(path), name.encode(_ENCODING), _caller())

    def listxattr(self, path: str) -> list[str]:
        return self._files.listxattr(self._node(path), _caller()).decode(_ENCODING).split("\0")[:-1]

    def setxattr(self, path: str, name: str, value: bytes, flags: int) -> None:
        self._writing.setxattr(self._node(path), name.encode(_ENCODING), value, flags, _caller())

    def removexattr(self, path: str, name: str) -> None:
        self._writing.removexattr(self._node(path), name.encode(_ENCODING), _caller())

    def _edit(self, path: str, edit: Edit) -> None:
        self._writing.setattr(self._node(path), READER, edit, _caller())

    def _opened(self, path: str, info: Any, node: int, handle: int) -> None:
        info.fh = new_handle()
        self._open[info.fh] = node, handle
        info.direct_io = not self._inodes.opened(path, info.fh, node, _caller().pid)

    def _found(self, path: str | None) -> Found:
        if path is None:
            raise OSError(errno.ENOENT, "unlinked")
        if path == "/":
            return self._files.getattr(ROOT)
        return self._child(*self._split(path))

    def _child(self, parent: int, name: bytes) -> Found:
        found = self._files.lookup(parent, name)
        if found is None:
            raise OSError(errno.ENOENT, "no such file")
        return found

    def _node(self, path: str | None) -> int:
        return ROOT if path == "/" else self._found(path)[0]

    def _still(self, kind: int, path: str) -> int:
        """The kernel has just seen `path` as of this kind. If it is not, have it look again."""
        try:
            node = self._node(path)
        except FileNotFoundError:
            raise changed_at_origin() from None
        if stat.S_IFMT(self._tables.modes[node]) != kind:
            raise changed_at_origin()
        return node

    def _split(self, path: str) -> tuple[int, bytes]:
        *folders, name = path[1:].encode(_ENCODING).split(b"/")
        parent, caller = ROOT, _caller()
        for folder in folders:
            self._files.require_acl(parent, caller, to_search=True)
            parent = self._child(parent, folder)[0]
            if not stat.S_ISDIR(self._tables.modes[parent]):
                raise OSError(errno.ENOTDIR, "not a folder")
        self._files.require_acl(parent, caller, to_search=True)
        return parent, name


def _caller() -> Caller:
    return Caller(*fuse.fuse_get_context())


def _umask() -> int:
    return ctypes.cast(fuse._libfuse.fuse_get_context(), ctypes.POINTER(_Context)).contents.umask
