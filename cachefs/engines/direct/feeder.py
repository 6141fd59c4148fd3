"""The feeder process: puts the files that a reader will open next into the kernel's page cache.

It also sends the keeper's notices. Both kinds of notification can block behind a request, so they
come from a process that answers none. A store carries no version, so it must be ordered with
writes: `Flag.FEEDING` is set before the last look at the node, and an open or a notice first makes
itself known and then waits for that flag to move.
"""

from __future__ import annotations

import array
import contextlib
import itertools
import logging
import os
import select
import stat
import threading
import time

from cachefs.engines.direct import abi
from cachefs.engines.direct.priming import Primer
from cachefs.hits.hits import MOST_FED_BYTES, MOST_READ_BYTES, Hits
from cachefs.state.board import FEEDER_LANE
from cachefs.state.columns import (
    BARS_OPEN,
    ENTRIES,
    FED,
    NODES,
    QUEUED,
    RETIRED,
    ROOT,
    Count,
    Flag,
)
from cachefs.state.invalidations import Invalidations, unsent
from cachefs.state.mount import MountState
from cachefs.store.batch import MOST_READS, ReadBatch
from cachefs.store.record import Buffer

log = logging.getLogger(__name__)

_FEEDING = int(Flag.FEEDING)
_NICENESS = -10  # a reader that overtakes the feeder pays more for a file than the feeder would
_MOST_TAKEN = 256

_File = tuple[int, int]  # its entry and its node


class Feeder:
    def __init__(self, state: MountState, fd: int) -> None:
        self._tables, self._board, self._fd = state.tables, state.board, fd
        self._counters = state.board.counters[FEEDER_LANE]
        self._hits, self._invalidations = Hits(state, FEEDER_LANE), Invalidations(state)
        self._primer = Primer(state)
        self._queue: list[_File] = []
        self._asked = select.poll()
        self._asked.register(state.board.feed_out, select.POLLIN)

    def run(self) -> None:
        threading.Thread(target=self._notify_or_die, name="invalidations", daemon=True).start()
        with contextlib.suppress(PermissionError):
            os.nice(_NICENESS)
        files: list[_File] = []
        for batch in itertools.cycle([ReadBatch(self._hits.reader) for _ in range(2)]):
            coming = self._begin(batch, wait=not files)
            self._feed_all(files)
            batch.finish()
            files = coming

    def _begin(self, batch: ReadBatch, wait: bool) -> list[_File]:
        """Take the next files off the queue, and start to read their first blocks."""
        tables, queue = self._tables, self._queue
        if len(queue) < MOST_READS and self._asked.poll(None if wait and not queue else 0):
            entries = array.array("I", os.read(self._board.feed_out, 4 * _MOST_TAKEN))
            queue += [(entry, tables.entry_node[entry]) for entry in entries]
        # Leave out what the reader got to first, and what a lookup would have to wait for.
        now, fed, fresh_until = time.monotonic(), tables.fed, tables.fresh_until
        files = [(e, n) for e, n in queue[:MOST_READS] if fed[n] == QUEUED and fresh_until[e] > now]
        count = batch.start([tables.place(tables.node_data[node]) for _, node in files])
        queue[:MOST_READS] = files[count:]
        return files[:count]

    def _feed_all(self, files: list[_File]) -> None:
        for entry, node in files:
            if self._tables.fed[node] != QUEUED:
                continue
            try:
                self._primer.make_known(entry, node)
                try:
                    self._feed(node)
                except FileNotFoundError:  # the kernel has only just dropped the inode
                    self._primer.look_up(entry)
                    self._feed(node)
            except OSError:
                pass  # then the reader asks for it

    def _feed(self, node: int) -> None:
        tables, flags = self._tables, self._board.flags
        stamp, size = tables.node_stamp[node], tables.sizes[node]
        for offset in range(0, min(size, MOST_FED_BYTES), MOST_READ_BYTES):
            parts = self._hits.content(node, offset, MOST_READ_BYTES)
            flags[_FEEDING] = node
            try:
                # An open file may be written, and its reads lock pages. A store that waits for a
                # page cannot be killed, and would keep a dead daemon's callers hanging.
                taken = tables.open_count(node) or tables.node_flags[node] & BARS_OPEN
                outdated = tables.node_stamp[node] != stamp or tables.fed[node] != QUEUED
                if not parts or taken or outdated:
                    return
                length = sum(map(len, parts))
                self._notify(abi.NOTIFY_STORE, abi.STORE_OUT.pack(node, offset, length), *parts)
            finally:
                flags[_FEEDING] = 0
            self._counters[Count.FED_BYTES] += length
        if tables.fed[node] == QUEUED:
            tables.fed[node] = FED

    def _notify_or_die(self) -> None:
        try:
            self._send_invalidations()
        except BaseException:
            log.exception("the notifier failed")
        os._exit(1)  # to be replaced: without notices the kernel would keep outdated files

    def _send_invalidations(self) -> None:
        tables = self._tables
        kinds = (
            (tables.entry_asked, tables.entry_sent, ENTRIES, self._forget_entry),
            (tables.node_asked, tables.node_sent, NODES, self._forget_node),
        )
        while True:
            for asked, sent, kind, forget in kinds:
                for row in unsent(tables, kind):
                    count = asked[row]
                    with contextlib.suppress(OSError):  # the kernel does not know it
                        forget(row)
                    sent[row] = count
            self._board.invalidation_bell.wait()

    def _forget_entry(self, entry: int) -> None:
        tables = self._tables
        if entry == ROOT:  # it has no name, so its children stand in for it
            for child in tables.children(ROOT).tolist():
                with contextlib.suppress(OSError):
                    self._forget_entry(child)
            return
        name, parent = tables.name(entry), tables.entry_node[tables.entry_parent[entry]]
        # Dropping a folder's name would break getcwd for those inside it, and mounts on it.
        node = tables.entry_node[entry]
        lives_on = stat.S_ISDIR(tables.modes[node]) and not tables.has(node, RETIRED)
        header = abi.INVAL_ENTRY_OUT.pack(parent, len(name), abi.EXPIRE_ONLY if lives_on else 0)
        self._notify(abi.NOTIFY_INVAL_ENTRY, header, name, b"\0")

    def _forget_node(self, node: int) -> None:
        self._invalidations.wait_for_feeder(node)
        # A retired node's pages are the old bytes that its open files are entitled to.
        first_byte = -1 if self._tables.has(node, RETIRED) else 0
        self._notify(abi.NOTIFY_INVAL_INODE, abi.INVAL_INODE_OUT.pack(node, first_byte, 0))

    def _notify(self, code: int, *parts: Buffer) -> None:
        length = abi.OUT_HEADER.size + sum(map(len, parts))
        os.writev(self._fd, (abi.OUT_HEADER.pack(length, code, 0), *parts))
