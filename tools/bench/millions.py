"""A dataset of millions of files that are only computed, and a cache folder that has them all.

Warming ten million files would take most of an hour and 40 GB. So the cache's tables are filled in
bulk, as a `warm` of a shuffled list would leave them, and saved by the product's own checkpoint.
Only the files that a scenario reads get records of their own. All other blocks lead to one
placeholder in their segment, which costs the daemon exactly as much until it is read.
"""

from __future__ import annotations

import errno
import multiprocessing
import os
import stat
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cachefs.attrs import Attrs
from cachefs.config import MountConfig
from cachefs.daemon.checks import prepare
from cachefs.daemon.keeper import Keeper
from cachefs.origin.folder import Origin
from cachefs.plan.plan import Plan
from cachefs.state.columns import BLOCKS, NO_XATTRS, NODES, ROOT
from cachefs.state.mount import MountState
from cachefs.store.record import Codec, plain_length
from cachefs.store.segments import KEY, Segments
from tools.bench import BenchError, machine
from tools.bench.datasets import noise

PER_FOLDER = 1000
UNCACHED = 100_000  # further files, which only the origin has
_THEN_NS = 1_600_000_000 * 10**9
_FOLDER = Attrs(0, 4096, 8, _THEN_NS, _THEN_NS, _THEN_NS, stat.S_IFDIR | 0o755, 2, 0, 0, 0)
_BLOCKS_PER_SEGMENT = 1 << 16  # 256 MiB of them
_BATCH = 1 << 16


