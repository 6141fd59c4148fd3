"""One INDEX argument, from its name to batches of paths. The package's entry point."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from cachefs.errors import CachefsError, UsageError
from cachefs.orders.lists.document import is_json, json_tables
from cachefs.orders.lists.folders import Folder, expand
from cachefs.orders.lists.limits import Unreadable
from cachefs.orders.lists.placement import Mapper, Place
from cachefs.orders.lists.reading import Reading
from cachefs.orders.lists.resolve import Resolver
from cachefs.orders.lists.stream import Stream
from cachefs.orders.lists.survey import Survey
from cachefs.orders.lists.table import Template
from cachefs.orders.lists.tally import Tally
from cachefs.orders.lists.text import read_text
from cachefs.orders.lists.view import FILE, MISSING, View, encode, from_os
from cachefs.printable import printable

_ABSOLUTE_NAME = re.compile(r"(?<![^\s\0\"',;|])/[^\0\t\r\n\"]{1,1000}")
_CLUES = 5


class Options(NamedTuple):
    bases: tuple[str, ...] = ()
    templates: tuple[Template, ...] = ()
    prefixes: tuple[tuple[str, str], ...] = ()

    @classmethod
    def parse(
        cls, bases: Sequence[str] = (), templates: Sequence[str] = (), prefixes: Sequence[str] = ()
    ) -> Options:
        """From the values of --base, --template and --replace-prefix."""
        return cls(
            tuple(map(from_os, bases)),
            tuple(Template.parse(from_os(text)) for text in dict.fromkeys(templates)),
            tuple(_parse_prefix(from_os(text)) for text in prefixes),
        )


def _parse_prefix(text: str) -> tuple[str, str]:
    old, equals, new = text.partition("=")
    if not old or not equals:
        raise UsageError(f"--replace-prefix {text!r} is not OLD=NEW; write it like /old/box=/data")
    return old.replace("\\", "/"), new


class Index:
    """A list, a folder or standard input (`-`), open for one reading."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.label = "standard input" if name == "-" else name
        self.tally = Tally()
        self._reading: Reading | None = None
        self._stream: Stream | None = None
        if name != "-" and os.path.isdir(name):
            self._closing = contextlib.ExitStack()
            return
        with contextlib.ExitStack() as closing, self._errors():
            try:
                fd = os.dup(0) if name == "-" else os.open(name, os.O_RDONLY)
            except OSError as error:
                raise Unreadable(f"cannot be opened: {error.strerror}; check the path") from None
            closing.callback(os.close, fd)
            self._stream = Stream(fd)
            self._closing = closing.pop_all()

    def __enter__(self) -> Index:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.close()

    @property
    def confirmed(self) -> bool:
        """Whether the origin is known to have some of the paths given so far."""
        return self._reading is None or self._reading.confirmed

    def clues(self, options: Options) -> list[str]:
        """Paths that may show which mount is meant, the most telling first."""
        head = self._stream.head[:8192] if self._stream else ""
        names = [*options.bases, *(new for _, new in options.prefixes)]
        names += _ABSOLUTE_NAME.findall(head)[:_CLUES]
        clues = [os.fsdecode(encode(name)) for name in names if name.startswith("/")]
        return clues if self.name == "-" else [*clues, self.name]

    def paths(
        self, view: View, options: Options, say: Callable[[str], None]
    ) -> Iterator[list[str]]:
        """The listed files in order, as they are read. `say` is told what was detected.

        Entries known to be missing go to `tally`; most are passed on unchecked.
        """
        with self._errors():
            if self._stream is None:
                yield from expand(view, [Folder(self._folder(view, options))], self.tally)
                return
            mapper = Mapper(view, options.prefixes)
            survey = Survey(view, mapper, _bases(view, options.bases), self._near(view))
            resolver = Resolver(view, mapper, self.tally)
            self._reading = Reading(view.origin, survey, resolver, options.templates, say)
            any_paths = False
            for batch in self._read(self._stream, self._reading):
                any_paths = True
                yield batch
            if self._reading.excuse and not any_paths and not self.tally.counts:
                raise Unreadable(self._reading.excuse)

    def _read(self, stream: Stream, reading: Reading) -> Iterator[list[str]]:
        if stream.is_database:
            from cachefs.orders.lists.database import database_tables

            for name, batches in database_tables(stream, self.name):
                yield from reading.read_tables(f"SQLite table {name}", batches, uniform=True)
        elif is_json(stream.head):
            yield from reading.read_tables("JSON", json_tables(stream.text()))
        else:
            yield from read_text(stream, reading)

    def _folder(self, view: View, options: Options) -> str:
        if any(options):
            raise UsageError(
                f"{self.name} is a folder; --base, --template and --replace-prefix are for lists"
            )
        path = view.path_of_folder(self.name)
        if path is None:
            raise Unreadable(f"is a folder outside {view.origin} and its mount; name one inside")
        return path

    def _near(self, view: View) -> list[str]:
        """The folders that a relative entry most likely starts from."""
        folders: list[str | None] = []
        with contextlib.suppress(FileNotFoundError):  # the working folder was deleted
            own = None if self.name == "-" else view.path_of_folder(os.path.dirname(self.name))
            while own:
                folders.append(own)
                own = os.path.dirname(own)
            folders.append(view.path_of_folder(os.curdir))
        return list(dict.fromkeys(["", *filter(None, folders)]))

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except Unreadable as error:
            raise CachefsError(printable(f"{self.label} {error}")) from None


def _bases(view: View, names: Sequence[str]) -> list[str]:
    bases = []
    for name in names:
        path = Mapper(view, ()).path(name or ".", Place())
        if path is None and name.startswith("/"):
            path = view.path_of_folder(os.fsdecode(encode(name)))
        if path is None:
            raise UsageError(f"--base {name} is outside {view.origin}; name a folder inside it")
        if view.kinds([path]) in (MISSING, FILE):
            raise CachefsError(
                f"--base {name} is not a folder in {view.origin}; give it from there, or absolute"
            )
        bases.append(path)
    return list(dict.fromkeys(bases))
