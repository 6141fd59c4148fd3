"""The owner's long commands: refresh, evict, pin, unpin and verify. Each runs on its own thread."""

from __future__ import annotations

import os
import stat
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cachefs.errors import CachefsError
from cachefs.fetch.blocks import Written
from cachefs.origin.workers import Backlog
from cachefs.state.board import Count
from cachefs.state.tables import ENTRIES, ROOT
from cachefs.tree.listings import DT_DIR, DT_REG, DT_UNKNOWN
from cachefs.tree.paths import MISSING, OUTSIDE, Paths
from cachefs.units import format_size

if TYPE_CHECKING:
    from cachefs.daemon.keeper import Core

_BATCH = 4096
_MOST_PINNED_SHARE = 0.9  # the rest lets other files pass through


class _Stopped(Exception):
    pass


class Job:
    def __init__(self, core: Core, keys: tuple[str, ...]) -> None:
        self._core, self._tables = core, core.state.tables
        self._paths = Paths(core.state, core.origin, core.tree)
        self._counts = Counter(dict.fromkeys(keys, 0))
        self._done = threading.Event()
        self._error: str | None = None
        self.stopped = False

    def start(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
                self._core.tree.invalidations.wait_until_sent()
                self._core.save()
            except CachefsError as error:
                self._error = str(error)
            except OSError as error:
                self._error = f"the origin or the cache disk failed: {error.strerror or error}"
            except _Stopped:
                pass
            except Exception:
                self._core.health.unforeseen()
                self._error = "internal error; see the mount's log"
            self._done.set()

        threading.Thread(target=run, name="job", daemon=True).start()

    def report(self) -> dict[str, Any]:
        done = self._done.wait(0.2)
        if self._error:
            raise CachefsError(self._error)
        return {**self._counts, "done": done}

    def refresh(self, paths: list[bytes]) -> None:
        core, tables, began = self._core, self._tables, time.monotonic()
        changes = core.tree.changes
        core.origin.reconnect()
        for path in paths:  # a name that has come or gone is a change too
            known = self._known(path)
            if self._paths.walk(path, began) == MISSING and not known:
                raise _not_found(path)
        entries = self._below(paths)
        core.listings.forget_unproven(entries)
        for batch in self._batches(entries[np.asarray(tables.entry_node)[entries] != 0].tolist()):
            _all(core.prefetcher.each(lambda entry: core.tree.check(entry, began), batch))
            self._counts["checked"] += len(batch)
        self._counts["changed"] = core.tree.changes - changes

    def evict(self, paths: list[bytes]) -> None:
        core, tables = self._core, self._tables
        core.cache.flush()
        for batch in self._batches(self._cached_below(paths)):
            with tables.lock:
                for entry in batch:
                    node = tables.entry_node[entry]
                    if tables.entry_pinned[entry]:
                        self._counts["pinned"] += 1
                    elif freed := core.cache.drop(node):
                        core.tree.invalidations.node(node)
                        self._counts.update(files=1, bytes=freed)
        core.state.board.count(Count.EVICTED_BYTES, self._counts["bytes"])
        core.space.tidy()

    def pin(self, paths: list[bytes]) -> None:
        core, tables = self._core, self._tables
        files = self._files_below(self._found(paths, time.monotonic()))
        nodes = list(dict.fromkeys(tables.entry_node[entry] for entry in files))
        pinned = tables.used(tables.entry_pinned, ENTRIES) != 0
        others = np.setdiff1d(np.asarray(tables.entry_node)[np.flatnonzero(pinned)], [0, *nodes])
        wanted, held = (self._bytes_on_disk(group) for group in (nodes, others.tolist()))
        room = int(core.space.capacity_bytes * _MOST_PINNED_SHARE)
        if wanted + held > room:
            raise CachefsError(
                f"cannot pin {format_size(wanted)}: {format_size(held)} is pinned already, and "
                f"pins may take {format_size(room)} of this {format_size(core.space.limit_bytes)} "
                "cache; unpin something, or mount with a larger --size"
            )
        with tables.lock:
            for node in nodes:
                tables.entry_pinned[tables.node_entry[node]] = 1
            core.tree.revision += 1
        backlog, errors = Backlog(), list[Exception | None]()
        for batch in self._batches(nodes):
            lacking = [
                (node, blocks) for node in batch if (blocks := core.prefetcher.lacking(node))
            ]
            core.prefetcher.fetch(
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
        with tables.lock:
            pinned = np.asarray(tables.entry_pinned)
            entries = entries[pinned[entries] != 0]
            pinned[entries] = 0
            self._core.tree.revision += 1
        size = int(np.asarray(tables.sizes)[np.asarray(tables.entry_node)[entries]].sum())
        self._counts.update(files=len(entries), bytes=size)

    def verify(self, against_origin: bool) -> None:
        core, tables, board = self._core, self._tables, self._core.state.board
        core.cache.flush()
        errors, began = board.total(Count.CHECKSUM_ERRORS), time.monotonic()
        core.space.audit()
        core.checkpoints.verify()
        rows = tables.stored_rows()
        nodes = np.unique(np.asarray(tables.block_node)[rows]).tolist()

        def check(node: int) -> tuple[int, bool]:
            return self._verify(node, began if against_origin else None)

        for batch in self._batches(nodes, 256):
            for size, is_stale in _all(core.prefetcher.each(check, batch)):
                self._counts.update(files=1, bytes=size, stale=int(is_stale))
        self._counts["damaged"] = board.total(Count.CHECKSUM_ERRORS) - errors
        core.health.clear("damage")

    def _verify(self, node: int, since: float | None) -> tuple[int, bool]:
        """The bytes read back, and whether the origin's differ."""
        core, tables = self._core, self._tables
        if since is not None and core.tree.check(tables.node_entry[node], since) != node:
            return 0, True
        total = 0
        for block, data in core.fetcher.stored_blocks(node):
            if self.stopped:
                break
            total += len(data or b"")
            try:
                if (
                    data is not None
                    and since is not None
                    and data != core.fetcher.load(node, block)
                ):
                    with tables.lock:
                        core.tree.distrust_content(node)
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
        core, tables, files = self._core, self._tables, []

        def children(folder: int) -> list[int]:
            listing = core.listings.get(tables.entry_node[folder])
            wanted = (n for n, _, kind in listing if kind in (DT_REG, DT_DIR, DT_UNKNOWN))
            with tables.lock:
                return [tables.ensure_entry(folder, n) for n in wanted if n not in (b".", b"..")]

        while entries:
            for batch in self._batches(entries):
                _all(core.prefetcher.each(core.tree.check, batch))
            modes = [tables.modes[tables.entry_node[entry]] for entry in entries]
            files += [e for e, mode in zip(entries, modes, strict=True) if stat.S_ISREG(mode)]
            folders = [e for e, mode in zip(entries, modes, strict=True) if stat.S_ISDIR(mode)]
            entries = [e for found in _all(core.prefetcher.each(children, folders)) for e in found]
        return files

    def _bytes_on_disk(self, nodes: list[int]) -> int:
        prefetcher, tables = self._core.prefetcher, self._tables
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
