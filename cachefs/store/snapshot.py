"""A consistent copy of named arrays in the metadata environment, saved a page at a time.

The manifest lists every page's hash, so a save writes only the pages that differ, and a load can
tell that it has exactly one save's pages.
"""

from __future__ import annotations

import json
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from cachefs.store.metadata import Metadata
from cachefs.store.record import DamagedError

MANIFEST_KEY = b"manifest"
PAGE_BYTES = 64 << 10

Hashes = dict[str, list[str]]  # by array, of each page


def read_manifest(metadata: Metadata) -> dict[str, Any] | None:
    value = metadata.get(MANIFEST_KEY)
    return json.loads(value) if value else None


def changed_pages(
    arrays: dict[str, np.ndarray], saved: Hashes
) -> tuple[dict[bytes, bytes], Hashes]:
    """Copies of the pages that differ from the saved ones (empty: delete), and the new hashes."""
    pages: dict[bytes, bytes] = {}
    hashes: Hashes = {}
    for name, array in arrays.items():
        old, hashes[name] = saved.get(name, []), []
        for number, page in enumerate(_pages(array)):
            hashes[name].append(xxh3_64_hexdigest(page))
            if old[number : number + 1] != hashes[name][-1:]:
                pages[_key(name, number)] = page.tobytes()
    for name, old in saved.items():
        for number in range(len(hashes.get(name, ())), len(old)):
            pages[_key(name, number)] = b""
    return pages, hashes


def load_array(metadata: Metadata, name: str, hashes: Hashes, target: np.ndarray) -> None:
    """Fill `target`, which has the saved length. Raises DamagedError."""
    pages = _pages(target)
    if len(pages) != len(hashes[name]):
        raise DamagedError
    for number, page in enumerate(pages):
        value = _read_page(metadata, name, number, hashes[name][number])
        if len(value) != len(page):
            raise DamagedError
        page[:] = value


def verify_array(metadata: Metadata, name: str, hashes: list[str]) -> None:
    for number, expected in enumerate(hashes):
        _read_page(metadata, name, number, expected)


def _read_page(metadata: Metadata, name: str, number: int, expected: str) -> bytes:
    value = metadata.get(_key(name, number))
    if value is None or xxh3_64_hexdigest(value) != expected:
        raise DamagedError
    return value


def _pages(array: np.ndarray) -> list[memoryview]:
    raw = array.reshape(-1).view(np.uint8).data
    return [raw[start : start + PAGE_BYTES] for start in range(0, len(raw), PAGE_BYTES)]


def _key(name: str, number: int) -> bytes:
    return b"page/%s/%08x" % (name.encode(), number)
