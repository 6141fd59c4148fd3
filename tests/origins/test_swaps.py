"""The origin's own folder is swapped, made again or mounted anew while cachefs runs."""

import os
import shutil
import time

import pytest

from tests.harness import ENGINES, Mount
from tests.origins.servers import SHARES, run
from tests.origins.sites import YEAR_S, on
from tests.semantics.sites import PROMISED_S, outcome


def fill(site, folder, version):
    for name in "same", "sub/same", version:
        site.put_old(f"{folder}/{name}", version.encode(), YEAR_S * (1 + (version == "old")))


def shown(fast):
    return sorted(os.listdir(fast.path)), fast.read("same"), fast.read("sub/same")


def tree(version):
    return sorted(["same", "sub", version]), version.encode(), version.encode()


def swap(site):
    fill(site, "data.new", "new")
    os.rename(site.data / "data", site.data / "data.old")
    os.rename(site.data / "data.new", site.data / "data")


def make_again(site):
    shutil.rmtree(site.data / "data")
    fill(site, "data", "new")


@pytest.fixture(params=ENGINES)
def fast(request, site, tmp_path):
    """A mount of the site's folder "data", all of which has been read."""
    fill(site, "data", "old")
    options = "--engine", request.param
    with Mount(site.origin / "data", tmp_path / "fast", tmp_path / "cache", *options) as mount:
        assert shown(mount) == tree("old")
        yield mount


@on("local", "nfs3", "nfs4", "samba", heavy=["like-nfs", "sshfs"], engines=["plain"], own=True)
@pytest.mark.parametrize("change", [swap, make_again])
def test_the_mount_follows_the_origins_path(site, fast, change):
    site.tick()
    change(site)
    os.listdir(site.origin)  # until then, an NFS client itself still shows the old folder
    site.soon(lambda: shown(fast) == tree("new"))
    (fast / "written").write_bytes(b"through")
    assert (site.data / "data/written").read_bytes() == b"through"
    assert fast.status()["warnings"] == []


@on("local", engines=["plain"])
def test_the_mounts_own_folder_stays_writable_through_a_swap(site, fast):
    swap(site)
    deadline = time.monotonic() + 0.5
    while time.monotonic() < deadline:
        assert os.access(fast.path, os.W_OK)


@on("sshfs", engines=["direct"], own=True)
def test_a_swap_is_seen_although_the_new_folder_takes_the_inode_number(site):
    site.put_old("sub/f", b"old")
    os.utime(site.data, (1e9, 1e9))
    site.notice()
    assert site.read("sub/f") == b"old"
    os.rename(site.data, site.data.with_name("retired"))
    site.put("sub/f", b"new")
    site.soon(lambda: os.listdir(site.fast) == ["sub"] and site.read("sub/f") == b"new")


@on("local", "nfs4", engines=["plain"])
def test_writes_fail_and_status_warns_while_the_origins_path_leads_nowhere(site, fast):
    os.rename(site.data / "data", site.data / "data.old")
    os.listdir(site.origin)
    time.sleep(PROMISED_S + 0.2)
    for name in "written", "sub/written", "same":
        assert isinstance(outcome((fast / name).write_bytes, b"lost"), tuple), name
    assert fast.status()["warnings"]
    os.rename(site.data / "data.old", site.data / "data")
    os.listdir(site.origin)
    site.soon(lambda: (fast / "same").write_bytes(b"old") == 3)
    assert shown(fast) == tree("old")


@on(*SHARES, heavy=["sshfs"], engines=["plain"], own=True)
def test_the_cache_outlives_a_remount_of_the_origin(site, fast):
    site.server.unmount()
    site.server.mount()
    site.put("data/new", b"new")
    site.soon(lambda: fast.read("new") == b"new")
    site.soon(lambda: (fast / "written").write_bytes(b"through") == 7)
    assert (site.data / "data/written").read_bytes() == b"through"
    assert (fast.read("same"), fast.read("sub/same")) == (b"old", b"old")
    assert fast.status()["origin_bytes"] <= 4 * len(b"old") + len(b"new")


@on("local", engines=["plain"])
def test_the_mount_follows_a_filesystem_that_is_mounted_over_the_origin(site, fast):
    run("mount", "-t", "tmpfs", "none", site.data / "data")
    try:
        fill(site, "data", "new")
        site.soon(lambda: shown(fast) == tree("new") or bool(fast.status()["warnings"]))
        written = outcome((fast / "written").write_bytes, b"through")
        assert isinstance(written, tuple) or (site.data / "data/written").exists()
    finally:
        run("umount", "--lazy", site.data / "data")


@on("local", engines=["plain"])
def test_a_mount_for_everyone_follows_no_symlink_that_takes_the_origins_place(site, tmp_path):
    fill(site, "data", "old")
    fill(site, "closed/inner", "secret")
    os.chmod(site.data / "closed", 0o700)
    with Mount(site.data / "data", tmp_path / "fast", tmp_path / "cache", "--allow-other") as fast:
        os.rename(site.data / "data", site.data / "data.old")
        os.symlink("closed/inner", site.data / "data")
        time.sleep(PROMISED_S)
        assert shown(fast) == tree("old")
        assert fast.status()["warnings"]
