"""All that reading an index needs of a mount: what a path is, and what a folder holds.

In this package a *path* is text relative to the origin's root, normalised, with "" for the root.
Its bytes are UTF-8 with surrogate escapes, whatever the locale.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from cachefs.channel import Mount, below

FILE, FOLDER, OUTSIDE, MISSING, FAILED = "fdl-?"  # the answers of the daemon's `probe`
PRESENT = FILE + FOLDER + OUTSIDE
LINK = "s"  # in a listing only
_BATCH_PATHS = 4000  # at the longest a path can be, this still fits one message
_LARGE_FOLDER_BYTES = 64 << 10

Probe = Callable[[bytes], bytes]  # NUL-ended paths -> one answer each


class Child(NamedTuple):
    name: str
    kind: str


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def from_os(name: str | bytes) -> str:
    return os.fsencode(name).decode("utf-8", "surrogateescape")


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder and name else folder or name


def blobs(paths: Sequence[str]) -> Iterator[bytes]:
    """`paths` as the command channel carries them, a message's worth at a time."""
    for start in range(0, len(paths), _BATCH_PATHS):
        yield encode("\0".join(paths[start : start + _BATCH_PATHS]) + "\0")


class View:
    def __init__(self, mount: Mount, probe: Probe) -> None:
        self.origin = from_os(mount.origin)
        self._mountpoint = from_os(mount.mountpoint)
        self._shown = from_os(mount.folder)
        self._probe = probe
        self._real_folder = functools.lru_cache(maxsize=4096)(self._follow_links)
        # (absolute folder, its path). The longer comes first, as one may lie in the other.
        self.roots = sorted(
            [(self._mountpoint, self._shown), (self.origin, "")], key=lambda root: -len(root[0])
        )

    def kinds(self, paths: Sequence[str]) -> str:
        return b"".join(map(self._probe, blobs(paths))).decode()

    def path_of(self, absolute: str) -> str | None:
        """The path for a normalised absolute name, or None if neither root leads to it."""
        path = self.under_roots(absolute)
        if path is None:
            folder, name = os.path.split(absolute)
            path = self.under_roots(os.path.join(self._real_folder(folder), name))
        return path

    def path_of_folder(self, name: str) -> str | None:
        """The path for a folder that the user named, by any route."""
        absolute = from_os(os.path.abspath(name))
        path = self.under_roots(absolute)
        return self.under_roots(self._real_folder(absolute)) if path is None else path

    def children(self, folder: str) -> Iterator[Child]:
        """Files, folders and symlinks, in the listing's order. Raises OSError."""
        with os.scandir(self._local(folder)) as entries:
            for entry in entries:
                if entry.is_file(follow_symlinks=False):
                    yield Child(from_os(entry.name), FILE)
                elif entry.is_dir(follow_symlinks=False):
                    yield Child(from_os(entry.name), FOLDER)
                elif entry.is_symlink():
                    yield Child(from_os(entry.name), LINK)

    def identity(self, folder: str) -> int:
        """The same for every name of one folder. Raises OSError."""
        return os.stat(self._local(folder)).st_ino

    def is_large_leaf(self, folder: str) -> bool:
        """Whether listing `folder` would be slow and show no subfolder."""
        try:
            status = os.stat(self._local(folder))
        except OSError:
            return False
        return status.st_nlink == 2 and status.st_size > _LARGE_FOLDER_BYTES

    def _local(self, path: str) -> bytes:
        rest = below("/" + path, "/" + self._shown)
        if rest is None:
            raise FileNotFoundError(f"{path} is not in the part that {self._mountpoint} shows")
        return encode(os.path.join(self._mountpoint, rest))

    def under_roots(self, absolute: str) -> str | None:
        for root, path in self.roots:
            if (rest := below(absolute, root)) is not None:
                return join(path, rest)
        return None

    @staticmethod
    def _follow_links(folder: str) -> str:
        return from_os(os.path.realpath(encode(folder)))
