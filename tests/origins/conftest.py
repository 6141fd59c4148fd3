"""Origins and mounts that all these tests share, each test having a folder of its own."""

import contextlib
import itertools
import threading
from pathlib import Path

import pytest

from tests.faults.users import public_folder
from tests.harness import STUCK_AFTER_S, Mount
from tests.origins.servers import KINDS, is_available
from tests.origins.sites import Site
from tests.semantics.sites import SLOWDOWN

HERE = Path(__file__).parent


def pytest_collection_modifyitems(config, items):
    ours = [item for item in items if item.path.parent == HERE]
    absent = {item for item in ours if not is_available(_kind(item))}
    config.hook.pytest_deselected(items=list(absent))
    items[:] = [item for item in items if item not in absent]


def _kind(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get("site", ["local"])[0]


class Lab(contextlib.ExitStack):
    """Starts each origin and each mount once, in a folder that other users can reach."""

    def __init__(self):
        super().__init__()
        self._servers, self._mounts, self._numbers = {}, {}, itertools.count()

    def root(self, kind, engine, options):
        if kind not in self._servers:
            self._servers[kind] = self.enter_context(KINDS[kind](self._folder()))
        server, key = self._servers[kind], (kind, engine, options)
        if engine == "plain":
            return server, None
        if key not in self._mounts or not self._mounts[key].is_mounted():
            top = self._folder()
            mount = Mount(server.path, top / "fast", top / "cache", "--engine", engine, *options)
            mount.stuck_after_s = threading.TIMEOUT_MAX  # each test sets a limit of its own
            self._mounts[key] = self.enter_context(mount)
        return server, self._mounts[key]

    def new_name(self):
        return f"test{next(self._numbers)}"

    def _folder(self):
        return self.enter_context(public_folder())


@pytest.fixture(scope="session")
def lab():
    with Lab() as shared:
        yield shared


@pytest.fixture
def site(request, lab):
    """See `sites.on`."""
    kind, engine, options, own = request.param
    with contextlib.ExitStack() as stack:
        server, mount = (stack.enter_context(Lab()) if own else lab).root(kind, engine, options)
        name = "" if own else lab.new_name()
        if kind.endswith(("-squashed", "-ro")):
            (server.backing / name).mkdir(exist_ok=True)
        elif name:  # through the origin, or its caches could hide the folder
            (server.path / name).mkdir()
        if mount:
            watchdog = threading.Timer(STUCK_AFTER_S * SLOWDOWN, mount.abort)
            watchdog.start()
            stack.callback(watchdog.cancel)
        fast = mount.path if mount else server.path
        paths = server.backing / name, fast / name
        yield Site(*paths, mount, server.slow, engine, server.path / name, server)
