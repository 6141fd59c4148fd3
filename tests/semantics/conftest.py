"""Mounts that the tests of a module share, each test having a folder of its own.

With CACHEFS_TEST_SERVERS, which `tools/guest` sets, the tests run once on each of those servers in
place of a local folder. Those that need the slow origin run on "local" alone.
"""

import contextlib
import dataclasses
import itertools
import os
import tempfile
from inspect import getsource
from pathlib import Path

import pytest

from tests.harness import ENGINES, Mount
from tests.origins.servers import FAMILIES, KINDS
from tests.semantics.effort import SCALE
from tests.semantics.sites import SLOWDOWN, SMALL_BLOCKS, Site
from tools.slow_origin import SlowOrigin

SERVERS = FAMILIES if "CACHEFS_TEST_SERVERS" in os.environ else None


def pytest_collection_modifyitems(config, items):
    if SERVERS:
        simulated = set(filter(_stacks_the_slow_origin_on_a_share, items))
        config.hook.pytest_deselected(items=list(simulated))
        items[:] = [item for item in items if item not in simulated]


def _stacks_the_slow_origin_on_a_share(item):
    if "share" not in item.fixturenames or item.callspec.params["share"] == "local":
        return False
    return {"slow", "remote"} & set(item.fixturenames) or "remote=True" in getsource(item.function)


@pytest.fixture(scope="session", params=SERVERS)
def share(request, tmp_path_factory):
    """`share(folder)` gives that folder, or a new one in its place on the chosen origin."""
    kind = getattr(request, "param", "local")
    if kind == "local":
        yield lambda folder: folder
    else:
        with KINDS[kind](tmp_path_factory.mktemp(kind)) as server:
            yield lambda _: Path(tempfile.mkdtemp(dir=server.path))


@pytest.fixture
def data(data, share):
    return share(data)


@pytest.fixture(scope="module")
def shared_site(tmp_path_factory, share):
    """`shared_site(engine, *options, remote=False)` gives a new folder on such a mount."""
    roots, numbers = {}, itertools.count()

    def start(engine, options, remote):
        top = tmp_path_factory.mktemp(engine)
        data = top / "data"
        data.mkdir()
        data = share(data)
        if engine == "plain":
            return Site(data, data)
        slow = SlowOrigin(data, top / "slow", latency_s=0, attr_timeout_s=0) if remote else None
        origin = stack.enter_context(slow).path if slow else data
        mount = Mount(origin, top / "fast", top / "cache", "--engine", engine, *options)
        mount.stuck_after_s *= SLOWDOWN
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
            mount.stuck_after_s *= SCALE * SLOWDOWN
            return Site(data, mount.path, stack.enter_context(mount), engine=engine)

        yield make
