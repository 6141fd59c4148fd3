"""Serves a mount's status as Prometheus metrics.

`listen` runs before mounting, so that a taken port fails the command. `serve` runs in the process
that knows the status, and again on the same socket if that process is replaced. Nothing is counted
here: each scrape translates one status object. The endpoint asks for no password, so it names no
file and no plan.
"""

from __future__ import annotations

import logging
import socket
import socketserver
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler
from prometheus_client.core import Metric

from cachefs.errors import CachefsError

_CLIENT_TIMEOUT_S = 10.0
_IDLE_POLL_S = 3600.0  # the server is never shut down, so it has no reason to wake

_LOOK_AHEAD_STATES = ("following", "waiting", "order differs", "no plan")
_SHARED_STATES = ("up", "down", "full")

# Key in the status, metric name, help. A name that ends in _total is a counter's.
_MOUNT_METRICS = (
    ("uptime_s", "uptime_seconds", "Time since the mount started."),
    ("used_bytes", "used_bytes", "Size of the cache folder."),
    ("limit_bytes", "limit_bytes", "Size that the cache folder may have now."),
    ("pinned_bytes", "pinned_bytes", "Pinned part of the cache."),
    ("known_files", "known_files", "Files whose metadata is stored."),
    ("cached_files", "cached_files", "Files whose content is stored."),
    ("origin_bytes", "origin_read_bytes_total", "File data read from the origin."),
    ("origin_calls", "origin_calls_total", "Calls of every kind to the origin."),
    ("origin_wait_s", "origin_wait_seconds_total", "Wait for the origin, summed over readers."),
    ("origin_concurrency", "origin_concurrency", "Look-ahead requests allowed at once."),
    ("ssd_bytes", "ssd_read_bytes_total", "File data served from the store."),
    ("fed_bytes", "fed_bytes_total", "File data fed to the page cache ahead of a reader."),
    ("written_bytes", "written_bytes_total", "File data written through to the origin."),
    ("evicted_bytes", "evicted_bytes_total", "File data given up."),
)
_PLAN_METRICS = (
    ("files", "plan_files", "Length of the plan."),
    ("position", "plan_position_files", "The reader's place in the plan."),
    ("stored_ahead", "plan_stored_ahead_files", "Files on the SSD in front of the reader."),
    ("fed_ahead", "plan_fed_ahead_files", "Files in RAM in front of the reader."),
    ("accuracy", "plan_accuracy_ratio", "Share of its files' opens that the plan predicted."),
)
_SHARED_METRICS = (
    ("hits", "shared_hits_total", "Requests that the shared tier answered."),
    ("misses", "shared_misses_total", "Requests that the shared tier could not answer."),
    ("read_bytes", "shared_read_bytes_total", "File data read from the shared tier."),
    ("offered_bytes", "shared_offered_bytes_total", "File data offered to the shared tier."),
    ("errors", "shared_errors_total", "Failed calls to the shared tier."),
)
_BOTTLENECK_METRICS = (
    ("cache_bytes_needed", "needed_bytes", "Cache size at which the origin would keep up."),
)

log = logging.getLogger(__name__)


def listen(address: tuple[str, int]) -> socket.socket:
    host, port = address
    try:
        family, _, _, _, resolved = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(resolved, family=family)
    except (OSError, UnicodeError) as error:
        cause = (getattr(error, "strerror", None) or "not a host name").partition(" (while")[0]
        raise CachefsError(
            f"cannot serve metrics on {host}:{port}: {cause}; "
            "give --metrics an address of this machine and a free port"
        ) from None


def serve(listener: socket.socket, status: Callable[[], dict[str, Any]]) -> None:
    registry = CollectorRegistry()
    registry.register(StatusCollector(status))
    server = _Server(listener, _Handler.factory(registry))
    threading.Thread(
        target=server.serve_forever, args=(_IDLE_POLL_S,), name="metrics", daemon=True
    ).start()


class StatusCollector:
    def __init__(self, status: Callable[[], dict[str, Any]]) -> None:
        self._status = status
        self._most_opens: Counter[str] = Counter()

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        identity = {
            key: _label(status[key]) for key in ("origin", "mountpoint", "engine", "version")
        }
        yield _family("info", "Which mount this is.", [(identity, 1)])
        yield from _tabled(_MOUNT_METRICS, [({}, status)])
        # An open from RAM is taken back if its pages prove gone. A fall would read as a reset.
        self._most_opens |= Counter(status["opens_by_tier"])
        opens = [({"tier": tier}, self._most_opens[tier]) for tier in status["opens_by_tier"]]
        yield _family("opens_total", "Opens for reading, by the tier that had the file.", opens)
        asked = [({"tier": tier}, count) for tier, count in status["bytes_by_tier"].items()]
        yield _family("asked_bytes_total", "File data asked for, by the tier that had it.", asked)
        errors = [({"kind": kind}, count) for kind, count in status["errors"].items()]
        yield _family("errors_total", "Errors, by kind.", errors)
        yield _family("warnings", "Things that are wrong now.", [({}, len(status["warnings"]))])
        look_ahead = _one_of(_LOOK_AHEAD_STATES, status["look_ahead"])
        yield _family("look_ahead", "1 for the state that the look-ahead is in.", look_ahead)
        yield from _tabled(_PLAN_METRICS, [({"plan": str(p["id"])}, p) for p in status["plans"]])
        bottleneck = status["bottleneck"]
        starved: list[tuple[_Labels, Any]] = [({}, bool(bottleneck))]
        yield _family("origin_is_bottleneck", "1 while the origin cannot feed the loader.", starved)
        if bottleneck:
            yield from _tabled(_BOTTLENECK_METRICS, [({}, bottleneck)])
        if shared := status["shared"]:
            states = _one_of(_SHARED_STATES, shared["state"])
            yield _family("shared_state", "1 for the state that the shared tier is in.", states)
            yield from _tabled(_SHARED_METRICS, [({}, shared)])


_Labels = dict[str, str]


def _tabled(
    table: tuple[tuple[str, str, str], ...], sources: list[tuple[_Labels, dict[str, Any]]]
) -> Iterator[Metric]:
    for key, name, description in table:
        yield _family(name, description, [(labels, source[key]) for labels, source in sources])


def _one_of(states: tuple[str, ...], current: str) -> list[tuple[_Labels, Any]]:
    return [({"state": state}, state == current) for state in states]


def _family(name: str, description: str, samples: list[tuple[_Labels, Any]]) -> Metric:
    kind = "counter" if name.endswith("_total") else "gauge"
    family = Metric(f"cachefs_{name.removesuffix('_total')}", description, kind)
    for labels, value in samples:
        if value is not None:
            family.add_sample(f"cachefs_{name}", labels, float(value))
    return family


def _label(text: str) -> str:
    """The exposition format is UTF-8, and a path need not be."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


class _Handler(MetricsHandler):
    timeout = _CLIENT_TIMEOUT_S


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, listener: socket.socket, handler: type) -> None:
        socketserver.BaseServer.__init__(self, listener.getsockname(), handler)
        self.socket = listener

    def handle_error(self, request: object, client_address: object) -> None:
        log.warning("a request for metrics failed", exc_info=True)
