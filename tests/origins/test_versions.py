"""No wrong bytes, whatever the origin's own caches say and whenever a file changes."""

import errno
import itertools
import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.origins.servers import NFS, SHARES, SMB, Samba
from tests.origins.sites import LARGE, Child, on, which
from tests.semantics.sites import LOST_TO_A_RENAME, noise, opened, outcome

STALE = "errno", errno.ESTALE
MIB = 1 << 20
SIZES = {"same": (3 * MIB, 3 * MIB), "longer": (4096, 100_000), "shorter": (3 * MIB, 2 * MIB + 1)}


def read_head(path):
    with opened(path) as fd:
        os.pread(fd, 4096, 0)


@on(*SHARES, "sshfs-ro", "rclone")
@pytest.mark.parametrize("change", ["replace", "overwrite"])
def test_a_file_changed_elsewhere_and_read_at_once_is_one_whole_version(site, change):
    versions = {}
    for (sizes, (old, new)), look in itertools.product(SIZES.items(), [os.stat, read_head]):
        name = f"{sizes}-after-{look.__name__}"
        versions[name] = {"old": site.put_old(name, noise(old, 1)), "new": noise(new, 2)}, look
    site.settle()

    def misread(read, *allowed):
        seen = {name: which(outcome(read, name), **both) for name, (both, _) in versions.items()}
        return {name: version for name, version in seen.items() if version not in allowed}

    def change_and_read(name):
        both, look = versions[name]
        look(site.fast / name)
        getattr(site, change)(name, both["new"])
        return site.read(name)

    assert misread(change_and_read, "old", "new", STALE) == {}
    site.settle()
    assert misread(site.read_from_daemon, "old", "new") == {}, "what was stored"
    site.command("refresh")
    assert misread(site.read, "new") == {}


@on(*SHARES, heavy=["sshfs-ro", "rclone"])
def test_a_file_replaced_elsewhere_just_before_a_warm_is_stored_whole(site):
    site.put_old("f", noise(3 * MIB, 1))
    read_head(site.fast / "f")
    new = site.replace("f", noise(3 * MIB + 1, 2))
    site.warm(["f"])
    site.settle()
    assert which(site.read("f"), old=noise(3 * MIB, 1), new=new) in ("old", "new")


# Not on Samba, which cannot open the new file while the old one is open.
@on("local", *NFS, "sshfs", "rclone")
def test_an_open_file_whose_name_goes_to_another_keeps_its_bytes_or_is_stale(site):
    old = site.put_old("f", noise(LARGE, 1))
    with opened(site.fast / "f") as fd:
        assert os.pread(fd, 10, 0) == old[:10]
        new = site.replace("f", noise(LARGE, 2))
        for offsets in (LARGE // 2, 0), (LARGE - 10, LARGE // 3, 0):
            for offset in offsets:
                assert outcome(os.pread, fd, 10, offset) in (old[offset : offset + 10], STALE)
            site.notice()
            assert which(site.read("f"), old=old, new=new) == "new"


@on(*NFS, *SMB)
def test_two_files_of_one_size_and_mtime_that_swap_names_are_not_blended(site):
    versions = {name: site.put(name, noise(3 * MIB, ord(name))) for name in "ab"}
    for name in "ab":
        os.utime(site.data / name, (1e9, 1e9))
        read_head(site.fast / name)
    for source, target in "at", "ba", "tb":
        os.rename(site.data / source, site.data / target)
    for name in "ab":
        assert which(outcome(site.read, name), **versions) in ("a", "b", STALE)
    site.notice()
    seen = [which(site.read(name), **versions) for name in "ab"]
    if isinstance(site.server, Samba):  # an earlier test may have turned `serverino` off
        assert set(seen) <= {"a", "b"}
    else:
        assert seen == ["b", "a"]


@on("nfs3", "nfs4", *SMB, own=True)
@pytest.mark.parametrize("swapped", ["a/f b/f", "a b"], ids=["files", "folders"])
def test_refresh_shows_cached_files_of_one_size_and_mtime_that_swapped_names(site, swapped):
    if isinstance(site.server, Samba) and swapped == "a b":
        pytest.skip("the client then turns `serverino` off, and shows nothing that differs")
    for name in "ab":
        site.put(f"{name}/f", name.encode())
        for path in f"{name}/f", name:
            os.utime(site.data / path, (1e9, 1e9))
        assert site.read(f"{name}/f") == name.encode()
    site.settle()
    one, other = swapped.split()
    for source, target in (one, "t"), (other, one), ("t", other):
        os.rename(site.data / source, site.data / target)
    site.notice()
    assert (site.read("a/f"), site.read("b/f")) == (b"b", b"a")


@on("like-nfs")
@pytest.mark.parametrize("reader", ["read", "warm"])
def test_a_file_overwritten_in_the_middle_of_its_fetch_is_not_stored_as_a_blend(site, reader):
    old = site.put_old("f", noise(3 * MIB, 1))
    site.slow.hold("read", site.origin / "f", times=1, after=True)
    with ThreadPoolExecutor(1) as pool:
        try:
            pool.submit(site.read, "f") if reader == "read" else pool.submit(site.warm, ["f"])
            site.slow.wait_held()
            new = site.overwrite("f", noise(3 * MIB, 2))
        finally:
            site.slow.heal()
    assert which(site.read_from_daemon("f"), old=old, new=new) in ("old", "new")


@on(*NFS)
def test_a_mapping_of_a_file_that_was_replaced_before_its_open_is_one_version(site):
    old = site.put_old("f", noise(3 * MIB, 1))
    read_head(site.fast / "f")
    new = site.replace("f", noise(3 * MIB, 2))
    site.command("refresh")
    with opened(site.fast / "f") as fd, mmap.mmap(fd, 0, prot=mmap.PROT_READ) as mapping:
        assert which(mapping[:], old=old, new=new) == "new"


def race(site, change, seconds=0.7):
    """What two readers see of "f" while `change(content)` gives it one size after another."""
    versions = [bytes([1 + number]) * size for number, size in enumerate([9000, 300, 140_000, 301])]
    site.put("f", versions[0])
    deadline, rounds = time.monotonic() + seconds, []

    def running():
        return time.monotonic() < deadline or len(rounds) < 5 * len(versions)

    def read():
        seen = set()
        while running():
            seen.add(outcome(site.read, "f"))
        return seen

    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(read) for _ in range(2)]
        try:
            while running():
                change(versions[len(rounds) % len(versions)])
                rounds.append(1)
                # On a slow machine, a read may need this long to get through at all.
                time.sleep(0.002 if len(rounds) != 4 * len(versions) else 0.3)
        finally:
            rounds.extend(5 * versions)
    return set.union(*(reader.result() for reader in readers)), set(versions)


