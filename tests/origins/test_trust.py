"""A file is trusted for a tenth of its age: at least 2 s, and never longer than `--ttl`."""

import os
import time

from tests.origins.servers import NFS, SHARES
from tests.origins.sites import on
from tests.semantics.sites import PROMISED_S


@on(*SHARES, "sshfs", heavy=["rclone"])
def test_changes_to_files_that_were_just_made_show_within_seconds(site):
    for name in "lock", "latest.txt", "progress", "ahead":
        site.put(name, b"1")
    os.utime(site.data / "ahead", (time.time() + 3600,) * 2)  # its server's clock is fast
    (site.data / "lock.d").mkdir()
    assert sorted(os.listdir(site.fast)) == sorted(os.listdir(site.data))
    assert {site.read(name) for name in ("lock", "latest.txt", "progress", "ahead")} == {b"1"}
    assert (site.fast / "lock.d").is_dir()
    os.unlink(site.data / "lock")
    os.rmdir(site.data / "lock.d")
    site.replace("latest.txt", b"2")
    site.overwrite("progress", b"22")
    site.overwrite("ahead", b"22")
    site.soon(lambda: not (site.fast / "lock").exists())
    site.soon(lambda: site.read("latest.txt") == b"2")
    site.soon(lambda: site.read("progress") == site.read("ahead") == b"22")
    site.soon(lambda: not (site.fast / "lock.d").exists())


@on(*SHARES)
def test_a_lock_file_made_through_the_mount_and_removed_elsewhere_is_gone_within_seconds(site):
    (site.fast / "lock").touch(exist_ok=False)
    assert (site.fast / "lock").exists()
    os.unlink(site.data / "lock")
    site.soon(lambda: not (site.fast / "lock").exists())


@on("like-nfs")
def test_a_file_is_trusted_for_a_tenth_of_its_age(site):
    ages_s = {"recent": 25, "hour": 3600, "year": 365 * 86400}
    for name, age_s in ages_s.items():
        site.put_old(name, b"old", age_s)
        assert site.read(name) == b"old"
    for name in ages_s:
        site.overwrite(name, b"new")
    site.soon(lambda: site.read("recent") == b"new", within_s=3)
    assert site.read("hour") == site.read("year") == b"old", "old files cost no origin call"


@on(*NFS, options=["--ttl", "0.2s"])
def test_the_ttl_bounds_the_trust_in_an_old_file_and_in_a_new_one(site):
    site.put_old("old", b"1")
    site.put("new", b"1")
    assert site.read("old") == site.read("new") == b"1"
    for name in "old", "new":
        site.overwrite(name, b"22")
    time.sleep(0.5)
    assert site.read("old") == site.read("new") == b"22"


@on("like-nfs", options=["--ttl", "inf"], engines=["direct"])
def test_ttl_inf_trusts_even_a_file_that_was_just_made(site):
    site.put("f", b"old")
    site.tick()
    assert site.read("f") == b"old"
    site.overwrite("f", b"new")
    time.sleep(PROMISED_S + 0.3)
    assert site.read("f") == b"old"
