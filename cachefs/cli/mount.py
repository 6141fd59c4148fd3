"""`cachefs mount` and `cachefs unmount`: options in, a few lines out. The daemon does the work."""

from __future__ import annotations

import os
import re
import sys
from typing import TYPE_CHECKING, Any

import click

from cachefs.cli import options
from cachefs.cli.output import say, say_json, warn
from cachefs.errors import UsageError
from cachefs.units import format_size

if TYPE_CHECKING:
    from cachefs.config import MountConfig
    from cachefs.doctor.disks import Storage

_MAX_SERVERS = 64
_EXPOSED_PASSWORD = (
    "other users could read the password while this command started; set CACHEFS_SHARED instead"
)


@click.command(short_help="Show ORIGIN at MOUNT, through the cache.")
@click.argument("origin", type=options.FOLDER)
@click.argument("mountpoint", metavar="MOUNT", type=options.FOLDER)
@options.cache_options
@click.option(
    "--extra-cache",
    "extra_caches",
    type=options.EXTRA_CACHE,
    multiple=True,
    help="A folder on a further SSD, and the most that it may take. Repeatable.",
)
@click.option(
    "--ttl",
    "ttl_s",
    type=options.DURATION,
    default="1h",
    show_default=True,
    help="How long a change made by another machine may go unseen; 0, or inf for immutable data.",
)
@click.option("--read-only", is_flag=True, help="Refuse writes.")
@click.option("--allow-other", is_flag=True, help="Let other users, and containers, use the mount.")
@click.option(
    "--follow-symlinks", is_flag=True, help="Show and cache symlinks' targets in their place."
)
@click.option(
    "--engine",
    type=click.Choice(["direct", "fusepy"]),
    default="direct",
    show_default=True,
    help="Speak to the kernel directly, or through libfuse 2 (slower).",
)
@click.option(
    "--compress",
    type=click.Choice(["auto", "off"]),
    default="auto",
    show_default=True,
    help="Compress what shrinks.",
)
@click.option(
    "--infer-order",
    type=click.Choice(["auto", "off"]),
    default="auto",
    show_default=True,
    help="Work out a PyTorch loader's shuffle from its first opens, and fetch ahead of it.",
)
@click.option(
    "--max-bandwidth",
    "max_bandwidth_bytes_per_s",
    type=options.RATE,
    help="The most to fetch ahead from the origin each second, like 100M.",
)
@click.option("--foreground", is_flag=True, help="Stay until unmounted, and log to standard error.")
@click.option("--metrics", type=options.ADDRESS, help="Serve Prometheus metrics here.")
@click.option(
    "--shared",
    "shared_url",
    metavar="URL",
    help="A Redis server that machines share as a second cache. If the URL holds a password, set "
    "CACHEFS_SHARED instead: other users can read a command line.",
)
@click.option(
    "--shared-dataset",
    metavar="NAME",
    help="The origin's name in the shared cache, where machines cannot tell that it is the same.",
)
@click.option(
    "--servers",
    type=click.IntRange(1, _MAX_SERVERS),
    metavar="N",
    help="The most loops that answer the kernel at once.  [default: by the number of cores]",
)
@click.option("--block-size", "block_bytes", type=options.SIZE, hidden=True)
@options.json_option
def mount(as_json: bool, **settings: Any) -> int:
    """Show the slow folder ORIGIN at MOUNT, through a cache on a local SSD.

    MOUNT is an empty or new folder, or ORIGIN itself. It is not where the cache is kept: that is
    --cache-dir. Each option can also be set in the environment, as CACHEFS_CACHE_DIR, CACHEFS_SIZE
    and so on.

    \b
    Example:
      cachefs mount /nas/imagenet /fast --cache-dir /ssd/cache --size 200G
    """
    from cachefs.daemon import launch
    from cachefs.doctor import disks

    refuse_url(settings["origin"])
    config = build_config(**settings)
    try:
        origin_storage = disks.storage_of(config.origin)  # now: the mount may come to cover it
    except OSError:
        origin_storage = None

    def announce(status: dict[str, Any]) -> None:
        warnings = warnings_for(config, status, origin_storage)
        if as_json:
            say_json({**status, "warnings": warnings})
        else:
            used, limit = format_size(status["used_bytes"]), format_size(status["limit_bytes"])
            say(f"Mounted {status['origin']} at {status['mountpoint']}.")
            folders = ", ".join(disk["path"] for disk in status["disks"])
            say(f"The cache is in {folders}; it holds {used} and may grow to {limit}.")
        for warning in warnings:
            warn(warning)

    return launch.mount(config, announce)


def refuse_url(origin: str) -> None:
    if re.match(r"\w+://", origin) and not os.path.isdir(origin):
        raise UsageError(
            f"{origin} is a URL, and an origin must be a folder; mount it with `rclone mount` or "
            'Mountpoint first, as docs/recipes.md shows under "S3 and other object stores"'
        )


def warnings_for(config: MountConfig, status: dict[str, Any], origin: Storage | None) -> list[str]:
    """What to tell whoever has just mounted."""
    from cachefs.doctor import disks

    slow = disks.slow_cache_warning(status["cache_dir"], origin)
    exposed = _password_on_command_line(config.shared_url)
    return [*status["warnings"], *filter(None, [slow, _EXPOSED_PASSWORD if exposed else None])]


def _password_on_command_line(url: str | None) -> bool:
    if not url:
        return False
    from cachefs.redis_tier.url import parse_url

    return parse_url(url).has_password and any(url in argument for argument in sys.argv)


def build_config(
    min_free: tuple[int, float],
    compress: str,
    infer_order: str,
    block_bytes: int | None,
    **settings: Any,
) -> MountConfig:
    from cachefs.config import DEFAULT_BLOCK_BYTES, MountConfig

    if settings["shared_dataset"] and not settings["shared_url"]:
        raise UsageError("--shared-dataset needs a server; add --shared URL or set CACHEFS_SHARED")
    if settings["shared_url"]:
        from cachefs.redis_tier.url import parse_url

        parse_url(settings["shared_url"])
    return MountConfig(
        min_free_bytes=min_free[0],
        min_free_share=min_free[1],
        compress=compress == "auto",
        infer_order=infer_order == "auto",
        block_bytes=DEFAULT_BLOCK_BYTES if block_bytes is None else block_bytes,
        **settings,
    )


@click.command(short_help="Stop a mount. Its cache is kept.")
@click.argument("mountpoint", metavar="MOUNT", type=options.MOUNT)
@click.option("--lazy", is_flag=True, help="Detach now, though in use; open files keep working.")
def unmount(mountpoint: str, lazy: bool) -> None:
    """Stop a mount, or clear a dead one, and wait for its daemon to exit. The cache is kept.

    \b
    Example:
      cachefs unmount /fast
    """
    from cachefs.daemon.unmount import unmount as stop

    if not stop(mountpoint, lazy) and not lazy:
        warn("its daemon lives on, with the cache, until no container or other view holds it")
