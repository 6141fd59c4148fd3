import itertools
import random

import numpy as np
import pytest

from cachefs.plan.follower import Follower
from cachefs.plan.plan import DONE, DORMANT, FOLLOWING, SEEN, WAITING, Plan

PATIENCE = 1000


class Stage:
    """A follower with a clock, which is told of opens a few at a time, as in the daemon."""

    def __init__(self):
        self.follower, self.now = Follower(), 0.0
        self._numbers = itertools.count(1)

    def plan(self, files, group=None, uid=0):
        plan = Plan(next(self._numbers), "list", group, uid)
        plan.extend(files)
        self.follower.add(plan, self.now)
        self.follower.seal(plan)
        return plan

    def play(self, opens, tick_s=0.05):
        """Takes (file, thread) pairs, or files for one thread. Returns the share predicted."""
        opens, verdicts = [o if isinstance(o, tuple) else (o, 1) for o in opens], []
        for start in range(0, len(opens), 50):
            files, threads = zip(*opens[start : start + 50], strict=True)
            self.now += tick_s
            verdicts += self.follower.observe(list(files), list(threads), self.now)
            self.follower.age(self.now, PATIENCE)
        return sum(verdicts) / len(verdicts)

    def rest(self, seconds):
        self.now += seconds
        self.follower.age(self.now, PATIENCE)


@pytest.fixture
def stage():
    return Stage()


def shuffled(count, seed, first=1):
    return random.Random(seed).sample(range(first, first + count), count)


def loader(files, workers, batch, first_thread=100, seed=0):
    """A DataLoader's opens: batches dealt in turn, two ahead for each worker, at uneven speeds."""
    rng, opens = random.Random(seed), []
    batches = [files[start : start + batch] for start in range(0, len(files), batch)]
    ends, delivered = [0.0] * workers, []
    for number, members in enumerate(batches):
        worker, asked = number % workers, number - 2 * workers
        at, pace = max(ends[worker], delivered[asked] if asked >= 0 else 0), rng.expovariate(1)
        opens += [
            (at + pace * (n + 1), file, first_thread + worker) for n, file in enumerate(members)
        ]
        ends[worker] = opens[-1][0]
        delivered.append(max([ends[worker], *delivered[-1:]]))
    return [(file, thread) for _, file, thread in sorted(opens)]


def in_turn(*jobs):
    return [
        (file, thread) for files in zip(*jobs, strict=True) for thread, file in enumerate(files)
    ]


def test_one_reader_is_followed_from_its_first_open(stage):
    files = shuffled(1000, 0)
    plan = stage.plan(files)
    assert stage.play(files[:400]) == 1
    assert (plan.state, plan.rear, plan.front) == (FOLLOWING, 400, 400)
    stage.play(files[400:])
    assert plan.state == DONE


@pytest.mark.parametrize(("workers", "batch"), [(2, 32), (16, 1), (256, 8), (256, 32)])
@pytest.mark.parametrize("times", [1, 2], ids=["opened once", "opened twice"])
def test_the_place_is_kept_with_workers_far_out_of_order(stage, workers, batch, times):
    files = shuffled(max(5 * workers * batch, 4000), 0)
    plan, following = stage.plan(files), stage.plan(shuffled(len(files), 1))
    opens = [each for each in loader(files, workers, batch) for _ in range(times)]
    half = len(opens) // 2
    assert stage.play(opens[:half], tick_s=0.002) > 0.9
    unread = sorted(plan.find(file) for file in set(files) - {file for file, _ in opens[:half]})
    assert (plan.state, following.state) == (FOLLOWING, WAITING)
    assert unread[0] - 2 * workers * batch <= plan.rear <= unread[0]
    assert plan.front <= unread[0] + (2 * workers + 1) * batch
    assert stage.play(opens[half:], tick_s=0.002) > 0.99
    stage.rest(3)
    assert (plan.state, following.state) == (DONE, WAITING)


@pytest.mark.parametrize("listed", [False, True], ids=["labels unlisted", "labels listed"])
def test_labels_beside_images_do_not_lose_the_place(stage, listed):
    images = shuffled(2000, 0)
    plan = stage.plan([f for i in images for f in (i, i + 5000)] if listed else images)
    opens = [(f, thread) for i, thread in loader(images, 4, 16) for f in (i, i + 5000)]
    assert stage.play(opens[:3000]) > (0.98 if listed else 0.48)
    assert plan.state == FOLLOWING
    assert plan.front / len(plan) == pytest.approx(0.75, abs=0.07)
    assert plan.predicted > 0.98 * plan.opens


