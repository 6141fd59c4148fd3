"""The recipes of docs/recipes.md, as far as they can run without Docker, a cluster and S3."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from tests.cli.command import FILE_BYTES, FILES, PROGRAM, content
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


def test_the_object_store_recipe_works_as_printed(site, tmp_path):
    recipes = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
    lines = re.search(r"(?s)rclone mount s3:.*?(?=```)", recipes)[0]
    lines = lines.replace("/mnt/bucket", f"{tmp_path}/bucket").replace("/fast", f"'{site.mount}'")
    shutil.copytree(site.origin, tmp_path / "store/bucket/imagenet")
    (tmp_path / "bucket").mkdir()
    (tmp_path / "rclone.conf").write_text(f"[s3]\ntype = alias\nremote = {tmp_path}/store\n")
    settings = f"RCLONE_CONFIG={tmp_path}/rclone.conf", f"PATH={Path(PROGRAM).parent}:{os.defpath}"
    with namespace() as host:
        try:
            host.run("env", *settings, "CACHEFS_MIN_FREE=0", "sh", "-ec", lines)
            assert host.run("cat", *[site.mount / "train/2"] * 2) == content(2) * 2
            status = json.loads(host.run(PROGRAM, "status", site.mount, "--json"))
            assert (status["opens"], status["origin_bytes"]) == (2, FILE_BYTES)
        finally:
            host.detach_fuse_mounts()


@pytest.mark.parametrize("filesystem", ["lustre", "gpfs", "ceph", "beegfs"])
def test_a_cache_on_a_clusters_filesystem_draws_a_warning(site, tmp_path, filesystem):
    """The command is shown a mount table in which a tmpfs goes by that name."""
    home, table = tmp_path / "home", tmp_path / "table"
    home.mkdir()
    rename = f"sed '\\, {home} ,s/ - tmpfs / - {filesystem} /' /proc/self/mountinfo > {table}"
    show = f'{rename}; mount --no-mtab --bind {table} /proc/$$/mountinfo; exec "$@"'
    with namespace() as host:
        host.cover(home)
        words = "mount", site.origin, site.mount, "--cache-dir", home / "cache", "--min-free", "0"
        result = host.attempt("sh", "-ec", show, "-", PROGRAM, *words)
        host.run(PROGRAM, "unmount", site.mount)
    assert f"warning: the cache is on a network filesystem ({filesystem})" in result.stderr
