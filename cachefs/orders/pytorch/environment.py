"""Puts the hook into a Python environment, finds it there and takes it out.

The environment gets a copy of `hook/startup/sitecustomize.py`, and the files that make the
interpreter call it. The rest of the hook stays with cachefs, and is upgraded with it.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cachefs.errors import CachefsError
from cachefs.orders.pytorch import hook

OLDEST_PYTHON = [3, 7]

_MODULE = "_cachefs_hook"
_STARTERS = {
    "cachefs-hook.pth": f"import {_MODULE}; {_MODULE}.start()\n",
    "cachefs-hook.start": f"{_MODULE}:start\n",  # takes the other's place from Python 3.15 on
}
_ENDING = """

FOLDER, PYTHON = {!a}, {!a}


def start() -> None:
    start_installed(FOLDER, PYTHON)
"""
_ASK_TIMEOUT_S = 60.0

# Any Python can run this, so that one too old is told so.
_QUESTIONS = f"""
import sys
sys.path[:] = filter(None, sys.path)
import json, site, sysconfig
folder, folders = sysconfig.get_path("purelib"), getattr(site, "getsitepackages", list)()
module = sys.modules.get("{_MODULE}")
print("\\n" + json.dumps(dict(
    version=sys.version_info[:3],
    folder=folder if folder in folders or not folders else folders[0],
    hook=module and [module.__file__, module.FOLDER, module.PYTHON],
)))
"""
_COMPILE = "import sys; del sys.path[0]; import py_compile; py_compile.compile(sys.argv[1])"


@dataclass(frozen=True)
class Environment:
    python: str
    version: list[int]
    folder: str  # where its packages are installed
    hook_file: str | None = None  # what a new interpreter loads; may be of the environment below
    cachefs_python: str | None = None
    cachefs_is_gone: bool = False

    @property
    def state(self) -> str:
        if self.hook_file is None:
            return "absent"
        return "orphaned" if self.cachefs_is_gone else "installed"


def inspect(python: str | None) -> Environment:
    """Ask a new interpreter: what it loads is the truth, whatever files lie about."""
    path = shutil.which(python) if python else shutil.which("python") or shutil.which("python3")
    if path is None:
        raise CachefsError(
            f"{python or 'python'} is not a program; name the interpreter, "
            "as in --python .venv/bin/python"
        )
    path = os.path.abspath(path)  # not the real path, which would lead out of a virtual environment
    try:
        facts: dict[str, Any] = json.loads(_ask(path, _QUESTIONS).splitlines()[-1])
        version, folder, found = facts["version"], facts["folder"], facts["hook"]
    except (LookupError, TypeError, ValueError):
        raise CachefsError(f"{path} does not answer as Python does; check --python") from None
    if not found:
        return Environment(path, version, folder)
    file, package, cachefs_python = found
    gone = not (os.path.exists(f"{package}/__init__.py") and os.path.exists(cachefs_python))
    return Environment(path, version, folder, file, cachefs_python, gone)


def install(environment: Environment) -> Environment:
    if environment.version < OLDEST_PYTHON:
        version = ".".join(map(str, environment.version))
        raise CachefsError(f"{environment.python} is Python {version}; the hook needs 3.7 or later")
    package, folder = Path(hook.__file__).parent, Path(environment.folder)
    source = (package / "startup" / "sitecustomize.py").read_text()
    module = {f"{_MODULE}.py": source + _ENDING.format(str(package), sys.executable)}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in {**module, **_STARTERS}.items():  # interpreters may start meanwhile
            draft = folder / f".{name}.{os.getpid()}"
            try:
                draft.write_text(text)
                draft.chmod(0o644)
                draft.replace(folder / name)
            finally:
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise _unwritable(folder, error) from None
    _ask(environment.python, _COMPILE, f"{folder}/{_MODULE}.py")  # its users may be unable to
    installed = inspect(environment.python)
    if installed.hook_file is None:
        uninstall(environment)
        raise CachefsError(f"{environment.python} ignores start-up files; use `cachefs run`")
    return installed


def uninstall(environment: Environment) -> bool:
    """False if the environment held no hook of its own."""
    folder = Path(environment.folder)
    files = [folder / name for name in (*_STARTERS, f"{_MODULE}.py")]
    files = [file for file in files if file.exists()]
    try:
        for file in (*files, *folder.glob(f"__pycache__/{_MODULE}.*.pyc")):
            file.unlink(missing_ok=True)
    except OSError as error:
        raise _unwritable(folder, error) from None
    return bool(files)


def _ask(python: str, code: str, *arguments: str) -> str:
    """With -E, since PYTHONPATH and the like may differ when the script is started."""
    try:
        return subprocess.run(
            [python, "-E", "-c", code, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_ASK_TIMEOUT_S,
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _unwritable(folder: Path, error: OSError) -> CachefsError:
    return CachefsError(
        f"cannot change {folder} ({error.strerror}); do this as its owner, "
        "or use a virtual environment of your own"
    )
