"""Options and value types that several commands share."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Any

import click
from click.shell_completion import CompletionItem

from cachefs.channel import list_mounts
from cachefs.errors import UsageError
from cachefs.units import DEFAULT_MIN_FREE, parse_duration, parse_rate, parse_reserve, parse_size


class Parsed(click.ParamType):
    """A value read by a function that raises UsageError."""

    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except UsageError as error:
            self.fail(str(error), param, ctx)


class UncheckedPath(click.ParamType):
    """A path that the shell completes. Unlike click.Path it is not touched: it may be dead."""

    def __init__(self, name: str, completion: str) -> None:
        self.name = name
        self._completion = completion

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "":  # an unset shell variable, which would mean the working folder
            self.fail("the path is empty; write . for the working folder", param, ctx)
        # No shell expands the ~ of `--cache-dir=~/x`, or of a line in a unit's settings.
        return os.path.expanduser(value) if value.startswith("~/") else value

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        if self._completion != "mount":
            return [CompletionItem(incomplete, type=self._completion)]
        mountpoints = (mount.mountpoint for mount in list_mounts())
        return [CompletionItem(path) for path in mountpoints if path.startswith(incomplete)]


def parse_address(text: str) -> tuple[str, int]:
    """`HOST:PORT` or `[IPV6]:PORT`. Without a host, only this machine may connect."""
    match = re.fullmatch(r"(?:(?:\[([^\]]+)\]|([^:\[\]/]*)):)?([0-9]{1,5})", text.strip())
    if not match or not 0 < int(match[3]) < 1 << 16:
        raise UsageError(f"{text!r} is not HOST:PORT; write it like 127.0.0.1:9464")
    return match[1] or match[2] or "127.0.0.1", int(match[3])


def parse_extra_cache(text: str) -> tuple[str, int | None]:
    """`DIR` or `DIR=SIZE`. What follows the last = is a size if it starts with a digit."""
    match = re.fullmatch(r"(.*)=\s*([0-9][^=/]*|)", text, re.DOTALL)
    folder, size = (match[1], parse_size(match[2])) if match else (text, None)
    return FOLDER.convert(folder, None, None), size


SIZE = Parsed("size", parse_size)
EXTRA_CACHE = Parsed("dir[=size]", parse_extra_cache)
RATE = Parsed("rate", parse_rate)
RESERVE = Parsed("reserve", parse_reserve)
DURATION = Parsed("duration", parse_duration)
ADDRESS = Parsed("host:port", parse_address)
FOLDER = UncheckedPath("dir", "dir")
PATH = UncheckedPath("path", "file")
MOUNT = UncheckedPath("mount", "mount")

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")

_CACHE_OPTIONS = (
    click.option(
        "--cache-dir",
        type=FOLDER,
        help="Where the cache is kept: a folder on an SSD.  [default: under ~/.cache/cachefs]",
    ),
    click.option(
        "--size",
        "size_bytes",
        type=SIZE,
        help="The most that the cache may take, like 200G.  [default: all but --min-free]",
    ),
    click.option(
        "--min-free",
        type=RESERVE,
        metavar="SIZE|N%",
        default=DEFAULT_MIN_FREE,
        show_default=True,
        help="Space to leave free on the cache's disk.",
    ),
)


def cache_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Where the cache is and how large: what `mount` is told, and `doctor` is asked about."""
    for option in reversed(_CACHE_OPTIONS):
        command = option(command)
    return command
