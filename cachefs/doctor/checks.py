"""Is this machine set up to mount? Each check returns findings, and each fault has its remedy."""

from __future__ import annotations

import ctypes.util
import errno
import os
import re
import shutil
import stat
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from cachefs.doctor import disks
from cachefs.doctor.mounts import survey
from cachefs.doctor.verdict import MIN_ROOM_BYTES
from cachefs.native import loading
from cachefs.store.disk import nearest_existing, unfit_filesystem
from cachefs.units import format_size

OLDEST_KERNEL = (5, 4)
FUSE_DEVICE = "/dev/fuse"

_FUSE_CONF = Path("/etc/fuse.conf")
_TRIAL_STEP_S = 10.0
_MOUNT_PATIENCE_S = 1.0


class Finding(NamedTuple):
    topic: str
    level: Literal["ok", "note", "warn", "fail"]
    text: str
    remedy: str = ""


def check_fuse() -> list[Finding]:
    findings = [check_kernel(os.uname().release), check_device(FUSE_DEVICE)]
    if os.geteuid():
        findings.append(check_fusermount())
    if all(finding.level != "fail" for finding in findings):
        findings.append(try_a_mount())
    return [*findings, check_loop(), *_optional_parts()]


def check_kernel(release: str) -> Finding:
    if tuple(map(int, re.findall(r"\d+", release)[:2])) >= OLDEST_KERNEL:
        return Finding("kernel", "ok", f"Linux {release}")
    oldest = ".".join(map(str, OLDEST_KERNEL))
    remedy = "upgrade it, or mount with --engine fusepy"
    return Finding("kernel", "warn", f"Linux {release} is older than {oldest}", remedy)


def check_device(device: str) -> Finding:
    try:
        os.close(os.open(device, os.O_RDWR))
    except OSError as error:
        in_container = f"start a container with --device {device} --cap-add SYS_ADMIN"
        remedy = f"run `sudo modprobe fuse`; {in_container}"
        if isinstance(error, PermissionError):
            remedy = f"run `sudo chmod 666 {device}`" if os.geteuid() else in_container
        return Finding("FUSE", "fail", f"cannot open {device}: {error.strerror}", remedy)
    return Finding("FUSE", "ok", f"{device} can be opened")


def check_fusermount() -> Finding:
    program = shutil.which("fusermount3")
    if not program:
        remedy = "run `sudo apt install fuse3`"
        return Finding(
            "FUSE", "fail", "fusermount3 is missing, and only root can do without", remedy
        )
    status = os.stat(program)
    if status.st_uid or not status.st_mode & stat.S_ISUID:
        remedy = "put the system's own, from the package fuse3, first on PATH"
        return Finding("FUSE", "warn", f"{program} is not setuid root", remedy)
    return Finding("FUSE", "ok", f"{program} can mount for you")


def try_a_mount() -> Finding:
    """Only mounting shows what seccomp, AppArmor or a missing capability would refuse."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("CACHEFS_")}
    environment.pop("NOTIFY_SOCKET", None)

    def cachefs(*arguments: str) -> None:
        subprocess.run(
            [sys.executable, "-m", "cachefs", *arguments],
            env=environment,
            capture_output=True,
            check=True,
            timeout=_TRIAL_STEP_S,
        )

    with tempfile.TemporaryDirectory(prefix="cachefs-doctor-", ignore_cleanup_errors=True) as top:
        origin, mount, cache = (os.path.join(top, name) for name in ("origin", "mount", "cache"))
        os.mkdir(origin)
        Path(origin, "file").write_bytes(b"content")
        try:
            cachefs("mount", origin, mount, "--cache-dir", cache, "--servers", "1", "--min-free=0")
            try:
                Path(mount, "file").read_bytes()
            finally:
                cachefs("unmount", mount)
        except subprocess.CalledProcessError as error:
            message = os.fsdecode(error.stderr).strip().rpartition("\n")[2]
            cause, _, remedy = message.removeprefix("cachefs: ").partition("; ")
            if os.strerror(errno.EPERM) in cause:  # the folder is ours, so a sandbox is refusing
                remedy = "mount outside this container or sandbox, and bind the mount into it"
            return Finding("FUSE", "fail", f"a trial mount failed: {cause}", remedy)
        except (OSError, subprocess.TimeoutExpired) as error:
            cause = error.strerror or "" if isinstance(error, OSError) else "it took too long"
            remedy = "run `cachefs mount --foreground` to see the daemon's log"
            return Finding("FUSE", "fail", f"a trial mount failed: {cause}", remedy)
    return Finding("FUSE", "ok", "a trial mount worked")


def check_loop() -> Finding:
    if obstacle := loading.obstacle():
        cause, _, remedy = obstacle.partition("; ")
        return Finding("speed", "warn", f"the slower Python loop would serve: {cause}", remedy)
    return Finding("speed", "ok", "the native loop would serve cached files")


def _optional_parts() -> Iterator[Finding]:
    if not ctypes.util.find_library("fuse"):
        text = "libfuse 2 is missing; only --engine fusepy needs it"
        yield Finding("FUSE", "note", text, "for that, install libfuse2 (or libfuse2t64)")
    if os.geteuid() and not _users_may_allow_others():
        text = "--allow-other, which Docker needs, is reserved for root"
        yield Finding("FUSE", "note", text, f"for that, add user_allow_other to {_FUSE_CONF}")


def _users_may_allow_others() -> bool:
    try:
        return bool(re.search(rb"(?m)^\s*user_allow_other\s*$", _FUSE_CONF.read_bytes()))
    except OSError:
        return False


def check_mounts() -> Iterator[Finding]:
    for status in survey(_MOUNT_PATIENCE_S):
        for trouble in [status["error"]] if "error" in status else status["warnings"]:
            cause, _, remedy = trouble.partition("; ")
            where = "" if "error" in status else f"{status['mountpoint']}: "
            yield Finding("mounts", "warn", where + cause, remedy)


def check_cache_disk(cache_dir: str, room_bytes: int) -> Finding:
    folder, elsewhere = nearest_existing(cache_dir), "point --cache-dir at a local SSD"
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        text = f"cannot write in {folder}: {error.strerror}"
        return Finding("cache", "fail", text, "point --cache-dir at a folder of yours on an SSD")
    storage = disks.storage_of(folder)
    text = f"{cache_dir} is on {storage}, with room for {format_size(room_bytes)}"
    if storage.kind == "network" or unfit_filesystem(folder):
        return Finding("cache", "fail", text, elsewhere)
    if storage.slow:
        return Finding("cache", "warn", text, elsewhere)
    if room_bytes < MIN_ROOM_BYTES:
        return Finding("cache", "warn", text, "free some space, lower --min-free or raise --size")
    if storage.kind == "memory":
        return Finding("cache", "warn", text, f"it would take the job's memory; {elsewhere}")
    return Finding("cache", "ok", text)
