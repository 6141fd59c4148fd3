"""Blocks on their way into the store, and reading them back in the keeper.

A fetched block waits in memory, where readers find it, until the committer thread writes it with
others. If the store cannot take it, it stays in a small pool of recent blocks, so a broken cache
still serves a file's reads from one fetch. Blocks are known by (stamp, row): dropping a node's
stamp disowns whatever is stored, waiting or still being fetched for it.
"""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cachefs.cache.space import Record, Space, no_room
from cachefs.cache.usage import Usage
from cachefs.hits.hits import block_reader
from cachefs.state.columns import Count
from cachefs.state.health import Health
from cachefs.state.mount import MountState
from cachefs.store.environment import STORE_ERRORS, is_shortage
from cachefs.store.reader import BlockReader, Place
from cachefs.store.record import Buffer, Codec, DamagedError
from cachefs.store.segments import disk_bytes

_MOST_WAITING_BYTES = 32 << 20
_MOST_RECENT_BYTES = 16 << 20
_BATCH_BYTES = 4 << 20
_LINGER_S = 0.02
_LINGER_FOR_NEIGHBOURS_S = 0.25  # a sample may come a page at a time, and each block wastes one
_UPKEEP_S = 2.0
_MEASURE_S = 0.1
_RETRY_S = 1.0
_STALLED_S = 2.0  # a cache disk that takes longer is left behind
_READERS = 4
_ENTRY_BYTES = 256  # what a waiting block costs besides its data

Key = tuple[int, int]


class Fetched(NamedTuple):
    span: range  # of the file's bytes
    data: bytes
    tier: Count  # the counter for those that are read: SSD_BYTES if no reader had to wait

    def cut(self, start: int, stop: int) -> Buffer:
        if stop - start == len(self.data):
            return self.data
        return memoryview(self.data)[start - self.span.start : stop - self.span.start]


