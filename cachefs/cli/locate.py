"""Which mount a command means, when the user may not have said."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence

from cachefs.channel import Mount, list_mounts, locate
from cachefs.errors import CachefsError, UsageError


def choose_mount(
    explicit: str | None, paths: Sequence[str] = (), remedy: str = "choose one with --mount"
) -> Mount:
    """The mount that `explicit` names, else that of the first of `paths` to lie in a mount or its
    origin, else that of the working folder, else the only one. `remedy` says how this
    command is told, if there are several."""
    if explicit is not None:
        found = locate(explicit)
        if found is None:
            raise CachefsError(f"{explicit} is not a cachefs mount; `cachefs status` lists them")
        return found[0]

    for path in (*paths, os.curdir):
        with contextlib.suppress(FileNotFoundError):  # the working folder was deleted
            if found := locate(path):
                return found[0]

    mounts = list_mounts()
    if not mounts:
        raise CachefsError("nothing is mounted; run `cachefs mount ORIGIN MOUNT` first")
    if len({mount.connection for mount in mounts}) > 1:
        names = ", ".join(mount.mountpoint for mount in mounts)
        raise UsageError(f"there are several mounts ({names}); {remedy}")
    return min(mounts, key=lambda mount: len(mount.folder))  # of several binds, the widest
