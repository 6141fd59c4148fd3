"""Takes events from the hooks' sockets (`hook/link.py` lists them) and queues them.

It has a thread of its own that waits for nothing else, so a slow daemon never blocks the script.
A process that disconnects yields the event `gone`.
"""

from __future__ import annotations

import contextlib
import json
import os
import queue
import resource
import selectors
import socket
import struct
import threading
import uuid
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_CREDENTIALS = struct.Struct("iII")


class Event(NamedTuple):
    kind: str
    pid: int
    fields: dict[str, Any]
    connection: socket.socket

    def reply(self, **fields: Any) -> None:
        with contextlib.suppress(OSError):
            self.connection.send(json.dumps(fields).encode() + b"\n")


@dataclass
class _Peer:
    pid: int
    unparsed: bytearray = field(default_factory=bytearray)


class Listener:
    """`events` ends with None, after `stop` and everything that was sent before it."""

    def __init__(self) -> None:
        self.events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        # An abstract name, which needs no folder and cannot be left behind.
        self.address = f"cachefs-run-{uuid.uuid4().hex}"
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
        threading.Thread(target=self._serve, name="listener", daemon=True).start()

    def stop(self) -> None:
        os.eventfd_write(self._stop, 1)

    def _serve(self) -> None:
        try:
            while ready := [key for key, _ in self._selector.select() if key.fd != self._stop]:
                for key in ready:
                    if key.fileobj is self._server:
                        self._accept()
                    else:
                        self._receive(key.fileobj, key.data)  # type: ignore[arg-type]
        finally:
            self.events.put(None)

    def _accept(self) -> None:
        connection, _ = self._server.accept()
        connection.setblocking(False)
        who = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        pid, uid, _ = _CREDENTIALS.unpack(who)
        if uid == os.geteuid():  # the name has no modes, and plans are made with our rights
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
            self.events.put(Event("gone", peer.pid, {}, connection))
            return
        *lines, peer.unparsed = (peer.unparsed + data).split(b"\n")
        for fields in map(json.loads, lines):
            self.events.put(Event(fields.pop("kind"), peer.pid, fields, connection))
