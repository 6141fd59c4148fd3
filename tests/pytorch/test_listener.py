"""What the process outside the script costs when the script is idle, or far ahead of it."""

import queue

from cachefs.orders.pytorch import listener, watcher
from cachefs.orders.pytorch.hook.link import Link
from tests.harness import eventually


def test_hooks_that_get_too_far_ahead_are_let_go_and_the_user_is_told(monkeypatch):
    monkeypatch.setattr(listener, "MAX_QUEUED_BYTES", 10_000)
    ear = listener.Listener()
    ear.start()
    link = Link(ear.address)
    for _ in range(50):  # what has been taken does not count
        link.send("order", guesses="x" * 1000)
        assert ear.next_event(10).kind == "order"
    eventually(lambda: link.send("order", guesses="x" * 1000) or not link.up)
    *orders, last = iter(lambda: ear.next_event(10), None)
    assert len(orders) >= 9 and "too far behind" in last.fields["text"]


def test_an_idle_script_wakes_the_watcher_once_in_five_seconds(monkeypatch):
    waits = []

    class Idle:
        def next_event(self, timeout_s):
            waits.append(timeout_s)
            if sum(waits) < 600:
                raise queue.Empty

    monkeypatch.setattr(watcher.time, "monotonic", lambda: sum(waits))
    watcher.Watcher(Idle(), [])._serve()
    assert waits[0] == watcher.LEARN_EVERY_S and len(waits) < 130
