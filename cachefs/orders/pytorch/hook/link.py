"""The hook's line to its listener: one connection a process, a line of JSON an event.

Any thread may send. If the other end is gone or stuck, the link goes quiet for good, and training
goes on. Times are `time.monotonic_ns()`. `tracker.py` lists the events, but for these:

notice    `text` for the user, to be said once.
sync      Asks for a line in reply, once all before it has been acted on.
gone      The process is ending.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import socket
import struct
import threading
from typing import Any, Iterator

from . import SOCKET_VARIABLE

SEND_TIMEOUT_S = 10.0
SYNC_TIMEOUT_S = 1.0  # the most that a slow daemon can add to the start of an epoch
MAX_WAITS = 3  # for syncs in a row; after that, none until the listener has caught up
FIND_TIMEOUT_S = 10.0  # an interpreter on a network filesystem may take seconds to start

_CREDENTIALS = struct.Struct("iII")


def peer_of(connection: socket.socket) -> int | None:
    """The process at the other end, if it is our user's: an abstract socket has no modes."""
    who = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(who)
    return pid if uid == os.geteuid() else None


def connect(address: str) -> socket.socket:
    """Raises OSError unless a process of our own user listens there."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(SEND_TIMEOUT_S)
        connection.connect("\0" + address)
        if peer_of(connection) is None:
            raise PermissionError("the listener is another user's")
    except BaseException:
        connection.close()
        raise
    return connection


class Link:
    def __init__(self, address: str | None) -> None:
        self._address = address
        self._python = ""
        self._socket: socket.socket | None = None
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def unless_given_a_listener_use(self, python: str) -> None:
        self._python = "" if self._address else python

    @property
    def up(self) -> bool:
        """The first use looks for the listener, so a script without a loader starts none."""
        if self._python:
            with self._lock, self.harmless():
                try:
                    if self._python:
                        self._address = _find_listener(self._python)
                        self.sync()  # the listener stays for as long as a hook is connected
                        atexit.register(self._leave)
                finally:
                    self._python = ""
        return bool(self._address)

    def send(self, kind: str, **fields: Any) -> None:
        line = json.dumps({"kind": kind, **fields}, separators=(",", ":")).encode() + b"\n"
        with self._lock:
            if not self._address:
                return
            try:
                if self._socket is None:
                    self._socket = connect(self._address)
                self._socket.sendall(line, socket.MSG_NOSIGNAL)
            except OSError:
                self._address = None
            except BaseException:  # Ctrl-C in the middle of a line: what follows would be garbage
                self._address = None
                raise

    def sync(self) -> dict[str, Any]:
        """Wait until all that was sent has been acted on. The reply is empty if that takes long."""
        with self._lock:
            self.send("sync")
            if not self._address or self._socket is None:
                return {}
            self._replies_due += 1
            received = b""
            self._socket.settimeout(SYNC_TIMEOUT_S if self._replies_due <= MAX_WAITS else 0)
            try:
                while self._replies_due:
                    piece = self._socket.recv(1 << 16)
                    if not piece:
                        return {}
                    received += piece
                    self._replies_due -= piece.count(b"\n")
                return json.loads(received.splitlines()[-1])
            except OSError:
                return {}
            finally:
                self._socket.settimeout(SEND_TIMEOUT_S)

    @contextlib.contextmanager
    def harmless(self) -> Iterator[None]:
        """Keeps a fault of the hook's own from the script: says so, and ends all watching."""
        try:
            yield
        except Exception as error:
            if _raised_by_signal_handler(error):
                raise
            self.send("notice", text=f"stopped watching the script, which goes on: {error!r}")
            self._address = None

    def _leave(self) -> None:
        """Have our plans dropped now: a container that ends with us takes the listener along."""
        self.send("gone")
        self.sync()

    def _reset(self) -> None:
        if self._socket is not None:
            with contextlib.suppress(OSError):
                self._socket.close()
        self._socket = None
        self._lock = threading.RLock()
        self._replies_due = 0


def _find_listener(python: str) -> str:
    """Another process asks the mounts, so that one which hangs cannot hold up the script."""
    import subprocess

    finder = subprocess.run(
        [python, "-E", "-m", "cachefs.orders.pytorch.standalone"],
        cwd=__file__.rpartition("/cachefs/orders/")[0],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        timeout=FIND_TIMEOUT_S,
    )
    return finder.stdout.decode().rpartition("\n")[2]  # a `sitecustomize` may print lines first


def _raised_by_signal_handler(error: Exception) -> bool:
    """Handlers run wherever the main thread happens to be, and what they raise is the script's.

    PyTorch reports a killed worker that way, and scripts their time limits.
    """
    import signal
    import traceback

    handlers = [signal.getsignal(number) for number in range(1, signal.NSIG)]
    codes = {getattr(getattr(each, "func", each), "__code__", None) for each in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


link = Link(os.environ.get(SOCKET_VARIABLE))
