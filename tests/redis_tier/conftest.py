import contextlib
import itertools
import tempfile
import threading
from pathlib import Path

import pytest

from cachefs.config import MountConfig
from cachefs.redis_tier.tier import SharedTier
from cachefs.state.board import Board
from cachefs.state.health import Health
from tests.redis_tier.servers import Proxy, Redis


@pytest.fixture
def start_redis():
    """`start_redis(*options)` gives a server that is killed after the test."""
    numbers = itertools.count()
    # Not tmp_path, which can be too long for a socket's address.
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as servers:

        def start(*options, kind=Redis, **settings):
            server = kind(Path(folder, str(next(numbers))), *options, **settings)
            servers.callback(server.kill)
            return server

        yield start


@pytest.fixture
def server(start_redis):
    return start_redis()


@pytest.fixture
def proxy(server):
    with contextlib.closing(Proxy(server)) as proxy:
        yield proxy


class _MortalHealth(Health):
    """Its threads can be stopped, rather than go on calling ports that have passed to others."""

    def __init__(self):
        super().__init__(Board(1))
        self.is_over, self.threads = False, {}

    def repeat(self, name, step):
        def loop():
            while not self.is_over:
                step()

        self.threads[name] = threading.Thread(target=loop, name=name, daemon=True)
        self.threads[name].start()


@pytest.fixture
def tier():
    """`tier(url)` gives a machine's shared tier, without a mount. Its `health` is at hand."""
    tiers = []

    def make(url):
        config = MountConfig("", "", shared_url=url, shared_dataset="name:test")
        tiers.append(made := SharedTier(config, None, Board(1), health := _MortalHealth()))
        made.health = health
        made.start()
        return made

    yield make
    survived = [thread.is_alive() for made in tiers for thread in made.health.threads.values()]
    for made in tiers:
        made.health.is_over = True
        made._cluster.doubt()  # wakes it
        made.health.threads["shared-tend"].join()
    assert all(survived)
