"""Turns one loader's orders into plans of parts, and has those loaded just ahead of its workers.

What is loaded ahead is no longer seen being read, and so teaches nothing more. In the first epoch,
then, only what is known exactly is planned. Used by the watcher's thread only.
"""

from __future__ import annotations

import time
from array import array
from collections import deque
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from cachefs.orders.announce import Announcement
from cachefs.orders.pytorch.mounts import Mounts
from cachefs.orders.pytorch.parts.layout import Layout, Parts
from cachefs.orders.pytorch.parts.pages import Pages

_INDICES_PER_WORK = 4096
_LEAD_ROUNDS = 1.5  # a round is a batch for each worker
_PATIENCE_S = 0.25
_MOST_LEAD_BYTES = 256 << 20
_NEAR_THE_END_SHARE = 0.95
_ORDER_SAMPLE = 64


class Order(Protocol):
    epoch: int
    indices: array[int]
    whole: bool
    loaded: int


@dataclass
class _Plan:
    order: Order
    version: int  # of the layout
    announcement: Announcement
    sent: int  # indices of the order
    fed: int
    unfed: deque[Parts] = field(default_factory=deque)  # their `samples` are places in the order
    sample_bytes: float = 1.0
    is_sealed: bool = False
    held_since: float = 0.0


class PartPlans:
    def __init__(self, mounts: Mounts, name: str, group: str) -> None:
        self._mounts, self._name, self._group = mounts, name, group
        self._plans: list[_Plan] = []
        self._pages = Pages()
        self._paths: dict[bytes, str] = {}
        self._round_samples = 1
        self.announced = 0  # epochs
        self._last_announced = -1
        self.is_shuffled = False

    def note_batch(self, samples: int, workers: int) -> None:
        self._round_samples = max(self._round_samples, samples * workers)

    def advance(self, layout: Layout, current: Order | None, upcoming: Order | None) -> bool:
        """Do a piece of work. False if there was none."""
        for plan in [p for p in self._plans if p.order is not current and p.order is not upcoming]:
            self._drop(plan)
        if not layout.shared or not current or not self._is_shuffled(current):
            return False
        lead = int(_LEAD_ROUNDS * self._round_samples)
        near_the_end = min(
            len(current.indices) * _NEAR_THE_END_SHARE, len(current.indices) - 2 * lead
        )
        is_busy = False
        if current.loaded < near_the_end or not current.whole or not current.loaded:
            layout.fit()
            is_busy = self._announce(layout, self._plan(layout, current, renew=True))
        elif upcoming and upcoming.whole:
            if not any(plan.order is upcoming for plan in self._plans):
                layout.fit(is_last_chance=True)
            is_busy = self._announce(layout, self._plan(layout, upcoming, renew=False))
        for plan in self._plans:
            if plan.order is current:
                is_busy |= self._announce(layout, plan)
                self._feed(layout, plan, lead)
        return is_busy

    def forget(self) -> None:
        """The daemon may have lost the plans, and its sessions are closed."""
        self._plans.clear()
        self._pages.forget()

    def _is_shuffled(self, order: Order) -> bool:
        """Rows that are read in turn are a stream, which the mount reads ahead in larger pieces."""
        steps = np.diff(order.indices[:_ORDER_SAMPLE])
        self.is_shuffled = bool(2 * np.count_nonzero(steps != 1) > len(steps))
        return self.is_shuffled

    def _plan(self, layout: Layout, order: Order, renew: bool) -> _Plan:
        plan = next((plan for plan in self._plans if plan.order is order), None)
        if plan and not (renew and plan.version != layout.version):
            return plan
        start = order.loaded + self._round_samples if order.loaded else 0
        if plan:
            start = max(start, plan.fed) if plan.announcement.files else start
            self._plans.remove(plan)
            plan.announcement.cancel()
        name = f"{self._name} epoch {order.epoch}, in parts"
        announcement = Announcement(self._mounts.session, name, self._group)
        self._plans.append(_Plan(order, layout.version, announcement, start, start))
        return self._plans[-1]

    def _announce(self, layout: Layout, plan: _Plan) -> bool:
        order = plan.order
        indices = np.array(order.indices[plan.sent : plan.sent + _INDICES_PER_WORK], np.int64)
        if not len(indices):
            if order.whole and not plan.is_sealed:
                plan.is_sealed = True
                plan.announcement.seal()
            return False
        parts = layout.parts(indices, exact_only=not order.epoch)
        if len(parts.samples):
            self.announced += order.epoch > self._last_announced
            self._last_announced = max(order.epoch, self._last_announced)
            places = map(layout.places.__getitem__, parts.files.tolist())
            spans = parts.offsets.tolist(), parts.lengths.tolist()
            plan.announcement.add(list(zip(places, *spans, strict=True)))
            plan.unfed.append(parts._replace(samples=parts.samples + plan.sent))
            plan.sample_bytes = parts.lengths.sum() / len(indices)
        plan.sent += len(indices)
        return True

    def _feed(self, layout: Layout, plan: _Plan, lead: int) -> None:
        """Only what the mount is fetching by itself, or has already.

        A crowd of reads that wait for the origin costs it several times what its look-ahead does.
        """
        loaded, unfed, now = plan.order.loaded, plan.unfed, time.monotonic()
        wanted = loaded + min(lead, int(_MOST_LEAD_BYTES / plan.sample_bytes) + 1)
        if not unfed or unfed[0].samples[0] >= wanted:
            return
        fetched = sum(len(parts.samples) for parts in unfed) - plan.announcement.pending()
        plan.held_since = (plan.held_since or now) if fetched <= 0 else 0.0
        if plan.held_since and now > plan.held_since + _PATIENCE_S:  # it has lost the reader
            fetched = _INDICES_PER_WORK
        while unfed:
            parts = unfed.popleft()
            first, last = np.searchsorted(parts.samples, [loaded, wanted]).tolist()
            last = max(first, min(last, fetched))
            files, offsets, lengths = (column[first:last].tolist() for column in parts[1:])
            paths = (self._path(layout.places[file]) for file in files)
            self._pages.load(zip(paths, offsets, lengths, strict=True))
            fetched -= last
            if last:
                plan.fed = int(parts.samples[last - 1]) + 1
            if last < len(parts.samples):
                unfed.appendleft(Parts(*(column[last:] for column in parts)))
                return

    def _path(self, place: bytes) -> str:
        if place not in self._paths:
            self._paths[place] = self._mounts.locator.path(place) or ""
        return self._paths[place]

    def _drop(self, plan: _Plan) -> None:
        self._plans.remove(plan)
        self._pages.forget()
        plan.announcement.cancel()
