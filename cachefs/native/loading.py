"""Loads the native core and the libraries that it calls, or says what stands in the way."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import os
from pathlib import Path

from cachefs.native import sources

_INSTALL_AGAIN = "install cachefs again, with pip's --force-reinstall --no-cache-dir"

# The Python packages carry the real libraries, or link to them. The system's copy comes second.
_LIBRARIES = (
    ("xxhash", "libxxhash.so.0", "libxxhash0", ("XXH32", "XXH3_64bits_withSeed")),
    (
        "zstandard",
        "libzstd.so.1",
        "libzstd1",
        ("ZSTD_createDCtx", "ZSTD_freeDCtx", "ZSTD_decompressDCtx"),
    ),
)


class _MissingLibraryError(Exception):
    pass


@functools.cache
def obstacle() -> str | None:
    """Why the Python loop must run, and after a semicolon the remedy. None if it need not."""
    if os.environ.get("CACHEFS_NATIVE") == "0":
        return "CACHEFS_NATIVE=0 is set; unset it"
    try:
        from cachefs.native import _core

        if sources.digest() != _core.SOURCE_DIGEST:
            return f"the native one was built from other sources; {_INSTALL_AGAIN}"
        functions()
    except ImportError:
        return (
            "the native one was not built; get a C compiler and Python's headers "
            f"(apt install gcc libc6-dev python3-dev), and {_INSTALL_AGAIN}"
        )
    except _MissingLibraryError as error:
        return str(error)
    return None


@functools.cache
def functions() -> dict[str, int]:
    """The addresses of the library functions that the core calls."""
    found: dict[str, int] = {}
    for library in _LIBRARIES:
        found |= _find(*library)
    return found


def _find(package: str, soname: str, debian: str, names: tuple[str, ...]) -> dict[str, int]:
    spec = importlib.util.find_spec(package)
    carried = sorted(Path(spec.origin).parent.glob("*.so")) if spec and spec.origin else []
    for path in [*map(str, carried), soname]:
        with contextlib.suppress(OSError, AttributeError):
            library = ctypes.CDLL(path)
            return {name: _address(library, name) for name in names}
    raise _MissingLibraryError(f"the native one needs {soname}; get it (apt install {debian})")


def _address(library: ctypes.CDLL, name: str) -> int:
    # On x86, xxHash may have a variant that picks the widest vectors that the CPU has.
    function = getattr(library, f"{name}_dispatch", None) or getattr(library, name)
    return ctypes.cast(function, ctypes.c_void_p).value or 0
