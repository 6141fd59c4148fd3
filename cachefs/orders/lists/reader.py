"""One INDEX argument, from its name to batches of paths. The package's entry point."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile

from cachefs.errors import CachefsError, UsageError
from cachefs.orders.lists import tabular, yolo
from cachefs.orders.lists.document import is_json, json_tables
from cachefs.orders.lists.folders import Folder, expand
from cachefs.orders.lists.limits import Unreadable
from cachefs.orders.lists.reading import Options, Reading
from cachefs.orders.lists.stream import BINARY, SQLITE, TEXT, Stream
from cachefs.orders.lists.text import read_text
from cachefs.orders.lists.view import Tally, View
from cachefs.printable import printable

# Never lists, so not opened: that would fetch their start, also in a dry run.
_DATA_NAME = re.compile(r"(?i)\.(tar|tgz|h5|hdf5|mdb|tfrecords?|safetensors|mp4|mkv|webm|avi)\Z")


class Index(contextlib.ExitStack):
    """A list, a folder, a data file or standard input (`-`), open for one reading."""

    def __init__(self, name: str, alike: Sequence[str] = ()) -> None:
        """If `name` turns out to be a data file, so are those `alike`, and they share its plan."""
        super().__init__()
        self.name, self._alike, self.taken_along = name, alike, 0
        self.label = "standard input" if name == "-" else name
        self.tally = Tally()
        self.confirmed = self._is_folder = name != "-" and os.path.isdir(name)  # some path exists
        is_unopened = self._is_folder or _DATA_NAME.search(name)
        with self._errors():
            self._stream = None if is_unopened else self.enter_context(Stream(name))
        self.head = self._stream.head if self._stream and self._stream.sort == TEXT else ""

    def paths(
        self, view: View, options: Options, say: Callable[[str], None]
    ) -> Iterator[list[str]]:
        """The listed files in order, as they are read. `say` is told what was detected.

        Entries known to be missing go to `tally`; most are passed on unchecked.
        """
        with self._errors():
            if self._is_folder:
                yield from expand(view, [Folder(self._folder(view, options))], self.tally)
                return
            reading, any_paths = Reading(view, self.name, options, self.tally, say), False
            for batch in filter(None, _read(self._stream, reading)):
                any_paths, self.confirmed = True, reading.confirmed
                yield batch
            if any_paths or self.tally.counts:
                return
            if reading.holds_samples and not any(options) and (files := self._data_files(view)):
                self.taken_along = more = len(files) - 1
                say("is data, not a list; caching it" + f" and {more:,} like it" * bool(more))
                yield files
            elif reading.excuse:
                raise Unreadable(reading.excuse)

    def _data_files(self, view: View) -> list[str]:
        names = takewhile(os.path.isfile, [self.name, *self._alike])
        return list(filter(None, takewhile(bool, map(view.path_of_name, names))))

    def _folder(self, view: View, options: Options) -> str:
        if any(options):
            flags = "--base, --template and --replace-prefix"
            raise UsageError(f"{self.name} is a folder; {flags} are for lists")
        if (path := view.path_of_name(self.name)) is None:
            raise Unreadable(f"is a folder outside {view.origin} and its mount; name one inside")
        return path

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except Unreadable as error:
            raise CachefsError(printable(f"{self.label} {error}")) from None


def _read(stream: Stream | None, reading: Reading) -> Iterator[list[str]]:
    if stream is None or stream.sort == BINARY:
        remedy = f"give a list or, with no flags, a file or folder in {reading.view.origin}"
        reading.holds_samples, reading.excuse = True, f"is binary, not a list of files; {remedy}"
        return iter(())
    if stream.sort != TEXT:
        read = tabular.read_sqlite if stream.sort == SQLITE else tabular.read_arrow
        return read(stream, reading)
    if not reading.templates and (sources := yolo.sources(stream.head)):
        return yolo.read_dataset(sources, reading)
    if is_json(stream.head):
        return reading.read_tables("JSON", json_tables(stream.text()))
    return read_text(stream, reading)
