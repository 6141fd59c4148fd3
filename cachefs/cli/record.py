"""`cachefs record`: writes the files that are opened through a mount as an index for `warm`."""

from __future__ import annotations

import signal
import time
from collections.abc import Iterator

import click

from cachefs.channel import Channel, unpack_paths
from cachefs.cli import options
from cachefs.cli.locate import choose_mount
from cachefs.cli.output import warn
from cachefs.errors import CachefsError
from cachefs.printable import printable
from cachefs.units import format_count

POLL_S = 0.05


@click.command(short_help="Write the files opened, in order, as an index.")
@click.argument("mountpoint", metavar="MOUNT", type=options.MOUNT, required=False)
@click.option(
    "-o",
    "--output",
    type=options.PATH,
    default="-",
    help="The index to write.  [default: standard output]",
)
@click.option("--unique", is_flag=True, help="List each file only the first time.")
@click.option("--null", is_flag=True, help="End paths with NUL, for names that hold a newline.")
def record(mountpoint: str | None, output: str, unique: bool, null: bool) -> None:
    """Write the files opened through MOUNT, in order, until interrupted.

    Paths are relative to the origin's root, so `cachefs warm` takes the result as it is. This
    gives a plan for any program that reads in the same order each time.

    \b
    Example:
      cachefs record /fast -o order.txt     # run the job meanwhile, then press Ctrl-C
      cachefs warm order.txt
    """
    mount = choose_mount(mountpoint, remedy="run `cachefs record MOUNT`")
    end = b"\0" if null else b"\n"
    written = unfit = 0
    seen: set[bytes] = set()
    with Channel(mount.mountpoint) as channel:
        channel.call("opens.watch")
        with click.open_file(output, "wb") as index:
            for paths in _opens(channel):
                if unique:
                    paths = [path for path in dict.fromkeys(paths) if path not in seen]
                    seen.update(paths)
                fit = [path for path in paths if null or path.splitlines() == [path]]
                try:
                    index.write(b"".join(path + end for path in fit))
                    index.flush()
                except BrokenPipeError:
                    raise
                except OSError as error:
                    raise CachefsError(f"cannot write {output}: {error.strerror}") from None
                written += len(fit)
                unfit += len(paths) - len(fit)
    if unfit:
        warn(f"left out {format_count(unfit, 'name')} with a line break; --null keeps them")
    click.echo(f"Recorded {format_count(written, 'file')}.", err=True)


def _opens(channel: Channel) -> Iterator[list[bytes]]:
    """The paths opened, a few at a time, up to the moment of a signal to stop."""
    stops: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: stops.append(received))
    click.echo(f"Recording {printable(channel.mountpoint)}; press Ctrl-C to stop.", err=True)
    previous, lost, last = None, 0, False
    while not last:
        time.sleep(POLL_S)
        last = bool(stops)
        reply, blob = channel.exchange("opens.read")
        lost += reply["lost"]
        paths = []
        opens = zip(reply["times"], reply["pids"], unpack_paths(blob), strict=True)
        for _, thread, path in sorted(opens):
            if (thread, path) != previous:  # some decoders open each file twice
                paths.append(path)
            previous = thread, path
        yield paths
    if lost:
        warn(f"{format_count(lost, 'open')} came too fast to be recorded")