def test_the_next_epoch_waits_for_this_one_and_then_takes_over(stage):
    orders = [shuffled(2000, epoch) for epoch in range(3)]
    plans = [stage.plan(order) for order in orders]
    stage.play(orders[0][:1500])
    assert list(stage.follower.delays().values()) == [0, 500, 2500]
    next_use = stage.follower.next_use(np.arange(2001))
    assert next_use[orders[0][1600]] == 100
    assert next_use[orders[0][0]] == 500 + orders[1].index(orders[0][0])
    stage.play(orders[0][1500:])
    assert stage.play(loader(orders[1], 4, 16)[:500]) > 0.97
    assert [plan.state for plan in plans] == [DONE, FOLLOWING, WAITING]


def test_many_epochs_announced_at_once_all_get_their_turn(stage):
    orders = [shuffled(1500, epoch) for epoch in range(6)]
    plans, validation = [stage.plan(order) for order in orders], shuffled(100, 0, first=5000)
    stage.plan(validation)
    for order, plan in zip(orders, plans, strict=True):
        assert plan.state == WAITING
        assert stage.play(order) == 1
        assert stage.play(validation) > 0.9


def test_eight_ranks_are_followed_each_in_its_own_list(stage):
    epochs = [[shuffled(8000, epoch)[rank::8] for rank in range(8)] for epoch in range(2)]
    now, later = ([stage.plan(files) for files in slices] for slices in epochs)
    assert stage.play(in_turn(*epochs[0])[:4000]) > 0.99
    assert [(plan.state, plan.front) for plan in now] == [(FOLLOWING, 500)] * 8
    assert [stage.follower.delays()[plan] for plan in later] == [500] * 8
    stage.play(in_turn(*epochs[0])[4000:])
    assert stage.play(in_turn(*epochs[1])[:4000]) > 0.99
    assert [(plan.state, plan.front) for plan in later] == [(FOLLOWING, 500)] * 8
    assert stage.follower.reader_count() == 8


@pytest.mark.parametrize("dropped", [0, 20], ids=["whole", "last batch dropped"])
def test_a_fixed_order_is_followed_again_each_epoch(stage, dropped):
    files = shuffled(2000, 0)
    plan = stage.plan(files)
    for epoch in range(3):
        opens = loader(files[: len(files) - dropped], 4, 20, first_thread=100 * epoch, seed=epoch)
        assert stage.play(opens[:1000]) > 0.97
        assert plan.state == FOLLOWING
        assert 800 < plan.rear <= 1000 <= plan.front < 1200
        stage.play(opens[1000:])


def test_a_resumed_run_is_found_in_the_middle(stage):
    files = shuffled(2000, 0)
    plan = stage.plan(files)
    assert stage.play(files[1200:1500]) > 0.98
    assert plan.rear == 1500


def test_a_process_for_each_file_is_followed(stage):
    files = shuffled(1000, 0)
    plan = stage.plan(files)
    assert stage.play([(file, 10 + n) for n, file in enumerate(files[:600])]) == 1
    assert plan.rear == 600


def test_a_script_that_ignores_the_order_puts_the_plan_to_sleep(stage):
    files = shuffled(5000, 0)
    plan = stage.plan(files)
    assert stage.play(loader(shuffled(5000, 1), 4, 16)) < 0.02
    assert plan.state == DORMANT
    assert np.isinf(stage.follower.next_use(np.arange(5001))).all()
    stage.play(files[:200])
    assert (plan.state, plan.front) == (FOLLOWING, 200)


@pytest.mark.parametrize("early", [False, True], ids=["announced after", "announced before"])
def test_a_plan_is_taken_up_at_once_after_reads_that_fitted_none(stage, early):
    stage.plan(shuffled(2000, 0))
    stage.play(shuffled(2000, 0))
    plan = stage.plan(shuffled(2000, 1)) if early else None
    stage.play(shuffled(200, 0, first=5000))
    plan = plan or stage.plan(shuffled(2000, 1))
    assert stage.play(shuffled(2000, 1)[:20]) == 1
    assert plan.front == 20


def test_files_listed_many_times_are_followed_by_position(stage):
    files = random.Random(0).choices(range(1, 200), k=3000)
    plan = stage.plan(files)
    assert stage.play(files[:2000]) > 0.99
    assert plan.front == 2000
    assert stage.follower.next_use(np.arange(200))[files[2000]] == 0


def test_the_same_list_again_takes_the_place_of_the_first(stage):
    stage.plan(shuffled(100, 0))
    again = stage.plan(shuffled(100, 0))
    assert stage.follower.plans == [again]


