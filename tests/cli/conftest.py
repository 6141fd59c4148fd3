from pathlib import Path
from typing import NamedTuple

import pytest

from cachefs.channel import list_mounts
from tests.cli.command import FILES, cachefs, content


class Site(NamedTuple):
    origin: Path
    mount: Path
    cache: Path


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A small origin, and places for the mount and the cache that a test makes by itself."""
    site = Site(tmp_path / "the origin", tmp_path / "mnt/fast view", tmp_path / "cache")
    (site.origin / "train").mkdir(parents=True)
    site.mount.mkdir(parents=True)
    for number in range(FILES):
        (site.origin / f"train/{number}").write_text(content(number))
    monkeypatch.setenv("CACHEFS_MIN_FREE", "0")  # this disk may be nearly full
    yield site
    if any(mount.mountpoint == str(site.mount) for mount in list_mounts()):
        assert cachefs("unmount", site.mount).returncode == 0
