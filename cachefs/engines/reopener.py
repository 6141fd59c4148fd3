"""The fusepy engine's stand-in for invalidation, which libfuse 2's paths cannot express.

That engine has the kernel drop a file's pages at each open. So when a file changes while it is
open, this opens it once more. It is a process of its own, since one that waits for its own mount
cannot die.
"""

from __future__ import annotations

import contextlib
import os
import stat

from cachefs.state.columns import ENTRIES, NODES, RETIRED
from cachefs.state.invalidations import unsent
from cachefs.state.mount import MountState


def reopen_changed_files(state: MountState) -> None:
    tables, prefix = state.tables, os.fsencode(state.config.mountpoint) + b"/"
    while True:
        for entry in unsent(tables, ENTRIES):  # the kernel keeps no names
            tables.entry_sent[entry] = tables.entry_asked[entry]
        for node in unsent(tables, NODES):
            count = tables.node_asked[node]
            is_current = stat.S_ISREG(tables.modes[node]) and not tables.has(node, RETIRED)
            if is_current and tables.open_count(node):
                with contextlib.suppress(OSError):
                    path = prefix + tables.path(tables.node_entry[node])
                    os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW))
            tables.node_sent[node] = count
        state.board.invalidation_bell.wait()
