"""The commands, against real mounts."""

import functools
import json
import os
import pty
import select
import signal
import socket
import subprocess
import termios

import pytest

from cachefs.channel import ChannelError, locate
from cachefs.doctor.mounts import status_of
from tests.cli.command import (
    FILE_BYTES,
    FILES,
    PROGRAM,
    TIMEOUT_S,
    a_plan,
    a_status,
    cachefs,
    content,
    kill_daemon,
    refusal,
    report,
)
from tests.cli.namespace import namespace
from tests.cli.test_metrics import scrape


@pytest.fixture
def start(site, mount):
    return functools.partial(mount, site.origin, path=site.mount, cache=site.cache)


def read_all(site):
    for number in range(FILES):
        assert (site.mount / f"train/{number}").read_text() == content(number)


def test_mount_says_where_the_cache_is_and_status_what_it_does(site):
    settings = {"CACHEFS_CACHE_DIR": str(site.cache), "CACHEFS_SIZE": "64M"}
    mounted = cachefs("mount", site.origin, site.mount, env=settings)
    assert f"The cache is in {site.cache}" in mounted.stdout
    assert "may grow to 64.0 MiB" in mounted.stdout
    assert "same disk as the origin" in mounted.stderr

    read_all(site)
    text = cachefs("status", site.mount).stdout
    assert f"{FILES}: 0.0% RAM, 0.0% SSD, 100.0% origin" in text
    assert "SSD hits only" in text

    index = "".join(f"train/{number}\n" for number in range(FILES))
    assert cachefs("warm", "--mount", site.mount, "-", input=index).returncode == 0
    assert f"waiting, at 0 of {FILES}" in cachefs("status", site.mount).stdout
    # The views are tested on made-up objects, which must be like the real one.
    status = report("status", site.mount)
    assert status.keys() >= a_status().keys() and status["plans"][0].keys() >= a_plan().keys()


def test_pin_evict_refresh_and_verify_report_what_they_did(site, start):
    start()
    everything = {"files": FILES, "bytes": FILES * FILE_BYTES}
    assert report("pin", site.mount / "train") == everything
    verified = report("verify", site.mount, "--origin")
    assert (verified["files"], verified["damaged"], verified["stale"]) == (FILES, 0, 0)
    assert f"Kept {FILES} pinned" in cachefs("evict", site.mount).stdout
    assert report("unpin", site.origin / "train") == everything
    assert report("evict", "1", "2", cwd=site.mount / "train")["files"] == 2
    assert report("refresh", site.mount / "train/5") == {"checked": 1, "changed": 0}
    assert "typo" in refusal(cachefs("pin", site.mount / "typo"), 1)

    fetched = report("status", site.mount)["origin_bytes"]
    read_all(site)
    assert report("status", site.mount)["origin_bytes"] == fetched + 2 * FILE_BYTES


def test_status_lists_a_dead_mount_beside_a_live_one(site, tmp_path):
    dead = tmp_path / "dead"
    with namespace() as machine:
        assert "Nothing is mounted" in machine.run(PROGRAM, "status")
        machine.run(PROGRAM, "mount", site.origin, site.mount, "--cache-dir", site.cache)
        arguments = [site.origin, dead, "--cache-dir", tmp_path / "other", "--json"]
        kill_daemon(json.loads(machine.run(PROGRAM, "mount", *arguments))["pids"])
        listed = json.loads(machine.run(PROGRAM, "status", "--json"))
        assert [(one["mountpoint"], "error" in one) for one in listed] == [
            (str(dead), True),
            (str(site.mount), False),
        ]
        assert f"the daemon of {dead} is gone" in machine.run(PROGRAM, "status")
        assert "cachefs top MOUNT" in refusal(machine.attempt(PROGRAM, "top"), 2)
        for mountpoint in (dead, site.mount):
            machine.run(PROGRAM, "unmount", mountpoint)


def test_a_stopped_daemon_does_not_hang_its_questioner(site, start):
    pids = start().pids
    found, _ = locate(str(site.mount))
    try:
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        with pytest.raises(ChannelError, match="did not answer"):
            status_of(found, patience_s=0.2)
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
    assert status_of(found)["pids"] == pids


def test_metrics_follow_the_mount_and_a_taken_port_mounts_nothing(site, start):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = taken.getsockname()
        option = "--metrics={}:{}".format(*address)
        refused = cachefs("mount", site.origin, site.mount, "--cache-dir", site.cache, option)
    assert "already in use" in refusal(refused, 1)
    assert not locate(str(site.mount))
    start(option)
    read_all(site)
    assert scrape(address)["cachefs_origin_read_bytes_total",] == FILES * FILE_BYTES


def test_top_prints_once_to_a_pipe_and_restores_a_terminal(site, start):
    start()
    assert "Origin wait" in cachefs("top", site.mount, "--interval=100ms").stdout
    assert report("top", site.mount, "--interval=100ms")["per_second"]["origin_bytes"] == 0

    keyboard, terminal = pty.openpty()
    modes = termios.tcgetattr(terminal)
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    top = subprocess.Popen([PROGRAM, "top", site.mount], env={"TERM": "xterm"}, **streams)
    try:
        screen = b""
        while b"Origin wait" not in screen:
            assert select.select([keyboard], [], [], TIMEOUT_S)[0]
            screen += os.read(keyboard, 1 << 16)
        os.write(keyboard, b"q")
        assert top.wait(TIMEOUT_S) == 0
        assert termios.tcgetattr(terminal) == modes
    finally:
        top.kill()
        top.wait()
        os.close(keyboard)
        os.close(terminal)


@pytest.mark.parametrize(
    ("user", "in_arguments", "warned"),
    [(":pw@", True, True), ("me@", True, False), (":pw@", False, False)],
)
def test_only_a_password_among_the_arguments_is_warned_of(site, user, in_arguments, warned):
    url = f"unix://{user}{site.cache.parent}/no.sock"
    flags, env = (["--shared", url], {}) if in_arguments else ([], {"CACHEFS_SHARED": url})
    status = report("mount", site.origin, site.mount, "--cache-dir", site.cache, *flags, env=env)
    assert any("CACHEFS_SHARED" in warning for warning in status["warnings"]) == warned


@pytest.mark.parametrize("command", ["top", "record"])
def test_with_several_mounts_the_remedy_fits_the_command(site, start, mount, data, command):
    start(), mount(data)
    assert f"run `cachefs {command} MOUNT`" in refusal(cachefs(command, cwd=data.parent), 2)
