"""The `cachefs` command: finds the subcommand, and turns errors into one line and an exit code.

`cachefs --help` imports every command's module, so each imports what is slow to load (numpy, rich,
the daemon) inside the function that needs it.
"""

from __future__ import annotations

import importlib
import os
import re
import sys
from typing import NoReturn

import click
from click.core import ParameterSource

from cachefs import __version__
from cachefs.channel import ChannelError
from cachefs.errors import CachefsError, UsageError
from cachefs.printable import printable

# Command name -> the module of cachefs.cli that defines a click command of that name.
COMMANDS = {
    "mount": "mount",
    "unmount": "mount",
    "warm": "warm",
    "status": "status",
    "run": "run",
    "hook": "hook",
    "refresh": "manage",
    "evict": "manage",
    "pin": "manage",
    "unpin": "manage",
    "verify": "manage",
    "resize": "manage",
    "order": "order",
    "record": "record",
    "doctor": "doctor",
    "top": "top",
    "install-service": "setup",
    "completion": "setup",
    "mount-helper": "fstab",
}


def variable_for(command: str, flag: str) -> str:
    """The environment variable that stands for an option.

    Settings of the mount mean the same everywhere. The rest carry their command's name, so that a
    script's own CACHEFS_ORIGIN does not turn on `verify --origin`.
    """
    general = flag != "--json" and (command in ("mount", "doctor") or flag == "--mount")
    words = ("cachefs", flag[2:]) if general else ("cachefs", command, flag[2:])
    return "_".join(words).replace("-", "_").upper()


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"cachefs.cli.{COMMANDS[cmd_name]}")
        command: click.Command = getattr(module, cmd_name.replace("-", "_"))
        for option in command.params:
            flag = max(option.opts, key=len)
            if flag.startswith("--"):
                option.envvar = option.envvar or variable_for(cmd_name, flag)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS and not ctx.resilient_parsing:
            import difflib

            close = difflib.get_close_matches(args[0], COMMANDS, n=1)
            remedy = f"did you mean `{close[0]}`?" if close else "`cachefs --help` lists them"
            raise UsageError(f"there is no command {args[0]!r}; {remedy}")
        return super().resolve_command(ctx, args)


@click.group(
    cls=LazyGroup,
    invoke_without_command=True,
    subcommand_metavar="COMMAND [ARGS]...",
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="cachefs")
@click.pass_context
def cachefs(context: click.Context) -> None:
    """Read a slow dataset at SSD speed, without changing the script that reads it.

    \b
    Example:
      cachefs doctor /nas/imagenet          # would a cache help?
      cachefs mount /nas/imagenet /fast
      cachefs warm train.txt
      python train.py --data /fast
    """
    if not context.invoked_subcommand:
        click.echo(context.get_help(), err=True)
        context.exit(2)


def main() -> None:
    try:
        sys.exit(cachefs.main(prog_name="cachefs", standalone_mode=False))
    except click.ClickException as error:
        _fail(_explain(error), error.exit_code)
    except (CachefsError, ChannelError) as error:
        _fail(str(error), 2 if isinstance(error, UsageError) else 1)
    except (click.Abort, KeyboardInterrupt):
        sys.exit(130)
    except BrokenPipeError:
        _discard_output()
        sys.exit(1)
    except OSError as error:
        _discard_output()
        _fail(_explain_system_error(error), 1)


def hide_passwords(text: str) -> str:
    """`text` without the credentials of any URL in it, also one that was taken for a path."""
    text = re.sub(r"(://|\brediss?:/).*@", r"\1***@", text)
    return re.sub(r"(?i)([?&]\w*password=)[^&\s]*", r"\1***", text)


def _explain(error: click.ClickException) -> str:
    message = " ".join(error.format_message().split())
    if not isinstance(error, click.UsageError) or not error.ctx:
        return message
    option = getattr(error, "param", None)
    if option and error.ctx.get_parameter_source(option.name) is ParameterSource.ENVIRONMENT:
        return f"{option.envvar} in the environment: {error.message}"
    if "; " in message or message.endswith("?"):  # it has a remedy already
        return message
    return f"{message.rstrip('.')}; see `{error.ctx.command_path} --help`"


def _explain_system_error(error: OSError) -> str:
    if isinstance(error.filename, str | bytes):
        return f"{os.fsdecode(error.filename)}: {error.strerror}; check the path and its modes"
    try:
        os.getcwd()
    except OSError:
        return "the working folder no longer exists; change to another one"
    return f"{error.strerror or error}; `cachefs doctor` checks the set-up"


def _discard_output() -> None:
    """Keep Python from reporting, as it exits, that standard output cannot be flushed."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _fail(message: str, code: int) -> NoReturn:
    click.echo(f"cachefs: {hide_passwords(printable(message))}", err=True)
    sys.exit(code)
