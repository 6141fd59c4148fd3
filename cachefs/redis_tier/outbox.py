"""Blocks on their way to the server. One thread sends them; what cannot be sent is forgotten."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from cachefs.redis_tier.cluster import Cluster
from cachefs.redis_tier.entry import Entry
from cachefs.redis_tier.server import Command, Server
from cachefs.store.record import Codec

LIFETIME_S = 7 * 24 * 3600  # nothing else clears away old versions and datasets

_MOST_WAITING_BYTES = 32 << 20
_BATCH_BYTES = 2 << 20
_ENTRY_BYTES = 256  # what a block costs besides its data, here and in the server
_ALLOCATOR_FACTOR = 1.25  # the server rounds sizes up by as much as this
_ROOM_KNOWN_FOR_S = 0.1  # other machines fill it too
_PATIENCE_S = 2.0


class _Offer(NamedTuple):
    data: bytes
    replaces: bool


class Outbox:
    def __init__(self, cluster: Cluster, compress: bool, on_sent: Callable[[int], None]) -> None:
        self._cluster, self._codec, self._on_sent = cluster, Codec(compress), on_sent
        self._changed = threading.Condition()
        self._waiting: dict[Entry, _Offer] = {}
        self._waiting_bytes = self._offered = self._handled = 0

    def put(self, entry: Entry, data: bytes, replaces: bool, may_wait: bool) -> None:
        """`replaces`: what the server holds is wrong, and must go even if it is full."""
        with self._changed:
            has_room = self._changed.wait_for(
                lambda: self._waiting_bytes < _MOST_WAITING_BYTES, _PATIENCE_S if may_wait else 0
            )
            if entry in self._waiting:
                if replaces:  # the bytes that wait may be the wrong ones
                    self._waiting[entry] = _Offer(data, replaces)
            elif has_room:
                self._waiting[entry] = _Offer(data, replaces)
                self._waiting_bytes += len(data) + _ENTRY_BYTES
                self._offered += 1
                self._changed.notify_all()

    def flush(self) -> None:
        """Wait, but not for long, until all that was put so far has been dealt with."""
        with self._changed:
            target = self._offered
            self._changed.wait_for(lambda: self._handled >= target, _PATIENCE_S)

    def send_next(self) -> None:
        """The sender's step: one pipeline to each server."""
        batch = self._next_batch()
        try:
            groups = self._cluster.by_server(batch).items()
            for finish in [self._send(s, {e: batch[e] for e in entries}) for s, entries in groups]:
                finish()
        finally:
            with self._changed:
                for entry, offer in batch.items():
                    if self._waiting[entry] is offer:  # else its replacement has yet to go
                        self._waiting_bytes -= len(self._waiting.pop(entry).data) + _ENTRY_BYTES
                        self._handled += 1
                self._changed.notify_all()

    def _next_batch(self) -> dict[Entry, _Offer]:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting)
            batch, room = {}, _BATCH_BYTES
            for entry, offer in self._waiting.items():
                batch[entry] = offer
                room -= len(offer.data) + _ENTRY_BYTES
                if room <= 0:
                    break
            return batch

    def _send(self, server: Server, offers: dict[Entry, _Offer]) -> Callable[[], None]:
        is_outdated = time.monotonic() - server.probed_at > _ROOM_KNOWN_FOR_S
        if is_outdated or server.room_bytes - server.booked_bytes < 2 * _BATCH_BYTES:
            server.probe()()
        commands: list[tuple[Command, int]] = []  # each with the file data that it carries
        for entry, (data, replaces) in offers.items():
            if replaces:
                commands.append((("DEL", entry.key), 0))
            if server.booked_bytes < server.room_bytes:
                record = entry.encode(self._codec, data)
                server.booked_bytes += len(record) * _ALLOCATOR_FACTOR + _ENTRY_BYTES
                commands.append((("SET", entry.key, record, "EX", LIFETIME_S), len(data)))
        pending = server.send([command for command, _ in commands], sum(n for _, n in commands))

        def finish() -> None:
            for (_, size), reply in zip(commands, pending() or [], strict=False):
                if not server.excuses(reply):
                    self._cluster.doubt()
                elif reply == b"OK":
                    self._on_sent(size)

        return finish
