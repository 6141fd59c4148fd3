"""Tells systemd how the daemon is doing (sd_notify). Does nothing when systemd is not listening.

Call these from the process that systemd started: it ignores messages from any other.
"""

from __future__ import annotations

import logging
import os
import socket

_SEND_TIMEOUT_S = 5.0

log = logging.getLogger(__name__)


def ready() -> None:
    """The mount serves, so units ordered after this one may start."""
    _send(b"READY=1\nSTATUS=Serving\n")


def stopping() -> None:
    _send(b"STOPPING=1\nSTATUS=Unmounting\n")


def _send(message: bytes) -> None:
    address = os.environ.get("NOTIFY_SOCKET", "")
    if not address.startswith(("/", "@")):
        return
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.settimeout(_SEND_TIMEOUT_S)
            sender.sendto(message, "\0" + address[1:] if address[0] == "@" else address)
    except OSError as error:
        log.warning("cannot notify systemd at %s: %s", address, error)
