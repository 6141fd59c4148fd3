"""Looks through a dataset's objects for tables of records, and through a record for its fields.

Nothing is known by name, and none of the script's code runs: only the containers of Python, NumPy,
PyTorch, pandas and Arrow are indexed, since indexing any other may load data.
"""

from __future__ import annotations

import functools
import io
import itertools
import json
import os
import pathlib
import pickle
import types
from typing import Any, Callable, Iterator, NamedTuple, Tuple

MAX_FIELDS = 64  # of one object or record; a longer list or dict is only a table
MAX_OBJECTS = 1024  # looked at in one dataset, the nearest first
MAX_PARTS = 256  # looked at in one record, likewise
MAX_TABLES = 64
PATH_MAX = 4096

Step = Callable[[Any], Any]
Field = Tuple[Step, ...]  # leads from a record to one of its values

_MISMATCHES = (
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    OverflowError,
    EOFError,
    pickle.PickleError,
)
_OPAQUE = (type, types.ModuleType, types.FunctionType)


class Table(NamedTuple):
    size: int
    row: Step  # by position, or by key if `keyed`
    ends: tuple[Any, Any]  # the keys of two rows
    keyed: bool = False

    def value(self, key: Any, field: Field = ()) -> Any:
        return follow(key, (self.row, *field))


class Contents:
    """The `tables` and the `texts` in reach of `root`. Objects of a class in `apart` are listed
    as `others`, and not entered."""

    def __init__(self, root: Any, apart: tuple[type, ...] = ()) -> None:
        self.tables: list[Table] = []
        self.texts: list[str] = []
        self.others: list[Any] = []
        found, seen = [root], {id(root)}
        for holder in itertools.islice(found, MAX_OBJECTS):
            values = _members(holder)
            self.tables += _packed(values)
            for value in values:
                if id(value) in seen or is_integer(value):
                    continue
                seen.add(id(value))
                if issubclass(type(value), apart):
                    self.others.append(value)
                elif text(value):
                    self.texts.append(text(value))
                else:
                    self.tables += _tables(value)
                    found.append(value)
        longest = sorted(self.tables, key=lambda table: -table.size)[:MAX_TABLES]
        self.tables = [table for table in longest if table.size]

    def folders(self, most: int) -> list[str]:
        """The texts that name folders, as absolute paths."""
        paths = dict.fromkeys(os.path.join(os.getcwd(), each) for each in self.texts[:MAX_FIELDS])
        return list(itertools.islice(filter(os.path.isdir, paths), most))


def fields(record: Any) -> list[Field]:
    """The ways to the texts and integers in `record`, however nested or serialised."""
    found: list[tuple[Field, Any]] = [((), record)]
    for field, part in found:
        if len(found) < MAX_PARTS:
            found += [((*field, step), follow(part, (step,))) for step in _steps(part)]
    return [field for field, part in found if text(part) or is_integer(part)][:MAX_FIELDS]


def follow(value: Any, field: Field) -> Any:
    """None if this record has no such field."""
    try:
        for step in field:
            value = step(value)
    except _MISMATCHES:
        return None
    return value


def text(value: Any) -> str:
    """`value` as a path, or "" if it cannot be one."""
    if type(value) is not str:
        # Not any PathLike: some download their file when asked for its path.
        if not issubclass(type(value), (str, bytes, pathlib.PurePath, os.DirEntry)):
            return ""
        if issubclass(type(value), bytes) and len(value) >= PATH_MAX:
            return ""
        value = str.__str__(os.fsdecode(value))
    return value if len(value) < PATH_MAX and "\0" not in value else ""


def is_integer(value: Any) -> bool:
    kind = type(value)
    return kind is int or (kind.__module__ == "numpy" and "int" in kind.__name__)


def is_array(value: Any, kinds: str = "iu") -> bool:
    """Whether it is an array in main memory, of one of NumPy's `kinds`."""
    if _family(value) == ("torch", "Tensor"):
        plain = (
            str(value.layout) == "torch.strided" and not value.is_nested and not value.is_quantized
        )
        return plain and value.ndim > 0 and value.device.type == "cpu" and "int" in str(value.dtype)
    return _family(value) == ("numpy", "ndarray") and value.ndim > 0 and value.dtype.kind in kinds


def attributes(value: Any) -> dict[Any, Any]:
    kind = type(value)
    if issubclass(kind, _OPAQUE):
        return {}
    if kind.__dictoffset__:
        return follow(value, (lambda it: object.__getattribute__(it, "__dict__"),)) or {}
    return {
        name: follow(value, (slot.__get__,))
        for base in (kind.__mro__ if hasattr(kind, "__slots__") else ())
        for name, slot in vars(base).items()
        if type(slot) is types.MemberDescriptorType
    }


def _family(value: Any) -> tuple[str, str]:
    return str(type(value).__module__).partition(".")[0], type(value).__name__


def _base(value: Any) -> Any:
    """The built-in container that `value` is, whose methods a subclass cannot have changed."""
    return next((kind for kind in (list, tuple, dict) if issubclass(type(value), kind)), None)


