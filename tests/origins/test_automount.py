"""The mount is the target of an automounter, which runs `mount` in its own process group.

systemd's `x-systemd.automount` uses the same kernel mechanism. This writes to /sbin: guest only.
"""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import Mount, eventually
from tests.origins.sites import SLACK_S, Child, on
from tests.semantics.sites import SLOWDOWN


@on("nfs4", engines=["plain"])
@pytest.mark.parametrize("kind", ["direct-map", "indirect-map"])
def test_the_first_reader_triggers_the_mount(site, tmp_path, engine, kind):
    helper = Path("/sbin/mount.fuse.cachefs")
    helper.write_text(f'#!/bin/sh\nexec {sys.executable} -m cachefs mount-helper "$@"\n')
    helper.chmod(0o755)
    (site.origin / "f").write_bytes(b"content")
    fast = Mount(site.origin, tmp_path / "auto/fast", tmp_path / "cache")
    top, key = ("/-", fast.path) if kind == "direct-map" else (fast.path.parent, "fast")
    options = f"-fstype=fuse.cachefs,cache_dir={fast.cache},min_free=0,engine={engine}"
    (tmp_path / "map").write_text(f"{key} {options} :{site.origin}\n")
    (tmp_path / "master").write_text(f"{top} file:{tmp_path}/map\n")
    command = ["automount", "--foreground", "--dont-check-daemon", tmp_path / "master"]
    with subprocess.Popen(command, start_new_session=True) as automounter:
        try:
            eventually(lambda: f" {tmp_path}/auto" in Path("/proc/mounts").read_text())
            for _ in "first", "after an unmount":
                assert Child(fast.read, "f").result(SLOWDOWN * SLACK_S * 2) == b"content"
                assert fast.is_mounted()
                fast.unmount()
        finally:
            automounter.kill()
            subprocess.run(["umount", "--lazy", "--force", "-c", fast.path], capture_output=True)
