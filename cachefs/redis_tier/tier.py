"""The shared tier as the keeper uses it: ask before the origin, and offer what the origin gave.

Asking for a block that is absent leaves a short-lived *claim* under its key, which the block then
overwrites. Other machines wait for that rather than read the same bytes from the origin. A claim
is a hint: whoever tires of waiting goes ahead. Any keeper thread may call, and nothing raises.
"""

from __future__ import annotations

import functools
import os
import threading
import time
from typing import Any, NamedTuple

from cachefs.attrs import Attrs
from cachefs.config import MountConfig
from cachefs.origin.folder import Origin
from cachefs.redis_tier import dataset
from cachefs.redis_tier.cluster import Cluster
from cachefs.redis_tier.entry import Entry
from cachefs.redis_tier.outbox import Outbox
from cachefs.redis_tier.server import Command
from cachefs.redis_tier.url import parse_url
from cachefs.state.board import Board
from cachefs.state.columns import Count
from cachefs.state.health import Health
from cachefs.store.record import Codec, DamagedError

_CLAIM_MS = 1000
_CLAIM_BYTES = 8  # shorter than any record
_FIRST_POLL_S, _LONGEST_POLL_S = 0.002, 0.05
_MOST_DISTRUSTED = 1 << 16
_COUNTS = {
    "hits": Count.SHARED_HITS,
    "misses": Count.SHARED_MISSES,
    "read_bytes": Count.SHARED_READ_BYTES,
    "offered_bytes": Count.SHARED_OFFERED_BYTES,
    "errors": Count.SHARED_ERRORS,
}


class Answer(NamedTuple):
    data: bytes | None = None
    is_damaged: bool = False


class _Decoders(threading.local):
    def __init__(self) -> None:
        self.codec = Codec()


