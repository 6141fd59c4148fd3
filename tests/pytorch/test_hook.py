"""`cachefs hook`: a script gets its plans however it is started, and nothing else notices.

A hooked script turns to any mount that it sees, so each runs on a machine of its own.
"""

import contextlib
import importlib.util
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import uuid
import venv
from pathlib import Path

import pytest

import cachefs as package
from cachefs.channel import Channel
from cachefs.orders.pytorch import standalone
from cachefs.orders.pytorch.hook.link import Link
from cachefs.orders.pytorch.listener import ADDRESS_PREFIX
from tests.cli.namespace import namespace
from tests.faults.users import ALICE, as_user, public_folder
from tests.harness import COMMAND, eventually
from tests.pytorch.commands import SCRIPTS, assert_refused, cachefs, call
from tests.pytorch.dataset import write_dataset

PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
CONTAINER = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]


def hook(action, python, *options, **settings):
    result = cachefs("hook", action, "--python", python, *options, **settings)
    assert result.returncode == 0, result.stderr
    return result


def state(python):
    return json.loads(hook("status", python, "--json").stdout)["state"]


def packages(python):
    return next(python.parents[1].glob("lib/*/site-packages"))


@pytest.fixture
def bare(tmp_path):
    """The interpreter of an environment that holds nothing."""
    venv.create(tmp_path / "environment é", symlinks=True)
    return tmp_path / "environment é/bin/python"


@pytest.fixture
def python(bare):
    """That of one with PyTorch and the hook."""
    torch = Path(importlib.util.find_spec("torch").origin)
    (packages(bare) / "torch.pth").write_text(f"{torch.parents[1]}\n")
    hook("install", bare)
    return bare


def listeners_in(place):
    space, found = place.run("readlink", "/proc/self/ns/net").strip(), []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            named = (process / "comm").read_text() == "cachefs-hook\n"
            if named and os.readlink(process / "ns/net") == space:
                found.append(int(process.name))
    return found


class Machine:
    """A namespace whose only mount, once made, shows the dataset."""

    def __init__(self, host, folder):
        self.host, self.fast = host, folder / "fast"
        self.origin, self.cache = write_dataset(folder / "data"), folder / "cache"
        self.scripts = contextlib.ExitStack()
        self.pids = []

    def mount(self):
        options = "--cache-dir", self.cache, "--min-free", "0", "--json"
        self.pids = json.loads(self.cachefs("mount", self.origin, self.fast, *options))["pids"]

    def cachefs(self, *words):
        return self.host.run(*COMMAND, *words)

    def plans(self):
        plans = json.loads(self.cachefs("status", self.fast, "--json"))["plans"]
        return {plan["name"]: plan["files"] for plan in plans}

    def start(self, *command, workers=(), entry=None, **variables):
        words = [*(entry or self.host.entry), *command, SCRIPTS / "hooked.py", self.fast, *workers]
        environment = {**os.environ, **variables}
        script = subprocess.Popen(
            words, env=environment, text=True, bufsize=1, start_new_session=True, **PIPES
        )
        self.scripts.enter_context(script)
        self.scripts.callback(script.kill)
        return script


@pytest.fixture
def machine(tmp_path):
    with namespace() as host:
        made = Machine(host, tmp_path)
        try:
            with made.scripts:
                yield made
        finally:
            host.attempt("umount", "--force", "--lazy", "--no-canonicalize", made.fast)


def advance(*scripts, to):
    for script in scripts:
        script.stdin.write("\n" * (to != "imported"))
    for script in scripts:
        assert script.stdout.readline() == f"{to}\n", script.communicate()[1]


def reach_second_epoch(*scripts):
    for word in "imported", "epoch 0", "epoch 1":
        advance(*scripts, to=word)


def finish(script):
    """Its digest."""
    output, errors = script.communicate("\n" * 3, timeout=60)
    assert (script.returncode, errors) == (0, "")
    return output.splitlines()[-1]


def assert_planned_and_unchanged(machine, python, method, *launcher):
    """The second epoch has a plan only if the worker reached the same listener as the script."""
    machine.mount()
    script = machine.start(*launcher, python, "-I", workers=[method])
    reach_second_epoch(script)
    eventually(lambda: machine.plans().get("Numbered[300] epoch 1") == 300)
    assert len(listeners_in(machine.host)) == 1
    digest = finish(script)
    eventually(lambda: not listeners_in(machine.host))
    assert machine.plans() == {}

    plain = machine.start(python, workers=["fork"], CACHEFS_HOOK="0")
    reach_second_epoch(plain)
    assert (machine.plans(), listeners_in(machine.host)) == ({}, [])
    assert finish(plain) == digest
    machine.cachefs("unmount", machine.fast)


