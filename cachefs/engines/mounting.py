"""What both engines need in order to mount and unmount, as root or through fusermount3."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import subprocess

from cachefs import linux
from cachefs.channel import list_mounts
from cachefs.config import MountConfig
from cachefs.errors import CachefsError

DEVICE = "/dev/fuse"


def needs_no_helper() -> bool:
    """Root mounts by itself, and so does a job's daemon in its user namespace."""
    return os.geteuid() == 0 or linux.may_mount()


def require_fuse(config: MountConfig) -> None:
    try:
        os.close(os.open(DEVICE, os.O_RDWR))
    except PermissionError:
        raise CachefsError(
            f"no permission to open {DEVICE}; have it set to mode 666, or in a container "
            f"add --device {DEVICE}"
        ) from None
    except OSError as error:
        raise CachefsError(
            f"cannot open {DEVICE} ({error.strerror}); run `modprobe fuse`, or in a container "
            f"add --device {DEVICE}"
        ) from None
    if not needs_no_helper():
        fusermount()
        if config.engine == "fusepy" and not shutil.which("fusermount"):
            raise CachefsError(
                "libfuse 2 needs fusermount, which is missing; install fuse3, or drop --engine"
            )


def fusermount() -> str:
    path = shutil.which("fusermount3") or shutil.which("fusermount")
    if path is None:
        raise CachefsError("fusermount3 is missing, and only root can do without; install fuse3")
    return path


def mount_options(config: MountConfig) -> list[str]:
    """With one user, the origin itself judges each access. With more, the kernel must as well."""
    shared = ["allow_other", "default_permissions"] if config.allow_other else []
    return shared + (["ro"] if config.read_only else [])


def mount_refused(config: MountConfig, cause: str) -> CachefsError:
    cause = " ".join(cause.split())
    if "user_allow_other" in cause:
        return CachefsError(
            "--allow-other needs the line user_allow_other in /etc/fuse.conf; add it"
        )
    if os.geteuid() == 0:
        remedy = "a container needs --cap-add SYS_ADMIN"
    elif os.strerror(errno.EPERM) in cause:  # fusermount3 was not let become root
        remedy = "mount outside the container or sandbox"
    else:
        remedy = "check that you own it"
    return CachefsError(f"cannot mount at {config.mountpoint} ({cause}); {remedy}")


def detach(mountpoint: str, lazy: bool, abort: bool = False) -> None:
    """Raises OSError, with EBUSY if the mount is in use. `abort` also fails what waits on it."""
    if needs_no_helper():
        flags = (linux.MNT_DETACH if lazy else 0) | (linux.MNT_FORCE if abort else 0)
        linux.unmount(os.fsencode(mountpoint), flags)
        return
    if abort:
        _abort(mountpoint)
    command = [fusermount(), "-uz" if lazy else "-u", "--", mountpoint]
    result = subprocess.run(
        command, capture_output=True, text=True, errors="replace", env={**os.environ, "LC_ALL": "C"}
    )
    if result.returncode:
        busy = "busy" in result.stderr
        raise OSError(errno.EBUSY if busy else errno.EPERM, " ".join(result.stderr.split()))


def _abort(mountpoint: str) -> None:
    """The way that is open to a mount's owner, wherever fusectl is mounted."""
    for mount in list_mounts():
        if mount.mountpoint == mountpoint:
            switch = f"/sys/fs/fuse/connections/{mount.connection}/abort"
            with contextlib.suppress(OSError), open(switch, "wb", 0) as file:
                file.write(b"1")
