"""One server: pipelines with a deadline, how much room it has, and a rest after each failure.

Pipelines run on the server's own threads, since a socket's time-out bounds neither a name lookup
nor a reply that trickles in. A server that has failed gets no calls until a probe succeeds, so
readers pay for an outage once. Any keeper thread may call, and nothing raises.
"""

from __future__ import annotations

import math
import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any

from redis import exceptions
from redis.connection import (
    AbstractConnection,
    Connection,
    SSLConnection,
    UnixDomainSocketConnection,
)

from cachefs.redis_tier.entry import KEY_PREFIX
from cachefs.redis_tier.url import Address, Endpoint

Command = tuple[str | bytes | int, ...]
# Waits for one reply to each command, a refusal being an exception object. None: the server failed.
Pending = Callable[[], list[Any] | None]

_CONNECTIONS = 8
_SLOWEST_BYTES_PER_S = 10 << 20  # a deadline grows with the data that is on its way
_READ_BYTES = 256 << 10
_SHORTEST_REST_S, _LONGEST_REST_S = 0.1, 5.0
_PROBE_EVERY_S = 2.0
# Stopping short of maxmemory keeps a server from evicting, whatever its policy. The rest is for
# its connections' buffers, and for what other machines send before they notice.
_USABLE_SHARE = 0.9
_SPARE_DISK_BYTES = 1 << 30  # Kvrocks needs room to compact, and fails on a disk that is full


class Server:
    def __init__(self, endpoint: Endpoint, address: Address, on_error: Callable[[], None]) -> None:
        self.address, self._endpoint, self._on_error = address, endpoint, on_error
        self.name = address if isinstance(address, str) else f"{address[0]}:{address[1]}"
        self.is_up = False
        self.trouble = ""  # why it is down
        self.is_read_only = False
        self._is_over_limit = False  # Kvrocks goes on refusing for a while after it shows room
        self.room_bytes = math.inf  # at the last probe
        self.booked_bytes = 0.0  # what this machine has taken of that since, at most
        self.probed_at = self.probe_at = 0.0
        self._rest_s = self._up_since = 0.0
        self._bytes_under_way = 0
        self._lock = threading.Lock()
        self._idle: deque[AbstractConnection] = deque()
        self._threads = futures.ThreadPoolExecutor(_CONNECTIONS, "shared")

    @property
    def is_full(self) -> bool:
        return self.room_bytes <= 0 or self._is_over_limit

    def send(self, commands: Sequence[Command], size: int = 0, probing: bool = False) -> Pending:
        """Start a pipeline that moves about `size` bytes."""
        with self._lock:
            self._bytes_under_way += size
            patience_s = self._endpoint.timeout_s + self._bytes_under_way / _SLOWEST_BYTES_PER_S
        deadline = time.monotonic() + patience_s
        future = self._threads.submit(self._run, commands, probing)

        def replies() -> list[Any] | None:
            try:
                return future.result(max(deadline - time.monotonic(), 0))
            except Exception as error:  # a garbled reply can make the parser raise anything
                future.cancel()
                self._fail(error, probing)
                return None
            finally:
                with self._lock:
                    self._bytes_under_way -= size

        return replies

    def probe(self) -> Callable[[], None]:
        """Start asking whether it works and how full it is. Call the result to learn it."""
        # Only a command with a key is refused by a cluster that is down.
        questions: list[Command] = [
            ("INFO", "memory"),
            ("INFO", "keyspace"),
            ("EXISTS", KEY_PREFIX),
        ]
        pending = self.send(questions, probing=True)

        def learn() -> None:
            if replies := pending():
                with self._lock:
                    self.probed_at = now = time.monotonic()
                    self.probe_at = now + _PROBE_EVERY_S
                    self.room_bytes, self.booked_bytes = _room_bytes(replies[:2]), 0
                    if not self.is_up:
                        self.is_up, self.is_read_only, self._up_since = True, False, now

        return learn

    def excuses(self, reply: object) -> bool:
        """Note the reply to a write. False for a refusal that room and rights do not explain."""
        if isinstance(reply, exceptions.OutOfMemoryError):
            self.room_bytes = 0
        elif isinstance(reply, Exception) and "max-db-size" in str(reply):
            self.room_bytes, self._is_over_limit = 0, True
        elif isinstance(reply, exceptions.ReadOnlyError | exceptions.NoPermissionError):
            self.is_read_only = True
        elif isinstance(reply, Exception):
            return False
        else:
            self.is_read_only = False
            self._is_over_limit &= reply != b"OK"
        return True

    def _run(self, commands: Sequence[Command], probing: bool) -> list[Any] | None:
        if not (self.is_up or probing):
            return None
        try:
            return self._exchange(self._idle.pop(), commands)
        except (IndexError, exceptions.ConnectionError):  # none was idle, or it had been closed
            return self._exchange(self._connection(), commands)

    def _exchange(self, connection: AbstractConnection, commands: Sequence[Command]) -> list[Any]:
        # The echo proves that replies and commands are still in step.
        echo = os.urandom(4).hex().encode()
        try:
            packed = connection.pack_commands([*commands, ("PING", echo)])
            connection.send_packed_command(packed)
            replies = [_reply(connection) for _ in commands]
            if connection.read_response() != echo:
                raise exceptions.InvalidResponse
        except BaseException:
            connection.disconnect()
            raise
        self._idle.append(connection)
        return replies

    def _connection(self) -> AbstractConnection:
        endpoint = self._endpoint
        settings: dict[str, Any] = endpoint.settings | {
            "protocol": 2,
            "socket_timeout": endpoint.timeout_s,
            "socket_connect_timeout": endpoint.timeout_s,
            "socket_read_size": _READ_BYTES,
        }
        if isinstance(self.address, str):
            return UnixDomainSocketConnection(self.address, **settings)  # type: ignore[abstract]
        kind = SSLConnection if endpoint.uses_tls else Connection
        return kind(host=self.address[0], port=self.address[1], **settings)

    def _fail(self, error: Exception, probing: bool) -> None:
        with self._lock:
            now = time.monotonic()
            if self.is_up and now - self._up_since > _LONGEST_REST_S:
                self._rest_s = 0.0  # else it answers probes, but not real work
            if self.is_up or probing:
                self._rest_s = min(max(2 * self._rest_s, _SHORTEST_REST_S), _LONGEST_REST_S)
                self.is_up, self.probe_at = False, now + self._rest_s
                self.trouble = _cause(error)
            self._idle.clear()
        self._on_error()


