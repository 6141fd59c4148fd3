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
from cachefs.orders.pytorch.parts.audit import Audit, PageSet
from cachefs.orders.pytorch.parts.layout import Layout, Parts
from cachefs.orders.pytorch.parts.pages import Pages

_INDICES_PER_WORK = 4096
_MOST_INDICES = 1 << 21  # in one plan, at about 100 bytes of the daemon's RAM each
_LEAD_ROUNDS = 1.5  # a round is a batch for each worker
_PATIENCE_S = 0.25
_MOST_LEAD_BYTES = 256 << 20
_END_SHARE = 0.05  # of an epoch, during which the next is announced
_ORDER_SAMPLE = 64
_PROBE_INDICES, _SAME_SHARE = (
    256,
    0.97,
)  # a new fit that keeps so many of their pages changes nothing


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
    stop: int  # a longer order gets a new plan when half of this one has been read
    sent: int  # indices of the order
    fed: int
    unfed: deque[Parts] = field(default_factory=deque)  # their `samples` are places in the order
    sample_bytes: float = 1.0
    is_sealed: bool = False
    held_since: float = 0.0
    probe: tuple[np.ndarray, PageSet] | None = None  # some indices, and what was announced of them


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
        self.audit = Audit()

    def note_batch(self, samples: int, workers: int) -> None:
        self._round_samples = max(self._round_samples, samples * workers)

    def advance(self, layout: Layout, current: Order | None, upcoming: Order | None) -> bool:
        """Do a piece of work. False if there was none."""
        orders = () if self.audit.is_wasteful else (current, upcoming)
        for plan in [p for p in self._plans if not any(p.order is order for order in orders)]:
            self._drop(plan)
        if not layout.shared or not current or not self._is_shuffled(current):
            return False
        if self.audit.is_wasteful:
            layout.fit()  # a better one may pass
            return False
        lead = int(_LEAD_ROUNDS * self._round_samples)
        count = len(current.indices)
        near_the_end = count - max(min(count * _END_SHARE, _MOST_INDICES // 4), 2 * lead)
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
        if plan and not (renew and _is_outdated(plan, layout)):
            return plan
        start = order.loaded + self._round_samples if order.loaded else 0
        if plan:
            start = max(start, plan.fed) if plan.announcement.files else start
            self._plans.remove(plan)
            plan.announcement.cancel()
        stop = start + _MOST_INDICES
        name = f"{self._name} epoch {order.epoch}, in parts"
        announcement = Announcement(self._mounts.session, name, self._group)
        self._plans.append(_Plan(order, layout.version, announcement, stop, start, start))
        return self._plans[-1]

    def _announce(self, layout: Layout, plan: _Plan) -> bool:
        order = plan.order
        stop = min(plan.sent + _INDICES_PER_WORK, plan.stop)
        indices = np.array(order.indices[plan.sent : stop], np.int64)
        if not len(indices):
            if (order.whole or plan.sent == plan.stop) and not plan.is_sealed:
                plan.is_sealed = True
                plan.announcement.seal()
            return False
        parts = layout.parts(indices, exact_only=not order.epoch)
        if len(indices) >= _PROBE_INDICES or not plan.probe:
            probed = parts.samples < _PROBE_INDICES
            pages = PageSet.of(Parts(*(column[probed] for column in parts)))
            plan.probe = indices[:_PROBE_INDICES], pages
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


def _is_outdated(plan: _Plan, layout: Layout) -> bool:
    """Announcing a long epoch anew is costly, and most fits only confirm the last."""
    if plan.order.loaded + _MOST_INDICES // 2 > plan.stop and plan.stop < len(plan.order.indices):
        return True
    version, plan.version = plan.version, layout.version
    if version == layout.version or not plan.probe:
        return False
    indices, announced = plan.probe
    pages = PageSet.of(layout.parts(indices, exact_only=not plan.order.epoch))
    return pages.count_shared_with(announced) < _SAME_SHARE * max(pages.count, announced.count)
