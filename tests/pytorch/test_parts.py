"""Under `cachefs run`, real loaders of rows and of videos get what they read, and little more."""

import json
import os
import subprocess
import sys
from dataclasses import asdict

import pytest

from tests.capacity.loads import fetched
from tests.harness import COMMAND, backdate
from tools import CHECKOUT
from tools.bench.media import Videos
from tools.bench.rows import FORMATS, Rows

pytestmark = pytest.mark.heavy


def write(data, dataset):
    dataset.write(data)
    for path in (data, *data.iterdir()):
        backdate(path)
    return sum(path.stat().st_size for path in data.iterdir())


def train(fast, slow, dataset, epochs, batch):
    """The last epoch's origin traffic, and all that `run` said. Each epoch starts with cold RAM."""
    script = "-m", "tools.bench.parts_script", fast.path, epochs, 0.02, batch
    command = [
        *COMMAND,
        "run",
        "--json",
        "--",
        sys.executable,
        *script,
        json.dumps(asdict(dataset)),
    ]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(list(map(str, command)), cwd=CHECKOUT, text=True, **pipes) as job:
        for line in job.stdout:
            if line == "ready\n":
                fast.forget_pages(os.listdir(fast.path))
                slow.reset()
                print(file=job.stdin, flush=True)
        *notices, report = job.stderr.read().splitlines()
    assert job.returncode == 0, notices
    return fetched(slow), notices, json.loads(report)


@pytest.mark.parametrize(
    "dataset", [*(Rows(format, 1280) for format in FORMATS), Rows("mmap", 1280, shards=4)], ids=str
)
def test_rows_are_learned_and_planned(data, slow, mount, dataset):
    size = write(data, dataset)
    fast = mount(slow.path, "--size", f"{int(size * 0.4) >> 10}K")
    traffic, notices, report = train(fast, slow, dataset, epochs=3, batch=16)
    assert notices == []
    assert report["plans"] >= 2
    assert traffic < 0.85 * size
    assert report["asked_bytes"] == sum(report["bytes_by_tier"].values()) > 2.9 * size


def test_one_frame_of_each_video_costs_what_it_does_without_the_mount(data, slow, mount):
    videos = Videos(20, seconds=30)
    size = write(data, videos)
    list(map(videos.loader(slow.path), range(videos.samples)))
    without = fetched(slow)
    fast = mount(slow.path, "--size", f"{int(size * 0.4) >> 10}K")
    traffic, _, report = train(fast, slow, videos, epochs=1, batch=2)
    assert report["planned_files"] >= videos.samples
    assert traffic <= 1.25 * without
