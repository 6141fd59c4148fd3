"""Keeps a replaced file for a moment, for an open that looked its name up just before.

A lookup and the open after it are two requests, and a rename can come between them. The open then
gets ESTALE, and the kernel starts over, but only once. So after one such miss, whatever loses that
name counts as open for a little longer, and the second attempt cannot fail. Doing so for every name
would cost each unlink an open, and leave hidden names behind on NFS. Any keeper thread may call.
"""

from __future__ import annotations

import queue
import threading
import time
from collections import OrderedDict

from cachefs.state.editor import Editor
from cachefs.tree.handles import Handles

_GRACE_S = 1.0


class ReplacedFiles:
    def __init__(self, editor: Editor, handles: Handles) -> None:
        self._editor, self._handles = editor, handles
        self._lock = threading.Lock()
        self._contended_until: OrderedDict[int, float] = OrderedDict()  # by entry
        self._kept: queue.SimpleQueue[tuple[float, int]] = (
            queue.SimpleQueue()
        )  # until when, and the node

    def note_miss(self, entry: int) -> None:
        with self._lock:
            now = time.monotonic()
            contended = self._contended_until
            contended[entry] = now + _GRACE_S
            contended.move_to_end(entry)
            while next(iter(contended.values())) < now:
                contended.popitem(last=False)

    def extend(self, entry: int, node: int) -> None:
        """`entry` is about to stop leading to `node`."""
        now = time.monotonic()
        if self._contended_until.get(entry, 0) > now:
            self._editor.count_open(node, 1)
            self._kept.put((now + _GRACE_S, node))

    def let_go_of_next(self) -> None:
        """The thread's step."""
        until, node = self._kept.get()
        time.sleep(max(until - time.monotonic(), 0))
        self._editor.count_open(node, -1)
        self._handles.let_go_if_closed(node)
