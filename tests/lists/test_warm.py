"""`cachefs warm` as a user runs it, on real mounts."""

import contextlib
import errno
import json
import os
import pty
import signal
import subprocess

import pytest

from cachefs.channel import Mount
from cachefs.cli import locate
from cachefs.errors import CachefsError, UsageError
from tests import harness
from tests.harness import COMMAND, cachefs, eventually
from tests.lists.origins import make_files

C_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def warm(fast, *arguments, **options):
    return cachefs("warm", "--mount", fast.path, *arguments, check=False, **options)


def write(file, entries):
    file.write_text("".join(f"{entry}\n" for entry in entries))
    return file


def plan_names(fast):
    return [plan["name"] for plan in fast.status()["plans"]]


def test_it_counts_what_was_fetched_cached_and_missing(mount, slow, data, tmp_path):
    files = harness.make_files(data, 500, 100)
    fast = mount(slow.path)
    index = write(tmp_path / "list", ["no/1.bin", *files, "no/2.bin", "/elsewhere/3.bin"])

    first = warm(fast, index)
    assert first.returncode == 0
    assert first.stdout.startswith(
        "500 fetched (48.8 KiB), 0 already cached, 0 left for later, 3 m"
    )
    assert "warning" in first.stderr and "3 of 503" in first.stderr and "no/1.bin" in first.stderr

    slow.reset()
    again = warm(fast, index, "--strict", "--json")
    report = json.loads(again.stdout)
    assert again.returncode == 1
    assert [report[key] for key in ("files", "fetched", "cached", "missing")] == [503, 0, 500, 3]
    assert {name: fast.read(name) for name in files} == files
    assert slow.counters()["read"] == 0


def test_names_are_bytes_in_any_locale(mount, data, engine):
    long = "/".join(["x" * 220] * 4)
    names = ["caf\udce9.jpg", "new\nline", "-dash", "\xe9.jpg", long]
    make_files(data, names)
    fast = mount(data, "--engine", engine)
    given = {"input": "\0".join(names) + "\0", "env": os.environ | C_LOCALE, "encoding": "utf-8"}

    assert warm(fast, "-", "--dry-run", **given).stdout == "".join(f"{name}\n" for name in names)
    assert fast.status()["origin_bytes"] == 0 and not plan_names(fast)
    assert json.loads(warm(fast, "-", "--dry-run", "--json", **given).stdout)["paths"] == names
    assert json.loads(warm(fast, "-", "--json", **given).stdout)["fetched"] == 5
    assert json.loads(warm(fast, fast.path, "--json", **given).stdout)["cached"] == 5


def test_each_index_is_a_plan_until_it_is_cancelled(mount, data, tmp_path):
    files = list(harness.make_files(data, 8, 100))
    fast = mount(data)
    index = write(tmp_path / "list", [fast / files[1], data / files[2]])

    # No --mount: the entries of one, and the place of the other, show which.
    report = json.loads(cachefs("warm", "list", fast / "c0", "--json", cwd=tmp_path).stdout)
    assert [each["fetched"] for each in report["indexes"]] == [2, 2] and report["fetched"] == 4
    assert plan_names(fast) == [str(index), str(fast / "c0")]

    assert cachefs("warm", "--cancel", index).stdout == "1 plan cancelled\n"
    assert plan_names(fast) == [str(fast / "c0")]
    assert json.loads(cachefs("warm", "--cancel", "--json", cwd=fast.path).stdout)["cancelled"] == 1
    assert not plan_names(fast)


def test_no_wait_returns_while_the_origin_is_still_being_read(mount, slow, data, tmp_path):
    files = harness.make_files(data, 20, 100)
    fast = mount(slow.path)
    slow.hold("read")
    assert "20 files planned" in warm(fast, write(tmp_path / "a", files), "--no-wait").stdout
    assert warm(fast, write(tmp_path / "b", ["no.bin"]), "--no-wait").returncode == 1
    some = write(tmp_path / "c", [*files, "no.bin"])
    assert warm(fast, some, "--no-wait", "--strict").returncode == 1
    slow.release()
    eventually(lambda: fast.status()["origin_bytes"] == 2000)


def test_ctrl_c_stops_the_fetching_and_a_rerun_goes_on(mount, slow, data, tmp_path):
    files = harness.make_files(data, 600, 100)
    fast = mount(slow.path)
    index = write(tmp_path / "list", files)
    slow.hold("read")
    command = [*COMMAND, "warm", "--mount", fast.path, index]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        slow.wait_held()
        process.send_signal(signal.SIGINT)
        assert "a rerun skips" in process.communicate(timeout=20)[1]
    assert process.returncode == 130
    fast.status()  # answered after the closing of the command's session
    slow.release()
    eventually(lambda: fast.status()["origin_bytes"])

    report = json.loads(warm(fast, index, "--json").stdout)
    assert report["fetched"] > 300 and report["fetched"] + report["cached"] == 600
    assert fast.status()["origin_bytes"] == 600 * 100


def test_a_folder_beyond_the_sample_is_fetched_too(mount, data):
    names = [f"blob{i}" for i in range(300)]
    make_files(data, [*names, "more/a", "more/b"])
    report = mount(data).warm([*names[:18], "more", *names[18:]])
    assert (report["files"], report["fetched"]) == (302, 302)