@dataclass(frozen=True)
class Millions:
    count: int
    readable: int  # the first so many of `order` have real records

    def listed(self) -> np.ndarray:
        """The files in the order of their rows."""
        return np.random.default_rng(0).permutation(self.count)

    def order(self) -> np.ndarray:
        """Of the plan that the cache holds, which is another than that of its rows."""
        return np.random.default_rng(1).permutation(self.count)

    @staticmethod
    def path(number: int) -> str:
        return f"{number // PER_FOLDER:05}/{number:07}.jpg"

    @staticmethod
    def attrs(number: Any) -> Attrs:
        """Of one file or an array of them. Sizes and times differ, and so do not compress."""
        size, spread = 1000 + number * 7919 % 3000, number * 2654435761 % 999_983
        mtime_ns = _THEN_NS + number * 1_000_000 + spread
        times = mtime_ns, mtime_ns, mtime_ns + spread
        return Attrs((1 << 20) + number, size, 8, *times, stat.S_IFREG | 0o644, 1, 0, 0, 0)

    def content(self, number: int) -> bytes:
        return noise(number, self.attrs(number).size)

    def check(self, number: int, data: bytes) -> None:
        if data != self.content(number):
            raise BenchError(f"wrong bytes read from {self.path(number)}")

    @contextmanager
    def served(self, mountpoint: Path) -> Iterator[None]:
        """As a read-only origin without delay."""
        mountpoint.mkdir(parents=True, exist_ok=True)
        server = multiprocessing.get_context("fork").Process(target=self._serve, args=(mountpoint,))
        server.start()
        try:
            machine.wait_until(mountpoint.is_mount, "the computed origin")
            yield
        finally:
            subprocess.run(["umount", "--lazy", mountpoint], check=False)
            server.kill()
            server.join()

    def build_cache(self, origin: Path, mountpoint: Path, cache: Path) -> None:
        config = MountConfig(
            str(origin), str(mountpoint), str(cache), min_free_share=0, infer_order=False
        )
        builder = multiprocessing.get_context("fork").Process(target=self._build, args=(config,))
        builder.start()
        builder.join()
        if builder.exitcode:
            raise BenchError(f"could not build the cache in {cache}")

    def _serve(self, mountpoint: Path) -> None:
        import fuse

        dataset, folders = self, (self.count + UNCACHED) // PER_FOLDER

        def attrs_at(path: str) -> Attrs:
            folder, _, name = path[1:].partition("/")
            if not folder:
                return _FOLDER._replace(ino=2, nlink=2 + folders)
            if folder.isdigit() and int(folder) < folders:
                if not name:
                    return _FOLDER._replace(ino=3 + int(folder))
                if name[:-4].isdigit() and dataset.path(int(name[:-4])) == path[1:]:
                    return dataset.attrs(int(name[:-4]))
            raise fuse.FuseOSError(errno.ENOENT)

        class Computed(fuse.Operations):
            use_ns = True

            def getattr(self, path: str, handle: int | None = None) -> dict[str, int]:
                fields = attrs_at(path)._asdict()
                return {f"st_{name.removesuffix('_ns')}": value for name, value in fields.items()}

            def read(self, path: str, size: int, offset: int, handle: int) -> bytes:
                return dataset.content(int(Path(path).stem))[offset : offset + size]

        os.setsid()
        fuse.FUSE(
            Computed(), str(mountpoint), foreground=True, nothreads=True, ro=True, use_ino=True
        )

    def _build(self, config: MountConfig) -> None:
        prepared = prepare(config)
        state = MountState(prepared.config, prepared.label, lanes=1)
        origin = Origin(prepared.config, prepared.origin_fd, state.board, state.health)
        keeper, tables, editor = Keeper(state, origin), state.tables, state.editor
        keeper.tree.check(ROOT)
        names = [b"%05d" % number for number in range(self.count // PER_FOLDER)]
        folders = editor.ensure_entries(np.full(len(names), ROOT, np.uint32), names)
        for number, entry in enumerate(folders.tolist()):
            editor.point(entry, editor.add_node(entry, _FOLDER._replace(ino=3 + number)))
        # The files' profiles differ by how many 512-byte blocks their sizes leave unused.
        columns = {name: array for name, (array, _) in editor.lasting_columns().items()}
        models = [editor.add_node(0, self.attrs(0)._replace(size=n << 9)) for n in range(8)]
        modes_and_profiles = columns["node_attrs"].view(np.uint64)[models, 5]
        editor.set_count(NODES, first_node := models[0])

        rng, rows = np.random.default_rng(2), np.zeros(self.count, np.uint32)
        listed = self.listed()
        first_entry = int(folders[-1]) + 1
        for start in range(0, self.count, _BATCH):
            numbers = listed[start : start + _BATCH]
            names = [b"%07d.jpg" % number for number in numbers.tolist()]
            entries = editor.ensure_entries(folders[numbers // PER_FOLDER], names)
            rows[numbers] = places = start + np.arange(len(numbers))
            nodes, blocks, attrs = first_node + places, 1 + places, self.attrs(numbers)
            own = attrs.ino, attrs.size, *attrs[3:6], modes_and_profiles[attrs.size >> 9]
            columns["node_attrs"].view(np.uint64)[nodes] = np.stack([np.uint64(f) for f in own], 1)
            columns["entry_node"][entries], columns["node_entry"][nodes] = nodes, entries
            columns["node_data"][nodes], columns["block_node"][blocks] = blocks, nodes
            columns["node_flags"][nodes] = NO_XATTRS
            columns["node_stamp"][nodes] = rng.integers(0, 1 << 64, len(nodes), np.uint64) | 1
            columns["block_size"][blocks] = attrs.size
            columns["block_length"][blocks] = attrs.size + plain_length(1) - 1
        editor.set_count(NODES, first_node + self.count)
        editor.set_count(BLOCKS, 1 + self.count)

        order, codec, serials = self.order(), Codec(False), iter(range(1, 1 << 32))
        segments, real = Segments(config.cache_path, serials.__next__), order[: self.readable]
        for start in range(0, self.count, _BLOCKS_PER_SEGMENT):
            numbers = real[rows[real] // _BLOCKS_PER_SEGMENT == start // _BLOCKS_PER_SEGMENT]
            stamps = [tables.node_stamp[first_node + row] for row in rows[numbers].tolist()]
            records = [(KEY.pack(0, 0), bytes(4000 + plain_length(1)))] + [
                (KEY.pack(stamp, 0), codec.encode(self.content(number), stamp, 0))
                for number, stamp in zip(numbers.tolist(), stamps, strict=True)
            ]
            segment, offsets = segments.append(records, segment_bytes=0)
            theirs = slice(1 + start, 1 + min(start + _BLOCKS_PER_SEGMENT, self.count))
            columns["block_segment"][theirs], columns["block_offset"][theirs] = segment, offsets[0]
            columns["block_offset"][1 + rows[numbers]] = offsets[1:]
        segments.seal()

        plan = Plan(keeper.usage.follower.take_number(), "the next epoch", None, os.getuid())
        plan.extend(first_entry + rows[order])
        plan.sealed = True
        keeper.usage.follower.add(plan, 0.0)
        if failure := keeper.checkpoints.save(clean=True):
            raise failure
