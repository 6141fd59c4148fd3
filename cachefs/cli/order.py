"""`cachefs order`: a list's lines in the order in which PyTorch's DistributedSampler reads them."""

from __future__ import annotations

import sys

import click

from cachefs.cli import options
from cachefs.errors import CachefsError, UsageError

LINES_PER_WRITE = 1 << 14


@click.command(short_help="Print a list in DistributedSampler order.")
@click.argument("list_path", metavar="LIST", type=options.PATH)
@click.argument("more_ranks", metavar="", nargs=-1, type=click.IntRange(min=0))
@click.option("--seed", type=int, default=0, show_default=True, help="The sampler's seed.")
@click.option("--epoch", type=int, default=0, show_default=True, help="What set_epoch() is given.")
@click.option(
    "--world-size", type=click.IntRange(1, 1 << 24), help="The number of ranks in the whole job."
)
@click.option(
    "--rank",
    "ranks",
    type=click.IntRange(min=0),
    multiple=True,
    help="Only this rank's lines; several are interleaved.  [default: all]",
)
@click.option("--drop-last", is_flag=True, help="Cut the list to even shares, not pad it.")
def order(
    list_path: str,
    more_ranks: tuple[int, ...],
    seed: int,
    epoch: int,
    world_size: int | None,
    ranks: tuple[int, ...],
    drop_last: bool,
) -> None:
    """Print LIST's lines in the order of PyTorch's DistributedSampler.

    Line n must be sample n of the dataset, so remove any header; blank lines are skipped.
    LIST may be compressed, or - for standard input.

    \b
    Example:
      cachefs order train.txt --epoch 3 --world-size 8 --rank 0 | cachefs warm -
    """
    from cachefs.orders.sampler import distributed_order

    if more_ranks and not ranks:
        raise UsageError(f"unexpected argument {more_ranks[0]}; give one LIST, and ranks by --rank")
    if ranks and world_size is None:
        raise UsageError("--rank needs --world-size, the number of ranks in the whole job")
    world_size = world_size or 1
    chosen = list(dict.fromkeys(ranks + more_ranks)) or range(world_size)
    if max(chosen) >= world_size:
        raise UsageError(f"there is no rank {max(chosen)}; they run from 0 to {world_size - 1}")

    lines, end = _read_lines(list_path)
    indices = distributed_order(len(lines), seed, epoch, world_size, chosen, drop_last)
    for start in range(0, len(indices), LINES_PER_WRITE):
        piece = indices[start : start + LINES_PER_WRITE].tolist()
        sys.stdout.buffer.write(end.join(lines[index] for index in piece) + end)
    sys.stdout.buffer.flush()


def _read_lines(path: str) -> tuple[list[bytes], bytes]:
    """The list's lines, and what ends each: a newline, or NUL as from `find -print0`."""
    from cachefs.orders.lists.limits import Unreadable
    from cachefs.orders.lists.stream import TEXT, Stream

    try:
        with Stream(path) as stream:
            if stream.sort != TEXT:
                remedy = "`cachefs warm --dry-run` prints a table's paths as lines"
                raise Unreadable(f"is {stream.sort}, not text; {remedy}")
            content = b"".join(text.encode(errors="surrogateescape") for text in stream.text())
    except Unreadable as error:
        raise CachefsError(f"{path} {error}") from None
    if b"\0" in content:
        lines, end = content.split(b"\0"), b"\0"
    else:
        lines, end = content.splitlines(), b"\n"
    lines = [line for line in lines if line.strip()]
    if not lines:
        raise CachefsError(f"{path} is empty; give a list with one sample a line")
    return lines, end
