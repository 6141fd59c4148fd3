"""Mounting over the origin itself, and symlinks with and without --follow-symlinks."""

import os
import shutil

import pytest

from tests.harness import eventually, make_files
from tests.semantics.sites import PROMISED_S, contents, noise, opened, outcome


@pytest.mark.parametrize("options", [(), ("--follow-symlinks",)])
def test_the_mount_may_cover_the_origin(engine, data, mount, options):
    files = make_files(data, 8, 5000)
    name = next(iter(files))
    (data / "absolute").symlink_to(data / name)
    (data / "around").symlink_to(f"../{data.name}/{name}")
    (data / "c1/up").symlink_to("../c0")
    links = ["absolute", "around", f"c1/up/{os.path.basename(name)}"]
    with opened(data) as covered:
        fast = mount(data, "--engine", engine, *options, path=data)
        assert os.path.ismount(data)
        assert fast.warm([data / name for name in files])["fetched"] == 8
        assert {name: fast.read(name) for name in files} == files
        assert [fast.read(link) for link in links] == [files[name]] * 3
        assert fast.status()["origin_bytes"] == 8 * 5000
        shutil.copytree(data / "c2", data / "copy")
        os.rename(data / "copy", data / "renamed")
        with open(f"/proc/self/fd/{covered}/{name}", "wb") as underneath:
            underneath.write(b"changed")
        eventually(lambda: outcome(fast.read, "absolute") == b"changed", PROMISED_S)
    fast.unmount()
    assert contents(data / "renamed") == contents(data / "c2")


def test_promise_5_symlinks_appear_as_symlinks_and_warm_counts_those_that_leave(local, tmp_path):
    local.put("f", b"inside")
    (tmp_path / "far").write_bytes(b"outside")
    (local.data / "near").symlink_to("f")
    (local.data / "far").symlink_to(tmp_path / "far")
    report = local.warm(["near", "far"])
    assert (report["fetched"], report["outside"]) == (1, 1)
    assert contents(local.fast) == contents(local.data)
    assert (local.read("near"), local.read("far")) == (b"inside", b"outside")


@pytest.fixture
def following(engine, shared_site):
    return shared_site(engine, "--follow-symlinks")


def test_promise_5_follow_symlinks_caches_their_targets(following, data, slow):
    files = make_files(data, 8, 5000)
    (following.data / "folder").symlink_to(slow.path)
    (following.data / "file").symlink_to(slow.path / "c0/000000.bin")
    (following.data / "chain").symlink_to("file")
    expected = {f"folder/{name}": content for name, content in files.items()}
    expected["file"] = expected["chain"] = files["c0/000000.bin"]
    report = following.warm(expected)
    assert (report["outside"], report["missing"]) == (0, 0)
    slow.reset()
    assert {name: following.read(name) for name in expected} == expected
    assert slow.counters()["read_bytes"] == 0
    assert not any(entry.is_symlink() for entry in os.scandir(following.fast))
    assert os.listdir(following.fast / "folder") == os.listdir(data)


def test_a_link_that_cannot_be_followed_stays_a_link(following):
    for name, target in ("dangling", "nowhere"), ("loop", "loop"):
        (following.data / name).symlink_to(target)
    assert contents(following.fast) == contents(following.data)


def test_followed_links_are_made_written_through_and_removed(following, data):
    fast, content = following.fast, following.put("ep0.pth", noise(5000))
    assert following.read("ep0.pth") == content
    os.symlink("ep0.pth", fast / "best.pth")
    os.symlink(data, fast / "elsewhere")
    assert following.read("best.pth") == content
    (fast / "best.pth").write_bytes(b"new")
    (fast / "elsewhere/f").write_bytes(b"far")
    assert following.read("ep0.pth") == (following.data / "ep0.pth").read_bytes() == b"new"
    assert (data / "f").read_bytes() == b"far"
    os.unlink(fast / "best.pth")
    assert sorted(os.listdir(following.data)) == ["elsewhere", "ep0.pth"]
    assert (following.read("ep0.pth"), os.stat(fast / "ep0.pth").st_nlink) == (b"new", 1)


def test_a_followed_link_goes_with_its_target(following):
    following.put("target", b"content")
    (following.data / "link").symlink_to("target")
    assert following.read("target") == following.read("link") == b"content"
    os.unlink(following.fast / "target")
    assert not (following.fast / "link").exists()


def test_a_followed_link_that_is_pointed_elsewhere_shows_its_new_target(following):
    for version in "v1", "v2":
        following.put(f"{version}/f", version.encode())
        (following.data / "next").symlink_to(version)
        (following.data / "next").rename(following.data / "latest")
        expected = version.encode()
        eventually(lambda e=expected: outcome(following.read, "latest/f") == e, PROMISED_S)
    following.put("v2/f", b"edited")
    eventually(lambda: outcome(following.read, "latest/f") == b"edited", PROMISED_S)
