"""`cachefs run --origin`: a job has the cache at the origin's own path, and leaves nothing behind.

Each test has a mount namespace as its machine. Most run as root and as an ordinary user.
"""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from cachefs.channel import list_mounts
from tests.cli.namespace import namespace
from tests.faults.checks import await_exit
from tests.faults.users import ALICE, BOB, public_folder
from tests.harness import COMMAND, is_running, make_files
from tests.pytorch.commands import SCRIPTS, assert_refused, cachefs
from tests.pytorch.dataset import write_dataset
from tools import CHECKOUT

FILES, FILE_BYTES, TEAM = 20, 30_000, 41003
AS_ALICE = ["setpriv", f"--reuid={ALICE}", f"--regid={ALICE}", f"--groups={TEAM}"]
PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
both_users = pytest.mark.parametrize("node", ["root", "alice"], indirect=True)


class Job:
    """A shell under `cachefs run`."""

    def __init__(self, process):
        self.process = process
        assert self.sh("echo started") == "started", process.communicate()[1]

    def sh(self, line):
        self.process.stdin.write(f"{{ {line}; }} 2>&1; echo; echo .\n")
        return "".join(iter(lambda: self.process.stdout.readline() or ".\n", ".\n")).strip()

    def status(self, origin):
        return json.loads(self.sh(shlex.join([*COMMAND, "status", str(origin), "--json"])))

    def end(self):
        """What it printed on standard error."""
        errors = self.process.communicate("exit 7\n", timeout=60)[1]
        assert self.process.returncode == 7, errors
        return errors


class Node:
    def __init__(self, space, folder, user):
        self.space, self.folder = space, folder
        self.prefix = AS_ALICE if user == "alice" else []
        self.data, self.home = folder / "da ta", folder / "home"
        self.cache = self.home / "cache"
        make_files(self.data, FILES, FILE_BYTES)
        self.home.mkdir()
        self.jobs = contextlib.ExitStack()
        if self.prefix:
            os.chown(self.home, ALICE, ALICE)
            self._admit_users()
        self.read_all = f"cat '{self.data}'/c*/* | md5sum"
        self.digest = space.run("sh", "-c", self.read_all).strip()

    def _admit_users(self):
        """To FUSE, and to this interpreter, which may lie in root's home."""
        spare = self.folder / "spare"
        spare.mkdir()
        self.space.cover(spare)
        self.space.run("mknod", "-m", "666", spare / "fuse", "c", "10", "229")
        self.space.run("mount", "--no-mtab", "--bind", spare / "fuse", "/dev/fuse")
        needed = {Path(path).resolve() for path in (sys.base_prefix, sys.prefix, CHECKOUT)}
        closed = {top for path in needed for top in path.parents if not top.stat().st_mode & 1}
        for number, top in enumerate(sorted(closed)):
            self.space.run("mkdir", spare / str(number))
            for path in (path for path in sorted(needed) if top in path.parents):
                target = spare / str(number) / path.relative_to(top)
                self.space.run("mount", "--no-mtab", "--rbind", "--mkdir", path, target)
            self.space.run("mount", "--no-mtab", "--rbind", spare / str(number), top)

    def words(self, *options, cache=True):
        where = ["--cache-dir", self.cache] if cache else []
        run = "run", "--origin", self.data, *where, "--min-free", "0", *options
        return [*self.prefix, *COMMAND, *run]

    def start(self, *options, before=(), **settings):
        words = [*self.space.entry, *before, *self.words(*options, **settings), "sh"]
        process = subprocess.Popen(words, text=True, bufsize=1, start_new_session=True, **PIPES)
        self.jobs.enter_context(process)
        self.jobs.callback(process.kill)
        return Job(process)

    def mounts(self):
        return list_mounts(self.space.entry[1].partition("=")[2])


@pytest.fixture
def node(request, monkeypatch):
    for variable in list(os.environ):
        if variable.startswith("SLURM_"):
            monkeypatch.delenv(variable)
    with public_folder() as folder, namespace() as space:
        space.run("mount", "--no-mtab", "--make-rshared", "/")  # as under systemd
        made = Node(space, folder, getattr(request, "param", "root"))
        with made.jobs:
            yield made


def holder_of(status):
    return int(Path(f"/proc/{status['pids'][0]}/stat").read_text().rpartition(") ")[2].split()[1])


