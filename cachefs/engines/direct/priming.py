"""Makes the kernel know many files for one request, where a lookup each would cost a round trip.

The kernel creates an inode for every entry of a READDIRPLUS reply, and does not mind that the reply
is no real listing. So the feeder names some files of one folder in shared memory and reads that
folder, and the server that gets the request describes exactly those. It does so while the kernel
holds the folder's lock, as for a lookup, so the answer is no staler than a lookup's.
"""

from __future__ import annotations

import math
import os
import time
from dataclasses import dataclass

import numpy as np

from cachefs import linux
from cachefs.engines.direct import abi
from cachefs.hits.hits import Hits
from cachefs.state.columns import PRIMED_AT_ONCE
from cachefs.state.mount import MountState
from cachefs.state.tables import Tables
from cachefs.tree.listing_store import RECORD

_LEAST_WORTHWHILE_FILES = 4  # opening, reading and closing the folder are three requests
_MOST_BATCHES_SEARCHED = 16  # for one file, so that no store waits for a pass over all entries
_LEAST_VALID_S = 2.0  # the reader comes this long after the feeder, at most


def describe(state: MountState, hits: Hits, parent: int, room: int) -> bytes:
    """In a server: the reply to the feeder's READDIRPLUS. Cuts the list to those that fitted."""
    tables, wanted, reply = state.tables, state.board.priming, bytearray()
    for place in range(1, wanted[0] + 1):
        entry = wanted[place]
        if found := hits.child(parent, entry):
            name = tables.name(entry)
            described = abi.entry_out(found, tables.generation(found[0]))
            record = described + RECORD.pack(found[1][0], place, len(name), 0) + name
            if len(reply) + len(record) + 8 > room:
                wanted[0] = place - 1
                break
            reply += record + bytes(-len(name) % 8)
    return bytes(reply)


def note_forgotten(tables: Tables, node: int, body: memoryview) -> None:
    """In a server: the kernel has dropped an inode, or with `node` 0 those that `body` lists."""
    np.asarray(tables.told_until)[node or np.frombuffer(body, np.uint64)[1::2]] = 0


@dataclass(slots=True)
class _Folder:
    unknown: np.ndarray  # children that were found, and that the kernel has not been told of
    searched_to: float = 0  # an entry; infinite once all were found
    found: int = 0
    uses: int = 0


class Primer:
    """In the feeder. Each file that it needs brings some siblings, which will be needed too."""

    def __init__(self, state: MountState) -> None:
        self._tables, self._board = state.tables, state.board
        self._prefix = os.fsencode(state.config.mountpoint) + b"/"
        self._folders: dict[int, _Folder] = {}

    def make_known(self, entry: int, node: int) -> None:
        """Afterwards the kernel should have the inode, and the reader need no lookup."""
        tables, until = self._tables, time.monotonic() + _LEAST_VALID_S
        parent = tables.entry_parent[entry]
        folder = self._folders.get(parent)
        if folder is None:
            folder = self._folders[parent] = _Folder(np.zeros(0, np.uint32))
        folder.uses += 1
        if tables.told_until[node] > until:
            return
        self._search(parent, folder)
        if len(folder.unknown) >= _LEAST_WORTHWHILE_FILES and entry >= folder.unknown[0]:
            self._prime(parent, folder, entry)
        elif folder.uses >= folder.found // 2 and entry < folder.searched_to:
            # The kernel has forgotten them. Start over, though no more often than it pays.
            del self._folders[parent]
        if tables.told_until[node] <= until:
            self.look_up(entry)

    def look_up(self, entry: int) -> None:
        os.lstat(self._prefix + self._tables.path(entry))

    def _search(self, parent: int, folder: _Folder) -> None:
        if len(folder.unknown) >= PRIMED_AT_ONCE or folder.searched_to == math.inf:
            return
        batches = self._tables.search(parent, int(folder.searched_to))
        for _ in range(_MOST_BATCHES_SEARCHED):
            children, folder.searched_to = next(batches, (folder.unknown[:0], math.inf))
            folder.unknown = np.append(folder.unknown, children.astype(np.uint32))
            folder.found += len(children)
            if len(folder.unknown) >= PRIMED_AT_ONCE or folder.searched_to == math.inf:
                return

    def _prime(self, parent: int, folder: _Folder, entry: int) -> None:
        wanted = self._board.priming
        siblings = folder.unknown[:PRIMED_AT_ONCE]
        np.asarray(wanted)[2 : 2 + len(siblings)] = siblings
        wanted[0], wanted[1] = len(siblings) + 1, entry
        fd = os.open(self._prefix + self._tables.path(parent), os.O_RDONLY | os.O_DIRECTORY)
        try:
            linux.getdents(fd)
        finally:
            os.close(fd)
        rest = folder.unknown[max(wanted[0] - 1, 1) :]
        folder.unknown = rest if len(rest) else rest.copy()  # a view would keep them all
