"""Text to lines, and the ways in which a line may be split into fields."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from cachefs.orders.lists import limits
from cachefs.orders.lists.limits import Unreadable
from cachefs.orders.lists.spelling import extension

_QUOTED_LINES = 200  # a quote that stays open for longer is taken as a stray one
_WORD = re.compile(r'"[^"]*"(?!\S)|\S+')


def line_batches(pieces: Iterable[str], head: str) -> Iterator[list[str]]:
    """The lines that are not empty, a piece's worth at a time. `head` shows what ends a line."""
    end = _line_end(head)
    held: list[str] = []
    held_chars = 0
    for piece in pieces:
        whole, found, rest = piece.rpartition(end)
        if held_chars + (piece.index(end) if found else len(piece)) > limits.LINE_CHARS:
            raise Unreadable(f"has a line longer than {limits.LINE_CHARS >> 20} MiB, the limit")
        if found:
            yield from filter(None, [_lines("".join([*held, whole, end]), end)])
            held, held_chars = [], 0
        held.append(rest)
        held_chars += len(rest)
    yield from filter(None, [_lines("".join([*held, end]), end)])


def _line_end(head: str) -> str:
    """Names in a NUL-separated list may hold newlines, and a stray NUL may sit in plain text."""
    if head.count("\0") >= max(1, head.count("\n")) or re.search(r"[^\n]\0\Z", head[-2:]):
        return "\0"
    return "\r" if "\r" in head and "\n" not in head else "\n"


def _lines(text: str, end: str) -> list[str]:
    if end == "\n" and "\r" in text:
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n")
    return list(filter(None, text.split(end)))


class Split(NamedTuple):
    rows: list[list[str]]
    lines: list[str]  # the text of each row
    unfinished: list[str]  # lines of a quoted field that may go on in the next batch


class Dialect(NamedTuple):
    name: str
    mark: str  # a pattern that a line with several fields matches
    split: Callable[[list[str], bool], Split]  # (lines, whether they are the last)
    delimiter: str = ""  # of fields, if `even_columns` can do the same

    def even_columns(self, lines: list[str], width: int) -> list[list[str]]:
        """All fields at once, if each line plainly has `width`. Far faster than row by row."""
        text = f"{self.delimiter}\0{self.delimiter}".join([*lines, ""])
        if not self.delimiter or '"' in text or "#" in text or text.count("\0") != len(lines):
            return []
        cells = text[:-1].split(None if self.delimiter == " " else self.delimiter)
        is_even = cells[width :: width + 1] == ["\0"] * len(lines)
        return [cells[i :: width + 1] for i in range(width)] if is_even else []


def _delimited(name: str, delimiter: str) -> Dialect:
    def split(lines: list[str], final: bool) -> Split:
        if not any('"' in line for line in lines):
            return Split([line.split(delimiter) for line in lines], lines, [])
        csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_CHARS))
        result = Split([], [], [])
        start = 0
        while start < len(lines):
            record = _quoted_record(lines, start, delimiter, final)
            if record is None:
                result.unfinished.extend(lines[start:])
                break
            row, count = record
            result.rows.append(row)
            result.lines.append(" ".join(lines[start : start + count]))
            start += count
        return result

    return Dialect(name, re.escape(delimiter), split, delimiter)


def _quoted_record(
    lines: Sequence[str], start: int, delimiter: str, final: bool
) -> tuple[list[str], int] | None:
    """The record that starts at a line and how many lines it takes, or None if more are needed.

    Many files quote nothing and yet have a caption that starts with a quote. By CSV's rules that
    would swallow the following records unnoticed, so a line that looks like a record ends it.
    """
    plain = lines[start].split(delimiter)
    if '"' not in lines[start]:
        return plain, 1
    starved = False

    def supply() -> Iterator[str]:
        nonlocal starved
        yield lines[start] + "\n"
        for line in lines[start + 1 : start + _QUOTED_LINES]:
            if _are_alike(plain, line.split(delimiter), delimiter):
                return
            yield line + "\n"
        starved = not final and len(lines) < start + _QUOTED_LINES

    reader = csv.reader(supply(), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        return next(reader), reader.line_num
    except csv.Error:
        return None if starved else (plain, 1)


def _are_alike(first: list[str], second: list[str], delimiter: str) -> bool:
    names = [i for i, cell in enumerate(first[: len(second)]) if extension(cell)]
    if names:
        return all(extension(second[i]) for i in names)
    is_unquoted = not first[-1].lstrip().startswith('"') or not second[0].rstrip().endswith('"')
    return delimiter in "\t|" and len(first) == len(second) > 1 and is_unquoted


def _by_line(name: str, split_line: Callable[[str], list[str]], fields: int = 2) -> Dialect:
    mark = r"\S" + r"\s+\S+" * (fields - 1)
    return Dialect(name, mark, lambda lines, _: Split(list(map(split_line, lines)), lines, []))


def _words(line: str) -> list[str]:
    if '"' not in line:
        return line.split()
    return [w[1:-1] if len(w) > 1 and w[0] == w[-1] == '"' else w for w in _WORD.findall(line)]


def _keeping_spaces(before: int, after: int) -> Dialect:
    """One field may hold spaces; `before` and `after` it stand so many that do not."""

    def split_line(line: str) -> list[str]:
        *left, rest = line.split(None, before) or [""]
        return left + rest.rsplit(None, after)

    return _by_line("space-separated", split_line, before + after + 2)


def _series(lines: list[str], final: bool) -> Split:
    """Each name becomes a line of its own. Spaces separate only where nothing else does."""
    cells = (cell for line in lines for cell in _series_cells(line))
    return Split([], list(filter(extension, cells)), [])


def _series_cells(line: str) -> list[str]:
    delimiter = max("\t,;|", key=line.count)
    by_delimiter, by_space = line.split(delimiter), _words(line)
    return max(by_delimiter, by_space, key=lambda cells: sum(map(bool, map(extension, cells))))


SERIES = Dialect("many names a line", "", _series)
WORDS = _by_line("space-separated", _words)._replace(delimiter=" ")
DIALECTS = (  # of two that find the same, the earlier is taken
    _delimited("tab-separated", "\t"),
    _delimited("comma-separated", ","),
    _delimited("semicolon-separated", ";"),
    _delimited("bar-separated", "|"),
    WORDS,
    *(_keeping_spaces(*around) for around in ((0, 1), (0, 2), (0, 3), (1, 0), (1, 1), (2, 0))),
)