@both_users
def test_a_job_alone_sees_the_cache_and_the_next_starts_warm(node, engine):
    inside = ["env", f"--chdir={node.data}/c0"]
    job = node.start("--engine", engine, "--size", "1G", before=inside)
    assert job.sh("id -u") == str(ALICE if node.prefix else 0)
    assert job.sh("stat -f -c %T .") == "fuseblk"
    assert job.sh(node.read_all) == node.digest
    status = job.status(node.data)
    assert (status["engine"], status["limit_bytes"]) == (engine, 1 << 30)
    assert (status["cache_dir"], status["origin_bytes"]) == (str(node.cache), FILES * FILE_BYTES)
    assert not node.mounts()
    assert f"{node.data} is cached in {node.cache}" in job.end()
    assert not any(map(is_running, status["pids"]))

    job = node.start()
    assert job.sh(node.read_all) == node.digest
    status = job.status(node.data)
    assert (status["opens"], status["origin_bytes"]) == (FILES, 0)
    assert not any(status["errors"].values())


@pytest.mark.parametrize("node", ["alice"], indirect=True)
def test_without_root_a_job_may_do_just_what_its_user_may(node):
    modes = {"team": (BOB, TEAM, 0o770), "bobs": (BOB, BOB, 0o700), "shut": (ALICE, ALICE, 0)}
    for name, (uid, gid, mode) in modes.items():
        (node.data / name).mkdir()
        (node.data / name / "file").write_text("text")
        os.chown(node.data / name, uid, gid)
        os.chmod(node.data / name, mode)
    job = node.start("--allow-other", before=["env", f"--chdir={node.data}"])
    assert job.sh("cp team/file team/labels.cache; grep CapEff /proc/self/status").endswith(
        "0" * 16
    )
    assert (node.data / "team/labels.cache").stat().st_uid == ALICE
    assert job.sh("stat -c %u bobs") == str(ALICE)
    for line in "cat bobs/file", "cat shut/file", "touch new":
        assert "Permission denied" in job.sh(line)


@both_users
@pytest.mark.parametrize("killed", [False, True])
def test_two_jobs_share_a_cache_and_the_first_may_end(node, killed):
    first = node.start()
    assert first.sh(node.read_all) == node.digest
    second = node.start("--read-only", "--ttl", "inf")
    assert second.sh(f"exec 5<'{node.data}/c0/000000.bin'; touch '{node.data}/new'").endswith(
        "Read-only file system"
    )
    assert "Read-only" not in first.sh(f"touch '{node.data}/new'")
    if killed:
        os.killpg(first.process.pid, signal.SIGKILL)
        first.process.wait()
    else:
        first.end()
    assert second.sh("wc -c <&5") == str(FILE_BYTES)
    assert second.sh(node.read_all) == node.digest
    status = second.status(node.data)
    assert status["origin_bytes"] == FILES * FILE_BYTES
    holder = holder_of(status)
    if killed:
        os.killpg(second.process.pid, signal.SIGKILL)
    else:
        assert "that mount's --ttl holds" in second.end()
    await_exit([holder, *status["pids"]])


def test_jobs_that_start_together_get_one_daemon(node):
    show = [*COMMAND, "status", node.data, "--json"]
    words = [*node.space.entry, *node.words("--quiet"), "sh", "-c", '"$@"; read _', "-", *show]
    jobs = [node.jobs.enter_context(subprocess.Popen(words, **PIPES)) for _ in range(4)]
    statuses = [b"".join(iter(job.stdout.readline, b"}\n")) + b"}" for job in jobs]
    assert len({json.loads(status)["pids"][0] for status in statuses}) == 1


def test_a_job_keeps_its_data_through_a_schedulers_signals_and_no_kill_leaves_a_mount(node):
    job = node.start()
    status = job.status(node.data)
    everyone = [holder_of(status), *status["pids"]]
    for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1:
        for pid in everyone:
            os.kill(pid, number)
    assert job.sh(node.read_all) == node.digest
    assert job.status(node.data)["pids"] == status["pids"]
    os.kill(everyone[0], signal.SIGKILL)
    await_exit(everyone)
    assert not node.mounts()
    assert node.start().sh(node.read_all) == node.digest


