"""What the soak does to the rig. Each fault ends with its cause removed."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import signal
import time
from collections.abc import Callable

from tools.soak.disk import flip, unwritable
from tools.soak.rig import Rig

_SPELL_S = 2.5  # how long a lasting fault lasts


def kill_children(rig: Rig) -> None:
    for _ in range(5):
        with contextlib.suppress(ProcessLookupError):
            os.kill(rig.rng.choice(rig.status()["pids"][1:]), signal.SIGKILL)
        time.sleep(rig.rng.random() * 0.3)


def kill_daemon(rig: Rig) -> None:
    with rig.excusing_failures():
        rig.kill_daemon()
        rig.mount()


def lose_power(rig: Rig) -> None:
    copy = rig.disk.copy()
    with rig.excusing_failures():
        rig.kill_daemon()
        rig.disk.swap_in(copy)
        rig.mount()


def flip_bytes(rig: Rig) -> None:
    with contextlib.suppress(FileNotFoundError, IndexError):
        flip(rig.rng.choice(rig.cache_files()), rig.rng, 20)


def flip_metadata(rig: Rig) -> None:
    with contextlib.suppress(FileNotFoundError):
        flip(rig.cache / "metadata.mdb", rig.rng, 200)


def cut_a_file(rig: Rig) -> None:
    with contextlib.suppress(FileNotFoundError, IndexError):
        path = rig.rng.choice(rig.cache_files())
        os.truncate(path, rig.rng.randint(0, path.stat().st_size))


def delete_a_file(rig: Rig) -> None:
    with contextlib.suppress(FileNotFoundError, IndexError):
        rig.rng.choice(rig.cache_files()).unlink()


def delete_the_cache(rig: Rig) -> None:
    shutil.rmtree(rig.cache, ignore_errors=True)


def fill_the_disk(rig: Rig) -> None:
    with rig.disk.full():
        time.sleep(_SPELL_S)


def refuse_writes(rig: Rig) -> None:
    with unwritable(rig.cache):
        time.sleep(_SPELL_S)


def fail_the_disk(rig: Rig) -> None:
    with rig.disk.failing():
        time.sleep(_SPELL_S)


def fail_the_origin(rig: Rig) -> None:
    with rig.excusing_failures():
        operation = rig.rng.choice(["*", "lookup", "open", "read", "getattr"])
        rig.origin.fail(operation, rig.rng.choice([errno.EIO, errno.ESTALE]))
        time.sleep(_SPELL_S)
        rig.origin.heal()


def hang_the_origin(rig: Rig) -> None:
    rig.origin.hold("*")
    time.sleep(_SPELL_S)
    rig.origin.heal()


def remount_the_origin(rig: Rig) -> None:
    with rig.excusing_failures():
        rig.origin.unmount()
        time.sleep(rig.rng.random() * _SPELL_S)
        rig.origin.remount()


def change_files(rig: Rig) -> None:
    for _ in range(10):
        rig.changing.replace(rig.rng.choice(rig.changing.names), rig.rng.getrandbits(32))
        time.sleep(0.05)
    rig.command("refresh", rig.path / "changing")
    for name in rig.changing.names:
        if (rig.path / name).read_bytes() != (rig.data / name).read_bytes():
            time.sleep(1.0)  # the slow origin, like NFS, keeps attributes for a second
            rig.command("refresh", rig.path / name)
            if (rig.path / name).read_bytes() != (rig.data / name).read_bytes():
                raise AssertionError(f"{name} is out of date after a refresh")


def warm(rig: Rig) -> None:
    rig.command("warm", "-", "--mount", rig.path, lines=rig.rng.sample(rig.steady.names, 600))


def verify(rig: Rig) -> None:
    rig.command("verify", rig.path)


FAULTS: list[Callable[[Rig], None]] = [
    *[kill_children] * 3,
    *[warm] * 2,
    kill_daemon,
    lose_power,
    flip_bytes,
    flip_metadata,
    cut_a_file,
    delete_a_file,
    delete_the_cache,
    fill_the_disk,
    refuse_writes,
    fail_the_disk,
    fail_the_origin,
    hang_the_origin,
    remount_the_origin,
    change_files,
    verify,
]
