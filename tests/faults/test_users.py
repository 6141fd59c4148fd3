"""The cache grants nothing: a root daemon with --allow-other, and two users."""

import errno
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from cachefs.channel import Channel, ChannelError, pack_paths
from tests.faults import sabotage
from tests.faults.checks import errno_of
from tests.faults.users import ALICE, BOB, as_user, public_folder
from tests.harness import ENGINES, Mount, eventually
from tools.slow_origin import SlowOrigin

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def put(path, mode, owner=ALICE, acl=None, content=b"secret"):
    path.mkdir() if content is None else path.write_bytes(content)
    os.chown(path, owner, owner)
    path.chmod(mode)
    if acl:
        subprocess.run(["setfacl", "-m", acl, path], check=True)


@pytest.fixture(scope="module", params=ENGINES)
def fast(request):
    with public_folder() as folder:
        data = folder / "data"
        put(data, 0o1777, owner=0, content=None)
        put(data / "public", 0o644)
        put(data / "private", 0o600)
        put(data / "granted", 0o600, acl=f"u:{BOB}:r")
        put(data / "denied", 0o644, acl=f"u:{BOB}:-")
        put(data / "closed", 0o700, content=None)
        put(data / "closed/file", 0o644)
        put(data / "barred", 0o755, acl=f"u:{BOB}:-", content=None)
        put(data / "barred/file", 0o644)
        options = "--allow-other", "--engine", request.param
        with Mount(data, folder / "fast", folder / "cache", *options) as mounted:
            mounted.warm([path.relative_to(data) for path in data.rglob("*") if path.is_file()])
            yield mounted


def call(fast, command, paths=(), **arguments):
    with Channel(str(fast.path)) as channel:
        return channel.exchange(command, pack_paths(map(os.fsencode, paths)), **arguments)


@pytest.mark.parametrize("name", ["private", "denied", "closed/file", "barred/file"])
def test_modes_and_acls_hold_for_cached_files(fast, name):
    assert as_user(ALICE, fast.read, name) == b"secret"
    assert errno_of(as_user, BOB, fast.read, name) == errno.EACCES


@pytest.mark.parametrize("name", ["public", "granted"])
def test_what_the_origin_allows_is_allowed_and_no_more(fast, name):
    if name == "public" or "direct" in fast.options:  # through libfuse 2 an ACL can only refuse
        assert as_user(BOB, fast.read, name) == b"secret"
    assert errno_of(as_user, BOB, (fast / name).write_bytes, b"mine") == errno.EACCES
    assert errno_of(as_user, BOB, os.unlink, fast / name) == errno.EPERM


@pytest.mark.parametrize("folder", ["closed", "barred"])
def test_a_closed_folder_tells_no_names(fast, folder):
    assert as_user(ALICE, os.listdir, fast / folder) == ["file"]
    assert errno_of(as_user, BOB, os.listdir, fast / folder) == errno.EACCES
    paths = [f"{folder}/file", f"{folder}/absent"]
    assert as_user(ALICE, call, fast, "probe", paths)[1] == b"f-"
    existing, absent = as_user(BOB, call, fast, "probe", paths)[1]
    assert existing == absent


def test_a_right_that_is_withdrawn_at_the_origin_is_withdrawn_here(fast):
    put(fast.origin / "for now", 0o644)
    assert as_user(BOB, fast.read, "for now") == b"secret"
    subprocess.run(["setfacl", "-m", f"u:{BOB}:-", fast.origin / "for now"], check=True)

    def is_refused():
        try:
            return not as_user(BOB, fast.read, "for now")
        except PermissionError:
            return True

    # Under fusepy, a read gives ESTALE if the change is noticed after its open.
    changed_ns = (fast.origin / "for now").stat().st_ctime_ns
    eventually(lambda: (fast / "for now").stat().st_ctime_ns == changed_ns and is_refused(), 3)


