"""The report's advice follows from its figures."""

from dataclasses import replace

import pytest

from cachefs.orders.pytorch.mounts import Traffic
from cachefs.orders.pytorch.report import WIDTH, Findings, render, summarize
from cachefs.orders.pytorch.timing import Times

# Four workers, busy all the time, keep the script waiting for 60 of 100 s.
BUSY = Times(
    training_s=100,
    waiting_s=60,
    restarting_s=1,
    epochs=3,
    first_stall_s=0.5,
    later_stall_s=0.25,
    workers=4,
    persistent_workers=False,
    ranks=1,
    samples=40_000,
    loading_s=400,
    computing_s=390,
    queued_s=0,
    helper_threads_s=0,
)
IDLE_ORIGIN = Traffic()
SLOW_ORIGIN = Traffic(origin_wait_s=300, origin_bytes=1 << 30, limit_bytes=1 << 30)
SMALL_CACHE = replace(SLOW_ORIGIN, full_caches=1, cache_bytes_needed=3 << 30)
CHECKS_ONLY = Traffic(origin_wait_s=300, checking_mounts=1)


def report(traffic=IDLE_ORIGIN, first_s=0, plans=3, cores=16, omp=None, **times):
    first = Traffic(origin_wait_s=first_s, origin_bytes=traffic.origin_bytes // 3 if traffic else 0)
    return summarize(Findings(replace(BUSY, **times), traffic, first, plans, 0, cores, omp))


CASES = [
    (report(waiting_s=5), "keeps_up", "keeps up"),
    (report(), "decoding", "up to num_workers=16"),
    (report(cores=4), "decoding", "All cores are in use"),
    (report(workers=256, computing_s=90, queued_s=300), "decoding", "about num_workers=16"),
    (report(computing_s=90, queued_s=300, helper_threads_s=80), "decoding", "OMP_NUM_THREADS=1"),
    (report(restarting_s=50), "workers", "persistent_workers=True"),
    (report(restarting_s=50, persistent_workers=True), "workers", "a longer one"),
    (report(SMALL_CACHE, 100, computing_s=50), "origin", "larger cache (--size 3.0GiB)"),
    (report(SMALL_CACHE, 100, plans=0, computing_s=50), "origin", "cachefs.announce()"),
    (report(SLOW_ORIGIN, 290, computing_s=50), "origin", "first epoch filled the cache"),
    (report(SLOW_ORIGIN, 100, computing_s=50), "origin", "it has room"),
    (report(CHECKS_ONLY, 100, computing_s=50), "origin", "--ttl inf"),
    (report(SLOW_ORIGIN), "decoding", "larger cache will not"),  # another job waited, not this one
    (report(computing_s=50), "other_io", "other than the origin"),
    (report(None, computing_s=50), "other_io", "cachefs doctor"),
    (report(loading_s=5, computing_s=5), "handover", "larger batches"),
]


@pytest.mark.parametrize(("result", "verdict", "advice"), CASES, ids=[case[2] for case in CASES])
def test_verdict_and_advice(result, verdict, advice):
    assert result["verdict"] == verdict
    assert advice in " ".join(result["advice"])
    assert sum(result["waiting_s_by_cause"].values()) == pytest.approx(result["waiting_s"])
    assert max(map(len, render(result).splitlines())) <= WIDTH


UNSUPPORTED = [
    (report(SLOW_ORIGIN, 100, computing_s=50), "larger cache"),
    (report(SMALL_CACHE, 290, computing_s=50), "larger cache"),  # it was full of other data
    (report(replace(SMALL_CACHE, cache_bytes_needed=1 << 29), 100, computing_s=50), "--size"),
    (report(SMALL_CACHE, 100, computing_s=190), "will not shorten"),
    (report(replace(CHECKS_ONLY, checking_mounts=0), 100, computing_s=50), "--ttl"),
    (report(omp="1", computing_s=90, queued_s=300, helper_threads_s=80), "OMP_NUM_THREADS"),
    (report(restarting_s=50, epochs=1), "persistent_workers"),
]


@pytest.mark.parametrize(("result", "advice"), UNSUPPORTED, ids=[case[1] for case in UNSUPPORTED])
def test_advice_that_the_figures_do_not_support_is_not_given(result, advice):
    assert result["advice"]
    assert advice not in " ".join(result["advice"])


@pytest.mark.parametrize(
    ("used_mib", "evicted_mib", "full"), [(103, 0, 0), (103, 50, 0), (800, 50, 1), (1000, 0, 1)]
)
def test_a_cache_is_full_only_if_it_lacks_room(used_mib, evicted_mib, full):
    counters = dict.fromkeys(("opens", "origin_wait_s", "origin_bytes", "evicted_bytes"), 0)
    before = {**counters, "opens_by_tier": {"origin": 0}, "ttl_s": 1, "bottleneck": None}
    sizes = {"used_bytes": used_mib, "evicted_bytes": evicted_mib, "limit_bytes": 1024}
    traffic = Traffic()
    traffic.count(before, {**before, **sizes})
    assert traffic.full_caches == full


def test_a_reader_of_rows_is_told_of_bytes_and_not_of_its_few_opens():
    rows = Traffic(
        opens=8, origin_opens=8, origin_bytes=3 << 30, ssd_bytes=9 << 29, missed_bytes=1 << 29
    )
    text = render(report(rows))
    assert "3.0 GiB read from the origin, 5.0 GiB asked for" in text
    assert "90.0% SSD, 10.0% origin" in text
    assert "opens" not in text
    assert "8 of 40,000 opens" in render(report(replace(rows, opens=40_000)))


def test_the_text_gives_the_wait_the_origins_part_and_the_stall():
    text = " ".join(render(report(SMALL_CACHE, 100, computing_s=100, restarting_s=0)).split())
    assert "60% of the time" in text
    assert "the origin 45.0 s 75%" in text
    assert "500 ms at the first, then 250 ms" in text
