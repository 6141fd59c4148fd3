"""`cachefs run --origin`: `mount`'s options for a job, and where each origin's cache goes."""

from __future__ import annotations

import contextlib
import copy
import glob
import itertools
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from cachefs.channel import Channel, below
from cachefs.cli.mount import build_config, mount, refuse_url, warnings_for
from cachefs.cli.output import warn
from cachefs.errors import CachefsError, UsageError
from cachefs.printable import printable
from cachefs.units import format_size

if TYPE_CHECKING:
    from cachefs.config import MountConfig

# Where schedulers, and the sites that run them, put a job's folder on the node's own disk.
_SCRATCH_VARIABLES = (
    "SLURM_TMPDIR",
    "LOCAL_SCRATCH",
    "L_SCRATCH",
    "PBS_JOBFS",
    "_CONDOR_SCRATCH_DIR",
    "__LSF_JOB_TMPDIR__",
    "TMPDIR",
)
_FOR_ONE_ORIGIN = {"metrics": "--metrics", "shared_dataset": "--shared-dataset"}


def mount_options() -> list[click.Parameter]:
    """Those that `run` takes too, and from the same environment variables."""
    options = [
        copy.copy(option)
        for option in mount.params
        if isinstance(option, click.Option) and option.name not in ("foreground", "as_json")
    ]
    for option in options:
        option.hidden = True
        option.envvar = option.envvar or "CACHEFS_" + option.opts[0][2:].replace("-", "_").upper()
    return list(options)


@contextlib.contextmanager
def cached(origins: tuple[str, ...], settings: dict[str, Any], quiet: bool) -> Iterator[None]:
    """Inside, this process and its children see each origin through the cache."""
    if not origins:
        _refuse_mount_options(settings)
        yield
        return
    from cachefs.daemon import job_mounts
    from cachefs.doctor import disks

    for origin in origins:
        refuse_url(origin)
    configs = _configs(list(dict.fromkeys(map(os.path.realpath, origins))), settings)
    storages = [disks.storage_of(config.origin) for config in configs]
    with job_mounts.mounted(configs, warn):
        for config, storage in zip(configs, storages, strict=True):
            with Channel(config.origin) as channel:
                status = channel.call("status")
            used, limit = format_size(status["used_bytes"]), format_size(status["limit_bytes"])
            line = (
                f"cachefs: {config.origin} is cached in {status['cache_dir']}, "
                f"which holds {used} and may grow to {limit}"
            )
            if not quiet:
                click.echo(printable(line), err=True)
            for warning in warnings_for(config, status, storage):
                warn(warning)
        yield


def _refuse_mount_options(settings: dict[str, Any]) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        given = context.get_parameter_source(option.name or "") is ParameterSource.COMMANDLINE
        if given and option.name in settings:
            raise UsageError(f"{option.opts[0]} is an option of a mount; add --origin DIR")


def _configs(origins: list[str], settings: dict[str, Any]) -> list[MountConfig]:
    for origin in origins:
        try:
            os.close(os.open(origin, os.O_RDONLY | os.O_DIRECTORY))
        except OSError as error:
            raise CachefsError(
                f"cannot open the origin {origin} ({error.strerror}); "
                "name the folder with your data"
            ) from None
    for inner, outer in itertools.permutations(origins, 2):
        if below(inner, outer):
            raise UsageError(f"{inner} lies inside {outer}; give only one of them as --origin")
    for name, flag in _FOR_ONE_ORIGIN.items():
        if settings[name] and len(origins) > 1:
            raise UsageError(f"{flag} cannot serve several origins; drop it, or give one --origin")
    configs = []
    for origin in origins:
        cache_dir = os.path.realpath(_cache_dir(origin, settings["cache_dir"], len(origins) > 1))
        own: dict[str, Any] = {"origin": origin, "mountpoint": origin, "cache_dir": cache_dir}
        own["extra_caches"] = tuple(
            (_cache_dir(origin, folder, len(origins) > 1), size)
            for folder, size in settings["extra_caches"]
        )
        configs.append(build_config(**{**settings, **own}))
    return configs


def _cache_dir(origin: str, given: str | None, several: bool) -> str:
    from cachefs.config import default_cache_dir
    from cachefs.daemon.job_mounts import running_cache
    from cachefs.store.label import FILE_NAME

    default = default_cache_dir(origin)
    name = os.path.basename(default)
    if given is None:
        scratch = _scratch_folder()
        in_scratch = scratch and os.path.join(scratch, f"cachefs-{os.geteuid()}-{name}")
        return running_cache(origin) or in_scratch or default
    is_a_cache = os.path.exists(os.path.join(given, FILE_NAME))
    holds_caches = glob.glob(os.path.join(glob.escape(given), "*", FILE_NAME))
    return os.path.join(given, name) if (several or holds_caches) and not is_a_cache else given


def _scratch_folder() -> str | None:
    """Not one on the network, nor one in RAM, which would count against the job's memory."""
    from cachefs.daemon.job_mounts import JOB_VARIABLES
    from cachefs.doctor import disks

    scheduled = any(map(os.environ.get, JOB_VARIABLES))
    for variable in _SCRATCH_VARIABLES:
        folder = os.environ.get(variable, "") if scheduled or variable != "TMPDIR" else ""
        usable = os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)
        if usable and disks.storage_of(folder).kind not in ("network", "fuse", "memory"):
            return folder
    return None
