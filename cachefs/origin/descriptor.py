"""An open file of the origin."""

from __future__ import annotations

import os

from cachefs import linux


class Descriptor:
    """It closes with its last reference, so no thread can use a recycled number."""

    __slots__ = ("__weakref__", "fd", "sample", "user", "version")

    def __init__(self, fd: int, user: int | None = None) -> None:
        self.fd = fd
        self.user = user  # for whom it was opened, where the origin may refuse the daemon itself
        self.version: tuple[int, ...] | None = None  # of the file, as known when it was opened
        self.sample: tuple[int, bytes] | None = None  # an offset, and what was first read there

    @property
    def path(self) -> bytes:
        return linux.fd_path(self.fd)

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    def __enter__(self) -> Descriptor:
        return self

    def __exit__(self, *_: object) -> None:
        self.__del__()

    def __del__(self) -> None:
        try:  # noqa: SIM105 (a hot path)
            self.close()
        except OSError:
            pass  # a writer has had its errors from `flush`
