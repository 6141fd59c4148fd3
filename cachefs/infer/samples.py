"""Works out from a thread's opens which files are samples, and what else each sample opens.

A label's path is its image's with another beginning and another end: `images/a/7.jpg` and
`labels/a/7.txt`. The first file of each sample is the one that the dataset's list is made of.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

Test = Callable[[bytes], bool]

# What torchvision's ImageFolder takes.
_IMAGES = (b".jpg", b".jpeg", b".png", b".ppm", b".bmp", b".pgm", b".tif", b".tiff", b".webp")
_MOST_FILES = 6  # of one sample
_FEWEST_SAMPLES, _MOST_SAMPLES = 4, 12  # to learn from


class Affixes(NamedTuple):
    prefix: bytes
    suffix: bytes

    def fit(self, path: bytes) -> bool:
        return path.startswith(self.prefix) and path.endswith(self.suffix)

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
        firsts = filter(cls(files, ()).is_first, paths)
        counts = Counter(os.path.splitext(path)[1].lower() for path in firsts).most_common()
        return cls(files, tuple(extension for extension, count in counts if count > 1))

    def is_first(self, path: bytes) -> bool:
        """`7_mask.png` also ends as `7.png` does, so the closest fit decides."""
        fitting = [each for each in self.files if each.fit(path)]
        closest = max(fitting, key=lambda each: len(b"".join(each)), default=None)
        return not self.files or closest is self.files[0]

    def paths(self, first: bytes) -> list[bytes]:
        """Of the sample that begins with this file."""
        others = (
            each.prefix + self.files[0].middle(first) + each.suffix for each in self.files[1:]
        )
        return [first, *others]

    def tests(self) -> list[Test]:
        """How a script may have picked its samples from all files, the likeliest first."""
        if self.files:
            return [self.is_first]
        commonest = self.extensions[:1]
        kinds = [_IMAGES] if set(commonest) & set(_IMAGES) else []
        return [
            _ending(each) for each in dict.fromkeys([*kinds, commonest, self.extensions, (b"",)])
        ]


def _ending(extensions: tuple[bytes, ...]) -> Test:
    return lambda path: path.lower().endswith(extensions)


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
