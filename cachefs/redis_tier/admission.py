"""What --shared needs done before mounting, in the process that the daemon is forked from."""

from __future__ import annotations

import ctypes
import dataclasses
import importlib
import os
from pathlib import Path

from cachefs.config import MountConfig
from cachefs.errors import CachefsError
from cachefs.redis_tier.dataset import dataset_name
from cachefs.redis_tier.url import parse_url

_ARGUMENTS_FIELD = 48  # of /proc/PID/stat: the bounds of the arguments, then of the environment


def admit_shared(config: MountConfig, origin_fd: int) -> MountConfig:
    """Refuse a bad URL, hide its password, and put the dataset's full name in `shared_dataset`.

    The server is not asked: one that is away must not keep a machine from mounting.
    """
    if not config.shared_url:
        return config
    endpoint = parse_url(config.shared_url)
    if endpoint.has_password or "username" in endpoint.settings:  # redis-cli takes PASSWORD@HOST
        _replace_in_process_list(config.shared_url, endpoint.public_url)
    try:
        importlib.import_module("cachefs.redis_tier.server")
    except ImportError:
        raise CachefsError(
            "--shared needs redis-py 5 or later; run `pip install 'redis>=5'` where cachefs is "
            "installed"
        ) from None
    name = dataset_name(config.shared_dataset, config.origin, origin_fd)
    return dataclasses.replace(config, shared_dataset=name)


def _replace_in_process_list(secret: str, public: str) -> None:
    """`ps` reads the memory in which the process got its arguments. Python works from copies."""
    old = os.fsencode(secret)
    new = os.fsencode(public)[: len(old)].ljust(len(old), b"\0")
    from_third = Path("/proc/self/stat").read_bytes().rpartition(b") ")[2].split()
    bounds = [int(field) for field in from_third[_ARGUMENTS_FIELD - 3 :][:4]]
    for start, stop in zip(bounds[::2], bounds[1::2], strict=False):
        if 0 < start < stop:
            text = ctypes.string_at(start, stop - start).replace(old, new)
            ctypes.memmove(start, text, len(text))
