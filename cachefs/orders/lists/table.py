"""What every format is reduced to: batches of rows with named fields, and templates over them."""

from __future__ import annotations

import os
import re
import string
from collections.abc import Iterable, Sequence
from itertools import islice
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


class Table:
    """A batch of an index's rows, by field. A line's are numbered, and titled by `header`."""

    def __init__(self, columns: dict[str, Sequence[Cell]], header: Sequence[str] = ()) -> None:
        self.column = columns.__getitem__
        self.names = list(columns)
        self.length = max(map(len, columns.values()), default=0)
        self._titles = dict(zip(self.names, map(str.strip, header), strict=False))

    @classmethod
    def of_columns(cls, columns: Iterable[Sequence[Cell]], header: Sequence[str]) -> Table:
        return cls({str(i): cells for i, cells in enumerate(islice(columns, MAX_FIELDS))}, header)

    @classmethod
    def of_records(cls, records: list[Record]) -> Table:
        shapes = dict.fromkeys(map(tuple, records))
        names = list(dict.fromkeys(name for shape in shapes for name in shape))
        columns = {n: [record.get(n, "") for record in records] for n in names[:MAX_FIELDS]}
        if others := set(names[MAX_FIELDS:]):  # so many names are data, not fields
            columns[_OTHER_FIELDS] = [
                tuple(e for n, cell in record.items() if n in others for e in entries(cell))
                for record in records
            ]
        return cls(dict(columns))

    def title(self, name: str) -> str:
        """What to call a field, in a message or a template."""
        title = self._titles.get(name, name)
        is_usable = title and not re.search(r"[:!{}\[]", title) and self.find(title) == name
        return title if is_usable else str(self.names.index(name))

    def provides(self, wanted: str) -> bool:
        return bool(self.find(wanted)) or wanted in DERIVED_FIELDS

    def find(self, wanted: str) -> str | None:
        """The field that a template's `{wanted}` means."""
        if wanted in self.names:
            return wanted
        if wanted.isdecimal():
            return self.names[int(wanted)] if int(wanted) < len(self.names) else None
        titles = self._titles or {name: name.rpartition(".")[2] for name in self.names}
        return next((name for name, title in titles.items() if fold(title) == fold(wanted)), None)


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
            remedy = "write it like '{0}.jpg' or '{id:06d}.jpg'"
            raise UsageError(f"--template {text!r}: {error}; {remedy}") from None
        if all(field is None for _, field, _, _ in parsed):
            raise UsageError(f"--template {text!r} uses no field; put one in, such as {{0}}")
        return cls(tuple(Part(literal, field, spec or "") for literal, field, spec, _ in parsed))

    @property
    def fields(self) -> list[str]:
        return [part.field for part in self.parts if part.field is not None]

    @property
    def sole_field(self) -> str | None:
        literal, field, spec = self.parts[0]
        return None if literal or spec or len(self.parts) > 1 or self.path_field else field

    def render(self, table: Table) -> Sequence[Cell]:
        """One cell for each row; empty where the row lacks a field."""
        columns = [self._column(table, field) for field in self.fields]
        return columns[0] if self.sole_field else list(map(self._fill, zip(*columns, strict=True)))

    def text(self, table: Table) -> str:
        text = ""
        for literal, field, spec in self.parts:
            name = table.title(field) if field in table.names else field
            text += re.sub("[{}]", r"\g<0>\g<0>", literal)
            text += f"{{{name}{spec and ':'}{spec}}}" if field else ""
        return text

    def _column(self, table: Table, field: str) -> Sequence[Cell]:
        if name := table.find(field):
            return table.column(name)
        if field not in DERIVED_FIELDS or self.path_field is None:
            return [""] * table.length
        cells = table.column(self.path_field)
        return [tuple(_derive(field, entry) for entry in entries(cell)) for cell in cells]

    def _fill(self, cells: tuple[Cell, ...]) -> Cell:
        """A field that the row has several times gives as many entries."""
        values = list(map(entries, cells))
        if not all(values):
            return ""
        filled = []
        for i in range(max(map(len, values))):
            row = (options[min(i, len(options) - 1)].strip() for options in values)
            filled.append(
                "".join(t + (_format(next(row), s) if f else "") for t, f, s in self.parts)
            )
        return filled[0] if len(filled) == 1 else tuple(filled)


def _derive(field: str, entry: str) -> str:
    folder, name = os.path.split(tidy(entry))
    return {"path": entry, "stem": os.path.splitext(name)[0], "parent": folder or "."}[field]


def _format(value: str, spec: str) -> str:
    try:
        return format(int(value) if spec.endswith("d") else value, spec)
    except ValueError:
        return value  # not a number, so it will be reported as missing under this name
