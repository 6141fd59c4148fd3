"""What a written entry may stand for. Pure text: the origin decides between the candidates.

Any byte may be part of a name, so nothing is ever repaired outright: the entry as written is
always a candidate, and comes before its repairs.
"""

from __future__ import annotations

import contextlib
import json
import re
import unicodedata
from urllib.parse import unquote

import bracex

from cachefs.orders.lists import limits

_EXTENSION = r"\.\d?[A-Za-z][A-Za-z0-9]{0,11}"
_FINAL_EXTENSION = re.compile(_EXTENSION + r"\Z")
_NAME_END = re.compile(_EXTENSION + r"(?=[\s,;|\"':<>)\]}#]|\Z)")
_NAME_START = re.compile(r"[\s,;|'\"<>=(\[{*:]+")
_BARRIER = re.compile(r"[\t\"<>]")  # seldom part of a name
_WORD_BREAK = re.compile(r"[\s,;|\"<>]")
PLACE_IN_FILE = re.compile(rf"({_EXTENSION})(?:[:#]\d+)+(?:\[[\d:,]*\])?\Z")
_URL = re.compile(r"(?!file:)[A-Za-z][A-Za-z0-9+.-]+://")
_DRIVE = re.compile(r"[A-Za-z]:/")
_QUOTED = re.compile(r"""[\[(]*(["'`])(.*)\1[\]);]*""", re.DOTALL)  # also at a printed list's ends
_BRACES = re.compile(r"\{(\w+\.\.[\w.]+|[\w./-]+(,[\w./-]+)+)\}")
_WINDOWS_LETTERS = dict(enumerate(bytes(range(128, 256)).decode("cp1252", "replace"), 0xDC80))
_INVISIBLE = "\ufeff\u200b"
_PLACEHOLDERS = {"", "-", "na", "n/a", "nan", "none", "null", "nil"}
_FRAGMENT_CHARS = 1024
_FRAGMENT_STARTS = 10


class Fragment(str):
    """Running text that ends in a file name; where the name starts is not known."""

    __slots__ = ()


class Words(str):
    """Several words, of which the name is the first few."""

    __slots__ = ()


def fragments(line: str) -> tuple[Fragment, ...]:
    """One for everything in `line` that ends like a file name, except URLs."""
    found = (
        Fragment(line[max(0, end - _FRAGMENT_CHARS) : end])
        for end in (match.end() for match in _NAME_END.finditer(line))
    )
    return tuple(text for text in found if "://" not in _WORD_BREAK.split(text)[-1])


def spellings(entry: str) -> list[str]:
    """The names that `entry` may mean, the most literal first."""
    if isinstance(entry, Fragment):
        ends = [*_endings(_BARRIER.split(entry)[-1]), *_endings(entry)]
        names = [name for end in dict.fromkeys(ends) for name in (end, tidy(end))]
    elif isinstance(entry, Words):
        words = entry.split(" ")[:_FRAGMENT_STARTS]
        names = [" ".join(words[:count]) for count in range(len(words), 0, -1)]
    else:
        names = [entry, _unquote(entry), tidy(entry)]
        if entry[:1] == entry[-1:] == '"':
            with contextlib.suppress(ValueError):
                names.append(json.loads(entry))
    if not all(map(str.isascii, names)):  # a byte that is not UTF-8 may be Windows' letter
        texts = [name.translate(_WINDOWS_LETTERS) for name in names]
        names += [unicodedata.normalize(form, text) for text in texts for form in ("NFC", "NFD")]
    return [name for name in dict.fromkeys(names) if name]


def likely_names(entry: str) -> list[str]:
    """As `spellings`, and the ends of a brace range: enough to find where `entry` lies."""
    names = expansions(entry)
    return spellings(entry) + names[:1] + names[-1:]


def expansions(entry: str) -> list[str]:
    """The names in `shard-{000..999}.tar`, also as OpenCLIP and NeMo write it. Mostly none."""
    if "{" not in entry and "_OP_" not in entry:
        return []
    name = tidy(_WORD_BREAK.split(entry)[-1] if isinstance(entry, Fragment) else entry)
    name = name.replace("_OP_", "{").replace("_CL_", "}")
    with contextlib.suppress(bracex.ExpansionLimitException, RecursionError):
        if _BRACES.search(name) and not re.search(r'[\t"]', name):
            parts = [name] if " " in name else name.split("::")
            return [n for p in parts for n in bracex.expand(p, limit=limits.BRACE_NAMES)]
    return []


def tidy(entry: str) -> str:
    """`entry` without stray spaces, quotes, backslashes, `file://` or an offset into the file."""
    name = _unquote(entry).replace("\\", "/")
    if name.startswith("file://"):
        name = unquote(name[7:].removeprefix("localhost"), errors="surrogateescape")
    return PLACE_IN_FILE.sub(r"\1", name) if ":" in name or "#" in name else name


def plainest(entry: str) -> str:
    """The one spelling to use where there is no room for several."""
    return tidy(_NAME_START.split(entry)[-1] if isinstance(entry, Fragment) else entry)


def without_remark(entry: str) -> list[str]:
    """`a.jpg` for `a.jpg  # blurred`, if there is just one name to keep."""
    ends = [match.end() for match in _NAME_END.finditer(entry)]
    return spellings(entry[: ends[0]]) if len(ends) == 1 and ends[0] < len(entry) else []


def extension(entry: str) -> str:
    match = _FINAL_EXTENSION.search(tidy(entry)[-16:])
    return match[0] if match else ""


def is_paperwork(path: str) -> bool:
    """Whether such a file more often describes a dataset than is one of its samples."""
    return bool(
        re.search(r"(?i)\.(txt|[ct]sv|jsonl?|ya?ml|xml|md|html|pdf|cfg|names|py|sh)\Z", path)
    )


def is_url(entry: str) -> bool:
    return bool(_URL.match(entry))


def is_absolute(name: str) -> bool:
    return name.startswith("/") or bool(_DRIVE.match(name))


def is_placeholder(entry: str) -> bool:
    return entry.strip().lower() in _PLACEHOLDERS


def _endings(text: str) -> list[str]:
    """`text` from each place where a name might start, the longest first."""
    starts = [match.end() for match in _NAME_START.finditer(text)][-_FRAGMENT_STARTS:]
    return [text[start:] for start in (0, *starts)]


def _unquote(entry: str) -> str:
    name = entry.strip().strip(_INVISIBLE)
    quoted = _QUOTED.fullmatch(name)
    return quoted[2].strip() if quoted else name
