"""Generated datasets. Each can be written anywhere, and knows what its files must hold."""

from __future__ import annotations

import io
import os
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from tools.bench import BenchError

if TYPE_CHECKING:
    from PIL.Image import Image

FILES_PER_FOLDER = 500
PIECE_BYTES = 1 << 20
_POOL_BYTES = 16 << 20
_POOL_STRIDE_BYTES = 1_000_003  # odd, so no two of 16 M files start at the same place
_DISTINCT_PHOTOS = 8
_YEAR_S = 365 * 86400


class Dataset(Protocol):
    """Its `repr` names it, so equal datasets are generated once."""

    def write(self, root: Path) -> None: ...


def backdate(root: Path) -> None:
    """Makes all below `root` a year old, as a dataset is: newer files are checked more often."""
    then_s = time.time() - _YEAR_S
    for folder, _, names in os.walk(root):
        for name in (*names, "."):
            os.utime(os.path.join(folder, name), (then_s, then_s), follow_symlinks=False)


@cache
def _pool() -> bytes:
    return random.Random(0).randbytes(_POOL_BYTES + PIECE_BYTES)


def noise(number: int, size: int) -> bytes:
    """Up to `PIECE_BYTES` that do not compress and differ for each number."""
    start = number * _POOL_STRIDE_BYTES % _POOL_BYTES
    return _pool()[start : start + size]


def shuffled(count: int, seed: int) -> list[int]:
    return np.random.default_rng(seed).permutation(count).tolist()


@dataclass(frozen=True)
class Files:
    """Files of one size, in folders, holding noise."""

    count: int
    file_bytes: int
    per_folder: int = FILES_PER_FOLDER
    part: int = 0  # datasets of different parts can share a root

    @property
    def total_bytes(self) -> int:
        return self.count * self.file_bytes

    def path(self, number: int) -> str:
        return f"part{self.part}/{number // self.per_folder:04}/{number:07}.jpg"

    def paths(self, numbers: Sequence[int]) -> list[str]:
        return [self.path(number) for number in numbers]

    def content(self, number: int) -> bytes:
        return noise(self.part * self.count + number, self.file_bytes)

    def check(self, number: int, data: bytes) -> None:
        if data != self.content(number):
            raise BenchError(f"wrong bytes read from {self.path(number)}")

    def write(self, root: Path) -> None:
        for number in range(self.count):
            path = f"{root}/{self.path(number)}"
            if number % self.per_folder == 0:
                os.makedirs(os.path.dirname(path))
            with open(path, "wb", buffering=0) as file:
                file.write(self.content(number))


@dataclass(frozen=True)
class Photos(Files):
    """Real JPEG files of about `file_bytes`. Each holds its own file name as a comment."""

    def content(self, number: int) -> bytes:
        picture = _jpeg(number % _DISTINCT_PHOTOS, self.file_bytes)
        name = os.path.basename(self.path(number)).encode()
        comment = b"\xff\xfe" + (len(name) + 2).to_bytes(2, "big") + name
        return picture[:2] + comment + picture[2:]


@dataclass(frozen=True)
class Shards(Files):
    """Files of many whole pieces."""

    def pieces(self, number: int) -> Iterator[bytes]:
        count = self.file_bytes // PIECE_BYTES
        return (noise(number * count + piece, PIECE_BYTES) for piece in range(count))

    def content(self, number: int) -> bytes:
        return b"".join(self.pieces(number))


@dataclass(frozen=True)
class LargeFile:
    pieces: int
    name = "large.bin"

    def write(self, root: Path) -> None:
        with open(root / self.name, "wb") as file:
            for number in range(self.pieces):
                file.write(noise(number, PIECE_BYTES))


def picture(seed: int, width: int, height: int) -> Image:
    """Smooth colours with grain, which codecs treat much like a photograph."""
    from PIL import Image

    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(20, 236, (9, 12, 3), dtype=np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC))
    grain = rng.integers(-12, 13, (height, width, 1), dtype=np.int16)
    return Image.fromarray((smooth + grain).clip(0, 255).astype(np.uint8))


@cache
def _jpeg(seed: int, file_bytes: int) -> bytes:
    width = 500.0
    for _ in range(3):  # the size grows with the area, so this converges at once
        encoded = io.BytesIO()
        picture(seed, int(width), int(width * 0.75)).save(encoded, "JPEG", quality=95)
        width *= (file_bytes / encoded.tell()) ** 0.5
    return encoded.getvalue()
