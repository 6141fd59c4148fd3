"""`cachefs top`: samples a mount's status and redraws the dashboard until told to stop."""

from __future__ import annotations

import contextlib
import math
import os
import select
import signal
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from cachefs.channel import ChannelError, Mount, list_mounts
from cachefs.cli import options
from cachefs.cli.output import say, say_json
from cachefs.errors import UsageError

if TYPE_CHECKING:
    from cachefs.cli.dashboard import History

_MIN_INTERVAL_S = 0.1


@click.command(short_help="Watch a mount's rates and plans live.")
@click.argument("mountpoint", metavar="[MOUNT]", type=options.MOUNT, required=False)
@click.option(
    "--interval",
    "interval_s",
    type=options.DURATION,
    default="1s",
    show_default=True,
    help="Time between samples.",
)
@click.option("--once", is_flag=True, help="Print one view and exit, as when output is piped.")
@options.json_option
def top(mountpoint: str | None, interval_s: float, once: bool, as_json: bool) -> None:
    """Watch where reads come from, the wait for the origin, the cache's fill, and each plan's lead
    over its reader. Press q to leave. --json prints the rates of one interval.

    \b
    Example:
      cachefs top /fast
    """
    from rich.console import Console

    from cachefs.cli.dashboard import History, draw
    from cachefs.cli.locate import choose_mount
    from cachefs.doctor.mounts import status_of

    if not _MIN_INTERVAL_S <= interval_s < math.inf:
        raise UsageError("--interval must be 100ms or more, and finite; write it like 2s")
    mount = choose_mount(mountpoint, remedy="run `cachefs top MOUNT`")
    history = History(status_of(mount))
    console = Console()
    if console.is_terminal and not (console.is_dumb_terminal or once or as_json):
        _watch(mount, history, interval_s)
        return
    time.sleep(interval_s)
    history.add(status_of(mount))
    if as_json:
        say_json({**history.status, "per_second": history.rates()})
    else:
        console.print(draw(history, console.width, None, console.options.ascii_only))


def _watch(mount: Mount, history: History, interval_s: float) -> None:
    from rich.live import Live

    from cachefs.cli.dashboard import draw
    from cachefs.doctor.mounts import status_of

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the terminal is restored
    with (
        contextlib.suppress(KeyboardInterrupt),
        _unbuffered_keys(),
        Live(screen=True, auto_refresh=False) as live,
    ):
        console = live.console
        while True:
            view = draw(history, console.width, console.height, console.options.ascii_only)
            live.update(view, refresh=True)
            if _quit_pressed(interval_s):
                return
            try:
                history.add(status_of(mount))
            except ChannelError as error:
                if all(other.mountpoint != mount.mountpoint for other in list_mounts()):
                    break
                history.trouble = str(error)
    say("The mount is gone.")


@contextlib.contextmanager
def _unbuffered_keys() -> Iterator[None]:
    import termios
    import tty

    if not sys.stdin.isatty():
        yield
        return
    saved = termios.tcgetattr(sys.stdin)
    try:
        tty.setcbreak(sys.stdin)
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, saved)


def _quit_pressed(wait_s: float) -> bool:
    keyboards = [sys.stdin.fileno()] if sys.stdin.isatty() else []
    deadline = time.monotonic() + wait_s
    while select.select(keyboards, [], [], max(0.0, deadline - time.monotonic()))[0]:
        if os.read(keyboards[0], 1) in (b"q", b"Q", b""):
            return True
    return False
