"""The owner's long commands: refresh, evict, pin, unpin and verify. Each runs on its own thread."""

from __future__ import annotations

import errno
import os
import stat
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from cachefs.cache.blocks import BlockCache
from cachefs.cache.space import Space
from cachefs.control.blame import Blame
from cachefs.errors import CachefsError
from cachefs.fetch.blocks import Fetcher, Written
from cachefs.fetch.prefetch import Prefetcher
from cachefs.origin.folder import Origin
from cachefs.origin.workers import Backlog
from cachefs.state.columns import ENTRIES, ROOT, Count
from cachefs.state.health import Health
from cachefs.state.invalidations import Invalidations
from cachefs.state.mount import MountState
from cachefs.state.tables import Stored
from cachefs.tree.checkpoint import Checkpoints
from cachefs.tree.listing_store import DT_DIR, DT_REG, DT_UNKNOWN
from cachefs.tree.listings import Listings
from cachefs.tree.paths import MISSING, OUTSIDE, Paths
from cachefs.tree.tree import Tree
from cachefs.tree.versions import Versions
from cachefs.units import format_size

_BATCH = 4096
_MOST_PINNED_SHARE = 0.9  # the rest lets other files pass through


class _Stopped(Exception):
    pass


class Job:
    def __init__(
        self,
        state: MountState,
        origin: Origin,
        tree: Tree,
        versions: Versions,
        listings: Listings,
        fetcher: Fetcher,
        prefetcher: Prefetcher,
        cache: BlockCache,
        space: Space,
        checkpoints: Checkpoints,
        invalidations: Invalidations,
        health: Health,
        keys: tuple[str, ...],
    ) -> None:
        self._tables, self._editor, self._board = state.tables, state.editor, state.board
        self._origin, self._tree, self._versions, self._listings = origin, tree, versions, listings
        self._fetcher, self._prefetcher, self._cache, self._space = (
            fetcher,
            prefetcher,
            cache,
            space,
        )
        self._checkpoints, self._invalidations, self._health = checkpoints, invalidations, health
        self._paths, self._blame = (
            Paths(state, origin, tree),
            Blame(state.config.cache_path, health),
        )
        self._counts = Counter(dict.fromkeys(keys, 0))
        self._done = threading.Event()
        self._error: str | None = None
        self.stopped = False

    def start(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
                self._invalidations.wait_until_sent()
                self._checkpoints.flush()
            except _Stopped:
                pass
            except Exception as error:
                self._error = self._blame(error)
            self._done.set()

        threading.Thread(target=run, name="job", daemon=True).start()

    def report(self) -> dict[str, Any]:
        done = self._done.wait(0.2)
        if self._error:
            raise CachefsError(self._error)
        return {**self._counts, "done": done}

    def refresh(self, paths: list[bytes]) -> None:
        tables, began = self._tables, time.monotonic()
        changes = self._versions.changes
        self._tree.follow_origin(now=True)
        for path in paths:  # a name that has come or gone is a change too
            known = self._known(path)
            if self._paths.walk(path, began) == MISSING and not known:
                raise _not_found(path)
        entries = self._below(paths)
        self._listings.expire(entries)
        for batch in self._batches(entries[np.asarray(tables.entry_node)[entries] != 0].tolist()):
            _all(self._prefetcher.each(lambda entry: self._tree.check(entry, began), batch))
            self._counts["checked"] += len(batch)
        self._counts["changed"] = self._versions.changes - changes

    def evict(self, paths: list[bytes]) -> None:
        tables = self._tables
        self._cache.flush()
        for batch in self._batches(self._cached_below(paths)):
            with tables.lock:
                for entry in batch:
                    node = tables.entry_node[entry]
                    if tables.entry_pinned[entry]:
                        self._counts["pinned"] += 1
                    elif freed := self._cache.drop(node):
                        self._invalidations.node(node)
                        self._counts.update(files=1, bytes=freed)
        self._board.count(Count.EVICTED_BYTES, self._counts["bytes"])
        self._space.tidy()

    def pin(self, paths: list[bytes]) -> None:
        tables = self._tables
        tops = self._found(paths, time.monotonic())
        self._listings.expire(tables.below(tops))
        files = self._files_below(tops)
        nodes = list(dict.fromkeys(tables.entry_node[entry] for entry in files))
        pinned = tables.used(tables.entry_pinned, ENTRIES) != 0
        others = np.setdiff1d(np.asarray(tables.entry_node)[np.flatnonzero(pinned)], [0, *nodes])
        wanted, held = (self._bytes_on_disk(group) for group in (nodes, others.tolist()))
        room = int(self._space.capacity_bytes * _MOST_PINNED_SHARE)
        if wanted + held > room:
            raise CachefsError(
                f"cannot pin {format_size(wanted)}: {format_size(held)} is pinned already, and "
                f"pins may take {format_size(room)} of this {format_size(self._space.limit_bytes)} "
                "cache; unpin something, or mount with a larger --size"
            )
        entries = np.asarray(tables.node_entry)[nodes]
        added = entries[np.asarray(tables.entry_pinned)[entries] == 0]
        self._editor.set_pinned(added, True)
        began = time.monotonic()
        self._fetch_whole(nodes)
        unsaved: Exception | None = self._checkpoints.flush()
        refusal = self._cache.refusal_since(began)
        if refusal and (tables.how_stored(np.array(nodes, int)) != Stored.WHOLE).any():
            unsaved = refusal
        if unsaved:
            self._editor.set_pinned(added, False)
            raise unsaved

    def _fetch_whole(self, nodes: list[int]) -> None:
        tables, backlog, errors = self._tables, Backlog(), list[Exception | None]()
        for batch in self._batches(nodes):
            lacking = [
                (node, blocks) for node in batch if (blocks := self._prefetcher.lacking(node))
            ]
            self._prefetcher.fetch(
                lacking, backlog, lambda: not self.stopped, lambda *fate: errors.append(fate[2])
            )
            backlog.wait()
            if failure := next((e for e in errors if isinstance(e, OSError)), None):
                raise failure
            errors.clear()
            self._counts.update(files=len(batch), bytes=int(np.asarray(tables.sizes)[batch].sum()))

    def unpin(self, paths: list[bytes]) -> None:
        tables = self._tables
        with_aliases = self._below(paths)
        nodes = np.asarray(tables.entry_node)[with_aliases]
        entries = np.union1d(with_aliases, np.asarray(tables.node_entry)[nodes])
        entries = entries[np.asarray(tables.entry_pinned)[entries] != 0]
        self._editor.set_pinned(entries, False)
        unsaved = self._checkpoints.flush()
        if unsaved and unsaved.errno != errno.ENOSPC:  # a lack of room is what unpinning mends
            self._editor.set_pinned(entries, True)
            raise unsaved
        size = int(np.asarray(tables.sizes)[np.asarray(tables.entry_node)[entries]].sum())
        self._counts.update(files=len(entries), bytes=size)

    def verify(self, against_origin: bool) -> None:
        tables, board = self._tables, self._board
        self._cache.flush()
        errors, began = board.total(Count.CHECKSUM_ERRORS), time.monotonic()
        self._space.audit()
        self._checkpoints.verify()
        rows = tables.stored_rows()
        nodes = np.unique(np.asarray(tables.block_node)[rows]).tolist()

        def check(node: int) -> tuple[int, bool]:
            return self._verify(node, began if against_origin else None)

        for batch in self._batches(nodes, 256):
            for size, is_stale in _all(self._prefetcher.each(check, batch)):
                self._counts.update(files=1, bytes=size, stale=int(is_stale))
        self._counts["damaged"] = board.total(Count.CHECKSUM_ERRORS) - errors
        self._health.clear("damage")

    def _verify(self, node: int, since: float | None) -> tuple[int, bool]:
        """The bytes read back, and whether the origin's differ."""
        tables = self._tables
        if since is not None and self._tree.check(tables.node_entry[node], since) != node:
            return 0, True
        total = 0
        for block, data in self._cache.at_hand(node):
            if self.stopped:
                break
            total += len(data)
            try:
                if since is not None and data != self._fetcher.load(node, block):
                    self._versions.distrust_content(node)
                    return total, True
            except Written:
                break
        return total, False

    def _known(self, path: bytes) -> int:
        """The entry that the tables have for `path`, without asking the origin."""
        entry = ROOT
        for name in filter(None, path.split(b"/")):
            entry = entry and self._tables.find(entry, name)
        return entry

    def _found(self, paths: list[bytes], since: float | None) -> list[int]:
        entries = [self._paths.walk(path, since) for path in paths]
        for path, entry in zip(paths, entries, strict=True):
            if entry in (MISSING, OUTSIDE):
                raise _not_found(path)
        return entries

    def _below(self, paths: list[bytes]) -> np.ndarray:
        """What is known at or below the paths, even if the origin no longer has it."""
        tables, tops = self._tables, []
        for path in paths:
            entry = self._known(path)
            is_link = stat.S_ISLNK(tables.modes[tables.entry_node[entry]])
            tops += [entry] if entry and not is_link else self._found([path], None)
        return tables.below(tops)

    def _cached_below(self, paths: list[bytes]) -> list[int]:
        tables, entries = self._tables, self._below(paths)
        nodes = np.asarray(tables.entry_node)[entries]
        nodes = np.unique(nodes[np.asarray(tables.node_stamp)[nodes] != 0])
        return np.asarray(tables.node_entry)[nodes].tolist()

    def _files_below(self, entries: list[int]) -> list[int]:
        tables, files = self._tables, []

        def children(folder: int) -> list[int]:
            listing = self._listings.get(tables.entry_node[folder])
            wanted = (n for n, _, kind in listing if kind in (DT_REG, DT_DIR, DT_UNKNOWN))
            return [self._editor.ensure_entry(folder, n) for n in wanted if n not in (b".", b"..")]

        while entries:
            for batch in self._batches(entries):
                _all(self._prefetcher.each(self._tree.check, batch))
            modes = [tables.modes[tables.entry_node[entry]] for entry in entries]
            files += [e for e, mode in zip(entries, modes, strict=True) if stat.S_ISREG(mode)]
            folders = [e for e, mode in zip(entries, modes, strict=True) if stat.S_ISDIR(mode)]
            entries = [e for found in _all(self._prefetcher.each(children, folders)) for e in found]
        return files

    def _bytes_on_disk(self, nodes: list[int]) -> int:
        prefetcher, tables = self._prefetcher, self._tables
        counts = ((node, tables.block_count(tables.sizes[node])) for node in nodes)
        return sum(prefetcher.cost(node, list(range(count))) for node, count in counts if count)

    def _batches(self, items: list[int], size: int = _BATCH) -> Iterator[list[int]]:
        for start in range(0, len(items), size):
            if self.stopped:
                raise _Stopped
            yield items[start : start + size]


def _all(outcomes: Sequence[Any]) -> Sequence[Any]:
    for outcome in outcomes:
        if isinstance(outcome, OSError):
            raise outcome
    return outcomes


def _not_found(path: bytes) -> CachefsError:
    return CachefsError(
        f"{os.fsdecode(path)} is not in the origin, or lies outside it by a symlink"
    )
