"""Arrays with a row for every file or block, which take RAM only where they are written.

They grow by remapping, in no time at any length. `ndarray.resize` would copy and fill them.
"""

from __future__ import annotations

import mmap
from typing import cast

import numpy as np


def zeros(length: int, dtype: type[np.generic]) -> np.ndarray:
    size = max(length, 1) * np.dtype(dtype).itemsize
    return np.ndarray(length, dtype, mmap.mmap(-1, size, mmap.MAP_PRIVATE))


def lengthened(array: np.ndarray, length: int) -> np.ndarray:
    """With zeros added. The memory may move, so `array` and its views must not be used again."""
    memory = cast(mmap.mmap, array.base)
    memory.resize(length * array.itemsize)
    return np.ndarray(length, array.dtype, memory)
