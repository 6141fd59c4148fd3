"""`cachefs hook`: installs the hook into a Python environment, removes it, and says which holds."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from cachefs.cli import options
from cachefs.cli.output import say, say_json, warn

if TYPE_CHECKING:
    from cachefs.orders.pytorch.environment import Environment


@click.command(short_help="Give every script of a Python environment what `run` gives.")
@click.argument("action", type=click.Choice(["install", "uninstall", "status"]))
@click.option(
    "--python",
    type=options.PATH,
    help="The environment's interpreter.  [default: the python on PATH]",
)
@options.json_option
def hook(action: str, python: str | None, as_json: bool) -> None:
    """Install a hook into a Python environment, uninstall it, or show its status.

    With it, each PyTorch script of that environment gives the mounts that it reads each epoch's
    order, however it is started. The hook is silent, changes no result and does nothing without a
    mount. CACHEFS_HOOK=0 turns it off for one command.

    \b
    Example:
      cachefs hook install --python .venv/bin/python
      python train.py --data /fast
    """
    from cachefs.orders.pytorch import environment as environments
    from cachefs.orders.pytorch.hook.startup.sitecustomize import is_switched_off

    environment, removed = environments.inspect(python), False
    if action == "install":
        environment = environments.install(environment)
    elif action == "uninstall":
        removed = environments.uninstall(environment)
        environment = environments.inspect(python)
    if as_json:
        say_json(
            {
                "state": environment.state,
                "switched_off": is_switched_off(),
                "python": environment.python,
                "file": environment.hook_file,
                "cachefs_python": environment.cachefs_python,
            }
        )
        return
    if removed:
        say(f"Removed the hook from {environment.python}.")
    if environment.hook_file or not removed:
        say(_describe(environment))
    if environment.hook_file and action == "uninstall":
        warn("that file is another environment's; give its interpreter as --python to remove it")
    elif environment.hook_file and is_switched_off():
        warn("CACHEFS_HOOK turns the hook off in this shell")


def _describe(environment: Environment) -> str:
    python, file = environment.python, environment.hook_file
    return {
        "absent": f"{python} has no hook; `cachefs hook install` adds it.",
        "installed": f"The hook is installed for {python}, in {file}.",
        "orphaned": f"The hook of {python} does nothing, as the cachefs that installed it is gone; "
        "install it again, or uninstall it.",
    }[environment.state]
