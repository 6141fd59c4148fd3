import random
import types

import pytest

from cachefs.origin import pace
from cachefs.origin.pace import Concurrency, Throttle


class Driver:
    """Keeps a modelled origin busy. A model gives requests a second for so many at once."""

    def __init__(self):
        self.pace, self.now, self._rng = Concurrency(), 0.0, random.Random(0)

    def run(self, model, seconds):
        """Returns the limit in force for each request."""
        limits, end = [], self.now + seconds
        while self.now < end:
            limits.append(self.pace.limit)
            self.now += self._rng.uniform(0.8, 1.2) / model(self.pace.limit)
            self.pace.finished(110_000, self.now)
        return limits


def disk(at_once):
    return 100 * at_once**0.15  # its own queue sorts a little


def network(at_once):
    return min(at_once, 40) / 0.01


def test_a_disk_is_given_few_requests_and_sorted_ones():
    driver = Driver()
    limits = driver.run(disk, 60)
    assert driver.pace.has_arm
    assert sum(limit > 4 for limit in limits) < 0.1 * len(limits)


def test_a_network_is_given_dozens_within_a_few_round_trips():
    driver = Driver()
    assert max(driver.run(network, 0.25)) >= 32
    limits = driver.run(network, 60)
    assert sum(limit >= 32 for limit in limits) > 0.98 * len(limits)
    assert not driver.pace.has_arm


def test_it_follows_an_origin_that_changes():
    driver = Driver()
    driver.run(disk, 60)
    assert driver.run(network, 12)[-1] >= 32
    driver.run(disk, 60)
    assert driver.pace.has_arm


def test_a_pause_in_the_work_is_not_taken_for_a_slow_origin():
    driver = Driver()
    driver.run(network, 1)
    for _ in range(50):
        driver.pace.interrupt()
        driver.now += 5
        driver.run(network, 0.15)
        assert not driver.pace.has_arm


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=100.0, meanwhile=[])

    def sleep(seconds):
        if seconds and clock.meanwhile:
            clock.meanwhile.pop()()
        else:
            clock.now += seconds

    monkeypatch.setattr(
        pace, "time", types.SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep)
    )
    return clock


@pytest.mark.parametrize("demand", [False, True])
def test_the_throttle_holds_the_rate_and_saves_up_no_burst(clock, demand):
    throttle = Throttle(1000)
    clock.now += 3600
    for _ in range(101):
        throttle.wait(100, demand)
    assert clock.now - 3700 == pytest.approx(10, abs=0.05)


def test_a_reader_goes_before_look_ahead_that_was_already_waiting(clock):
    throttle, turns = Throttle(1000), []

    def read(demand):
        throttle.wait(1000, demand)
        turns.append((demand, round(clock.now - 100)))

    read(False)
    clock.meanwhile.append(lambda: read(True))
    read(False)
    assert turns == [(False, 0), (True, 1), (False, 2)]


def test_without_a_limit_nothing_waits(clock):
    for _ in range(3):
        Throttle(None).wait(1 << 30, demand=False)
    assert clock.now == 100
