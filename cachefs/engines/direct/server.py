"""A server process: answers what `Hits` can, and passes the rest to the keeper without waiting.

It holds no state of its own, so any number can run and any can be killed. This is the hot path:
a cached file costs an OPEN, Python's IOCTL, a RELEASE, and a LOOKUP and a READ unless it was fed.
The native loop (`native/loop.c`) gives the same answers, and runs instead where it was built.
"""

from __future__ import annotations

import contextlib
import errno
import logging
import mmap
import os
import select
import time

from cachefs.engines.direct import abi, priming
from cachefs.engines.direct.abi import GETATTR, IOCTL, LOOKUP, OPEN, READ, RELEASE
from cachefs.engines.direct.slots import (
    FILLING,
    FREE,
    MOST_ATTEMPTS,
    QUEUED,
    READING,
    SLOTS_PER_SERVER,
    Slots,
)
from cachefs.hits.hits import Hits
from cachefs.state.board import FEEDER_LANE
from cachefs.state.columns import NO_XATTRS, Count
from cachefs.state.mount import MountState
from cachefs.state.ordering import fence

log = logging.getLogger(__name__)

_BODY = abi.IN_HEADER.size
_OPENED = abi.OPEN_OUT.pack(0, abi.OPENED_FLAGS)
_FREE = bytes([FREE])
_LISTING = (abi.READDIR, abi.READDIRPLUS)
_FOR_A_HANDLE = (abi.FLUSH, abi.READDIRPLUS, abi.RELEASEDIR)
_UNANSWERED = (abi.FORGET, abi.BATCH_FORGET)


