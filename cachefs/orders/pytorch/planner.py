"""Turns each loader's orders of indices into plans, once, and as early as their files are known.

The current epoch is announced with whatever is known. The next one waits until nothing more can
be learned of it: at once if the guesses prove exact, else when the first epoch has been read.
Used by the watcher's thread only; `work` is done in pieces so that events never wait long.
"""

from __future__ import annotations

import os
import time
import uuid
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from cachefs.orders.announce import PATHS_PER_MESSAGE, Announcement
from cachefs.orders.pytorch.mounts import Mounts
from cachefs.orders.pytorch.opens import OpenLog
from cachefs.orders.pytorch.samples import SampleFiles

PATIENCE_SAMPLES = 1000  # that may open nothing before the user hears of it
SETTLED_PER_WORK = 20_000  # indices checked in one piece of work
RECOVERY_PAUSE_S = 0.5
MAX_RECOVERIES = 3  # in one epoch of one loader, so that a mount that stays dead is let be


@dataclass
class _Order:
    epoch: int
    indices: array[int] = field(default_factory=lambda: array("q"))
    whole: bool = False
    repeat: bool = False
    settled: int = 0  # so many of the first indices have files that are known for good
    loaded: int = 0  # samples reported so far; about the reader's place
    sent: int = 0
    plan: Announcement | None = None
    done: bool = False
    withdrawn: bool = False
    recoveries: int = 0

    def announce_again(self) -> None:
        """The part that is still to be read becomes a new plan."""
        self.sent, self.plan, self.done = min(self.loaded, len(self.indices)), None, False


@dataclass
class _Loader:
    pid: int
    name: str
    dataset: str
    files: SampleFiles
    group: str = field(default_factory=lambda: f"run-{uuid.uuid4().hex[:12]}")
    places: list[str] = field(default_factory=list)
    epochs: int = 0
    reading: bool = False
    current: _Order | None = None
    upcoming: _Order | None = None


