"""Opens are matched to samples only when that is certain, and predictions answer to them."""

from cachefs.orders.pytorch.opens import KEPT_S, OpenLog
from cachefs.orders.pytorch.samples import MAX_INDEX, TRIAL_SAMPLES, SampleFiles

THREAD, OTHER = 41, 42


def fetch(indices, stamps_s, start_s=10, end_s=20):
    stamps = [stamp * 1e9 for stamp in stamps_s]
    span = {"start": start_s * 1e9, "end": end_s * 1e9}
    return {"threads": [THREAD], "indices": indices, "stamps": stamps, **span}


def log_of(*opens):
    log = OpenLog()
    log.add(*map(list, zip(*opens, strict=True)))
    return log


def test_opens_go_to_the_sample_that_their_thread_was_loading():
    log = log_of(
        (THREAD, 9, b"before"),
        (THREAD, 12, b"a"),
        (OTHER, 12.1, b"foreign"),
        (THREAD, 12.2, b"a"),
        (THREAD, 12.3, b"b"),
        (THREAD, 16, b"c"),
        (THREAD, 22, b"later"),
    )
    assert log.claim(fetch([7, 8, 9], [11, 13, 15])).samples == [
        (7, [b"a", b"b"]),
        (8, []),
        (9, [b"c"]),
    ]
    assert log.claim(fetch([1], [21], 20, 30)).samples == [(1, [b"later"])]


def test_without_stamps_opens_are_shared_out_only_if_they_divide_evenly():
    opens = [(THREAD, 11 + n, b"%d" % n) for n in range(4)]
    assert log_of(*opens).claim(fetch([5, 6], [])).samples == [(5, [b"0", b"1"]), (6, [b"2", b"3"])]
    assert log_of(*opens).claim(fetch([5, 6, 7], [])).samples == []


def test_a_batch_whose_opens_may_be_missing_teaches_nothing():
    lossy, old = log_of((THREAD, 12, b"a")), log_of((THREAD, 12, b"a"))
    lossy.note_gap(11)
    old.prune(13 + KEPT_S)
    assert lossy.claim(fetch([0], [10])).samples == old.claim(fetch([0], [10])).samples == []


def tried(opened_for, same_file=lambda one, other: False):
    files = SampleFiles(same_file)
    for index in range(100):
        files.guess(index, [b"guess%d" % index])
    for index in range(TRIAL_SAMPLES):
        files.observe(index, opened_for(index))
    return files


def test_right_guesses_settle_samples_not_yet_seen():
    files = tried(lambda index: [b"guess%d" % index])
    assert files.is_settled(99)
    assert files.files([99, 99, 0]) == [b"guess99", b"guess0"]


def test_incomplete_guesses_serve_until_a_sample_is_seen():
    files = tried(lambda index: [b"guess%d" % index, b"label"])
    assert not files.is_settled(99)
    assert files.files([99, 0]) == [b"guess99", b"guess0", b"label"]


def test_wrong_guesses_are_dropped():
    assert tried(lambda index: [b"real%d" % index]).files([99, 0]) == [b"real0"]


def test_a_guess_that_is_a_link_to_the_opened_file_is_right():
    files = tried(lambda index: [b"real%d" % index], lambda one, other: one[5:] == other[4:])
    assert files.files([99]) == [b"guess99"]


def test_a_rearranged_dataset_voids_what_was_learned():
    files = tried(lambda index: [b"guess%d" % index])
    files.guess(0, [b"moved"])
    assert files.files([0]) == [b"moved"]


def test_indices_that_are_no_positions_are_ignored():
    files = SampleFiles(lambda one, other: False)
    for index in (-1, MAX_INDEX, 1 << 60):
        files.guess(index, [b"a"])
        files.observe(index, [b"a"])
        assert files.files([index]) == []


def test_a_file_that_each_worker_opens_once_is_no_sign_of_erratic_samples():
    files = SampleFiles(lambda one, other: False)
    for first in range(3):
        for index in range(100):
            files.observe(index, [b"rows.h5"] if index == first else [])
    assert not files.erratic
    files.shared.add(b"rows.h5")
    assert files.files(list(range(100))) == []


def test_opens_that_nobody_claims_are_bounded(monkeypatch):
    monkeypatch.setattr("cachefs.orders.pytorch.opens.MOST_OPENS", 4)
    log = log_of(*((THREAD, 11 + n, b"%d" % n) for n in range(6)))
    assert log.claim(fetch([0], [10])) == ([b"4", b"5"], [])
