import contextlib
import itertools

import pytest

from tests.harness import ENGINES, Mount
from tools.slow_origin import SlowOrigin


@pytest.fixture(autouse=True)
def _private_cache_home(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache-home"))


@pytest.fixture(params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture
def data(tmp_path):
    """A plain folder: the origin itself, or what lies behind `slow`."""
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture
def slow(data, tmp_path):
    """`data` behind a slow origin that counts every call, with no delay until one is set."""
    with SlowOrigin(data, tmp_path / "slow", latency_s=0, attr_timeout_s=0) as origin:
        yield origin


@pytest.fixture
def mount(tmp_path):
    """`mount(origin, *options)` gives a `Mount` that is checked and cleared after the test."""
    numbers = itertools.count()
    with contextlib.ExitStack() as mounts:

        def make(origin, *options, path=None, cache=None, **settings):
            number = next(numbers)
            path, cache = path or tmp_path / f"fast{number}", cache or tmp_path / f"cache{number}"
            return mounts.enter_context(Mount(origin, path, cache, *options, **settings))

        yield make
