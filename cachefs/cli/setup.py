"""`cachefs install-service` and `cachefs completion`: fitting cachefs into a machine."""

from __future__ import annotations

import click

from cachefs.cli import options
from cachefs.cli.output import say, say_json


@click.command("install-service", short_help="Install the systemd unit and the fstab helper.")
@click.option("--user", is_flag=True, help="Install a unit for your own systemd, without root.")
@click.option("--root", type=options.FOLDER, default="/", help="Install below DIR, for an image.")
@options.json_option
def install_service(user: bool, root: str, as_json: bool) -> None:
    """Install the systemd unit cachefs@.service, an example of its settings and, unless --user is
    given, the helper for /etc/fstab. Nothing is enabled or started.

    \b
    Example:
      sudo "$(command -v cachefs)" install-service
    """
    from pathlib import Path

    from cachefs.service import install

    install_files = install.install_for_user if user else install.install_for_system
    files = install_files(Path(root), install.find_program())
    if as_json:
        say_json({"files": [str(file) for file in files]})
        return
    for file in files:
        say(f"Installed {file}")
    example = next(file for file in files if file.suffix == ".conf")
    systemctl = "systemctl --user" if user else "systemctl"
    say()
    say("To cache /nas/imagenet, say:")
    say(f"  cp {example} {example.with_stem('nas-imagenet')}  # and edit it")
    say(f"  {systemctl} daemon-reload")
    say(f"  {systemctl} enable --now cachefs@nas-imagenet")


@click.command(short_help="Print the script for shell completion.")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> int:
    """Print the script that makes a shell complete commands, options and mounts.

    \b
    Example:
      echo 'eval "$(cachefs completion bash)"' >> ~/.bashrc
    """
    from click.shell_completion import shell_complete

    group = context.find_root().command
    return shell_complete(group, {}, "cachefs", "_CACHEFS_COMPLETE", f"{shell}_source")
