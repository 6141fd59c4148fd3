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
SLOW_ORIGIN = Traffic(origin_wait_s=300, origin_bytes=1 << 30)
SMALL_CACHE = replace(SLOW_ORIGIN, evicted_bytes=1 << 29, cache_bytes_needed=3 << 30)


def report(traffic=IDLE_ORIGIN, first_s=0, plans=3, cores=16, **times):
    return summarize(Findings(replace(BUSY, **times), traffic, first_s, plans, 0, cores))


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
    (report(SLOW_ORIGIN), "decoding", "larger cache will not"),  # another job waited, not this one
    (report(computing_s=50), "other_io", "not by the origin"),
    (report(None, computing_s=50), "other_io", "cachefs doctor"),
    (report(loading_s=5, computing_s=5), "handover", "larger batches"),
]


@pytest.mark.parametrize(("result", "verdict", "advice"), CASES, ids=[case[2] for case in CASES])
def test_verdict_and_advice(result, verdict, advice):
    assert result["verdict"] == verdict
    assert advice in " ".join(result["advice"])
    assert sum(result["waiting_s_by_cause"].values()) == pytest.approx(result["waiting_s"])
    assert max(map(len, render(result).splitlines())) <= WIDTH


def test_the_text_gives_the_wait_the_origins_part_and_the_stall():
    text = " ".join(render(report(SMALL_CACHE, 100, computing_s=100, restarting_s=0)).split())
    assert "60% of the time" in text
    assert "the origin 45.0 s 75%" in text
    assert "500 ms at the first, then 250 ms" in text
