"""`cachefs run`: starts a command with the hook in reach of its Pythons, and reports at the end."""

from __future__ import annotations

import contextlib
import json
import os
from typing import TYPE_CHECKING, Any

import click

from cachefs.cli import job, options
from cachefs.cli.locate import choose_mount

if TYPE_CHECKING:
    from cachefs.orders.pytorch.report import Findings

_NO_LOADER = (
    "cachefs: no PyTorch DataLoader was seen (Python's -E, -I and -S hide them); "
    "other loaders can call cachefs.announce()"
)


@click.command(
    short_help="Run a PyTorch script and fetch ahead of its loaders.",
    context_settings={"allow_interspersed_args": False},
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option(
    "--origin",
    "origins",
    type=options.FOLDER,
    multiple=True,
    help="A slow folder to cache at its own path, for this command alone; repeatable. With it, the "
    "options of `cachefs mount` apply, such as --cache-dir and --size.",
)
@click.option(
    "--mount",
    "mounts",
    type=options.MOUNT,
    multiple=True,
    help="A mount that the script reads; repeatable.  [default: found by watching it]",
)
@click.option("--json", "as_json", is_flag=True, help="Print the report as one line of JSON.")
@click.option("--quiet", is_flag=True, help="Print no report.")
def run(
    command: tuple[str, ...],
    origins: tuple[str, ...],
    mounts: tuple[str, ...],
    as_json: bool,
    quiet: bool,
    **settings: Any,
) -> None:
    """Run an unchanged PyTorch script, and give the mount each epoch's order.

    The script must read its data through a mount, or from an --origin. Its results, output, signals
    and exit code are untouched. A report on standard error then says what it waited for, and what
    would help.

    \b
    Example:
      cachefs run -- python train.py --data /fast
      cachefs run --origin /nas/imagenet -- torchrun train.py --data /nas/imagenet
    """
    from cachefs.orders.pytorch.process import exit_like

    with job.cached(origins, settings, quiet or as_json):
        status = _watch(command, mounts, as_json, quiet)
    exit_like(status)


run.params += job.mount_options()


def _watch(command: tuple[str, ...], mounts: tuple[str, ...], as_json: bool, quiet: bool) -> int:
    from cachefs.orders.pytorch.listener import Listener
    from cachefs.orders.pytorch.process import Child
    from cachefs.orders.pytorch.watcher import Watcher

    mountpoints = [choose_mount(mount).mountpoint for mount in mounts]
    listener = Listener()
    watcher = Watcher(listener, mountpoints)
    try:
        child = Child(list(command), _environment(listener.address))
        watcher.start()
        status = child.wait()
    finally:
        listener.stop()
    with contextlib.suppress(Exception):  # such as a closed pipe; the exit status is the command's
        findings = watcher.finish()
        if not quiet and (findings or as_json or status == 0):
            click.echo(_report(findings, as_json), err=True)
    return status


def _environment(address: str) -> dict[str, str]:
    from cachefs.orders.pytorch.hook import SOCKET_VARIABLE, startup

    folders = [*startup.__path__, os.environ.get("PYTHONPATH")]
    return {**os.environ, "PYTHONPATH": ":".join(filter(None, folders)), SOCKET_VARIABLE: address}


def _report(findings: Findings | None, as_json: bool) -> str:
    from cachefs.orders.pytorch.report import render, summarize

    if as_json:
        return json.dumps(summarize(findings) if findings else {"verdict": "no_loader"})
    return render(summarize(findings)) if findings else _NO_LOADER
