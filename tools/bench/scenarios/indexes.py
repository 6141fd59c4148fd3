"""Very large indexes: how soon `warm` starts to fetch, and the memory it reads them in."""

from __future__ import annotations

import json
import os
import re
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from cachefs.channel import Channel
from tools.bench import BenchError, machine
from tools.bench.datasets import Files, shuffled
from tools.bench.lab import Lab
from tools.bench.results import Table
from tools.bench.systems import CACHEFS, DIRECT

FILES = 10_000
LIST_LINES = 10_000_000
SAMPLED_LINES = 100_000
COCO_BYTES = 500_000_000
START_TIMEOUT_S = 120


def large(lab: Lab) -> Table:
    """A list of 10 million lines, and a COCO file of 500 MB."""
    dataset = Files(lab.scaled(FILES), 1000)
    lines, coco_bytes = lab.scaled(LIST_LINES), lab.scaled(COCO_BYTES)
    table = Table(
        f"`warm --no-wait` of {dataset.count:,} files on an origin in RAM, from a list that "
        f"repeats them over {lines:,} lines, from one as long that goes on with distinct names and "
        f"labels (which the origin lacks), and from {coco_bytes / 1e6:,.0f} MB of COCO "
        "annotations. Memory is the command's own."
    )
    if not lab.chosen([DIRECT]):
        return table
    paths = dataset.paths(shuffled(dataset.count, 0))
    folder, origin = lab.scratch(), lab.in_ram(dataset)
    write_list(folder / "List", paths, lines)
    write_coco(folder / "COCO", paths, coco_bytes)
    write_distinct(folder / "Distinct", paths, lines)
    for name in ("List", "Distinct", "COCO"):
        first_s, whole_s, peak_bytes = _warm(lab, origin, folder / name)
        table.row(f"{name}, until the first fetch, s").add(DIRECT, first_s)
        table.row(f"{name}, until all is planned, s", at_most=(20,)).add(DIRECT, whole_s)
        table.row(f"{name}, peak memory, MB", at_most=(500,)).add(DIRECT, peak_bytes / 1e6)
    return table


def write_list(file: Path, paths: Sequence[str], lines: int) -> None:
    epoch = "".join(f"{path}\n" for path in paths)
    with file.open("w") as out:
        out.writelines([epoch] * (lines // len(paths)))


def write_distinct(file: Path, paths: Sequence[str], lines: int) -> None:
    """The real files fill the part that `warm` samples. Planning does not look at the rest."""
    head = list(paths) * (SAMPLED_LINES // len(paths) + 1)
    suffix = os.path.splitext(paths[0])[1]
    with file.open("w") as out:
        out.writelines(f"{path} 0\n" for path in head)
        rest = range(len(head), lines)
        out.writelines(f"n{i * 7919 % 21_000:08}/{i:08}{suffix} {i % 1000}\n" for i in rest)


def write_coco(file: Path, paths: Sequence[str], size_bytes: int) -> None:
    images = [{"id": i, "file_name": path, "width": 640} for i, path in enumerate(paths)]
    polygon = [round(i * 7.31, 2) for i in range(48)]
    annotation = json.dumps(
        {"segmentation": [polygon], "area": 702.1, "image_id": 1, "bbox": polygon[:4], "id": 1}
    )
    with file.open("w") as out:
        out.write(f'{{"images": {json.dumps(images)}, "annotations": [')
        out.writelines([annotation + ","] * (size_bytes // len(annotation)))
        out.write(annotation + "]}")


def _warm(lab: Lab, origin: Path, index: Path) -> tuple[float, float, int]:
    with lab.cachefs(DIRECT, origin) as mount:
        command = [*CACHEFS, "warm", "--no-wait", "--mount", str(mount.root), str(index)]
        start = time.perf_counter()
        with (
            subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as warm,
            Channel(str(mount.root)) as channel,
            # Not the kernel's own maximum, which would include this process's memory at the fork.
            machine.sampling(lambda: _resident_bytes(warm.pid), 0.05) as resident,
        ):
            machine.wait_until(
                lambda: channel.call("status")["origin_bytes"] or warm.poll(),
                "the first fetch",
                START_TIMEOUT_S,
            )
            first_s = time.perf_counter() - start
            errors = warm.communicate()[1]
            whole_s = time.perf_counter() - start
        if warm.returncode:
            raise BenchError(f"`warm` failed: {os.fsdecode(errors).strip()}")
    return first_s, whole_s, int(max(resident))


def _resident_bytes(pid: int) -> int:
    """The most that the process has held since it was executed; 0 once it has ended."""
    try:
        match = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    except OSError:
        return 0
    return int(match[1]) << 10 if match else 0
