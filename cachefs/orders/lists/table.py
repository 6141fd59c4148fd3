"""What every format is reduced to: batches of rows with named fields, and templates over them."""

from __future__ import annotations

import os
import re
import string
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from cachefs.errors import UsageError
from cachefs.orders.lists.spelling import tidy

Cell = str | tuple[str, ...]  # "" if the row has no such field; a tuple if it has it several times
Record = dict[str, Cell]

DERIVED_FIELDS = ("path", "stem", "parent")  # of the listed path; a real field of that name wins
MAX_FIELDS = 256
_OTHER_FIELDS = "*"


def entries(cell: Cell) -> tuple[str, ...]:
    return cell if isinstance(cell, tuple) else (cell,) if cell else ()


def fold(name: str) -> str:
    """A field's name without what a spreadsheet or its user may have done to it."""
    return re.sub(r"[\s_-]+", "_", tidy(name).lstrip("# ")).lower()


class Table(ABC):
    """A batch of an index's rows."""

    names: list[str]
    length: int

    @abstractmethod
    def column(self, name: str) -> Sequence[Cell]:
        """One cell for each row."""

    @abstractmethod
    def find(self, wanted: str) -> str | None:
        """The field that a template's `{wanted}` means."""

    def title(self, name: str) -> str:
        """What to call a field, in a message or a template."""
        return name


class Rows(Table):
    """Lines split into fields. A field is named by its number, and titled by the header."""

    def __init__(self, rows: Sequence[Sequence[Cell]], header: Sequence[str] = ()) -> None:
        self.rows = rows
        self.header = header
        self.length = len(rows)
        self.names = [str(i) for i in range(min(max(map(len, rows), default=0), MAX_FIELDS))]

    def column(self, name: str) -> Sequence[Cell]:
        i = int(name)
        return [row[i] if i < len(row) else "" for row in self.rows]

    def find(self, wanted: str) -> str | None:
        if wanted.isdecimal():
            return wanted if int(wanted) < len(self.names) else None
        return next((str(i) for i, n in enumerate(self.header) if fold(n) == fold(wanted)), None)

    def title(self, name: str) -> str:
        return (self.header[int(name)].strip() if int(name) < len(self.header) else "") or name


class Lines(Rows):
    """Lines that are not split, which spares a plain list the cost of a row each."""

    def __init__(self, lines: Sequence[Cell], header: Sequence[str] = ()) -> None:
        super().__init__([], header)
        self.lines = lines
        self.length = len(lines)
        self.names = ["0"]

    def column(self, name: str) -> Sequence[Cell]:
        return self.lines


class Records(Table):
    """Rows that each have their own fields."""

    def __init__(self, records: list[Record]) -> None:
        self._records = records
        self.length = len(records)
        shapes = dict.fromkeys(map(tuple, records))
        self.names = list(dict.fromkeys(name for shape in shapes for name in shape))
        self._others = set(self.names[MAX_FIELDS:])
        if self._others:  # so many names are data, not fields
            self.names[MAX_FIELDS:] = [_OTHER_FIELDS]

    def column(self, name: str) -> Sequence[Cell]:
        if name == _OTHER_FIELDS and self._others:
            return [
                tuple(e for n, cell in record.items() if n in self._others for e in entries(cell))
                for record in self._records
            ]
        return [record.get(name, "") for record in self._records]

    def find(self, wanted: str) -> str | None:
        if wanted in self.names:
            return wanted
        if wanted.isdecimal():
            return self.names[int(wanted)] if int(wanted) < len(self.names) else None
        return next((n for n in self.names if fold(n.rpartition(".")[2]) == fold(wanted)), None)


class Part(NamedTuple):
    literal: str
    field: str | None = None
    spec: str = ""


class Template(NamedTuple):
    """How a row becomes an entry. A field that holds paths is the template of that field alone."""

    parts: tuple[Part, ...]
    path_field: str | None = None  # what DERIVED_FIELDS derive from

    @classmethod
    def of_fields(cls, *names: str) -> Template:
        """The named fields, with slashes between."""
        return cls(tuple(Part("/" if i else "", name) for i, name in enumerate(names)))

    @classmethod
    def parse(cls, text: str) -> Template:
        """Python's format syntax, but a field is only ever looked up, never evaluated."""
        try:
            parsed = list(string.Formatter().parse(text))
            for _, field, spec, conversion in parsed:
                if field == "" or conversion or re.search(r"\d{4}", spec or ""):
                    raise ValueError("a field needs a name or a number, and at most a width")
                format(0 if (spec or "").endswith("d") else "", spec or "")
        except ValueError as error:
            raise UsageError(
                f"--template {text!r}: {error}; write it like '{{0}}.jpg' or '{{id:06d}}.jpg'"
            ) from None
        template = cls(
            tuple(Part(literal, field, spec or "") for literal, field, spec, _ in parsed)
        )
        if not template.fields:
            raise UsageError(f"--template {text!r} uses no field; put one in, such as {{0}}")
        return template

    @property
    def fields(self) -> list[str]:
        return [part.field for part in self.parts if part.field is not None]

    @property
    def sole_field(self) -> str | None:
        literal, field, spec = self.parts[0]
        return None if literal or spec or len(self.parts) > 1 or self.path_field else field

    def applies_to(self, table: Table) -> bool:
        return all(table.find(field) or field in DERIVED_FIELDS for field in self.fields)

    def needs_path(self, table: Table) -> bool:
        return any(table.find(field) is None for field in self.fields)

    def render(self, table: Table) -> Sequence[Cell]:
        """One cell for each row; empty where the row lacks a field."""
        columns = [self._column(table, field) for field in self.fields]
        return columns[0] if self.sole_field else list(map(self._fill, zip(*columns, strict=True)))

    def text(self, table: Table) -> str:
        def show(field: str, spec: str) -> str:
            name = table.title(field) if field.isdecimal() else field
            return f"{{{name}:{spec}}}" if spec else f"{{{name}}}"

        return "".join(p.literal + (show(p.field, p.spec) if p.field else "") for p in self.parts)

    def _column(self, table: Table, field: str) -> Sequence[Cell]:
        if name := table.find(field):
            return table.column(name)
        if field not in DERIVED_FIELDS or self.path_field is None:
            return [""] * table.length
        return [
            tuple(_derive(field, entry) for entry in entries(cell))
            for cell in table.column(self.path_field)
        ]

    def _fill(self, cells: tuple[Cell, ...]) -> Cell:
        """A field that the row has several times gives as many entries."""
        values = list(map(entries, cells))
        if not all(values):
            return ""
        filled = []
        for i in range(max(map(len, values))):
            row = (options[min(i, len(options) - 1)].strip() for options in values)
            pieces = (
                p.literal + (_format(next(row), p.spec) if p.field else "") for p in self.parts
            )
            filled.append("".join(pieces))
        return filled[0] if len(filled) == 1 else tuple(filled)


def _derive(field: str, entry: str) -> str:
    folder, name = os.path.split(tidy(entry))
    return {"path": entry, "stem": os.path.splitext(name)[0], "parent": folder or "."}[field]


def _format(value: str, spec: str) -> str:
    try:
        return format(int(value) if spec.endswith("d") else value, spec)
    except ValueError:
        return value  # not a number, so it will be reported as missing under this name