def _reply(connection: AbstractConnection) -> Any:
    try:
        return connection.read_response()
    except exceptions.ResponseError as refusal:
        if _is_cluster_down(refusal):
            raise
        return refusal.with_traceback(None)


def _is_cluster_down(error: Exception) -> bool:
    """Older versions of redis-py give it a class only on a cluster client's connections."""
    return isinstance(error, exceptions.ClusterDownError) or str(error).startswith("CLUSTERDOWN")


def _room_bytes(infos: list[object]) -> float:
    """Redis is bounded by memory, Kvrocks by a size on disk and by that disk. Unlimited if the
    server does not tell: it then refuses what it cannot hold."""
    text = b"".join(info for info in infos if isinstance(info, bytes))
    figures = {name: int(n) for name, n in re.findall(rb"(?m)^(\w+):(\d{1,20})\r", text)}
    bounds = [
        (b"maxmemory", b"used_memory", _USABLE_SHARE, 0),
        (b"max_db_size", b"used_db_size", _USABLE_SHARE, 0),
        (b"disk_capacity", b"used_disk_size", 1, _SPARE_DISK_BYTES),
    ]
    rooms = (
        figures[limit] * share - figures.get(used, 0) - spare
        for limit, used, share, spare in bounds
        if figures.get(limit)
    )
    return min(rooms, default=math.inf)


def _cause(error: Exception) -> str:
    """Never in the server's own words, which may repeat a command, and so the password."""
    if isinstance(error, exceptions.AuthenticationError):
        return "wrong or missing password"
    if isinstance(error, exceptions.TimeoutError | futures.TimeoutError):
        return "no answer in time"
    if isinstance(error, exceptions.BusyLoadingError):
        return "still loading"
    if _is_cluster_down(error):
        return "the cluster is down"
    if isinstance(error, exceptions.ConnectionError):
        return getattr(error.__context__, "strerror", None) or "connection lost"
    if isinstance(error, exceptions.ResponseError):
        return "the URL's user or database is refused"
    return "garbled answer"
