"""Installs the files of systemd/, pointed at this installation's `cachefs` program.

`systemd` in this package is a link to that folder, which a wheel holds as plain files. Nothing is
enabled or started, and no instance's settings are touched.
"""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

from cachefs.errors import CachefsError

UNIT = "cachefs@.service"
HELPER = "mount.fuse.cachefs"
HELPER_ALIAS = "mount.cachefs"

_SOURCES = Path(__file__).parent / "systemd"
_STOCK_PROGRAM = "/usr/local/bin/cachefs"  # as the sources name it


def find_program() -> str:
    """The `cachefs` that is running, by a path that works without PATH or an activated venv."""
    folders = (os.path.dirname(sys.argv[0]), sysconfig.get_path("scripts"), *os.get_exec_path())
    program = shutil.which("cachefs", path=os.pathsep.join(filter(None, folders)))
    if not program:
        raise CachefsError("cannot find the `cachefs` program; install the package with pip first")
    program = os.path.abspath(program)
    if re.search(r"""["'\\$]""", program) or not program.isprintable():
        raise CachefsError(f"systemd cannot run {program}; install cachefs under a plainer path")
    return program


def install_for_system(root: Path, program: str) -> list[Path]:
    script = (_SOURCES / HELPER).read_text().replace(_STOCK_PROGRAM, shlex.quote(program))
    helpers = [root / "sbin" / name for name in (HELPER, HELPER_ALIAS)]
    return _install_unit("system", root / "etc", program) + [
        _write(helper, script, 0o755) for helper in helpers
    ]


def install_for_user(root: Path, program: str) -> list[Path]:
    home = os.environ.get("XDG_CONFIG_HOME", "")
    if not os.path.isabs(home):
        home = os.path.expanduser("~/.config")
    return _install_unit("user", root / home.lstrip("/"), program)


def _install_unit(manager: str, config_home: Path, program: str) -> list[Path]:
    quoted = f'"{program}"'.replace("%", "%%")
    unit = (_SOURCES / manager / UNIT).read_text().replace(_STOCK_PROGRAM, quoted)
    example = (_SOURCES / "example.conf").read_text()
    return [
        _write(config_home / "systemd" / manager / UNIT, unit, 0o644),
        # A copy inherits the mode, and may come to hold a password.
        _write(config_home / "cachefs" / "example.conf", example, 0o600),
    ]


def _write(path: Path, text: str, mode: int) -> Path:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # it may be a link: a masked unit points at /dev/null
        path.write_bytes(os.fsencode(text))
        path.chmod(mode)
    except OSError as error:
        raise CachefsError(
            f"cannot write {path}: {error.strerror}; "
            "run this as root, or with --user for a service of your own"
        ) from None
    return path
