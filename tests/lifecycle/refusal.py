"""What every refusal to mount must look like."""

import contextlib
import os
from pathlib import Path


def processes_naming(path):
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if os.fsencode(path) in Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0"):
                found.append(int(pid))
    return found


def assert_refused(result, mountpoint, cause):
    """One line with the cause and a remedy, and no process left."""
    assert (result.returncode, result.stdout) == (1, ""), result.stderr
    (line,) = result.stderr.splitlines()
    assert cause in line
    assert "; " in line or "? " in line
    assert processes_naming(mountpoint) == []
