"""Takes events from the hooks' sockets (`hook/tracker.py` lists them) and queues them.

It has a thread of its own that waits for nothing else, so a slow daemon never blocks the script.
A process that disconnects yields the event `gone`. If too much piles up, it hangs up on all hooks,
which then go quiet.
"""

from __future__ import annotations

import contextlib
import json
import os
import queue
import resource
import selectors
import socket
import threading
import uuid
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cachefs.orders.pytorch.hook.link import peer_of

ADDRESS_PREFIX = "cachefs-run-"
MAX_QUEUED_BYTES = 256 << 20  # several epochs of a million samples


class Event(NamedTuple):
    kind: str
    pid: int
    fields: dict[str, Any]
    connection: socket.socket

    def reply(self, **fields: Any) -> None:
        with contextlib.suppress(OSError):
            self.connection.send(json.dumps(fields).encode() + b"\n")


class _Line(NamedTuple):
    """An event as it was sent, which takes a fraction of the memory."""

    text: bytes
    pid: int
    connection: socket.socket


@dataclass
class _Peer:
    pid: int
    unparsed: bytearray = field(default_factory=bytearray)


class Listener:
    """The events end with None, after `stop` and everything that was sent before it.

    With `patience_s`, it also ends once every hook has left, or if none comes in that time.
    """

    def __init__(self, patience_s: float | None = None) -> None:
        self._patience_s = patience_s
        self._thread = threading.Thread(target=self._serve, name="listener", daemon=True)
        self._lines: queue.SimpleQueue[_Line | None] = queue.SimpleQueue()
        self._put_bytes = self._taken_bytes = 0  # each has one writer
        # An abstract name, which needs no folder and cannot be left behind.
        self.address = ADDRESS_PREFIX + uuid.uuid4().hex
        self._server = socket.socket(socket.AF_UNIX)
        self._server.bind("\0" + self.address)
        self._server.listen(socket.SOMAXCONN)
        self._stop = os.eventfd(0)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._server, selectors.EVENT_READ)
        self._selector.register(self._stop, selectors.EVENT_READ)

    def start(self) -> None:
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # a descriptor for every worker
        self._thread.start()

    def stop(self) -> None:
        os.eventfd_write(self._stop, 1)

    def join(self) -> None:
        self._thread.join()

    def next_event(self, timeout_s: float) -> Event | None:
        """For one thread. Raises `queue.Empty` if none comes in time."""
        if (line := self._lines.get(timeout=timeout_s)) is None:
            return None
        self._taken_bytes += len(line.text)
        fields = json.loads(line.text)
        return Event(fields.pop("kind"), line.pid, fields, line.connection)

    def _ready(self) -> list[selectors.SelectorKey]:
        attended = any(key.data for key in self._selector.get_map().values())
        events = self._selector.select(None if attended else self._patience_s)
        return [key for key, _ in events if key.fd != self._stop]

    def _serve(self) -> None:
        try:
            while ready := self._ready():
                for key in ready:
                    if key.fileobj is self._server:
                        self._accept()
                    else:
                        self._receive(key.fileobj, key.data)  # type: ignore[arg-type]
                if self._put_bytes - self._taken_bytes > MAX_QUEUED_BYTES:
                    self._hang_up()
                    break
        finally:
            self._server.close()
            self._lines.put(None)

    def _accept(self) -> None:
        connection, _ = self._server.accept()
        connection.setblocking(False)
        if (pid := peer_of(connection)) is not None:  # plans are made with our rights
            self._selector.register(connection, selectors.EVENT_READ, _Peer(pid))
        else:
            connection.close()

    def _receive(self, connection: socket.socket, peer: _Peer) -> None:
        try:
            data = connection.recv(1 << 20)
        except ConnectionError:
            data = b""
        if not data:
            self._selector.unregister(connection)
            connection.close()
            self._put(b'{"kind":"gone"}', peer.pid, connection)
            return
        if self._patience_s:
            self._patience_s = 0
        *lines, peer.unparsed = (peer.unparsed + data).split(b"\n")
        for line in lines:
            self._put(bytes(line), peer.pid, connection)

    def _put(self, text: bytes, pid: int, connection: socket.socket) -> None:
        self._put_bytes += len(text)
        self._lines.put(_Line(text, pid, connection))

    def _hang_up(self) -> None:
        for key in self._selector.get_map().values():
            if key.data:
                key.fileobj.close()  # type: ignore[union-attr]
        text = "stopped watching the script, which goes on: planning fell too far behind it"
        self._put(json.dumps({"kind": "notice", "text": text}).encode(), 0, self._server)
