"""Decides whether those who have a file open may follow a change of it.

They may if it is the same file and all opened it before the change, as at the origin. Otherwise
one has been given bytes of the old version, and they go on only if the new one has those too.
Timestamps cannot order an open and a change that come within a tick of each other. So a file that
has only just been opened gets a moment in which to be read to its end and closed.
"""

from __future__ import annotations

import os
import time

from cachefs.cache.blocks import BlockCache
from cachefs.origin.folder import Origin, Seen
from cachefs.state.columns import RACY, RETIRED, UNSURE
from cachefs.state.mount import MountState
from cachefs.tree.open_times import OpenTimes
from cachefs.tree.versions import Versions, tick_ns

_FINISH_S, _POLL_S = 0.3, 0.002
_SAMPLE_BYTES = 4096
_MOST_SAMPLES = 1024


class Readers:
    def __init__(
        self,
        state: MountState,
        origin: Origin,
        versions: Versions,
        cache: BlockCache,
        open_times: OpenTimes,
    ) -> None:
        self._tables, self._editor, self._origin = state.tables, state.editor, origin
        self._versions, self._cache, self._open_times = versions, cache, open_times
        self._samples: dict[int, tuple[int, bytes]] = {}  # by node: an offset, and its bytes
        self.opening: list[int] = []  # a node for each open under way, which has been given nothing

    def note_read(self, node: int, offset: int, data: bytes) -> None:
        """A reader was given bytes that the store may not have."""
        if data and not self._tables.writers[node]:
            with self._tables.lock:
                self._samples.pop(node, None)
                self._samples[node] = offset, data[:_SAMPLE_BYTES]
                if len(self._samples) > _MOST_SAMPLES:
                    del self._samples[next(iter(self._samples))]

    def forget(self, node: int) -> None:
        self._samples.pop(node, None)

    def may_finish(self, node: int, if_expired: bool = False) -> bool:
        """Whether to put off a check, as the one who asks may be a reader that it would wait for.

        That holds for a file written from this machine, and `if_expired` for one past its trust.
        """
        flags = self._tables.node_flags[node] & (RACY | UNSURE | RETIRED)
        is_due = flags == RACY | UNSURE or (if_expired and not flags & (UNSURE | RETIRED))
        return is_due and self._is_just_opened(node)

    def _is_just_opened(self, node: int) -> bool:
        tables = self._tables
        is_read = (
            tables.open_count(node)
            and not tables.writers[node]
            and not self._versions.is_restless(node)
        )
        return bool(is_read) and self._open_times.last_opened_s_ago(node) < _FINISH_S

    def protect(self, node: int, path: bytes, seen: Seen) -> None:
        """Before `Versions` hears of `seen`: retire the node if its readers may not follow."""
        tables = self._tables
        if not self._versions.is_new_version(node, seen) or tables.writers[node]:
            return
        self._editor.doubt(tables.node_entry[node])  # a server counts an open, then looks at this
        deadline = time.monotonic() + _FINISH_S
        while (
            tables.stored_bytes[node] and self._is_just_opened(node) and time.monotonic() < deadline
        ):
            time.sleep(_POLL_S)
        if not tables.open_count(node) or self._saw_it_coming(node, seen):
            self.forget(node)
        elif not self._has_what_was_read(node, path):
            self._versions.supersede(node, is_rewritten=True)

    def _saw_it_coming(self, node: int, seen: Seen) -> bool:
        known, attrs = self._tables.attrs(node), seen.attrs
        if not self._versions.is_surely_the_same_file(node, seen):
            return False
        if (known.size, known.mtime_ns) == (attrs.size, attrs.mtime_ns):
            return True
        changed_s_ago = (time.time_ns() - attrs.ctime_ns - tick_ns(attrs)) / 1e9
        late = self._open_times.opened_since(node, time.monotonic() - changed_s_ago)
        return late <= self.opening.count(node) and late < self._tables.open_count(node)

    def _has_what_was_read(self, node: int, path: bytes) -> bool:
        origin, sample = self._origin, self._samples.get(node)

        def compare() -> bool:
            with origin.open(path, os.O_RDONLY) as file:
                if sample and origin.reread(file, len(sample[1]), sample[0]) != sample[1]:
                    return False
                return all(
                    origin.reread(file, len(block), block.start) == data
                    for block, data in self._cache.at_hand(node)
                )

        try:
            return origin.retrying(compare)
        except OSError:
            return False