def test_a_user_can_neither_verify_nor_touch_the_plans_of_another(fast):
    assert as_user(BOB, call, fast, "status")[0]["plans"][0]["name"] == "(uid 0)"
    assert as_user(BOB, call, fast, "plan.cancel")[0] == {"cancelled": 0}
    with pytest.raises(ChannelError, match="only the mount's owner"):
        as_user(BOB, call, fast, "verify")


def test_the_cache_folder_is_private(fast):
    assert errno_of(as_user, BOB, os.listdir, fast.cache) == errno.EACCES
    assert {path.stat().st_mode & 0o777 for path in fast.cache.iterdir()} == {0o600}


def test_new_files_belong_to_their_creator(fast):
    def create():
        (fast / "bobs").mkdir()
        (fast / "bobs/file").write_bytes(b"")
        (fast / "bobs/link").symlink_to("file")

    as_user(BOB, create)
    for name in ("bobs", "bobs/file", "bobs/link"):
        made = (fast.origin / name).lstat()
        assert (made.st_uid, made.st_gid) == (BOB, BOB)


def test_without_allow_other_the_mount_is_its_owners_alone(engine):
    with public_folder() as folder:
        put(folder / "data", 0o755, content=None)
        put(folder / "data/public", 0o644)
        with Mount(folder / "data", folder / "fast", folder / "cache", "--engine", engine) as fast:
            assert fast.read("public") == b"secret"
            assert errno_of(as_user, BOB, fast.read, "public") == errno.EACCES


@pytest.mark.parametrize("swapped", ["bobs", "bobs/file"])
def test_a_symlink_that_is_swapped_in_leads_nowhere_else(engine, swapped):
    with public_folder() as folder:
        data = folder / "data"
        put(data, 0o755, owner=0, content=None)
        for name, owner in (("alices", ALICE), ("bobs", BOB)):
            put(data / name, 0o700, owner, content=None)
            put(data / name / "file", 0o666, owner, content=name[:4].encode())
        options = "--allow-other", "--engine", engine
        with (
            SlowOrigin(data, folder / "slow", latency_s=0, attr_timeout_s=0) as slow,
            Mount(slow.path, folder / "fast", folder / "cache", *options) as fast,
        ):
            as_user(BOB, os.stat, fast / "bobs/file")  # and the daemon is not told of the swap
            (data / swapped).rename(data / "aside")
            (data / swapped).symlink_to("alices" if swapped == "bobs" else "../alices/file")
            assert errno_of(as_user, BOB, (fast / "bobs/file").write_bytes, b"x")
            assert errno_of(as_user, BOB, fast.read, "bobs/file")
        assert (data / "alices/file").read_bytes() == b"alic"


def test_a_file_is_not_named_by_a_hard_link_in_a_closed_folder(fast):
    put(fast.origin / "closed/secret name", 0o644)
    os.link(fast.origin / "closed/secret name", fast.origin / "open name")
    assert fast.read("closed/secret name") == b"secret"

    def watch():
        with Channel(str(fast.path)) as channel:
            channel.call("opens.watch")
            fast.read("open name")
            fast.read("public")
            return channel.exchange("opens.read", b"")[1]

    told = as_user(BOB, watch)
    assert b"public" in told and b"secret name" not in told


def test_an_acl_that_is_set_during_a_fetch_holds(mount, trigger):
    trap = sabotage.command("list extended attributes", sabotage.pause_once, trigger, after=True)
    with public_folder() as folder, ThreadPoolExecutor() as pool:
        put(folder / "data", 0o755, owner=0, content=None)
        put(folder / "data/file", 0o644, owner=0)
        fast = mount(folder / "data", "--allow-other", path=folder / "fast", command=trap)
        (fast / "file").stat()
        trigger.touch()
        reading = pool.submit(fast.read, "file")
        eventually(trigger.with_name("paused").exists)
        subprocess.run(["setfacl", "-m", f"u:{BOB}:-", fast / "file"], check=True)
        trigger.with_name("paused").unlink()
        assert reading.result() == b"secret"
        try:
            assert errno_of(as_user, BOB, fast.read, "file") == errno.EACCES
        finally:
            fast.unmount()