class Planner:
    def __init__(self, mountpoints: list[str], say: Callable[[str], None]) -> None:
        self._say = say
        self._loaders: dict[tuple[int, str], _Loader] = {}
        self._datasets: dict[tuple[int | None, str], SampleFiles] = {}
        self._by_worker: dict[int, _Loader] = {}
        self._by_dataset: dict[tuple[int, int], _Loader] = {}  # for loaders without workers
        self._fetches: list[tuple[_Loader, dict[str, Any]]] = []
        self._log = OpenLog()
        self._resume_at: float | None = None
        self.mounts = Mounts(mountpoints, self._log, say)
        self.plans = 0
        self.planned_files = 0

    def on_pass(self, pid: int, event: dict[str, Any]) -> None:
        key = None if event["sharded"] else pid, event["dataset"]
        files = self._datasets.setdefault(key, SampleFiles(self.mounts.same_file))
        name = event["loader"] + (f" rank {event['rank']}" if event["rank"] else "")
        loader = self._loaders.setdefault((pid, event["loader"]), _Loader(pid, name, key[1], files))
        loader.files, loader.places, loader.reading = files, event["places"], True
        self._by_worker.update(dict.fromkeys(event["workers"], loader))
        self._by_dataset[pid, event["dataset_id"]] = loader
        self.mounts.watch_for(loader.places)

    def on_epoch(self, pid: int, event: dict[str, Any]) -> None:
        loader = self._loaders[pid, event["loader"]]
        upcoming, loader.upcoming = loader.upcoming, None
        foreseen = upcoming if event["foreseen"] else None
        stale = not foreseen and (event["interrupted"] or (upcoming and upcoming.plan))
        loader.current = foreseen or _Order(loader.epochs)
        loader.epochs += 1
        if stale:
            self.mounts.cancel(loader.group)
        if not self.mounts.mountpoint:
            self.mounts.watch_for(loader.places)

    def on_order(self, pid: int, event: dict[str, Any]) -> None:
        loader = self._loaders[pid, event["loader"]]
        if event.get("upcoming") and not loader.upcoming:
            loader.upcoming = _Order(loader.epochs, repeat=event["repeat"])
        order = loader.upcoming if event.get("upcoming") else loader.current
        assert order
        order.indices.extend(event["indices"])
        order.whole = event["last"]
        place = self.mounts.locator.place
        for index, paths in zip(event["indices"], event["guesses"] or (), strict=False):
            places = map(place, filter(None, os.fsencode(paths).split(b"\0")))
            loader.files.guess(index, list(filter(None, places)))

    def on_abandon(self, pid: int, event: dict[str, Any]) -> None:
        self._drop(self._loaders[pid, event["loader"]])

    def on_step(self, pid: int, event: dict[str, Any]) -> None:
        loader = self._loaders.get((pid, event["loader"]))
        if loader and event["phase"] == "end":
            loader.reading = False

    def on_fetch(self, pid: int, event: dict[str, Any]) -> None:
        loader = self._by_worker.get(pid) or self._by_dataset.get((pid, event["dataset_id"]))
        if loader and loader.current:
            loader.current.loaded += len(event["indices"])
        if loader and self.mounts.mountpoint:
            self._fetches.append((loader, event))

    def on_gone(self, pid: int, event: dict[str, Any]) -> None:
        self._by_worker.pop(pid, None)
        for key in [key for key in self._loaders if key[0] == pid]:
            self._drop(self._loaders.pop(key))
            if not self._loaders:
                self.finish()

    def learn(self) -> None:
        """Match the batches reported so far with the opens, and act on what that shows."""
        self.mounts.read_opens()
        fetches, self._fetches = self._fetches, []
        for loader, fetch in fetches:
            refuted = loader.files.guesses_refuted
            for index, places in self._log.claim(fetch):
                loader.files.observe(index, places)
            if loader.files.guesses_refuted and not refuted:
                self._withdraw(loader.files)
            if loader.files.erratic:
                self._say(f"{loader.dataset} opens other files for an index each time: no plan")
        self._check_mount_is_read(after_samples=PATIENCE_SAMPLES)
        self._log.prune(time.monotonic())

    def work(self) -> bool:
        """Announce a piece of each loader's orders. False if there was nothing to do."""
        if self._resume_at is not None:
            if time.monotonic() < self._resume_at:
                return False
            self._resume_at = None
            self._resume()
        return sum(map(self._advance, self._loaders.values())) > 0

    def recover(self) -> bool:
        """Start afresh after a daemon's failure, with which plans may have been lost.

        False if that has been tried too often, and some epoch is left unplanned.
        """
        self.mounts.close()
        self._fetches.clear()
        orders = [loader.current for loader in self._loaders.values() if loader.current]
        for order in orders:
            order.recoveries += 1
            order.done = True
        for loader in self._loaders.values():
            if loader.upcoming:
                loader.upcoming.announce_again()
        hopeful = [order.recoveries <= MAX_RECOVERIES for order in orders]
        self._resume_at = time.monotonic() + RECOVERY_PAUSE_S if any(hopeful) else None
        return all(hopeful)

    def finish(self) -> None:
        """Leave no plan and no session behind."""
        for loader in self._loaders.values():
            self._drop(loader)
        self.learn()
        self.mounts.count_traffic()
        self.mounts.close()
        self._check_mount_is_read(after_samples=1)

    def _resume(self) -> None:
        for loader in self._loaders.values():
            self.mounts.watch_for(loader.places)
            self.mounts.cancel(loader.group)  # whatever has survived would be a twin
            order = loader.current
            if order and not order.withdrawn and order.recoveries <= MAX_RECOVERIES:
                order.announce_again()

    def _check_mount_is_read(self, after_samples: int) -> None:
        datasets = self._datasets.values()
        unread = not any(files.files_seen for files in datasets) and not self.mounts.bypassed
        if unread and sum(files.samples_seen for files in datasets) >= after_samples:
            self._say(
                "loading samples opens no file on the mount, so nothing is fetched ahead; "
                "if the script reads the origin's own path, point it to the mount"
            )

    def _advance(self, loader: _Loader) -> bool:
        if loader.current and not loader.current.done:
            return self._announce(loader, loader.current)
        order = loader.upcoming
        if not order or not order.whole or order.done or not self.mounts.mountpoint:
            return False
        if order.repeat and loader.reading:
            return False  # two equal plans at once would leave the daemon unsure which is read
        start, size = order.settled, len(order.indices)
        stop = min(size, start + SETTLED_PER_WORK)
        while order.settled < stop and loader.files.is_settled(order.indices[order.settled]):
            order.settled += 1
        if order.settled < size and not order.plan:
            if any(each.reading for each in self._loaders.values() if each.files is loader.files):
                return order.settled > start
            self.learn()
        return self._announce(loader, order)

    def _announce(self, loader: _Loader, order: _Order) -> bool:
        piece = order.indices[order.sent : order.sent + PATHS_PER_MESSAGE].tolist()
        if not piece:
            order.done = order.whole  # it was read to its end before it could be announced again
            return order.done
        if not order.plan:
            name = f"{loader.name} epoch {order.epoch}"
            order.plan = Announcement(self.mounts.session, name, loader.group)
        order.sent += len(piece)
        places = loader.files.files(piece)
        self.plans += bool(places and not order.plan.files)
        self.planned_files += len(places)
        order.plan.add(places)
        if order.whole and order.sent == len(order.indices):
            order.done = True
            order.plan.seal()
        return True

    def _withdraw(self, files: SampleFiles) -> None:
        for loader in self._loaders.values():
            if loader.files is files and loader.current:
                self._say(
                    f"{loader.dataset} does not open the paths that its attributes suggest; "
                    "its files are learned in the first epoch instead"
                )
                self.mounts.cancel(loader.group)
                loader.current.done = loader.current.withdrawn = True
                if loader.upcoming:
                    loader.upcoming.settled = 0
                    loader.upcoming.announce_again()

    def _drop(self, loader: _Loader) -> None:
        loader.current = loader.upcoming = None
        self.mounts.cancel(loader.group)
