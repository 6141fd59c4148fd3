"""`refresh`, `evict`, `pin`, `unpin`, `verify` and `resize`.

All but the last start a job in the daemon and wait. The job lasts as long as the channel is
open, so interrupting the command stops it.
"""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import click

from cachefs.channel import Channel, locate, pack_paths
from cachefs.cli import options
from cachefs.cli.output import say, say_json, warn
from cachefs.errors import CachefsError, UsageError
from cachefs.units import format_count, format_size

Counts = Counter[str]
Summary = Callable[[Counts], str]

_CLEAR_LINE = "\r\x1b[K"

_paths_argument = click.argument(
    "paths", metavar="PATH...", type=options.PATH, nargs=-1, required=True
)


@click.command(short_help="Check files against the origin now.")
@_paths_argument
@options.json_option
def refresh(paths: Sequence[str], as_json: bool) -> None:
    """Check files or folders against the origin now, without waiting for --ttl.

    \b
    Example:
      cachefs refresh /fast/labels
    """

    def summary(counts: Counts) -> str:
        return f"Checked {format_count(counts['checked'], 'path')}; {counts['changed']:,} changed."

    _run_on_paths("refresh", paths, summary, as_json)


@click.command(short_help="Drop files from the cache.")
@_paths_argument
@options.json_option
def evict(paths: Sequence[str], as_json: bool) -> None:
    """Drop files or folders from the cache. Pinned files stay, and the origin is not touched.

    \b
    Example:
      cachefs evict /fast/old-run
    """

    def summary(counts: Counts) -> str:
        line = f"Evicted {_amount(counts)}."
        if counts["pinned"]:
            line += f" Kept {counts['pinned']:,} pinned; `cachefs unpin` releases them."
        if counts["in_use"]:
            line += f" Kept {counts['in_use']:,} that other users are using."
        return line

    _run_on_paths("evict", paths, summary, as_json)


@click.command(short_help="Fetch files and keep them cached.")
@_paths_argument
@options.json_option
def pin(paths: Sequence[str], as_json: bool) -> None:
    """Fetch files or folders and keep them cached until unpinned, also across a remount.

    \b
    Example:
      cachefs pin /fast/val
    """

    def summary(counts: Counts) -> str:
        line = f"Pinned {_amount(counts)}."
        if counts.get("forbidden"):
            line += f" Skipped {format_count(counts['forbidden'], 'path')} that you may not read."
        return line

    _run_on_paths("pin", paths, summary, as_json)


@click.command(short_help="Let pinned files be evicted again.")
@_paths_argument
@options.json_option
def unpin(paths: Sequence[str], as_json: bool) -> None:
    """Let pinned files or folders be evicted again. They stay until their space is needed.

    \b
    Example:
      cachefs unpin /fast/val
    """

    def summary(counts: Counts) -> str:
        line = f"Unpinned {_amount(counts)}."
        if counts.get("pinned"):
            line += f" Left {counts['pinned']:,} that other users have pinned."
        return line

    _run_on_paths("unpin", paths, summary, as_json)


@click.command(short_help="Check the cache's checksums and drop what is bad.")
@click.argument("mountpoint", metavar="MOUNT", type=options.MOUNT)
@click.option("--origin", is_flag=True, help="Compare with the origin too.")
@options.json_option
def verify(mountpoint: str, origin: bool, as_json: bool) -> None:
    """Check every stored checksum. What is bad is dropped, and fetched again when next read.

    \b
    Example:
      cachefs verify /fast --origin
    """
    from cachefs.cli.locate import choose_mount

    def summary(counts: Counts) -> str:
        if not counts["damaged"] and not counts["stale"]:
            return f"Verified {_amount(counts)}; nothing is wrong."
        return (
            f"Verified {_amount(counts)}; "
            f"dropped {counts['damaged']:,} damaged and {counts['stale']:,} out of date."
        )

    mount = choose_mount(mountpoint)
    _report(_run_job(mount.mountpoint, "verify", summary, origin=origin), summary, as_json)


@click.command(short_help="Change --size while mounted.")
@click.argument("mountpoint", metavar="MOUNT", type=options.MOUNT)
@click.argument("size_bytes", metavar="SIZE", type=options.SIZE)
@options.json_option
def resize(mountpoint: str, size_bytes: int, as_json: bool) -> None:
    """Change the most that the cache folder may take, until the unmount.

    \b
    Example:
      cachefs resize /fast 500G
    """
    from cachefs.cli.locate import choose_mount

    if not size_bytes:
        raise UsageError("a size of 0 would cache nothing; give one like 200G, or unmount")
    with Channel(choose_mount(mountpoint).mountpoint) as channel:
        reply = channel.call("resize", size_bytes=size_bytes)
    used, limit = format_size(reply["used_bytes"]), format_size(reply["limit_bytes"])
    if as_json:
        say_json(reply)
    else:
        say(f"The cache folder holds {used} and may grow to {limit}.")
    if reply["limit_bytes"] < size_bytes:
        warn(f"its disk has room for only {limit} beyond --min-free")


def _amount(counts: Counts) -> str:
    return f"{format_count(counts['files'], 'file')} ({format_size(counts['bytes'])})"


def _run_on_paths(command: str, paths: Sequence[str], summary: Summary, as_json: bool) -> None:
    totals: Counts = Counter()
    for mountpoint, relative_paths in _by_mount(paths).items():
        totals.update(_run_job(mountpoint, command, summary, pack_paths(relative_paths)))
    _report(totals, summary, as_json)


def _by_mount(paths: Sequence[str]) -> dict[str, list[bytes]]:
    """Every path is placed before any is acted on, so that a mistyped command does nothing."""
    groups: dict[str, list[bytes]] = {}
    for path in paths:
        found = locate(path)
        if not found:
            raise CachefsError(
                f"{path} is in no cachefs mount and in no mount's origin; "
                "`cachefs status` lists the mounts"
            )
        mount, relative = found
        groups.setdefault(mount.mountpoint, []).append(os.fsencode(relative))
    return groups


def _run_job(
    mountpoint: str, command: str, summary: Summary, blob: bytes = b"", **arguments: Any
) -> Counts:
    on_terminal = sys.stderr.isatty()
    with Channel(mountpoint) as channel:
        reply = channel.call(command, blob, **arguments)
        try:
            while not reply.pop("done"):
                if on_terminal:
                    click.echo(
                        f"{_CLEAR_LINE}So far: {summary(Counter(reply))}", nl=False, err=True
                    )
                reply = channel.call("job")
        finally:
            if on_terminal:
                click.echo(_CLEAR_LINE, nl=False, err=True)
    return Counter(reply)


def _report(counts: Counts, summary: Summary, as_json: bool) -> None:
    if as_json:
        say_json(counts)
    else:
        say(summary(counts))
