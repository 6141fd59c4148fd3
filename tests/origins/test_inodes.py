"""Files that the origin gives one inode number, and filesystems mounted below it."""

import fcntl
import os
import subprocess

import pytest

from tests.origins.servers import NFS, SUBVOLUMES, run
from tests.origins.sites import on
from tests.semantics.sites import noise, opened

TRAIN, VAL = "train.subvolume", "val.subvolume"
NUMBERS = range(4)


@pytest.fixture
def twins(site):
    """Files that agree by pairs in inode number, size and mtime. Returns {name: bytes}."""
    files = {}
    for folder in TRAIN, VAL:
        site.server.make_subvolume(site.data / folder)
        for name in [f"{folder}/{number}" for number in NUMBERS]:
            files[name] = site.put(name, noise(5000, len(files)))
            os.utime(site.data / name, (1e9, 1e9))
            os.stat(site.origin / name)
    assert os.path.samefile(site.origin / TRAIN / "0", site.origin / VAL / "0")
    return files


def misread(site, files):
    return [name for name, content in files.items() if site.read(name) != content]


@on(*SUBVOLUMES, proved=True)
@pytest.mark.parametrize("read_before", [False, True], ids=["cold", "cached"])
def test_a_file_does_not_read_as_its_twin_that_is_being_written(site, twins, read_before):
    if read_before:
        assert misread(site, twins) == []
    with open(site.fast / VAL / "0", "wb", 0) as log:
        log.write(b"loss 0.1\n")
        twins[f"{VAL}/0"] = b"loss 0.1\n"
        assert misread(site, twins) == []
    assert misread(site, twins) == []


@on(*SUBVOLUMES)
@pytest.mark.parametrize("links", [1, 2])
def test_twins_are_fetched_once_each(site, twins, links):
    for name in twins if links == 2 else []:
        os.link(site.origin / name, site.origin / f"{name}.link")
    with site.fetching_at_most(sum(map(len, twins.values()))):
        for _epoch in range(3):
            assert {name: site.read_from_daemon(name) for name in twins} == twins
            site.command("refresh")


@on(*SUBVOLUMES, own=True, engines=["direct"])
def test_twins_stay_apart_and_cached_after_a_remount(site, twins):
    assert misread(site, twins) == []
    site.mount.remount()
    with site.fetching_at_most(0):
        assert misread(site, dict(reversed(twins.items()))) == []


@on(*SUBVOLUMES, proved=True)
def test_twins_have_their_own_locks_modes_names_and_listings(site, twins):
    first, second = site.fast / TRAIN / "0", site.fast / VAL / "0"
    with opened(first, os.O_RDWR) as one, opened(second, os.O_RDWR) as other:
        for fd in one, other:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.chmod(first, 0o600)
    assert os.stat(second).st_mode & 0o777 == 0o644
    os.rename(site.fast / TRAIN / "1", site.fast / TRAIN / "moved")
    twins[f"{TRAIN}/moved"] = twins.pop(f"{TRAIN}/1")
    os.unlink(site.fast / VAL / "2")
    del twins[f"{VAL}/2"]
    assert misread(site, twins) == []
    for folder in TRAIN, VAL:
        assert sorted(os.listdir(site.fast / folder)) == sorted(os.listdir(site.data / folder))


@on(*SUBVOLUMES)
def test_a_subvolume_that_takes_anothers_name_shows_its_own_files(site, twins):
    """As when a snapshot is rolled back."""
    assert misread(site, twins) == []
    os.rename(site.data / TRAIN, site.data / "retired.subvolume")
    os.rename(site.data / VAL, site.data / TRAIN)
    site.notice()
    assert misread(site, {f"{TRAIN}/{n}": twins[f"{VAL}/{n}"] for n in NUMBERS}) == []


@on("local", *NFS, proved=True)
def test_a_shell_stands_in_a_filesystem_that_is_mounted_below_the_export(site):
    below = site.data / "below"
    below.mkdir()
    with open(site.data / "disk", "wb") as disk:
        disk.truncate(4 << 20)
    if site.data.is_relative_to("/srv"):  # the NFS server crosses only into what has a UUID
        run("mkfs.ext4", "-q", disk.name)
        run("mount", "-o", "loop", disk.name, below)
    else:
        run("mount", "-t", "tmpfs", "none", below)
    try:
        site.put("below/f", b"hello\n")
        script = "cat f; ls; sleep 2.2; cat f; ls; cat ../below/f; /bin/pwd"
        shell = subprocess.run(["sh", "-ec", script], cwd=site.fast / "below", capture_output=True)
        assert (shell.returncode, shell.stderr) == (0, b"")
        assert shell.stdout.count(b"hello") == 3
        assert shell.stdout.endswith(b"/below\n")
    finally:
        run("umount", "--lazy", below)