def test_an_unread_plan_sleeps_although_another_job_keeps_to_its_own(stage):
    abandoned = stage.plan(shuffled(3000, 0, first=10_000))
    for epoch in range(2):
        assert abandoned.state == WAITING
        stage.plan(shuffled(3000, epoch))
        stage.play(shuffled(3000, epoch))
    assert abandoned.state == DORMANT


def test_a_worker_that_tells_its_order_late_does_not_wait_for_the_others_to_finish(stage):
    order = shuffled(1000, 0)
    stage.plan(order[::2], "first worker")
    stage.play(order[:10:2])
    late = stage.plan(order[1::2], "second worker")
    assert stage.follower.delays()[late] == 0
    stage.play(order[10:200:2])  # it did not start after all
    assert stage.follower.delays()[late] == 400


def test_a_validation_list_stays_awake_through_the_epoch_before_it(stage):
    validation = stage.plan(shuffled(300, 0, first=10_000))
    stage.plan(shuffled(5000, 0))
    stage.play(shuffled(5000, 0))
    assert stage.follower.delays() == {validation: 0}


@pytest.mark.parametrize("read", [0, 1000], ids=["never begun", "cut short"])
def test_an_epoch_that_was_left_gives_way_soon_after_the_next_begins(stage, read):
    left, taken = stage.plan(shuffled(5000, 0)), stage.plan(shuffled(5000, 1))
    stage.play(shuffled(5000, 0)[:read] + shuffled(5000, 1)[:500], tick_s=0.5)
    assert (left.state, taken.state) == (DORMANT, FOLLOWING)


def test_two_jobs_on_one_dataset_both_stay_followed(stage):
    orders = shuffled(5000, 0), shuffled(5000, 1)
    plans = [stage.plan(order) for order in orders]
    assert stage.play(in_turn(*orders)[:8000]) == 1
    assert [(plan.state, plan.front) for plan in plans] == [(FOLLOWING, 4000)] * 2


def test_a_group_drops_its_earlier_epochs(stage):
    stage.plan(shuffled(1000, 0), "rank 0")
    plans = [stage.plan(shuffled(1000, 1), "rank 0"), stage.plan(shuffled(1000, 2), "rank 1")]
    stage.play(shuffled(1000, 1)[:100])
    assert stage.follower.plans == plans


def test_another_users_group_of_the_same_name_is_left_alone(stage):
    theirs = stage.plan(shuffled(1000, 0, first=5000), "train", uid=1)
    ours = stage.plan(shuffled(1000, 0), "train")
    stage.play(shuffled(1000, 0)[:100])
    assert stage.follower.plans == [theirs, ours]
    assert stage.follower.predecessors(ours) == []


def test_a_paused_next_epoch_resumes_once_this_one_is_read(stage):
    plans = [stage.plan(shuffled(1000, 0)), stage.plan(shuffled(1000, 1))]
    plans.append(stage.plan(shuffled(1000, 0, first=5000)))
    for plan in plans:
        plan.paused = True
    stage.play(shuffled(1000, 0)[:10])
    assert [plan.paused for plan in plans] == [False, False, True]


def test_eviction_sends_the_look_ahead_back_but_never_into_the_window(stage):
    plan = stage.plan(shuffled(1000, 0))
    stage.play(shuffled(1000, 0)[:100])
    plan.fetched_to = 900
    stage.follower.reopen(500, window=50)
    assert plan.fetched_to == 600
    stage.follower.reopen(10, window=50)
    assert plan.fetched_to == 150


def test_plans_do_not_pile_up(stage):
    for epoch in range(100):
        stage.plan(shuffled(50, epoch))
        stage.play(shuffled(50, epoch))
    assert len(stage.follower.plans) < 40


@pytest.mark.parametrize("count", [30, 3000])
def test_a_search_for_many_files_agrees_with_a_scan_whatever_the_index_lacks(count):
    rng, plan = np.random.default_rng(0), Plan(1, "", None, 0)
    plan.extend(rng.integers(1, 500, 1500))
    plan.reindex()
    plan.extend(rng.integers(1, 600, 300))
    for position in range(0, 1800, 50):
        plan.replace(position, rng.integers(1, 600))
    plan.marks[rng.random(1800) < 0.4] = SEEN
    files, unseen = np.sort(rng.integers(1, 650, count)), plan.unseen(200, 1800)
    expected = [[*unseen[plan.files[unseen] == file], -1][0] for file in files]
    assert plan.find_all(files, 200, unless=SEEN).tolist() == expected
