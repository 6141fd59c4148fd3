"""The thread that acts on the hooks' events. Whatever fails here, the script goes on."""

from __future__ import annotations

import contextlib
import os
import queue
import sys
import threading
import time
from collections.abc import Iterator

from cachefs.channel import ChannelError
from cachefs.orders.pytorch.listener import Event, Listener
from cachefs.orders.pytorch.mounts import Traffic
from cachefs.orders.pytorch.planner import Planner
from cachefs.orders.pytorch.report import Findings
from cachefs.orders.pytorch.timing import Timing
from cachefs.printable import printable

LEARN_EVERY_S = 0.1
COUNT_EVERY_S = 5.0
LONGEST_REST_S = 5.0  # the mount keeps only so many opens for a reader that is late
MAX_MARKS = 256  # only the second epoch's is needed, but which that is shows only at the end
FINISH_TIMEOUT_S = 5.0  # a stuck daemon must not keep the command from returning


class Watcher:
    def __init__(self, listener: Listener, mountpoints: list[str]) -> None:
        self._listener = listener
        self._said: set[str] = set()
        self._planner = Planner(mountpoints, self._say)
        self._timing = Timing()
        self._planning = True
        self._marks: dict[int, Traffic | None] = {}  # the traffic until each epoch's start
        self._thread = threading.Thread(target=self._serve, name="watcher", daemon=True)

    def start(self) -> None:
        self._listener.start()
        self._thread.start()

    def finish(self) -> Findings | None:
        """Call once the listener has been stopped. None if no loader was seen."""
        self._thread.join(FINISH_TIMEOUT_S)
        times, planner = self._timing.times(), self._planner
        if times is None:
            return None
        later_starts_ns = self._timing.epoch_starts_ns()[1:]
        return Findings(
            times=times,
            traffic=planner.mounts.traffic,
            first_epoch=self._marks.get(later_starts_ns[0]) if later_starts_ns else None,
            plans=planner.plans,
            planned_files=planner.planned_files,
            cores=len(os.sched_getaffinity(0)),
            omp_threads=self._timing.omp_threads,
        )

    def _serve(self) -> None:
        learned_at = counted_at = heard_at = time.monotonic()
        busy = False
        while True:
            # A notebook may sit for days after a look at one batch.
            rest_s = min(max(time.monotonic() - heard_at, LEARN_EVERY_S), LONGEST_REST_S)
            with contextlib.suppress(queue.Empty):
                event = self._listener.next_event(0 if busy else rest_s)
                if event is None:
                    break
                self._handle(event)
                heard_at = time.monotonic()
            busy, now = False, time.monotonic()
            if self._planning:
                with self._contained():
                    if now - learned_at >= LEARN_EVERY_S:
                        learned_at = now
                        self._planner.learn()
                    if heard_at - counted_at >= COUNT_EVERY_S:
                        counted_at = now
                        self._planner.mounts.count_traffic()
                    busy = self._planner.work()
        with self._contained():
            self._planner.finish()
        self._planner.mounts.close()

    def _handle(self, event: Event) -> None:
        handler = f"on_{event.kind}"
        if hasattr(self._timing, handler):
            getattr(self._timing, handler)(event.pid, event.fields)
        if event.kind == "notice":
            self._say(event.fields["text"])
        elif event.kind == "sync":
            event.reply(**self._planner.reply(event.pid))
        elif self._planning:
            if event.kind == "epoch":
                with self._contained():
                    self._planner.learn()
            elif event.fields.get("begins") and len(self._marks) < MAX_MARKS:
                with self._contained():
                    self._planner.mounts.count_traffic()
                    self._marks[event.fields["start"]] = self._planner.mounts.traffic
            with self._contained():
                getattr(self._planner, handler)(event.pid, event.fields)

    @contextlib.contextmanager
    def _contained(self) -> Iterator[None]:
        try:
            yield
        except ChannelError as error:
            if not self._planner.recover():
                self._say(f"an epoch goes unplanned, but the script goes on: {error}")
        except Exception as error:
            self._say(f"stopped planning, but the script goes on: {error!r}")
            self._planning = False
            self._planner.mounts.close()

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            with contextlib.suppress(OSError):
                sys.stderr.write(f"cachefs: {printable(message)}\n")
                sys.stderr.flush()
