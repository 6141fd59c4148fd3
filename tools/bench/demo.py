"""The README's demo: a shuffling loader that tells cachefs nothing, with more data than cache.

The loader reads in the order of PyTorch's `DistributedSampler`, which is computed here so that the
demo need not install PyTorch. Unlike the benchmark it needs no root, so it asks the kernel to drop
the pages file by file.
"""

from __future__ import annotations

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

import click
from PIL import Image

from cachefs.orders.sampler import distributed_order
from tools.bench import BenchError, machine
from tools.bench.datasets import Photos, backdate
from tools.bench.readers import train
from tools.bench.scenarios.capacity import cache_bytes
from tools.bench.systems import CACHEFS, DIRECT, Cachefs, run
from tools.slow_origin import SlowOrigin

LATENCY_S = 0.005
LOADERS, BATCH, STEP_S = 2, 32, 0.08
SEED = 42


@click.command()
@click.option("--files", type=click.IntRange(min=1), default=1600, show_default=True)
@click.option(
    "--folder",
    type=click.Path(exists=True, file_okay=False, resolve_path=True),
    default="/var/tmp",
    show_default=True,
    help="A folder on the SSD. The demo removes what it puts there.",
)
def main(files: int, folder: str) -> None:
    """Time a shuffling loader on a slow origin, on cachefs and on the SSD."""
    try:
        with tempfile.TemporaryDirectory(prefix="cachefs-demo-", dir=folder) as scratch:
            seconds = _compare(Photos(files, 110_000), Path(scratch))
    except (BenchError, OSError) as error:
        raise click.ClickException(
            f"{error}; `.venv/bin/cachefs doctor` checks the set-up"
        ) from None
    click.echo(f"\nA shuffled epoch, {LOADERS} workers decoding for a step of {STEP_S * 1e3:g} ms:")
    for name, epoch_s in seconds.items():
        click.echo(f"  {name:18}{epoch_s:7.2f} s {files / epoch_s:8,.0f} files/s")


def _compare(photos: Photos, scratch: Path) -> dict[str, float]:
    ssd, index = scratch / "ssd", scratch / "index.txt"
    click.echo(f"Making {photos.count:,} JPEG files behind a {LATENCY_S * 1e3:g} ms network mount")
    photos.write(ssd)
    backdate(ssd)
    index.write_text("\n".join(photos.paths(range(photos.count))))
    with ExitStack() as stack:
        origin = stack.enter_context(SlowOrigin(ssd, scratch / "origin", LATENCY_S))
        click.echo("Training on them there")
        seconds = {"slow origin": _epoch_s(photos, 0, origin.path)}
        size_bytes = cache_bytes(photos)
        click.echo(f"\n$ cachefs mount origin mount --size {size_bytes >> 20}M")
        mount = Cachefs(DIRECT, origin.path, scratch, size_bytes, ["--min-free", "1G"])
        stack.enter_context(mount)
        click.echo("$ cachefs warm index.txt   # the files in sorted order")
        click.echo(run(*CACHEFS, "warm", "--mount", mount.root, index), nl=False)
        click.echo("$ train   # two epochs, each shuffled anew; cachefs is told nothing")
        for epoch in range(2):
            seconds[f"cachefs, epoch {epoch + 1}"] = _epoch_s(
                photos, epoch, mount.root, mount.cache_dir
            )
        click.echo("$ cachefs status")
        click.echo(run(*CACHEFS, "status", mount.root), nl=False)
    return {**seconds, "local SSD": _epoch_s(photos, 0, ssd, drop=ssd)}


def _epoch_s(photos: Photos, epoch: int, root: Path, drop: Path | None = None) -> float:
    def load(number: int) -> str:
        with Image.open(root / photos.path(number)) as image:
            image.draft("RGB", (64, 64))
            image.load()
            return image.info["comment"].decode()

    Image.preinit()
    order = distributed_order(photos.count, SEED, epoch).tolist()
    done = train(load, order, lambda: _drop_pages(drop) if drop else None, LOADERS, BATCH, STEP_S)
    if done.results != [os.path.basename(path) for path in photos.paths(order)]:
        raise BenchError(f"{root} gave the wrong pictures")
    return done.seconds


def _drop_pages(folder: Path) -> None:
    for path in machine.files_below(folder):
        with path.open("rb") as file:
            os.fdatasync(file.fileno())  # dirty pages would stay
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


if __name__ == "__main__":
    main()
