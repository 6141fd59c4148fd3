"""A private mount namespace in which a test may cover system folders and leave no trace."""

import contextlib
import re
import subprocess
from pathlib import Path

from tests.cli.command import TIMEOUT_S


class Namespace:
    def __init__(self, pid):
        self.entry = ["nsenter", f"--target={pid}", "--mount", "--net"]
        self._pid = pid

    def attempt(self, *command):
        arguments = [*self.entry, *map(str, command)]
        return subprocess.run(arguments, capture_output=True, text=True, timeout=TIMEOUT_S)

    def run(self, *command):
        result = self.attempt(*command)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def cover(self, *folders):
        for folder in folders:
            self.run("mount", "--no-mtab", "-t", "tmpfs", "tmpfs", folder)

    def detach_fuse_mounts(self):
        table = Path(f"/proc/{self._pid}/mountinfo").read_text(errors="surrogateescape")
        for field in reversed(re.findall(r"(?m)^(?:\S+ ){4}(\S+) .* - fuse[. ]", table)):
            path = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
            self.attempt("umount", "--lazy", "--no-canonicalize", "--no-mtab", "-i", path)


@contextlib.contextmanager
def namespace(inside=None):
    """A machine of its own without a network or, `inside` one, a container on that machine."""
    outer = inside.entry if inside else []
    propagation = "slave" if inside else "private"
    unshare = ["unshare", "--mount", "--net", f"--propagation={propagation}"]
    command = [*outer, *unshare, "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline(), "cannot make a namespace"
        made = Namespace(holder.pid)
        if not inside:
            made.detach_fuse_mounts()  # our copies would keep other tests' daemons from exiting
        yield made
