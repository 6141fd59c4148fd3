"""The sessions of one `cachefs run`: with the mounts that the script reads, while it reads them.

An open session makes a mount busy, so no other mount is touched. Used by the watcher's thread
only. Any method may raise `ChannelError`, after which `close` gives a fresh start.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cachefs.channel import Channel, ChannelError, unpack_paths
from cachefs.orders.announce import Locator, place_of
from cachefs.orders.pytorch.opens import OpenLog


@dataclass
class Traffic:
    """What the mounts did while they were watched, for every program that reads them."""

    origin_wait_s: float = 0.0
    origin_bytes: int = 0
    evicted_bytes: int = 0
    cache_bytes_needed: int = 0


class Mounts:
    def __init__(self, chosen: list[str], log: OpenLog, say: Callable[[str], None]) -> None:
        self._chosen = chosen
        self._log = log
        self._say = say
        self._sessions: dict[int, Channel] = {}
        self._statuses: dict[int, dict[str, Any]] = {}
        self.locator = Locator(self._say_bypassed)
        self.bypassed = False
        self.traffic: Traffic | None = None

    @property
    def mountpoint(self) -> str | None:
        """Of some mount in use."""
        return next((session.mountpoint for session in self._sessions.values()), None)

    def watch_for(self, paths: list[str]) -> None:
        """Start watching the mounts that a dataset which mentions `paths` is likely to read."""
        self.locator = Locator(self._say_bypassed)  # the script may have mounted something
        named = self._holding([*paths, *self._chosen])
        if not named and not self._sessions and not self.bypassed:
            named = self._holding(["."]) or set(self.locator.mounts)
            if len(named) > 1:
                self._say("cannot tell which mount the script reads; name it with --mount")
                return
            if not named:
                self._say("nothing is mounted, so this run is only measured; see `cachefs mount`")
        for mount in named:
            self.session(mount)

    def session(self, mount: int) -> Channel:
        if mount not in self._sessions:
            if mount not in self.locator.mounts:
                raise ChannelError("a mount that the script read is gone")
            self._sessions[mount] = session = Channel(self.locator.mounts[mount].mountpoint)
            self._statuses[mount] = session.call("status")
            session.call("opens.watch")
            self._log.note_gap(time.monotonic())
            self.traffic = self.traffic or Traffic()
        return self._sessions[mount]

    def read_opens(self) -> None:
        for mount, session in self._sessions.items():
            reply, blob = session.exchange("opens.read")
            places = (place_of(mount, path) for path in unpack_paths(blob))
            self._log.add(reply["pids"], reply["times"], places)
            if reply["lost"]:
                self._log.note_gap(time.monotonic())

    def count_traffic(self) -> None:
        for mount, session in self._sessions.items():
            before, now = self._statuses[mount], session.call("status")
            self._statuses[mount] = now
            assert self.traffic
            self.traffic.origin_wait_s += max(0, now["origin_wait_s"] - before["origin_wait_s"])
            self.traffic.origin_bytes += max(0, now["origin_bytes"] - before["origin_bytes"])
            self.traffic.evicted_bytes += max(0, now["evicted_bytes"] - before["evicted_bytes"])
            if now["bottleneck"]:
                self.traffic.cache_bytes_needed = now["bottleneck"]["cache_bytes_needed"]

    def cancel(self, group: str) -> None:
        for session in self._sessions.values():
            session.call("plan.cancel", group=group)

    def same_file(self, one: bytes, other: bytes) -> bool:
        with contextlib.suppress(OSError):
            return os.path.samefile(self.locator.path(one) or "", self.locator.path(other) or "")
        return False

    def close(self) -> None:
        while self._sessions:
            self._sessions.popitem()[1].close()

    def _holding(self, paths: list[str]) -> set[int]:
        """The mounts that show `paths`, be they files, folders or symlinks to either."""
        mounts = set()
        for path in map(os.path.abspath, paths):
            mount = self.locator.mount_of(path) or self.locator.mount_of(os.path.realpath(path))
            if mount:
                mounts.add(mount.connection)
            elif path != os.getcwd():
                self.locator.place(os.fsencode(path) + b"/")  # warns if it is below an origin
        return mounts

    def _say_bypassed(self, message: str) -> None:
        self.bypassed = True
        self._say(message)
