"""Words for what detection chose, could not choose between, or would need to be told."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Sequence

from cachefs.orders.lists import limits
from cachefs.orders.lists.detect import Detector, Pick, Sample
from cachefs.orders.lists.table import Table
from cachefs.orders.lists.view import Place

_SHOWN = 4


def describe(table: Table, picks: Sequence[Pick], detector: Detector | None = None) -> str:
    """`field {image} under train/ and ...`. Refuses picks that could be read in two ways."""
    sources: dict[str, list[str]] = {}  # by where they were found
    for pick in picks:
        text, is_field = pick.template.text(table), pick.template.sole_field
        what = ("paths" if table.names == ["0"] else f"field {text}") if is_field else repr(text)
        if pick.fit.rivals:
            places = pick.fit.places[:1] + pick.fit.rivals
            raise limits.Unreadable(
                f"fits under {some(map(_folder, places), ' and under ')} alike ({what}); "
                f"choose with {' or '.join(map(base_flag, places[:_SHOWN]))}, or give several"
            )
        what += "" if pick.has_files or not pick.hits else " (folders)"
        sources.setdefault(where(pick), []).append(what)
    text = " and ".join(f"{some(whats)} {place}" for place, whats in sources.items())
    text += "".join(f", such as {min(pick.files)[:100]!r}" for pick in picks[:1] if pick.files)
    used = {field for pick in picks for field in pick.template.fields}
    for sample in detector.path_like if detector else ():
        if sample.name not in used and (len(sample.entries) > 1 or table.length == 1):
            text += (
                f"; not field {{{table.title(sample.name)}}}, such as {sample.entries[-1]!r:.80}"
            )
    return text


def nothing_found(detector: Detector, lost: Sample | None = None) -> str:
    origin = detector.survey.view.origin
    if lost := lost or next(iter(detector.path_like), None):
        return (
            f"lists files such as {lost.entries[-1][:200]!r}, but none was found in {origin}; "
            "say where they are with --base, --template or --replace-prefix"
        )
    if not detector.table.length:
        return "is empty: it has a header, but no rows"
    return f"names no file in {origin}; {ask_for_template(detector.table)}, {limits.SELF}"


def ask_for_template(table: Table) -> str:
    return f"build paths from its fields ({_fields(table)}) with --template"


def lacking_fields(table: Table) -> str:
    return f"lacks a field that --template uses; it has {_fields(table)}, numbered from {{0}}"


def some(phrases: Iterable[str], joint: str = " and ", most: int = _SHOWN) -> str:
    phrases = list(dict.fromkeys(phrases))
    return joint.join(phrases[:most] + [f"{len(phrases) - most} more"] * (len(phrases) > most))


def where(pick: Pick) -> str:
    text = "under " + some(map(_folder, pick.fit.places), " and " if pick.fit.in_each else " or ")
    dropped = some(place.dropped for place in pick.fit.places if place.dropped)
    return f"{text} in place of {dropped}" if dropped else text


def base_flag(place: Place) -> str:
    return f"--base {shlex.quote(place.base or '.')}"


def _fields(table: Table) -> str:
    return some((f"{{{table.title(name)[:40]}}}" for name in table.names), ", ", _SHOWN * 3)


def _folder(place: Place) -> str:
    return f"{place.base}/" if place.base else "the origin's root"
