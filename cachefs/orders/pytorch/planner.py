"""Turns each loader's orders of indices into plans, once, and as early as their files are known.

The current epoch is announced with whatever is known. The next one waits until nothing more can
be learned of it: at once if the guesses prove exact, else when the first epoch has been read.
A stream has no indices: each of its workers tells of files, which become a plan as they are.
Samples inside large files get a plan of their own, from `parts`.
Used by the watcher's thread only; `work` is done in pieces so that events never wait long.
"""

from __future__ import annotations

import os
import time
import uuid
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from cachefs.orders.announce import PATHS_PER_MESSAGE, Announcement
from cachefs.orders.pytorch import notices
from cachefs.orders.pytorch.held import held_files, mapped_files
from cachefs.orders.pytorch.mounts import Mounts
from cachefs.orders.pytorch.opens import OpenLog
from cachefs.orders.pytorch.reads import Batch
from cachefs.orders.pytorch.samples import TRIAL_SAMPLES, SampleFiles

if TYPE_CHECKING:
    from cachefs.orders.pytorch.parts.layout import Layout
    from cachefs.orders.pytorch.parts.plans import PartPlans

PATIENCE_SAMPLES = 1000  # that may open nothing before the user hears of it
MOUNT_TRIAL_SAMPLES = 256  # that may open nothing on a mount before it is let go
MOUNT_TRIAL_S = 30.0
SETTLED_PER_WORK = 20_000  # indices checked in one piece of work
LOOKS_AT_MAPS = 16  # in each epoch; a map may last only as long as a sample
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
    streamed: bool = False
    streams: dict[int, Announcement | None] = field(default_factory=dict)  # by the worker's pid
    told_files: bool = False
    samples: int = 0  # loaded so far; of a stream, batches
    opens: int = 0  # on a mount, while loading them
    held: bytes | None = None  # a file on a mount that it keeps open
    asking: bool = True  # its hook may yet find better guesses
    symlinks_checked: bool = False
    workers: int = 1
    parts: PartPlans | None = None  # once it has read in a large file
    looks_at_maps: int = 0
    shared_files: int = 0  # known when its plans of whole files were last renewed
    renewed_at_samples: int = 0

    def group_of(self, worker: int | str) -> str:
        return f"{self.group}-{worker}"


