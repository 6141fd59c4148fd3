"""Mounting without root, and machines that lack what that takes. All in a mount namespace."""

import json
import os
import signal

import pytest

from tests.cli.namespace import namespace
from tests.faults.checks import await_exit
from tests.faults.users import public_folder
from tests.harness import COMMAND, make_files
from tests.lifecycle.refusal import assert_refused

NOBODY = 65534
# It may read anything, since the interpreter may lie in root's home, but not write or mount.
AS_NOBODY = [
    "setpriv",
    f"--reuid={NOBODY}",
    f"--regid={NOBODY}",
    "--clear-groups",
    "--inh-caps=+dac_read_search",
    "--ambient-caps=+dac_read_search",
]


class Machine:
    def __init__(self, space, folder):
        self.space, self.home = space, folder / "home"
        self.data, self.fast = self.home / "da,ta", self.home / "fast"
        self.files = make_files(self.data, 30, 50_000)
        space.run("chown", "-R", f"{NOBODY}:{NOBODY}", self.home)
        self.device = folder / "dev/fuse"
        self.device.parent.mkdir()
        space.cover(self.device.parent)
        space.run("mknod", "-m", "666", self.device, "c", "10", "229")
        space.run("mount", "--no-mtab", "--bind", self.device, "/dev/fuse")

    def mount(self, *options, prefix=AS_NOBODY):
        arguments = self.data, self.fast, "--cache-dir", self.home / "cache", "--min-free", "0"
        return self.space.attempt(*prefix, *COMMAND, "mount", *arguments, "--json", *options)

    def run(self, *command):
        return self.space.run(*AS_NOBODY, *command)

    def is_mounted(self):
        return str(self.fast) in self.space.run("cat", "/proc/self/mountinfo")

    def assert_refused(self, result, cause):
        assert_refused(result, self.fast, cause)
        assert not self.is_mounted()


@pytest.fixture
def machine():
    with public_folder() as folder, namespace() as space:
        yield Machine(space, folder)


def pids_from(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["pids"]


def test_a_whole_life_without_root(machine, engine):
    pids = pids_from(machine.mount("--engine", engine))
    assert os.stat(f"/proc/{pids[0]}").st_uid == NOBODY
    machine.run(*COMMAND, "warm", machine.fast)
    machine.run("sh", "-c", f"echo written > {machine.fast}/new")
    machine.run("diff", "-r", machine.data, machine.fast)
    assert (machine.data / "new").read_text() == "written\n"

    os.kill(pids[0], signal.SIGKILL)
    await_exit(pids)
    pids = pids_from(machine.mount("--engine", engine))
    machine.run("diff", "-r", machine.data, machine.fast)
    status = json.loads(machine.run(*COMMAND, "status", machine.fast, "--json"))
    assert status["origin"] == str(machine.data)
    assert status["origin_bytes"] <= len("written\n")
    assert not any(status["errors"].values())

    inside = ["sh", "-c", f'cd {machine.fast}; "$@"', "-"]
    busy = machine.space.attempt(*AS_NOBODY, *inside, *COMMAND, "unmount", machine.fast)
    assert "is in use by sh" in busy.stderr
    machine.run(*COMMAND, "unmount", machine.fast)
    await_exit(pids)
    assert not machine.is_mounted()


def test_sigterm_unmounts_without_root(machine, engine):
    pids = pids_from(machine.mount("--engine", engine))
    os.kill(pids[0], signal.SIGTERM)
    await_exit(pids)
    assert not machine.is_mounted()


def test_a_device_that_may_not_be_opened(machine):
    machine.space.run("chmod", "600", machine.device)
    machine.assert_refused(machine.mount(), "no permission to open /dev/fuse")


def test_a_missing_device(machine):
    machine.space.cover("/dev")
    machine.space.run("mknod", "-m", "666", "/dev/null", "c", "1", "3")
    machine.assert_refused(machine.mount(prefix=[]), "modprobe fuse")


def test_a_missing_fusermount(machine):
    result = machine.mount(prefix=[*AS_NOBODY, "env", "PATH=/absent"])
    machine.assert_refused(result, "install fuse3")


def test_allow_other_without_leave(machine, engine):
    machine.space.run("mount", "--no-mtab", "--bind", "/dev/null", "/etc/fuse.conf")
    machine.assert_refused(machine.mount("--allow-other", "--engine", engine), "user_allow_other")


def test_a_mount_point_of_another_user(machine, engine):
    machine.fast.mkdir(0o755)
    machine.assert_refused(machine.mount("--engine", engine), "check that you own it")


def test_a_sandbox_that_disarms_fusermount(machine):
    result = machine.mount(prefix=[*AS_NOBODY, "--no-new-privs"])
    machine.assert_refused(result, "outside the container or sandbox")


def test_root_in_a_container_that_may_not_mount(machine, engine):
    result = machine.mount("--engine", engine, prefix=["setpriv", "--bounding-set=-sys_admin"])
    machine.assert_refused(result, "--cap-add SYS_ADMIN")
