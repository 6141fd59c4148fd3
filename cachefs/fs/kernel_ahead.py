"""Keeps the kernel's own read-ahead from fetching more through the mount than it would without.

A mount that root made reads ahead further than most origins do, which makes hits fast. But a fault
in a mapped file reads that much around it, and so does a decoder that reads a little in order. The
kernel gives each file the setting in force as it is opened. So the mount has the origin's setting
for a moment whenever a large file is opened that may have to be fetched.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from pathlib import Path

from cachefs.channel import list_mounts
from cachefs.state.columns import Flag
from cachefs.state.mount import MountState

_USUAL_KIB = 128
_LOWERED_S = 0.25


class KernelAhead:
    def __init__(self, state: MountState, origin_fd: int) -> None:
        self._mountpoint, self._flags = state.config.mountpoint, state.board.flags
        self._origin_device = os.fstat(origin_fd).st_dev
        self._setting: Path | None = None
        self._lock = threading.Lock()
        self._is_lowered = threading.Event()
        self._until = 0.0
        if self._flags[Flag.READ_AHEAD_KIB]:  # the last keeper died meanwhile
            self._is_lowered.set()

    def lower(self) -> None:
        """Call before the open is answered."""
        with self._lock, contextlib.suppress(OSError):
            self._until = time.monotonic() + _LOWERED_S
            if not self._is_lowered.is_set():
                self._is_lowered.set()
                ours, theirs = int(self._find().read_text()), self._of_the_origin()
                if theirs < ours:
                    self._flags[Flag.READ_AHEAD_KIB] = ours
                    self._find().write_text(str(theirs))

    def restore_when_due(self) -> None:
        """A thread's step."""
        self._is_lowered.wait()
        time.sleep(_LOWERED_S)
        with self._lock:
            if time.monotonic() >= self._until:
                with contextlib.suppress(OSError):
                    if kib := self._flags[Flag.READ_AHEAD_KIB]:
                        self._find().write_text(str(kib))
                self._flags[Flag.READ_AHEAD_KIB] = 0
                self._is_lowered.clear()

    def _find(self) -> Path:
        self._setting = self._setting or read_ahead_setting(self._mountpoint)
        return self._setting

    def _of_the_origin(self) -> int:
        try:
            return max(int(_setting(self._origin_device).read_text()), _USUAL_KIB)
        except OSError:
            return _USUAL_KIB


def read_ahead_setting(mountpoint: str) -> Path:
    """The file that holds a cachefs mount's read-ahead in KiB."""
    for mount in list_mounts():
        if mount.mountpoint == mountpoint:
            return _setting(os.makedev(0, mount.connection))
    raise FileNotFoundError(mountpoint)


def _setting(device: int) -> Path:
    return Path(f"/sys/class/bdi/{os.major(device)}:{os.minor(device)}/read_ahead_kb")
