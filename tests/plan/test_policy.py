import numpy as np
import pytest
from click.testing import CliRunner

from cachefs.plan.policy import Holdings, Policy, Pressure
from tools import simulate

FILES, LIMIT = 4000, 1600


def fetched_share(trace):
    return simulate.cachefs(trace, LIMIT).fetched / len(trace[-1].files)


@pytest.mark.parametrize("name", ["shuffled", "fixed", "change"])
def test_without_a_plan_an_epoch_comes_close_to_the_best_possible(name):
    trace = simulate.TRACES[name](FILES)
    assert simulate.belady(trace, LIMIT) == FILES - LIMIT
    assert simulate.lru(trace, LIMIT) > 0.88 * FILES
    assert 0.6 <= fetched_share(trace) < 0.65


@pytest.mark.parametrize(
    "name", ["planned", "late", "repeated", "ranks", "warming", "announcing", "jobs", "users"]
)
def test_with_plans_it_does_too_and_the_reader_hardly_waits(name):
    outcome = simulate.cachefs(simulate.TRACES[name](FILES), LIMIT)
    assert 0.59 * FILES < outcome.fetched < 0.67 * FILES
    assert outcome.waited < 0.01 * FILES


@pytest.mark.parametrize("name", ["warming", "announcing"])
def test_the_simulator_shows_what_ranks_cost_that_do_not_allow_for_each_other(name, monkeypatch):
    monkeypatch.setattr("cachefs.plan.follower.Follower._recall_company", lambda *_: None)
    assert fetched_share(simulate.TRACES[name](FILES)) > 0.72


def test_a_hot_set_stays_although_it_came_after_the_cache_was_full():
    trace = simulate.shuffled(FILES)[:1] + simulate.hot(FILES)
    assert simulate.cachefs(trace, LIMIT).fetched < 1.1 * simulate.belady(trace, LIMIT)


def test_one_pass_over_other_data_leaves_the_residents():
    first, second, other = (simulate.change(FILES)[epoch] for epoch in range(3))
    assert fetched_share([first, second, other, first]) < 0.65


