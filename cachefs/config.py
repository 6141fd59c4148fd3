"""What a mount was asked to be: its options, parsed and with their defaults."""

from __future__ import annotations

import hashlib
import os
import re
from dataclasses import dataclass, field

DEFAULT_BLOCK_BYTES = 1 << 20


@dataclass(frozen=True)
class MountConfig:
    origin: str
    mountpoint: str
    cache_dir: str | None = None  # None: `default_cache_dir(origin)`
    size_bytes: int | None = None  # None: no cap but the free space to keep
    min_free_bytes: int = 0
    min_free_share: float = 0.1  # of the cache's filesystem; the larger of the two is kept free
    ttl_s: float = 3600.0  # may be 0 or inf
    read_only: bool = False
    allow_other: bool = False
    follow_symlinks: bool = False
    engine: str = "direct"
    compress: bool = True
    infer_order: bool = True
    foreground: bool = False
    max_bandwidth_bytes_per_s: int | None = None
    metrics: tuple[str, int] | None = None
    shared_url: str | None = field(default=None, repr=False)  # may hold a password
    shared_dataset: str | None = None
    servers: int | None = None  # None: chosen from the number of cores
    block_bytes: int = DEFAULT_BLOCK_BYTES  # of a new store; an existing one keeps its own
    extra_caches: tuple[tuple[str, int | None], ...] = ()  # further folders, each with its size

    @property
    def cache_path(self) -> str:
        return self.cache_dir or default_cache_dir(self.origin)

    @property
    def content_folders(self) -> list[str]:
        return [self.cache_path, *(folder for folder, _ in self.extra_caches)]


def default_cache_dir(origin: str) -> str:
    """One folder per origin, named so that a person can tell which."""
    home = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(home):
        home = os.path.expanduser("~/.cache")
    label = re.sub(r"[^A-Za-z0-9_.]+", "-", os.path.basename(origin))[:40].strip("-.") or "root"
    digest = hashlib.sha256(os.fsencode(origin)).hexdigest()[:12]
    return os.path.join(home, "cachefs", f"{label}-{digest}")
