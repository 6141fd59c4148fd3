"""The recipes of docs/recipes.md, as far as they can run without Docker and Slurm."""

import json
import os
import re
import subprocess
from pathlib import Path

from cachefs.channel import list_mounts
from tests.cli.command import FILE_BYTES, FILES, PROGRAM, TIMEOUT_S, content
from tests.cli.namespace import namespace


def test_a_container_that_sees_only_the_mount_can_warm_and_follows_a_remount(site, tmp_path):
    (site.origin / "train.txt").write_text("".join(f"train/{n}\n" for n in range(FILES)))
    (tmp_path / "data").mkdir()
    parent, inside = site.mount.parent, tmp_path / "data" / site.mount.name
    mount = [PROGRAM, "mount", site.origin, site.mount, "--allow-other", "--cache-dir", site.cache]
    with namespace() as host:
        host.run("mount", "--no-mtab", "--bind", "--make-shared", parent, parent)
        host.run(*mount)
        with namespace(inside=host) as container:
            container.run("mount", "--no-mtab", "--rbind", parent, inside.parent)
            container.run("umount", "--no-mtab", "--lazy", parent)
            container.cover(site.origin, site.cache)

            container.run(PROGRAM, "warm", inside / "train.txt")
            warmed = json.loads(container.run(PROGRAM, "status", inside, "--json"))
            assert warmed["origin_bytes"] >= FILES * FILE_BYTES

            host.run(PROGRAM, "unmount", site.mount)
            host.run(*mount)
            assert container.run("cat", inside / "train/7") == content(7)
            remounted = json.loads(container.run(PROGRAM, "status", inside, "--json"))
            assert (remounted["opens"], remounted["origin_bytes"]) == (1, 0)
        host.run(PROGRAM, "unmount", site.mount)


def test_the_slurm_wrapper_passes_on_the_exit_code_and_cleans_up(site, tmp_path):
    recipes = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
    wrapper = re.search(r"(?s)#!/bin/bash\n# Usage: with-cache.*?(?=```)", recipes)[0]
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    job = ["sh", "-c", 'cat "$DATA/train/2"; exit 7']
    result = subprocess.run(
        ["bash", "-c", wrapper, "with-cache", site.origin, *job],
        env={"PATH": f"{os.path.dirname(PROGRAM)}:{os.defpath}", "SLURM_TMPDIR": scratch},
        capture_output=True,
        text=True,
        timeout=TIMEOUT_S,
    )
    assert result.returncode == 7 and result.stdout.endswith(content(2)), result.stderr
    assert not [mount for mount in list_mounts() if mount.origin == str(site.origin)]
    assert not [path for path in scratch.rglob("*") if path.is_file()]
