"""Runs at the start of every Python under `cachefs run`, and waits for PyTorch to be imported.

It takes its folder off `sys.path` again and runs the `sitecustomize` that it shadowed, so the
script finds the interpreter as it would have been. Programs without PyTorch load nothing more.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = "_cachefs_hooks"
_TARGET = "torch.utils.data.dataloader"


def _patch(dataloader: Any) -> None:
    import importlib.util

    try:
        start = os.path.join(os.path.dirname(_HERE), "__init__.py")
        spec: Any = importlib.util.spec_from_file_location(_PACKAGE, start)
        sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[_PACKAGE])
        importlib.import_module(_PACKAGE + ".patches").install(dataloader)
    except Exception as error:
        sys.stderr.write(f"cachefs: this PyTorch cannot be watched, and is left alone: {error!r}\n")


class _PatchOnImport:
    """An import finder that lets the usual ones find the target, then patches it once loaded."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != _TARGET:
            return None
        import importlib.util

        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        loader = getattr(spec, "loader", None)
        if not hasattr(loader, "exec_module") or not hasattr(loader, "__dict__"):
            return spec

        def exec_module(module: Any) -> None:
            del spec.loader.exec_module
            spec.loader.exec_module(module)
            _patch(module)

        spec.loader.exec_module = exec_module
        return spec


def _run_shadowed() -> None:
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
        sys.modules[__name__] = this  # the import in progress expects to find one


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    if _TARGET in sys.modules:
        _patch(sys.modules[_TARGET])
    else:
        sys.meta_path.insert(0, _PatchOnImport())
    _run_shadowed()
