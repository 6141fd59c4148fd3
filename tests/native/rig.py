"""Tables and a store without a mount, and either loop behind a socket in the kernel's place."""

import contextlib
import itertools
import math
import os
import random
import select
import socket
import stat
import threading

from cachefs.attrs import Attrs
from cachefs.config import MountConfig
from cachefs.engines.direct import abi, native
from cachefs.engines.direct.server import Server
from cachefs.engines.direct.slots import FREE, NUMBER, Slots
from cachefs.native import _core
from cachefs.state.board import FEEDER_LANE, FIRST_SERVER_LANE
from cachefs.state.columns import NODES, ROOT
from cachefs.state.mount import MountState
from cachefs.store.label import Label
from cachefs.store.record import Codec
from cachefs.store.segments import segment_path

BLOCK_BYTES = 128 << 10
FEEDER_PID = 77
SIZES = [0, 1, 4000, 65_536, 65_537, 110_000, BLOCK_BYTES, BLOCK_BYTES + 1, 400_000]
PASSED_ON = "passed on"

_SO_SNDBUFFORCE = 32
_UNANSWERED = (abi.FORGET, abi.BATCH_FORGET)


class Rig:
    """Files of every shape: plain and compressed, partly stored, damaged, and with any flags."""

    def __init__(self, folder, seed):
        folder.mkdir()
        config = MountConfig("/origin", "/mount", str(folder))
        self.state = MountState(config, Label("/origin", "", BLOCK_BYTES, False), lanes=3)
        self.state.roles = {FEEDER_LANE: "feeder"}
        self.state.board.pids[FEEDER_LANE] = FEEDER_PID
        self.tables, self.content, self.names = self.state.tables, {}, [b"", b"absent"]
        self._folder, self._rng = folder, random.Random(seed)
        self.state.editor.reset()
        self.state.editor.reindex()
        self.folders = [ROOT, *(self._add(ROOT, stat.S_IFDIR, 0) for _ in range(2))]
        self._add(ROOT, stat.S_IFLNK, 6)
        for size in SIZES * 6:
            self._store(self._add(self._rng.choice(self.folders), stat.S_IFREG, size), size)
        self.nodes = range(1, self.tables.counts[NODES])

        self.kernel, self.device = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.device.setsockopt(socket.SOL_SOCKET, _SO_SNDBUFFORCE, 64 << 20)
        self.device.setblocking(False)
        self.slots = Slots([self.device.fileno()] * 2)

    def _add(self, folder, kind, size):
        rng, editor, columns = self._rng, self.state.editor, self.tables.writable
        name = bytes(rng.choices(range(48, 256), k=rng.choice([1, 7, 8, 9, 255])))
        entry = editor.ensure_entry(self.tables.node_entry[folder], name)
        times = [rng.randint(-(1 << 62), 1 << 62) for _ in range(3)]
        attrs = Attrs(rng.getrandbits(64), size, 8, *times, kind | 0o644, 1, 1000, 100, 0)
        columns["turnovers"][0] += rng.random() < 0.2
        node = editor.add_node(entry, attrs, b"target")
        editor.point(entry, node)
        editor.trust(entry, 0.0, rng.choice([0, *[math.inf] * 7]))
        columns["node_flags"][node] = rng.choice([0, 1 << rng.randrange(8)])
        columns["node_asked"][node] = rng.random() < 0.1
        columns["admitted"][node] = rng.choice([0, 6])
        columns["writers"][node] = rng.random() < 0.2
        columns["fed"][node] = rng.choice([0, 1, 1, 1, 2, 3, 4])
        self.names.append(name)
        return node

    def _store(self, node, size):
        rng, editor = self._rng, self.state.editor
        data = self.content[node] = rng.choice([rng.randbytes(size), rng.randbytes(40) * size])[
            :size
        ]
        if rng.random() < 0.05:
            return
        editor.ensure_stamp(node)
        stamp = self.tables.writable["node_stamp"][node] = rng.getrandbits(64) | 1
        cuts = sorted({0, size, *(rng.randint(0, size) for _ in range(rng.choice([0, 0, 0, 3])))})
        for span in (s for cut in itertools.pairwise(cuts) for s in self.tables.zones(*cut)):
            row, segment = editor.add_block(node, span, lambda row: False), rng.randint(1, 2)
            record = bytearray(Codec(True).encode(data[span.start : span.stop], stamp, span.start))
            if rng.random() < 0.1:
                record[rng.randrange(len(record))] ^= 1
            with open(segment_path(self._folder, segment), "ab") as file:
                offset = file.tell() + 16
                file.write(bytes(16) + record + bytes(-(16 + len(record)) % 4096))
            if rng.random() < 0.9:
                editor.place(rng.choice([segment] * 20 + [3]), [(row, span, offset, len(record))])

    def written(self):
        """All that a server or the feeder may have changed, but for the trail's times."""
        tables, board = self.tables, self.state.board
        trail = board.trails[FIRST_SERVER_LANE].cast("I")
        return {
            "opens": [tables.open_count(node) for node in self.nodes],
            "fed": tables.used(tables.fed, NODES).tolist(),
            "told_until": tables.used(tables.told_until, NODES).tolist(),
            "counters": [lane.tolist() for lane in board.counters],
            "flags": board.flags.tolist(),
            "priming": board.priming.tolist(),
            "trail": [
                trail[8 * n : 8 * n + 6].tolist()
                for n in range(board.trail_ends[FIRST_SERVER_LANE][0])
            ],
        }

    @contextlib.contextmanager
    def native_loop(self):
        native.attach(self.state, self.slots, FIRST_SERVER_LANE)
        _core.open_loops(self.slots.server_fds)
        thread = threading.Thread(target=_core.run_loop, args=(1,), daemon=True)
        thread.start()
        try:
            yield self._ask_native
        finally:
            self.kernel.close()
            thread.join()

    @contextlib.contextmanager
    def python_loop(self):
        server = Server(self.state, self.slots, 1, FIRST_SERVER_LANE)

        def ask(message):
            self.slots.request(self.slots.intake(1))[: len(message)] = message
            server.handle()
            return self._outcome(message, 0)

        yield ask

    def _ask_native(self, message):
        self.kernel.send(message)
        if abi.IN_HEADER.unpack_from(message)[1] not in _UNANSWERED:
            return self._outcome(message, 10)
        self.kernel.send(request(abi.DESTROY, 0))  # answered only after the one before
        assert self.kernel.recv(100)
        return self._outcome(message, 0)

    def _outcome(self, message, patience_s):
        ready = select.select([self.kernel, self.slots.bell_out], [], [], patience_s)[0]
        if self.kernel in ready:
            return self.kernel.recv(2 << 20)
        if ready:
            (slot,) = NUMBER.unpack(os.read(self.slots.bell_out, NUMBER.size))
            assert self.slots.request(slot)[: len(message)] == message
            self.slots.states[slot] = FREE
            return PASSED_ON
        return None


