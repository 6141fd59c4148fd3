"""One unchanged script with many loaders runs bare and under `cachefs run`, on a real mount.

Starting PyTorch takes seconds, so the runs are shared, and the checks of each are one test: a
parametrised one would run the script again in each xdist worker.
"""

import json
import os
import site
import sys
import venv
from pathlib import Path

import pytest

from cachefs.orders.pytorch.samples import TRIAL_SAMPLES
from tests.pytorch.commands import SCRIPTS, call, read_plans, spied
from tests.pytorch.dataset import write_dataset

GUESSED = """shuffle fork persistent unbatched drop_last sequential generator distributed weighted
    replacement subset_sampler subset concat two_folders custom_sampler custom_batches endless
    nested packed counting wrapping dealing"""
LEARNED = "computed computed_fork computed_spawn batched threaded"
FORESEEN = "sequential generator distributed"


def python_without_cachefs(folder):
    """An interpreter that has this one's packages, except cachefs."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for entry in (entry for path in site.getsitepackages() for entry in Path(path).glob("*")):
        if "cachefs" not in entry.name and not (packages / entry.name).exists():
            (packages / entry.name).symlink_to(entry)
    python = folder / "bin" / "python"
    assert call(python, "-I", "-c", "import cachefs").returncode == 1
    return python


def plans_of(plans, result):
    return [plan for plan in plans if plan.name.startswith(result["dataset"] + " ")]


@pytest.mark.timeout(300)
def test_every_order_is_announced_once_and_results_are_identical(tmp_path, mount):
    origin = write_dataset(tmp_path / "data")
    mountpoint = mount(origin, stuck_after_s=280).path
    python, script = python_without_cachefs(tmp_path / "venv"), SCRIPTS / "setups.py"
    (tmp_path / "link").symlink_to(mountpoint)

    bare = call(python, script, origin)
    hooked = spied(
        tmp_path / "log", "run", "--mount", mountpoint, python, script, "link", cwd=tmp_path
    )

    assert (bare.returncode, hooked.returncode) == (0, 0), bare.stderr + hooked.stderr
    assert hooked.stdout == bare.stdout
    results = {each["name"]: each for each in map(json.loads, hooked.stdout.splitlines())}
    plans = read_plans(tmp_path / "log")
    assert all(plan.cancelled_at for plan in plans)
    announced = {name: [p.paths for p in plans_of(plans, each)] for name, each in results.items()}
    read = {name: each["epochs"] for name, each in results.items()}

    for name in GUESSED.split():
        extra = name in FORESEEN.split()  # the epoch that would have followed the last
        assert len(announced[name]) == 3 + extra, name
        assert announced[name][:3] == list(map(without_repeats, read[name])), name
        assert len({plan.group for plan in plans_of(plans, results[name])}) == 1, name
    for name in LEARNED.split():
        assert announced[name] == read[name][1:], name
    assert announced["labelled"].pop(0) == read["labelled"][0][::2]
    for name in ("labelled", "numbered"):  # the first few samples show how paths are made
        assert announced[name] == [read[name][0][2 * TRIAL_SAMPLES :], *read[name][1:]], name
    by_worker = (epoch[::8][worker::2] for epoch in read["shards"] for worker in range(2))
    assert sorted(announced["shards"]) == sorted(shards[1:] for shards in by_worker)
    assert announced["remapped"][1:] == read["remapped"][1:]
    wrong, right, _ = plans_of(plans, results["remapped"])
    assert wrong.cancelled_at < right.started_at
    assert len(announced["erratic"]) == 1
    assert announced["one_by_one"] == announced["stream"] == []

    notices = [line for line in hooked.stderr.splitlines() if line.startswith("cachefs: ")]
    said = {
        **{name: ["holds nothing that tells a sample's path"] for name in LEARNED.split()},
        "remapped": ["does not open the paths that it holds"],
        "erratic": ["holds nothing", "opens other files for an index each time"],
        "one_by_one": ["is sampled by BatchSampler over OneByOne"],
        "stream": ["is an IterableDataset in which no list of files was found"],
    }
    starts = [f"{results[name]['dataset']} {text}" for name in said for text in said[name]]
    for notice, start in zip(notices, [*starts, "waited"], strict=True):
        assert notice.startswith(f"cachefs: {start}")


def without_repeats(paths):
    return [path for path, before in zip(paths, [None, *paths], strict=False) if path != before]


def test_ranks_share_what_they_learn_and_each_epoch_is_announced_before_it_starts(tmp_path, mount):
    mountpoint = mount(write_dataset(tmp_path / "data")).path
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, *local, SCRIPTS / "ranks.py", mountpoint, tmp_path / "log"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}

    run = spied(tmp_path / "log", "run", "--json", *command, cwd=mountpoint, env=environment)

    assert run.returncode == 0, run.stderr
    plans = {plan.name: plan for plan in read_plans(tmp_path / "log")}
    # Some releases of Gloo print there too.
    results = [json.loads(line) for line in run.stdout.splitlines() if line.startswith("{")]
    assert len(results) == json.loads(run.stderr.splitlines()[-1])["ranks"] == 2
    for result in results:
        second, third = (plans[f"Computed[120] rank {result['rank']} epoch {n}"] for n in (1, 2))
        assert [second.paths, third.paths] == result["epochs"][1:]
        assert third.sealed_at < result["starts"][2]
    assert len({plan.group for plan in plans.values()}) == 2


def test_files_are_learned_inside_a_container(tmp_path, mount):
    mountpoint, log = mount(write_dataset(tmp_path / "data")).path, tmp_path / "log"
    # A copy of another test's mount would keep that test's daemon from exiting.
    others = (
        'findmnt -rno TARGET -t fuse.cachefs | grep -vxF "$0" | xargs -r umount -lci; exec "$@"'
    )
    contained = ["unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", others, mountpoint]
    contained += [sys.executable, SCRIPTS / "spy.py"]
    script = [sys.executable, SCRIPTS / "setups.py", mountpoint, "computed_fork"]
    run = call(*contained, log, "run", "--mount", mountpoint, *script)
    assert run.returncode == 0, run.stderr
    assert [plan.paths for plan in read_plans(log)] == json.loads(run.stdout)["epochs"][1:]


@pytest.mark.heavy
def test_files_opened_by_opencv_and_decord_are_learned(tmp_path, data, mount):
    import cv2
    import numpy as np

    for number in range(40):
        frame = np.full((32, 32, 3), number, np.uint8)
        cv2.imwrite(f"{data}/{number}.png", frame)
        video = cv2.VideoWriter(
            f"{data}/{number}.mp4", cv2.VideoWriter_fourcc(*"mp4v"), 5, (32, 32)
        )
        for _ in range(3):
            video.write(frame)
        video.release()
    mountpoint, log = mount(data).path, tmp_path / "log"
    run = spied(
        log, "run", "--mount", mountpoint, sys.executable, SCRIPTS / "decoders.py", mountpoint
    )
    assert run.returncode == 0, run.stderr
    assert [plan.paths for plan in read_plans(log)] == json.loads(run.stdout)[1:]
