"""The process that owns the mount, its descriptors and its shared memory, and replaces children.

It has no threads, never opens LMDB and never touches the origin after it has started, so nothing
that can hang or crash a child can happen to it. If it is killed, its children die with it, and
the mount gives errors until `cachefs mount` clears it.
"""

from __future__ import annotations

import contextlib
import gc
import logging
import math
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Protocol

from cachefs import limits, linux
from cachefs.channel import list_mounts
from cachefs.config import MountConfig
from cachefs.control.commands import Commands
from cachefs.daemon.checks import Prepared
from cachefs.daemon.keeper import Keeper
from cachefs.engines.direct import connection
from cachefs.engines.direct.engine import DirectEngine
from cachefs.engines.mounting import detach
from cachefs.errors import CachefsError
from cachefs.fs.filesystem import Filesystem
from cachefs.origin.folder import Origin
from cachefs.service import notify
from cachefs.state.board import FEEDER_LANE, KEEPER_LANE
from cachefs.state.columns import Flag
from cachefs.state.memory import shared_bytes
from cachefs.state.mount import MountState
from cachefs.store import folder

log = logging.getLogger(__name__)

_STOP_REQUESTS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
_SAVE_AND_EXIT = signal.SIGUSR1  # if the supervisor sent it
_FOR_THE_JOB = {
    signal.SIGUSR1,
    signal.SIGUSR2,
}  # a scheduler may send these to all of its processes
_CRASHES = {signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL}
_STARTS = 3
_PAUSE_S = 0.1  # before a child that failed by itself is replaced, as it may well fail again
_MOST_FALSE_STARTS = 30  # in a row; the requests that wait meanwhile cannot be interrupted
_SAVE_PATIENCE_S = 60.0
_MOST_DESCRIPTORS = 1 << 16
_STACK_BYTES = 2 << 20  # else each of hundreds of threads maps as much as `ulimit -s` says


class Engine(Protocol):
    roles: dict[int, str]
    survives_deaths: bool

    def mount(self) -> None:
        """In the supervisor, before any child."""

    def keep(self, state: MountState, filesystem: Filesystem, commands: Commands) -> None:
        """In the keeper. Returns, if ever, after the unmount."""

    def assist(self, state: MountState, lane: int) -> None:
        """In each other child. Likewise."""


def _engine(config: MountConfig) -> Engine:
    if config.engine == "direct":
        return DirectEngine(config)
    from cachefs.engines.libfuse import FusepyEngine

    return FusepyEngine(config)


