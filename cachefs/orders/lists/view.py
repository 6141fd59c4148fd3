"""All that reading an index needs of a mount: where a name lies, what it is, and what it holds.

In this package a *path* is text relative to the origin's root, normalised, with "" for the root.
Its bytes are UTF-8 with surrogate escapes, whatever the locale.
"""

from __future__ import annotations

import functools
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from cachefs.channel import Mount, below
from cachefs.orders.lists import limits
from cachefs.orders.lists.spelling import is_url

FILE, FOLDER, OUTSIDE, MISSING, FAILED = "fdl-?"  # the answers of the daemon's `probe`
PRESENT = FILE + FOLDER + OUTSIDE
LINK = "s"  # in a listing only
_SORTS = {MISSING: "missing", FAILED: "failed", OUTSIDE: "outside"}  # as in `plan.progress`
_EXAMPLES, _EXAMPLE_CHARS = 5, 300
Ask = Callable[[bytes], bytes]
Child = tuple[str, str]  # a name and its kind
_BLOB_BYTES = 1 << 20  # large, since the daemon's cost is mostly per message


class Tally:
    """The entries that gave no file to fetch: how many of each sort, and the first few."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.examples: defaultdict[str, list[str]] = defaultdict(list)

    def add(self, kind: str, entry: str) -> None:
        sort = _SORTS[kind]
        self.counts[sort] += 1
        if len(self.examples[sort]) < _EXAMPLES:
            self.examples[sort].append(entry[:_EXAMPLE_CHARS])


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def from_os(name: str | bytes) -> str:
    return os.fsencode(name).decode("utf-8", "surrogateescape")


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder and name else folder or name


def blobs(paths: Sequence[str]) -> Iterator[bytes]:
    """`paths` as the command channel carries them, a message's worth at a time."""
    data, start = encode("\0".join([*paths, ""])), 0
    while start < len(data):
        yield data[start : (start := data.find(b"\0", start + _BLOB_BYTES) + 1 or len(data))]


class View:
    def __init__(self, mount: Mount, probe: Ask, relist: Ask = bytes) -> None:
        """Both take NUL-ended paths. `relist` has folders, and all below them, listed afresh."""
        self.origin = from_os(mount.origin)
        self._mountpoint = from_os(mount.mountpoint)
        self._shown = from_os(mount.folder)
        self._probe, self.relist = probe, relist
        self._real_folder = functools.lru_cache(4096)(
            lambda f: from_os(os.path.realpath(encode(f)))
        )
        # (absolute folder, its path). The longer comes first, as one may lie in the other.
        self.roots = sorted(
            [(self._mountpoint, self._shown), (self.origin, "")], key=lambda root: -len(root[0])
        )

    def kinds(self, paths: Sequence[str]) -> str:
        return b"".join(map(self._probe, blobs(paths))).decode()

    def path_of(self, absolute: str) -> str | None:
        """The path for a normalised absolute name, or None if neither root leads to it."""
        path = self.under_roots(absolute)
        if path is None:
            folder, name = os.path.split(absolute)
            path = self.under_roots(os.path.join(self._real_folder(folder), name))
        return path

    def path_of_name(self, name: str) -> str | None:
        """The path for a file or folder that the user named, by any route."""
        absolute = from_os(os.path.abspath(name))
        path = self.under_roots(absolute)
        return self.under_roots(self._real_folder(absolute)) if path is None else path

    def children(self, folder: str) -> Iterator[Child]:
        """Files, folders and symlinks, in the listing's order. Raises OSError."""
        with os.scandir(self.local(folder)) as entries:
            for entry in entries:
                if entry.is_symlink():
                    yield from_os(entry.name), LINK
                elif entry.is_file() or entry.is_dir():
                    yield from_os(entry.name), FOLDER if entry.is_dir() else FILE

    def local(self, path: str) -> bytes:
        rest = below("/" + path, "/" + self._shown)
        if rest is None:
            raise FileNotFoundError(f"{path} is not in the part that {self._mountpoint} shows")
        return encode(os.path.join(self._mountpoint, rest))

    def under_roots(self, absolute: str) -> str | None:
        for root, path in self.roots:
            if (rest := below(absolute, root)) is not None:
                return join(path, rest)
        return None


class Place(NamedTuple):
    base: str = ""  # the folder that relative names start from
    dropped: str = ""  # a prefix, ending in a slash, that meant `base` where the list was made


class Mapper:
    """Where a spelled name lies in the origin. Arithmetic on names; the result never leaves it."""

    def __init__(self, view: View, prefixes: Sequence[tuple[str, str]]) -> None:
        self._view = view
        self.prefixes = sorted(prefixes, key=lambda pair: -len(pair[0]))

    def paths(self, names: Sequence[str], place: Place) -> list[str]:
        found = (self.path(name, place) for name in names)
        return list(dict.fromkeys(path for path in found if path is not None))

    def path(self, name: str, place: Place) -> str | None:
        """None if `name` is outside the origin, or could not be a file's name."""
        name = self.replace_prefix(name).removeprefix(place.dropped)
        if not _is_possible(name) or is_url(name):
            return None
        if name.startswith("/"):
            return self._view.path_of(os.path.normpath("/" + name.lstrip("/")))
        path = os.path.normpath(join(place.base, name))
        if path == ".." or path.startswith("../"):
            # Only a way out that leads straight back in, such as `../coco/a.jpg`, has a path.
            return self._view.under_roots(os.path.normpath(f"{self._view.origin}/{path}"))
        return "" if path == "." else path

    def folder_for(self, lead: str, place: Place) -> str | None:
        """The folder for all normalised names that start with `lead`, if they have one."""
        rules = [old for old, _ in self.prefixes] + [place.dropped]
        if lead.startswith("/"):
            rules += [root for root, _ in self._view.roots]
        if any(rule.startswith(lead) and rule != lead for rule in rules):
            return None
        path = self.path(lead + "x", place)
        return None if path is None else path[:-1]

    def replace_prefix(self, name: str) -> str:
        for old, new in self.prefixes:
            if not name.startswith(old):
                continue
            rest = name[len(old) :]
            if old.endswith("/") or rest[:1] in ("", "/"):
                return os.path.join(new, rest.lstrip("/")) or "."
            if not old[-1].isalnum():  # `/old/box` is no prefix of `/old/box2`
                return new + rest
        return name


def _is_possible(name: str) -> bool:
    try:
        return "\0" not in name and len(encode(name)) <= limits.PATH_BYTES
    except UnicodeEncodeError:  # JSON can spell half a character
        return False
