"""For a table of ids: the templates that turn them into files, each tried against the origin."""

from __future__ import annotations

import os
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice

from cachefs.orders.lists.detect import Detector, Pick, Sample
from cachefs.orders.lists.spelling import is_paperwork
from cachefs.orders.lists.survey import GOOD_SHARE, MAX_DEPTH, spread
from cachefs.orders.lists.table import Part, Template
from cachefs.orders.lists.view import FOLDER, join

_LISTINGS = _FIELDS = _TRIED = 16  # on each level; of a row; of the templates
_FILES_PER_FOLDER, _ROWS_PER_FILE, _SHOWN = 8, 6, 4
_WORD = re.compile(r"[^\W_]+")

Row = dict[str, str]  # field by value


def find_hints(detector: Detector, ids: Sequence[str], folders: Sequence[str] = ()) -> list[Pick]:
    """Templates that use one of the fields `ids` and give most rows a file, the best first."""
    table, survey = detector.table, detector.survey
    votes: Counter[Template] = Counter()
    bare: Counter[Template] = Counter()  # left to the search of subfolders, which is slow
    for path, row in _named_after_rows(detector, ids, list(folders[:_LISTINGS])) if ids else ():
        path = next((path[len(b) + 1 :] for b in survey.bases if path.startswith(b + "/")), path)
        votes.update([_template(path, row, False), _template(path, row, True)])
        bare.update([_template(os.path.basename(path), row, False)])
    hints: list[Pick] = []
    for depth, ranked in (0, votes.most_common(_TRIED)), (MAX_DEPTH, bare.most_common(1)):
        samples = [Sample(table, t) for t, _ in ranked if set(t.fields) & set(ids) and not hints]
        tried = [Pick(sample, survey.fit(sample.entries, depth)) for sample in samples]
        for pick in sorted(tried, key=_rank, reverse=True):
            is_good = pick.has_files and pick.share > GOOD_SHARE and not pick.fit.rivals
            is_aside = all(map(is_paperwork, pick.files)) and not pick.sample.identifies_rows
            is_new = all(
                pick.files.isdisjoint(h.files) and len(h.files) < 2 * len(pick.files) for h in hints
            )
            hints += [pick] if is_good and is_new and not is_aside else []
    return hints[:_SHOWN]


def _rank(pick: Pick) -> tuple[int, bool, int]:
    """More files, samples before labels, and long ids before numbers that may fit by chance."""
    from_fields = len(min(pick.files, default="")) - sum(
        len(p.literal) for p in pick.template.parts
    )
    return len(pick.files), not any(map(is_paperwork, pick.files)), from_fields


def advice(hints: Sequence[Pick]) -> str:
    flags = " and/or ".join(flag(hint) for hint in hints)
    share = f"{hints[0].share:.0%} of sampled rows"
    return f"give {flags}, which finds {share}, such as {min(hints[0].files)}"


def flag(pick: Pick) -> str:
    return f"--template {shlex.quote(pick.template.text(pick.sample.table))}"


def _named_after_rows(
    detector: Detector, ids: Sequence[str], folders: list[str]
) -> Iterator[tuple[str, Row]]:
    """Files from a few listings whose names hold one of a row's ids, with that row."""
    table, subfolders = detector.table, detector.survey.subfolders
    rows_of: dict[str, list[int]] = {}
    for name in ids[:_FIELDS]:
        for i, cell in enumerate(table.column(name)):
            if isinstance(cell, str) and cell:  # an id may hold folders, or lack its zeros
                rows_of.setdefault(_unpadded(cell.strip().rpartition("/")[2]), []).append(i)

    def matches(folder: str, name: str) -> list[tuple[str, Row]]:
        stem = os.path.splitext(name.removesuffix(".gz"))[0]
        words = list(_WORD.finditer(stem))
        keys = [stem, *(stem[: word.end()] for word in reversed(words)), stem[1:]]
        keys += [stem[word.start() :] for word in words] + _WORD.findall(stem)
        key = next((k for k in map(_unpadded, keys + re.findall(r"\d+", stem)) if k in rows_of), "")
        rows = (
            {str(table.column(n)[i]).strip(): n for n in reversed(table.names[:_FIELDS])}
            for i in spread(rows_of.get(key, []), _ROWS_PER_FILE)
        )
        return [(join(folder, name), row) for row in rows]

    folders += subfolders.below(subfolders.below(folders[:2])[:_LISTINGS])[:_LISTINGS]
    folders += [
        folder for depth in range(MAX_DEPTH) for folder in subfolders.level(depth)[:_LISTINGS]
    ]
    for folder, children in zip(folders, subfolders.listings(folders), strict=True):
        found = filter(None, (matches(folder, name) for name, kind in children if kind != FOLDER))
        for pairs in islice(found, _FILES_PER_FOLDER):
            yield from pairs


def _unpadded(text: str) -> str:
    return text.lstrip("0") or "0" if text.isdecimal() else text


def _template(path: str, row: Row, freely: bool) -> Template:
    """`path` with the row's values put back as fields; in a folder, whole names unless `freely`."""
    row = {value.removeprefix("./"): field for value, field in row.items() if value}
    numbers = {_unpadded(value): field for value, field in row.items() if value.isdecimal()}
    texts = sorted((value for value in row if not value.isdecimal()), key=len, reverse=True)
    texts = [re.escape(t) if len(t) > 3 else rf"(?<![^\W_]){re.escape(t)}(?![^\W_])" for t in texts]
    parts, at, stem = [], 0, os.path.splitext(path)[0]
    for match in re.finditer("|".join([*texts, r"\d+"]), stem):
        text, (start, end) = match[0], match.span()
        is_whole = f"/{stem}"[start] == f"{stem}/"[end] == "/"
        field = row.get(text) or numbers.get(_unpadded(text))
        if field and (freely or is_whole or "/" not in stem[end:]):
            parts.append(Part(path[at:start], field, "" if text in row else f"0{len(text)}d"))
            at = end
    return Template((*parts, Part(path[at:])))