def described(reads):
    return [(len(seen), set(seen)) if isinstance(seen, bytes) else seen for seen in reads]


@on("local", *NFS)
@pytest.mark.parametrize("where", ["origin", "mount"])
def test_a_file_that_is_replaced_during_reads_is_never_cut_or_padded(site, where):
    folder = site.data if where == "origin" else site.fast

    def replace(content):
        (folder / "new").write_bytes(content)
        os.rename(folder / "new", folder / "f")

    seen, versions = race(site, replace)
    assert seen & versions
    assert described(seen - versions - {STALE, LOST_TO_A_RENAME}) == []


@on("local", proved=True)
@pytest.mark.parametrize("where", ["origin", "mount"])
def test_a_file_that_is_rewritten_during_reads_is_never_padded_with_zeros(site, where):
    file = (site.data if where == "origin" else site.fast) / "f"

    def rewrite(content):
        with open(file, "r+b", 0) as writer:
            writer.write(content)
            writer.truncate()

    seen, versions = race(site, rewrite)
    assert seen & versions
    # Any filesystem may show a racing reader the tail of the last page as it zeroes it.
    wrong = [read for read in seen - {STALE} if isinstance(read, tuple) or read.count(0) > 4096]
    assert described(wrong) == []


@on("like-nfs", engines=["direct"])
def test_a_file_that_grew_is_not_cut_while_a_read_of_another_hangs(site):
    site.put_old("slow", noise(LARGE))
    old = site.put_old("f", noise(100, 1))
    assert site.read("f") == old
    os.stat(site.fast / "f")  # after a read, the kernel asks for the attributes once more
    site.slow.hold("read", site.relative("slow"))
    reader = Child(read_head, site.fast / "slow")
    try:
        site.slow.wait_held()
        os.chmod(site.origin / "slow", 0o600)  # the notice of this waits for the read
        time.sleep(0.5)
        with open(site.origin / "f", "r+b") as file:
            file.write(new := noise(200, 2))
        time.sleep(0.5)
        assert which(site.read("f"), old=old, new=new) in ("old", "new")
    finally:
        site.slow.release()
        reader.result()


@on(*NFS)
@pytest.mark.parametrize("written", ["last", "first"])
@pytest.mark.parametrize("replaced", ["last", "first"])
def test_a_write_goes_to_its_own_name_after_a_link_was_replaced_elsewhere(site, written, replaced):
    site.put_old("first", b"old")
    os.link(site.data / "first", site.data / "last")
    assert site.read("first") == site.read("last")
    site.replace(replaced, b"other")
    (site.fast / written).write_bytes(b"written")
    wanted = {"first": b"old", "last": b"old", replaced: b"other", written: b"written"}
    assert {name: (site.data / name).read_bytes() for name in wanted} == wanted


@on(*NFS)
def test_a_write_to_the_old_name_spares_a_file_that_was_renamed_elsewhere(site):
    site.put_old("f", b"precious")
    os.link(site.data / "f", site.data / "link")  # so that any origin proves it the same file
    assert site.read("f") == b"precious"
    os.rename(site.data / "f", site.data / "backup")
    site.soon(lambda: site.read("backup") == b"precious")
    (site.fast / "f").write_bytes(b"new")
    assert [(site.data / name).read_bytes() for name in ("f", "backup")] == [b"new", b"precious"]
