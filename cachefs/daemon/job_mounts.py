"""`cachefs run --origin`: shows origins through the cache to this process and its children alone.

Jobs with the same origin and cache folder share one daemon. They meet at an abstract socket named
after both; the job that could bind it starts the `holder`. Call before starting any thread.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import hashlib
import itertools
import os
import pickle
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import cachefs
from cachefs import linux
from cachefs.channel import Channel, ChannelError, list_mounts, mount_of
from cachefs.config import MountConfig
from cachefs.daemon import holder, namespaces
from cachefs.errors import CachefsError
from cachefs.store.disk import nearest_existing

JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "SGE_JOB_SPOOL_DIR", "_CONDOR_JOB_AD")

_ATTEMPTS = 50  # at a holder that is just starting or ending
_PAUSE_S = 0.05
_EXIT_PATIENCE_S = 90.0
_FLAGS = {  # of the settings that a job would miss
    "ttl_s": "--ttl",
    "follow_symlinks": "--follow-symlinks",
    "allow_other": "--allow-other",
    "size_bytes": "--size",
}


@contextlib.contextmanager
def mounted(configs: list[MountConfig], warn: Callable[[str], None]) -> Iterator[None]:
    """Each config has real paths, and its origin as the mount point. Leaving waits for the
    daemons that no other job uses."""
    with contextlib.ExitStack() as holders:
        sources: list[tuple[MountConfig, int | str]] = []
        for config in configs:
            if not linux.may_mount():  # it would lock out all user namespaces but the daemon's
                config = dataclasses.replace(config, allow_other=False)
            source: int | str | None = _machines_mount(config)
            running = MountConfig(config.origin, config.origin)  # so that given options draw a word
            if source is None:
                source, running = _join(config, holders, warn)
            sources.append((config, source))
            if overruled := _overruled_options(config, running):
                warn(
                    f"{config.origin} was mounted before this job, and that mount's "
                    f"{' and '.join(overruled)} holds; give another --cache-dir to have your own"
                )
        try:
            namespaces.unshare(os.geteuid(), os.getegid())
            for config, source in sources:
                copy = linux.copy_mount(os.fsencode(source)) if isinstance(source, str) else source
                namespaces.attach(copy, config.origin, config.read_only)
        except OSError as error:
            raise holder.no_namespace(error) from None
        with contextlib.suppress(OSError):
            os.chdir(os.getcwd())  # which may lie in an origin, beneath the new mount
        yield


def running_cache(origin: str) -> str | None:
    """The cache folder of a mount that shows all of `origin` to us already."""
    return next((cache for _, cache in _mounts_of(origin)), None)


def _mounts_of(origin: str) -> Iterator[tuple[str, str]]:
    for mount in list_mounts():
        if mount.origin == origin and not mount.folder:
            with contextlib.suppress(ChannelError):
                with Channel(mount.mountpoint) as channel:
                    cache = channel.call("status")["cache_dir"]
                yield mount.mountpoint, cache


def _machines_mount(config: MountConfig) -> str | None:
    return next(
        (path for path, cache in _mounts_of(config.origin) if cache == config.cache_path), None
    )


def _overruled_options(ours: MountConfig, running: MountConfig) -> list[str]:
    flags = [flag for key, flag in _FLAGS.items() if getattr(running, key) != getattr(ours, key)]
    return flags + (["--read-only"] if running.read_only and not ours.read_only else [])


def _join(
    config: MountConfig, holders: contextlib.ExitStack, warn: Callable[[str], None]
) -> tuple[int, MountConfig]:
    """A copy of the mount of a daemon that will outlast us, and its settings."""
    step, wanted, extras = _scheduler_step(), config.cache_path, config.extra_caches
    for number in itertools.count(2):
        if met := _meet(config, step):
            connection, theirs, copy = met
            if step[0] == theirs.step[0] or step[1] == theirs.step[1]:
                break
            connection.close()
            os.close(copy)
        numbered = tuple((f"{folder}.{number}", size) for folder, size in extras)
        config = dataclasses.replace(config, cache_dir=f"{wanted}.{number}", extra_caches=numbered)
    holders.callback(_leave, connection)
    if config.cache_path != wanted:
        warn(
            f"the cache in {wanted} is another job's, and would end with it, so this job uses "
            f"{config.cache_path}; to share one, mount it outside the jobs"
        )
    return copy, theirs.config


def _scheduler_step() -> tuple[str, str]:
    """Our job step's name, and our control groups.

    When a step ends, its scheduler kills all that is in its control group, a daemon too. So one
    that differs from ours in both cannot be relied on.
    """
    name = [os.environ.get(variable, "") for variable in (*JOB_VARIABLES, "SLURM_STEP_ID")]
    groups = Path("/proc/self/cgroup")
    return " ".join(name).strip(), groups.read_text() if groups.exists() else ""


def _meet(
    config: MountConfig, step: tuple[str, str]
) -> tuple[socket.socket, holder.Order, int] | None:
    """The connection to the cache's holder and its answer. None if it is another user's."""
    address = _address(config)
    for _ in range(_ATTEMPTS):
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with contextlib.suppress(ConnectionError):
            _connect(connection, address, config, step)
            if linux.peer_uid(connection) != os.geteuid():
                connection.close()
                return None
            message, copies, _, _ = socket.recv_fds(connection, holder.MESSAGE_BYTES, 1)
            if message:
                order, error = pickle.loads(message)
                if error:
                    raise CachefsError(error)
                os.set_inheritable(copies[0], False)
                return connection, order, copies[0]
        connection.close()
        time.sleep(_PAUSE_S)
    raise CachefsError(f"cannot start the cache in {config.cache_path}; run `cachefs doctor`")


def _connect(
    connection: socket.socket, address: str, config: MountConfig, step: tuple[str, str]
) -> None:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        try:
            server.bind(address)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            return connection.connect(address)
        server.listen(socket.SOMAXCONN)
        connection.connect(address)
        # A new program, so that nothing which looks for the job by its command line finds it.
        subprocess.run(
            [sys.executable, "-c", "from cachefs.daemon.holder import main; main()", config.origin],
            input=pickle.dumps(holder.Order(config, os.path.abspath(""), server.fileno(), step)),
            cwd=Path(cachefs.__file__).parents[1],
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "NOTIFY_SOCKET": ""},
            pass_fds=[server.fileno()],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )


def _address(config: MountConfig) -> str:
    """Jobs may see different folders at one path: a scheduler gives each its own /tmp."""
    identities = []
    for path in config.cache_path, config.origin:
        fd = os.open(nearest_existing(path), os.O_PATH)
        identities.append((row.device, row.folder) if (row := mount_of(fd)) else None)
        os.close(fd)
    facts = os.geteuid(), config.origin, config.cache_path, identities, cachefs.__version__
    return "\0cachefs-job-" + hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


def _leave(connection: socket.socket) -> None:
    with connection, contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_WR)
        connection.settimeout(_EXIT_PATIENCE_S)
        connection.recv(1)
