"""Works out from a thread's opens which files are samples, and what else each sample opens.

A label's path is its image's with another beginning and another end: `images/a/7.jpg` and
`labels/a/7.txt`. The first file of each sample is the one that the dataset's list is made of.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

Test = Callable[[np.ndarray], np.ndarray]  # which of these paths pass

# What torchvision's ImageFolder takes.
_IMAGES = (b".jpg", b".jpeg", b".png", b".ppm", b".bmp", b".pgm", b".tif", b".tiff", b".webp")
_MOST_FILES = 6  # of one sample
_FEWEST_SAMPLES, _MOST_SAMPLES = 4, 12  # to learn from


class Affixes(NamedTuple):
    prefix: bytes
    suffix: bytes

    def fit(self, paths: np.ndarray) -> np.ndarray:
        return np.char.startswith(paths, self.prefix) & np.char.endswith(paths, self.suffix)

    def middle(self, path: bytes) -> bytes:
        return path[len(self.prefix) : len(path) - len(self.suffix)]


class Layout(NamedTuple):
    """The paths of a sample's files, in the order of their opening; none if it has just one."""

    files: tuple[Affixes, ...]
    extensions: tuple[bytes, ...]  # of the samples' first files, the commonest first

    @classmethod
    def of(cls, opened: Sequence[bytes]) -> Layout:
        paths = list(dict.fromkeys(opened))
        files = next(filter(None, map(_affixes, _groupings(paths))), ())
        firsts = passing(cls(files, ()).are_first, paths)
        counts = Counter(os.path.splitext(path)[1].lower() for path in firsts).most_common()
        return cls(files, tuple(extension for extension, count in counts if count > 1))

    def are_first(self, paths: np.ndarray) -> np.ndarray:
        """`7_mask.png` also ends as `7.png` does, so the closest fit decides."""
        first, *others = self.files or [Affixes(b"", b"")]
        closer = [each for each in others if len(b"".join(each)) > len(b"".join(first))]
        return first.fit(paths) & ~np.any([each.fit(paths) for each in closer], axis=0)

    def paths(self, first: bytes) -> list[bytes]:
        """Of the sample that begins with this file."""
        others = (
            each.prefix + self.files[0].middle(first) + each.suffix for each in self.files[1:]
        )
        return [first, *others]

    def tests(self) -> list[Test]:
        """How a script may have picked its samples from all files, the likeliest first."""
        if self.files:
            return [self.are_first]
        commonest = self.extensions[:1]
        kinds = [_IMAGES] if set(commonest) & set(_IMAGES) else []
        return [
            _ending(each) for each in dict.fromkeys([*kinds, commonest, self.extensions, (b"",)])
        ]


def passing(test: Test, paths: Sequence[bytes]) -> list[bytes]:
    array = np.array(paths, "S")
    return array[test(array)].tolist()


def _ending(extensions: tuple[bytes, ...]) -> Test:
    def test(paths: np.ndarray) -> np.ndarray:
        lowered = np.frombuffer(paths.tobytes().lower(), paths.dtype)  # unlike NumPy's, it is fast
        passed = np.zeros(len(paths), bool)
        for extension in extensions:
            passed[~passed] = np.char.endswith(lowered[~passed], extension)
        return passed

    return test


def _groupings(paths: list[bytes]) -> Iterator[list[list[bytes]]]:
    """The latest opens as columns, for each number of files that a sample may have."""
    for files in range(2, _MOST_FILES + 1):
        for stop in range(len(paths), len(paths) - files, -1):
            samples = min(stop // files, _MOST_SAMPLES)
            if samples >= _FEWEST_SAMPLES:
                start = stop - samples * files
                yield [paths[start + column : stop : files] for column in range(files)]


def _affixes(columns: list[list[bytes]]) -> tuple[Affixes, ...]:
    """Those of each column, if what lies between them is the same all along each row."""
    prefixes = [_common_start(column) for column in columns]
    rests = [[path[len(start) :] for path in c] for start, c in zip(prefixes, columns, strict=True)]
    suffixes = [_common_end(rest) for rest in rests]
    # What all columns share next to the middle, such as leading zeros, belongs to it.
    before, after = len(_common_end(prefixes)), len(_common_start(suffixes))
    files = tuple(
        Affixes(prefix[: len(prefix) - before], suffix[after:])
        for prefix, suffix in zip(prefixes, suffixes, strict=True)
    )
    middles = {tuple(map(each.middle, c)) for each, c in zip(files, columns, strict=True)}
    return files if len(middles) == 1 else ()


def _common_start(paths: list[bytes]) -> bytes:
    return os.path.commonprefix(paths) or b""  # noqa: RUF071 (parts of names count)


def _common_end(paths: list[bytes]) -> bytes:
    return _common_start([path[::-1] for path in paths])[::-1]
