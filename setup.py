"""Builds the native core where that is possible. The rest is in pyproject.toml."""

import os
import runpy
import sys

from setuptools import Extension, setup

native = runpy.run_path("cachefs/native/sources.py")
paths = [f"cachefs/native/{path.name}" for path in native["sources"]()]

flags = ["-std=gnu11", "-O2", "-fvisibility=hidden"]
# A user's compiler may be newer than ours and warn of more, which must not cost them the speed.
strict = os.environ.get("CACHEFS_STRICT_BUILD") == "1"
if strict:
    flags += ["-Wall", "-Wextra", "-Wshadow", "-Wconversion", "-Wno-unused-parameter", "-Werror"]

core = Extension(
    "cachefs.native._core",
    sources=[path for path in paths if path.endswith(".c")],
    depends=[path for path in paths if path.endswith(".h")],
    define_macros=[("_GNU_SOURCE", "1"), ("SOURCE_DIGEST", f'"{native["digest"]()}"')],
    extra_compile_args=flags,
    extra_link_args=["-pthread"],
    optional=not strict,
)
setup(ext_modules=[core] if sys.platform == "linux" else [])
