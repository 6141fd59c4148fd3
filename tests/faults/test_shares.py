"""What one user may do to a cache that others use too."""

import errno
import os
import resource

import pytest

from cachefs import announce
from cachefs.channel import Channel, ChannelError, pack_paths
from tests.faults.users import ALICE, BOB, as_user, public_folder
from tests.harness import COMMAND, Mount, eventually, make_files

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

FILE_BYTES = 100_000
FITTING = 150  # in 16 MiB, roughly


@pytest.fixture
def fast():
    with public_folder() as folder:
        (folder / "data").mkdir(mode=0o755)
        options = "--allow-other", "--size", "16M"
        with Mount(folder / "data", folder / "fast", folder / "cache", *options) as mounted:
            yield mounted


def dataset(fast, name, count, mode=0o644, group=0):
    files = make_files(fast.origin / name, count, FILE_BYTES, folders=1, seed=name)
    for path in files:
        os.chown(fast.origin / name / path, 0, group)
        (fast.origin / name / path).chmod(mode)
    return [f"{name}/{path}" for path in files]


def job(fast, command, *paths):
    with Channel(str(fast.path)) as channel:
        reply = channel.call(command, pack_paths(map(os.fsencode, paths)))
        while not reply.pop("done"):
            reply = channel.call("job")
        return reply


def warm(fast, names):
    with Channel(str(fast.path)) as channel:
        plan = channel.call("plan.open", name="list")["plan"]
        channel.call("plan.add", pack_paths(map(os.fsencode, names)), plan=plan)
        channel.call("plan.seal", plan=plan)
        while not (progress := channel.call("plan.progress", plan=plan))["done"]:
            pass
        return progress


def read(fast, names):
    for name in names:
        fast.read(name)


def test_a_users_warm_fetches_only_what_that_user_may_read(fast):
    names = dataset(fast, "private", 20, 0o600) + dataset(fast, "public", 5)
    names += dataset(fast, "bobs group", 3, 0o640, BOB) + dataset(fast, "alices", 2, 0o640, ALICE)
    progress = as_user(BOB, warm, fast, names)
    assert [progress[key] for key in ("fetched", "missing", "forbidden")] == [8, 22, 22]
    assert fast.status()["origin_bytes"] == 8 * FILE_BYTES


def test_nor_does_the_look_ahead_fetch_more_for_that_user(fast):
    public, shared = dataset(fast, "public", 5), dataset(fast, "bobs group", 3, 0o640, BOB)
    names = public + dataset(fast, "private", 20, 0o600) + shared

    def train():
        announce(names, base=fast.path)
        read(fast, public)

    as_user(BOB, train)
    eventually(lambda: fast.status()["cached_files"] >= 8)
    fast.verify()
    assert fast.status()["origin_bytes"] == 8 * FILE_BYTES


def test_a_users_warm_leaves_half_the_cache_to_a_job_without_a_plan(fast):
    ours, theirs = dataset(fast, "ours", FITTING), dataset(fast, "theirs", 2 * FITTING)
    as_user(ALICE, read, fast, ours)
    assert 0.4 * FITTING < as_user(BOB, warm, fast, theirs)["fetched"] < 0.6 * FITTING
    assert job(fast, "evict", "ours")["files"] > 0.45 * FITTING


def test_a_pin_is_released_only_by_its_user_or_the_owner_also_after_a_remount(fast):
    names = dataset(fast, "set", 9)
    job(fast, "pin", *names[:2])
    as_user(ALICE, job, fast, "pin", *names[2:5])
    assert as_user(BOB, job, fast, "pin", "set")["files"] == 9
    fast.remount()
    assert as_user(BOB, job, fast, "unpin", "set") == {"files": 4, "bytes": 400_000, "pinned": 5}
    evicted = as_user(BOB, job, fast, "evict", "set")
    assert (evicted["files"], evicted["pinned"]) == (4, 5)
    job(fast, "pin", names[2])
    assert as_user(ALICE, job, fast, "unpin", "set")["files"] == 2
    as_user(ALICE, job, fast, "pin", names[8])
    assert job(fast, "unpin", "set")["files"] == 4


