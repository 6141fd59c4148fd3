"""Root mounts, for everyone, an export on which root is nobody."""

import contextlib
import errno
import os

import pytest

from cachefs.channel import ChannelError
from tests.faults.users import ALICE, BOB, as_user
from tests.origins.servers import SQUASHED
from tests.origins.sites import LARGE, on
from tests.semantics.sites import noise, opened, outcome

DENIED = "errno", errno.EACCES
FILES = "private", "closed/file", "closed/deeper/file"
for_everyone = on(*SQUASHED, proved=True, options=["--allow-other"])
on_mounts = on(*SQUASHED, options=["--allow-other"])


@pytest.fixture(autouse=True)
def _alices_files(site):
    for name in FILES:
        site.put_old(name, b"secret")
    for path in site.data, *site.data.rglob("*"):
        os.chown(path, ALICE, ALICE)
    os.chmod(site.data / "private", 0o600)
    os.chmod(site.data / "closed", 0o700)


@contextlib.contextmanager
def appended_to_by_alice(path):
    with contextlib.ExitStack() as stack:
        os.seteuid(ALICE)
        try:
            fd = stack.enter_context(opened(path, os.O_WRONLY | os.O_APPEND))
            os.write(fd, b" line")
        finally:
            os.seteuid(0)
        yield


def read_as(uid, site, name):
    return as_user(uid, outcome, site.read, name)


@for_everyone
def test_a_user_reads_her_own_files_and_nobody_else_does(site):
    for _ in "cold", "cached":
        for name in FILES:
            assert read_as(BOB, site, name) == DENIED
            assert read_as(ALICE, site, name) == b"secret"
        assert sorted(as_user(ALICE, os.listdir, site.fast / "closed")) == ["deeper", "file"]
        assert as_user(BOB, outcome, os.listdir, site.fast / "closed") == DENIED
        assert as_user(BOB, outcome, os.stat, site.fast / "closed/file") == DENIED


@for_everyone
def test_root_gets_from_the_cache_nothing_that_the_server_refuses_it(site):
    for name in FILES:
        assert read_as(ALICE, site, name) == b"secret"
        assert outcome(site.read, name) == DENIED
        assert read_as(ALICE, site, name) == b"secret"


@for_everyone
def test_root_changes_nothing_in_the_name_of_a_user(site):
    assert read_as(ALICE, site, "private") == b"secret"
    for name in "private", "closed/file", "new":
        assert outcome((site.fast / name).write_bytes, b"root's") == DENIED
    assert outcome(os.unlink, site.fast / "private") == DENIED
    assert (site.data / "private").read_bytes() == b"secret"


@for_everyone
def test_a_user_writes_and_reads_back_in_her_own_folder(site):
    content, folder = noise(LARGE), site.fast / "closed"

    def work():
        (folder / "new").write_bytes(content)
        os.chmod(folder / "new", 0o600)
        os.mkdir(folder / "run", 0o700)
        os.rename(folder / "new", folder / "run/checkpoint")
        os.symlink("run/checkpoint", folder / "latest")
        os.unlink(folder / "file")
        return (folder / "latest").read_bytes() == content

    assert as_user(ALICE, work)
    assert os.stat(site.data / "closed/run/checkpoint").st_uid == ALICE


@for_everyone
def test_a_user_reads_her_own_log_while_it_is_being_written(site):
    with appended_to_by_alice(site.fast / "private"):
        assert read_as(ALICE, site, "private") == b"secret line"
        assert outcome(site.read, "private") == DENIED


@for_everyone
def test_a_member_of_the_group_reads_what_only_the_group_may(site):
    os.chown(site.data / "private", ALICE, BOB)
    os.chmod(site.data / "private", 0o640)
    assert read_as(BOB, site, "private") == b"secret"


@on_mounts
def test_a_user_warms_her_own_files(site):
    assert as_user(ALICE, site.warm, FILES)["fetched"] == len(FILES)
    with site.fetching_at_most(0):
        assert {read_as(ALICE, site, name) for name in FILES} == {b"secret"}
    assert as_user(BOB, site.warm, FILES)["cached"] == 0


@on_mounts
def test_a_users_private_file_is_checked_again_and_survives_roots_refresh(site):
    site.overwrite("closed/file", b"recent")
    assert read_as(ALICE, site, "closed/file") == b"recent"
    with contextlib.suppress(ChannelError):
        site.command("refresh")
    site.overwrite("closed/file", b"newer than that")
    site.soon(lambda: read_as(ALICE, site, "closed/file") == b"newer than that")
