"""SQLite, Parquet and Arrow tables, in the order of their rows. The file is never written."""

from __future__ import annotations

import contextlib
import os
import re
import sqlite3
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from cachefs.orders.lists import limits
from cachefs.orders.lists.document import flat_record
from cachefs.orders.lists.reading import Reading
from cachefs.orders.lists.stream import PARQUET, Stream
from cachefs.orders.lists.table import Table

_BATCH_ROWS = 10_000
_BLOB_ROW_BYTES, _SAMPLE_ROW_BYTES = 128, 512  # a longer row holds data, not a description of it
# Not views or virtual tables, which would run code of the file's choosing.
_STORED_TABLES = """SELECT name FROM sqlite_master
    WHERE type = 'table' AND rootpage > 0 AND name NOT LIKE 'sqlite!_%' ESCAPE '!'"""


def read_sqlite(stream: Stream, reading: Reading) -> Iterator[list[str]]:
    with stream.as_file(sqlite3.Error) as path:
        # `immutable` takes no locks and makes no side files, but would miss rows still in a log.
        mode = "mode=ro" if os.path.exists(path + "-wal") else "immutable=1"
        uri = f"file:{quote(os.fsencode(path))}?{mode}"
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as database:
            database.text_factory = lambda data: data.decode("utf-8", "surrogateescape")
            database.execute("PRAGMA trusted_schema = OFF")
            tables = [table for (table,) in database.execute(_STORED_TABLES)]
            heads = (f"SELECT 1 FROM {_quoted(table)} LIMIT {_BATCH_ROWS}" for table in tables)
            most = max((len(database.execute(head).fetchall()) for head in heads), default=0)
            for table in tables:
                batches = _sqlite_batches(database, table)
                yield from reading.read_tables(f"SQLite table {table}", batches, True, most)


def _sqlite_batches(database: sqlite3.Connection, table: str) -> Iterator[Table]:
    names = [row[1] for row in database.execute(f"PRAGMA table_info({_quoted(table)})")]
    cell = f"CASE WHEN length({{0}}) <= {limits.PATH_BYTES} THEN CAST({{0}} AS TEXT) ELSE '' END"
    cells = ", ".join(cell.format(_quoted(name)) for name in names)
    rows = database.execute(f"SELECT {cells} FROM {_quoted(table)} NOT INDEXED")
    while batch := rows.fetchmany(_BATCH_ROWS):
        yield Table(dict(zip(names, zip(*batch, strict=True), strict=True)))


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def read_arrow(stream: Stream, reading: Reading) -> Iterator[list[str]]:
    """Parquet, or Arrow as a file (Feather) or as a stream (Hugging Face's datasets)."""
    try:
        import pyarrow.parquet
    except ImportError:
        remedy = f"run `pip install pyarrow` where cachefs is installed, {limits.SELF}"
        raise limits.Unreadable(f"is {stream.sort}; {remedy}") from None
    with stream.as_file(pyarrow.ArrowException) as path, open(path, "rb") as file:
        if stream.sort == PARQUET:
            source = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            light = [c.path for c in source.schema if _is_light(c)]
            batches, schema = source.iter_batches(_BATCH_ROWS, columns=light), source.schema_arrow
            groups = map(source.metadata.row_group, range(source.num_row_groups))
            sizes = [group.total_byte_size / max(1, group.num_rows) for group in groups]
        elif stream.head.startswith("ARROW1"):
            source = pyarrow.ipc.open_file(file)
            batches = map(source.get_batch, range(source.num_record_batches))
            schema, sizes = source.schema, []
        else:
            batches, schema, sizes = (source := pyarrow.ipc.open_stream(file)), source.schema, []
        yield from reading.read_tables(stream.sort, _arrow_tables(batches, sizes), uniform=True)
    has_blobs = "binary" in str(schema.types)
    if not reading.has_ids and (has_blobs or not reading.has_names):
        least = _BLOB_ROW_BYTES if has_blobs else _SAMPLE_ROW_BYTES
        reading.holds_samples = max(sizes, default=0) > least


def _is_light(leaf: Any) -> bool:
    is_bulk = leaf.physical_type == "BYTE_ARRAY" or leaf.max_repetition_level
    return leaf.logical_type.type == "STRING" or not is_bulk


def _arrow_tables(batches: Iterator[Any], row_sizes: list[float]) -> Iterator[Table]:
    for batch in batches:
        row_sizes.append(batch.nbytes / max(1, len(batch)))
        for piece in (batch.slice(i, _BATCH_ROWS) for i in range(0, len(batch), _BATCH_ROWS)):
            columns = {}
            for name, array in zip(piece.schema.names, piece.columns, strict=True):
                if re.match(
                    r"(dictionary<values=)?((large_)?string|u?int|double)", str(array.type)
                ):
                    columns[name] = array.cast("large_string").fill_null("").to_pylist()
                elif "string" in str(array.type):
                    inner = Table.of_records([flat_record({name: v}) for v in array.to_pylist()])
                    columns |= {field: inner.column(field) for field in inner.names}
            yield Table(columns)
