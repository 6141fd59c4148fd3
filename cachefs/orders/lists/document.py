"""JSON and JSON Lines of any size as a stream of flat records.

Each element of an array is a record, and so is each line of JSON Lines. An object that maps names
to things gives a record for each name, which becomes the field `key`. Nested fields are dotted.

The standard library decodes one record at a time, and this module only walks the containers
around them. Unlike a streaming parser in C, it takes what Python programs write (NaN, names that
are not UTF-8), and keeps numbers as they were spelled.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from cachefs.orders.lists import limits
from cachefs.orders.lists.limits import Unreadable
from cachefs.orders.lists.spelling import extension
from cachefs.orders.lists.table import Record, Table

_WINDOW_CHARS = 256 << 10  # an object that is longer is walked, not decoded whole
_BATCH_CHARS = 1 << 20
_BATCH_RECORDS = 20_000
_MANY_MEMBERS = 64  # more than a record has fields
_SHORT_ARRAY = 8  # up to here, an array in an array is a row with numbered fields
_GAP = r"(?:\s+|(?:#|//)[^\n]*\n)*"
_SKIP = re.compile(_GAP)
_START = re.compile(
    r"(?:\s|(?:#|//)[^\n]*\n)*"
    r'(?:[\[\s]*\{\s*["}]|\[[\[\s]*["\]]|\[\s*\[(?![\[\s]*\x27)|\[\s*-?\d+\s*(?:,\s*["\d-]|\]\s*\Z))'
)
_DATA_KEY = re.compile(r"[\d./]")
_PATH_KEY = re.compile(r"/|\.\w+\Z|\A\d+\Z")
_TOO_DEEP = f"is nested more than {limits.NESTING_LEVELS} deep, the limit; flatten it"
_TOO_LONG = object()


class _Number(str):
    __slots__ = ()


_decode = json.JSONDecoder(
    parse_int=_Number, parse_float=_Number, parse_constant=lambda _: None, strict=False
).raw_decode


def is_json(head: str) -> bool:
    return bool(_START.match(head[:4096]))


def json_tables(pieces: Iterable[str]) -> Iterator[Table]:
    cursor = _Cursor(iter(pieces))
    batch: list[Record] = []
    flushed_at = 0
    for record in _documents(cursor):
        batch.append(record)
        full = len(batch) >= _BATCH_RECORDS or cursor.offset - flushed_at > _BATCH_CHARS
        if full or cursor.would_wait():
            yield Table.of_records(batch)
            batch, flushed_at = [], cursor.offset
    if batch:
        yield Table.of_records(batch)


class _Cursor:
    """A place in the text, with a bounded part of the text after it."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces, self._text, self.in_lines = pieces, "", False
        self._at = self._passed_chars = self._passed_lines = 0

    @property
    def offset(self) -> int:
        return self._passed_chars + self._at

    def would_wait(self) -> bool:
        """Whether the next line of JSON Lines is yet to be read, perhaps from a slow pipe."""
        return self.in_lines and len(self._text) - self._at <= 2

    def peek(self) -> str:
        """The next character that is not space or comment; empty at the end."""
        while True:
            self._at = _SKIP.match(self._text, self._at).end()  # type: ignore[union-attr]
            character = self._text[self._at : self._at + 1]
            if character not in ("", "#", "/"):
                return character
            if len(self._text) - self._at > _WINDOW_CHARS or not self._read_more():
                return "" if character == "#" else character

    def take(self, expected: str) -> str:
        character = self.peek()
        if not character or character not in expected:
            raise self._malformed(f"expected {' or '.join(expected)}", self._at)
        self._at += 1
        return character

    def value(self, max_chars: int) -> Any:
        """Decodes the next value. If it is too long, stays in front of it."""
        self.peek()
        while True:
            problem = None
            try:
                value, end = _decode(self._text, self._at)
            except json.JSONDecodeError as error:
                problem = error.msg, error.pos - self._at
            except RecursionError:
                raise Unreadable(_TOO_DEEP) from None
            ahead = len(self._text) - self._at
            # A number near the end of a piece may go on in the next.
            if not problem and (type(value) is not _Number or end + 2 < len(self._text)):
                self._at = end
                return value
            if problem and not problem[0].startswith("Unterm") and problem[1] + 16 < ahead:
                raise self._malformed(problem[0], self._at + problem[1])
            if ahead > max_chars:
                return _TOO_LONG
            length = 0 if problem else end - self._at
            if not self._read_more(min(ahead, max_chars - ahead)):
                if problem:
                    raise self._malformed(problem[0], self._at + problem[1])
                self._at += length
                return value

    def record_value(self) -> Any:
        if (value := self.value(limits.LINE_CHARS)) is _TOO_LONG:
            raise Unreadable(f"has a record longer than {limits.LINE_CHARS >> 20} MiB, the limit")
        return value

    def _read_more(self, chars: int = 0) -> bool:
        """Appends a piece, or `chars` or more, so that a long value is not decoded too often."""
        more: list[str] = []
        for piece in filter(None, self._pieces):
            more.append(piece)
            chars -= len(piece)
            if chars <= 0:
                break
        if more:
            self._passed_chars += self._at
            self._passed_lines += self._text.count("\n", 0, self._at)
            self._text, self._at = "".join([self._text[self._at :], *more]), 0
        return bool(more)

    def _malformed(self, problem: str, at: int) -> Unreadable:
        line = self._passed_lines + self._text.count("\n", 0, at) + 1
        found = self._text[at : at + 20]
        where = f"line {line}, at {found!r}" if found.strip() else f"it ends early, in line {line}"
        return Unreadable(f"is not valid JSON ({problem}: {where}); repair it or get it again")


