"""fio's own verification, and a real network filesystem as the origin."""

import json
import os
import shutil
import socket
import subprocess

import pytest

from cachefs import linux
from tests.harness import cachefs, eventually, make_files
from tests.semantics.sites import contents, noise, opened

SFTP_SERVER = "/usr/lib/openssh/sftp-server"


@pytest.mark.parametrize("io", ["psync", "mmap"])
def test_fio_verifies_random_writes(local, io):
    def fio(folder, *options):
        command = ["fio", "--name=job", f"--directory={folder}", f"--ioengine={io}", "--numjobs=2"]
        command += ["--rw=randwrite", "--bsrange=4k-64k", "--size=2m", "--verify=crc32c"]
        command += ["--verify_state_save=0", "--output-format=json", *options]
        jobs = json.loads(subprocess.check_output(command))["jobs"]
        assert [(job["error"], job["read"]["io_bytes"] > 1 << 20) for job in jobs] == [
            (0, True)
        ] * 2

    fio(local.fast)
    fio(local.data, "--verify_only")
    assert contents(local.fast) == contents(local.data)


@pytest.fixture
def sshfs(data, tmp_path):
    """`data` through sshfs, which talks to an sftp-server over a socket pair."""
    path, (ours, theirs) = tmp_path / "sshfs", socket.socketpair()
    path.mkdir()
    with ours, theirs:
        command = ["sshfs", "-f", "-o", "passive,dir_cache=no", f":{data}", path]
        processes = [
            subprocess.Popen([SFTP_SERVER], stdin=theirs, stdout=theirs),
            subprocess.Popen(command, stdin=ours, stdout=ours),
        ]
    try:
        eventually(path.is_mount)
        yield path
    finally:
        for process in processes[::-1]:
            process.terminate()
            process.wait()
        if os.path.ismount(path):
            linux.unmount(os.fsencode(path), linux.MNT_DETACH)


def test_over_sshfs(engine, data, sshfs, mount):
    files = make_files(data, 40, (0, 200_000))
    for name in files:
        os.utime(data / name, (1e9, 1e9))  # sftp has whole seconds, so a new file is not trusted
    fast = mount(sshfs, "--engine", engine)
    assert fast.warm(files)["fetched"] == 40
    fast.remount()
    assert {name: fast.read(name) for name in files} == files
    assert fast.status()["origin_bytes"] == 0
    assert os.listdir(fast / "c0") == os.listdir(sshfs / "c0")

    shutil.copytree(fast / "c0", fast / "copy")
    os.rename(fast / "copy", fast / "moved")
    shutil.rmtree(fast / "c1")
    for _ in range(30):  # sshfs leaves a hidden name for a file that is unlinked while open
        (fast / "scratch").mkdir()
        with opened(fast / "scratch/f", os.O_RDWR | os.O_CREAT):
            os.unlink(fast / "scratch/f")
        os.rmdir(fast / "scratch")
    for seed in range(3):  # all within a second, and of one size
        (fast / "tmp").write_bytes(checkpoint := noise(2 << 20, seed))
        os.replace(fast / "tmp", fast / "last.pth")
        assert fast.read("last.pth") == checkpoint
    with opened(fast / "last.pth") as fd:
        os.unlink(fast / "last.pth")
        assert os.pread(fd, 4 << 20, 0) == checkpoint
    eventually(lambda: sorted(os.listdir(data)) == ["c0", "c2", "c3", "moved"])

    for seed in range(3):
        (data / "labels").write_bytes(labels := noise(5000, seed))
        cachefs("refresh", fast.path)
        assert fast.read("labels") == labels
    eventually(lambda: contents(fast.path) == contents(sshfs))
    assert contents(data / "moved") == contents(data / "c0")
