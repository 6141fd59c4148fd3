"""Paths to a plan: the client's side of the `plan.*` commands in docs/protocol.md."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from cachefs.channel import PLAN_COUNTS, Channel
from cachefs.orders.lists.folders import Folder, expand
from cachefs.orders.lists.view import FILE, FOLDER, Tally, View, blobs, from_os

_FIRST_BATCH_PATHS = 64  # so that the daemon is fetching while it takes in the rest
_SHOW_INTERVAL_S = 0.5

Progress = dict[str, Any]
Show = Callable[[Progress], None] | None


def only_files(view: View, batches: Iterable[list[str]], tally: Tally) -> Iterator[list[str]]:
    """Probes every path. Files pass, folders give way to their files, and the rest is tallied."""
    for batch in batches:
        files: list[str] = []
        for path, kind in zip(batch, view.kinds(batch), strict=True):
            if kind == FILE:
                files.append(path)
            elif kind == FOLDER:
                yield from filter(None, [files])
                yield from only_files(view, expand(view, [Folder(path)], tally), tally)
                files = []
            else:
                tally.add(kind, path)
        yield from filter(None, [files])


class Feed:
    """One plan. It is opened by its first path, so an index with none leaves nothing behind."""

    def __init__(self, channel: Channel, view: View, name: str, tally: Tally, show: Show) -> None:
        self.plan: int | None = None
        self._channel, self._view, self._name = channel, view, name
        self._tally, self._show = tally, show
        self._shown_at = time.monotonic()
        self._folders: list[str] = []  # sent as files; the daemon found otherwise

    def add(self, paths: list[str], check: bool = False) -> None:
        """Appends `paths`; with `check`, only those that the origin is seen to have."""
        for batch in only_files(self._view, [paths], self._tally) if check else [paths]:
            if self.plan is None and batch:
                self.plan = self._channel.call("plan.open", name=self._name)["plan"]
                self._send(batch[:_FIRST_BATCH_PATHS])
                batch = batch[_FIRST_BATCH_PATHS:]
            self._send(batch)

    def finish(self, wait: bool = True) -> Progress:
        """Seals the plan, and waits until it is stored or leaves that to the background.

        Rarely, an entry beyond the sample is a folder and does not look like one. Its files get a
        plan of their own, since keeping this one open for them would lose it to a Ctrl-C.
        """
        if self.plan is not None:
            self._channel.call("plan.seal", plan=self.plan, detach=not wait)
        while not (progress := self._progress())["done"] and wait:
            pass  # the call itself waits
        if self._folders and wait:
            rest = Feed(self._channel, self._view, self._name, self._tally, self._show)
            for batch in expand(self._view, map(Folder, self._folders), self._tally):
                rest.add(batch)
            more = rest.finish()
            progress |= {key: progress[key] + more[key] for key in PLAN_COUNTS}
            progress["cache_error"] = progress.get("cache_error") or more.get("cache_error")
        return progress

    def _send(self, paths: list[str]) -> None:
        for blob in blobs(paths):
            self._channel.call("plan.add", blob, plan=self.plan)
            if self._show and time.monotonic() - self._shown_at > _SHOW_INTERVAL_S:
                self._progress()

    def _progress(self) -> Progress:
        progress: Progress = dict.fromkeys(PLAN_COUNTS, 0)  # an older daemon gives fewer
        if self.plan is None:
            return progress | {"done": True}
        progress |= self._channel.call("plan.progress", plan=self.plan)
        self._folders += map(from_os, progress["folders"])
        if self._show:
            self._show(progress)
            self._shown_at = time.monotonic()
        return progress