class Planner:
    def __init__(self, mountpoints: list[str], say: Callable[[str], None]) -> None:
        self._say = say
        self._loaders: dict[tuple[int, str], _Loader] = {}
        self._datasets: dict[tuple[int | None, str], SampleFiles] = {}
        self._layouts: dict[SampleFiles, Layout] = {}
        self._by_worker: dict[int, _Loader] = {}
        self._by_dataset: dict[tuple[int, int], _Loader] = {}  # for loaders without workers
        self._fetches: list[tuple[_Loader, int, dict[str, Any]]] = []
        self._asks: dict[int, str] = {}
        self._trials_end_at = 0.0
        self._opens_explained = False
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
        loader.workers, loader.looks_at_maps = len(event["workers"]) or 1, 0
        loader.streamed, trying = event["streamed"], loader.samples < MOUNT_TRIAL_SAMPLES
        self.mounts.watch_for(loader.places, event["hints"] if trying else None)
        if trying:
            self._trials_end_at = time.monotonic() + MOUNT_TRIAL_S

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
        for index, paths in zip(event["indices"], event["guesses"] or (), strict=False):
            loader.files.guess(index, self._places(paths))

    def on_ask(self, pid: int, event: dict[str, Any]) -> None:
        self._asks[pid] = event["loader"]
        self.learn()

    def on_refit(self, pid: int, event: dict[str, Any]) -> None:
        loader = self._loaders[pid, event["loader"]]
        loader.asking = False
        if event["found"] and loader.current:
            loader.files.expect_better_guesses()
            epoch, loaded = loader.current.epoch, loader.current.loaded
            loader.current, loader.upcoming = _Order(epoch, loaded=loaded, sent=loaded), None
            self.mounts.cancel(loader.group)

    def on_files(self, pid: int, event: dict[str, Any]) -> None:
        loader = self._loader_of(pid, event)
        if not loader:
            return
        loader.told_files = True
        if event["anew"] and pid in loader.streams:
            self.mounts.cancel(loader.group_of(pid))
        plan = None if event["anew"] else loader.streams.get(pid)
        if not plan:
            name = f"{loader.name} process {pid}"
            plan = Announcement(self.mounts.session, name, loader.group_of(pid))
        loader.streams[pid] = plan
        self._add(plan, self._places("\0".join(event["paths"])))
        if event["last"]:
            plan.seal()

    def on_abandon(self, pid: int, event: dict[str, Any]) -> None:
        self._drop(self._loaders[pid, event["loader"]])

    def on_step(self, pid: int, event: dict[str, Any]) -> None:
        loader = self._loaders.get((pid, event["loader"]))
        if loader and event["phase"] == "end":
            loader.reading = False
            self.learn()

    def on_fetch(self, pid: int, event: dict[str, Any]) -> None:
        loader = self._loader_of(pid, event)
        if not loader:
            return
        if loader.current:
            loader.current.loaded += len(event["indices"])
        if self.mounts.mountpoint:
            self._fetches.append((loader, pid, event))
            if not loader.samples:
                self._note_held_file(loader, [pid, loader.pid])
        loader.samples += len(event["indices"]) or 1

    def on_gone(self, pid: int, event: dict[str, Any]) -> None:
        served = self._by_worker.pop(pid, None)
        if served and pid in served.streams:
            del served.streams[pid]
            self.mounts.cancel(served.group_of(pid))
        for key in [key for key in self._loaders if key[0] == pid]:
            self._drop(self._loaders[key])
            if len(self._loaders) == 1:
                self.finish()
            del self._loaders[key]

    def reply(self, pid: int) -> dict[str, Any]:
        """The answer to a hook's `sync`."""
        reply: dict[str, Any] = {"mountpoint": self.mounts.mountpoint}
        if name := self._asks.pop(pid, None):
            examples = self._loaders[pid, name].files.examples() if self.mounts.mountpoint else []
            path_of = self.mounts.locator.path
            told = [(index, list(map(path_of, places))) for index, places in examples or ()]
            reply["examples"] = {name: None if examples is None else told}
        return reply

    def learn(self) -> None:
        """Match the batches reported so far with the opens, and act on what that shows."""
        self.mounts.read_opens()
        fetches, self._fetches = self._fetches, []
        for loader, pid, fetch in fetches:
            self._learn_parts(loader, pid, fetch)
            refuted = loader.files.guesses_refuted
            claim = self._log.claim(fetch)
            loader.opens += len(claim.places)
            self.mounts.note_read(claim.places)
            for index, places in claim.samples:
                loader.files.observe(index, places)
            if loader.files.guesses_refuted and not refuted:
                self._withdraw(loader.files)
        trying = (
            each.samples < MOUNT_TRIAL_SAMPLES for each in self._loaders.values() if each.reading
        )
        if not any(trying) or time.monotonic() > self._trials_end_at:
            self.mounts.end_trials()
        self._explain(at_end=False)
        self._log.prune(time.monotonic())

    def work(self) -> bool:
        """Announce a piece of each loader's orders. False if there was nothing to do."""
        if self._resume_at is not None:
            if time.monotonic() < self._resume_at:
                return False
            self._resume_at = None
            self._resume()
        steps = self._advance_parts, self._advance
        return sum(step(loader) for loader in self._loaders.values() for step in steps) > 0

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
            loader.streams = dict.fromkeys(loader.streams)
            if loader.parts:
                loader.parts.forget()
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
        self._explain(at_end=True)
        self.mounts.close()

    def _resume(self) -> None:
        for loader in self._loaders.values():
            self.mounts.watch_for(loader.places)
            self.mounts.cancel(loader.group)  # whatever has survived would be a twin
            order = loader.current
            if loader.parts:
                self.mounts.cancel(loader.group_of("parts"))
            if order and not order.withdrawn and order.recoveries <= MAX_RECOVERIES:
                order.announce_again()

    def _loader_of(self, pid: int, event: dict[str, Any]) -> _Loader | None:
        return self._by_worker.get(pid) or self._by_dataset.get((pid, event["dataset_id"]))

    def _places(self, paths: str) -> list[bytes]:
        """Of paths joined by NUL, those that are on a mount."""
        places = map(self.mounts.locator.place, filter(None, os.fsencode(paths).split(b"\0")))
        return list(filter(None, places))

    def _learn_parts(self, loader: _Loader, pid: int, fetch: dict[str, Any]) -> None:
        batch = self._log.reads.claim(fetch)
        if not (batch or loader.parts):
            return
        # Only now, since NumPy takes a tenth of a second to load.
        from cachefs.orders.pytorch.parts.layout import Layout
        from cachefs.orders.pytorch.parts.plans import PartPlans

        if loader.files not in self._layouts:
            self._layouts[loader.files] = Layout(loader.files.shared)
        layout = self._layouts[loader.files]
        if not loader.parts:
            loader.parts = PartPlans(self.mounts, loader.name, loader.group_of("parts"))
        loader.parts.note_batch(len(fetch["indices"]), loader.workers)
        layout.observe(fetch["indices"], fetch.get("rows"), batch, loader.epochs)
        if loader.current:
            loader.parts.audit.note(layout, fetch["indices"], batch, not loader.current.epoch)
        if batch:
            self._note_reading(loader, layout, pid, batch)

    def _note_reading(self, loader: _Loader, layout: Layout, pid: int, batch: Batch) -> None:
        self.mounts.note_read(
            {read.place for reads in (*batch.samples, batch.rest) for read in reads}
        )
        if layout.shared and loader.looks_at_maps < LOOKS_AT_MAPS:
            loader.looks_at_maps += 1
            for place in self._on_mounts(mapped_files(pid)):
                layout.note_mapped(place)

    def _advance_parts(self, loader: _Loader) -> bool:
        parts, layout, order = loader.parts, self._layouts.get(loader.files), loader.current
        if not (parts and layout and self.mounts.mountpoint):
            return False
        if order and order.recoveries > MAX_RECOVERIES:
            return False
        before = parts.announced
        is_busy = parts.advance(layout, order, loader.upcoming)
        self.plans += parts.announced - before
        self._leave_out_shared_files(loader)
        return is_busy

    def _leave_out_shared_files(self, loader: _Loader) -> None:
        """A plan that names a shard whole has all of it fetched, for each of its samples.

        Shards come to light one by one, so the pauses between renewals double.
        """
        order, shared = loader.current, len(loader.files.shared)
        if shared == loader.shared_files or loader.samples < 2 * loader.renewed_at_samples:
            return
        loader.shared_files, loader.renewed_at_samples = shared, loader.samples
        if order and order.plan and order.plan.files:
            self.mounts.cancel(loader.group)
            for each in filter(None, [None if order.withdrawn else order, loader.upcoming]):
                each.announce_again()

    def _on_mounts(self, paths: Iterable[bytes]) -> list[bytes]:
        locator = self.mounts.locator
        places = (locator.place(path) for path in paths if locator.mount_of(os.fsdecode(path)))
        return list(filter(None, places))

    def _note_held_file(self, loader: _Loader, pids: list[int]) -> None:
        places = self._on_mounts(path for pid in pids for path in held_files(pid))
        loader.held = next(iter(places), None)
        self.mounts.note_read(filter(None, [loader.held]))

    def _explain(self, at_end: bool) -> None:
        """Say why loaders get no look-ahead, as soon as enough has been seen to tell."""
        loaders = [loader for loader in self._loaders.values() if loader.samples]
        for loader in loaders:
            files, notice = loader.files, None
            if files.shared:
                parts = loader.parts
                is_unplanned = parts and (not parts.announced or parts.audit.is_wasteful)
                if parts and parts.is_shuffled and is_unplanned and loader.epochs > 2:
                    notice = notices.about_parts(loader.dataset, min(files.shared), self.mounts)
            elif loader.opens and loader.streamed:
                waited = loader.samples >= MOUNT_TRIAL_SAMPLES or at_end
                if waited and not loader.told_files:
                    notice = notices.about_stream(loader.dataset)
            elif loader.opens and not loader.asking:
                notice = notices.about_files(loader.dataset, files)
            elif not loader.opens and not loader.symlinks_checked and self.mounts.mountpoint:
                loader.symlinks_checked = at_end or files.samples_seen >= TRIAL_SAMPLES
                if loader.symlinks_checked:
                    notice = notices.about_symlinks(loader.dataset, files, self.mounts)
            if notice:
                self._say(notice)
            self._opens_explained |= bool(
                notice or loader.opens or loader.told_files or files.shared
            )
        if self._opens_explained or self.mounts.bypassed or not self.mounts.watched:
            return
        if loaders and (at_end or sum(each.samples for each in loaders) >= PATIENCE_SAMPLES):
            self._opens_explained = True
            self.mounts.count_traffic()
            main = max(loaders, key=lambda loader: loader.samples)
            self._say(notices.about_no_opens(main.dataset, main.held, self.mounts))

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
        self._add(order.plan, loader.files.files(piece))
        if order.whole and order.sent == len(order.indices):
            order.done = True
            order.plan.seal()
        return True

    def _add(self, plan: Announcement, places: list[bytes]) -> None:
        self.plans += bool(places and not plan.files)
        self.planned_files += len(places)
        plan.add(places)

    def _withdraw(self, files: SampleFiles) -> None:
        for loader in self._loaders.values():
            if loader.files is files and loader.current:
                self.mounts.cancel(loader.group)
                loader.current.done = loader.current.withdrawn = True
                if loader.upcoming:
                    loader.upcoming.settled = 0
                    loader.upcoming.announce_again()

    def _drop(self, loader: _Loader) -> None:
        loader.current = loader.upcoming = None
        self._advance_parts(loader)
        workers, loader.streams = loader.streams, {}
        for group in [loader.group, *map(loader.group_of, workers)]:
            self.mounts.cancel(group)