def test_users_pin_within_a_share_that_leaves_room_for_the_others(fast):
    names = dataset(fast, "set", FITTING)
    as_user(BOB, job, fast, "pin", *names[:60])
    with pytest.raises(ChannelError, match=r"you have pinned 5\.9 MiB, and your share of this 16"):
        as_user(BOB, job, fast, "pin", *names[60:80])
    with pytest.raises(ChannelError, match="your share"):
        as_user(ALICE, job, fast, "pin", *names[60:110])
    as_user(ALICE, job, fast, "pin", *names[60:90])
    assert job(fast, "pin", *names[90:120])["files"] == 30


def test_evict_spares_what_another_users_job_or_plan_is_using(fast):
    names = dataset(fast, "set", 10)
    as_user(ALICE, read, fast, names[:3])
    as_user(ALICE, warm, fast, names[3:5])
    as_user(BOB, read, fast, names[5:])
    evicted = as_user(BOB, job, fast, "evict", "set")
    assert (evicted["files"], evicted["in_use"]) == (5, 5)
    assert job(fast, "evict", "set")["files"] == 5


def test_commands_neither_touch_nor_count_what_a_user_may_not_read_or_list(fast):
    names = dataset(fast, "public", 2) + dataset(fast, "private", 3, 0o600)
    for folder, mode in (("closed", 0o700), ("unlistable", 0o711)):
        names += dataset(fast, folder, 4)
        (fast.origin / folder).chmod(mode)
    fast.warm(names)
    job(fast, "pin", "closed")
    with Channel(str(fast.path)) as channel:
        channel.call("plan.cancel")
    assert as_user(BOB, job, fast, "refresh", "")["checked"] == 7  # two files, five folders
    evicted = as_user(BOB, job, fast, "evict", "")
    assert (evicted["files"], evicted["pinned"]) == (2, 0)
    assert as_user(BOB, job, fast, "pin", "") == {"files": 2, "bytes": 200_000, "forbidden": 5}
    assert as_user(BOB, job, fast, "unpin", "") == {"files": 2, "bytes": 200_000}
    for command in ("refresh", "evict", "pin"):
        with pytest.raises(ChannelError, match="you may not read private/c0/000000"):
            as_user(BOB, job, fast, command, "private/c0/000000.bin")
    for command in ("refresh", "evict", "pin", "unpin"):
        for path in ("closed/c0/000000.bin", "closed/c0/absent"):
            with pytest.raises(ChannelError, match="is not in the origin"):
                as_user(BOB, job, fast, command, path)


def test_writers_cannot_take_the_descriptors_that_readers_need(data, mount, engine):
    files = make_files(data, 40, 10_000)
    (data / "log").write_bytes(b"kept")
    fast = mount(data, "--engine", engine, command=["prlimit", "--nofile=512", *COMMAND])
    fast.warm(list(files)[:20])
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 600
    writers = []
    try:
        with pytest.raises(OSError) as refusal:
            for number in range(512):
                writers.append(os.open(fast / f"new{number}", os.O_WRONLY | os.O_CREAT))
        assert refusal.value.errno == errno.EMFILE
        with pytest.raises(OSError, match="Too many open files"):
            (fast / "log").write_bytes(b"")
        assert (data / "log").read_bytes() == b"kept"
        assert len(list(data.glob("new*"))) == len(writers) >= 250
        assert {name: fast.read(name) for name in files} == files
        assert fast.verify()["files"] == len(files)
        status = fast.status()
        assert not any(status["errors"].values())
        assert any("limit of 512 open files" in warning for warning in status["warnings"])
    finally:
        for fd in writers:
            os.close(fd)
    eventually(lambda: not fast.status()["warnings"])
    (fast / "log").write_bytes(b"new")
