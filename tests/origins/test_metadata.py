"""A change of metadata alone does not cost a dataset its place in the cache."""

import errno
import os
import time

import pytest

from tests.faults.users import ALICE
from tests.harness import COMMAND, Mount, eventually
from tests.origins.servers import NFS, run
from tests.origins.sites import LARGE, SLACK_S, on, which
from tests.semantics.sites import noise, opened, outcome

SIZE = 20_000
CHANGES = {
    "chmod": lambda folder: run("chmod", "-R", "g+w", folder),
    "chown": lambda folder: run("chown", "-R", "41001", folder),
    "links": lambda folder: run("cp", "-al", folder, folder.with_name("snapshot")),
}


@pytest.fixture
def dataset(site):
    names = [f"set/{number % 3}/{number}" for number in range(30)]
    files = {name: site.put_old(name, noise(SIZE, seed)) for seed, name in enumerate(names)}
    site.tick()
    assert site.warm(files)["fetched"] == len(files)
    return files


@on("local", *NFS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_metadata_at_the_origin_keeps_the_cache(site, dataset, change):
    """Each file may be compared with the origin once, but none is dropped or stored again."""
    cached = site.mount.status()["cached_files"]
    with site.fetching_at_most(len(dataset) * SIZE):
        CHANGES[change](site.data / "set")
        site.notice()
        assert site.mount.status()["cached_files"] >= cached
        report = site.warm(dataset)
    assert (report["cached"], report["fetched"]) == (len(dataset), 0)
    with site.fetching_at_most(0):
        assert {name: site.read_from_daemon(name) for name in dataset} == dataset


@on("like-nfs", engines=["direct"])
def test_the_check_after_a_chmod_runs_ahead_of_a_reader_who_follows_the_plan(site, dataset):
    first, *rest = dataset
    CHANGES["chmod"](site.data / "set")
    site.notice()
    before = site.origin_bytes()
    for name in first, *rest[:3]:
        assert site.read(name) == dataset[name]
    eventually(lambda: site.origin_bytes() - before >= (len(dataset) - 1) * SIZE, SLACK_S)
    with site.fetching_at_most(SIZE):
        assert {name: site.read(name) for name in dataset} == dataset


@on("local")
def test_chmod_r_on_a_local_disk_costs_no_read(site, dataset):
    with site.fetching_at_most(0):
        # In a large dataset, the mount hears of the top folder long before the files' turn comes.
        run("chmod", "g+w", site.data / "set")
        site.soon(lambda: bool(os.stat(site.fast / "set").st_mode & 0o020))
        CHANGES["chmod"](site.data / "set")
        site.soon(lambda: all(os.stat(site.fast / name).st_mode & 0o020 for name in dataset))
        assert {name: site.read_from_daemon(name) for name in dataset} == dataset


@on("local", *NFS)
def test_chmod_r_through_the_mount_costs_nothing(site, dataset):
    with site.fetching_at_most(0):
        CHANGES["chmod"](site.fast / "set")
        site.notice()
        assert {name: site.read_from_daemon(name) for name in dataset} == dataset


@on("local", *NFS)
def test_new_bytes_of_the_same_size_and_mtime_do_not_hide_behind_a_chmod(site, dataset):
    for name, at in zip(dataset, [0, SIZE // 2, SIZE - 1], strict=False):
        before, content = os.stat(site.data / name), bytearray(dataset[name])
        content[at] ^= 1
        dataset[name] = site.overwrite(name, bytes(content))
        os.utime(site.data / name, ns=(before.st_atime_ns, before.st_mtime_ns))
    CHANGES["chmod"](site.data / "set")
    site.notice()
    assert [name for name in dataset if site.read(name) != dataset[name]] == []


@on("local", "like-nfs", engines=["plain"])
@pytest.mark.parametrize("closed", ["d", "d/f"])
def test_a_right_that_is_withdrawn_bars_new_opens_but_not_an_open_file(site, tmp_path, closed):
    content = site.put_old("d/f", noise(LARGE))
    site.put_old("d/small", b"secret")
    run("chown", "-R", str(ALICE), site.data)
    unprivileged = ["setpriv", "--bounding-set=-dac_override,-dac_read_search", *COMMAND]
    with (
        Mount(site.origin, tmp_path / "fast", tmp_path / "cache", command=unprivileged) as fast,
        opened(fast / "d/f") as fd,
    ):
        assert (fast.read("d/small"), os.pread(fd, 9, 0)) == (b"secret", content[:9])
        for name in closed, "d/small":
            os.chmod(site.origin / name, 0o700)
        for name in "d/small", "d/f":
            site.soon(lambda name=name: outcome(fast.read, name) == ("errno", errno.EACCES))
        assert os.fstat(fd).st_size == LARGE
        assert os.pread(fd, 9, LARGE - 9) == content[-9:]


@on("sshfs", engines=["direct"])
def test_a_new_version_with_another_mode_is_not_fetched_through_the_old_ones_descriptor(site):
    old = site.put_old("f", noise(LARGE))
    with opened(site.fast / "f") as fd:
        assert os.pread(fd, 9, 0) == old[:9]
        new = site.replace("f", old[: LARGE // 2] + noise(LARGE // 2, 1))
        os.chmod(site.data / "f", 0o600)
        site.notice()
        for offset in range(LARGE // 2, LARGE, LARGE // 8):
            outcome(os.pread, fd, 9, offset)
            time.sleep(0.1)  # for the comparison of what was stored
    assert which(site.read_from_daemon("f"), old=old, new=new) == "new"
