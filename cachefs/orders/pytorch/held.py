"""The files that a process keeps open or mapped, which it reads without any open to be seen."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from pathlib import Path

_LIBRARY = re.compile(rb"\.so(\.[\d.]+)?$")  # an environment may live on the mount too


def held_files(pid: int) -> list[bytes]:
    """Those that it does not write to. Empty if the process is gone. Enters no mount."""
    paths = []
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/maps").read_bytes().splitlines():
            paths += line.split(None, 5)[5:]
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if not link.lstat().st_mode & stat.S_IWUSR:
                    paths.append(os.readlink(bytes(link)))
    return [path for path in dict.fromkeys(paths) if path[:1] == b"/" and not _LIBRARY.search(path)]
