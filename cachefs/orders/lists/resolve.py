"""Every entry of a table to its files, in order, once detection has chosen the fields.

A batch of clean names is rewritten whole, without a look at the origin: the daemon will look
anyway. Only an entry that may mean several things is probed.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain, groupby, takewhile
from typing import NamedTuple, cast

from cachefs.channel import below
from cachefs.orders.lists import limits
from cachefs.orders.lists.detect import Pick
from cachefs.orders.lists.folders import Folder, expand
from cachefs.orders.lists.placement import Mapper
from cachefs.orders.lists.spelling import (
    Fragment,
    extension,
    has_offset,
    is_placeholder,
    plainest,
    spellings,
    tidy,
    without_remark,
)
from cachefs.orders.lists.table import Cell, entries
from cachefs.orders.lists.tally import Tally
from cachefs.orders.lists.view import FILE, FOLDER, MISSING, View

_ODD_CHARACTERS = "\\\"'`#:\t\n\r\v\f"
_ODD_AT_A_SLASH = ("//", "/.", "/ ", " /")
_HABIT_ENTRIES = 16  # a repair that so many sampled entries needed is made without asking
_FEW_EXTENSIONS = 8


class _Target(NamedTuple):
    path: str
    kind: str


class Resolver:
    def __init__(self, view: View, mapper: Mapper, tally: Tally) -> None:
        self._view = view
        self._mapper = mapper
        self._tally = tally
        self._expanded: str | None = None  # the last entry was this folder, or lay in it
        self._last = ""

    def paths(
        self, picks: Sequence[Pick], columns: Sequence[Sequence[Cell]]
    ) -> Iterator[list[str]]:
        """`columns` holds each pick's cells. A row's paths stay together."""
        columns = [_apply_habit(*pair) for pair in zip(picks, columns, strict=True)]
        clean = [self._rewrite(*pair) for pair in zip(picks, columns, strict=True)]
        batches: Iterator[list[str]]
        if all(clean) and self._expanded is None:
            lists = list(chain.from_iterable(clean))
            batches = iter(lists if len(lists) == 1 else [list(chain(*zip(*lists, strict=True)))])
        else:
            targets = [self._targets(*pair) for pair in zip(picks, columns, strict=True)]
            steps = self._steps([t for row in zip(*targets, strict=True) for ts in row for t in ts])
            batches = expand(self._view, steps, self._tally)
        if len(picks) == 1 and any(map(has_offset, picks[0].fit.hits)):
            batches = map(self._once_each, batches)  # thousands of entries point into one archive
        return filter(None, batches)

    def _rewrite(self, pick: Pick, cells: Sequence[Cell]) -> list[list[str]]:
        """The paths for each place, or nothing if some entry needs a closer look."""
        fit = pick.fit
        if pick.has_folders or (len(fit.places) > 1 and not fit.in_each):
            return []
        try:
            text = "\0".join(cast("Sequence[str]", cells)) + "\0"
        except TypeError:  # a cell with several entries
            return []
        names = cast("Sequence[str]", cells)
        if not text.isascii() or text.count("\0") != len(names):
            return []
        if any(character in text for character in _ODD_CHARACTERS):
            return []
        if len(pick.extensions) > _FEW_EXTENSIONS:
            if not all(map(extension, names)):
                return []
        elif pick.extensions and sum(text.count(e + "\0") for e in pick.extensions) != len(names):
            return []  # the odd one out may be a folder, or no entry at all
        if max(map(len, names)) > limits.PATH_BYTES // 2:
            return []

        lead = ""
        if names[0].startswith(("/", ".")) or self._mapper.prefixes or fit.places[0].dropped:
            pairs = zip(min(names).split("/")[:-1], max(names).split("/")[:-1], strict=False)
            lead = "".join(name + "/" for name, _ in takewhile(lambda p: p[0] == p[1], pairs))
        text = ("\0" + text).replace("\0" + lead, "\0") if lead else "\0" + text
        slashed = text.replace("\0", "/")
        if lead.startswith(" ") or any(odd in slashed for odd in _ODD_AT_A_SLASH):
            return []
        folders = [self._mapper.folder_for(lead, place) for place in fit.places]
        if None in folders:
            return []
        return [
            text.replace("\0", f"\0{folder}").split("\0")[1:-1] for folder in dict.fromkeys(folders)
        ]

    def _targets(self, pick: Pick, cells: Sequence[Cell]) -> list[list[_Target]]:
        """What each row's cell stands for. Tallies what stands for nothing."""
        places = pick.fit.places
        always_ask = pick.has_folders or (len(places) > 1 and not pick.fit.in_each)
        listed = [(row, entry) for row, cell in enumerate(cells) for entry in entries(cell)]
        questions = []
        for _, entry in listed:
            names = spellings(entry)
            unusual = bool(pick.extensions) and not entry.endswith(tuple(pick.extensions))
            names += without_remark(entry) if unusual else []
            ask = always_ask or unusual or entry.endswith("/") or _may_be_noise(pick, entry)
            questions += [(self._mapper.paths(names, place), ask) for place in places]
        answers = self._answer(questions)

        targets: list[list[_Target]] = [[] for _ in cells]
        for i, (row, entry) in enumerate(listed):
            each = dict.fromkeys(answers[i * len(places) : (i + 1) * len(places)])
            present = [target for target in each if target.kind != MISSING]
            targets[row] += present
            if not present and _may_be_noise(pick, entry):
                continue
            absent = [target for target in each if target.kind == MISSING]
            for target in absent if pick.fit.in_each else [] if present else absent[:1]:
                self._tally.add(MISSING, target.path or plainest(entry))
        return targets

    def _answer(self, questions: list[tuple[list[str], bool]]) -> list[_Target]:
        """For each list of candidates, the first that exists. A lone one is probed if asked."""
        answers = []
        undecided = []
        for i, (candidates, ask) in enumerate(questions):
            if len(candidates) == 1 and not ask:
                answers.append(_Target(candidates[0], FILE))
            else:
                answers.append(_Target(candidates[0] if len(candidates) == 1 else "", MISSING))
                undecided.append(i)
        attempt = 0
        while undecided := [i for i in undecided if attempt < len(questions[i][0])]:
            paths = [questions[i][0][attempt] for i in undecided]
            for i, path, kind in zip(undecided, paths, self._view.kinds(paths), strict=True):
                if kind != MISSING:
                    answers[i] = _Target(path, kind)
            undecided = [i for i in undecided if answers[i].kind == MISSING]
            attempt += 1
        return answers

    def _steps(self, targets: list[_Target]) -> list[list[str] | Folder]:
        """What follows a folder and lies in it need not be planned twice."""
        steps: list[list[str] | Folder] = []
        for path, kind in _without_headings(targets):
            if self._expanded is not None and below("/" + path, "/" + self._expanded):
                continue
            self._expanded = path if kind == FOLDER else None
            if kind == FOLDER:
                steps.append(Folder(path))
            elif steps and isinstance(steps[-1], list):
                steps[-1].append(path)
            else:
                steps.append([path])
        return steps

    def _once_each(self, paths: list[str]) -> list[str]:
        runs = [path for path, _ in groupby([self._last, *paths])]
        self._last = runs[-1]
        return runs[1:]


