"""`cachefs resize`: another --size for the cache folder, until the unmount."""

from __future__ import annotations

import os
from typing import Any

from cachefs.cache.space import MOST_PINNED_SHARE, Space
from cachefs.cache.usage import Usage
from cachefs.errors import CachefsError
from cachefs.origin.caller import Caller
from cachefs.state.tables import Tables
from cachefs.units import format_size


def resize(
    tables: Tables, space: Space, usage: Usage, caller: Caller, size_bytes: Any
) -> dict[str, int]:
    """Returns once the folder is within the size."""
    if not caller.is_owner:
        raise CachefsError(f"only the mount's owner (uid {os.geteuid()}) may resize; ask them")
    if not isinstance(size_bytes, int) or not 0 < size_bytes < 1 << 63:
        raise CachefsError("malformed command: 'size_bytes' is no size")
    main = space.disks[0]
    pinned_bytes = usage.stored_bytes(tables.pinned())
    limit_bytes = space.limit_bytes - main.limit_bytes + size_bytes
    if size_bytes < main.limit_bytes and pinned_bytes > limit_bytes * MOST_PINNED_SHARE:
        raise CachefsError(
            f"cannot shrink the cache to {format_size(limit_bytes)}: "
            f"{format_size(pinned_bytes)} is pinned; unpin something, or give a larger size"
        )
    space.resize(size_bytes)
    return {"used_bytes": main.used_bytes, "limit_bytes": main.limit_bytes}
