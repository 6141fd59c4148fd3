"""`cachefs.announce` and `cachefs record`: orders from, and for, loaders of any kind."""

import contextlib
import os
import random
import signal
import subprocess
import sys

import pytest

import cachefs
from cachefs.channel import IOCTL_NUMBER, Channel
from cachefs.orders import announce as announcement
from tests.harness import COMMAND, eventually
from tests.pytorch import commands
from tests.pytorch.dataset import FILES, write_dataset

NAMES = [f"images/{number:04}.jpg" for number in random.Random(0).sample(range(FILES), FILES)]


@pytest.fixture(autouse=True)
def nothing_said_yet(monkeypatch):
    monkeypatch.setattr(announcement, "_said", set())


def plans(mountpoint):
    with Channel(str(mountpoint)) as channel:
        return {plan["name"]: plan for plan in channel.call("status")["plans"]}


def test_announced_files_are_fetched_before_they_are_read(data, slow, mount):
    write_dataset(data)
    origin, mountpoint = slow, mount(slow.path).path
    assert cachefs.announce(iter(NAMES), base=mountpoint, name="epoch 0") == FILES
    eventually(lambda: origin.counters()["read_bytes"] >= FILES * 100)
    origin.reset()
    for name in NAMES[:200]:
        assert (mountpoint / name).read_bytes() == (origin.backing / name).read_bytes()
    assert origin.counters()["read"] == 0
    eventually(lambda: plans(mountpoint)["epoch 0"]["position"] >= 199)
    assert plans(mountpoint)["epoch 0"]["accuracy"] > 0.95


def test_paths_may_be_spelled_any_way_and_span_mounts(tmp_path, mount, monkeypatch):
    first, second = (mount(write_dataset(tmp_path / name)).path for name in ("one", "two"))
    (tmp_path / "link").symlink_to(first / "images")
    monkeypatch.chdir(first / "masks")
    paths = [
        "0000.png",
        b"./0001.png",
        "../images//0002.jpg",
        tmp_path / "link" / "0003.jpg",
        second / "images" / "0004.jpg",
        "/elsewhere/0005.jpg",
        "nul\0byte",
    ]
    assert cachefs.announce(paths, name="mixed", group="reader") == 5
    assert [plans(each)["mixed"]["files"] for each in (first, second)] == [4, 1]
    assert plans(first)["mixed"]["group"] == "reader"
    monkeypatch.chdir(tmp_path)


def test_paths_through_the_origin_are_pointed_out_once(tmp_path, mount, caplog):
    origin = write_dataset(tmp_path / "data")
    mountpoint = mount(origin).path
    assert cachefs.announce(NAMES, base=origin) == cachefs.announce(NAMES, base=origin) == 0
    (message,) = caplog.messages
    assert str(origin) in message and str(mountpoint) in message


def test_without_a_mount_it_is_silent_and_needs_only_the_standard_library(tmp_path):
    code = "import cachefs, sys; assert len(sys.modules) < 40; print(cachefs.announce(['a.jpg']))"
    environment = {"PYTHONPATH": os.path.dirname(cachefs.__path__[0])}
    result = commands.call(sys.executable, "-S", "-c", code, env=environment, cwd=tmp_path)
    assert (result.stdout, result.stderr) == ("0\n", "")


def test_other_threads_run_while_the_daemon_is_slow_to_answer(data, mount):
    fast = mount(data)
    (keeper,) = fast.pids_of("keeper")
    # Only a second thread can wake the daemon, and only once the first is inside its ioctl.
    code = f"""if True:
        import os, signal, threading, cachefs
        def wake():
            while "{IOCTL_NUMBER:#x}" not in open(f"/proc/{{os.getpid()}}/syscall").read():
                pass
            os.kill({keeper}, signal.SIGCONT)
        def paths():
            yield from ["a"] * {announcement.PATHS_PER_MESSAGE}
            os.kill({keeper}, signal.SIGSTOP)
            threading.Thread(target=wake, daemon=True).start()
        print(cachefs.announce(paths(), base="{fast.path}"))
    """
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as script:
        try:
            assert int(script.communicate(timeout=20)[0]) == announcement.PATHS_PER_MESSAGE
        finally:
            os.kill(keeper, signal.SIGCONT)


def test_one_path_is_not_taken_for_a_list_of_letters():
    with pytest.raises(TypeError, match="iterable of paths"):
        cachefs.announce("a.jpg")


@contextlib.contextmanager
def recording(mountpoint, index, stop, *flags):
    command = [*COMMAND, "record", mountpoint, "-o", index, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as recorder:
        try:
            assert "Recording" in recorder.stderr.readline()
            said = []
            yield said
        finally:
            recorder.send_signal(stop)
        said += recorder.stderr
    assert recorder.returncode == 0


def test_record_writes_opens_in_order_as_an_index_for_warm(tmp_path, mount):
    origin = write_dataset(tmp_path / "data")
    odd = os.fsdecode(b"-\xff\n.jpg")
    (origin / odd).touch()
    mountpoint, lines, exact = mount(origin).path, tmp_path / "lines", tmp_path / "exact"
    (mountpoint / NAMES[-1]).read_bytes()
    with (
        recording(mountpoint, lines, signal.SIGINT) as said,
        recording(mountpoint, exact, signal.SIGTERM, "--null", "--unique"),
    ):
        for name in [NAMES[0], *NAMES, odd, *NAMES[:9]]:
            (mountpoint / name).read_bytes()

    assert lines.read_text().splitlines() == NAMES + NAMES[:9]
    assert "left out 1 name" in said[0]
    assert os.fsdecode(exact.read_bytes()).split("\0") == [*NAMES, odd, ""]
    dry_run = commands.cachefs("warm", "--mount", mountpoint, "--dry-run", lines)
    assert dry_run.stdout.splitlines()[:FILES] == NAMES


def test_record_refuses_mistakes_in_one_line(tmp_path, mount):
    mountpoint = mount(write_dataset(tmp_path / "data")).path
    kept = tmp_path / "kept"
    kept.write_text("an earlier recording")
    commands.assert_refused(commands.cachefs("record", tmp_path, "-o", kept), 1, "not a cachefs")
    assert kept.read_text() == "an earlier recording"
    absent = tmp_path / "absent" / "index"
    commands.assert_refused(commands.cachefs("record", mountpoint, "-o", absent), 1, "No such")


def test_a_deleted_working_folder_loses_only_the_relative_paths(tmp_path, data, mount, monkeypatch):
    fast = mount(data)
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    assert cachefs.announce([fast / "a", str(fast / "b").lstrip("/")]) == 1
    monkeypatch.undo()