def _without_headings(targets: list[_Target]) -> list[_Target]:
    """`find` and `tar -t` list a folder and then its files, whose order and choice must stand."""
    kept: list[_Target] = []
    next_entry = next_file = ""
    for target in reversed(targets):
        following = (next_entry, next_file)
        if target.kind != FOLDER or not all(below("/" + p, "/" + target.path) for p in following):
            kept.append(target)
        next_entry = target.path
        next_file = target.path if target.kind == FILE else next_file
    return kept[::-1]


def _apply_habit(pick: Pick, cells: Sequence[Cell]) -> Sequence[Cell]:
    """Spares a list with a backslash or a stray space on every line a probe for each."""
    repaired = [(e, hit) for e, hit in pick.fit.hits.items() if type(e) is str and tidy(e) != e]
    if len(repaired) < _HABIT_ENTRIES or any(hit.path.endswith(e) for e, hit in repaired):
        return cells
    return [tidy(cell) if isinstance(cell, str) else cell for cell in cells]


def _may_be_noise(pick: Pick, entry: str) -> bool:
    """Whether `entry`, if the origin lacks it, was never meant as a path."""
    if isinstance(entry, Fragment):
        return extension(entry) not in map(extension, pick.fit.hits)
    if entry.lstrip().startswith("#") or is_placeholder(entry):
        return True
    return bool(pick.extensions) and not pick.has_folders and not any(map(str.isalpha, entry))