class Supervisor:
    def __init__(self, prepared: Prepared, stopped_by: int | None = None) -> None:
        """With `stopped_by`, only that process's requests to stop are heeded."""
        self._stopped_by = stopped_by
        self._config = config = prepared.config
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, _MOST_DESCRIPTORS), hard))
        self._engine = _engine(config)
        self._state = MountState(config, prepared.label, max(self._engine.roles) + 1)
        self._state.roles = self._engine.roles
        self._origin = Origin(config, prepared.origin_fd, self._state.board, self._state.health)
        self._metrics = None
        if config.metrics:
            from cachefs.service import metrics

            self._metrics = metrics.listen(config.metrics)
        self._children: dict[int, int] = {}  # pid -> lane
        self._false_starts = 0
        self._keeper_began = shared_bytes(1)
        self._connection: int | None = None

    def run(self, on_ready: Callable[[], object]) -> int:
        state = self._state
        state.supervisor_pid = os.getpid()
        os.chdir("/")
        os.umask(0)
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD, *_FOR_THE_JOB, *_STOP_REQUESTS})
        linux.keep_heaps_small()
        threading.stack_size(_STACK_BYTES)
        if self._config.ttl_s != math.inf:
            with contextlib.suppress(OSError):
                state.inotify_fd = linux.inotify_init()
        gc.freeze()  # so that children keep sharing the supervisor's pages
        try:
            self._engine.mount()
            self._start()
            notify.ready()
            on_ready()
            log.info("serving %s at %s", self._config.origin, self._config.mountpoint)
            return self._watch()
        except BaseException:
            self._unmount()
            raise
        finally:
            self._stop_children()

    def _start(self) -> None:
        flags, starts = self._state.board.flags, 0
        while not (flags[Flag.LOADED] and self._find_connection()):
            if not self._children:
                starts += 1
                if starts > _STARTS:
                    if flags[Flag.LOADED] and self._config.engine == "fusepy":
                        connection.mount(self._config)  # meets the refusal that libfuse conceals
                    advice = limits.address_limit_advice()
                    raise CachefsError(
                        f"the daemon could not start; see its log in {self._config.cache_path}, "
                        "or run `cachefs doctor`"
                        + (f". If it lacks memory: {advice}" if advice else "")
                    )
                self._spawn(KEEPER_LANE)
            if (received := signal.sigtimedwait({signal.SIGCHLD, *_STOP_REQUESTS}, 0.002)) is None:
                continue
            if self._asks_to_stop(received):
                raise CachefsError("stopped before the mount was ready")
            self._reap()
        for lane in self._engine.roles.keys() - {KEEPER_LANE}:
            self._spawn(lane)

    def _watch(self) -> int:
        while True:
            vacant = self._fill_vacancies()
            received = signal.sigtimedwait(
                {signal.SIGCHLD, *_STOP_REQUESTS}, _PAUSE_S if vacant else 1.0
            )
            if received and self._asks_to_stop(received):
                notify.stopping()
                self._unmount()
                return 0
            ended = self._reap()
            if any(code == 0 for _, code in ended):  # it saw the unmount
                return 0
            if not all(self._may_replace(lane, code) for lane, code in ended):
                return 1  # and stay mounted: an error is safer for a job than an empty folder

    def _asks_to_stop(self, received: signal.struct_siginfo) -> bool:
        return received.si_signo in _STOP_REQUESTS and self._stopped_by in (None, received.si_pid)

    def _may_replace(self, lane: int, code: int) -> bool:
        role, killed = self._engine.roles[lane], code == -signal.SIGKILL
        if lane == KEEPER_LANE:
            self._false_starts = 0 if self._keeper_began[0] else self._false_starts + (not killed)
            self._keeper_began[0] = False
        if not self._engine.survives_deaths or self._false_starts >= _MOST_FALSE_STARTS:
            log.error("the %s died (status %d), and with it the mount", role, code)
            return False
        log.warning("replacing the %s, which died (status %d)", role, code)
        self._state.board.flags[Flag.RESTARTS] += 1
        if not killed:
            time.sleep(_PAUSE_S)
        return True

    def _fill_vacancies(self) -> bool:
        """Returns whether any is left: what killed a child may have been a lack of memory."""
        try:
            for lane in self._engine.roles.keys() - self._children.values():
                self._spawn(lane)
        except OSError as error:
            log.warning("cannot start a process (%s); trying again", error.strerror)
            return True
        return False

    def _reap(self) -> list[tuple[int, int]]:
        """The lanes whose processes have ended, with their exit codes."""
        ended = {}
        with contextlib.suppress(ChildProcessError):
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                ended[reaped[0]] = os.waitstatus_to_exitcode(reaped[1])
        flags, keeper = self._state.board.flags, self._state.board.pids[KEEPER_LANE]
        if keeper in self._children and keeper not in ended and _is_zombie(keeper):
            # Its other threads are stuck in a hung origin, and can do nothing more.
            with contextlib.suppress(ChildProcessError):
                time.sleep(0.05)
                pid, wait_status = os.waitpid(keeper, os.WNOHANG)
                ended[keeper] = os.waitstatus_to_exitcode(wait_status) if pid else -signal.SIGKILL
        lanes = [(self._children.pop(pid), ended[pid]) for pid in ended if pid in self._children]
        for lane, code in lanes:
            if lane == FEEDER_LANE:
                flags[Flag.FEEDING] = 0
            if lane == KEEPER_LANE:
                flags[Flag.METADATA_CRASHED] |= flags[Flag.IN_METADATA] and -code in _CRASHES
                flags[Flag.IN_METADATA] = 0
        return lanes

    def _spawn(self, lane: int) -> None:
        if pid := os.fork():
            self._children[pid] = lane
            self._state.board.pids[lane] = pid
            return
        code = 1
        try:
            linux.die_with_parent()
            if os.getppid() == self._state.supervisor_pid:
                linux.name_process(f"cachefs-{self._engine.roles[lane]}")
                for number in _STOP_REQUESTS:  # a service manager sends these to every process
                    signal.signal(number, signal.SIG_IGN)
                self._run_child(lane)
                code = 0
        except BaseException:
            log.exception("the %s failed", self._engine.roles[lane])
        finally:
            os._exit(code)

    def _run_child(self, lane: int) -> None:
        for path in self._config.content_folders:
            folder.leave_to_parent(path)
        if lane != KEEPER_LANE:
            self._engine.assist(self._state, lane)
            return
        sys.setswitchinterval(0.001)  # a reader's request should not wait long for bulk work
        keeper = Keeper(self._state, self._origin)
        keeper.start()

        def save_and_exit() -> None:
            while signal.sigwaitinfo({_SAVE_AND_EXIT}).si_pid != self._state.supervisor_pid:
                pass
            try:
                keeper.checkpoints.flush(clean=True)
            finally:
                os._exit(0)

        threading.Thread(target=save_and_exit, name="stop", daemon=True).start()
        if self._metrics:
            from cachefs.service import metrics

            metrics.serve(self._metrics, keeper.status.report)
        self._keeper_began[0] = True
        self._engine.keep(self._state, keeper.filesystem, keeper.commands)
        keeper.checkpoints.flush(clean=True)

    def _stop_children(self) -> None:
        for pid, lane in self._children.items():
            os.kill(pid, _SAVE_AND_EXIT if lane == KEEPER_LANE else signal.SIGKILL)
        for patience_s in (_SAVE_PATIENCE_S, 2.0):
            deadline = time.monotonic() + patience_s
            while self._children and time.monotonic() < deadline:
                signal.sigtimedwait({signal.SIGCHLD}, 0.05)
                self._reap()
                if KEEPER_LANE not in self._children.values():
                    deadline = min(deadline, time.monotonic() + 1.0)
            for pid in self._children:
                os.kill(pid, signal.SIGKILL)

    def _find_connection(self) -> bool:
        for mount in list_mounts():
            if mount.mountpoint == self._config.mountpoint:
                self._connection = mount.connection
        return self._connection is not None

    def _unmount(self) -> None:
        """Only if it is still ours: after a lazy unmount, another mount may have the place."""
        ours = self._connection
        self._connection = None
        if self._find_connection() and ours in (None, self._connection):
            with contextlib.suppress(OSError):
                detach(self._config.mountpoint, lazy=True, abort=True)


def _is_zombie(pid: int) -> bool:
    with open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b") ")[2].startswith(b"Z")
