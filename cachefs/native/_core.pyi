"""The native core. A process attaches to one mount, and then serves it or feeds it."""

from typing import Any

import numpy as np

SOURCE_DIGEST: str

def attach(values: dict[str, Any], /) -> None:
    """Take all that `shared.h` lists, by name. Raises if any is missing or of another type."""

def open_loops(fds: list[int], /) -> None:
    """One for each non-blocking descriptor. The first is the companion."""

def run_loop(number: int, /) -> None:
    """Answer requests, without the GIL, until the filesystem is unmounted."""

def open_feed(fd: int, /) -> None: ...
def start_batch(nodes: np.ndarray, /) -> int: ...
def finish_batch() -> None: ...
def feed(node: int, /) -> None: ...
def decode(
    pieces: bytes, stamp: int, offset: int, limit: int, start: int, stop: int, /
) -> bytes | None:
    """As `Codec.decode`, with None for damage. It lets the tests reach the decoder."""

def fence() -> None:
    """No access to memory moves across this call."""