class Server:
    def __init__(self, state: MountState, slots: Slots, number: int, lane: int) -> None:
        self._tables, self._slots, self._number = state.tables, slots, number
        self._board, self._counters = state.board, state.board.counters[lane]
        self._state = state
        self._fd = slots.server_fds[number]
        self._hits = Hits(state, lane)
        self._intake = slots.request(slots.intake(number))
        self._own_slots = range(number * SLOTS_PER_SERVER, (number + 1) * SLOTS_PER_SERVER)

    def take_over(self) -> None:
        """Finish what the last server of this number was doing when it died."""
        slots = self._slots
        # A process that is killed during a page fault inside the kernel's copy fails the request.
        self._intake[:: mmap.PAGESIZE] = self._intake[:: mmap.PAGESIZE].tobytes()
        for slot in self._own_slots:
            if slots.states[slot] == READING:
                slots.states[slot] = QUEUED
            if slots.states[slot] == QUEUED:  # it may have died just before ringing
                slots.ring(slot)
        if abi.U32.unpack_from(self._intake)[0]:
            self._resume()
        abi.U32.pack_into(self._intake, 0, 0)
        slots.attempts[slots.intake(self._number)] = 0

    def serve(self, poller: select.epoll) -> None:
        """Returns when the filesystem has been unmounted."""
        self.take_over()
        length = self._intake[:4].cast("I")
        fd, buffers, readv, handle = self._fd, (self._intake,), os.readv, self.handle
        while True:
            length[0] = 0
            poller.poll(None, 1)
            try:
                readv(fd, buffers)
            except OSError as error:
                if error.errno in (errno.ENODEV, errno.ECONNABORTED):
                    return
                if error.errno not in (errno.ENOENT, errno.EAGAIN):
                    raise
                continue
            try:
                handle()
            except FileNotFoundError:
                pass  # the reply was for a request that has been given up
            except Exception:
                self._counters[Count.INTERNAL_ERRORS] += 1
                log.exception("internal error")
                self._fail(errno.EIO)

    def handle(self) -> None:
        """Answer the request in the intake, or pass it on."""
        request, hits = self._intake, self._hits
        length, opcode, unique, node, uid, _, pid = abi.IN_HEADER.unpack_from(request)
        body: bytes | None = None
        code = 0
        if opcode == IOCTL:
            if not request[_BODY + 8] & abi.IOCTL_DIR:
                body, code = b"", -errno.ENOTTY
        elif opcode == OPEN:
            if hits.open(node, abi.U32.unpack_from(request, _BODY)[0], pid, uid):
                body = _OPENED
        elif opcode == RELEASE:
            if not abi.U64.unpack_from(request, _BODY)[0] and hits.release(node):
                body = b""
        elif opcode == READ:
            _, offset, size = abi.READ_IN.unpack_from(request, _BODY)
            hits.note_read(node, offset, size, pid, uid)
            parts = hits.read(node, offset, size, pid)
            if parts is not None:
                header = abi.OUT_HEADER.pack(16 + sum(map(len, parts)), 0, unique)
                os.writev(self._fd, [header, *parts])
                return
        elif opcode == LOOKUP:
            if found := hits.lookup(node, request[_BODY : length - 1].tobytes()):
                body = abi.entry_out(found, self._tables.generation(found[0]))
        elif opcode == GETATTR:
            if found := hits.getattr(node):
                body = abi.attr_out(found)
        elif opcode in _UNANSWERED:
            priming.note_forgotten(self._tables, node, request[_BODY:length])
            return
        else:
            body, code = self._answer_rare(opcode, unique, node, pid, request[_BODY:length])
        if body is None:
            self._pass_on(length)
        else:
            os.write(self._fd, abi.OUT_HEADER.pack(16 + len(body), code, unique) + body)

    def _answer_rare(
        self, opcode: int, unique: int, node: int, pid: int, body: memoryview
    ) -> tuple[bytes | None, int]:
        tables = self._tables
        if opcode == abi.READLINK:
            return tables.link_target(node), 0
        if opcode == abi.OPENDIR:  # no request's number recurs, or is 0
            number = 0 if pid == self._board.pids[FEEDER_LANE] else unique
            return abi.OPEN_OUT.pack(number << 2 & (1 << 63) - 1, 0), 0  # as `new_handle`
        if opcode in _FOR_A_HANDLE and not abi.U64.unpack_from(body)[0]:
            if opcode == abi.READDIRPLUS:
                room = abi.READ_IN.unpack_from(body)[2]
                return priming.describe(self._state, self._hits, node, room), 0
            return b"", 0
        if opcode in _LISTING and abi.READ_IN.unpack_from(body)[1] == abi.END_COOKIE:
            return b"", 0
        if opcode == abi.DESTROY:
            return b"", 0
        # The kernel asks for capabilities before every write, to clear them. The origin does that.
        if opcode == abi.GETXATTR and (
            tables.node_flags[node] & NO_XATTRS
            or (tables.writers[node] and body[8:] == b"security.capability\0")
        ):
            return b"", -errno.ENODATA
        return None, 0

    def _pass_on(self, length: int) -> None:
        slots, own = self._slots, self._own_slots
        while (slot := slots.states.find(_FREE, own.start, own.stop)) < 0:
            time.sleep(0.001)
        slots.states[slot] = FILLING
        slots.last_filled[self._number] = slot
        slots.request(slot)[:length] = self._intake[:length]
        slots.attempts[slot] = 0
        fence()
        slots.states[slot] = QUEUED
        slots.ring(slot)

    def _resume(self) -> None:
        """Finish the request at which the last server died. A second answer is harmless."""
        slots, intake = self._slots, self._slots.intake(self._number)
        _, opcode, unique, *_ = abi.IN_HEADER.unpack_from(self._intake)
        slots.attempts[intake] += 1
        last = slots.last_filled[self._number]
        if (
            filling := slots.states.find(bytes([FILLING]), self._own_slots[0], self._own_slots.stop)
        ) >= 0:
            slots.request(filling)[:_BODY] = bytes(_BODY)
            slots.states[filling] = FREE
        if abi.IN_HEADER.unpack_from(slots.request(last))[1:3] == (opcode, unique):
            return  # it was passed on; twice would apply a change twice
        if slots.attempts[intake] >= MOST_ATTEMPTS:
            self._fail(errno.EIO)
        elif opcode == RELEASE and not abi.U64.unpack_from(self._intake, _BODY)[0]:
            self._pass_on(
                abi.U32.unpack_from(self._intake)[0]
            )  # better counted open than twice closed
        else:
            with contextlib.suppress(FileNotFoundError):
                self.handle()

    def _fail(self, code: int) -> None:
        unique = abi.IN_HEADER.unpack_from(self._intake)[2]
        with contextlib.suppress(OSError):
            os.write(self._fd, abi.OUT_HEADER.pack(16, -code, unique))
