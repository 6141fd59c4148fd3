"""The finder's process. It runs only on idle cores and has a GIL of its own, so it delays nobody.

A keeper cannot fork once it has threads, so it forks a starter before it has any. The starter
sleeps, and forks a finder whenever it is sent a socket. Finders thus share the tables' memory and
the loaded modules, hold no descriptor of the mount, and give all memory back when they end.
For the same reason the keeper cannot replace a starter, so each keeps a spare that takes its place.
"""

from __future__ import annotations

import contextlib
import functools
import os
import select
import socket
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NoReturn, cast

from cachefs import linux
from cachefs.infer.finder import Finder
from cachefs.infer.service import Service
from cachefs.state.tables import Tables


class Starter:
    def __init__(self, tables: Tables) -> None:
        """Call it while this process has one thread."""
        self._socket, theirs = socket.socketpair()
        if not os.fork():
            _as_child(lambda: _start_finders(theirs, tables))
        theirs.close()

    def run_finder(self, service: Service) -> None:
        """Answers its calls until it ends. EOFError or OSError if it was killed."""
        ours, theirs = socket.socketpair()
        with Connection(ours.detach()) as finder:
            with theirs:
                socket.send_fds(self._socket, [b"."], [theirs.fileno()])
            while isinstance(call := finder.recv(), tuple):
                finder.send(getattr(service, call[0])(*call[1]))
        if call:
            raise RuntimeError(f"the finder failed:\n{call}")


class _Keeper:
    """Stands for the keeper's `Service`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            self._connection.send((method, arguments))
            return self._connection.recv()

        return call


def _as_child(work: Callable[[], None]) -> NoReturn:
    try:
        linux.die_with_parent()
        work()
    finally:
        os._exit(0)


def _start_finders(keeper: socket.socket, tables: Tables) -> None:
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, keeper.fileno()}:
        with contextlib.suppress(OSError):
            os.close(fd)
    while not _has_hung_up(keeper):
        linux.name_process("cachefs-starter")
        to_spare, to_starter = socket.socketpair()
        with to_spare, to_starter:
            if spare := os.fork():
                to_starter.close()
                while to_spare not in wait([keeper, to_spare]):
                    if not (fds := socket.recv_fds(keeper, 1, 1)[1]):
                        return
                    _start_finder(fds[0], tables)
                os.waitpid(spare, 0)
            else:
                to_spare.close()
                linux.name_process("cachefs-spare")
                to_starter.recv(1)  # until the starter is gone


def _has_hung_up(keeper: socket.socket) -> bool:
    poller = select.poll()
    poller.register(keeper, select.POLLHUP)
    return bool(poller.poll(0))


def _start_finder(fd: int, tables: Tables) -> None:
    """Returns when it has ended."""
    with Connection(fd) as connection, contextlib.suppress(OSError):
        if not (finder := os.fork()):
            _as_child(functools.partial(_find, connection, tables))
        connection.close()
        os.waitpid(finder, 0)


def _find(connection: Connection, tables: Tables) -> None:
    linux.name_process("cachefs-finder")
    linux.reuse_freed_memory()
    with contextlib.suppress(OSError):  # a sandbox may forbid either
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        Path("/proc/self/oom_score_adj").write_text("1000")  # rather this than the training
    try:
        Finder(tables, cast(Service, _Keeper(connection))).run()
        connection.send("")
    except Exception:
        connection.send(traceback.format_exc())
