"""Origins that ignore letter case, hide types in listings, or nest deeper than PATH_MAX."""

import errno
import json
import os

import pytest

from tests.harness import cachefs
from tests.origins.servers import NFS, SMB, run
from tests.origins.sites import Child, on
from tests.semantics.sites import fails_with, opened, outcome


def replace(path):
    path.with_name("temporary").write_bytes(b"new bytes")
    os.rename(path.with_name("temporary"), path)


def append(path):
    with open(path, "ab") as file:
        file.write(b" and more")


CHANGES = {
    "write": lambda path: path.write_bytes(b"new bytes"),
    "append": append,
    "truncate": lambda path: os.truncate(path, 1),
    "replace": replace,
    "unlink": os.unlink,
    "rename": lambda path: os.rename(path, path.with_name("moved")),
}


@on(*SMB)
@pytest.mark.parametrize("other", ["set/Labels.TXT", "SET/labels.txt"])
def test_a_change_under_one_spelling_shows_under_another(site, other):
    seen, right = {}, {}
    for name, change in CHANGES.items():
        site.put_old(f"{name}/set/labels.txt", b"old")
        assert site.read(f"{name}/set/labels.txt") == b"old"
        change(site.fast / name / other)
        seen[name] = outcome(site.read, f"{name}/set/labels.txt")
        stored = [p for p in (site.data / name / "set").iterdir() if p.name.lower() == "labels.txt"]
        right[name] = stored[0].read_bytes() if stored else ("errno", errno.ENOENT)
    assert seen == right


@on(*SMB, proved=True)
def test_a_name_is_found_and_taken_in_any_spelling(site):
    assert not (site.fast / "élan.txt").exists()
    assert os.listdir(site.fast) == []
    (site.fast / "Élan.TXT").write_bytes(b"content")
    assert os.listdir(site.fast) == ["Élan.TXT"]
    site.soon(lambda: site.read("élan.txt") == b"content", within_s=0)
    with fails_with(errno.EEXIST), opened(site.fast / "ÉLAN.txt", os.O_CREAT | os.O_EXCL):
        pass
    os.unlink(site.fast / "élan.txt")
    site.soon(lambda: os.listdir(site.fast) == [], within_s=0)  # SMB puts off a close


@on(*SMB)
def test_a_folder_that_is_renamed_under_another_spelling_is_gone(site):
    site.put_old("train/f", b"content")
    assert site.read("train/f") == b"content"
    os.rename(site.fast / "TRAIN", site.fast / "val")
    assert not (site.fast / "train/f").exists()
    assert site.read("val/f") == b"content"


@on(*SMB, options=["--ttl", "inf"], engines=["direct"])
def test_a_listing_does_not_rule_out_other_spellings(site):
    site.put_old("0001.JPG", b"image")
    site.tick()
    assert os.listdir(site.fast) == ["0001.JPG"]
    assert site.read("0001.jpg") == b"image"


@on("local", *NFS, proved=True)
def test_spellings_are_different_files_where_case_counts(site):
    for name in "labels", "Labels":
        site.put_old(name, name.encode())
        assert site.read(name) == name.encode()
    os.unlink(site.fast / "Labels")
    assert site.read("labels") == b"labels"


@on(*NFS, engines=["direct"])
def test_a_folder_whose_listing_has_no_types_is_walked_and_warmed(site):
    files = {name: site.put_old(name, name.encode()) for name in ["a", "b/c", "b/d/e"]}
    os.symlink("..", site.data / "b/loop")
    assert json.loads(cachefs("warm", site.fast, "--json").stdout)["fetched"] == len(files)
    walked = {
        os.path.relpath(f"{top}/{name}", site.fast)
        for top, _, names in os.walk(site.fast)
        for name in names
    }
    assert walked == set(files)


@on("local", *NFS, proved=True)
def test_a_path_may_be_longer_than_4095_bytes(site):
    def deep_down():
        os.chdir(site.fast)
        for level in range(40):
            os.mkdir(name := f"{level:x>250}")
            os.chdir(name)
        with open("f", "wb") as file:
            file.write(b"content")
        os.chmod("f", 0o600)
        os.symlink("g", "link")
        os.rename("f", "g")
        os.link("g", "h")
        os.unlink("h")
        with open("link", "rb") as file:
            return file.read(), sorted(os.listdir())

    try:
        assert Child(deep_down).result() == (b"content", ["g", "link"])
        if site.mount:
            site.command("refresh")
    finally:
        run("rm", "-r", *site.data.iterdir())
