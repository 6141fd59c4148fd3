"""Shares of the cache, among plans and among users."""

import numpy as np
import pytest

from tools.simulate import Cachefs, Epoch

LIMIT = 1000
ALICE, BOB = 1, 2


def dataset(number, count=3000):
    return 1 + 3000 * number + np.random.default_rng(number).permutation(count)


def job(uid, read=(), warmed=()):
    """Its lists are warmed just before its first open."""
    return Epoch(np.array(read), np.zeros(len(read), int), warmed, warmed=True, uids=[uid])


@pytest.fixture
def cache():
    return Cachefs(40_000, LIMIT)


def held(cache, files):
    return cache.stored[files].sum() / LIMIT


@pytest.mark.parametrize("lists", [1, 10])
@pytest.mark.parametrize("has_plan", [False, True])
def test_another_users_lists_leave_a_running_job_half_however_many_they_are(cache, lists, has_plan):
    ours, theirs = dataset(0), [dataset(1 + number) for number in range(lists)]
    cache.run(job(ALICE, ours[:1500], [ours] if has_plan else []))
    cache.run(job(BOB, theirs[0][:1500], theirs))
    assert 0.45 < held(cache, ours) < 0.55


def test_what_one_user_does_not_need_goes_to_the_other(cache):
    ours, theirs = dataset(0, 100), dataset(1)
    cache.run(job(ALICE, ours))
    cache.run(job(BOB, theirs[:1], [theirs]))
    assert held(cache, ours) == 0.1
    assert held(cache, theirs) > 0.85


def test_a_user_who_has_left_keeps_nothing(cache, monkeypatch):
    monkeypatch.setattr("cachefs.plan.room.RUNNING_S", 0)
    ours, theirs = dataset(0), dataset(1)
    cache.run(job(ALICE, ours[:1500]))
    cache.run(job(BOB, theirs[:1], [theirs]))
    assert held(cache, theirs) > 0.9


def test_a_list_that_one_user_warms_for_anothers_job_has_the_whole_cache(cache):
    files = dataset(0)
    cache.run(job(ALICE, files[:1], [files]))
    assert cache.run(job(BOB, files[1:])).fetched <= len(files) - 0.95 * LIMIT


def test_a_part_of_the_last_epochs_list_is_stored_whole(cache):
    files = dataset(0)
    cache.run(job(ALICE, files, [files]))
    cache.run(job(ALICE, files[:1], [files[:800]]))
    assert cache.stored[files[:800]].all()
