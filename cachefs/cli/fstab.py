"""`cachefs mount-helper`: `cachefs mount` in the calling convention of mount(8) and /etc/fstab."""

from __future__ import annotations

import os
import re

import click

from cachefs.errors import UsageError

_SYSTEM_CACHE_HOME = "/var/cache"

# Meant for mount(8) or systemd, or without effect on a cachefs mount.
_IGNORED = re.compile(
    r"defaults|rw|(no)?(auto|dev|suid|atime|diratime|relatime)|exec|async|nouser|nofail|_netdev"
    r"|comment=.*|[xX]-.*"
)
_NOT_FOR_FSTAB = ("--foreground", "--json")  # mount(8) would never return; nobody reads it


@click.command("mount-helper", hidden=True)
@click.argument("origin")
@click.argument("mountpoint", metavar="MOUNT")
@click.option("-o", "option_list", default="", help="Options of `mount`, with commas between.")
@click.option("-s", "sloppy", is_flag=True, help="Ignore unknown options.")
@click.option("-f", "fake", is_flag=True, help="Check the options, and do not mount.")
@click.option("-n", is_flag=True, expose_value=False, help="Ignored.")
@click.option("-v", is_flag=True, expose_value=False, help="Ignored.")
@click.option("-t", expose_value=False, help="Ignored.")
@click.pass_context
def mount_helper(
    context: click.Context, origin: str, mountpoint: str, option_list: str, sloppy: bool, fake: bool
) -> int:
    """What mount(8) runs for the type fuse.cachefs, after `cachefs install-service`.

    \b
    Example:
      cachefs mount-helper /nas/imagenet /fast -o size=200G,ro,nofail
    """
    root = context.find_root()
    assert isinstance(root.command, click.Group)
    mount = root.command.get_command(root, "mount")
    assert mount
    arguments, settings_file = translate(option_list, mount, sloppy)
    if settings_file:
        os.environ.update(read_settings(settings_file))
    if os.geteuid() == 0:  # the same cache at boot, from a shell, and under the service
        os.environ["XDG_CACHE_HOME"] = _SYSTEM_CACHE_HOME
    with mount.make_context("mount", [*arguments, "--", origin, mountpoint], root) as parsed:
        parsed.params["foreground"] = False
        return 0 if fake else mount.invoke(parsed)


def translate(option_list: str, mount: click.Command, sloppy: bool) -> tuple[list[str], str]:
    """`ro,size=1G,config=FILE` as the arguments of `mount`, and the file of settings if any."""
    flags = {flag for param in mount.params for flag in param.opts} - set(_NOT_FOR_FSTAB)
    arguments, settings_file = [], ""
    for option in re.findall(r'(?:[^,"]|"[^"]*")+', option_list):
        name, equals, value = option.replace('"', "").partition("=")
        flag = "--read-only" if name == "ro" else "--" + name.replace("_", "-")
        if flag in flags:
            arguments.append(flag + equals + value)
        elif name == "config":
            settings_file = value
        elif name == "remount":
            raise UsageError("a cachefs mount cannot be changed in place; unmount and mount it")
        elif not sloppy and not _IGNORED.fullmatch(option):
            raise UsageError(
                f"cachefs has no mount option {name!r}; "
                "use those of `cachefs mount --help` without their dashes"
            )
    return arguments, settings_file


def read_settings(path: str) -> dict[str, str]:
    """The CACHEFS_* variables of a file like systemd/example.conf."""
    with open(path, errors="surrogateescape") as lines:
        found = (
            re.fullmatch(r"""(CACHEFS_\w+)\s*=\s*(["']?)([^\0]*)\2""", line.strip())
            for line in lines
        )
        return {match[1]: match[3] for match in found if match}
