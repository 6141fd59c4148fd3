import http.client
import socket

import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from cachefs.errors import CachefsError
from cachefs.service import metrics
from tests.cli.command import BOTTLENECK, SHARED, a_plan, a_status


def samples_in(text):
    families = text_string_to_metric_families(text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def scrape(address):
    connection = http.client.HTTPConnection(*address, timeout=30)
    try:
        connection.request("GET", "/metrics")
        return samples_in(connection.getresponse().read().decode())
    finally:
        connection.close()


def test_every_part_of_the_status_is_exported_but_no_name_of_a_file():
    plans = [a_plan(), a_plan(id=2, accuracy=None)]
    status = a_status(origin="/\udcff", plans=plans, shared=SHARED, bottleneck=BOTTLENECK)
    text = generate_latest(metrics.StatusCollector(lambda: status)).decode()
    samples = samples_in(text)
    assert samples["cachefs_opens_total", "ram"] == 700
    assert samples["cachefs_plan_stored_ahead_files", "2"] == 41_000
    assert ("cachefs_plan_accuracy_ratio", "2") not in samples
    assert samples["cachefs_shared_state", "down"] == 1
    assert samples["cachefs_shared_state", "up"] == 0
    assert samples["cachefs_needed_bytes",] == 600 << 30
    assert "# TYPE cachefs_origin_wait_seconds_total counter" in text
    assert "train.txt" not in text


def test_each_scrape_is_fresh_and_a_silent_client_blocks_nobody():
    counts = iter([5, 8])
    listener = metrics.listen(("127.0.0.1", 0))
    metrics.serve(listener, lambda: a_status(origin_bytes=next(counts)))
    address = listener.getsockname()
    with socket.create_connection(address):
        assert [scrape(address)["cachefs_origin_read_bytes_total",] for _ in "ab"] == [5, 8]


def test_an_open_that_is_taken_back_does_not_look_like_a_restart():
    counts = iter([5, 4, 6])
    collector = metrics.StatusCollector(lambda: a_status(opens_by_tier={"ram": next(counts)}))
    scrapes = [samples_in(generate_latest(collector).decode()) for _ in range(3)]
    assert [samples["cachefs_opens_total", "ram"] for samples in scrapes] == [5, 5, 6]


def test_a_taken_port_is_refused_with_the_remedy():
    with (
        metrics.listen(("127.0.0.1", 0)) as taken,
        pytest.raises(CachefsError, match=r"already in use; give --metrics"),
    ):
        metrics.listen(taken.getsockname())
