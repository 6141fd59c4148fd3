"""Folders to the files below them, depth first and in listing order, as `find -L` prints them.

Threads list the next few folders meanwhile, since each listing may wait for the origin. Only the
calling thread probes.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby, islice

from cachefs.orders.lists.view import FAILED, FOLDER, LINK, MISSING, Child, Tally, View, blobs, join

_THREADS = 8
_LOOK_AHEAD_STEPS = 32  # bounds the listings held in memory


@dataclass
class Folder:
    path: str
    linked: bool = False  # reached by a symlink, so possibly a loop
    listing: Future[tuple[int, list[Child]]] | None = None


def expand(view: View, steps: Iterable[list[str] | Folder], tally: Tally) -> Iterator[list[str]]:
    """Each step in turn: a run of files as it is, a folder as all that is below it."""

    def read(path: str) -> tuple[int, list[Child]]:
        return os.stat(view.local(path)).st_ino, list(view.children(path))

    pending = deque(steps)
    for blob in blobs([step.path for step in pending if isinstance(step, Folder)]):
        view.relist(blob)
    seen: set[int] = set()
    pool = ThreadPoolExecutor(_THREADS)
    try:
        while pending:
            for ahead in islice(pending, _LOOK_AHEAD_STEPS):
                if isinstance(ahead, Folder) and ahead.listing is None:
                    ahead.listing = pool.submit(read, ahead.path)
            step = pending.popleft()
            if not isinstance(step, Folder):
                yield step
                continue
            assert step.listing
            try:
                identity, children = step.listing.result()
            except OSError as error:
                absent = isinstance(error, FileNotFoundError | NotADirectoryError | PermissionError)
                tally.add(MISSING if absent else FAILED, step.path + "/")
                continue
            if not (step.linked and identity in seen):
                seen.add(identity)
                pending.extendleft(reversed(_steps(view, step.path, children)))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _steps(view: View, folder: str, children: list[Child]) -> list[list[str] | Folder]:
    links = [name for name, kind in children if kind == LINK]
    targets = view.kinds([join(folder, name) for name in links])
    linked = {name for name, kind in zip(links, targets, strict=True) if kind == FOLDER}
    steps: list[list[str] | Folder] = []
    for are_folders, run in groupby(children, lambda c: c[1] == FOLDER or c[0] in linked):
        if are_folders:
            steps += [Folder(join(folder, name), name in linked) for name, _ in run]
        else:
            steps.append([join(folder, name) for name, _ in run])
    return steps