def test_a_containers_entry_point_gets_its_plans_in_silence_and_the_same_results(machine, python):
    assert_planned_and_unchanged(machine, python, "spawn", *CONTAINER)


def test_ranks_in_a_container_share_a_listener_even_if_the_mount_comes_late(machine, python):
    """No rank has read all of its second epoch before, so it needs what the other has learned."""
    machine.fast.mkdir()
    machine.cache.mkdir()
    machine.host.run("mount", "--no-mtab", "--bind", "--make-shared", machine.fast, machine.fast)
    with namespace(inside=machine.host) as container:
        container.cover(machine.origin, machine.cache)
        master = {"MASTER_ADDR": "localhost", "MASTER_PORT": "29500"}
        ranks = [machine.start(python, entry=container.entry, RANK=n, **master) for n in "01"]
        advance(*ranks, to="imported")
        machine.mount()
        advance(*ranks, to="epoch 0")
        advance(*ranks, to="epoch 1")
        wanted = {f"Numbered[300] rank {n} epoch 1": 150 for n in "01"}
        eventually(lambda: wanted.items() <= machine.plans().items())
        assert finish(ranks[0]) != finish(ranks[1])
        eventually(lambda: not listeners_in(container))


def test_run_takes_the_installed_hooks_place(machine, python):
    machine.mount()
    script = machine.start(*CONTAINER, *COMMAND, "run", "--json", python)
    reach_second_epoch(script)
    eventually(lambda: machine.plans().get("Numbered[300] epoch 1") == 300)
    assert not listeners_in(machine.host)
    report = json.loads(script.communicate("\n", timeout=60)[1])
    assert (report["epochs"], report["samples"]) == (2, 600)


def test_a_mount_that_hangs_does_not_hold_up_a_script_that_reads_elsewhere(machine, python):
    machine.mount()
    for pid in machine.pids:
        os.kill(pid, signal.SIGSTOP)
        machine.scripts.callback(os.kill, pid, signal.SIGCONT)
    # A wait in each of these epochs would add up to more than any command is given.
    epochs = "sum(sum(DataLoader(range(9))).item() for _ in range(200))"
    code = f"from torch.utils.data import DataLoader; print({epochs})"
    assert machine.host.run(python, "-c", code) == "7200\n"


def fake_torch(folder):
    (folder / "torch/utils/data").mkdir(parents=True)
    (folder / "torch/utils/data/dataloader.py").write_text(
        "class DataLoader:\n    def __iter__(self): return iter('ab')"
    )
    return "from torch.utils.data.dataloader import *; import sys; print(*DataLoader());"


def test_without_a_mount_the_hook_is_not_loaded_and_an_unfamiliar_pytorch_is_left(machine, bare):
    code = fake_torch(packages(bare)) + "print('_cachefs_hooks' in sys.modules)"
    hook("install", bare)
    assert machine.host.run(bare, "-c", code) == "a b\nFalse\n"
    machine.mount()
    result = machine.host.attempt(bare, "-c", code)
    assert (result.stdout, result.stderr) == ("a b\nTrue\n", "")


def test_a_hook_whose_cachefs_is_gone_is_harmless(machine, bare, tmp_path):
    code = fake_torch(packages(bare)) + "print(vars(DataLoader.__iter__))"
    shutil.copytree(Path(package.__file__).parent, tmp_path / "copy/cachefs")
    hook("install", bare, cwd=tmp_path / "copy")
    shutil.rmtree(tmp_path / "copy")
    machine.mount()
    result = machine.host.attempt(bare, "-c", code)
    assert (result.stdout, result.stderr) == ("a b\n{}\n", "")
    assert state(bare) == "orphaned"
    hook("uninstall", bare)
    assert state(bare) == "absent"


