"""How commands print: results on standard output, warnings on standard error, names as text."""

from __future__ import annotations

import json

import click

from cachefs.printable import printable


def say(line: str = "") -> None:
    click.echo(printable(line))


def say_json(result: object) -> None:
    click.echo(json.dumps(result, indent=2))


def warn(line: str) -> None:
    click.echo(f"cachefs: warning: {printable(line)}", err=True)
