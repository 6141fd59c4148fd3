"""The long commands: refresh, evict, pin, unpin and verify. Each runs on its own thread.

For anyone but the mount's owner, they pass over whatever that user may not read or list.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import os
import stat
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from cachefs.cache.blocks import BlockCache
from cachefs.cache.space import MOST_PINNED_SHARE, Space
from cachefs.cache.usage import Usage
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
_OWNERS_PIN, _FIRST_USERS_PIN = 1, 2  # in `entry_pinned`; the latter is added to the uid

_pinning = threading.Lock()  # or two pins could each fit, but not both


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
        usage: Usage,
        checkpoints: Checkpoints,
        invalidations: Invalidations,
        health: Health,
        paths: Paths,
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
        self._usage, self._paths, self._uid = usage, paths, paths.stranger_uid
        self._pin = _OWNERS_PIN if self._uid is None else _FIRST_USERS_PIN + self._uid
        self._blame = Blame(state.config.cache_path, health)
        self._counts = Counter(dict.fromkeys(keys, 0))
        self._done, self._work = threading.Event(), health.work
        self._error: str | None = None
        self.stopped = False

    def start(self, work: Callable[[], None]) -> None:
        def run() -> None:
            ticket = self._work.begin()
            try:
                work()
                self._invalidations.wait_until_sent()
                self._checkpoints.flush()
            except _Stopped:
                pass
            except Exception as error:
                self._error = self._blame(error)
            self._work.end(ticket)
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
        entries = self._readable_below(paths)
        self._listings.expire(entries)
        for batch in self._batches(entries[np.asarray(tables.entry_node)[entries] != 0].tolist()):
            _all(self._prefetcher.each(lambda entry: self._tree.check(entry, began), batch))
            self._counts["checked"] += len(batch)
        self._counts["changed"] = self._versions.changes - changes

    def evict(self, paths: list[bytes]) -> None:
        tables = self._tables
        self._cache.flush()
        for batch in self._batches(self._cached_below(paths)):
            others, files = set[int](), np.sort(batch)
            if self._uid is not None:
                with self._usage.lock:
                    self._usage.catch_up()
                    others.update(files[self._usage.room.used_by_others(self._uid, files)].tolist())
            for entry in batch:
                time.sleep(0)  # the lock is free only now, for whoever waits for it
                with tables.lock:
                    node = tables.entry_node[entry]
                    if tables.entry_pinned[entry]:
                        self._counts["pinned"] += 1
                    elif entry in others:
                        self._counts["in_use"] += 1
                    elif freed := self._cache.drop(node):
                        self._invalidations.node(node)
                        self._counts.update(files=1, bytes=freed)
        self._board.count(Count.EVICTED_BYTES, self._counts["bytes"])
        self._space.tidy()

    def pin(self, paths: list[bytes]) -> None:
        tables = self._tables
        tops = self._found(paths, time.monotonic())
        self._require_readable(paths, tops)
        self._listings.expire(tables.below(tops))
        files = self._files_below(tops)
        nodes = list(dict.fromkeys(tables.entry_node[entry] for entry in files))
        entries = np.asarray(tables.node_entry)[nodes]
        with _pinning:
            if self._uid is not None:  # another's pin stays theirs
                entries = entries[np.isin(np.asarray(tables.entry_pinned)[entries], [0, self._pin])]
            self._require_room(entries)
            before = np.asarray(tables.entry_pinned)[entries]
            self._editor.set_pinned(entries, self._pin)
        began = time.monotonic()
        self._fetch_whole(nodes)
        unsaved: Exception | None = self._checkpoints.flush()
        refusal = self._cache.refusal_since(began)
        if refusal and (tables.how_stored(np.array(nodes, int)) != Stored.WHOLE).any():
            unsaved = refusal
        if unsaved:
            self._editor.set_pinned(entries, before)
            raise unsaved

    def _require_room(self, entries: np.ndarray) -> None:
        """For these to be the caller's pins, beside all that there are."""
        tables = self._tables
        pins = tables.used(tables.entry_pinned, ENTRIES)
        rest = np.setdiff1d(np.flatnonzero(pins), entries)
        wanted, held = self._bytes_on_disk(entries), self._bytes_on_disk(rest)
        room = int(self._space.capacity_bytes * MOST_PINNED_SHARE)
        if self._uid is None and wanted + held > room:
            raise CachefsError(
                f"cannot pin {format_size(wanted)}: {format_size(held)} is pinned already, and "
                f"pins may take {format_size(room)} of this {format_size(self._space.limit_bytes)} "
                "cache; unpin something, or mount with a larger --size"
            )
        if self._uid is None or not wanted:
            return
        own = self._bytes_on_disk(rest[pins[rest] == self._pin])
        with self._usage.lock:
            self._usage.catch_up()
            uids = self._usage.room.users() - {0, os.geteuid()}
        users = {_OWNERS_PIN, self._pin, *(_FIRST_USERS_PIN + uid for uid in uids)}
        users.update(np.unique(pins[rest]).tolist())
        share = max(min(room // len(users), (room - held + own) // 2), 0)  # more users may come
        if wanted + own > share:
            raise CachefsError(
                f"cannot pin {format_size(wanted)}: you have pinned {format_size(own)}, and your "
                f"share of this {format_size(self._space.limit_bytes)} cache is "
                f"{format_size(share)}; unpin something, or ask the mount's owner to pin it"
            )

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
        with_aliases = tables.below(self._tops(paths))
        nodes = np.asarray(tables.entry_node)[with_aliases]
        entries = np.union1d(with_aliases, np.asarray(tables.node_entry)[nodes])
        pins = np.asarray(tables.entry_pinned)[entries]
        ours = pins != 0 if self._uid is None else pins == self._pin
        if (pins[~ours] != 0).any():
            with contextlib.suppress(CachefsError):  # own pins go even if they are unreadable now
                seen = np.intersect1d(self._readable_below(paths), entries[~ours & (pins != 0)])
                if len(seen):
                    self._counts["pinned"] = len(seen)
        entries, before = entries[ours], pins[ours]
        self._editor.set_pinned(entries, 0)
        unsaved = self._checkpoints.flush()
        if unsaved and unsaved.errno != errno.ENOSPC:  # a lack of room is what unpinning mends
            self._editor.set_pinned(entries, before)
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
        return entry if self._paths.may_know(entry) else MISSING

    def _found(self, paths: list[bytes], since: float | None) -> list[int]:
        entries = [self._paths.walk(path, since) for path in paths]
        for path, entry in zip(paths, entries, strict=True):
            if entry in (MISSING, OUTSIDE):
                raise _not_found(path)
        return entries

    def _tops(self, paths: list[bytes]) -> list[int]:
        """What is known at the paths, even if the origin no longer has it."""
        tables, tops = self._tables, []
        for path in paths:
            entry = self._known(path)
            is_link = stat.S_ISLNK(tables.modes[tables.entry_node[entry]])
            tops += [entry] if entry and not is_link else self._found([path], None)
        return tops

    def _readable_below(self, paths: list[bytes]) -> np.ndarray:
        tables, tops = self._tables, self._tops(paths)
        entries, named = tables.below(tops), set(tops)
        if self._uid is None:
            return entries
        self._require_readable(paths, tops)
        is_listable = functools.cache(self._paths.may_read)

        def is_reached(entry: int) -> bool:
            while entry not in named:
                entry = tables.entry_parent[entry]
                if not entry or not is_listable(entry):
                    return False
            return True

        return np.array(self._readable(list(filter(is_reached, entries.tolist()))), entries.dtype)

    def _readable(self, entries: list[int]) -> list[int]:
        if self._uid is None:
            return entries
        return [
            entry
            for batch in self._batches(entries)
            for entry in itertools.compress(
                batch, _all(self._prefetcher.each(self._paths.may_read, batch))
            )
        ]

    def _require_readable(self, paths: list[bytes], entries: list[int]) -> None:
        for path, entry in zip(paths, entries, strict=True):
            if not self._paths.may_read(entry):
                name = os.fsdecode(path) or "the origin's top folder"
                raise CachefsError(f"you may not read {name}; ask its owner for access")

    def _cached_below(self, paths: list[bytes]) -> list[int]:
        tables, entries = self._tables, self._readable_below(paths)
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
            listed, entries = len(entries), self._readable(entries)
            if listed > len(entries):
                self._counts["forbidden"] += listed - len(entries)
            modes = [tables.modes[tables.entry_node[entry]] for entry in entries]
            files += [e for e, mode in zip(entries, modes, strict=True) if stat.S_ISREG(mode)]
            folders = [e for e, mode in zip(entries, modes, strict=True) if stat.S_ISDIR(mode)]
            entries = [e for found in _all(self._prefetcher.each(children, folders)) for e in found]
        return files

    def _bytes_on_disk(self, entries: np.ndarray) -> int:
        prefetcher, tables = self._prefetcher, self._tables
        nodes = np.setdiff1d(np.asarray(tables.entry_node)[entries], [0]).tolist()
        return sum(prefetcher.cost(node, tables.zones(0, tables.sizes[node])) for node in nodes)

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