@pytest.mark.parametrize("name", ["jobs", "stranger", "users"])
def test_two_jobs_share_the_cache(name):
    cache, trace = simulate.Cachefs(FILES + 1, LIMIT), simulate.TRACES[name](FILES)
    for epoch in trace:
        cache.run(epoch)
    assert 0.4 < cache.stored[: FILES // 2].sum() / cache.stored.sum() < 0.6


def test_a_plan_that_nobody_reads_stops_costing_space():
    trace, unread = simulate.planned(FILES), simulate.change(FILES)[-1].files
    trace[0] = trace[0]._replace(plans=[unread, *trace[0].plans])
    cache = simulate.Cachefs(2 * FILES + 1, LIMIT)
    for epoch in trace:
        cache.run(epoch)
    assert not cache.stored[unread].any()


def test_the_simulator_prints_a_row_for_each_trace():
    result = CliRunner().invoke(simulate.main, ["--files", "1000", "fixed", "node"])
    rows = [line.split(" | ") for line in result.output.splitlines()[4:]]
    assert len(rows) == 2
    assert rows[0][1:4] == ["100.0", "60.0", "60.0"]


class Shelf:
    """A full cache of 100 equal blocks, read in the order of their numbers."""

    def __init__(self):
        blocks, none = np.arange(100), np.zeros(100, bool)
        self.held = Holdings(
            blocks, np.ones(100, int), np.full(100, np.inf), none, none.copy(), np.zeros(100, int)
        )
        self.policy = Policy()
        self.policy.admit(blocks)

    def read(self, blocks):
        self.policy.touch(np.array(blocks), np.ones(len(blocks), bool))

    def victims(self, count, capacity=100):
        return self.policy.victims(self.held, Pressure(capacity, 10, 0), count).tolist()


def test_the_block_needed_last_goes_first():
    shelf = Shelf()
    shelf.held.next_use[:] = np.random.default_rng(0).permutation(100)
    assert shelf.held.next_use[shelf.victims(5)].tolist() == [99, 98, 97, 96, 95]


def test_the_dead_go_first_and_pins_last():
    shelf = Shelf()
    shelf.held.dead[[50, 60]], shelf.held.pinned[:3] = True, True
    assert shelf.victims(1) == [50, 60]
    assert sorted(shelf.victims(100)[-3:]) == [0, 1, 2]


@pytest.mark.parametrize("next_epoch", [False, True])
def test_each_open_file_keeps_the_block_being_read_and_those_fetched_for_it(next_epoch):
    shelf = Shelf()
    if next_epoch:
        shelf.held.next_use[:] = 1000 - np.arange(100)
    shelf.held.open_file[:40] = 1 + np.arange(40) // 4
    shelf.read([block for block in range(100) if block >= 40 or block % 4 < 3])
    kept = {block for block in range(40) if block % 4 >= 2}
    assert not kept & set(shelf.victims(70))


def test_blocks_from_an_earlier_epoch_await_their_reader_only_while_it_has_the_file_open():
    shelf = Shelf()
    shelf.read(range(100))
    shelf.policy.expect(np.arange(10, 20))
    shelf.policy.expect(np.arange(30, 40))
    shelf.held.open_file[10:20] = 1
    shelf.held.next_use[:] = 1000 - np.arange(100)
    assert sorted(shelf.victims(90)) == [*range(10), *range(20, 100)]


@pytest.mark.parametrize(("reads", "is_kept"), [(150, True), (250, False)])
def test_an_open_file_does_not_wait_for_its_reader_for_ever(reads, is_kept):
    shelf = Shelf()
    shelf.held.next_use[:] = 1000 - np.arange(100)
    shelf.held.open_file[:50] = 1
    shelf.policy.expect(np.arange(1, 50))
    shelf.read([0, *(50 + np.arange(reads) % 50)])
    assert sorted(shelf.victims(50)) == list(range(50, 100) if is_kept else range(50))


def test_a_claim_that_has_lapsed_does_not_revive_when_the_cache_holds_more_blocks():
    shelf = Shelf()
    shelf.held.next_use[:] = 1000 - np.arange(100)
    shelf.held.open_file[:50] = 1
    shelf.policy.expect(np.arange(50))
    shelf.read(50 + np.arange(150) % 10)
    fewer = Holdings(*(column[:60] for column in shelf.held[:-1]))
    shelf.policy.spare_bytes(fewer, Pressure(100, 10, 0), 0)
    assert len(set(shelf.victims(50)) & set(range(50))) >= 49  # all but the one "being read"


@pytest.mark.parametrize("reached", [False, True])
def test_residents_are_not_stale_while_a_plan_reaches_others_as_old(reached):
    shelf = Shelf()
    shelf.read(range(100))
    shelf.policy.spare_bytes(shelf.held, Pressure(100, 10, 0), 0)  # makes them residents
    passing = np.arange(80, 90)
    shelf.held.dead[passing] = True
    assert shelf.victims(1) == passing.tolist()
    shelf.held.dead[passing] = False
    if reached:
        shelf.policy.expect(np.array([0]))
    shelf.policy.admit(passing)
    assert any(block < 80 for block in shelf.victims(5, capacity=90)) != reached


@pytest.mark.parametrize("name", ["shuffled", "change"])
def test_turning_the_clock_back_changes_nothing(name, monkeypatch):
    trace = simulate.TRACES[name](FILES)
    usual = fetched_share(trace)
    monkeypatch.setattr("cachefs.plan.policy._LATEST_TIME", 2 * FILES)
    assert fetched_share(trace) == pytest.approx(usual, abs=0.02)


def test_the_record_of_hits_stays_short_and_keeps_the_latest(monkeypatch):
    monkeypatch.setattr("cachefs.plan.policy._MOST_HIT_MARKS", 8)
    policy = Policy()
    for now in range(1, 50):
        policy._mark_hit(now, now)
        assert len(policy._hit_times) == len(policy._hit_ages) <= 8
        assert policy._hit_times[-1] == now
