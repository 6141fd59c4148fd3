"""Redis and Kvrocks on loopback, and a proxy that makes them misbehave."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.harness import eventually

# For tests that count hits, which a time-out on a crowded machine would turn into misses.
PATIENT = "socket_timeout=10"

_FIRST_PORT = 10_000 + os.getpid() % 101 * 200  # workers' pids are close, so their ranges differ
_PORTS = iter(range(_FIRST_PORT, 32_768))


def free_port():
    """One that stays free while its server is down: the kernel hands out none this low."""
    for port in _PORTS:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("this worker's ports are used up")


class Redis:
    """Listens on a port and on a unix socket, through which `admin` speaks."""

    command = ("redis-server", "--save", "")

    def __init__(self, folder, *options, password=None, tls=False):
        folder.mkdir()
        self.folder, self.options, self.password = folder, options, password
        self.port, self.socket = free_port(), folder / "s"
        self.ports = ("--port", "0", "--tls-port", self.port) if tls else ("--port", self.port)
        self.admin = redis.Redis(
            unix_socket_path=str(self.socket),
            password=password,
            protocol=2,
            retry=Retry(NoBackoff(), 1),
        )
        self.start()

    @property
    def url(self):
        return f"redis://127.0.0.1:{self.port}?{PATIENT}"

    def start(self):
        options = [
            *("--bind", "127.0.0.1", *self.ports, "--unixsocket", self.socket),
            *(("--requirepass", self.password) if self.password else ()),
            *self.options,
        ]
        with open(self.folder / "log", "a") as log:
            command = [*self.command, *map(str, options)]
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
        eventually(self._answers, 30)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.admin.close()

    def blocks(self):
        """The keys that hold a block rather than a claim."""
        return sorted(key for key in self.admin.scan_iter(count=1000) if self.admin.ttl(key) > 60)

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with contextlib.suppress(redis.ConnectionError):
            return self.admin.ping()


class Kvrocks(Redis):
    """conda-forge's build, which `tools/setup heavy` puts beside the Python that runs the tests."""

    command = (Path(sys.prefix, "kvrocks/bin/kvrocks"), "--dir", ".", "--log-dir", "stdout")


def form_cluster(start, *options):
    """Three primaries. `start(*options)` gives a Redis."""
    buses = [free_port() for _ in range(3)]
    members = [start("--cluster-enabled", "yes", "--cluster-port", b, *options) for b in buses]
    for number, member in enumerate(members):
        command = member.admin.execute_command
        command("CLUSTER", "ADDSLOTSRANGE", number * 16384 // 3, (number + 1) * 16384 // 3 - 1)
        command("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
    for number, member in enumerate(members):
        member.admin.execute_command(
            "CLUSTER", "MEET", "127.0.0.1", members[number - 1].port, buses[number - 1]
        )

    def is_ready(member):
        # Without required coverage, a member is "ok" before it knows the others' slots.
        info = member.admin.execute_command("CLUSTER", "INFO")
        return b"state:ok" in info and b"slots_ok:16384" in info

    for member in members:
        eventually(lambda m=member: is_ready(m), 30)
    return members


class Proxy:
    """Passes each piece of a server's replies through `tamper`, which returns pieces to send."""

    def __init__(self, server):
        self._target = ("127.0.0.1", server.port)
        self._sockets = [socket.create_server(("127.0.0.1", 0))]
        self.url = f"redis://127.0.0.1:{self._sockets[0].getsockname()[1]}"
        self.requests = []
        self.heal()
        threading.Thread(target=self._accept, daemon=True).start()

    def heal(self):
        self.tamper = lambda piece: [piece]

    def stall(self):
        self.tamper = lambda piece: []

    def trickle(self):
        """Slowly, yet never so slowly that a socket times out."""

        def tamper(piece):
            for place in range(len(piece)):
                if self.tamper is tamper:
                    time.sleep(0.02)
                yield piece[place : place + 1]

        self.tamper = tamper

    def close(self):
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._sockets[0].accept()[0]
                server = socket.create_connection(self._target)
                for each in (client, server):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._sockets.append(each)
                for route in ((client, server, self._note), (server, client, self._alter)):
                    threading.Thread(target=self._pump, args=route, daemon=True).start()

    def _note(self, piece):
        self.requests.append(piece)
        return [piece]

    def _alter(self, piece):
        return self.tamper(piece)

    def _pump(self, source, sink, change):
        with contextlib.suppress(OSError):
            while piece := source.recv(1 << 20):
                for part in change(piece):
                    sink.sendall(part)
            sink.shutdown(socket.SHUT_WR)
