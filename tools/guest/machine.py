"""Boots one guest, which runs a shell script and powers off."""

from __future__ import annotations

import lzma
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

_HERE = Path(__file__).parent
_BOOT_MODULES = "virtio_pci", "9pnet_virtio", "9p", "overlay"
# At random addresses, each new process would have all its code translated anew.
_KERNEL_OPTIONS = (
    "console=ttyS0 quiet panic=-1 norandmaps mitigations=off init_on_alloc=0 "
    "transparent_hugepage=never cryptomgr.notests"
)
_DISK_BYTES = 8 << 30  # sparse


def run(kernel: Path, servers: Path, job: Path, limit_s: float) -> bool:
    """Runs `job`/job.sh, with `job` writable at /job. Returns whether it ended in time."""
    shutil.copy(_HERE / "serve.sh", job)
    (image,) = kernel.glob("boot/vmlinuz-*")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        command = [
            *("qemu-system-x86_64", "-nodefaults", "-no-reboot", "-display", "none"),
            *("-accel", "tcg", "-cpu", "Nehalem", "-m", "4G"),
            # The guest's clock counts instructions, so that a busy host fails no timed promise.
            *("-icount", "shift=0"),
            *("-kernel", str(image), "-initrd", str(_initramfs(kernel, servers, scratch))),
            *("-append", _KERNEL_OPTIONS),
            *("-serial", f"file:{job}/console.log", "-pidfile", f"{job}/qemu.pid"),
            *_share("host", Path("/"), ",readonly=on"),
            *_share("servers", servers, ",readonly=on"),
            *_share("job", job),
            *_disk(scratch / "scratch", "mkfs.ext4"),
            *_disk(scratch / "ext4", "mkfs.ext4"),
            *_disk(scratch / "btrfs", None),
        ]
        try:
            subprocess.run(command, check=True, timeout=limit_s, capture_output=True, text=True)
        except subprocess.TimeoutExpired:
            return False
    return True


def _share(tag: str, folder: Path, options: str = "") -> list[str]:
    settings = f"local,path={folder},mount_tag={tag},security_model=none,multidevs=remap"
    return ["-virtfs", settings + options]


def _disk(image: Path, mkfs: str | None) -> list[str]:
    with image.open("wb") as file:
        file.truncate(_DISK_BYTES)
    if mkfs:
        subprocess.run([mkfs, "-q", "-O", "^has_journal", image], check=True)
    return ["-drive", f"file={image},format=raw,if=virtio,cache=unsafe"]


def _initramfs(kernel: Path, servers: Path, scratch: Path) -> Path:
    root, busybox = scratch / "initramfs", servers / "bin/busybox"
    for name in "modules", "servers":
        (root / name).mkdir(parents=True)
    shutil.copy(busybox, root)
    Path(shutil.copy(_HERE / "boot.sh", root / "init")).chmod(0o755)
    (root / "settings").write_text(f"KERNEL={shlex.quote(str(kernel))}\n")
    for number, module in enumerate(_boot_modules(kernel)):
        code = module.read_bytes()
        code = lzma.decompress(code) if module.suffix == ".xz" else code
        (root / f"modules/{number:02}.ko").write_bytes(code)
    pack = '"$0" find . | "$0" cpio -o -H newc -F ../initramfs.cpio'
    subprocess.run(["sh", "-c", pack, busybox], cwd=root, check=True, capture_output=True)
    return scratch / "initramfs.cpio"


def _boot_modules(kernel: Path) -> list[Path]:
    """In the order in which they must be loaded."""
    (modules,) = (kernel / "lib/modules").iterdir()
    command = ["modprobe", "-d", str(kernel), "-S", modules.name, "--show-depends", "-a"]
    steps = subprocess.check_output([*command, *_BOOT_MODULES], text=True).splitlines()
    files = (step.removeprefix("insmod ").strip() for step in steps if step.startswith("insmod"))
    return [Path(file) for file in dict.fromkeys(files)]
