"""The sessions of one `cachefs run`: with the mounts that the script reads, while it reads them.

An open session makes a mount busy. So one that no dataset names is only *on trial*, and is let go
unless the first samples open a file there. Used by the watcher's thread only. Any method may raise
`ChannelError`, after which `close` gives a fresh start.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass
from typing import Any

from cachefs.channel import Channel, ChannelError, pack_paths, unpack_paths
from cachefs.orders.announce import Locator, place_of, split_place
from cachefs.orders.pytorch.opens import OpenLog

FULL_SHARE = 0.9  # of the limit
EVICTING_SHARE = 0.5  # below it, evictions were not for want of room

_TIERS = {
    "ram": "ram_bytes",
    "ssd": "ssd_bytes",
    "shared": "shared_bytes",
    "origin": "missed_bytes",
}


@dataclass
class Traffic:
    """What mounts did while they were watched, for every program that reads them. It adds up."""

    opens: int = 0
    origin_opens: int = 0
    origin_wait_s: float = 0.0
    origin_bytes: int = 0
    limit_bytes: int = 0
    full_caches: int = 0
    cache_bytes_needed: int = 0
    checking_mounts: int = 0  # those without `--ttl inf`
    # What the kernel asked for or was fed, by the tier that had it.
    ram_bytes: int = 0
    ssd_bytes: int = 0
    shared_bytes: int = 0
    missed_bytes: int = 0

    @property
    def bytes_by_tier(self) -> dict[str, int]:
        return {tier: getattr(self, name) for tier, name in _TIERS.items()}

    def count(self, before: dict[str, Any], now: dict[str, Any]) -> None:
        """Take in two of one mount's statuses."""
        origin_opens = now["opens_by_tier"]["origin"] - before["opens_by_tier"]["origin"]
        self.opens += max(0, now["opens"] - before["opens"])
        self.origin_opens += max(0, origin_opens)
        self.origin_wait_s += max(0, now["origin_wait_s"] - before["origin_wait_s"])
        self.origin_bytes += max(0, now["origin_bytes"] - before["origin_bytes"])
        for tier, size in now.get("bytes_by_tier", {}).items():  # an older daemon has none
            more = max(0, size - before["bytes_by_tier"][tier])
            setattr(self, _TIERS[tier], getattr(self, _TIERS[tier]) + more)
        self.limit_bytes, self.checking_mounts = now["limit_bytes"], now["ttl_s"] is not None
        share = EVICTING_SHARE if now["evicted_bytes"] > before["evicted_bytes"] else FULL_SHARE
        self.full_caches |= now["used_bytes"] >= share * now["limit_bytes"]
        if now["bottleneck"]:
            self.cache_bytes_needed = now["bottleneck"]["cache_bytes_needed"]


