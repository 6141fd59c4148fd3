"""`refresh`, `warm` and `--ttl 0` ask the server, not the origin's caches."""

import json
import os
import shutil
import time

import pytest

from tests.faults import sabotage
from tests.harness import cachefs, make_files
from tests.origins.servers import NFS, REMOTE, SHARES
from tests.origins.sites import on
from tests.semantics.sites import outcome

NAMES = "rewritten", "grown", "replaced", "set-aside", "removed", "added", "swapped/f", "remade/f"


def change_everything(site):
    """Read the files, and look for one that is missing. Then change each in another way."""
    for name in set(NAMES) - {"added"}:
        site.put_old(name, b"old")
    site.tick()
    assert seen_in(site.fast) == seen_in(site.data)
    assert sorted(os.listdir(site.fast)) == sorted(os.listdir(site.data))
    site.overwrite("rewritten", b"new")
    site.overwrite("grown", b"old and more")
    site.replace("replaced", b"new")
    os.rename(site.data / "set-aside", site.data / "aside")
    os.unlink(site.data / "removed")
    os.rename(site.data / "swapped", site.data / "retired")
    shutil.rmtree(site.data / "remade")
    for name in "set-aside", "added", "swapped/f", "remade/f":
        site.put(name, b"new")
    site.settle()


def seen_in(folder):
    return {name: outcome((folder / name).read_bytes) for name in NAMES}


@on(*REMOTE)
def test_refresh_shows_every_change_from_elsewhere(site):
    change_everything(site)
    assert site.command("refresh")["changed"] >= len(NAMES) - 1
    assert seen_in(site.fast) == seen_in(site.data)
    assert sorted(os.listdir(site.fast)) == sorted(os.listdir(site.data))


@on(*SHARES)
def test_refresh_of_single_files_shows_their_changes(site):
    change_everything(site)
    for name in reversed(NAMES):
        site.command("refresh", name)
        assert outcome(site.read, name) == outcome((site.data / name).read_bytes), name


@on(*SHARES)
def test_warm_fetches_what_changed_elsewhere(site):
    change_everything(site)
    assert site.warm(NAMES)["missing"] == 1
    assert seen_in(site.fast) == seen_in(site.data)


@on(*SHARES, options=["--ttl", "0"])
def test_ttl_0_shows_every_change_from_elsewhere(site):
    change_everything(site)
    assert seen_in(site.fast) == seen_in(site.data)
    assert sorted(os.listdir(site.fast)) == sorted(os.listdir(site.data))


@on(*NFS)
def test_refresh_shows_a_new_mode_owner_and_link_target(site):
    site.put_old("f", b"content")
    os.symlink("f", site.data / "link")
    assert site.read("link") == b"content"
    os.chmod(site.data / "f", 0o600)
    os.chown(site.data / "f", 41001, 41001)
    os.symlink("other", site.data / "next")
    os.rename(site.data / "next", site.data / "link")
    site.notice()
    status = os.stat(site.fast / "f")
    assert (status.st_mode & 0o777, status.st_uid) == (0o600, 41001)
    assert os.readlink(site.fast / "link") == "other"


@on(*NFS, engines=["direct"], own=True)
def test_a_change_while_unmounted_is_seen_although_the_origin_remembers(site):
    site.put_old("f", b"old")
    assert site.read("f") == b"old"
    site.mount.unmount()
    site.overwrite("f", b"new")
    site.mount.mount()
    assert site.read("f") == b"new"


@on(*NFS, engines=["direct"], own=True)
def test_verify_against_the_origin_finds_a_change_from_elsewhere(site):
    site.put_old("f", b"old")
    assert site.read("f") == b"old"
    site.overwrite("f", b"new")
    cachefs("verify", site.fast, "--origin", check=False)
    assert site.read("f") == b"new"


@on("local", *SHARES, heavy=["rclone"], options=["--ttl", "inf"], engines=["direct"])
@pytest.mark.parametrize("command", ["warm", "pin"])
def test_a_folder_is_listed_anew_by_a_command_despite_ttl_inf(site, command):
    def files_found():
        if command == "pin":
            return site.command("pin")["files"]
        return json.loads(cachefs("warm", site.fast, "--strict", "--json").stdout)["files"]

    site.put_old("class/one", b"1")
    site.tick()
    assert files_found() == 1
    for name in "two", "class/three", "new-class/four":
        site.put_old(name, b"more")
    site.settle()
    assert files_found() == 4
    with site.fetching_at_most(0):
        assert site.read("new-class/four") == b"more"


def test_a_listing_long_after_a_refresh_is_checked_anew(data, mount, tmp_path):
    make_files(data, 1, 10)
    unwatched = sabotage.command("watch a folder", sabotage.lack_support, tmp_path)
    fast = mount(data, command=unwatched)
    time.sleep(0.02)  # or the listing is too young to be kept
    assert os.listdir(fast / "c0") == ["000000.bin"]
    cachefs("refresh", fast.path)
    (data / "c0/added").touch()
    time.sleep(2)
    assert "added" in os.listdir(fast / "c0")
