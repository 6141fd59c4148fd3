"""The hook's line to the `cachefs run` process: one connection a process, a line of JSON an event.

Any thread may send. If the other end is gone or stuck, the link goes quiet for good, and training
goes on. Times are `time.monotonic_ns()`. The events, by their `kind`:

pass      A loader starts over: `loader`, `dataset` (names), `dataset_id`, `sharded`, `rank`,
          `workers` (pids), `persistent`, `places` (paths that the dataset mentions).
epoch     `loader` starts on a new order. `foreseen`: it is the one sent as upcoming;
          `interrupted`: the one before was not finished.
order     More `indices` of the current or `upcoming` order of `loader`, with `guesses` at each
          one's paths; `last` ends it; `repeat`: the upcoming order is the current again.
abandon   What was sent of `loader`'s order is wrong.
step      The script waited for `loader` from `start` to `end`, for its `phase`: start, batch, end.
fetch     A batch was loaded; see `fetches.py`.
notice    `text` for the user, to be said once.
sync      Asks for a line in reply, once all before it has been acted on.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
from typing import Any, Iterator

from . import SOCKET_VARIABLE

SEND_TIMEOUT_S = 10.0
SYNC_TIMEOUT_S = 1.0  # the most that a slow daemon can add to the start of an epoch


class Link:
    def __init__(self, address: str | None) -> None:
        self._address = address
        self._socket: socket.socket | None = None
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    @property
    def up(self) -> bool:
        return bool(self._address)

    def send(self, kind: str, **fields: Any) -> None:
        line = json.dumps({"kind": kind, **fields}, separators=(",", ":")).encode() + b"\n"
        with self._lock:
            if not self._address:
                return
            try:
                if self._socket is None:
                    self._socket = socket.socket(socket.AF_UNIX)
                    self._socket.settimeout(SEND_TIMEOUT_S)
                    self._socket.connect("\0" + self._address)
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
            self._socket.settimeout(SYNC_TIMEOUT_S)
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

    def _reset(self) -> None:
        if self._socket is not None:
            with contextlib.suppress(OSError):
                self._socket.close()
        self._socket = None
        self._lock = threading.RLock()
        self._replies_due = 0


def _raised_by_signal_handler(error: Exception) -> bool:
    """Handlers run wherever the main thread happens to be, and what they raise is the script's.

    PyTorch reports a killed worker that way, and scripts their time limits.
    """
    import signal
    import traceback

    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    codes = {getattr(getattr(each, "func", each), "__code__", None) for each in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


link = Link(os.environ.get(SOCKET_VARIABLE))
