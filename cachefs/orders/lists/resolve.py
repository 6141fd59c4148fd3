"""Every entry of a table to its files, in order, once detection has chosen the fields.

A batch of clean names is rewritten whole, without a look at the origin: the daemon will look
anyway. Only an entry that may mean several things is probed.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain, groupby, takewhile
from typing import cast

from cachefs.channel import below
from cachefs.orders.lists import limits, spelling
from cachefs.orders.lists.detect import Pick
from cachefs.orders.lists.folders import Folder, expand
from cachefs.orders.lists.survey import Hit
from cachefs.orders.lists.table import Cell, entries
from cachefs.orders.lists.view import FILE, FOLDER, MISSING, Mapper, Tally, View

_ODD = (*"{\\\"'`#:\t\n\r\v\f", "_OP_")
_ODD_AT_A_SLASH = ("//", "/.", "/ ", " /")
_HABIT_ENTRIES = 16  # a repair that so many sampled entries needed is made without asking
_FEW_EXTENSIONS = 8


class Resolver:
    def __init__(self, view: View, mapper: Mapper, tally: Tally) -> None:
        self._view, self._mapper, self._tally = view, mapper, tally
        self._expanded: str | None = None  # the last entry was this folder, or lay in it
        self._last = ""
        self._walked: set[str] = set()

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
            flat = [t for row in zip(*targets, strict=True) for ts in row for t in ts]
            steps = self._steps(flat, once=len(picks[0].sample.table.names) > 1)
            batches = expand(self._view, steps, self._tally)
        if len(picks) == 1 and any(map(spelling.PLACE_IN_FILE.search, picks[0].hits)):
            batches = map(self._once_each, batches)  # thousands of entries point into one archive
        return filter(None, batches)

    def _rewrite(self, pick: Pick, cells: Sequence[Cell]) -> list[list[str]]:
        """The paths for each place, or nothing if some entry needs a closer look."""
        fit = pick.fit
        if pick.has_folders or (len(fit.places) > 1 and not fit.in_each):
            return []
        names = cast("Sequence[str]", cells)
        try:
            text = "\0".join(names) + "\0"
        except TypeError:  # a cell with several entries
            return []
        if not text.isascii() or text.count("\0") != len(names) or any(o in text for o in _ODD):
            return []
        if len(pick.extensions) > _FEW_EXTENSIONS:
            if not all(map(spelling.extension, names)):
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

    def _targets(self, pick: Pick, cells: Sequence[Cell]) -> list[list[Hit]]:
        """What each row's cell stands for. Tallies what stands for nothing."""
        places = pick.fit.places
        always_ask = pick.has_folders or (len(places) > 1 and not pick.fit.in_each)
        written = ((row, entry) for row, cell in enumerate(cells) for entry in entries(cell))
        listed = [(row, name) for row, entry in written for name in self._spelled_out(entry, pick)]
        questions = []
        for _, entry in listed:
            names = spelling.spellings(entry)
            unusual = bool(pick.extensions) and not entry.endswith(tuple(pick.extensions))
            names += spelling.without_remark(entry) if unusual else []
            ask = always_ask or unusual or entry.endswith("/") or _may_be_noise(pick, entry)
            questions += [(self._mapper.paths(names, place), ask) for place in places]
        answers = self._answer(questions)

        targets: list[list[Hit]] = [[] for _ in cells]
        for i, (row, entry) in enumerate(listed):
            each = dict.fromkeys(answers[i * len(places) : (i + 1) * len(places)])
            present = [target for target in each if target.kind != MISSING]
            targets[row] += present
            if not present and _may_be_noise(pick, entry):
                continue
            absent = [target for target in each if target.kind == MISSING]
            for target in absent if pick.fit.in_each else [] if present else absent[:1]:
                self._tally.add(MISSING, target.path or spelling.plainest(entry))
        return targets

    def _spelled_out(self, entry: str, pick: Pick) -> list[str]:
        """A brace range's names, unless a file is really called so."""
        if names := spelling.expansions(entry):
            literal = [p for place in pick.fit.places for p in self._mapper.paths([entry], place)]
            return [entry] if self._view.kinds(literal).strip(MISSING) else names
        return [entry]

    def _answer(self, questions: list[tuple[list[str], bool]]) -> list[Hit]:
        """For each list of candidates, the first that exists. A lone one is probed if asked."""
        undecided = [i for i, (paths, ask) in enumerate(questions) if ask or len(paths) != 1]
        answers = [
            Hit(ps[0], MISSING if ask else FILE) if len(ps) == 1 else Hit("", MISSING)
            for ps, ask in questions
        ]
        attempt = 0
        while undecided := [i for i in undecided if attempt < len(questions[i][0])]:
            paths = [questions[i][0][attempt] for i in undecided]
            for i, path, kind in zip(undecided, paths, self._view.kinds(paths), strict=True):
                if kind != MISSING:
                    answers[i] = Hit(path, kind)
            undecided = [i for i in undecided if answers[i].kind == MISSING]
            attempt += 1
        return answers

    def _steps(self, targets: list[Hit], once: bool) -> list[list[str] | Folder]:
        """What follows a folder and lies in it is not planned twice, nor if `once` is a folder."""
        steps: list[list[str] | Folder] = []
        for path, kind in _without_headings(targets):
            if self._expanded is not None and below("/" + path, "/" + self._expanded):
                continue
            self._expanded = path if kind == FOLDER else None
            if kind == FOLDER:
                steps += [] if path in self._walked else [Folder(path)]
                self._walked.update([path] if once else [])
            elif steps and isinstance(steps[-1], list):
                steps[-1].append(path)
            else:
                steps.append([path])
        return steps

    def _once_each(self, paths: list[str]) -> list[str]:
        runs = [path for path, _ in groupby([self._last, *paths])]
        self._last = runs[-1]
        return runs[1:]


def _without_headings(targets: list[Hit]) -> list[Hit]:
    """`find` and `tar -t` list a folder and then its files, whose order and choice must stand."""
    kept: list[Hit] = []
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
    repaired = [
        (e, hit) for e, hit in pick.hits.items() if type(e) is str and spelling.tidy(e) != e
    ]
    if len(repaired) < _HABIT_ENTRIES or any(hit.path.endswith(e) for e, hit in repaired):
        return cells
    return [spelling.tidy(cell) if isinstance(cell, str) else cell for cell in cells]


def _may_be_noise(pick: Pick, entry: str) -> bool:
    """Whether `entry`, if the origin lacks it, was never meant as a path."""
    if isinstance(entry, spelling.Fragment):
        return spelling.extension(entry) not in map(spelling.extension, pick.hits)
    if entry.lstrip().startswith("#") or spelling.is_placeholder(entry):
        return True
    return bool(pick.extensions) and not pick.has_folders and not any(map(str.isalpha, entry))
