"""The process that keeps a daemon for as long as jobs use it. `job_mounts` starts it.

The daemon is its child, and covers the origin in a mount namespace of its own. Each job that
connects gets one message: the settings in use and a copy of that mount, or an error. A job holds
its connection until it ends, in whatever way; after the last, the daemon saves and exits. No mount
is ever made where the machine sees it, so whatever is killed, none is left behind.

The holder itself stays outside the daemon's user namespace, where all users would look alike.
"""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import select
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from cachefs import linux
from cachefs.config import MountConfig
from cachefs.daemon import namespaces
from cachefs.errors import CachefsError

MESSAGE_BYTES = 1 << 16

_READY = b"ready"
_PAUSE_S = 0.02
# A scheduler sends these to all of a job's processes, and the job then needs its data to finish.
_FOR_THE_JOB = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


class Order(NamedTuple):
    """What the first job hands to the holder."""

    config: MountConfig
    working_folder: str
    server_fd: int  # a socket that listens, with that job waiting at it
    step: tuple[str, str]  # see `job_mounts._scheduler_step`


class Answer(NamedTuple):
    order: Order
    error: str | None


def no_namespace(error: OSError) -> CachefsError:
    return CachefsError(
        f"cannot give the job a mount of its own ({error.strerror}), which takes root or user "
        "namespaces; use `cachefs mount ORIGIN MOUNT`, and `cachefs run` without --origin"
    )


def main() -> None:
    order: Order = pickle.load(sys.stdin.buffer)
    for number in _FOR_THE_JOB:
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if os.fork():  # or it would be found and killed with the first job's children
        os._exit(0)
    server = socket.socket(fileno=order.server_fd)
    reading, writing = os.pipe()
    supervisor = _fork(lambda: _supervise(order, writing, reading))
    os.close(writing)
    os.chdir("/")
    linux.name_process("cachefs-holder")
    verdict = os.read(reading, MESSAGE_BYTES)
    if verdict == _READY:
        jobs = _serve(server, order, supervisor)
    else:
        jobs = [job] if (job := _accept(server)) else []
        failure = f"the daemon failed to start; see its log in {order.config.cache_path}"
        for job in jobs:
            job.send(pickle.dumps(Answer(order, os.fsdecode(verdict) or failure)))
    # Until the cache folder is free, the last job waits for its end and a new one for its answer.
    while not os.waitpid(supervisor, os.WNOHANG)[0]:
        os.kill(supervisor, signal.SIGTERM)  # again, as one that meets a scheduler's is lost
        time.sleep(_PAUSE_S)


def _fork(work: Callable[[], None]) -> int:
    return os.fork() or _finish(work)


def _finish(work: Callable[[], None]) -> NoReturn:
    try:
        work()
    except BaseException:
        logging.exception("a job's mount failed")
    finally:
        os._exit(0)


def _supervise(order: Order, verdict_fd: int, holders_fd: int) -> None:
    os.close(order.server_fd)
    os.close(holders_fd)  # so that the verdict fails, and we end, if the holder is dead by then
    holder = os.getppid()
    try:
        try:
            # The kernel lets nobody write to a file whose owner has no id in the mount's user
            # namespace. With these ids all files look like ours, and the origin is the judge.
            namespaces.unshare(*namespaces.overflow_ids())
        except OSError as error:
            raise no_namespace(error) from None
        linux.die_with_parent(signal.SIGTERM)
        with contextlib.suppress(OSError):
            os.chdir(order.working_folder)

        from cachefs.daemon.checks import prepare
        from cachefs.daemon.supervisor import Supervisor
        from cachefs.service import logs

        prepared = prepare(order.config)
        logs.configure(prepared.config.cache_path, foreground=False)
        Supervisor(prepared, stopped_by=holder).run(lambda: os.write(verdict_fd, _READY))
    except CachefsError as error:
        os.write(verdict_fd, os.fsencode(str(error)))


def _serve(server: socket.socket, order: Order, supervisor: int) -> list[socket.socket]:
    """Until the daemon has died, or the last job has left. Returns the jobs to keep waiting."""
    death, jobs = linux.pidfd_open(supervisor), {}
    poller = select.poll()
    for fd in death, server.fileno():
        poller.register(fd, select.POLLIN)
    while True:
        ready = {fd for fd, _ in poller.poll()}
        if death in ready:
            return []
        if server.fileno() in ready and (job := _accept(server)):
            jobs[job.fileno()] = job
            poller.register(job, select.POLLIN)
            os.waitpid(_fork(lambda: _hand_over(job, order, supervisor)), 0)
        if ready >= jobs.keys():
            return list(jobs.values())
        for fd in ready & jobs.keys():
            poller.unregister(fd)
            jobs.pop(fd).close()


def _accept(server: socket.socket) -> socket.socket | None:
    job, _ = server.accept()
    if linux.peer_uid(job) == os.geteuid():
        return job
    job.close()
    return None


def _hand_over(job: socket.socket, order: Order, supervisor: int) -> None:
    copies, refusal = [], None
    try:
        namespaces.enter(supervisor)
        copies.append(linux.copy_mount(os.fsencode(order.config.mountpoint)))
    except OSError as error:
        refusal = str(no_namespace(error))
    socket.send_fds(job, [pickle.dumps(Answer(order, refusal))], copies)
