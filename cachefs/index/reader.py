"""One INDEX argument, from its name to batches of paths."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cachefs.errors import CachefsError
from cachefs.index.folders import Folder, expand
from cachefs.index.limits import Unreadable
from cachefs.index.stream import Stream
from cachefs.index.tally import Tally
from cachefs.index.view import View


class Options(NamedTuple):
    bases: tuple[str, ...] = ()

    @classmethod
    def parse(cls, bases, templates, prefixes):
        return cls()


class Index:
    def __init__(self, name: str) -> None:
        self.name = name
        self.label = "standard input" if name == "-" else name
        self.tally = Tally()
        self.confirmed = True
        self._stream = None
        if not os.path.isdir(name):
            try:
                self._stream = Stream(0 if name == "-" else os.open(name, os.O_RDONLY))
            except (OSError, Unreadable) as error:
                raise CachefsError(f"{self.label} {error}") from None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def clues(self, options) -> list[str]:
        head = self._stream.head if self._stream else ""
        return [*re.findall(r"(?m)^/.*", head[:4096])[:3], self.name]

    def paths(self, view: View, options: Options, say: Callable[[str], None]) -> Iterator[list[str]]:
        if self._stream is None:
            yield from expand(view, [Folder(view.path_of_folder(self.name) or "")], self.tally)
            return
        lines = [line for line in "".join(self._stream.text()).split("\n") if line]
        yield [(view.path_of(p) or p) if p[0] == "/" else os.path.normpath(p) for p in lines]
