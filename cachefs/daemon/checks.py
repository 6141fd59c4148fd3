"""Everything that can be refused before anything is mounted or started."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import signal
import sys
import time
from typing import Any, NamedTuple

import cachefs
from cachefs import linux
from cachefs.channel import below, list_mounts
from cachefs.config import MountConfig
from cachefs.daemon.unmount import is_dead, unmount
from cachefs.engines.mounting import require_fuse
from cachefs.errors import CachefsError
from cachefs.origin.root import is_empty
from cachefs.redis_tier.admission import admit_shared
from cachefs.service.logs import LOG_NAME
from cachefs.store import folder, label, metadata, snapshot
from cachefs.store.disk import unfit_filesystem
from cachefs.store.label import Label
from cachefs.store.segments import SEGMENT_NAME

_LOCK_PATIENCE_S = 2.0  # a daemon that was just killed takes a moment to let go
_LABEL_PATIENCE_S = 10  # damage can make LMDB loop


class Prepared(NamedTuple):
    config: MountConfig  # with real, absolute paths
    label: Label
    origin_fd: int
    made_mountpoint: bool


def prepare(config: MountConfig) -> Prepared:
    require_fuse(config)
    origin, mountpoint = os.path.realpath(config.origin), os.path.realpath(config.mountpoint)
    config = dataclasses.replace(config, origin=origin, mountpoint=mountpoint)
    config = dataclasses.replace(config, cache_dir=os.path.realpath(config.cache_path))
    extras = tuple((os.path.realpath(path), size) for path, size in config.extra_caches)
    config = dataclasses.replace(config, extra_caches=extras)
    dead = is_dead(mountpoint)
    if dead and origin == mountpoint:
        unmount(mountpoint, lazy=True)
    origin_fd, root = _open_origin(origin)
    _check_layout(config)
    if not dead:
        _check_mountpoint(config)
    config = admit_shared(config, origin_fd)
    found = _label(config, origin_fd, root)
    for path, _ in extras:
        _check_extra(path, origin)
    for path in config.content_folders:
        _claim_cache(path, _option_for(path, config))
    if dead and origin != mountpoint:  # last, so that a refusal leaves jobs no empty folder
        unmount(mountpoint, lazy=True)
    made = not os.path.isdir(mountpoint)
    try:
        os.makedirs(mountpoint, exist_ok=True)
    except OSError as error:
        raise CachefsError(
            f"cannot create {mountpoint} ({error.strerror}); create it, or choose another"
        ) from None
    return Prepared(config, found, origin_fd, made)


def _open_origin(origin: str) -> tuple[int, str]:
    """Its descriptor, and what the label knows it by."""
    try:
        fd = os.open(origin, os.O_RDONLY | os.O_DIRECTORY)
        return fd, f"{linux.filesystem_magic(fd):x}:{os.fstat(fd).st_ino}"
    except OSError as error:
        raise CachefsError(
            f"cannot open the origin {origin} ({error.strerror}); name the folder with your data"
        ) from None


def _check_layout(config: MountConfig) -> None:
    origin, mountpoint, folders = config.origin, config.mountpoint, config.content_folders
    nested = below(origin, mountpoint) or below(mountpoint, origin)
    if nested:
        raise CachefsError(
            f"{origin} and {mountpoint} lie one inside the other; "
            "mount beside the origin, or on the origin itself"
        )
    for place, cache in enumerate(folders):
        for other in (origin, mountpoint, *folders[:place]):
            if below(cache, other) is not None or below(other, cache) is not None:
                option = "an --extra-cache" if place else "a --cache-dir"
                raise CachefsError(
                    f"the cache folder {cache} overlaps {other}; choose {option} outside it"
                )
    for code in (sys.executable, sys.prefix, cachefs.__file__):
        if below(os.path.realpath(code), mountpoint) is not None:
            raise CachefsError(
                f"cachefs itself runs from under {mountpoint}, and would wait for its own mount; "
                "install it elsewhere"
            )


def _check_mountpoint(config: MountConfig) -> None:
    mountpoint = config.mountpoint
    for mount in list_mounts():
        if mount.mountpoint == mountpoint:
            raise CachefsError(
                f"{mountpoint} already shows {mount.origin}; run `cachefs unmount` on it first"
            )
    try:
        occupied = mountpoint != config.origin and bool(os.listdir(mountpoint))
    except FileNotFoundError:
        return
    except OSError as error:
        raise CachefsError(
            f"cannot mount at {mountpoint} ({error.strerror}); name an empty folder"
        ) from None
    if occupied:
        raise CachefsError(
            f"{mountpoint} is not empty, and the mount would hide it; name an empty folder, "
            "and give your SSD as --cache-dir"
        )


def _option_for(cache: str, config: MountConfig) -> str:
    return "--cache-dir" if cache == config.cache_path else "--extra-cache"


def _check_extra(path: str, origin: str) -> None:
    """What it holds, unless this cache knows it, will be deleted."""
    found = label.read_label(path)
    if found and found.origin != origin:
        raise CachefsError(
            f"{path} is the cache of {found.origin}; choose another --extra-cache, or delete it"
        )
    if os.path.exists(os.path.join(path, metadata.FILE_NAME)):
        raise CachefsError(
            f"{path} holds a whole cache; give it as --cache-dir, or choose another --extra-cache"
        )


def _claim_cache(cache: str, option: str) -> None:
    deadline = time.monotonic() + _LOCK_PATIENCE_S
    try:
        _check_cache(cache, option)
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                return folder.claim(cache)
            time.sleep(0.02)
        folder.claim(cache)
    except BlockingIOError:
        raise CachefsError(
            f"another mount uses the cache in {cache}; unmount it, or choose another {option}"
        ) from None
    except OSError as error:
        if error.errno not in folder.DISK_TROUBLE:  # which costs speed only
            raise CachefsError(
                f"cannot use {cache} for the cache ({error.strerror}); choose another {option}"
            ) from None


def _check_cache(cache: str, option: str) -> None:
    if kind := unfit_filesystem(cache):
        raise CachefsError(f"the cache folder {cache} is on {kind}; give a local SSD as {option}")
    names = folder.contents(cache) if os.path.exists(cache) else set()
    # Anybody's folder may hold a file named like the log, and claiming it would lock others out.
    if not (any(map(_is_stored, names)) or all(name.startswith(LOG_NAME) for name in names)):
        raise CachefsError(f"{cache} holds other files; give an empty or new folder as {option}")


def _is_stored(name: str) -> bool:
    own = name.startswith((label.FILE_NAME, metadata.FILE_NAME))
    return own or bool(SEGMENT_NAME.fullmatch(name))


def _label(config: MountConfig, origin_fd: int, root: str) -> Label:
    cache = config.cache_path
    stored = label.read_label(cache) or _label_in_metadata(cache)
    if stored is None:
        return Label(config.origin, root, config.block_bytes, config.follow_symlinks)
    if stored.origin != config.origin:
        raise CachefsError(
            f"{cache} is the cache of {stored.origin}; choose another --cache-dir, or delete it"
        )
    if stored.root != root and is_empty(origin_fd):
        raise CachefsError(
            f"{config.origin} is empty, and not the folder that was cached: is its share mounted? "
            f"Mount that first, or delete {cache} to start afresh"
        )
    return Label(config.origin, root, stored.block_bytes, config.follow_symlinks)


def _label_in_metadata(cache: str) -> Label | None:
    """Read the label's copy in a process of its own, since a damaged file can crash LMDB."""
    if not os.path.exists(os.path.join(cache, metadata.FILE_NAME)):
        return None
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            signal.alarm(_LABEL_PATIENCE_S)
            manifest: Any = snapshot.read_manifest(metadata.Metadata(cache, lambda inside: None))
            os.write(writing, json.dumps(manifest["label"]).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read()
    os.waitpid(pid, 0)
    if not answer:
        return None
    label.refuse_newer(json.loads(answer), cache)
    return Label(**json.loads(answer))
