"""Random operations on a mount with a tiny cache, compared step by step with a plain folder."""

import errno
import mmap
import os
import shutil
import tempfile
from pathlib import Path

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    precondition,
    rule,
    run_state_machine_as_test,
)

from cachefs import linux
from tests.harness import eventually, make_files
from tests.semantics.effort import SCALE, SEED
from tests.semantics.sites import (
    BLOCK,
    PROMISED_S,
    Site,
    contents,
    noise,
    opened,
    outcome,
)

FILES = ["a", "b", "c", "x/a", "x/b", "x/y/a", "z/a"]
FOLDERS = ["x", "x/y", "z"]
EXAMPLES, EXAMPLES_WITH_A_REMOUNT, STEPS = 12, 4, 60

files, folders = st.sampled_from(FILES), st.sampled_from(FOLDERS)
names = st.sampled_from(FILES + FOLDERS)
sizes = st.builds(
    lambda blocks, beyond: max(blocks * BLOCK + beyond, 0),
    st.integers(0, 9),
    st.sampled_from([0, 1, -1, 700]),
)
seeds = st.integers(0, 255)
NOT_MAPPABLE = "errno", errno.ENODEV


def write_at(path, offset, content):
    with opened(path, os.O_WRONLY | os.O_CREAT) as fd:
        return os.pwrite(fd, content, offset)


def append(path, content):
    with opened(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND) as fd:
        return os.write(fd, content)


def store(path, offset, content):
    with opened(path, os.O_RDWR) as fd:
        if size := os.fstat(fd).st_size:
            with mmap.mmap(fd, size) as mapping:
                mapping.seek(offset % size)
                mapping.write(content[: size - offset % size])


def replace(path, content):
    path.with_name("tmp").write_bytes(content)
    path.with_name("tmp").rename(path)


