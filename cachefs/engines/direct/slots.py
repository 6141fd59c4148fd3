"""Where requests wait, in shared memory, so that no child's death loses one.

A server reads each request from the kernel straight into its *intake*, and clears that once it has
answered or passed it on. To pass one on it copies it to a *slot*, and sends the slot's number to
the keeper, which answers the kernel itself. A successor of either finds the work where it was left.
"""

from __future__ import annotations

import contextlib
import os
import struct
from collections.abc import Hashable

from cachefs import limits
from cachefs.engines.direct.abi import IN_HEADER, OUT_HEADER, REQUEST_BYTES
from cachefs.state.memory import shared_bytes

SLOTS_PER_SERVER = 1024
MOST_SERVERS = 64  # so that a slot's number fits `NUMBER`
MOST_ATTEMPTS = 8  # a request that was there at this many deaths is taken to be their cause

# A server moves a slot from FREE to QUEUED, and the keeper from there back to FREE. A native
# loop also keeps a READ in one, as READING, while the disk works on it.
FREE, FILLING, READING, QUEUED, STARTED = range(5)

NUMBER = struct.Struct("<H")

_INTERRUPT_BIT = 1


def most_servers() -> int:
    """Each one's slots take a GiB of address space, of which they may have a quarter."""
    affordable = limits.spare_address_bytes() / 4 / (SLOTS_PER_SERVER * REQUEST_BYTES)
    return max(int(min(affordable, MOST_SERVERS)), 2)


class Slots:
    def __init__(self, server_fds: list[int]) -> None:
        servers, count = len(server_fds), len(server_fds) * SLOTS_PER_SERVER
        self.server_fds = server_fds
        self.memory = memoryview(shared_bytes((count + servers) * REQUEST_BYTES))
        self.states = shared_bytes(count)
        self.attempts = shared_bytes(count + servers)
        self.last_filled = memoryview(shared_bytes(2 * servers)).cast("H")
        self.bell_out, self.bell_in = os.pipe()
        self.count = count

    def request(self, slot: int) -> memoryview:
        return self.memory[slot * REQUEST_BYTES : (slot + 1) * REQUEST_BYTES]

    def in_hand(self) -> set[Hashable]:
        """The requests that servers are working on."""
        intakes = (self.request(self.intake(number)) for number in range(len(self.server_fds)))
        headers = (IN_HEADER.unpack_from(intake) for intake in intakes)
        return {unique for length, _, unique, *_ in headers if length}

    def intake(self, server: int) -> int:
        """The number under which a server's intake has its request and its attempts."""
        return self.count + server

    def reply_fd(self, slot: int) -> int:
        """The kernel takes a reply only on the descriptor that read the request."""
        return self.server_fds[slot // SLOTS_PER_SERVER]

    def is_awaited(self, unique: int) -> bool:
        """Whether the kernel still waits for this request's answer.

        It takes an empty answer to the request's interrupt, to no effect, for just that long.
        """
        for fd in self.server_fds:
            with contextlib.suppress(OSError):
                os.write(fd, OUT_HEADER.pack(OUT_HEADER.size, 0, unique | _INTERRUPT_BIT))
                return True
        return False

    def ring(self, slot: int) -> None:
        os.write(self.bell_in, NUMBER.pack(slot))