def request(opcode, node, body=b"", pid=100, unique=2):
    return (
        abi.IN_HEADER.pack(abi.IN_HEADER.size + len(body), opcode, unique, node, 5, 6, pid) + body
    )


def random_request(rng, rig):
    """One that a kernel might send."""
    node, handle = rng.choice(rig.nodes), abi.U64.pack(rng.choice([0, 0, 0, 9]))
    file, pid = rng.choice(list(rig.content)), rng.choice([100, 101, FEEDER_PID])
    offset = rng.choice([0, 0, rng.randrange(500_000), rng.randrange(8) << 16])
    size = rng.choice([1, 4096, 1 << 16, 1 << 17, 1 << 20, rng.randrange(1 << 20)])
    name = rng.choice([b"security.capability\0", b"user.a\0"])
    forgotten = b"".join(abi.U64.pack(each) * 2 for each in rng.sample(rig.nodes, 3))
    choices = [
        *[(abi.LOOKUP, rng.choice(rig.folders), rng.choice(rig.names) + b"\0")] * 4,
        *[
            (
                abi.OPEN,
                file,
                abi.U32_PAIR.pack(rng.choice([0, 0, 0, 1, 2, os.O_DIRECT, os.O_TRUNC]), 0),
            )
        ]
        * 3,
        *[(abi.READ, file, abi.READ_IN.pack(0, offset, size) + bytes(20))] * 4,
        (abi.GETATTR, node, bytes(16)),
        (rng.choice([abi.RELEASE, abi.FLUSH, abi.RELEASEDIR]), node, handle + bytes(16)),
        (abi.IOCTL, node, abi.IOCTL_IN.pack(0, rng.choice([0, abi.IOCTL_DIR]), 1, 0, 0, 0)),
        (abi.READLINK, len(rig.folders) + 1, b""),
        (abi.OPENDIR, ROOT, bytes(8)),
        (
            abi.READDIRPLUS,
            rng.choice(rig.folders),
            handle + abi.READ_IN.pack(0, 0, size)[8:] + bytes(20),
        ),
        (
            rng.choice([abi.READDIR, abi.READDIRPLUS]),
            ROOT,
            abi.READ_IN.pack(9, rng.choice([offset, abi.END_COOKIE]), size) + bytes(20),
        ),
        (abi.GETXATTR, node, bytes(8) + name),
        (abi.FORGET, node, abi.U64.pack(1)),
        (abi.BATCH_FORGET, 0, abi.U32_PAIR.pack(3, 0) + forgotten),
        (rng.choice([abi.WRITE, abi.STATFS, abi.INTERRUPT, abi.DESTROY, 4096]), node, bytes(48)),
    ]
    return request(*rng.choice(choices), pid, rng.getrandbits(60))
