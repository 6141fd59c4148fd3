"""The origins that these tests run on. Each shows `backing` at `path`.

A change made in `backing` comes from elsewhere, except on a local folder, where the two are one.
The kinds named `like-*` are the slow origin with a real one's quirks. NFS and Samba need the
servers that `tools/guest` starts, which names the families to run in CACHEFS_TEST_SERVERS.
"""

import contextlib
import os
import signal
import socket
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from cachefs import linux
from tests.harness import eventually
from tools.slow_origin import SlowOrigin

SFTP_SERVER = "/usr/lib/openssh/sftp-server"
EXPORTS = Path("/srv")
FUSE_CACHE_S = 0.5  # for sshfs and rclone, whose defaults would make every test wait minutes


def run(*command):
    subprocess.run(list(map(os.fspath, command)), check=True, timeout=60)


class Local:
    slow = None
    lag_s = 0.0  # how long it may hide a change, however it is asked
    tick_s = 0.02  # two changes within this time may get one timestamp

    def __init__(self, top):
        self.backing = self.path = top / "data"
        self.backing.mkdir()

    def __enter__(self):
        self.mount()
        return self

    def __exit__(self, *exception):
        self.unmount()

    def mount(self):
        pass

    def unmount(self):
        pass


class Remote(Local):
    def __init__(self, top):
        super().__init__(top)
        self.path = top / "share"
        self.path.mkdir()

    def unmount(self):
        with contextlib.suppress(OSError):
            linux.unmount(os.fsencode(self.path), linux.MNT_DETACH)


class Imitation(Remote):
    def __init__(self, top, *quirks, cache_s=0):
        super().__init__(top)
        self.slow = SlowOrigin(self.backing, self.path, 0, attr_timeout_s=cache_s, quirks=quirks)

    def __enter__(self):
        self.slow.__enter__()
        return self

    def __exit__(self, *exception):
        self.slow.__exit__()

    def mount(self):
        self.slow.remount()

    def unmount(self):
        self.slow.unmount()

    def make_subvolume(self, path):
        path.mkdir()

    @contextlib.contextmanager
    def stalled(self):
        self.slow.hold("*")
        try:
            yield
        finally:
            self.slow.heal()


class Program(Remote):
    """A FUSE program. The first of `processes` is the one that reads `backing`."""

    lag_s = 2 * FUSE_CACHE_S + 0.1  # its own cache, and then the kernel's

    def unmount(self):
        super().unmount()
        for process in self.processes:
            process.kill()
            process.wait()

    @contextlib.contextmanager
    def stalled(self):
        self.processes[0].send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.processes[0].send_signal(signal.SIGCONT)


class Sshfs(Program):
    tick_s = 1.0

    def __init__(self, top, access="rw"):
        super().__init__(top)
        self.access = access  # unless it is "ro", each read makes the kernel ask for attributes

    def mount(self):
        ours, theirs = socket.socketpair()
        timeouts = f"attr_timeout={FUSE_CACHE_S},entry_timeout={FUSE_CACHE_S}"
        options = f"passive,{self.access},dir_cache=no,{timeouts}"
        command = ["sshfs", "-f", "-o", options, f":{self.backing}", self.path]
        with ours, theirs:
            self.processes = [
                subprocess.Popen([SFTP_SERVER], stdin=theirs, stdout=theirs),
                subprocess.Popen(command, stdin=ours, stdout=ours),
            ]
        eventually(self.path.is_mount)


class Rclone(Program):
    def __init__(self, top, cache_mode="off"):
        super().__init__(top)
        self.options = [
            *("--config", "", "--quiet", "--cache-dir", top / "rclone"),
            *("--dir-cache-time", f"{FUSE_CACHE_S}s", "--attr-timeout", f"{FUSE_CACHE_S}s"),
            *("--vfs-cache-mode", cache_mode, "--vfs-write-back", "1s"),
        ]

    def mount(self):
        command = ["rclone", "mount", self.backing, self.path, *self.options]
        self.processes = [subprocess.Popen(command, stderr=subprocess.DEVNULL)]
        eventually(self.path.is_mount)


class Exported(Remote):
    """A folder of its own below one of the guest's exports."""

    def __init__(self, top, export="ext4"):
        super().__init__(top)
        self.backing = Path(tempfile.mkdtemp(dir=EXPORTS / export))
        self.backing.chmod(0o755)

    def make_subvolume(self, path):
        run("btrfs", "-q", "subvolume", "create", path)

    @contextlib.contextmanager
    def stalled(self):
        run("busybox", "ip", "link", "set", "lo", "down")
        try:
            yield
        finally:
            run("busybox", "ip", "link", "set", "lo", "up")


class Nfs(Exported):
    def __init__(self, top, version, export="ext4"):
        super().__init__(top, export)
        self.options = f"vers={version},nosharecache"
        self.share = self.backing if version == "3" else f"/{self.backing.relative_to(EXPORTS)}"

    def mount(self):
        run("mount", "-t", "nfs", "-o", self.options, f"127.0.0.1:{self.share}", self.path)


class Samba(Exported):
    lag_s = 1.1  # a lease lets the client keep a closed file for a second

    def mount(self):
        share = f"//127.0.0.1/{self.backing.relative_to(EXPORTS)}"
        run("mount", "-t", "cifs", "-o", "guest,nosharesock,mfsymlinks,nobrl", share, self.path)


KINDS = {
    "local": Local,
    "like-nfs": lambda top: Imitation(top, "name_cache", "unknown_types", cache_s=60),
    "like-btrfs": lambda top: Imitation(top, "subvolumes"),
    "like-squashed": lambda top: Imitation(top, "root_squash"),
    "like-smb": lambda top: Imitation(
        top, "leases", "ignore_case", "late_mtime", "no_ctime", "busy_files"
    ),
    "like-s3": lambda top: Imitation(top, "uploads"),
    "sshfs": Sshfs,
    "sshfs-ro": partial(Sshfs, access="ro"),
    "rclone": Rclone,
    "rclone-writes": partial(Rclone, cache_mode="writes"),
    "nfs3": partial(Nfs, version="3"),
    "nfs3-btrfs": partial(Nfs, version="3", export="btrfs"),
    "nfs3-squashed": partial(Nfs, version="3", export="squashed"),
    "nfs4": partial(Nfs, version="4.1"),
    "nfs4-btrfs": partial(Nfs, version="4.1", export="btrfs"),
    "nfs4-squashed": partial(Nfs, version="4.1", export="squashed"),
    "samba": Samba,
}
NFS = "like-nfs", "nfs3", "nfs4"
SMB = "like-smb", "samba"
SUBVOLUMES = "like-btrfs", "nfs3-btrfs", "nfs4-btrfs"
SQUASHED = "like-squashed", "nfs3-squashed", "nfs4-squashed"
SHARES = *NFS, "samba"
REMOTE = *SHARES, "sshfs", "rclone"

FAMILIES = os.environ.get("CACHEFS_TEST_SERVERS", "local,like,sshfs,rclone").split(",")


def is_available(kind):
    return kind.partition("-")[0] in FAMILIES
