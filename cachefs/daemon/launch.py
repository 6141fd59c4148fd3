"""`cachefs mount`: checks, starts the daemon, and returns once the mount answers."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from collections.abc import Callable
from typing import Any

# Before numpy loads: a process that forks must have no threads, and these would only idle.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

from cachefs.channel import Channel, below, mount_table
from cachefs.config import MountConfig
from cachefs.daemon.checks import prepare
from cachefs.daemon.supervisor import Supervisor
from cachefs.errors import CachefsError
from cachefs.service import logs

_READY = b"ready"
_STDERR = 2


def mount(config: MountConfig, on_ready: Callable[[dict[str, Any]], None]) -> int:
    """Calls `on_ready` with the status. In the foreground, returns only after the unmount."""
    inherited = _callers_descriptors()
    prepared = prepare(config)
    config = prepared.config

    def announce() -> None:
        with Channel(config.mountpoint) as channel:
            on_ready(channel.call("status"))

    try:
        supervisor = Supervisor(prepared)
        if config.foreground:
            logs.configure(config.cache_path, foreground=True)
            return supervisor.run(announce)
        _detach(supervisor, config, inherited)
    except CachefsError:
        if prepared.made_mountpoint:
            with contextlib.suppress(OSError):
                os.rmdir(config.mountpoint)
        raise
    announce()
    return 0


def _detach(supervisor: Supervisor, config: MountConfig, inherited: list[int]) -> None:
    is_automounted = any(
        row.filesystem == "autofs" and below(config.mountpoint, row.path) is not None
        for row in mount_table()
    )
    reading, writing = os.pipe()
    sys.stdout.flush()
    sys.stderr.flush()
    if pid := os.fork():
        os.close(writing)
        verdict = os.read(reading, 1 << 16)
        os.close(reading)
        if verdict != _READY:
            os.waitpid(pid, 0)
            failure = f"the daemon failed to start; see its log in {config.cache_path}"
            raise CachefsError(os.fsdecode(verdict) or failure)
        return

    def report_ready() -> None:
        if is_automounted:
            os.setsid()
        os.write(writing, _READY)

    code = 1
    try:
        # Only the automounter's own process group may pass its trigger. Others wait for this mount.
        if not is_automounted:
            os.setsid()
        os.close(reading)
        with open(os.devnull, "r+b", 0) as nothing:
            for fd in inherited:  # or its pipes and locks would last as long as the mount
                os.dup2(nothing.fileno(), fd)
        logs.configure(config.cache_path, foreground=False)
        code = supervisor.run(report_ready)
    except CachefsError as error:
        os.write(writing, os.fsencode(str(error)))
    except BaseException:
        logging.exception("the supervisor failed")
    finally:
        os._exit(code)


def _callers_descriptors() -> list[int]:
    """A closed standard one is filled, so that none of ours takes its number."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= _STDERR:
        pass
    os.close(fd)
    inherited = []
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the listing's own has gone
            if fd <= _STDERR or os.get_inheritable(fd):
                inherited.append(fd)
    return inherited
