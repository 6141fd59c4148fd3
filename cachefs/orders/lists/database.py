"""An SQLite file's tables, in the order of their rows. The file is never written.

Only stored tables are read: a view or a virtual table would run code of the file's choosing.
"""

from __future__ import annotations

import contextlib
import os
import sqlite3
import tempfile
from collections.abc import Iterator
from urllib.parse import quote

from cachefs.orders.lists import limits
from cachefs.orders.lists.limits import Unreadable
from cachefs.orders.lists.stream import Stream
from cachefs.orders.lists.table import Records

_BATCH_ROWS = 5000
_STORED_TABLES = """
    SELECT name FROM sqlite_master
    WHERE type = 'table' AND rootpage > 0 AND name NOT LIKE 'sqlite!_%' ESCAPE '!'
"""


def database_tables(stream: Stream, name: str) -> Iterator[tuple[str, Iterator[Records]]]:
    """Each table's name and its batches, which must be read before the next table."""
    with _as_file(stream, name) as path, _errors():
        # `immutable` takes no locks and makes no side files, but would miss rows still in a log.
        mode = "mode=ro" if os.path.exists(path + "-wal") else "immutable=1"
        uri = f"file:{quote(os.fsencode(path))}?{mode}"
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as database:
            database.text_factory = lambda data: data.decode("utf-8", "surrogateescape")
            database.execute("PRAGMA trusted_schema = OFF")
            for (table,) in database.execute(_STORED_TABLES).fetchall():
                yield table, _batches(database, table)


def _batches(database: sqlite3.Connection, table: str) -> Iterator[Records]:
    with _errors():
        names = [row[1] for row in database.execute(f"PRAGMA table_info({_quoted(table)})")]
        cells = ", ".join(
            f"CASE WHEN length({n}) <= {limits.PATH_BYTES} THEN CAST({n} AS TEXT) ELSE '' END"
            for n in map(_quoted, names)
        )
        rows = database.execute(f"SELECT {cells} FROM {_quoted(table)} NOT INDEXED")
        while batch := rows.fetchmany(_BATCH_ROWS):
            yield Records([dict(zip(names, row, strict=True)) for row in batch])


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


@contextlib.contextmanager
def _errors() -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, UnicodeError) as error:
        raise Unreadable(f"cannot be read as SQLite ({error}); get it again") from None


@contextlib.contextmanager
def _as_file(stream: Stream, name: str) -> Iterator[str]:
    """SQLite must seek, so a pipe or a compressed database is copied first."""
    if name != "-" and not stream.compressions and os.path.isfile(name):
        yield os.path.realpath(name)
        return
    with contextlib.ExitStack() as stack:
        try:
            copy = stack.enter_context(tempfile.NamedTemporaryFile(prefix="cachefs-"))
            copy.writelines(stream.content())
            copy.flush()
        except OSError as error:
            raise Unreadable(f"cannot be unpacked: {error.strerror}; set TMPDIR") from None
        yield copy.name
