"""Starts a slow origin in a process of its own and steers it. Safe to use from several threads."""

from __future__ import annotations

import os
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterable
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from tools import CHECKOUT
from tools.slow_origin.faults import ANY_OP, Rule
from tools.slow_origin.models import Network
from tools.slow_origin.quirks import QUIRKS
from tools.slow_origin.wire import OPS

DEFAULT_LATENCY_S = 0.002
_POLL_S = 0.002

AnyPath = str | bytes | os.PathLike[str]


class SlowOrigin:
    """Shows `backing` at `mountpoint` for the length of a `with` block.

    `latency_s` is 2 ms by default, or none with `disk`; `bandwidth` is in bytes per second.
    A change made in `backing` is a change "from elsewhere": it shows at the next open, and to
    `stat` within `attr_timeout_s`. Pass 0 to make the kernel ask every time. `quirks` names
    habits of real origins to take on; see `quirks.QUIRKS`.

    Operations: lookup, getattr, setattr, readlink, symlink, mknod, mkdir, unlink, rmdir, rename,
    link, open, create, read, write, fallocate, fsync, opendir, readdir, statfs, getxattr, setxattr,
    listxattr and removexattr; in a fault, "*" is all of them. A fault's `path` is a file or a
    folder, relative to the root or absolute.
    """

    def __init__(
        self,
        backing: AnyPath,
        mountpoint: AnyPath,
        latency_s: float | None = None,
        bandwidth: float | None = None,
        disk: bool = False,
        attr_timeout_s: float = 1.0,
        trace: bool = False,
        quirks: Iterable[str] = (),
    ) -> None:
        self.backing = Path(os.fsdecode(backing)).absolute()
        self.path = Path(os.fsdecode(mountpoint)).absolute()
        if latency_s is None:
            latency_s = 0.0 if disk else DEFAULT_LATENCY_S
        quirks = tuple(quirks)
        if unknown := set(quirks) - set(QUIRKS):
            raise ValueError(f"no quirk {min(unknown)!r}; choose from {sorted(QUIRKS)}")
        self._settings = Network(latency_s, bandwidth), disk, attr_timeout_s, trace, quirks
        self._lock = threading.Lock()

    def __enter__(self) -> SlowOrigin:
        self.path.mkdir(parents=True, exist_ok=True)
        self._control, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-S", "-m", "tools.slow_origin.server"],
                stdin=theirs.fileno(),
                cwd=CHECKOUT,
                start_new_session=True,  # Ctrl-C must not take the origin from under its users
            )
        try:
            self._exchange((str(self.backing), str(self.path), *self._settings))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.terminate()
        self._process.wait()
        self._control.close()

    @property
    def pid(self) -> int:
        return self._process.pid

    def counters(self) -> Counter[str]:
        """Calls by operation, all `calls`, `read_bytes`, `write_bytes` and `peak_concurrency`."""
        return self._call("counters")

    def trace(self) -> list[tuple[str, str]]:
        """Each call's operation and relative path, in order of arrival. Needs `trace=True`."""
        return self._call("trace")

    def reset(self) -> None:
        """Clears the counters and the trace."""
        self._call("reset")

    def set_latency(self, latency_s: float) -> None:
        self._call("set_latency", latency_s)

    def set_bandwidth(self, bytes_per_s: float | None) -> None:
        self._call("set_bandwidth", bytes_per_s)

    def fail(
        self, op: str, errno: int, path: AnyPath | None = None, times: int | None = None
    ) -> None:
        """Fails matching calls. The kernel itself retries a failed read-ahead, and ESTALE, once."""
        self._call("add_rule", Rule(_known(op), self._relative(path), times, errno))

    def hold(
        self, op: str, path: AnyPath | None = None, times: int | None = None, after: bool = False
    ) -> None:
        """Keeps matching calls waiting; with `after`, they take effect and the reply waits."""
        self._call("add_rule", Rule(_known(op), self._relative(path), times, after=after))

    def wait_held(self, count: int = 1, timeout_s: float = 10.0) -> list[tuple[str, str]]:
        """Returns the operations and paths of the held calls, once there are `count` of them."""
        deadline = time.monotonic() + timeout_s
        while len(held := self._call("held")) < count:
            if time.monotonic() > deadline:
                raise TimeoutError(f"{len(held)} of {count} calls were held after {timeout_s} s")
            time.sleep(_POLL_S)
        return held

    def release(self) -> None:
        """Ends every hold. The held calls go on, and meet any failure injected meanwhile."""
        self._call("release")

    def heal(self) -> None:
        """Ends every hold and every failure."""
        self._call("heal")

    def unmount(self) -> None:
        """Leaves an empty folder. Descriptors opened before give ENOTCONN from now on."""
        self._call("unmount")

    def remount(self) -> None:
        """Mounts afresh, whether mounted or not. Counters and faults stay."""
        self.unmount()
        self._call("mount")

    def _relative(self, path: AnyPath | None) -> bytes:
        relative = Path(os.fsdecode(path or ""))
        if relative.is_absolute():
            root = self.path if relative.is_relative_to(self.path) else self.backing
            relative = relative.relative_to(root)
        return os.fsencode("/".join(relative.parts))

    def _call(self, command: str, *arguments: object) -> Any:
        return self._exchange((command, arguments))

    def _exchange(self, message: object) -> Any:
        with self._lock:
            self._control.send(message)
            reply = self._control.recv()
        if isinstance(reply, OSError):
            raise reply
        return reply


def _known(op: str) -> str:
    if op != ANY_OP and op not in OPS.values():
        raise ValueError(f"no operation {op!r}; choose from {sorted(set(OPS.values()))}")
    return op
