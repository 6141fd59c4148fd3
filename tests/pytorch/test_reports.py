"""What `cachefs run` says of a real script is what happened."""

import json
import os
import sys

from tests.harness import COMMAND
from tests.pytorch.commands import SCRIPTS, call
from tests.pytorch.dataset import write_dataset

# Other tests' mounts are hidden, or `run` would try them too.
ONLY = 'findmnt -rno TARGET -t fuse.cachefs | grep -vF "$0/" | xargs -r umount -lci; exec "$@"'


def run(tmp_path, kind, *folders):
    """The notices and the report. The script gets its folders in a way that the hook cannot see."""
    script = [*COMMAND, "run", "--json", sys.executable, SCRIPTS / "readers.py", kind]
    environment = {**os.environ, "FOLDERS": ":".join(map(str, folders))}
    result = call("unshare", "--mount", "sh", "-c", ONLY, tmp_path, *script, env=environment)
    assert result.returncode == 0, result.stderr
    *notices, report = result.stderr.splitlines()
    return notices, json.loads(report)


def test_all_mounts_that_a_script_reads_are_used_and_counted(tmp_path, mount):
    one, two, unread = (mount(write_dataset(tmp_path / name)) for name in ("a", "b", "c"))
    notices, report = run(tmp_path, "pairs", one.path, two.path)
    assert notices == []
    assert report["epochs"] == 2  # a look at one batch is none
    assert report["opens"] == one.status()["opens"] + two.status()["opens"] >= 400
    assert report["planned_files"] > 200
    assert one.status()["fed_bytes"] > 0 < two.status()["fed_bytes"]
    assert unread.status()["origin_bytes"] == 0


def test_a_mapped_file_is_named_and_an_endless_loaders_epochs_are_counted(tmp_path, data, mount):
    fast = mount(write_dataset(data))
    (notice,), report = run(tmp_path, "mapped", fast.path)
    assert f"keeps {fast / 'images/0000.jpg'} open or mapped" in notice
    assert report["epochs"] == 2
    assert report["origin_bytes"] is not None


def test_symlinks_that_leave_the_mount_are_pointed_out(tmp_path, data, mount):
    (data / "images").symlink_to(write_dataset(tmp_path / "elsewhere") / "images")
    (notice,), _ = run(tmp_path, "folder", mount(data).path)
    assert "--follow-symlinks" in notice


def test_a_script_that_reads_elsewhere_is_told_no_more_than_that(tmp_path, data, mount):
    fast = mount(data)
    (notice,), report = run(tmp_path, "folder", write_dataset(tmp_path / "elsewhere"))
    assert f"not seen to open a file on {fast.path}" in notice
    assert report["opens"] is None


def test_waiting_for_names_and_listings_is_waiting_for_the_origin(data, slow, mount):
    (data / "folder").mkdir()
    fast = mount(slow.path)
    slow.set_latency(0.05)
    for ask in lambda: os.path.exists(fast / "absent"), lambda: os.listdir(fast.path):
        before_s = fast.status()["origin_wait_s"]
        ask()
        assert fast.status()["origin_wait_s"] >= before_s + 0.05
