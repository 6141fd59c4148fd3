"""The `cachefs` command: finds the subcommand, and turns errors into one line and an exit code."""

from __future__ import annotations

import importlib
import os
import sys

import click

from cachefs import __version__
from cachefs.channel import ChannelError
from cachefs.errors import CachefsError, UsageError

# Command name -> the module of cachefs.cli that defines a click command of that name.
COMMANDS = {
    "mount": "mount",
    "unmount": "mount",
    "warm": "warm",
    "status": "status",
    "run": "run",
    "refresh": "manage",
    "evict": "manage",
    "pin": "manage",
    "unpin": "manage",
    "verify": "manage",
    "order": "order",
    "record": "record",
    "doctor": "doctor",
    "top": "top",
}


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"cachefs.cli.{COMMANDS[cmd_name]}")
        return getattr(module, cmd_name.replace("-", "_"))


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="cachefs")
def cachefs() -> None:
    """Read a slow dataset at SSD speed, without changing the script that reads it."""


def main() -> None:
    try:
        sys.exit(cachefs.main(prog_name="cachefs", standalone_mode=False))
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except (CachefsError, ChannelError) as error:
        _fail(str(error), 2 if isinstance(error, UsageError) else 1)
    except (click.Abort, KeyboardInterrupt):
        sys.exit(130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)


def _fail(message: str, code: int) -> None:
    click.echo(f"cachefs: {message}", err=True)
    sys.exit(code)
