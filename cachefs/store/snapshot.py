"""A consistent copy of named arrays in the metadata environment, saved a page at a time.

The manifest lists every page's hash, so a save writes only the pages that differ, and a load can
tell that it has exactly one save's pages.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import zstandard
from xxhash import xxh3_64_hexdigest

from cachefs.store.metadata import Metadata, seal, unseal
from cachefs.store.record import DamagedError

MANIFEST_KEY = b"manifest"
PAGE_BYTES = 64 << 10
ZERO_PAGE = bytes(PAGE_BYTES)

_ZERO_HASH = xxh3_64_hexdigest(ZERO_PAGE)
_PAGES_AT_ONCE = 64

Hashes = dict[str, list[str]]  # by array, of each page


def read_manifest(metadata: Metadata) -> dict[str, Any] | None:
    value = metadata.get(MANIFEST_KEY)
    return json.loads(value) if value else None


class Draft:
    """The next save: the values to commit, and the hashes for its manifest."""

    def __init__(self, saved: Hashes) -> None:
        self._saved, self._compressor = saved, zstandard.ZstdCompressor(level=1)
        self.hashes: Hashes = {}
        # Sealed. An empty one deletes its key.
        self.values: dict[bytes, bytes] = {}

    def put(self, key: bytes, value: bytes) -> None:
        self.values[key] = value and seal(key, value, self._compressor)

    def add(self, name: str, pages: Iterable[bytes | None]) -> None:
        """An array. None stands for a page that is known to be as saved."""
        old, new = self._saved.get(name, []), self.hashes.setdefault(name, [])
        for number, page in enumerate(pages):
            new.append(old[number] if page is None else xxh3_64_hexdigest(page))
            if page is not None and old[number : number + 1] != new[-1:]:
                self.put(_key(name, number), page)

    def delete_the_rest(self) -> None:
        for name, old in self._saved.items():
            for number in range(len(self.hashes.get(name, ())), len(old)):
                self.put(_key(name, number), b"")


def page_count(length: int) -> int:
    return -(-length // PAGE_BYTES)


def pages_of(array: np.ndarray) -> Iterator[bytes]:
    raw = array.reshape(-1).view(np.uint8)
    return (raw[start : start + PAGE_BYTES].tobytes() for start in range(0, len(raw), PAGE_BYTES))


def is_zero(hashes: list[str], length: int) -> bool:
    """Whether the saved array of that many bytes is."""
    last = xxh3_64_hexdigest(bytes((length - 1) % PAGE_BYTES + 1))
    return hashes == [_ZERO_HASH] * (len(hashes) - 1) + [last]


def load_array(metadata: Metadata, name: str, hashes: Hashes, target: np.ndarray) -> None:
    """Fill `target`, which has the saved length and holds zeros. Raises DamagedError."""
    for step in loading_steps(metadata, name, hashes, target):
        step()


def loading_steps(
    metadata: Metadata, name: str, hashes: Hashes, target: np.ndarray
) -> list[Callable[[], None]]:
    """`load_array`, in steps that may run at once. Pages of zeros are left untouched."""
    raw = target.reshape(-1).view(np.uint8)
    if name not in hashes or page_count(len(raw)) != len(hashes[name]):
        raise DamagedError

    def load(numbers: list[int]) -> None:
        for number, value in zip(
            numbers, _read(metadata, name, numbers, hashes[name]), strict=True
        ):
            page = raw[number * PAGE_BYTES : (number + 1) * PAGE_BYTES]
            if len(value) != len(page):
                raise DamagedError
            page[:] = np.frombuffer(value, np.uint8)

    wanted = [number for number, each in enumerate(hashes[name]) if each != _ZERO_HASH]
    return [functools.partial(load, numbers) for numbers in _batches(wanted)]


def verify_array(metadata: Metadata, name: str, hashes: list[str]) -> None:
    for numbers in _batches(list(range(len(hashes)))):
        list(_read(metadata, name, numbers, hashes))


def _batches(numbers: list[int]) -> list[list[int]]:
    return [numbers[n : n + _PAGES_AT_ONCE] for n in range(0, len(numbers), _PAGES_AT_ONCE)]


def _read(metadata: Metadata, name: str, numbers: list[int], hashes: list[str]) -> Iterator[bytes]:
    keys, decompressor = [_key(name, number) for number in numbers], zstandard.ZstdDecompressor()
    for number, key, sealed in zip(numbers, keys, metadata.sealed(keys), strict=True):
        if xxh3_64_hexdigest(value := unseal(key, sealed, decompressor)) != hashes[number]:
            raise DamagedError
        yield value


def _key(name: str, number: int) -> bytes:
    return b"page/%s/%08x" % (name.encode(), number)
