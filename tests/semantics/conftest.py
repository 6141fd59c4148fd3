"""Mounts that the tests of a module share, each test having a folder of its own."""

import contextlib
import dataclasses
import itertools

import pytest

from tests.harness import ENGINES, Mount
from tests.semantics.effort import SCALE
from tests.semantics.sites import SMALL_BLOCKS, Site
from tools.slow_origin import SlowOrigin


@pytest.fixture(scope="module")
def shared_site(tmp_path_factory):
    """`shared_site(engine, *options, remote=False)` gives a new folder on such a mount."""
    roots, numbers = {}, itertools.count()

    def start(engine, options, remote):
        top = tmp_path_factory.mktemp(engine)
        data = top / "data"
        data.mkdir()
        if engine == "plain":
            return Site(data, data)
        slow = SlowOrigin(data, top / "slow", latency_s=0, attr_timeout_s=0) if remote else None
        origin = stack.enter_context(slow).path if slow else data
        mount = Mount(origin, top / "fast", top / "cache", "--engine", engine, *options)
        return Site(data, mount.path, stack.enter_context(mount), slow, engine)

    def make(engine, *options, remote=False):
        key, name = (engine, options, remote), f"test{next(numbers)}"
        if key not in roots or (roots[key].mount and not roots[key].mount.is_mounted()):
            roots[key] = start(*key)
        root = roots[key]
        if root.slow:
            root.slow.heal()
            root.slow.reset()
        (root.data / name).mkdir()
        return dataclasses.replace(root, data=root.data / name, fast=root.fast / name)

    with contextlib.ExitStack() as stack:
        yield make


@pytest.fixture(params=["plain", *ENGINES])
def anywhere(request, shared_site):
    """A plain folder, which proves the test, and then each engine."""
    return shared_site(request.param, *SMALL_BLOCKS)


@pytest.fixture
def local(engine, shared_site):
    """The origin is a folder of this machine."""
    return shared_site(engine, *SMALL_BLOCKS)


@pytest.fixture
def remote(engine, shared_site):
    """The origin is a network filesystem that counts its calls."""
    site = shared_site(engine, *SMALL_BLOCKS, remote=True)
    yield site
    site.slow.heal()


@pytest.fixture
def stressed(engine, data, tmp_path):
    """`stressed(size)` mounts `data` for a random test, however long that is asked to run."""
    with contextlib.ExitStack() as stack:

        def make(size):
            options = "--engine", engine, "--size", size, "--compress", "off", *SMALL_BLOCKS
            mount = Mount(data, tmp_path / "fast", tmp_path / "cache", *options)
            mount.stuck_after_s *= SCALE
            return Site(data, mount.path, stack.enter_context(mount), engine=engine)

        yield make
