"""What a training script gets from `cachefs run`: a verdict, and no harm when things go wrong."""

import json
import os
import signal
import subprocess
import sys

from tests.harness import COMMAND, eventually
from tests.pytorch.commands import SCRIPTS, cachefs
from tests.pytorch.dataset import write_dataset


def report_of(mountpoint, decode_s):
    run = cachefs("run", "--json", sys.executable, SCRIPTS / "bound.py", mountpoint, decode_s)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stderr.splitlines()[-1])


def test_a_storage_bound_and_a_decode_bound_script_get_their_verdicts(data, slow, mount):
    write_dataset(data)
    origin, mountpoint = slow, mount(slow.path).path
    origin.set_bandwidth(4_000)
    starved = report_of(mountpoint, 0)
    assert starved["verdict"] == "origin", starved
    assert starved["origin_bytes"] == 100 * 100
    assert "first epoch filled the cache" in starved["advice"][0]

    decoding = report_of(mountpoint, 0.01)
    assert decoding["verdict"] == "decoding", decoding
    assert decoding["origin_bytes"] == 0
    assert (decoding["epochs"], decoding["samples"], decoding["plans"]) == (2, 200, 2)
    assert decoding["computing_s"] >= 200 * 0.01


def test_trouble_is_said_once_and_never_breaks_training(tmp_path, mount):
    origin = write_dataset(tmp_path / "data")
    mountpoint = mount(origin).path
    run = cachefs("run", "--quiet", sys.executable, SCRIPTS / "mishaps.py", mountpoint, origin)
    assert run.stdout.splitlines() == [
        "left behind: [] None",
        "raised: True",
        "time is up",
        "from the origin: 30 31",
        "hook broken: 20 9",
    ], run.stderr
    assert run.stderr.count(f"read them from {mountpoint} instead") == 1
    assert run.stderr.count("stopped watching the script") == 1


def test_status_follows_each_epoch_even_after_a_daemon_process_died(data, mount):
    fast = mount(write_dataset(data))
    fast.expect_faults = True

    def plan_of(epoch):
        name = f"Folder[300] epoch {epoch}"
        return next((plan for plan in fast.status()["plans"] if plan["name"] == name), None)

    def followed(epoch):
        plan = plan_of(epoch)
        return plan and plan["files"] - plan["position"] <= 10 and plan["accuracy"] > 0.9

    command = [*COMMAND, "run", sys.executable, SCRIPTS / "paused.py", fast.path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as run:
        for epoch in range(3):
            assert int(run.stdout.readline()) == epoch
            assert eventually(lambda epoch=epoch: plan_of(epoch))["files"] == 300
            if epoch == 0:
                os.kill(fast.pids_of("keeper")[0], signal.SIGKILL)
                assert fast.read("masks/0000.png")
                eventually(lambda: 100 < (plan_of(0) or {"files": 0})["files"] <= 150)
            run.stdin.write(b"\n")
            assert int(run.stdout.readline()) == epoch
            eventually(lambda epoch=epoch: followed(epoch))
            run.stdin.write(b"\n")
    assert run.returncode == 0
    assert fast.status()["plans"] == []
    fast.unmount()


def test_a_mount_that_stays_dead_is_said_once_and_let_be(data, mount):
    fast = mount(write_dataset(data))
    fast.expect_faults = True
    command = [*COMMAND, "run", "--quiet", sys.executable, SCRIPTS / "paused.py", fast.path]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, bufsize=0, **pipes) as run:
        assert int(run.stdout.readline()) == 0
        os.kill(fast.pids[0], signal.SIGKILL)
        assert b"an epoch goes unplanned" in run.stderr.readline()
        run.terminate()
        assert run.stderr.read() == b""
