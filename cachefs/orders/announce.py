"""Telling mounts which files will be read next: `cachefs.announce`, and the parts that
`cachefs run` shares with it.

Only the standard library is imported, so the call costs a loader no dependency and no memory.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import operator
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from cachefs.channel import Channel, ChannelError, Mount, below, list_mounts, pack_paths

PATHS_PER_MESSAGE = 2048  # 8 MiB at PATH_MAX, half of what a message may hold

AnyPath = str | bytes | os.PathLike
Part = tuple[bytes, int, int]  # a place, an offset and a length

_log = logging.getLogger("cachefs")
_said: set[str] = set()


def announce(
    paths: Iterable[AnyPath | tuple[AnyPath, int, int]],
    *,
    name: str | None = None,
    group: str | None = None,
    base: AnyPath = "",
) -> int:
    """Tell cachefs that `paths` are about to be read in this order. Returns how many it was told.

    Paths are what the loader passes to `open`; relative ones start at `base`, else at the
    working folder. For a sample inside a large file, give `(path, offset, length)` in bytes.
    `name` labels the plan in `cachefs status`. Give one reader's successive epochs the same
    `group`, and each is dropped as soon as the next is being read.

    The call does not wait for any file. It is only a hint, so it never fails for want of a
    mount: paths outside one are skipped, and trouble is logged once to the `cachefs` logger.
    """
    if isinstance(paths, str | bytes | os.PathLike):
        raise TypeError("announce() takes an iterable of paths; put a single path in a list")
    locator = Locator(_warn_once)
    folder = os.fsencode(base)
    with contextlib.suppress(FileNotFoundError):  # the working folder was deleted
        folder = os.path.join(os.getcwdb(), folder)
    places = _placed(paths, folder, locator)
    with contextlib.ExitStack() as sessions:
        plan = Announcement(
            lambda mount: sessions.enter_context(Channel(locator.mounts[mount].mountpoint)),
            name or f"announced by process {os.getpid()}",
            group,
        )
        try:
            while piece := list(itertools.islice(places, PATHS_PER_MESSAGE)):
                plan.add(piece)
            plan.seal()
        except ChannelError as error:
            _warn_once(f"the order was not announced: {error}")
            return 0
    return plan.files


def _placed(items: Iterable[object], folder: bytes, locator: Locator) -> Iterator[bytes | Part]:
    """Those that are on a mount."""
    for item in items:
        path, span = (item, None) if isinstance(item, (str, bytes)) else _checked(item)
        path = os.path.join(folder, os.fsencode(path))
        place = locator.place(path) if path.startswith(b"/") else None
        if place and span is None:
            yield place
        elif place and span and span[1]:
            yield place, *span


def _checked(item: object) -> tuple[AnyPath, tuple[int, int] | None]:
    if isinstance(item, os.PathLike):
        return item, None
    expected = "announce() takes paths, or (path, offset, length) with whole numbers of bytes"
    if not isinstance(item, tuple | list) or len(item) != 3 or not isinstance(item[0], AnyPath):
        raise TypeError(f"{expected}, not {item!r:.200}")
    try:
        offset, length = map(operator.index, item[1:])
    except TypeError:
        raise TypeError(f"{expected}, not {item!r:.200}") from None
    if min(offset, length) < 0 or offset + length >= 1 << 63:
        raise ValueError(
            f"announce() needs an offset and a length from 0 up to 2**63: {item!r:.200}"
        )
    return item[0], (offset, length)


def _warn_once(message: str) -> None:
    if message not in _said:
        _said.add(message)
        _log.warning("cachefs: %s", message)


def place_of(mount: int, path: bytes) -> bytes:
    """A file as one compact value: its mount's connection number, and its path in the origin."""
    return b"%d:%s" % (mount, path)


def split_place(place: bytes) -> tuple[int, bytes]:
    mount, _, path = place.partition(b":")
    return int(mount), path


