"""`cachefs status`: what one mount, or each, holds and does."""

from __future__ import annotations

import click

from cachefs.cli import describe, options
from cachefs.cli.output import say, say_json

_LABEL_COLUMNS = 12


@click.command(short_help="Show the size, hit rates, plans and errors of mounts.")
@click.argument("mountpoint", metavar="[MOUNT]", type=options.MOUNT, required=False)
@options.json_option
def status(mountpoint: str | None, as_json: bool) -> None:
    """Show what MOUNT has cached, where its reads came from, and whether it is ahead of its
    reader. Without MOUNT, show every mount, dead ones too.

    \b
    Example:
      cachefs status /fast
    """
    from cachefs.cli.locate import choose_mount
    from cachefs.doctor.mounts import status_of, survey

    statuses = [status_of(choose_mount(mountpoint))] if mountpoint else survey()
    if as_json:
        say_json(statuses[0] if mountpoint else statuses)
        return
    if not statuses:
        say("Nothing is mounted; start with `cachefs mount ORIGIN MOUNT`.")
    for number, one in enumerate(statuses):
        if number:
            say()
        say(describe.heading(one))
        rows = [("No answer", one["error"])] if "error" in one else list(describe.rows(one))
        if advice := one.get("loop_advice"):
            rows.insert(1, ("Loop", f"Python, which is slower: {advice}"))
        elif one.get("loop") == "native":
            rows.insert(1, ("Loop", "native"))
        for label, line in rows:
            say(f"  {label:{_LABEL_COLUMNS}}{line}")
