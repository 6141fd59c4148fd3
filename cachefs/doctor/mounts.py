"""Asks mounts for their status, without being held up by one that is dead or hung."""

from __future__ import annotations

from typing import Any

from cachefs.channel import Channel, ChannelError, Mount, list_mounts
from cachefs.doctor.deadline import NoAnswer, within

PATIENCE_S = 10.0


def status_of(mount: Mount, patience_s: float = PATIENCE_S) -> dict[str, Any]:
    """The mount's status object. Nothing stays open, so the mount is not kept busy."""

    def ask() -> dict[str, Any]:
        with Channel(mount.mountpoint) as channel:
            return channel.call("status")

    try:
        return within(patience_s, ask)
    except NoAnswer:
        raise ChannelError(
            f"the daemon of {mount.mountpoint} did not answer in {patience_s:g} s; "
            "check that it is not stopped and that the origin responds"
        ) from None


def survey(patience_s: float = PATIENCE_S) -> list[dict[str, Any]]:
    """Each daemon's status, once however often it is bound; for one that gives none, `error`."""
    first_binds = {mount.connection: mount for mount in reversed(list_mounts())}
    statuses = []
    for mount in sorted(first_binds.values()):
        try:
            statuses.append(status_of(mount, patience_s))
        except ChannelError as error:
            statuses.append(
                {"origin": mount.origin, "mountpoint": mount.mountpoint, "error": str(error)}
            )
    return statuses
