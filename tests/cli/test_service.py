"""The installed units and the fstab helper, run as systemd and mount(8) would run them."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from cachefs.channel import list_mounts
from cachefs.cli.fstab import read_settings, translate
from cachefs.cli.mount import mount as mount_command
from cachefs.errors import UsageError
from cachefs.service import install, notify
from tests.cli.command import PROGRAM, TIMEOUT_S, cachefs, content, kill_daemon, refusal, report
from tests.cli.namespace import namespace


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    report("install-service", "--root", root)
    user = cachefs("install-service", "--user", "--root", root, env={"XDG_CONFIG_HOME": "/etc"})
    assert "systemctl --user enable" in user.stdout
    return root


def unit_command(root, manager, key, site):
    """A command of the unit, expanded by the rules of systemd.service(5)."""
    unit = (root / "etc/systemd" / manager / install.UNIT).read_text()
    words = shlex.split(re.search(rf"(?m)^{key}=-?(.*)", unit)[1])
    values = {"%f": str(site.origin), "${CACHEFS_MOUNT}": str(site.mount)}
    return [values.get(word, word).replace("$$", "$") for word in words]


def is_mounted(site):
    return str(site.mount) in [mount.mountpoint for mount in list_mounts()]


@pytest.mark.parametrize("manager", ["system", "user"])
def test_systemd_accepts_the_unit(root, manager, tmp_path):
    folders = {"SYSTEMD_UNIT_PATH": f"{root}/etc/systemd/{manager}:", "XDG_RUNTIME_DIR": tmp_path}
    result = subprocess.run(
        ["systemd-analyze", f"--{manager}", "verify", "cachefs@nas-imagenet.service"],
        env=os.environ | folders,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 and "cachefs" not in result.stderr, result.stderr


@pytest.mark.parametrize(("manager", "end"), [("system", "stop"), ("user", "kill")])
def test_the_unit_is_ready_when_it_serves_and_leaves_no_mount(root, site, manager, end):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        systemd.bind("")
        systemd.settimeout(TIMEOUT_S)
        environment = os.environ | read_settings(root / "etc/cachefs/example.conf")
        environment |= {
            "CACHEFS_MOUNT": str(site.mount),
            "CACHEFS_CACHE_DIR": str(site.cache),
            "NOTIFY_SOCKET": "@" + systemd.getsockname()[1:].decode(),
        }
        service = subprocess.Popen(unit_command(root, manager, "ExecStart", site), env=environment)
        try:
            message, [(_, _, sender)], _, _ = systemd.recvmsg(4096, 4096)
            assert b"READY=1" in message.split()
            assert int.from_bytes(sender[:4], sys.byteorder) == service.pid
            assert (site.mount / "train/3").read_text() == content(3)
            if end == "stop":
                service.terminate()
                assert service.wait(TIMEOUT_S) == 0
                assert b"STOPPING=1" in systemd.recv(4096).split()
            else:
                kill_daemon(report("status", site.mount)["pids"])
                service.wait(TIMEOUT_S)
                assert is_mounted(site)
                stop_post = unit_command(root, manager, "ExecStopPost", site)
                subprocess.run(stop_post, env=environment | {"EXIT_CODE": "killed"}, check=True)
            assert not is_mounted(site)
        finally:
            service.kill()
            service.wait()


def test_a_missing_notify_socket_is_no_failure(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("NOTIFY_SOCKET", str(tmp_path / "gone"))
    notify.ready()
    assert "cannot notify systemd" in caplog.text


def test_mount_t_and_fstab_reach_the_helper(root, site, tmp_path):
    settings, fstab = tmp_path / "settings", tmp_path / "fstab"
    settings.write_text("# a comment\nCACHEFS_TTL = 'inf'\nCACHEFS_FOREGROUND=true\n")
    origin, mount = (str(path).replace(" ", r"\040") for path in (site.origin, site.mount))
    options = f"ro,size=64M,config={settings},nofail,_netdev,x-systemd.requires-mounts-for={origin}"
    fstab.write_text(f"{origin} {mount} fuse.cachefs {options} 0 0\n")
    with namespace() as machine:
        machine.cover("/run", "/var/cache")
        machine.run("mount", "--bind", root / "sbin", "/sbin")
        refused = machine.attempt(
            "mount", "-t", "cachefs", site.origin, site.mount, "-o", "sise=1G"
        )
        assert "no mount option 'sise'" in refusal(refused, 2)

        for _ in range(2):  # the second finds it mounted
            machine.run("mount", "--all", "--fstab", fstab)
        status = json.loads(machine.run(PROGRAM, "status", site.mount, "--json"))
        assert (status["read_only"], status["ttl_s"]) == (True, None)
        assert status["limit_bytes"] == 64 << 20
        assert status["cache_dir"].startswith("/var/cache/cachefs/")
        assert machine.run("cat", site.mount / "train/3") == content(3)

        machine.run("umount", site.mount)
        machine.run("mount", "-t", "cachefs", site.origin, site.mount)
        assert machine.run("cat", site.mount / "train/4") == content(4)
        machine.run(PROGRAM, "unmount", site.mount)


def test_fstab_options_become_arguments():
    options = 'defaults,rw,allow_other,cache-dir="/a,b",min_free=5%,noatime,x-gvfs-hide'
    arguments = ["--allow-other", "--cache-dir=/a,b", "--min-free=5%"]
    assert translate(options, mount_command, sloppy=False) == (arguments, "")
    assert translate("unknown", mount_command, sloppy=True) == ([], "")
    for option in ("noexec", "foreground", "remount"):
        with pytest.raises(UsageError):
            translate(option, mount_command, sloppy=False)


def test_the_example_names_only_real_settings(root):
    flags = {flag for option in mount_command.params for flag in option.opts} | {"--mount"}
    names = re.findall(r"CACHEFS_(\w+)=", (root / "etc/cachefs/example.conf").read_text())
    assert names and {"--" + name.lower().replace("_", "-") for name in names} <= flags


def test_installing_again_follows_the_program_and_keeps_settings(tmp_path):
    install.install_for_system(tmp_path, "/old/cachefs")
    settings = tmp_path / "etc/cachefs/data.conf"
    settings.write_text("CACHEFS_MOUNT=/fast\n")
    unit, _, helper, _ = map(Path.read_text, install.install_for_system(tmp_path, "/a 1%/cachefs"))
    assert 'ExecStart="/a 1%%/cachefs" mount' in unit
    assert "exec '/a 1%/cachefs' mount-helper" in helper
    assert settings.read_text() == "CACHEFS_MOUNT=/fast\n"


def test_an_unwritable_place_is_refused_with_the_remedy(tmp_path):
    (tmp_path / "etc").touch()
    assert "--user" in refusal(cachefs("install-service", "--root", tmp_path), 1)