def _documents(cursor: _Cursor) -> Iterator[Record]:
    """The top level: one document, or a record a line."""
    first = cursor.value(_WINDOW_CHARS)
    if first is _TOO_LONG:
        yield from _walk(cursor, "", 0)
    elif cursor.peek():
        yield flat_record(first)
    else:
        yield from _records(first, "", 0)
    while cursor.peek():
        value = cursor.record_value()
        cursor.in_lines = True
        yield flat_record(value)


def _walk(cursor: _Cursor, key: str, depth: int) -> Iterator[Record]:
    """The records of a value that is too long to decode whole."""
    if depth > limits.NESTING_LEVELS:
        raise Unreadable(_TOO_DEEP)
    if cursor.peek() not in ("[", "{"):
        yield from _records(cursor.record_value(), key, depth)
        return
    closing = "]" if cursor.take("[{") == "[" else "}"
    if cursor.peek() == closing:
        cursor.take(closing)
        return
    while True:
        if closing == "]":
            yield flat_record(cursor.record_value(), key)
        else:
            name = str(cursor.record_value())
            cursor.take(":")
            value = cursor.value(_WINDOW_CHARS)
            if value is _TOO_LONG:
                yield from _walk(cursor, name, depth + 1)
            else:
                yield from _records(value, name, depth + 1)
        if cursor.take("," + closing) == closing:
            return


def _records(value: Any, key: str, depth: int) -> Iterator[Record]:
    """The records of a decoded value that is not inside an array."""
    if depth > limits.NESTING_LEVELS:
        raise Unreadable(_TOO_DEEP)
    if isinstance(value, list):
        yield from (flat_record(element, key) for element in value or [None] * bool(key))
    elif not isinstance(value, dict):
        yield {"key": key, "value": value if isinstance(value, str) else ""}
    elif len(value) > _MANY_MEMBERS or all(map(_DATA_KEY.search, value)):
        for name, member in value.items():
            yield from _records(member, name, depth + 1)
    elif _PATH_KEY.search(key):
        yield flat_record(value, key)
    else:
        plain = {name: v for name, v in value.items() if not isinstance(v, dict | list)}
        yield from [flat_record(plain, key)] if plain else []
        for name, member in value.items():
            if name not in plain:
                yield from _records(member, name, depth + 1)


def flat_record(value: Any, key: str = "") -> Record:
    found: dict[str, list[str]] = {}
    if isinstance(value, dict):
        _flatten(value, "", found, 0)
    elif isinstance(value, list) and len(value) <= _SHORT_ARRAY:
        for i, element in enumerate(value):
            _flatten(element, str(i), found, 1)
    else:
        # Arrays under different keys share a field, so keep class names apart from file names.
        is_word = key and isinstance(value, str) and not extension(value)
        _flatten(value, "id" if is_word else "item", found, 0)
    record: Record = {name: c[0] if len(c) == 1 else tuple(c) for name, c in found.items()}
    return record | {"key": record.get("key", key)} if key else record


def _flatten(value: Any, name: str, record: dict[str, Any], depth: int) -> None:
    if isinstance(value, str):
        record.setdefault(name, []).append(value)
    elif depth > limits.NESTING_LEVELS:
        raise Unreadable(_TOO_DEEP)
    elif isinstance(value, dict):
        prefix = name + "." if name else ""
        for key, member in value.items():
            if len(value) > _MANY_MEMBERS * 4 or (not key.isidentifier() and _PATH_KEY.search(key)):
                _flatten(key, prefix + "key", record, depth + 1)
                key = "value"
            _flatten(member, prefix + key, record, depth + 1)
    elif isinstance(value, list) and set(map(type, value)) != {_Number}:
        for element in value:  # boxes and polygons, most of a large file, were skipped just now
            _flatten(element, name, record, depth + 1)