class BlockCache:
    def __init__(self, state: MountState, space: Space, usage: Usage, health: Health) -> None:
        self._tables, self._editor, self._board = state.tables, state.editor, state.board
        self._space, self._usage, self._health = space, usage, health
        self._codec = Codec(state.config.compress)
        self._changed = threading.Condition()
        self._waiting: dict[Key, Fetched] = {}
        self._recent: dict[Key, Fetched] = {}
        self._recent_bytes = 0
        self._offered = self._handled = self._awaited = 0
        self._progress_at = self._retry_at = self._upkeep_at = 0.0
        self._readers: queue.LifoQueue[BlockReader] = queue.LifoQueue()
        for _ in range(_READERS):
            self._readers.put(block_reader(state))
        self.waiting_bytes = 0
        self._refusal: Exception | None = None

    @property
    def is_accepting(self) -> bool:
        return time.monotonic() >= self._retry_at

    def refusal_since(self, moment: float) -> Exception | None:
        """Why blocks that were wanted at some time after `moment` may not have been stored."""
        return self._refusal if self._retry_at > moment else None

    def is_waiting(self, key: Key) -> bool:
        return key in self._waiting

    def is_recent(self, key: Key) -> bool:
        """It can be read, but will not be stored."""
        return key in self._recent

    def read(self, key: Key, start: int, stop: int) -> tuple[Buffer, Count] | None:
        """Bytes `start` to `stop` of the file and their counter, if the block has them at hand.

        Damage is dropped. Raises OSError only for a shortage.
        """
        fetched = self._waiting.get(key) or self._recent.get(key)
        if fetched and fetched.span.start <= start and stop <= fetched.span.stop:
            return fetched.cut(start, stop), fetched.tier
        if key in self._recent:  # its row has gone to other bytes
            with self._changed:
                self._forget(key)
        while (record := self._record(key)) and record[1].start <= start < stop <= record[1].stop:
            (place, block), data = record, None
            reader = self._readers.get()
            try:
                reader.rewind()
                data = b"".join(reader.read(place, key[0], block, start, stop))
            except (DamagedError, OSError) as error:
                reader.close_files()
                if is_shortage(error):
                    raise
            finally:
                self._readers.put(reader)
            if data is not None:
                return data, Count.SSD_BYTES
            with self._tables.lock:
                if self._record(key) != record:
                    continue  # it was evicted or moved meanwhile
                self._board.count(Count.CHECKSUM_ERRORS)
                self._space.discard(np.array([key[1]]))
            self._health.warn(
                "damage", "damaged data was dropped from the cache; try `cachefs verify`"
            )
        return None

    def at_hand(self, node: int) -> Iterator[tuple[range, bytes]]:
        """Each block of the file that can be read without the origin, with its bytes."""
        tables = self._tables
        with tables.lock:
            stamp = tables.node_stamp[node]
            keys = [key for key in [*self._waiting, *self._recent] if key[0] == stamp]
            rows = {*tables.blocks(node).tolist(), *(row for _, row in keys)}
            spans = {row: tables.span(row) for row in rows}
        for row, span in sorted(spans.items(), key=lambda item: item[1].start):
            found = self.read((stamp, row), span.start, span.stop)
            if not found:  # it may have been joined to its neighbour meanwhile
                row = tables.locate(node, span.start, span.stop)[0][0]
                found = self.read((stamp, row), span.start, span.stop)
            if found:
                yield span, bytes(found[0])

    def offer(self, key: Key, fetched: Fetched) -> None:
        """Have a fetched block stored. Waits while the committer is behind but moving."""
        with self._changed:
            if not self._waiting:
                self._progress_at = time.monotonic()
            while self.waiting_bytes > _MOST_WAITING_BYTES:
                if time.monotonic() - self._progress_at > _STALLED_S:
                    self._remember(key, fetched)
                    return
                self._changed.wait(_STALLED_S)
            if key not in self._waiting:
                self._waiting[key] = fetched
                self.waiting_bytes += len(fetched.data) + _ENTRY_BYTES
                self._offered += 1
                if len(self._waiting) == 1 or self.waiting_bytes >= _BATCH_BYTES:
                    self._changed.notify_all()

    def drop(self, node: int) -> int:
        """Disown the node's content. Returns the bytes that will be freed."""
        tables = self._tables
        with tables.lock:
            freed = self._space.discard(tables.blocks(node)) if tables.stored_bytes[node] else 0
            self._editor.clear_stamp(node)
            return freed

    def flush(self) -> None:
        """Wait until all that was offered so far has been stored, or given up on."""
        with self._changed:
            self._awaited = target = self._offered
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._handled >= target)

    def commit_next(self) -> None:
        """The committer's step: one batch, or upkeep."""
        batch = self._next_batch()
        stored: set[int] = set()
        try:
            if time.monotonic() >= self._upkeep_at:
                self._upkeep_at = time.monotonic() + _UPKEEP_S
                self._space.audit()
                self._space.make_room(0)
                self._space.tidy()
            if batch and self.is_accepting:
                stored = self._commit(batch)
        except STORE_ERRORS as error:
            self._refusal = error.with_traceback(None)
            self._retry_at = time.monotonic() + _RETRY_S
            self._health.store_failed("cache disk", error)
        finally:
            with self._changed:
                for key, waiting in batch.items():
                    if key[1] not in stored:
                        self._remember(key, waiting)
                    del self._waiting[key]
                    self.waiting_bytes -= len(waiting.data) + _ENTRY_BYTES
                self._handled += len(batch)
                self._progress_at = time.monotonic()
                self._changed.notify_all()

    def _next_batch(self) -> dict[Key, Fetched]:
        with self._changed:
            if self._changed.wait_for(lambda: self._waiting, _UPKEEP_S):
                (_, row), first = next(iter(self._waiting.items()))
                size = self._tables.sizes[self._tables.block_node[row]]
                is_whole = first.span == self._tables.zone(first.span.start, size)
                self._changed.wait_for(
                    lambda: self.waiting_bytes >= _BATCH_BYTES or self._awaited > self._handled,
                    _LINGER_S if is_whole else _LINGER_FOR_NEIGHBOURS_S,
                )
            batch, room = {}, min(2 * _BATCH_BYTES, self._space.step_bytes or _BATCH_BYTES)
            for key, waiting in self._waiting.items():
                batch[key] = waiting
                room -= disk_bytes(len(waiting.data))
                if room <= 0:
                    break
            return batch

    def _commit(self, batch: dict[Key, Fetched]) -> set[int]:
        """Returns the rows whose bytes are now stored."""
        space, runs, records = self._space, self._runs(batch), []
        for run in runs.values():
            (stamp, row), data = run[0], b"".join([batch[key].data for key in run])
            span = range(batch[run[0]].span.start, batch[run[-1]].span.stop)
            records.append(Record(row, stamp, span, self._codec.encode(data, stamp, span.start)))
        size = sum(int(disk_bytes(len(record.value))) + 64 for record in records)
        with space.lock:
            space.measure(unless_within_s=_MEASURE_S)
            if size > space.capacity_bytes or not space.make_room(0, size):
                raise no_room()
            rows = space.store(records)
        demanded = {key[1] for key, each in batch.items() if each.tier != Count.SSD_BYTES}
        self._usage.admit(np.array(rows, int), np.array([r in demanded for r in rows], bool))
        self._health.store_worked("cache disk")
        with self._changed:  # so that the next read of these fetches them for the store
            self._recent.clear()
            self._recent_bytes = 0
        placed = set(rows)
        return {row for first, run in runs.items() if first[1] in placed for _, row in run}

    def _runs(self, batch: dict[Key, Fetched]) -> dict[Key, list[Key]]:
        """Blocks that adjoin in one zone become one, under the key of the first."""
        runs: dict[Key, list[Key]] = {}
        starts = {(key[0], each.span.start): key for key, each in batch.items()}
        following = {
            key: starts[key[0], each.span.stop]
            for key, each in batch.items()
            if each.span.stop % self._tables.block_bytes and (key[0], each.span.stop) in starts
        }
        joined = set(following.values())
        for key in batch:
            if key not in joined:
                runs[key] = run = [key]
                while run[-1] in following:
                    run.append(following[run[-1]])
        return runs

    def _remember(self, key: Key, fetched: Fetched) -> None:
        self._forget(key)
        self._recent[key] = fetched
        self._recent_bytes += len(fetched.data) + _ENTRY_BYTES
        while self._recent_bytes > _MOST_RECENT_BYTES and len(self._recent) > 1:
            self._forget(next(iter(self._recent)))

    def _forget(self, key: Key) -> None:
        if fetched := self._recent.pop(key, None):
            self._recent_bytes -= len(fetched.data) + _ENTRY_BYTES

    def _record(self, key: Key) -> tuple[Place, range] | None:
        tables, (stamp, row) = self._tables, key
        with tables.lock:
            is_current = tables.node_stamp[tables.block_node[row]] == stamp
            return tables.record(row) if is_current else None
