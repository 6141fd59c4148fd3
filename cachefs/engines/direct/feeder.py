"""The feeder process: puts the files that a reader will open next into the kernel's page cache.

It also sends the keeper's notices. Both kinds of notification can block behind a request, so they
come from a process that answers none.
"""

from __future__ import annotations

import contextlib
import logging
import os
import select
import stat
import threading

import numpy as np

from cachefs.engines.direct import abi, connection
from cachefs.engines.direct.pages import Pages
from cachefs.engines.direct.priming import Primer
from cachefs.state.columns import ENTRIES, NODES, QUEUED, RETIRED, ROOT
from cachefs.state.invalidations import Invalidations, unsent
from cachefs.state.mount import MountState

log = logging.getLogger(__name__)

_NICENESS = -10  # a reader that overtakes the feeder pays more for a file than the feeder would
_MOST_TAKEN = 512

_File = tuple[int, int]  # its entry and its node


class Feeder:
    def __init__(self, state: MountState, fd: int, minor: int, pages: Pages) -> None:
        """`minor`: the version of the kernel's protocol."""
        self._can_expire = minor >= abi.EXPIRE_ONLY_MINOR
        self._tables, self._board, self._fd, self._pages = state.tables, state.board, fd, pages
        self._invalidations, self._primer = Invalidations(state), Primer(state)
        self._entries = self._nodes = np.zeros(0, np.uint32)  # the queue
        self._asked = select.poll()
        self._asked.register(state.board.feed_out, select.POLLIN)

    def run(self) -> None:
        threading.Thread(target=self._notify_or_die, name="invalidations", daemon=True).start()
        with contextlib.suppress(PermissionError):
            os.nice(_NICENESS)
        files: list[_File] = []
        while True:  # the disk reads each batch while the one before is stored
            coming = self._begin(wait=not files)
            self._feed_all(files)
            self._pages.finish_batch()
            files = coming

    def _begin(self, wait: bool) -> list[_File]:
        """Take the next files off the queue, and start to read their first blocks."""
        tables, entries, nodes = self._tables, self._entries, self._nodes
        if not len(entries) and self._asked.poll(None if wait else 0):
            entries = np.frombuffer(os.read(self._board.feed_out, 4 * _MOST_TAKEN), np.uint32)
            nodes = tables.nodes_of(entries)
            # Leave out what the reader got to first, and what a lookup would have to wait for.
            due = (np.asarray(tables.fed)[nodes] == QUEUED) & (tables.fresh_s(entries) > 0)
            entries, nodes = entries[due], nodes[due]
        count = self._pages.start_batch(nodes)
        self._entries, self._nodes = entries[count:], nodes[count:]
        return list(zip(entries[:count].tolist(), nodes[:count].tolist(), strict=True))

    def _feed_all(self, files: list[_File]) -> None:
        fed, make_known, feed = self._tables.fed, self._primer.make_known, self._pages.feed
        for entry, node in files:
            if fed[node] != QUEUED:
                continue
            try:
                make_known(entry, node)
                try:
                    feed(node)
                except FileNotFoundError:  # the kernel has only just dropped the inode
                    self._primer.look_up(entry)
                    feed(node)
            except OSError:
                pass  # then the reader asks for it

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
        node = tables.entry_node[entry]
        lives_on = node and not tables.has(node, RETIRED)
        # Dropping a folder's name would break getcwd for those inside it, and mounts on it.
        if self._can_expire or not (lives_on and stat.S_ISDIR(tables.modes[node])):
            self._forget_name(entry, tables.name(entry), abi.EXPIRE_ONLY if lives_on else 0)

    def _forget_name(self, sibling: int, name: bytes, flags: int) -> None:
        parent = self._tables.entry_node[self._tables.entry_parent[sibling]]
        header = abi.INVAL_ENTRY_OUT.pack(parent, len(name), flags)
        connection.notify(self._fd, abi.NOTIFY_INVAL_ENTRY, header, name, b"\0")

    def _forget_node(self, node: int) -> None:
        self._invalidations.wait_for_feeder(node)
        # A retired node's pages are the old bytes that its open files are entitled to.
        is_retired = self._tables.has(node, RETIRED)
        was_asked = is_retired and self._tables.in_kernel[node]  # see `tree/recycling.py`
        notice = abi.INVAL_INODE_OUT.pack(node, -1 if is_retired else 0, 0)
        try:
            connection.notify(self._fd, abi.NOTIFY_INVAL_INODE, notice)
        except FileNotFoundError:
            if is_retired and not was_asked:
                return
            # A lookup's answer with the old attributes may be on its way. A notice for any name
            # in the folder waits for that, even one that no file can have.
            with contextlib.suppress(OSError):
                self._forget_name(self._tables.node_entry[node], b"/", 0)
            try:
                connection.notify(self._fd, abi.NOTIFY_INVAL_INODE, notice)
            except FileNotFoundError:
                if was_asked:
                    self._tables.in_kernel[node] = 0
