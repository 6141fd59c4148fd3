import contextlib
import itertools
import os

import pytest

from tests import harness
from tests.harness import ENGINES, Mount
from tests.preloaded import Preloaded
from tools.slow_origin import SlowOrigin

# Where to find the tests that need no mount and no root, bar those that ask for one by a fixture.
QUICK = (
    "cli/test_logs.py", "cli/test_main.py", "cli/test_units.py", "fetch/", "infer/test_lists.py",
    "lists/test_choices.py", "lists/test_families.py", "lists/test_formats.py",
    "lists/test_guesses.py", "native/test_twins.py", "plan/", "redis_tier/test_naming.py",
    "state/test_tables.py", "store/test_compact.py", "store/test_metadata.py",
    "store/test_record.py", "store/test_segments.py", "tree/",
)  # fmt: skip
# These test how the command starts and what it inherits, so each run of it is a new interpreter.
NOT_PRELOADED = "cli/", "lifecycle/", "native/", "redis_tier/", "tools/"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        is_listed = item.nodeid.removeprefix("tests/").startswith(QUICK)
        if is_listed and not {"mount", "slow"} & set(item.fixturenames):
            item.add_marker(pytest.mark.quick)


@pytest.fixture(scope="session", autouse=True)
def preloaded(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.getbasetemp() / "cache-home")
    with contextlib.closing(Preloaded()) as interpreter:
        yield interpreter


@pytest.fixture(autouse=True)
def _start_commands_cheaply(request, preloaded, monkeypatch):
    if not request.node.nodeid.removeprefix("tests/").startswith(NOT_PRELOADED):
        monkeypatch.setattr(harness, "preloaded", preloaded)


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
