import numpy as np
import pytest

from cachefs.infer.trails import OPEN_DTYPE, Trails


@pytest.mark.parametrize("at_once", [1, 70, 400])
def test_a_trail_starts_anew_when_files_come_round_but_not_when_one_is_reopened(at_once):
    first, second = [*range(1, 401), 390, 300, *range(401, 500)], [7, 450, 3, 499, 20, 450, 9]
    trails = Trails()
    for entries in (first, second):
        opens = np.zeros(len(entries), OPEN_DTYPE)
        opens["entry"] = entries
        for start in range(0, len(opens), at_once):
            trails.take(opens[start : start + at_once], 0.0)
        assert [trail.entries for trail in trails.unexplained()] == [entries]


@pytest.mark.parametrize("at_once", [1, 70, 450, 2000])
def test_a_finder_that_comes_late_sees_the_latest_pass_alone(at_once):
    passes = [np.random.default_rng(seed).permutation(400) + 1 for seed in range(3)]
    opens = np.zeros(3 * 400 + 64, OPEN_DTYPE)
    opens["entry"] = np.concatenate([*passes, passes[-1][:64]])
    trails = Trails()
    for start in range(0, len(opens), at_once):
        trails.take(opens[start : start + at_once], 0.0)
    assert [trail.entries for trail in trails.unexplained()] == [passes[-1][:64].tolist()]
