"""The README's three steps, on NFS."""

import os
import subprocess
import sys
from pathlib import Path

from tests.harness import COMMAND, cachefs, make_files
from tests.origins.sites import on

SCRIPT = Path(__file__).with_name("train.py")


def train(folder, *prefix):
    command = [*prefix, sys.executable, SCRIPT, "--data", folder]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.split()


@on("nfs3", "nfs4", heavy=["like-nfs"], engines=["direct"], own=True)
def test_a_shuffling_script_gives_the_origins_results(site):
    files = make_files(site.origin, 64, 64 * 200)
    for name in files:
        os.utime(site.origin / name, (1e9, 1e9))
    (site.origin / "index.txt").write_text("".join(f"{name}\n" for name in files))
    expected = train(site.origin)
    assert len(set(expected)) == 2 * len(files) // 8 + 1

    cachefs("warm", site.origin / "index.txt", "--strict")
    with site.fetching_at_most(0):
        assert train(site.fast) == expected
        assert train(site.fast, *COMMAND, "run", "--") == expected
    assert site.mount.status()["opens"] >= 4 * len(files)