class Machine(RuleBasedStateMachine):
    def __init__(self, top, ballast, may_remount):
        super().__init__()
        self.model = Path(tempfile.mkdtemp(dir=top.data.parent))
        self.site = Site(top.data / self.model.name, top.fast / self.model.name, top.mount)
        self.top, self.ballast, self.may_remount = top, ballast, may_remount
        self.shares_pages = top.engine == "direct"  # between the links of one file
        self.open_files = []  # pairs of descriptors: the model's, the mount's
        for root in self.model, self.site.data:
            (root / "x/y").mkdir(parents=True)
            for number, name in enumerate(FILES[:-1]):
                (root / name).write_bytes(noise(number * 5000, name))

    def both(self, action):
        assert outcome(action, self.site.fast) == outcome(action, self.model)

    def both_open(self, number, action):
        expected, actual = self.open_files[number % len(self.open_files)]
        if not self.shares_pages:
            os.posix_fadvise(actual, 0, 0, os.POSIX_FADV_DONTNEED)
        assert outcome(action, actual) == outcome(action, expected)

    def close_all(self):
        while self.open_files:
            for fd in self.open_files.pop():
                os.close(fd)

    def at_origin(self, action, refresh):
        self.close_all()  # they would rightly keep the version that they opened
        assert outcome(action, self.site.data) == outcome(action, self.model)
        if refresh:
            self.site.command("refresh")
        expected = contents(self.model)
        eventually(lambda: outcome(contents, self.site.fast) == expected, PROMISED_S)

    @rule(name=names)
    def read(self, name):
        self.both(lambda root: (root / name).read_bytes())

    @rule()
    def read_everything(self):
        self.both(contents)

    @rule(
        name=files, size=sizes, seed=seeds, how=st.sampled_from([Path.write_bytes, append, replace])
    )
    def write(self, name, size, seed, how):
        self.both(lambda root: how(root / name, noise(size, seed)))

    @rule(name=files, offset=sizes, size=sizes, seed=seeds, how=st.sampled_from([write_at, store]))
    def write_inside(self, name, offset, size, seed, how):
        if how is store and self.top.engine == "fusepy":  # it maps no file that was just replaced
            eventually(lambda: outcome(store, self.site.fast / name, 0, b"") != NOT_MAPPABLE)
        self.both(lambda root: how(root / name, offset, noise(size, seed)))

    @rule(name=files, size=sizes)
    def truncate(self, name, size):
        self.both(lambda root: os.truncate(root / name, size))

    @rule(name=names, mode=st.sampled_from([0o700, 0o755]))
    def chmod(self, name, mode):
        self.both(lambda root: os.chmod(root / name, mode))

    @rule(old=files, new=files, how=st.sampled_from([os.rename, os.link]))
    def rename_or_link(self, old, new, how):
        self.both(lambda root: how(root / old, root / new))

    @rule(old=folders, new=folders)
    def rename_folder(self, old, new):
        self.both(lambda root: os.rename(root / old, root / new))

    @rule(name=files)
    def unlink(self, name):
        self.both(lambda root: os.unlink(root / name))

    @rule(name=files, points_to=st.sampled_from(["a", "b"]))
    def symlink(self, name, points_to):
        self.both(lambda root: os.symlink(points_to, root / name))

    @rule(name=folders, how=st.sampled_from([os.mkdir, os.rmdir]))
    def make_or_remove_folder(self, name, how):
        self.both(lambda root: how(root / name))

    @rule(name=files, flags=st.sampled_from([os.O_RDONLY, os.O_RDWR, os.O_WRONLY | os.O_CREAT]))
    def open(self, name, flags):
        pair = [outcome(os.open, root / name, flags) for root in (self.model, self.site.fast)]
        if all(isinstance(fd, int) for fd in pair):
            self.open_files.append(pair)
        else:
            assert pair[0] == pair[1]

    @precondition(lambda self: self.open_files)
    @rule(number=seeds, offset=sizes, size=sizes)
    def read_open_file(self, number, offset, size):
        self.both_open(number, lambda fd: os.pread(fd, size, offset))

    @precondition(lambda self: self.open_files)
    @rule(number=seeds, offset=sizes, size=sizes, seed=seeds)
    def write_open_file(self, number, offset, size, seed):
        self.both_open(number, lambda fd: os.pwrite(fd, noise(size, seed), offset))

    @precondition(lambda self: self.open_files)
    @rule(number=seeds, offset=sizes, mode=st.sampled_from([0, 3]))
    def allocate_or_punch_open_file(self, number, offset, mode):
        self.both_open(number, lambda fd: linux.fallocate(fd, mode, offset, BLOCK))

    @precondition(lambda self: self.open_files)
    @rule(number=seeds)
    def close(self, number):
        self.both_open(number, lambda fd: os.pread(fd, 1 << 20, 0))
        for fd in self.open_files.pop(number % len(self.open_files)):
            os.close(fd)

    @rule(name=files, size=sizes, seed=seeds, in_place=st.booleans(), refresh=st.booleans())
    def write_at_origin(self, name, size, seed, in_place, refresh):
        def change(root):
            if not (root / name).exists():  # a new name takes a second, and has its own test
                return None
            content = noise(size, seed)
            return write_at(root / name, 0, content) if in_place else replace(root / name, content)

        self.at_origin(change, refresh)

    @rule(pair=st.permutations(FILES), refresh=st.booleans())
    def swap_at_origin(self, pair, refresh):
        def swap(root):
            with opened(root) as fd:
                linux.rename(fd, pair[0].encode(), fd, pair[1].encode(), linux.RENAME_EXCHANGE)

        self.at_origin(swap, refresh)

    @rule(name=files, refresh=st.booleans())
    def unlink_at_origin(self, name, refresh):
        self.at_origin(lambda root: os.unlink(root / name), refresh)

    @rule(order=st.permutations(FILES))
    def warm(self, order):
        self.site.warm(order)

    @rule()
    def evict(self):
        self.site.command("evict")
        for name in FILES:
            outcome(self.site.mount.forget_pages, [self.site.relative(name)])

    @rule()
    def fill_the_cache(self):
        self.top.warm(self.ballast)

    @precondition(lambda self: self.may_remount)
    @rule(name=files, seed=seeds)
    def remount(self, name, seed):
        self.may_remount = False
        self.close_all()
        self.site.mount.unmount()
        for root in self.model, self.site.data:
            outcome(write_at, root / name, 0, noise(10, seed))
        self.site.mount.mount()

    def teardown(self):
        self.close_all()
        assert contents(self.site.fast) == contents(self.site.data) == contents(self.model)
        errors = self.site.mount.status()["errors"]
        assert not any(errors.values()), self.site.mount.log()
        shutil.rmtree(self.site.fast)
        shutil.rmtree(self.model)


def test_a_mount_behaves_as_a_plain_folder(stressed):
    top = stressed("2M")
    ballast = make_files(top.data, 24, 100_000)
    config = settings(
        stateful_step_count=STEPS,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate, Phase.shrink] if SCALE > 1 else [Phase.generate],
    )
    for remounts, examples in (True, EXAMPLES_WITH_A_REMOUNT), (False, EXAMPLES):
        machine = seed(SEED + remounts)(lambda r=remounts: Machine(top, ballast, r))
        run_state_machine_as_test(machine, settings=settings(config, max_examples=examples * SCALE))