def test_links_that_leave_the_mount_and_origin_errors_are_told(mount, slow, data, tmp_path):
    make_files(data, ["a.jpg", "bad.jpg"])
    (data / "away.jpg").symlink_to(write(tmp_path / "elsewhere.jpg", ["x"]))
    fast = mount(slow.path)
    away = warm(fast, "-", input="a.jpg\naway.jpg\n")
    assert away.returncode == 0
    assert "'away.jpg'; mount with --follow-symlinks" in away.stderr

    slow.fail("open", errno.EIO, "bad.jpg")
    bad = warm(fast, "-", input="a.jpg\nbad.jpg\n")
    assert bad.returncode == 1 and "origin errors on 1 of 2" in bad.stderr


def test_a_mistake_gets_one_line_and_leaves_no_plan(mount, data, tmp_path):
    make_files(data, ["a.jpg"])
    fast = mount(data)
    (tmp_path / "binary").write_bytes(bytes(range(256)))
    good = write(tmp_path / "good", ["a.jpg"])
    for arguments, code, cause in [
        ([write(tmp_path / "empty", [])], 1, "is empty"),
        ([tmp_path / "binary"], 1, "is binary"),
        ([good, tmp_path / "absent"], 1, "No such file"),
        ([write(tmp_path / "wrong", ["b.jpg", "c.jpg"])], 1, "none of 2 listed files found"),
        ([tmp_path], 1, "outside"),
        ([good, "--base", "nowhere"], 1, "--base nowhere is not a folder"),
        ([], 2, "name an INDEX"),
        ([good, "--template", "{"], 2, "--template"),
        (["--cancel", "--dry-run"], 2, "--cancel"),
    ]:
        result = warm(fast, *arguments)
        assert (result.returncode, result.stdout) == (code, ""), arguments
        assert cause in result.stderr and result.stderr.count("\n") == 1, result.stderr
        assert not plan_names(fast), arguments


def test_a_terminal_shows_a_progress_bar(mount, data):
    harness.make_files(data, 12, 100)
    fast = mount(data)
    screen, terminal = pty.openpty()
    command = [*COMMAND, "warm", fast.path]
    shown = b""
    with subprocess.Popen(
        command, stdout=terminal, stderr=terminal, env=os.environ | {"TERM": "xterm"}
    ):
        os.close(terminal)
        with contextlib.suppress(OSError):  # EIO is how a terminal ends
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    assert b"12/12 files" in shown and b"12 fetched" in shown


def test_the_mount_is_the_one_named_else_the_paths_else_the_working_folders(monkeypatch, tmp_path):
    one, two = (Mount(f"{tmp_path}/fast{i}", f"{tmp_path}/data{i}", "", i) for i in (1, 2))
    mounts = [one, two]
    for target in ("cachefs.channel.list_mounts", "cachefs.cli.locate.list_mounts"):
        monkeypatch.setattr(target, lambda: mounts)
    os.mkdir(one.mountpoint)
    monkeypatch.chdir(one.mountpoint)
    assert locate.choose_mount(one.mountpoint, [f"{two.origin}/a"]) == one
    assert locate.choose_mount(None, ["/elsewhere", f"{two.origin}/a"]) == two
    assert locate.choose_mount(None, ["/elsewhere"]) == one

    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match="choose one with --mount"):
        locate.choose_mount(None)
    mounts.remove(one)
    assert locate.choose_mount(None) == two
    with pytest.raises(CachefsError, match="not a cachefs mount"):
        locate.choose_mount(one.mountpoint)
    mounts.clear()
    with pytest.raises(CachefsError, match="nothing is mounted"):
        locate.choose_mount(None)


def test_data_files_are_cached_themselves_and_shards_share_a_plan(mount, data):
    names = ["x.h5", *(f"s-{n}.tar" for n in range(3))]
    for name in names:
        (data / name).write_bytes(bytes(range(256)))
    fast = mount(data)
    quoted = warm(fast, "--dry-run", fast / "x.h5", fast / "s-{0..2}.tar")
    assert quoted.stdout.split() == names
    report = json.loads(cachefs("warm", "--json", *(fast / name for name in names)).stdout)
    assert [each["files"] for each in report["indexes"]] == [1, 3]
    assert (report["fetched"], report["cached"]) == (4, 0)


def test_of_a_file_that_does_not_fit_the_bytes_are_told(mount, data):
    (data / "x.npy").write_bytes(os.urandom(40 << 20))
    fast = mount(data, "--size", "16M")
    said = cachefs("warm", fast / "x.npy").stdout
    assert said.split(" ", 1)[1].startswith("MiB fetched, 0 already cached, 1 left for later")


def test_a_folder_is_listed_afresh_even_if_the_data_is_declared_immutable(mount, slow, data):
    make_files(data, ["set/a/1.jpg"])
    fast = mount(slow.path, "--ttl", "inf")
    assert json.loads(warm(fast, fast / "set", "--json").stdout)["fetched"] == 1
    make_files(data, ["set/a/2.jpg", "set/b/3.jpg"])
    report = json.loads(warm(fast, fast / "set", "--strict", "--json").stdout)
    assert (report["fetched"], report["cached"]) == (2, 1)
