"""Debian packages, unpacked into folders and not installed, so that no server starts here."""

from __future__ import annotations

import re
import shutil
import subprocess
from pathlib import Path

KERNELS = {"5.10": "bullseye", "6.1": "bookworm", "6.12": "trixie"}
SERVERS = "autofs btrfs-progs busybox-static cifs-utils nfs-kernel-server rpcbind samba"
_MIRROR = "http://deb.debian.org/debian"
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def kernel(version: str, store: Path) -> Path:
    """A folder with `boot/vmlinuz-*` and `lib/modules`."""
    folder, state = store / f"linux-{version}", store / "apt"
    if folder.exists():
        return folder
    options = _download_folder(state)
    (state / "lists/partial").mkdir(parents=True)
    (state / "status").touch()
    (state / "sources.list").write_text(
        f"deb [arch=amd64 signed-by={_KEYRING}] {_MIRROR} {KERNELS[version]} main\n"
    )
    options += [
        f"-oDir::Etc::SourceList={state}/sources.list",
        "-oDir::Etc::SourceParts=-",
        f"-oDir::State::Lists={state}/lists",
        f"-oDir::State::Status={state}/status",
    ]
    _output("apt-get", *options, "update")
    needs = _output("apt-cache", *options, "depends", "linux-image-amd64")
    (package,) = re.findall(r"Depends: (linux-image-\S+)", needs)
    _output("apt-get", *options, "download", package, cwd=state / "archives")
    unpacked = _unpack(state)
    (modules,) = (unpacked / "lib/modules").iterdir()
    _output("depmod", "--basedir", unpacked, modules.name)
    unpacked.rename(folder)
    shutil.rmtree(state)
    return folder


def servers(store: Path) -> Path:
    """A folder to lay over this machine's root, with what that lacks of the servers."""
    folder, state = store / "servers", store / "apt"
    if not folder.exists():
        options = "--download-only", "--reinstall", "--no-install-recommends", "--yes"
        _output("apt-get", "update")
        _output("apt-get", *_download_folder(state), "install", *options, *SERVERS.split())
        _unpack(state).rename(folder)
        shutil.rmtree(state)
    return folder


def _download_folder(state: Path) -> list[str]:
    shutil.rmtree(state, ignore_errors=True)
    (state / "archives/partial").mkdir(parents=True)
    return [f"-oDir::Cache={state}", f"-oDir::Cache::Archives={state}/archives"]


def _unpack(state: Path) -> Path:
    root = state / "root"
    for name in "bin", "sbin", "lib":  # real folders here would hide the links of a merged /usr
        (root / "usr" / name).mkdir(parents=True)
        (root / name).symlink_to(f"usr/{name}")
    for package in (state / "archives").glob("*.deb"):
        script = 'dpkg-deb --fsys-tarfile "$0" | tar -x --keep-directory-symlink'
        _output("sh", "-c", script, package, cwd=root)
    return root


def _output(*command: str | Path, cwd: Path | None = None) -> str:
    return subprocess.run(command, cwd=cwd, check=True, capture_output=True, text=True).stdout
