"""Whether a guessed reading may stand: it must explain most rows, with distinct files.

A weak guess that is accepted makes the user believe that a dataset is cached when it is not. Rows
that share files are no fault in themselves, as with the boxes of one image, so a reading that
explains little is weighed against what the other fields could name.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from itertools import chain, islice

from cachefs.orders.lists import explain
from cachefs.orders.lists.detect import Detector, Pick, Sample
from cachefs.orders.lists.folders import Folder, expand
from cachefs.orders.lists.hints import advice, find_hints, flag
from cachefs.orders.lists.spelling import extension, is_paperwork, plainest
from cachefs.orders.lists.survey import GOOD_SHARE
from cachefs.orders.lists.view import Tally

_FEW_FILES = 8
_ROWS_PER_MENTION = 100  # more than an image has boxes
_ID = re.compile(r"\s*[\w./-]*[^\W\d][\w./-]*\s*")


def objection(
    picks: Sequence[Pick], rows: int, detector: Detector, splits: Sequence[Detector] = ()
) -> str | None:
    """Why `picks` do not explain so many `rows`. `splits` are other ways to see their fields."""
    pick, survey = max(picks, key=lambda p: (p.has_files, len(p.files))), detector.survey
    used = {field for each in picks for field in each.template.fields}
    others = [sample for sample in detector.samples if sample.name not in used]
    named = {e for e in pick.sample.entries if extension(e) or not pick.extensions}
    if not pick.has_files:
        why = _against_folders(pick, rows, detector, others)
    elif (count := len(set(map(plainest, named)))) <= min(_FEW_FILES, rows / 2):
        why = _against_few_files(pick, count, rows, splits or [detector], others)
    else:
        why = None
    base, dropped = pick.fit.places[0]
    is_guess = not survey.bases and (dropped or base not in (*survey.near, detector.stated))
    if not why and is_guess and len(pick.hits) < len(named) * GOOD_SHARE:
        flags = " ".join(map(explain.base_flag, pick.fit.places))
        found = f"only {len(pick.hits)} of {len(named)} sampled entries are {explain.where(pick)}"
        return f"fits no folder well: {found}; if the rest are really missing, give {flags}"
    return why


def _against_few_files(
    pick: Pick, count: int, rows: int, splits: Sequence[Detector], others: Sequence[Sample]
) -> str | None:
    """A file may be only mentioned: in a title, as a licence, or as the source of each row."""
    cause = f"names only {explain.some(sorted(pick.files))} for {rows:,} rows"
    has_ids = any(_holds_ids(s) or (count == 1 and s.identifies_rows) for s in others)
    is_sparse = pick.expected_rows * 2 <= rows
    is_aside = any(map(is_paperwork, pick.files)) and (is_sparse or has_ids)
    is_aside |= count == 1 and pick.expected_rows * _ROWS_PER_MENTION < rows
    for split in splits:
        hints = find_hints(split, [s.name for s in split.samples if is_aside or _holds_ids(s)])
        files = hints[0].files if hints else set()
        is_apart = {*map(os.path.dirname, files)}.isdisjoint(map(os.path.dirname, pick.files))
        if len(files) > count and (is_aside or is_apart or is_sparse):
            return f"{cause}; {advice(hints)}"
    if lost := [s for s in others if s.looks_like_files and len(s.entries) > count * 2]:
        return f"{cause}, and {explain.nothing_found(splits[0], lost[0])}"
    return f"{cause}; {explain.ask_for_template(splits[0].table)}" if is_aside else None


def _against_folders(pick: Pick, rows: int, detector: Detector, others: list[Sample]) -> str | None:
    """A class label is a folder's name too, but the row means one file in it."""
    table, folders = detector.table, sorted(pick.files)
    is_first, is_sparse = pick.sample.name == table.names[0], pick.expected_rows * 2 < rows
    is_shared = bool(others) and not pick.sample.identifies_rows
    ids = [sample.name for sample in others if _holds_ids(sample)]
    if is_shared and is_first and not ids and len(folders) == pick.sample.distinct:
        files = chain.from_iterable(expand(detector.survey.view, map(Folder, folders), Tally()))
        if not any(islice(files, rows, None)) and not is_sparse:
            return None  # there are no more files than rows
    fields = ids if is_first and not is_shared else [sample.name for sample in others]
    hints = find_hints(detector, table.names if is_sparse else fields, folders)
    cause = f"names only folders ({explain.some(f or '.' for f in folders)}) for {rows:,} rows"
    if hints and len(hints[0].files) >= len(folders) + is_shared:
        return f"{cause}; {advice(hints)}; for whole folders, {flag(pick)}"
    is_as_written = len(folders) > 1 and (pick.sample.has_slashes or not others)
    has_ids = ids or any(sample.identifies_rows for sample in others)
    if (is_shared and has_ids) or (is_sparse and not is_as_written):
        return f"{cause}; {explain.ask_for_template(table)}; for whole folders, {flag(pick)}"
    return None


def _holds_ids(sample: Sample) -> bool:
    """Whether most rows have a word of their own here. Numbers may be counts or times."""
    words = list(filter(_ID.fullmatch, sample.entries))
    return len(words) * 2 > len(sample.entries) > 1 and sample.distinct * 2 > sample.filled