class Mounts:
    def __init__(self, chosen: list[str], log: OpenLog, say: Callable[[str], None]) -> None:
        self._chosen = chosen
        self._log = log
        self._say = say
        self._sessions: dict[int, Channel] = {}
        self._statuses: dict[int, dict[str, Any]] = {}
        self._traffic: dict[int, Traffic] = {}
        self._on_trial: set[int] = set()
        self.locator = Locator(self._say_bypassed)
        self.bypassed = False
        self.watched: set[str] = set()  # mount points, at any time

    @property
    def mountpoint(self) -> str | None:
        """Of some mount in use."""
        return next((session.mountpoint for session in self._sessions.values()), None)

    @property
    def traffic(self) -> Traffic | None:
        """None if the script is not known to read any mount."""
        parts = [astuple(self._traffic[mount]) for mount in self._traffic.keys() - self._on_trial]
        return Traffic(*map(sum, zip(*parts, strict=True))) if parts else None

    def watch_for(self, places: list[str], hints: list[str] | None = None) -> None:
        """Watch the mounts that a dataset mentions as `places`, and those that have been read.

        With `hints`, also try those that these name, or all of them if nothing else is known.
        """
        self.locator = Locator(self._say_bypassed)  # the script may have mounted something
        for path in places:
            self.locator.place(os.fsencode(path) + b"/")  # warns if it is below an origin
        known = self._holding([*places, *self._chosen])
        for mount in known | (self._traffic.keys() - self._on_trial) & self.locator.mounts.keys():
            self.session(mount)
        if not self.locator.mounts:
            self._say("nothing is mounted, so this run is only measured; see `cachefs mount`")
        if hints is not None:
            likely = self._holding(hints) if known or self.bypassed else set(self.locator.mounts)
            for mount in likely - self._sessions.keys():
                with contextlib.suppress(ChannelError):  # dead, or another user's
                    self._open(mount)
                    self._on_trial.add(mount)

    def session(self, mount: int) -> Channel:
        self._on_trial.discard(mount)
        return self._sessions.get(mount) or self._open(mount)

    def note_read(self, places: Iterable[bytes]) -> None:
        if self._on_trial:
            self._on_trial -= {split_place(place)[0] for place in places}

    def end_trials(self) -> None:
        for mount in list(self._on_trial):
            self._let_go(mount)

    def read_opens(self) -> None:
        for mount, (reply, blob) in self._ask_all(lambda each: each.exchange("opens.read")):
            places = (place_of(mount, path) for path in unpack_paths(blob))
            self._log.add(reply["pids"], reply["times"], places)
            if "reads" in reply:
                self._log.reads.add(mount, reply["reads"])
            if reply["lost"]:
                self._log.note_gap(time.monotonic())

    def count_traffic(self) -> None:
        for mount, status in self._ask_all(lambda each: each.call("status")):
            self._traffic[mount].count(self._statuses[mount], status)
            self._statuses[mount] = status

    def cancel(self, group: str) -> None:
        for mount in self._sessions.keys() - self._on_trial:
            self._sessions[mount].call("plan.cancel", group=group)

    def same_file(self, one: bytes, other: bytes) -> bool:
        with contextlib.suppress(OSError):
            return os.path.samefile(self.locator.path(one) or "", self.locator.path(other) or "")
        return False

    def leaves_by_symlink(self, place: bytes) -> bool:
        mount, path = split_place(place)
        return self.session(mount).exchange("probe", pack_paths([path]))[1] == b"l"

    def close(self) -> None:
        self.end_trials()
        while self._sessions:
            self._sessions.popitem()[1].close()

    def _open(self, mount: int) -> Channel:
        if mount not in self.locator.mounts:
            raise ChannelError("a mount that the script read is gone")
        with contextlib.ExitStack() as unless_opened:
            session = unless_opened.enter_context(Channel(self.locator.mounts[mount].mountpoint))
            self._statuses[mount] = session.call("status")
            session.call("opens.watch", reads=True)
            unless_opened.pop_all()
        self._sessions[mount] = session
        self._traffic.setdefault(mount, Traffic())
        self._log.note_gap(time.monotonic())
        self.watched.add(session.mountpoint)
        return session

    def _ask_all(self, ask: Callable[[Channel], Any]) -> list[tuple[int, Any]]:
        replies = []
        for mount, session in list(self._sessions.items()):
            try:
                replies.append((mount, ask(session)))
            except ChannelError:
                if mount not in self._on_trial:
                    raise
                self._let_go(mount)
        return replies

    def _let_go(self, mount: int) -> None:
        self._on_trial.remove(mount)
        self._sessions.pop(mount).close()
        del self._traffic[mount]

    def _holding(self, paths: list[str]) -> set[int]:
        """The mounts that show `paths`, be they files, folders or symlinks to either."""
        mount_of = self.locator.mount_of
        mounts = (mount_of(os.path.normpath(p)) or mount_of(os.path.realpath(p)) for p in paths)
        return {mount.connection for mount in mounts if mount}

    def _say_bypassed(self, message: str) -> None:
        self.bypassed = True
        self._say(message)