class SharedTier:
    def __init__(self, config: MountConfig, origin: Origin, board: Board, health: Health) -> None:
        assert config.shared_url and config.shared_dataset, "see `admit_shared`"
        endpoint = parse_url(config.shared_url)
        self._url, self._dataset = endpoint.public_url, config.shared_dataset
        self._kind = dataset.kind_of(self._dataset)
        self._origin, self._board, self._health = origin, board, health
        self._distrusted: dict[object, None] = {}  # oldest first
        self._lock = threading.Lock()
        self._cluster = Cluster(endpoint, functools.partial(board.count, Count.SHARED_ERRORS))
        on_sent = functools.partial(board.count, Count.SHARED_OFFERED_BYTES)
        self._outbox = Outbox(self._cluster, config.compress, on_sent)
        self._claim = os.urandom(_CLAIM_BYTES)
        self._decoders = _Decoders()

    def start(self) -> None:
        """Tries the server first, so that the first read finds it, or `mount` warns."""
        if self._kind == dataset.MACHINE:
            self._health.warn(
                "shared dataset",
                "the origin does not tell other machines which dataset it is, so only mounts on "
                "this one share it; give all the same --shared-dataset NAME",
            )
        self._cluster.tend()
        self._report_health()
        self._health.repeat("shared-tend", self._tend)
        self._health.repeat("shared-offer", self._outbox.send_next)

    def entry(self, path: bytes, attrs: Attrs, block: range) -> Entry:
        """The inode number counts wherever all who use this dataset's name see the same one."""
        if self._kind in (dataset.GIVEN, dataset.SHARE):
            is_common = False
        else:
            is_common = self._kind != dataset.MACHINE or self._origin.is_stable(attrs.ino)
        return Entry.of(self._dataset, path, attrs if is_common else attrs._replace(ino=0), block)

    def distrust(self, attrs: Attrs) -> None:
        """The bytes of this version may have changed, so whatever is shared of it may be old."""
        with self._lock:
            self._distrusted[attrs.ino, attrs.version] = None
            if len(self._distrusted) > _MOST_DISTRUSTED:
                del self._distrusted[next(iter(self._distrusted))]

    def is_distrusted(self, attrs: Attrs) -> bool:
        return (attrs.ino, attrs.version) in self._distrusted

    def get(self, entry: Entry) -> Answer:
        """Without data, the caller is expected to fetch the block and `offer` it."""
        give_up_at, pause_s = time.monotonic() + _CLAIM_MS / 1000, _FIRST_POLL_S
        value = self._get_or_claim(entry)
        while _is_claim(value) and value != self._claim and time.monotonic() < give_up_at:
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_POLL_S)
            value = self._get_or_claim(entry)
        answer = self._answer(entry, value)
        if answer.data is None and not answer.is_damaged:
            self._board.count(Count.SHARED_MISSES)
        return answer

    def get_many(self, entries: list[Entry]) -> dict[Entry, Answer]:
        """What is there now, in one pipeline to each server. Claims nothing."""
        calls = [
            (group, server.send([("GET", e.key) for e in group], sum(len(e.block) for e in group)))
            for server, group in self._cluster.by_server(entries).items()
        ]
        return {
            entry: self._answer(entry, value)
            for group, pending in calls
            for entry, value in zip(group, pending() or [], strict=False)
            if value is not None and not _is_claim(value)
        }

    def has(self, entry: Entry) -> bool:
        server = self._cluster.server_for(entry)
        replies = server.send([("STRLEN", entry.key)])() if server else None
        return bool(replies and isinstance(replies[0], int) and replies[0] > _CLAIM_BYTES)

    def offer(self, entry: Entry, data: bytes, demanded: bool, replaces: bool = False) -> None:
        """Have the origin's bytes sent in the background. A reader never waits for that."""
        server = self._cluster.server_for(entry)
        if server and not server.is_read_only and (replaces or server.room_bytes > 0):
            self._outbox.put(entry, data, replaces, may_wait=not demanded)

    def flush(self) -> None:
        self._outbox.flush()

    def status(self) -> dict[str, Any]:
        self._report_health()
        working = [server for server in self._cluster.members if server.is_up]
        is_full = any(server.is_full for server in working)
        return {
            "url": self._url,
            "dataset": self._dataset,
            "state": "full" if is_full else "up" if working else "down",
            **{name: self._board.total(counter) for name, counter in _COUNTS.items()},
        }

    def _get_or_claim(self, entry: Entry) -> object:
        if not (server := self._cluster.server_for(entry)):
            return None
        commands: list[Command] = [("GET", entry.key)]
        if server.room_bytes > 0:
            commands.insert(0, ("SET", entry.key, self._claim, "NX", "PX", _CLAIM_MS))
        *claimed, value = server.send(commands, len(entry.block))() or [None]
        if claimed:
            server.excuses(claimed[0])
        return value

    def _answer(self, entry: Entry, value: object) -> Answer:
        if value is None or _is_claim(value):
            return Answer()
        if isinstance(value, Exception):
            self._cluster.doubt()
            return Answer()
        try:
            data = entry.decode(self._decoders.codec, value)
        except DamagedError:
            self._board.count(Count.SHARED_ERRORS)
            self._health.warn(
                "shared damage",
                "damaged data came from the shared cache and was fetched from the origin instead; "
                "check the server's memory and the network",
            )
            return Answer(is_damaged=True)
        self._board.count(Count.SHARED_HITS)
        self._board.count(Count.SHARED_READ_BYTES, len(data))
        return Answer(data)

    def _tend(self) -> None:
        self._cluster.wait_for_work()
        self._cluster.tend()
        self._report_health()

    def _report_health(self) -> None:
        members = self._cluster.members
        if down := [server for server in members if not server.is_up and server.trouble]:
            others = f" and {len(down) - 1} more" if len(down) > 1 else ""
            self._health.warn(
                "shared cache",
                f"cannot use the shared cache at {down[0].name}{others} ({down[0].trouble}); "
                "the origin answers in its place until it is back",
            )
        elif any(server.is_read_only for server in members):
            self._health.warn(
                "shared cache",
                "the shared cache refuses writes, so this mount only reads it; "
                "name a primary server, and a user that may SET and DEL",
            )
        else:
            self._health.clear("shared cache")


def _is_claim(value: object) -> bool:
    return isinstance(value, bytes) and len(value) == _CLAIM_BYTES
