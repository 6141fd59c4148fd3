"""Words for what detection chose, could not choose between, or would need to be told."""

from __future__ import annotations

import os
import shlex
from collections import Counter
from collections.abc import Sequence

from cachefs.orders.lists.detect import Detector, Pick
from cachefs.orders.lists.limits import Unreadable
from cachefs.orders.lists.placement import Place
from cachefs.orders.lists.subfolders import MAX_DEPTH
from cachefs.orders.lists.survey import Survey
from cachefs.orders.lists.table import Part, Table, Template
from cachefs.orders.lists.view import FOLDER, join

_SHOWN = 4
_SUGGESTION_LISTINGS = 16  # on each level
_SUGGESTION_ROWS = 2000
_SUGGESTION_FIELDS = 16
_REMEDY = "say where they are with --base, --template or --replace-prefix"


def describe(table: Table, picks: Sequence[Pick], detector: Detector | None = None) -> str:
    """`field "image" under train/ and ...`. Refuses picks that could be read in two ways."""
    sources: dict[str, list[str]] = {}  # by where they were found
    for pick in picks:
        what = _source(table, pick)
        if pick.fit.rivals:
            raise Unreadable(_two_readings(what, pick.fit.places[:1] + pick.fit.rivals))
        what += "" if pick.has_files or not pick.fit.hits else " (folders)"
        sources.setdefault(_where(pick), []).append(what)
    text = " and ".join(f"{_several(whats)} {where}" for where, whats in sources.items())
    used = {field for pick in picks for field in pick.template.fields}
    for sample in detector.path_like if detector else ():
        name = sample.template.fields[0]
        if name not in used and (len(sample.entries) > 1 or table.length == 1):
            text += f"; not {_field(table, name)}, such as {sample.entries[-1][:80]!r}"
    return text


def refuse_doubtful_folders(table: Table, picks: Sequence[Pick], survey: Survey) -> None:
    """A folder field beside the ids of files in it usually means those files, not the folders."""
    if not picks or any(pick.has_files for pick in picks):
        return
    pick = picks[0]
    name = pick.template.fields[0]
    if name == table.names[0] and pick.identifies_rows:
        return
    folders = [hit.path for hit in pick.fit.hits.values()]
    if templates := _templates(table, survey, folders, [n for n in table.names if n != name]):
        raise Unreadable(
            f"can be read in two ways: for files, give {_flags('--template', templates[:1])}; "
            f"for whole folders, {_flags('--template', [pick.template.text(table)])}"
        )


def suggest(table: Table, survey: Survey) -> str | None:
    """A remedy for a table of ids, if the origin has files that are named after them."""
    templates = _templates(table, survey, [], table.names)
    if not templates:
        return None
    return (
        f"has ids, not paths; give {' and/or '.join(_flags('--template', [t]) for t in templates)}"
    )


def nothing_found(table: Table, detector: Detector, origin: str) -> str:
    if detector.path_like:
        example = detector.path_like[0].entries[-1][:200]
        return f"lists files such as {example!r}, but none was found in {origin}; {_REMEDY}"
    return (
        f"names no file in {origin}; build paths from its fields ({fields(table)}) with --template"
    )


def fields(table: Table) -> str:
    titles = [f"{{{table.title(name)[:40]}}}" for name in table.names]
    return ", ".join(titles[: _SHOWN * 3]) + (", ..." if len(titles) > _SHOWN * 3 else "")


def _several(phrases: list[str]) -> str:
    more = [f"{len(phrases) - _SHOWN} more"] if len(phrases) > _SHOWN else []
    return " and ".join(phrases[:_SHOWN] + more)


def _source(table: Table, pick: Pick) -> str:
    name = pick.template.sole_field
    if name is None:
        return repr(pick.template.text(table))
    return "paths" if table.names == ["0"] else _field(table, table.find(name) or name)


def _field(table: Table, name: str) -> str:
    return f"field {{{table.title(name)}}}"


def _where(pick: Pick) -> str:
    places = pick.fit.places
    folders = [_folder(place) for place in places[:_SHOWN]] + ["..."] * (len(places) > _SHOWN)
    text = "under " + (" and " if pick.fit.in_each else " or ").join(dict.fromkeys(folders))
    dropped = dict.fromkeys(place.dropped for place in places if place.dropped)
    return f"{text} in place of {', '.join(dropped)}" if dropped else text


def _folder(place: Place) -> str:
    return f"{place.base}/" if place.base else "the origin's root"


def _two_readings(what: str, places: list[Place]) -> str:
    shown = places[:_SHOWN]
    more = f" and {len(places) - _SHOWN} more" if len(places) > _SHOWN else ""
    flags = [_flags("--base", [place.base or "."]) for place in shown]
    return (
        f"fits under {' and under '.join(map(_folder, shown))}{more} alike ({what}); "
        f"choose with {' or '.join(flags)}, or give several"
    )


def _flags(flag: str, values: Sequence[str]) -> str:
    return " ".join(f"{flag} {shlex.quote(value)}" for value in values)


def _templates(table: Table, survey: Survey, folders: list[str], names: list[str]) -> list[str]:
    """Templates under which the fields `names` give files seen in some listings, the best first."""
    folders = folders[:_SUGGESTION_LISTINGS]
    for depth in range(MAX_DEPTH):
        folders += survey.subfolders.level(depth)[:_SUGGESTION_LISTINGS]
    folders = list(dict.fromkeys(folders))
    by_stem: dict[str, list[tuple[str, str]]] = {}
    for folder, children in zip(folders, survey.subfolders.listings(folders), strict=True):
        for stem, suffix in (os.path.splitext(name) for name, kind in children if kind != FOLDER):
            by_stem.setdefault(stem, []).append((folder, suffix))

    columns = {n: table.column(n)[:_SUGGESTION_ROWS] for n in table.names[:_SUGGESTION_FIELDS]}
    votes: Counter[Template] = Counter()
    seen = set()
    for cells in zip(*columns.values(), strict=True):
        row = {
            c.strip(): n
            for n, c in reversed([*zip(columns, cells, strict=True)])
            if isinstance(c, str)
        }
        for cell, name in row.items():
            lead, stem = os.path.split(cell.removeprefix("./"))  # an id may hold folders
            for folder, suffix in by_stem.get(stem, ()) if name in names else ():
                path = join(folder, stem + suffix)
                if path not in seen and (not lead or f"/{folder}".endswith(f"/{lead}")):
                    seen.add(path)
                    base = folder.removesuffix(lead).rstrip("/")
                    votes[_template(base, row, name, suffix)] += 1
    most = max(votes.values(), default=0)
    return [t.text(table) for t, count in votes.most_common(_SHOWN) if count >= most / 2]


def _template(folder: str, row: dict[str, str], name: str, suffix: str) -> Template:
    parts = []
    for step in folder.split("/") if folder else ():
        parts += [Part("", row[step]), Part("/")] if step in row else [Part(step + "/")]
    return Template((*parts, Part("", name), Part(suffix)))
