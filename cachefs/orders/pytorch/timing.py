"""Adds up where the script's time went, from the hook's `pass`, `step` and `fetch` events."""

from __future__ import annotations

import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

NS_PER_S = 1e9
GLIMPSE_BATCHES = 2  # a pass as short only looks at a batch or checks the model, and is no epoch
GLIMPSE_SHARE = 0.1  # of the longest pass, likewise


@dataclass(frozen=True)
class Times:
    """Seconds are averages over the training processes (ranks), unless they say otherwise."""

    training_s: float  # from the first loader's start to the last batch
    waiting_s: float  # of that, inside the loaders
    restarting_s: float  # of that, for workers to start or stop
    epochs: int  # of the loader with the most batches, as are the next four
    first_stall_s: float
    later_stall_s: float | None  # the median
    workers: int  # of all ranks
    persistent_workers: bool
    ranks: int
    samples: int  # this and the rest are sums over all workers
    loading_s: float
    computing_s: float  # of `loading_s`, on a core
    queued_s: float  # of `loading_s`, ready but without a core
    helper_threads_s: float  # CPU time of the workers' other threads


@dataclass
class _Start:
    at_ns: int
    stall_ns: int
    workers: list[int] | None = None  # None until the first batch has come


@dataclass
class _Epoch:
    at_ns: int
    batches: int = 0


@dataclass
class _Loader:
    # Shared with the loaders that take the same samples, as one that resumes an epoch does.
    epochs: list[_Epoch] = field(default_factory=list)
    workers: list[int] = field(default_factory=list)
    persistent: bool = False
    starts: list[_Start] = field(default_factory=list)
    batches: int = 0


class Timing:
    def __init__(self) -> None:
        self._loaders: defaultdict[tuple[int, str], _Loader] = defaultdict(_Loader)
        self._spans: dict[int, list[int]] = {}
        self._first_fetch_ns: dict[int, int] = {}
        self._workers: set[int] = set()
        self._sums: defaultdict[str, int] = defaultdict(int)
        self._epochs: defaultdict[tuple[Any, ...], list[_Epoch]] = defaultdict(list)
        self.omp_threads: str | None = None

    def on_pass(self, pid: int, event: dict[str, Any]) -> None:
        loader = self._loaders[pid, event["loader"]]
        loader.workers, loader.persistent = event["workers"], event["persistent"]
        loader.epochs = self._epochs[pid, event["dataset"], event["sampled"]]
        self._workers.update(loader.workers)
        self.omp_threads = event["omp_threads"]

    def on_step(self, pid: int, event: dict[str, Any]) -> None:
        loader, start, end = self._loaders[pid, event["loader"]], event["start"], event["end"]
        self._spans.setdefault(pid, [start, end])[1] = end
        self._sums["waiting"] += end - start
        if event["phase"] == "start":
            loader.starts.append(_Start(start, end - start))
        elif event["phase"] == "batch":
            loader.batches += 1
            if event["begins"] or not loader.epochs:
                loader.epochs.append(_Epoch(start))
            loader.epochs[-1].batches += 1
            if loader.starts and loader.starts[-1].workers is None:
                loader.starts[-1].stall_ns += end - start
                loader.starts[-1].workers = loader.workers
        elif loader.workers:
            self._sums["stopping"] += end - start

    def on_fetch(self, pid: int, event: dict[str, Any]) -> None:
        self._first_fetch_ns.setdefault(pid, event["start"])
        wall = event["end"] - event["start"]
        queued = min(wall, event["queued"])
        # In the training process, other threads' work is not the loader's.
        helpers = max(0, event["process_cpu"] - event["cpu"]) if pid in self._workers else 0
        self._sums["samples"] += len(event["indices"])
        self._sums["loading"] += wall
        self._sums["queued"] += queued
        self._sums["computing"] += min(wall - queued, event["cpu"] + helpers)
        self._sums["helpers"] += helpers

    def times(self) -> Times | None:
        """None if no loader gave a batch."""
        if not any(loader.batches for loader in self._loaders.values()):
            return None
        name, main = self._main()
        peers = [loader for key, loader in self._loaders.items() if key[1] == name]
        stalls = [start.stall_ns / NS_PER_S for start in main.starts]
        starts = [start for loader in self._loaders.values() for start in loader.starts]
        restarting_ns = sum(map(self._launch_ns, starts)) + self._sums["stopping"]
        ranks = len(self._spans)
        return Times(
            training_s=sum(end - start for start, end in self._spans.values()) / ranks / NS_PER_S,
            waiting_s=self._sums["waiting"] / ranks / NS_PER_S,
            restarting_s=restarting_ns / ranks / NS_PER_S,
            epochs=len(self.epoch_starts_ns()),
            first_stall_s=stalls[0] if stalls else 0.0,
            later_stall_s=statistics.median(stalls[1:]) if stalls[1:] else None,
            workers=sum(len(loader.workers) for loader in peers),
            persistent_workers=main.persistent,
            ranks=ranks,
            samples=self._sums["samples"],
            loading_s=self._sums["loading"] / NS_PER_S,
            computing_s=self._sums["computing"] / NS_PER_S,
            queued_s=self._sums["queued"] / NS_PER_S,
            helper_threads_s=self._sums["helpers"] / NS_PER_S,
        )

    def epoch_starts_ns(self) -> list[int]:
        """The `start` of each step that began an epoch. Call it only if there are `times`."""
        epochs = self._main()[1].epochs
        longest = max((epoch.batches for epoch in epochs), default=0)
        glimpse = min(max(GLIMPSE_BATCHES, GLIMPSE_SHARE * longest), longest / 2)
        return [epoch.at_ns for epoch in epochs if epoch.batches > glimpse]

    def _main(self) -> tuple[str, _Loader]:
        (_, name), main = max(self._loaders.items(), key=lambda item: item[1].batches)
        return name, main

    def _launch_ns(self, start: _Start) -> int:
        """The part of a stall before the first worker began to load; 0 if they were running."""
        began = [self._first_fetch_ns[w] for w in start.workers or () if w in self._first_fetch_ns]
        return min(max(0, min(began, default=0) - start.at_ns), start.stall_ns)
