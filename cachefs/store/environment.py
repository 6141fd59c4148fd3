"""Opens LMDB environments the one way that cachefs uses them."""

from __future__ import annotations

import errno
import mmap
import os
from typing import Any

import lmdb

from cachefs.store.folder import DISK_TROUBLE

# Newer bindings can write two file formats; stay on the one that every binding reads.
_FORMAT: dict[str, Any] = {"lib_version": 0} if int(lmdb.__version__.split(".")[0]) >= 3 else {}

STORE_ERRORS = (OSError, lmdb.Error)

_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_NOT_THE_FILES_FAULT = (*DISK_TROUBLE, errno.EACCES, errno.EPERM, errno.EMFILE, errno.ENFILE)


def is_shortage(error: Exception) -> bool:
    """Descriptors or memory ran out, which says nothing about what is stored."""
    return isinstance(error, OSError) and error.errno in _SHORTAGES


def system_error(error: Exception) -> OSError | None:
    """What the system refused LMDB, which the binding tells only in words. None: damage."""
    for code in _NOT_THE_FILES_FAULT:
        if str(error).endswith(os.strerror(code)):
            return OSError(code, os.strerror(code))
    return None


def open_environment(path: str, map_bytes: int, **options: Any) -> lmdb.Environment:
    """One file and no lock file: only the keeper opens it, and it orders its own transactions."""
    # LMDB's own ENOMEM may just as well come from a damaged length. This one cannot.
    mmap.mmap(-1, map_bytes, flags=mmap.MAP_PRIVATE, prot=0).close()
    return lmdb.open(
        path, map_size=map_bytes, subdir=False, lock=False, mode=0o600, **_FORMAT, **options
    )
