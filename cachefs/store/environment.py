"""Opens LMDB environments the one way that cachefs uses them."""

from __future__ import annotations

from typing import Any

import lmdb

# Newer bindings can write two file formats; stay on the one that every binding reads.
_FORMAT: dict[str, Any] = {"lib_version": 0} if int(lmdb.__version__.split(".")[0]) >= 3 else {}

STORE_ERRORS = (OSError, lmdb.Error)


def open_environment(path: str, map_bytes: int, **options: Any) -> lmdb.Environment:
    """One file and no lock file: only the keeper opens it, and it orders its own transactions."""
    return lmdb.open(
        path, map_size=map_bytes, subdir=False, lock=False, mode=0o600, **_FORMAT, **options
    )
