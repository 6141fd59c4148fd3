"""Resolves symlinks by hand for --follow-symlinks, so that no path ever enters the mount."""

from __future__ import annotations

import errno
import os
import stat

from cachefs.config import MountConfig

MOST_LINKS = 40  # the kernel's own limit


class _NotFollowed(Exception):
    pass


class Links:
    def __init__(self, config: MountConfig, root_fd: int) -> None:
        self._root_fd = root_fd
        self._top_fd = os.open("/", os.O_PATH)
        self._origin = _names(os.fsencode(config.origin))
        self._mountpoint = _names(os.fsencode(config.mountpoint))
        self._public_only = config.allow_other

    def resolve(self, path: bytes, follow_last: bool) -> tuple[int, bytes]:
        """A descriptor and a path below it that is free of links.

        A link that cannot be followed is left in place, and shows as the link it is.
        """
        place, names = self._origin, _names(path)
        for number, name in enumerate(names, 1):
            place = [*place, name]
            if follow_last or number < len(names):
                try:
                    place = self._followed(place, [MOST_LINKS])
                except _NotFollowed:
                    place += names[number:]
                    break
        return self._split(place)

    def _followed(self, place: list[bytes], links_left: list[int]) -> list[bytes]:
        """`place` with its last name resolved; the names before are real folders."""
        if place == self._mountpoint:
            return self._origin
        fd, path = self._split(place)
        try:
            target = os.readlink(path or b".", dir_fd=fd)
        except OSError as error:
            if error.errno == errno.EINVAL:
                return place
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EACCES):
                raise _NotFollowed from None
            raise
        links_left[0] -= 1
        if links_left[0] < 0:
            raise _NotFollowed
        place = [] if target.startswith(b"/") else place[:-1]
        for name in _names(target):
            self._require_public(place)
            place = place[:-1] if name == b".." else self._followed([*place, name], links_left)
        return place

    def _require_public(self, folder: list[bytes]) -> None:
        # The kernel checks other users against the link's folders, never against the target's.
        if self._public_only:
            fd, path = self._split(folder)
            if not os.stat(path or b".", dir_fd=fd, follow_symlinks=False).st_mode & stat.S_IXOTH:
                raise _NotFollowed

    def _split(self, place: list[bytes]) -> tuple[int, bytes]:
        if place[: len(self._origin)] == self._origin:
            return self._root_fd, b"/".join(place[len(self._origin) :])
        return self._top_fd, b"/".join(place)


def _names(path: bytes) -> list[bytes]:
    return [name for name in path.split(b"/") if name not in (b"", b".")]
