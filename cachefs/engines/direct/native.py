"""Hands a mount's shared memory to the native core, and runs its loops. See docs/native.md."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
from typing import Any

from cachefs import attrs, limits
from cachefs.engines.direct import abi, server, slots
from cachefs.engines.direct.pages import Pages
from cachefs.hits import hits
from cachefs.native import loading
from cachefs.state import board, columns, tables
from cachefs.state.board import FEEDER_LANE, FIRST_SERVER_LANE, KEEPER_LANE
from cachefs.state.mount import MountState
from cachefs.store import record

_CONSTANTS = (attrs, record, columns, board, tables, hits, abi)
_SLOT_STATES = ("FREE", "FILLING", "READING", "QUEUED")


def serve(state: MountState, waiting: slots.Slots) -> None:
    """All loops are threads of this process, and share its lane. Returns after the unmount."""
    from cachefs.native import _core

    for number in range(len(waiting.server_fds)):
        server.Server(state, waiting, number, FIRST_SERVER_LANE).take_over()
    attach(state, waiting, FIRST_SERVER_LANE)
    _core.open_loops(waiting.server_fds)
    endings: queue.SimpleQueue[OSError | None] = queue.SimpleQueue()

    def run(number: int) -> None:
        try:
            _core.run_loop(number)
            endings.put(None)
        except OSError as error:
            endings.put(error)

    for number in range(len(waiting.server_fds)):
        # At the limit on threads, the companion and one ordinary loop will do.
        with contextlib.suppress(*([RuntimeError] if number > 1 else [])):
            threading.Thread(target=run, args=(number,), name="loop", daemon=True).start()
    if error := endings.get():
        raise error


def pages(state: MountState, waiting: slots.Slots, fd: int) -> Pages:
    from cachefs.native import _core

    attach(state, waiting, FEEDER_LANE)
    _core.open_feed(fd)
    return _core


def attach(state: MountState, waiting: slots.Slots, lane: int) -> None:
    """Offers every constant and column under its own name. The core takes those that it lists."""
    from cachefs.native import _core

    values: dict[str, Any] = {}
    for module in _CONSTANTS:
        values |= {name: value for name, value in vars(module).items() if name.isupper()}
    values |= {**columns.Count.__members__, **columns.Flag.__members__, **loading.functions()}
    values |= {f"SLOT_{name}": getattr(slots, name) for name in _SLOT_STATES}
    for owner, declared in ((state.tables, columns.TABLES), (state.board, columns.BOARD)):
        for column in declared:
            view = getattr(owner, column.name)
            values[column.name] = view[lane] if column.writers == columns.Writer.LANE else view
    values.update(
        keeper_opens=state.tables.opens[KEEPER_LANE],
        server_opens=state.tables.opens[FIRST_SERVER_LANE],
        rows=len(state.tables.entry_node),
        cores=limits.usable_cores(),
        block_bytes=state.tables.block_bytes,
        content_folders=b"".join(os.fsencode(f) + b"\0" for f in state.config.content_folders),
        most_descriptors=max(state.descriptor_limit // 4, 1),
        trail_bell=state.board.trail_bell.fileno(),
        keeper_bell=waiting.bell_in,
        slot_count=waiting.count,
        slot_requests=waiting.memory,
        slot_states=memoryview(waiting.states),
        slot_attempts=memoryview(waiting.attempts),
        last_filled=waiting.last_filled,
        SLOTS_PER_SERVER=slots.SLOTS_PER_SERVER,
        ATTRS_BYTES=columns.NODE_ATTRS.size,
        PROFILE_BYTES=columns.PROFILE.size,
    )
    _core.attach(values)
