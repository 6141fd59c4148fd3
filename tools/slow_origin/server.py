"""The slow origin's process: one thread that applies each request and delays its reply.

Replies wait in a heap, so any number of calls overlap at no cost. The methods under "Commands"
are called by `SlowOrigin` over a socket; when that closes, the process unmounts and ends.
"""

from __future__ import annotations

import errno
import heapq
import os
import resource
import select
import signal
import sys
import time
from collections import Counter
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

from tools.slow_origin import mounting, wire
from tools.slow_origin.faults import Rule
from tools.slow_origin.models import Disk, Network
from tools.slow_origin.nodes import Node
from tools.slow_origin.quirks import with_quirks
from tools.slow_origin.wire import Request

_CLOSES = ("flush", "release", "releasedir")


class Reply(NamedTuple):
    due: float
    unique: int
    error: int = 0
    body: bytes = b""


class Held(NamedTuple):
    request: Request
    path: bytes
    reply: Reply | None  # None: not applied yet


class Server:
    def __init__(
        self,
        backing: str,
        mountpoint: str,
        network: Network,
        disk: bool,
        attr_timeout_s: float,
        trace: bool,
        quirks: tuple[str, ...] = (),
    ) -> None:
        self._backing, self._mountpoint = backing, mountpoint
        self._network = network
        self._disk = Disk(backing) if disk else None
        self._attr_timeout_s = attr_timeout_s
        self._tracing = trace
        self._passthrough = with_quirks(quirks)
        self._device = -1
        self._buffer = memoryview(bytearray(wire.REQUEST_BYTES))
        self._replies: list[Reply] = []
        self._rules: list[Rule] = []
        self._held: dict[int, Held] = {}
        self._counters: Counter[str] = Counter()
        self._trace: list[tuple[str, str]] = []
        self.mount()

    def serve(self, control: Connection) -> None:
        control_fd = control.fileno()
        while True:
            replies = self._replies
            while replies and replies[0].due <= time.monotonic():
                self._send(*heapq.heappop(replies)[1:])
            timeout_s = max(replies[0].due - time.monotonic(), 0) if replies else None
            watched = [control_fd, self._device] if self._device >= 0 else [control_fd]
            # select, because poll and epoll round the timeout up to a whole millisecond.
            ready = select.select(watched, (), (), timeout_s)[0]
            if self._device in ready:
                self._receive()
            if control_fd in ready:
                command, arguments = control.recv()
                try:
                    control.send(getattr(self, command)(*arguments))
                except OSError as error:
                    control.send(error)

    # Commands

    def mount(self) -> None:
        self._files = self._passthrough(self._backing, self._attr_timeout_s, self._expire)
        self._methods = {code: self._files.method(name) for code, name in wire.METHODS.items()}
        self._device = mounting.mount(self._mountpoint)
        os.set_blocking(self._device, False)

    def unmount(self) -> None:
        if self._device >= 0:
            self._disconnect()  # first, or resolving the mount point could wait for this thread
            mounting.detach(self._mountpoint)

    def counters(self) -> Counter[str]:
        return self._counters

    def trace(self) -> list[tuple[str, str]]:
        return self._trace

    def reset(self) -> None:
        self._counters.clear()
        self._trace.clear()

    def set_latency(self, latency_s: float) -> None:
        self._network.latency_s = latency_s

    def set_bandwidth(self, bytes_per_s: float | None) -> None:
        self._network.bytes_per_s = bytes_per_s

    def add_rule(self, rule: Rule) -> None:
        self._rules.append(rule)

    def held(self) -> list[tuple[str, str]]:
        return [(wire.OPS[h.request.opcode], os.fsdecode(h.path)) for h in self._held.values()]

    def release(self) -> None:
        self._rules = [rule for rule in self._rules if rule.errno]
        held, self._held = self._held, {}
        for request, _, reply in held.values():
            self._admit(request) if reply is None else heapq.heappush(self._replies, reply)

    def heal(self) -> None:
        self._rules.clear()
        self.release()

    # Requests

    def _receive(self) -> None:
        try:
            size = os.readv(self._device, (self._buffer,))
        except OSError as error:
            if error.errno in (errno.ENODEV, errno.ECONNABORTED):  # unmounted by somebody else
                self._disconnect()
            return
        _, opcode, unique, node_id, uid, gid, pid = wire.IN_HEADER.unpack_from(self._buffer)
        body = bytes(self._buffer[wire.IN_HEADER.size : size])
        request = Request(opcode, unique, node_id, uid, gid, pid, body)
        op = wire.OPS.get(opcode)
        if op is None:
            self._housekeep(request)
        elif op in _CLOSES or (op == "getxattr" and body.endswith(b"security.capability\0")):
            # Nobody waits for a close, and only FUSE asks for capabilities before each write.
            self._send(unique, *self._apply(request))
        else:
            self._count(op, request)
            self._admit(request)

    def _housekeep(self, request: Request) -> None:
        opcode, unique, node_id, *_, body = request
        if opcode == wire.FORGET:
            self._files.nodes.forget(node_id, *wire.U64.unpack(body))
        elif opcode == wire.BATCH_FORGET:
            for forgotten in wire.U64_PAIR.iter_unpack(body[8:]):
                self._files.nodes.forget(*forgotten)
        elif opcode == wire.INTERRUPT:
            # Without an answer, not even SIGKILL would free a process whose call is held.
            if held := self._held.pop(wire.U64.unpack(body)[0], None):
                reply = held.reply or Reply(0, held.request.unique, errno.EINTR)
                heapq.heappush(self._replies, reply)
        elif opcode == wire.INIT:
            self._send(unique, 0, wire.init_reply(body))
        else:
            self._send(unique, errno.ENOSYS, b"")

    def _count(self, op: str, request: Request) -> None:
        counters = self._counters
        counters[op] += 1
        counters["calls"] += 1
        in_flight = len(self._replies) + len(self._held) + 1
        if in_flight > counters["peak_concurrency"]:
            counters["peak_concurrency"] = in_flight
        if self._tracing:
            self._trace.append((op, os.fsdecode(self._path(request))))

    def _admit(self, request: Request) -> None:
        rule = None
        if self._rules:
            op, path = wire.OPS[request.opcode], self._path(request)
            rule = next((rule for rule in self._rules if rule.claims(op, path)), None)
        if rule is None:
            heapq.heappush(self._replies, self._answer(request))
        elif rule.errno:
            due = self._network.due(time.monotonic(), 0)
            heapq.heappush(self._replies, Reply(due, request.unique, rule.errno))
        else:
            reply = self._answer(request) if rule.after else None
            self._held[request.unique] = Held(request, path, reply)

    def _answer(self, request: Request) -> Reply:
        now = time.monotonic()
        error, body = self._apply(request)
        node = self._files.nodes.by_id[request.node_id]
        due = self._network.due(now, 0) if error else self._charge(now, request, node, body)
        return Reply(due, request.unique, error, body)

    def _apply(self, request: Request) -> tuple[int, bytes]:
        node = self._files.nodes.by_id[request.node_id]
        try:
            return 0, self._methods[request.opcode](node, request)
        except OSError as error:
            return error.errno or errno.EIO, b""

    def _charge(self, now: float, request: Request, node: Node, body: bytes) -> float:
        """Counts a successful call's bytes, and returns when its reply is due."""
        op, disk, size = wire.OPS[request.opcode], self._disk, 0
        if op == "getattr" and now < node.fresh_until:
            return now  # NFS replies carry attributes; FUSE has to ask again after each read
        if op in ("read", "write"):
            size = len(body) if op == "read" else wire.U32.unpack(body)[0]
            self._counters[op + "_bytes"] += size
            if disk:
                offset = wire.IO_IN.unpack_from(request.body)[1]
                now = disk.transfer(now, node.inode, offset, size, writing=op == "write")
        elif disk:
            if op == "lookup":
                found = self._files.nodes.by_id[wire.U64.unpack_from(body)[0]]
                now = disk.metadata(now, found.inode, listing=False)
            now = disk.metadata(now, node.inode, listing=op in ("lookup", "readdir"))
        due = self._network.due(now, size)
        if op in ("open", "read", "write"):
            node.fresh_until = due + self._attr_timeout_s
        return due

    def _path(self, request: Request) -> bytes:
        path = self._files.nodes.by_id[request.node_id].relative_path()
        offset = wire.NAME_OFFSETS.get(request.opcode)
        return path if offset is None else os.path.join(path, request.names(offset)[0])

    def _send(self, unique: int, error: int, body: bytes) -> None:
        header = wire.OUT_HEADER.pack(wire.OUT_HEADER.size + len(body), -error, unique)
        with suppress(FileNotFoundError):  # the caller is gone
            os.writev(self._device, (header, body))

    def _expire(self, node_id: int) -> None:
        # A negative offset spares the pages, so this cannot wait for a read that we are delaying.
        self._send(0, -wire.NOTIFY_INVAL_INODE, wire.INVAL_INODE_OUT.pack(node_id, -1, 0))

    def _disconnect(self) -> None:
        os.close(self._device)
        self._device = -1
        self._replies.clear()
        self._held.clear()
        self._files.close()


def main(control_fd: int) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    os.umask(0)  # the kernel has applied the caller's
    most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    control = Connection(control_fd)
    try:
        server = Server(*control.recv())
    except OSError as error:
        control.send(error)
        return
    try:
        control.send(None)
        server.serve(control)
    except (EOFError, ConnectionError):
        pass
    finally:
        server.unmount()


if __name__ == "__main__":
    main(sys.stdin.fileno())
