"""Plans that name parts of files, and files that are read only in part."""

import os
import time

import pytest

import cachefs
from cachefs.channel import Channel, ChannelError, pack_paths
from tests import harness
from tests.capacity.loads import MIB, fetched, make_large, shuffled, until_quiet
from tests.harness import eventually, make_files

ROW = 48_000


def rows_of(path, content, seed=0):
    return [(path, offset, ROW) for offset in shuffled(range(100, len(content) - ROW, ROW), seed)]


def read_rows(fast, content, rows, pause=lambda: None):
    """Leaves no page in RAM."""
    with open(rows[0][0], "rb", 0) as file:
        for number, (_, offset, length) in enumerate(rows):
            assert os.pread(file.fileno(), length, offset) == content[offset : offset + length]
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            if number % 16 == 15:
                pause()


def missed(fast):
    return fast.status()["bytes_by_tier"]["origin"]


def test_announced_rows_are_followed_fetched_ahead_and_kept(data, slow, mount):
    content = make_large(data / "rows", 40 * MIB)
    fast = mount(slow.path, "--size", "17M")

    def wait_for_look_ahead():
        def is_ahead():
            plan = fast.status()["plans"][-1]
            return plan["stored_ahead"] >= min(16, plan["files"] - plan["position"])

        eventually(is_ahead)
        until_quiet(slow, 0.003)

    for epoch in range(2):
        rows, before = rows_of(fast / "rows", content, epoch), missed(fast)
        slow.reset()
        assert cachefs.announce(rows, group="train") == len(rows)
        wait_for_look_ahead()
        read_rows(fast, content, rows, wait_for_look_ahead)
    assert missed(fast) - before < 0.25 * len(content)
    assert fetched(slow) <= 0.8 * len(content)
    (plan,) = fast.status()["plans"]
    assert (plan["state"], plan["has_parts"]) == ("done", True) and plan["accuracy"] > 0.95


def test_parts_and_files_mix_and_survive_a_remount(data, slow, mount, engine):
    content, small = make_large(data / "rows", 20 * MIB), make_files(data, 3, 50_000)
    (data / "link").symlink_to("rows")
    fast = mount(slow.path, "--engine", engine)
    rows, names = rows_of(fast / "link", content)[:40], list(small)
    beyond = (fast / "rows", 30 * MIB, 10), (fast / "missing", 0, 10), (fast / "rows", 5, 0)
    items = [fast / names[0], *rows, (fast / names[1], 10, 20), *beyond]
    assert cachefs.announce(items) == len(items) - 1
    eventually(lambda: slow.counters()["read_bytes"] >= 40 * ROW + 2 * 50_000)
    until_quiet(slow, 0.1)
    assert fetched(slow) <= 40 * (ROW + 8192) + 2 * 50_000
    read_rows(fast.remount(), content, rows[:10])
    (plan,) = fast.status()["plans"]
    assert (plan["state"], plan["position"], missed(fast)) == ("following", 11, 0)


@pytest.mark.parametrize(
    ("item", "error"),
    [
        (("a", 1), TypeError),
        (("a", 1.5, 2), TypeError),
        ((0, 1, 2), TypeError),
        (7, TypeError),
        (("a", -1, 2), ValueError),
        (("a", 0, 1 << 63), ValueError),
    ],
)
def test_a_bad_part_is_named_even_where_nothing_is_mounted(item, error):
    with pytest.raises(error, match="offset") as raised:
        cachefs.announce(["fine", item])
    assert repr(item) in str(raised.value)


def test_the_daemon_refuses_bad_parts(data, mount):
    with Channel(str(mount(data).path)) as channel:
        plan = channel.call("plan.open", name="parts", fill=False)["plan"]
        for offsets in [], [-1], ["0"], [1 << 64], 0:
            with pytest.raises(ChannelError, match="a count of bytes for each path"):
                channel.call("plan.add_parts", b"a\0", plan=plan, offsets=offsets, lengths=[1])
        plan = channel.call("plan.open", name="filled")["plan"]
        with pytest.raises(ChannelError, match="whole files only"):
            channel.call("plan.add_parts", pack_paths([b"a"]), plan=plan, offsets=[0], lengths=[1])


@pytest.mark.parametrize("is_whole", [False, True])
def test_look_ahead_fetches_as_much_of_a_video_as_is_read(data, slow, mount, is_whole):
    size, names = 3 * MIB, [f"{number}.mp4" for number in range(8)]
    contents = {name: make_large(data / name, size, seed) for seed, name in enumerate(names)}
    fast = mount(slow.path)
    spans = [(0, size)] if is_whole else [(0, 64 << 10), (size - 8192, 8192)]

    def decode(name):
        read_rows(fast, contents[name], [(fast / name, *span) for span in spans])

    cachefs.announce(names, base=fast.path)
    time.sleep(0.1)
    assert fetched(slow) == 0
    decode(names[0])
    one = fast.status()["asked_bytes"]
    eventually(lambda: slow.counters()["read_bytes"] >= len(names) * one)
    until_quiet(slow, 0.1)
    assert fetched(slow) == len(names) * one and (one == size if is_whole else one < size / 8)
    for name in names[1:]:
        decode(name)
    assert fetched(slow) == 0


def test_a_reader_of_rows_is_not_told_that_its_one_open_was_predicted(data, mount):
    content = make_large(data / "rows.npy", 20 * MIB)
    fast = mount(data)
    fast.warm(["rows.npy"])
    read_rows(fast, content, rows_of(fast / "rows.npy", content)[:100])
    eventually(lambda: fast.status()["predicted_share"] < 0.1)
    words = harness.cachefs("status", fast.path).stdout
    assert "predicted" not in words and "follows a plan" not in words
