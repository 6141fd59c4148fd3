"""Files that prove themselves: every byte follows from the name and the version at the start."""

from __future__ import annotations

import random
from pathlib import Path

_VERSION_BYTES = 8


class Dataset:
    def __init__(self, root: Path, sizes: list[int], folder: str = "set") -> None:
        self.root = root
        self.sizes = {f"{folder}/{n % 8}/{n:05}.bin": size for n, size in enumerate(sizes)}
        self.names = list(self.sizes)
        for name in self.names:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(self.content(name, 0))

    def content(self, name: str, version: int) -> bytes:
        """All versions have one size, so that only the bytes can tell a mix."""
        rest = random.Random(f"{name}:{version}").randbytes(self.sizes[name] - _VERSION_BYTES)
        return version.to_bytes(_VERSION_BYTES, "little") + rest

    def is_whole(self, name: str, data: bytes) -> bool:
        return data == self.content(name, int.from_bytes(data[:_VERSION_BYTES], "little"))

    def replace(self, name: str, version: int) -> None:
        draft = self.root / f"{name}.new"
        draft.write_bytes(self.content(name, version))
        draft.replace(self.root / name)
