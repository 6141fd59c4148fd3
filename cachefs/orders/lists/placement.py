"""Where a spelled name lies in the origin. Arithmetic on names; the result never leaves it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

from cachefs.orders.lists import limits
from cachefs.orders.lists.spelling import is_url
from cachefs.orders.lists.view import View, encode, join


class Place(NamedTuple):
    base: str = ""  # the folder that relative names start from
    dropped: str = ""  # a prefix, ending in a slash, that meant `base` where the list was made


class Mapper:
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
