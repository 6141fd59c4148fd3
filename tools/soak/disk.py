"""A small ext4 disk on a loop device, and what can go wrong with it and its files. Needs root."""

from __future__ import annotations

import contextlib
import fcntl
import os
import random
import struct
import subprocess
from collections.abc import Iterator
from pathlib import Path

_EXT4_IOC_SHUTDOWN, _WITHOUT_FLUSHING = 0x8004587D, 2
_FSCK_GAVE_UP = 4


class Disk:
    """Mounted at `path` for the length of a `with` block."""

    def __init__(self, path: Path, size_bytes: int) -> None:
        self.path, self._image = path, path.with_suffix(".img")
        self._size_bytes = size_bytes

    def __enter__(self) -> Disk:
        self.path.mkdir()
        with open(self._image, "wb") as image:
            image.truncate(self._size_bytes)
        _run("mkfs.ext4", "-q", "-b", "4096", "-m", "0", self._image)
        self._mount()
        return self

    def __exit__(self, *_: object) -> None:
        _run("umount", "--lazy", self.path)
        self._image.unlink()

    def copy(self) -> Path:
        """What has reached the device, and so would survive a loss of power now."""
        copy = self._image.with_suffix(".copy")
        _run("cp", "--sparse=always", self._image, copy)
        return copy

    def swap_in(self, copy: Path) -> None:
        """Carry on from a copy, as after a reboot."""
        _run("umount", "--lazy", self.path)
        copy.replace(self._image)
        check = subprocess.run(["e2fsck", "-fy", self._image], capture_output=True, text=True)
        if check.returncode >= _FSCK_GAVE_UP:
            raise RuntimeError(f"the copy of the disk is beyond repair: {check.stdout}")
        self._mount()

    def set_read_only(self, read_only: bool) -> None:
        """The kernel allows this only while no file is open for writing."""
        _run("mount", "-o", "remount,ro" if read_only else "remount,rw", self.path)

    @contextlib.contextmanager
    def full(self) -> Iterator[None]:
        ballast = self.path / "ballast"
        with open(ballast, "wb", 0) as file:
            length, step = 0, self._size_bytes
            while step >= 4096:
                try:
                    os.posix_fallocate(file.fileno(), length, step)
                    length += step
                except OSError:
                    step //= 2
        try:
            yield
        finally:
            ballast.unlink()
            _keep(self.path)

    @contextlib.contextmanager
    def failing(self) -> Iterator[None]:
        """Every call gives EIO. Afterwards the disk is checked and mounted again."""
        fd = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.ioctl(fd, _EXT4_IOC_SHUTDOWN, struct.pack("I", _WITHOUT_FLUSHING))
        finally:
            os.close(fd)
        try:
            yield
        finally:
            self.swap_in(self.copy())

    def _mount(self) -> None:
        _run("mount", "-o", "loop", self._image, self.path)


@contextlib.contextmanager
def unwritable(folder: Path) -> Iterator[None]:
    """Refuses writes even to files that are open, as a disk does that turns read-only."""
    subprocess.run(["chattr", "-R", "+i", folder], capture_output=True)  # files come and go
    try:
        yield
    finally:
        subprocess.run(["chattr", "-R", "-i", folder], capture_output=True)
        _keep(folder)


def flip(path: Path, rng: random.Random, count: int) -> None:
    """Invert `count` bytes, anywhere in the file."""
    with open(path, "r+b", 0) as file:
        size = file.seek(0, os.SEEK_END)
        for place in rng.sample(range(size), min(count, size)):
            byte = os.pread(file.fileno(), 1, place) or b"\0"
            os.pwrite(file.fileno(), bytes([byte[0] ^ 0xFF]), place)


def _keep(folder: Path) -> None:
    """Or a loss of power could bring back the fault that has just been ended."""
    _run("sync", "--file-system", folder)


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