def _members(holder: Any) -> list[Any]:
    base = _base(holder)
    if base and base.__len__(holder) > MAX_FIELDS:
        return []
    if base:
        return list(dict.values(holder) if base is dict else base.__iter__(holder))
    if _family(holder)[0] in ("numpy", "pandas", "pyarrow"):
        return []
    return list(attributes(holder).values())[: 4 * MAX_FIELDS]


def _listed(size: int, row: Step) -> Table:
    return Table(size, row, (0, size - 1))


def _tables(value: Any) -> list[Table]:
    base, (library, name) = _base(value) or (type(value) is range and range), _family(value)
    if base is dict:
        keys = [*itertools.islice(dict.keys(value), 2), None, None]
        row = functools.partial(dict.get, value)
        return [Table(dict.__len__(value), row, (keys[0], keys[1]), keyed=True)]
    if base:
        return [_listed(base.__len__(value), functools.partial(base.__getitem__, value))]
    if is_array(value, "iuOSUV") and value.ndim <= 2 and sum(value.shape[1:]) <= MAX_FIELDS:
        return [_listed(len(value), lambda row: value[row : row + 1].tolist()[0])]
    if (library, name) == ("pandas", "Series") and value.dtype.kind in "iuOU":
        return [_listed(len(value), value.array.__getitem__)]
    if (library, name) == ("pandas", "DataFrame"):
        columns = [value.iloc[:, n] for n in range(min(value.shape[1], MAX_FIELDS))]
        return [table for column in columns for table in _tables(column)]
    if library == "pyarrow" and name == "Table":
        return [table for column in value.columns[:MAX_FIELDS] for table in _tables(column)]
    if library == "pyarrow" and name.endswith("Array"):
        kind = str(value.type)
        if kind.startswith("struct"):
            return [table for column in value.flatten() for table in _tables(column)]
        # A row of a binary column may be a whole image.
        if kind.startswith(("int", "uint")) or ("string" in kind and "binary" not in kind):
            return [_listed(len(value), lambda row: value[row].as_py())]
    return []


def _packed(values: list[Any]) -> Iterator[Table]:
    """Records laid end to end in one buffer, beside the offsets at which they end.

    Frameworks keep them so, because forked workers would each copy a list of objects.
    """
    arrays = [value for value in values if is_array(value) and value.ndim == 1]
    buffers = [value for value in values if type(value) in (bytes, bytearray)]
    buffers += [value for value in arrays if str(value.dtype).endswith("uint8")]
    lists = [value for value in values if type(value) is list and value and type(value[-1]) is int]
    for buffer, ends in itertools.product(buffers, arrays + lists):
        if ends is not buffer and len(ends) and int(ends[-1]) == len(buffer):
            ends = ends if follow(ends[0], (int,)) else ends[1:]
            yield _listed(len(ends), functools.partial(_cut, buffer, ends))


def _cut(buffer: Any, ends: Any, row: int) -> bytes:
    piece = buffer[int(ends[row - 1]) if row else 0 : int(ends[row])]
    # `numpy` on the script's own tensor would forbid resizing it.
    return bytes(piece.clone().numpy() if _family(piece)[0] == "torch" else piece)


def _steps(part: Any) -> list[Step]:
    base = _base(part)
    if base is dict:
        keys = itertools.islice(dict.keys(part), MAX_FIELDS)
        return [functools.partial(_item, dict.get, key) for key in keys]
    if base:
        places = range(min(base.__len__(part), MAX_FIELDS))
        return [functools.partial(_item, base.__getitem__, place) for place in places]
    if type(part) is bytes and part[:1] == b"\x80" and part[-1:] == b".":
        return [lambda data: _InertUnpickler(io.BytesIO(data)).load()]
    if type(part) in (str, bytes) and part[:2] in ('{"', b'{"'):
        return [json.loads]
    line = text(part)
    if line:  # perhaps one of an index file, kept as it was read
        separator = next((each for each in "\t, " if each in line), "\n")
        count = min(line.count(separator) + 1, 8) if separator in line else 0
        return [functools.partial(_word, separator, place) for place in range(count)]
    names = itertools.islice(attributes(part), MAX_FIELDS)
    return [functools.partial(_attribute, name) for name in names]


def _item(get: Callable[[Any, Any], Any], key: Any, container: Any) -> Any:
    return get(container, key)


def _attribute(name: Any, holder: Any) -> Any:
    return attributes(holder)[name]


def _word(separator: str, place: int, line: Any) -> str:
    return text(line).split(separator)[place].strip()


class _Inert:
    """Stands for every class and function in a pickle, and keeps what it is given."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        inert = super().__new__(cls)
        vars(inert).update(arguments=arguments, items=[])
        return inert

    def __call__(self, *arguments: Any) -> Any:
        return _Inert(*arguments)

    def __setstate__(self, state: Any) -> None:
        vars(self)["state"] = state

    def __setitem__(self, key: Any, value: Any) -> None:
        vars(self)[f"[{key}]"] = value

    def append(self, item: Any) -> None:
        vars(self)["items"].append(item)


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return pathlib.PurePosixPath if module.startswith("pathlib") else _Inert