class Locator:
    """Turns absolute paths into places, at the cost of a dictionary look-up for most.

    It never enters a mount, where each new folder would cost a trip to the origin, and it does not
    look at files, so only symlinks to folders are followed. Mounts are those there at creation.
    """

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._binds = sorted(list_mounts(), key=lambda mount: -len(mount.mountpoint))
        self.mounts = {mount.connection: mount for mount in self._binds}
        self._prefixes: dict[bytes, bytes | None] = {}

    def place(self, path: bytes) -> bytes | None:
        """Where `path` is, or None if reading it would not go through a mount."""
        folder, _, name = path.rpartition(b"/")
        if b"\0" in path:
            return None
        if folder not in self._prefixes:
            self._prefixes[folder] = self._prefix(os.fsdecode(folder) or "/")
        prefix = self._prefixes[folder]
        return None if prefix is None else prefix + name

    def path(self, place: bytes) -> str | None:
        """An absolute path that shows `place`."""
        connection, path = split_place(place)
        for mount in self._binds:
            rest = below("/" + os.fsdecode(path), "/" + mount.folder)
            if mount.connection == connection and rest is not None:
                return os.path.join(mount.mountpoint, rest)
        return None

    def mount_of(self, folder: str) -> Mount | None:
        """The mount that shows `folder`, in which no symlink is left."""
        return next((m for m in self._binds if below(folder, m.mountpoint) is not None), None)

    def _prefix(self, folder: str) -> bytes | None:
        folder = self._resolve(folder)
        mount = self.mount_of(folder)
        if mount:
            inside = os.path.join(mount.folder, below(folder, mount.mountpoint) or "", "")
            return place_of(mount.connection, os.fsencode(inside))
        for mount in self._binds:
            if below(folder, mount.origin) is not None:
                self._warn(
                    f"files read from {mount.origin} bypass the cache; "
                    f"read them from {mount.mountpoint} instead"
                )
                break
        return None

    def _resolve(self, folder: str) -> str:
        resolved = "/"
        for name in folder.split("/"):
            resolved = os.path.normpath(os.path.join(resolved, name))
            if not self.mount_of(resolved) and os.path.islink(resolved):
                resolved = os.path.realpath(resolved)
        return resolved


class Announcement:
    """One order, handed over piece by piece as a plan on each mount that holds a part of it."""

    def __init__(self, session: Callable[[int], Channel], name: str, group: str | None) -> None:
        self._session = session
        self._name = name
        self._group = group
        self._plans: dict[int, tuple[Channel, int]] = {}
        self.files = 0

    def add(self, items: Sequence[bytes | Part]) -> None:
        for start in range(0, len(items), PATHS_PER_MESSAGE):
            self._add_piece(items[start : start + PATHS_PER_MESSAGE])
        self.files += len(items)

    def seal(self) -> None:
        for channel, plan in self._plans.values():
            channel.call("plan.seal", plan=plan, detach=True)

    def pending(self) -> int:
        """How many of the last items the mounts have yet to fetch ahead."""
        replies = (channel.call("plan.pending", plan=n) for channel, n in self._plans.values())
        return sum(reply["pending"] for reply in replies)

    def cancel(self) -> None:
        for channel, _ in self._plans.values():
            channel.call("plan.cancel", names=[self._name], group=self._group)

    def _add_piece(self, items: Sequence[bytes | Part]) -> None:
        by_mount: defaultdict[int, list[bytes]] = defaultdict(list)
        spans: defaultdict[int, dict[int, tuple[int, int]]] = defaultdict(dict)  # by path's place
        for item in items:
            mount, path = split_place(item if isinstance(item, bytes) else item[0])
            if not isinstance(item, bytes):
                spans[mount][len(by_mount[mount])] = item[1:]
            by_mount[mount].append(path)
        for mount, paths in by_mount.items():
            channel, plan = self._plans.get(mount) or self._open(mount)
            if its := spans[mount]:
                offsets, lengths = zip(
                    *(its.get(n, (0, 0)) for n in range(len(paths))), strict=True
                )
                channel.call(
                    "plan.add_parts", pack_paths(paths), plan=plan, offsets=offsets, lengths=lengths
                )
            else:
                channel.call("plan.add", pack_paths(paths), plan=plan)

    def _open(self, mount: int) -> tuple[Channel, int]:
        channel = self._session(mount)
        reply = channel.call("plan.open", name=self._name, group=self._group, fill=False)
        self._plans[mount] = channel, reply["plan"]
        return self._plans[mount]
