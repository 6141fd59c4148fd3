"""Mounts that the tests of a module share, each test having a folder of its own.

With CACHEFS_TEST_SERVERS, which `tools/guest` sets, the tests run once on each of those servers in
place of a local folder. Those that need the slow origin run on "local" alone.
"""

import contextlib
import dataclasses
import itertools
import tempfile
from inspect import getsource
from pathlib import Path

import pytest

from tests.harness import ENGINES, Mount
from tests.origins.servers import FAMILIES, KINDS
from tests.semantics.effort import SCALE
from tests.semantics.sites import ON_SERVERS, SLOWDOWN, SMALL_BLOCKS, Site
from tools.slow_origin import SlowOrigin

# These have no run on the bare share to show that it is the share that lacks something.
BEYOND_THE_SHARE = {
    "test_every_kind_of_change_from_this_machine_is_seen": {"nfs3", "nfs4"},  # extended attributes
    "test_changing_names_and_attributes_evicts_nothing": {"nfs3", "nfs4"},
    "test_a_change_shows_under_every_link_even_while_one_is_open": {"samba"},  # EINVAL
}


def pytest_collection_modifyitems(config, items):
    if ON_SERVERS:
        left_out = set(filter(_cannot_run_on_its_share, items))
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


def _cannot_run_on_its_share(item):
    if "share" not in item.fixturenames or item.callspec.params["share"] == "local":
        return False
    if item.callspec.params["share"] in BEYOND_THE_SHARE.get(item.originalname, ()):
        return True
    return {"slow", "remote"} & set(item.fixturenames) or "remote=True" in getsource(item.function)


@pytest.fixture(scope="session", params=FAMILIES if ON_SERVERS else None)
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
        mount.stuck_after_s *= 5 * SLOWDOWN  # it serves many tests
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
