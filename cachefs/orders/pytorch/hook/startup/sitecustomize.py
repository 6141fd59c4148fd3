"""Runs as an interpreter starts, and has the hook patch PyTorch's loader once that is imported.

It gets there in one of two ways. `cachefs run` puts this folder on PYTHONPATH; the module then
takes the folder off `sys.path` and runs the `sitecustomize` that it shadowed, so the script finds
the interpreter as it would have been. `cachefs hook install` copies it into an environment under
another name, with a `start` function at its end. A copy outlives upgrades of cachefs, so the names
that `_patch` uses in the hook must stay.

Every program pays for what is done here: it imports only what an interpreter has loaded already,
and its annotations are strings for that reason.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

_PACKAGE = "_cachefs_hooks"
_TARGET = "torch.utils.data.dataloader"


def is_switched_off() -> bool:
    return os.environ.get("CACHEFS_HOOK", "").lower() in ("0", "false", "no", "off")


def start_installed(folder: str, python: str) -> None:
    """`folder` is the hook's package, and `python` the interpreter that runs cachefs."""
    if not is_switched_off():
        _on_import(lambda dataloader: _patch_once_mounted(dataloader, folder, python))


def _start_under_run() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]

    def patch(dataloader: "Any") -> None:
        try:
            _patch(dataloader, os.path.dirname(here), "")
        except Exception as error:
            sys.stderr.write(
                f"cachefs: this PyTorch cannot be watched, and is left alone: {error!r}\n"
            )

    _on_import(patch)
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
        sys.modules[__name__] = this  # the import in progress expects to find one


def _on_import(patch: "Callable[[Any], None]") -> None:
    """The last call wins, so `run` takes the place of an installed hook."""
    sys.meta_path[:] = [each for each in sys.meta_path if not hasattr(each, "cachefs_patch")]
    if _TARGET in sys.modules:
        patch(sys.modules[_TARGET])
    else:
        sys.meta_path.insert(0, _PatchOnImport(patch))


class _PatchOnImport:
    """An import finder that lets the usual ones find the target, then patches it once loaded."""

    def __init__(self, patch: "Callable[[Any], None]") -> None:
        self.cachefs_patch = patch

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != _TARGET:
            return None
        import importlib.util

        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        loader = getattr(spec, "loader", None)
        if not hasattr(loader, "exec_module") or not hasattr(loader, "__dict__"):
            return spec

        def exec_module(module: "Any") -> None:
            del spec.loader.exec_module
            spec.loader.exec_module(module)
            self.cachefs_patch(module)

        spec.loader.exec_module = exec_module
        return spec


def _patch(dataloader: "Any", folder: str, python: str) -> None:
    import importlib.util

    if _PACKAGE not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(_PACKAGE, folder + "/__init__.py")
        package = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(package)
        sys.modules[_PACKAGE] = package
        package.install(dataloader, python)


def _patch_once_mounted(dataloader: "Any", folder: str, python: str) -> None:
    """Never fails and says nothing: cachefs may be gone, and the script is not its business."""
    import contextlib
    import functools

    def patch_if_mounted() -> None:
        with contextlib.suppress(Exception), open("/proc/self/mountinfo", "rb") as table:
            if b" - fuse.cachefs " in table.read():
                _patch(dataloader, folder, python)

    patch_if_mounted()
    if _PACKAGE in sys.modules or not os.path.isdir(folder):
        return
    with contextlib.suppress(AttributeError):
        original = dataloader.DataLoader.__iter__

        # A notebook imports first and mounts later, so each epoch's start looks again.
        @functools.wraps(original)
        def look_again(loader: "Any") -> "Any":
            if _PACKAGE not in sys.modules:
                patch_if_mounted()
            return original(loader)

        dataloader.DataLoader.__iter__ = look_again


if __name__ == "sitecustomize":
    _start_under_run()
