"""Installed outside the checkout, from a wheel or a git URL, cachefs mounts and warms."""

import json
import os
import shutil
import subprocess
import sys
import venv

import pytest

from tools import CHECKOUT


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment = {**environment, "CACHEFS_NATIVE": "", **variables}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(source):
    """Built by way of a source archive, which must therefore be complete too."""
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    return next((source / "dist").glob("*.whl"))


def git_url(source):
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    run("git", *identity, "-c", "commit.gpgsign=false", "commit", "-m", "Test", cwd=source)
    return f"git+{source.as_uri()}"


def files_below(folder):
    paths = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {path.relative_to(folder) for path in paths if path.is_file()}


@pytest.mark.parametrize(("package", "loop"), [(wheel, "native"), (git_url, "python")])
def test_an_installed_copy_mounts_and_warms(package, loop, tmp_path):
    """Where there is no compiler, it does so with the Python loop."""
    source, environment = tmp_path / "source", tmp_path / "environment"
    ignored = shutil.ignore_patterns("__pycache__", "*.so")
    shutil.copytree(CHECKOUT / "cachefs", source / "cachefs", ignore=ignored)
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(CHECKOUT / name, source)
    expected = files_below(source / "cachefs")

    # The dependencies and pip are borrowed. Their folder's own .pth files, and with them an
    # editable cachefs, are not.
    venv.create(environment, symlinks=True)
    packages = next(environment.glob("lib/*/site-packages"))
    borrowed = [folder for folder in sys.path if folder.endswith("-packages")]
    (packages / "borrowed.pth").write_text("\n".join(borrowed))
    pip = environment / "bin/python", "-m", "pip", "install", "--no-index", "--no-compile"
    compiler = {"CC": "no-such-compiler"} if loop == "python" else {}
    run(*pip, "--no-deps", "--no-build-isolation", "-I", package(source), cwd=tmp_path, **compiler)
    assert {path for path in files_below(packages / "cachefs") if path.suffix != ".so"} == expected
    shutil.rmtree(source)

    def cachefs(*arguments):
        return run(environment / "bin/cachefs", *arguments, cwd=tmp_path)

    (tmp_path / "origin").mkdir()
    content = os.urandom(5000)
    (tmp_path / "origin/a.bin").write_bytes(content)
    (tmp_path / "index.txt").write_text("a.bin\n")
    cachefs("mount", "origin", "fast", "--cache-dir", "cache", "--min-free", "0")
    try:
        assert json.loads(cachefs("status", "fast", "--json"))["loop"] == loop
        assert ("get a C compiler" in cachefs("status", "fast")) == (loop == "python")
        cachefs("warm", "--mount", "fast", "index.txt")
        assert json.loads(cachefs("status", "fast", "--json"))["origin_bytes"] == len(content)
        assert (tmp_path / "fast/a.bin").read_bytes() == content
        assert json.loads(cachefs("status", "fast", "--json"))["origin_bytes"] == len(content)
    finally:
        cachefs("unmount", "fast")
