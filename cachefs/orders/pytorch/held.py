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
    paths = mapped_files(pid)
    with contextlib.suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if not link.lstat().st_mode & stat.S_IWUSR:
                    paths.append(os.readlink(bytes(link)))
    return _data_files(paths)


def mapped_files(pid: int) -> list[bytes]:
    try:
        lines = Path(f"/proc/{pid}/maps").read_bytes().splitlines()
    except OSError:
        return []
    return _data_files([path for line in lines for path in line.split(None, 5)[5:]])


def _data_files(paths: list[bytes]) -> list[bytes]:
    return [path for path in dict.fromkeys(paths) if path[:1] == b"/" and not _LIBRARY.search(path)]
