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

from cachefs.cache.space import Space, no_room
from cachefs.cache.usage import Usage
from cachefs.hits.hits import block_reader
from cachefs.state.columns import Count
from cachefs.state.health import Health
from cachefs.state.mount import MountState
from cachefs.store.environment import STORE_ERRORS, is_shortage
from cachefs.store.reader import BlockReader
from cachefs.store.record import Codec, DamagedError
from cachefs.store.segments import disk_bytes

_MOST_WAITING_BYTES = 32 << 20
_MOST_RECENT_BYTES = 16 << 20
_BATCH_BYTES = 4 << 20
_LINGER_S = 0.02
_UPKEEP_S = 2.0
_RETRY_S = 1.0
_STALLED_S = 2.0  # a cache disk that takes longer is left behind
_READERS = 4
_ENTRY_BYTES = 256  # what a waiting block costs besides its data

Key = tuple[int, int]


class _Waiting(NamedTuple):
    data: bytes
    offset: int
    demanded: bool


class BlockCache:
    def __init__(self, state: MountState, space: Space, usage: Usage, health: Health) -> None:
        self._tables, self._editor, self._board = state.tables, state.editor, state.board
        self._space, self._usage, self._health = space, usage, health
        self._codec = Codec(state.config.compress)
        self._changed = threading.Condition()
        self._waiting: dict[Key, _Waiting] = {}
        self._recent: dict[Key, bytes] = {}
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

    def has(self, key: Key) -> bool:
        return key in self._waiting or self._tables.block_segment[key[1]] != 0

    def read(self, key: Key, block: range, start: int, stop: int) -> bytes | None:
        """Bytes `start` to `stop` of the file, if the block is at hand.

        Damage is dropped. Raises OSError only for a shortage.
        """
        waiting = self._waiting.get(key)
        data = waiting.data if waiting else self._recent.get(key)
        if data is not None:
            return data[start - block.start : stop - block.start]
        while (place := self._place(key))[0]:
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
                return data
            with self._tables.lock:
                if self._place(key) != place:
                    continue  # it was evicted or moved meanwhile
                self._board.count(Count.CHECKSUM_ERRORS)
                self._space.discard(np.array([key[1]]))
            self._health.warn(
                "damage", "damaged data was dropped from the cache; try `cachefs verify`"
            )
        return None

    def at_hand(self, node: int) -> Iterator[tuple[range, bytes]]:
        """Each block of the file that is stored or about to be, with its bytes."""
        tables = self._tables
        with tables.lock:
            stamp, rows, size = tables.node_stamp[node], tables.blocks(node), tables.sizes[node]
        for index, row in enumerate(rows):
            block = tables.block(index, size)
            if (data := self.read((stamp, row), block, block.start, block.stop)) is not None:
                yield block, data

    def offer(self, key: Key, offset: int, data: bytes, demanded: bool) -> None:
        """Have a fetched block stored. Waits while the committer is behind but moving."""
        with self._changed:
            if not self._waiting:
                self._progress_at = time.monotonic()
            while self.waiting_bytes > _MOST_WAITING_BYTES:
                if time.monotonic() - self._progress_at > _STALLED_S:
                    self._remember(key, data)
                    return
                self._changed.wait(_STALLED_S)
            if key not in self._waiting:
                self._waiting[key] = _Waiting(data, offset, demanded)
                self.waiting_bytes += len(data) + _ENTRY_BYTES
                self._offered += 1
                if len(self._waiting) == 1 or self.waiting_bytes >= _BATCH_BYTES:
                    self._changed.notify_all()

    def drop(self, node: int) -> int:
        """Disown the node's content. Returns the bytes that will be freed."""
        tables = self._tables
        with tables.lock:
            rows = tables.blocks(node)
            freed = self._space.discard(np.arange(rows.start, rows.stop)) if rows else 0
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
                        self._remember(key, waiting.data)
                    del self._waiting[key]
                    self.waiting_bytes -= len(waiting.data) + _ENTRY_BYTES
                self._handled += len(batch)
                self._progress_at = time.monotonic()
                self._changed.notify_all()

    def _next_batch(self) -> dict[Key, _Waiting]:
        with self._changed:
            if self._changed.wait_for(lambda: self._waiting, _UPKEEP_S):
                self._changed.wait_for(
                    lambda: self.waiting_bytes >= _BATCH_BYTES or self._awaited > self._handled,
                    _LINGER_S,
                )
            batch, room = {}, min(2 * _BATCH_BYTES, self._space.step_bytes or _BATCH_BYTES)
            for key, waiting in self._waiting.items():
                batch[key] = waiting
                room -= disk_bytes(len(waiting.data))
                if room <= 0:
                    break
            return batch

    def _commit(self, batch: dict[Key, _Waiting]) -> set[int]:
        space = self._space
        records = [
            (row, stamp, self._codec.encode(waiting.data, stamp, waiting.offset))
            for (stamp, row), waiting in batch.items()
        ]
        size = sum(int(disk_bytes(len(record))) + 64 for _, _, record in records)
        with space.lock:
            space.measure()
            if size > space.capacity_bytes or not space.make_room(size):
                raise no_room()
            rows = space.store(records)
        demanded = {key[1] for key, waiting in batch.items() if waiting.demanded}
        self._usage.admit(np.array(rows, int), np.array([r in demanded for r in rows], bool))
        self._health.store_worked("cache disk")
        with self._changed:  # so that the next read of these fetches them for the store
            self._recent.clear()
            self._recent_bytes = 0
        return set(rows)

    def _remember(self, key: Key, data: bytes) -> None:
        self._recent_bytes += len(data) + _ENTRY_BYTES if key not in self._recent else 0
        self._recent[key] = data
        while self._recent_bytes > _MOST_RECENT_BYTES and len(self._recent) > 1:
            self._recent_bytes -= len(self._recent.pop(next(iter(self._recent)))) + _ENTRY_BYTES

    def _place(self, key: Key) -> tuple[int, int, int]:
        tables, (stamp, row) = self._tables, key
        with tables.lock:
            if tables.node_stamp[tables.block_node[row]] != stamp:
                return 0, 0, 0
            return tables.place(row)