def test_a_start_loads_one_module_more_and_uninstalling_leaves_nothing(bare):
    def modules():
        result = call(bare, "-c", "import sys; print(*sys.modules)")
        assert result.stderr == ""
        return set(result.stdout.split())

    before = modules()
    assert state(bare) == "absent"
    for _ in range(2):
        installed = cachefs("hook", "install", env={"PATH": str(bare.parent)}).stdout
        assert installed.startswith(f"The hook is installed for {bare}")
    assert modules() - before == {"_cachefs_hook"}
    assert state(bare) == "installed"
    assert "turns the hook off" in hook("status", bare, env={"CACHEFS_HOOK": "0"}).stderr
    assert "Removed" in hook("uninstall", bare).stdout
    assert "has no hook" in hook("uninstall", bare).stdout
    assert not [path for path in packages(bare).rglob("*") if path.is_file()]


def test_what_cannot_be_hooked_gets_one_line(machine, bare, tmp_path):
    old = tmp_path / "python3.6"
    old.write_text("""#!/bin/sh\necho '{"version": [3, 6, 15], "folder": "", "hook": null}'""")
    old.chmod(0o755)
    refusals = {tmp_path: "not a program", "true": "does not answer as Python", old: "needs 3.7"}
    for python, words in refusals.items():
        assert_refused(cachefs("hook", "install", "--python", python), 1, words)
    assert_refused(cachefs("hook"), 2, "install")
    machine.host.run("mount", "--no-mtab", "--bind", "-o", "ro", packages(bare), packages(bare))
    refused = machine.host.attempt(*COMMAND, "hook", "install", "--python", bare)
    assert_refused(refused, 1, "cannot change", "virtual environment")


def test_another_user_cannot_pose_as_the_listener(data, mount, monkeypatch):
    address = ADDRESS_PREFIX + uuid.uuid4().hex
    with public_folder() as folder, socket.socket(socket.AF_UNIX) as impostor:
        fast = mount(data, "--allow-other", path=folder / "fast")
        ours = [each for each in standalone.list_mounts() if each.mountpoint == str(fast.path)]
        monkeypatch.setattr(standalone, "list_mounts", lambda: ours)

        def offer(job):
            with Channel(str(fast.path)) as channel:
                return channel.call("listener", job=job, offer=address)["address"]

        impostor.bind("\0" + address)
        as_user(ALICE, impostor.listen)
        assert as_user(ALICE, offer, "job") == address
        assert standalone.agree("job", "mine") == "mine"
        assert as_user(ALICE, offer, "job") == address

        offer("ended")  # as if ours had ended, and she had taken its name
        assert standalone.agree("ended", "mine") == "mine"
        link = Link(address)
        link.send("notice", text="a secret")
        assert not link.up
        for _ in range(2):
            with impostor.accept()[0] as connection:
                assert connection.recv(100) == b""
        fast.unmount()


def environment_of(version, *requirements):
    """Kept between runs, as PyTorch 1.13 and its libraries are 2 GB to download."""
    folder = Path(sys.prefix, "other-pythons", version)
    if not (folder / "complete").exists():
        assert shutil.which("micromamba"), "micromamba is needed to install other Pythons"
        create = "micromamba", "create", "-qy", "-c", "conda-forge", "-p", folder
        subprocess.run([*create, f"python={version}", "pip"], check=True)
        if requirements:
            install = folder / "bin/python", "-m", "pip", "install", "-q", "--no-compile"
            subprocess.run([*install, *requirements], check=True)
        (folder / "complete").touch()
    return folder / "bin/python"


@pytest.mark.heavy
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_python_3_7_with_pytorch_1_13(machine, method):
    python = environment_of("3.7", "torch==1.13.1", "numpy")
    hook("install", python)
    machine.scripts.callback(hook, "uninstall", python)
    assert_planned_and_unchanged(machine, python, method)
    machine.mount()
    script = machine.start(*CONTAINER, *COMMAND, "run", "--quiet", python, workers=[method])
    reach_second_epoch(script)
    eventually(lambda: machine.plans().get("Numbered[300] epoch 1") == 300)
    finish(script)


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_python_3_15_starts_the_hook_once_and_without_a_warning():
    python = environment_of("3.15")
    hook("install", python)
    code = "import sys; print(sum(hasattr(each, 'cachefs_patch') for each in sys.meta_path))"
    result = call(python, "-W", "error", "-X", "dev", "-c", code)
    hook("uninstall", python)
    assert (result.stdout, result.stderr) == ("1\n", "")
