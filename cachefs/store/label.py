"""The label of a cache folder: which format it has and whose data it holds.

It is a small JSON file, so that any release can read it before LMDB touches anything.
"""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass
from typing import Any

from xxhash import xxh3_64_hexdigest

from cachefs.errors import CachefsError

FORMAT = 2
FILE_NAME = "cachefs.json"


@dataclass(frozen=True)
class Label:
    origin: str
    root: str  # the origin folder's filesystem type and inode: differs when its share is unmounted
    block_bytes: int
    follow_symlinks: bool
    format: int = FORMAT


def refuse_newer(fields: dict[str, Any], cache_dir: str) -> None:
    found = fields.get("format")
    if isinstance(found, int) and found > FORMAT:
        raise CachefsError(
            f"the cache in {cache_dir} has format {found}, and this cachefs reads up to {FORMAT}; "
            "upgrade cachefs, or choose another --cache-dir"
        )


def read_label(cache_dir: str) -> Label | None:
    """None if it is missing or damaged; the metadata has a copy."""
    try:
        with open(os.path.join(cache_dir, FILE_NAME), "rb") as file:
            fields = json.load(file)
        refuse_newer(fields, cache_dir)
        checksum = fields.pop("checksum")
        return Label(**fields) if checksum == _checksum(fields) else None
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        return None


def write_label(cache_dir: str, label: Label) -> None:
    fields = asdict(label)
    path = os.path.join(cache_dir, FILE_NAME)
    with open(path + ".new", "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(json.dumps({**fields, "checksum": _checksum(fields)}, indent=2) + "\n")
        file.flush()
        os.fsync(file.fileno())
    os.replace(path + ".new", path)


def ensure_label(cache_dir: str, label: Label) -> None:
    if read_label(cache_dir) != label:
        write_label(cache_dir, label)


def _checksum(fields: dict[str, Any]) -> str:
    return xxh3_64_hexdigest(json.dumps(fields, sort_keys=True).encode())