def test_a_daemon_that_a_scheduler_would_kill_with_another_job_is_not_relied_on(node):
    extra = node.home / "extra"

    def in_step(name):
        groups = node.folder / f"cgroup{name}"
        groups.write_text(f"0::/slurmstepd.scope/job_{name}/step_0\n")
        show = f'mount --no-mtab --bind {groups} /proc/$$/cgroup; SLURM_JOB_ID={name} exec "$@"'
        return node.start("--extra-cache", extra, before=["sh", "-c", show, "-"])

    jobs = [in_step(name) for name in "1221"]
    caches = [[disk["path"] for disk in job.status(node.data)["disks"]] for job in jobs]
    assert caches == [[f"{node.cache}{end}", f"{extra}{end}"] for end in ("", ".2", ".2", "")]
    assert "would end with it" in jobs[1].end()


@both_users
def test_a_job_uses_the_machines_mount_of_its_origin(node):
    fast = node.home / "fast"
    options = "--cache-dir", node.cache, "--min-free", "0", "--allow-other"
    node.space.run(*COMMAND, "mount", node.data, fast, *options)
    node.jobs.callback(node.space.attempt, *COMMAND, "unmount", fast)
    job = node.start(cache=False)
    assert job.sh(node.read_all) == node.digest
    job.end()
    assert json.loads(node.space.run(*COMMAND, "status", fast, "--json"))["opens"] == FILES


def test_several_origins_get_a_cache_each_and_a_script_its_plans(node):
    other = write_dataset(node.folder / "other")
    script = sys.executable, SCRIPTS / "bound.py", other, "0"
    result = node.space.attempt(
        *node.words("--origin", other, "--origin", other, "--json"), *script
    )
    assert json.loads(result.stderr.splitlines()[-1])["plans"] == 2
    caches = sorted(node.cache.iterdir())
    assert [cache.name[:6] for cache in caches] == ["da-ta-", "other-"]
    assert node.start().status(node.data)["cache_dir"] == str(caches[0])


def test_the_schedulers_scratch_folder_is_preferred_unless_it_is_in_ram(node):
    def cache_with(*variables):
        job = node.start(cache=False, before=["env", f"XDG_CACHE_HOME={node.cache}", *variables])
        cache = Path(job.status(node.data)["cache_dir"])
        job.end()
        return cache

    assert cache_with(f"SLURM_TMPDIR={node.home}").parent == node.home
    assert cache_with(f"TMPDIR={node.home}").parent == node.cache / "cachefs"
    scheduled = "SLURM_JOB_ID=5", "SLURM_TMPDIR=/dev/shm", f"TMPDIR={node.home}"
    assert cache_with(*scheduled).parent == node.home
    assert cache_with(f"CACHEFS_CACHE_DIR={node.home}/given", *scheduled) == node.home / "given"


def test_without_user_namespaces_it_says_what_to_do_instead(node):
    forbid = 'echo 0 > /proc/sys/user/max_user_namespaces; exec setpriv --bounding-set=-all "$@"'
    sandbox = "unshare", "--user", "--map-root-user", "sh", "-c", forbid, "-"
    result = node.space.attempt(*sandbox, *node.words(), "echo", "ran")
    assert_refused(result, 1, "user namespaces", "`cachefs mount ORIGIN MOUNT`")


def test_mistakes_get_one_line_and_the_command_does_not_start(node):
    (node.home / "notes.txt").touch()
    mistakes = {
        ("--origin", node.folder / "absent"): (1, "No such file"),
        ("--origin", node.data / "c0"): (2, "lies inside"),
        ("--origin", "s3://bucket/data"): (2, "docs/recipes.md"),
        ("--origin", node.home, "--metrics", "9464"): (2, "several origins"),
        ("--cache-dir", node.home): (1, "holds other files"),
        ("--cache-dir", node.data / "new/cache"): (1, "overlaps"),
        ("--size", "5"): (2, "--size"),
    }
    for options, (code, words) in mistakes.items():
        assert_refused(node.space.attempt(*node.words(*options), "echo", "ran"), code, words)
    assert not (node.data / "new").exists()
    absent = node.space.attempt(*node.words(), "absent")
    assert absent.returncode == 1 and "cannot run absent" in absent.stderr.splitlines()[-1]
    assert_refused(cachefs("run", "--size", "1G", "true"), 2, "add --origin")
    assert_refused(cachefs("mount", "s3://bucket", node.home / "fast"), 2, "rclone", "recipes.md")
