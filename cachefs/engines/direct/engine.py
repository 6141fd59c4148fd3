"""The direct engine's processes, for the supervisor to start and replace."""

from __future__ import annotations

import os
import signal

from cachefs import limits
from cachefs.config import MountConfig
from cachefs.control.commands import Commands
from cachefs.engines.direct import connection, native
from cachefs.engines.direct.feeder import Feeder
from cachefs.engines.direct.pages import Pages, PythonPages
from cachefs.engines.direct.relay import Relay
from cachefs.engines.direct.requests import Handlers
from cachefs.engines.direct.server import Server
from cachefs.engines.direct.slots import Slots, most_servers
from cachefs.fs.filesystem import Filesystem
from cachefs.native import loading
from cachefs.state.board import FEEDER_LANE, FIRST_SERVER_LANE, KEEPER_LANE
from cachefs.state.mount import MountState


class DirectEngine:
    survives_deaths = True

    def __init__(self, config: MountConfig) -> None:
        self._config, self._is_native = config, loading.obstacle() is None
        cores = limits.usable_cores()
        if self._is_native:  # and the companion. A loop that the load does not need stays asleep.
            self._servers, processes = min((config.servers or max(cores, 2)) + 1, most_servers()), 1
        else:  # A server blocks while the SSD reads, so a few more than a quarter keep up.
            wanted = config.servers or min(max(cores // 4, 3), 8)
            self._servers = processes = min(wanted, most_servers())
        self._slots = Slots([-1] * self._servers)  # before the tables take what room is left
        self.roles = {KEEPER_LANE: "keeper", FEEDER_LANE: "feeder"}
        self.roles.update((FIRST_SERVER_LANE + n, "server") for n in range(processes))

    def mount(self) -> None:
        self._fd, self._minor = connection.mount(self._config)
        self._slots.server_fds = [connection.clone(self._fd) for _ in range(self._servers)]
        if not self._is_native:
            self._pollers = [connection.poller(fd) for fd in self._slots.server_fds]

    def keep(self, state: MountState, filesystem: Filesystem, commands: Commands) -> None:
        state.health.work.others.append(self._slots.in_hand)
        handlers = Handlers(state, filesystem, commands)
        Relay(handlers, self._slots, state.health).start()
        while True:
            signal.pause()

    def assist(self, state: MountState, lane: int) -> None:
        if lane == FEEDER_LANE:
            # If all the others die, their requests must end even though the feeder waits on one.
            for fd in self._slots.server_fds:
                os.close(fd)
            Feeder(state, self._fd, self._minor, self._pages(state)).run()
        elif self._is_native:
            native.serve(state, self._slots)
        else:
            number = lane - FIRST_SERVER_LANE
            Server(state, self._slots, number, lane).serve(self._pollers[number])

    def _pages(self, state: MountState) -> Pages:
        if self._is_native:
            return native.pages(state, self._slots, self._fd)
        return PythonPages(state, self._fd)
