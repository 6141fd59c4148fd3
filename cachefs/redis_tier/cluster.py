"""Which server holds a key: the one in the URL, or a member of the Redis Cluster that it is in.

redis-py's cluster client retries and rediscovers on the caller's time. Here a key whose server is
away is simply a miss, the other members carry on, and one background thread does the repairs.
"""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from cachefs.redis_tier.entry import Entry
from cachefs.redis_tier.server import Server
from cachefs.redis_tier.url import Address, Endpoint

_SURVEY_EVERY_S = 0.5  # while in doubt
_PAUSE_S = 0.02


class Cluster:
    def __init__(self, endpoint: Endpoint, on_error: Callable[[], None]) -> None:
        self._endpoint, self._on_error = endpoint, on_error
        self._seed = Server(endpoint, endpoint.address, self.doubt)
        self._slots: list[Server | None] = []  # empty for a lone server
        self.members = [self._seed]  # those that hold keys
        self._in_doubt, self._survey_at = True, 0.0
        self._wake = threading.Event()

    def server_for(self, entry: Entry) -> Server | None:
        """None while it is down."""
        server = slots[key_slot(entry.key)] if (slots := self._slots) else self._seed
        return server if server and server.is_up else None

    def by_server(self, entries: Iterable[Entry]) -> dict[Server, list[Entry]]:
        """Leaves out those whose server is down."""
        groups = defaultdict(list)
        for entry in entries:
            if server := self.server_for(entry):
                groups[server].append(entry)
        return groups

    def doubt(self) -> None:
        """A call failed or was refused, perhaps because its key has moved."""
        self._on_error()
        self._in_doubt = True
        self._wake.set()

    def wait_for_work(self) -> None:
        due_at = min(server.probe_at for server in self._to_probe())
        if self._in_doubt:
            due_at = min(due_at, self._survey_at)
        self._wake.wait(max(due_at - time.monotonic(), _PAUSE_S))
        self._wake.clear()

    def tend(self) -> None:
        """Probe the servers that are due, and find out anew who holds what."""
        self._probe()
        if self._in_doubt and time.monotonic() >= self._survey_at:
            self._survey_at = time.monotonic() + _SURVEY_EVERY_S
            guide = next((s for s in (*self.members, self._seed) if s.is_up), None)
            if guide is None:
                self._survey_at = min(server.probe_at for server in self._to_probe())
            elif replies := guide.send([("CLUSTER", "SLOTS")])():
                self._in_doubt = False
                self._adopt(replies[0], guide)
                self._probe()

    def _to_probe(self) -> set[Server]:
        """The URL's name may lead to a cluster whose members have all been replaced."""
        is_lost = not any(server.is_up for server in self.members)
        return {*self.members, self._seed} if is_lost else set(self.members)

    def _probe(self) -> None:
        now = time.monotonic()
        for learn in [server.probe() for server in self._to_probe() if server.probe_at <= now]:
            learn()

    def _adopt(self, layout: Any, guide: Server) -> None:
        if isinstance(layout, Exception):  # it is in no cluster
            if guide is self._seed:
                self._slots, self.members = [], [guide]
            return
        known: dict[Address, Server] = {s.address: s for s in (*self.members, self._seed)}
        slots: list[Server | None] = [None] * REDIS_CLUSTER_HASH_SLOTS
        try:
            for first, last, (host, port, *_), *_ in layout:
                # No host means the one that was asked.
                address = (host.decode(), int(port)) if host else _beside(guide.address, int(port))
                if address not in known:
                    known[address] = Server(self._endpoint, address, self.doubt)
                for slot in range(first, last + 1):
                    slots[slot] = known[address]
        except (AttributeError, IndexError, TypeError, ValueError):
            self.doubt()
            return
        self._in_doubt |= None in slots  # a cluster that is still being formed
        if members := [server for server in dict.fromkeys(slots) if server]:
            self._slots, self.members = slots, members


def _beside(address: Address, port: int) -> Address:
    return address if isinstance(address, str) else (address[0], port)
