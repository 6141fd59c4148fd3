"""Datasets whose samples lie inside large files, each with the library that usually reads it."""

from __future__ import annotations

import functools
import os
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tools.bench import BenchError
from tools.bench.datasets import noise

ROW_BYTES = 48_000
_ARROW_BATCH_ROWS = 1000  # as Hugging Face's `datasets` writes them

Reader = Callable[[int], bytes]


@dataclass(frozen=True)
class Rows:
    format: str  # a key of FORMATS
    samples: int
    shards: int = 1
    varied: bool = False  # rows are of a half to one and a half times the size, as pictures are

    def write(self, root: Path) -> None:
        each = self.samples // self.shards
        for shard in range(self.shards):
            rows = map(self._row, range(shard * each, (shard + 1) * each))
            FORMATS[self.format][0](self._path(root, shard), rows)

    def loader(self, root: Path) -> Callable[[int], int]:
        """It opens each file when it first needs it, as loaders with workers do."""
        reader = functools.cache(lambda shard: FORMATS[self.format][1](self._path(root, shard)))

        def load(sample: int) -> int:
            shard, row = divmod(sample, self.samples // self.shards)
            if reader(shard)(row) != self._row(sample):
                raise BenchError(f"wrong bytes in row {row} of {self._path(root, shard)}")
            return sample

        return load

    def _row(self, sample: int) -> bytes:
        size = random.Random(sample).uniform(0.5, 1.5) if self.varied else 1
        return bytes(noise(sample, int(size * ROW_BYTES)))

    def _path(self, root: Path, shard: int) -> str:
        return str(root / f"rows-{shard}.{self.format}")


def _array(rows: Iterator[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(rows), np.uint8).reshape(-1, ROW_BYTES)


def _write_npy(path: str, rows: Iterator[bytes]) -> None:
    with open(path, "wb") as file:
        np.save(file, _array(rows))


def _pread_npy(path: str) -> Reader:
    fd = os.open(path, os.O_RDONLY)
    start = 10 + int.from_bytes(os.pread(fd, 2, 8), "little")
    return lambda row: os.pread(fd, ROW_BYTES, start + row * ROW_BYTES)


def _map_npy(path: str) -> Reader:
    rows = np.load(path, mmap_mode="r")
    return lambda row: rows[row].tobytes()


def _write_hdf5(path: str, rows: Iterator[bytes]) -> None:
    import h5py

    with h5py.File(path, "w") as file:
        file["rows"] = _array(rows)


def _read_hdf5(path: str) -> Reader:
    import h5py

    rows = h5py.File(path, "r")["rows"]
    return lambda row: rows[row].tobytes()


def _write_lmdb(path: str, rows: Iterator[bytes]) -> None:
    import lmdb

    with (
        lmdb.open(path, 1 << 32, subdir=False, lock=False) as file,
        file.begin(write=True) as change,
    ):
        for number, row in enumerate(rows):
            change.put(b"%08d" % number, row)


def _read_lmdb(path: str) -> Reader:
    import lmdb

    rows = lmdb.open(path, subdir=False, readonly=True, lock=False).begin()
    return lambda row: rows.get(b"%08d" % row, b"")


def _write_arrow(path: str, rows: Iterator[bytes]) -> None:
    import pyarrow as pa

    table = pa.table({"row": pa.array(rows, pa.binary())})
    with pa.ipc.new_file(path, table.schema) as file:
        file.write_table(table, _ARROW_BATCH_ROWS)


def _read_arrow(path: str) -> Reader:
    import pyarrow as pa

    rows = pa.ipc.open_file(pa.memory_map(path)).read_all()["row"]
    return lambda row: rows[row].as_py()


FORMATS = {
    "pread": (_write_npy, _pread_npy),
    "mmap": (_write_npy, _map_npy),
    "hdf5": (_write_hdf5, _read_hdf5),
    "lmdb": (_write_lmdb, _read_lmdb),
    "arrow": (_write_arrow, _read_arrow),
}
