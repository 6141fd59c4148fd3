"""`warm`: checks every file of a plan against the origin, and stores as much of its head as fits.

How much that is, `plan.room` says: never more than the plan's share of a full cache, and nothing
that its own reader's earlier epochs need. What it leaves is the look-ahead's.
"""

from __future__ import annotations

import array
import errno
import math
import os
import stat
import threading
import time
from collections import Counter
from typing import Any

import numpy as np

from cachefs.cache.blocks import BlockCache
from cachefs.cache.space import Space
from cachefs.cache.usage import Usage
from cachefs.channel import PLAN_COUNTS
from cachefs.errors import AT_ORIGIN
from cachefs.fetch.blocks import Written
from cachefs.fetch.prefetch import Prefetcher
from cachefs.origin.workers import Backlog
from cachefs.plan.plan import Plan
from cachefs.state.columns import DIRTY
from cachefs.state.health import Health
from cachefs.state.invalidations import Invalidations
from cachefs.state.mount import MountState
from cachefs.state.tables import Stored
from cachefs.tree.checkpoint import Checkpoints
from cachefs.tree.paths import MISSING, OUTSIDE, Paths

_FORBIDDEN = -2  # in place of an entry, like MISSING and OUTSIDE
_EXAMPLES = 5
_QUEUED_BLOCKS = 256
_LIST_PAUSE_S = 0.2
_HEAD_START_FILES = 20_000  # keeps a slow origin busy until the longest list has arrived
_GRANTED_SHARE = 0.9  # of the free space at a time, as metadata grows along with the content


class Warming:
    def __init__(
        self,
        state: MountState,
        prefetcher: Prefetcher,
        cache: BlockCache,
        space: Space,
        usage: Usage,
        checkpoints: Checkpoints,
        invalidations: Invalidations,
        health: Health,
        filling: set[Plan],
        plan: Plan,
        paths: Paths,
    ) -> None:
        """The plan is in `filling` until this is done, even if another has taken its place."""
        self._tables, self._prefetcher, self._cache = state.tables, prefetcher, cache
        self._space, self._usage, self._checkpoints = space, usage, checkpoints
        self._invalidations, self._health, self._paths = invalidations, health, paths
        self.plan, self._filling = plan, filling
        self.done = threading.Event()
        self.cancelled = False
        self._grown, self._caught_up = threading.Event(), threading.Event()
        self._lock = threading.Lock()
        self._backlog = Backlog()
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, list[str]] = {"missing": [], "failed": [], "outside": []}
        self._folders: list[str] = []
        self._unfinished: dict[int, int] = {}  # node -> its blocks still on their way
        self._began_at = time.monotonic()
        self._position = 0
        self._stored_to = 0  # the length of the head that fitted
        self._granted_bytes = self._head_bytes = 0
        self._rivals = 0  # how many plans there were at the last grant
        self._is_full = False
        self._fetched = array.array("I")  # nodes
        self._refused = 0  # files that were left because the cache's disk takes nothing
        self.failure: Exception | None = None  # one that is not the origin's
        self.disk_failure: Exception | None = None
        filling.add(plan)
        try:
            threading.Thread(target=self._run, name="warm", daemon=True).start()
        except RuntimeError:
            filling.discard(plan)
            raise

    def wake(self) -> None:
        """The plan has grown, or was sealed."""
        self._caught_up.clear()
        self._grown.set()

    def stop(self) -> None:
        self.cancelled = True
        self.wake()

    def wait(self, timeout_s: float) -> None:
        """Until it is done, or has dealt with all of an unsealed plan."""
        (self.done if self.plan.sealed else self._caught_up).wait(timeout_s)

    def note_unregistered(self, path: bytes) -> None:
        self._note("missing", path, count=0)

    def progress(self) -> dict[str, Any]:
        with self._lock:
            idle = self._position == len(self.plan) and not self._backlog.count
            folders, self._folders = self._folders, []
            return {
                **{name: self._counts[name] for name in PLAN_COUNTS},
                "files": len(self.plan) - self._counts["folders"],
                "examples": {kind: list(paths) for kind, paths in self._examples.items()},
                "folders": folders,
                "idle": idle,
                "done": self.done.is_set(),
            }

    def _run(self) -> None:
        plan = self.plan
        try:
            while not self.cancelled:
                stop = self._position + self._prefetcher.batch_files
                if self._prefetcher.pace.has_arm and self._position < len(plan):
                    self._wait_for_the_list(stop)
                if _HEAD_START_FILES <= self._position < len(plan) / 5:
                    self._wait_for_the_list(math.inf)  # checks would slow its intake
                self._grown.clear()
                sealed = plan.sealed or self.cancelled
                if self._position < len(plan):
                    with self._health.work.under_way():  # it holds nodes while it waits for room
                        self._take(min(stop, len(plan)))
                elif sealed:
                    break
                elif self._backlog.wait(0, 0.005):
                    self._caught_up.set()
                    self._grown.wait()
            self._backlog.wait()
            with self._usage.lock:
                if plan.paused and not self.cancelled:
                    plan.paused, plan.fetched_to = False, self._stored_to
            self._invalidations.wait_until_sent()
            self._commit()
        except Exception as error:
            self.failure = error
        finally:
            self._filling.discard(plan)
            self.done.set()

    def _commit(self) -> None:
        """Count only what the cache's disk has taken."""
        unsaved = self._checkpoints.flush()
        refusal = self._cache.refusal_since(self._began_at)
        if refusal or (unsaved and unsaved.errno != errno.ENOSPC):
            nodes = np.array(self._fetched, int)
            lost = nodes[self._tables.how_stored(nodes) != Stored.WHOLE]
            lost_bytes = int(np.asarray(self._tables.sizes)[lost].sum())
            with self._lock:
                self._counts.subtract({"fetched": len(lost), "fetched_bytes": lost_bytes})
                self._counts.update(deferred=len(lost), unstored=len(lost) + self._refused)
            if self._counts["unstored"] or not refusal:
                self.disk_failure = refusal or unsaved

    def _take(self, stop: int) -> None:
        prefetcher, start = self._prefetcher, self._position
        listed = self.plan.files[start:stop].tolist()
        resolved = prefetcher.each(self._resolve, listed)
        chosen: list[tuple[int, list[range]]] = []
        if len(self._usage.follower.plans) != self._rivals:
            self._granted_bytes = 0
        for position, (entry, found) in enumerate(zip(listed, resolved, strict=True), start):
            if node := self._file_node(position, entry, found):
                self._choose(node, chosen)
            if not self._is_full:
                self._stored_to = position + 1
        self._hand_over(chosen)
        self._position = stop
        self._backlog.wait(min(_QUEUED_BLOCKS, prefetcher.batch_files // 2))

    def _resolve(self, entry: int) -> int:
        found = MISSING if self.cancelled else self._paths.resolve(entry, self._began_at)
        if found > 0 and not self._paths.may_read(found):
            return _FORBIDDEN
        if found > 0:
            self._prefetcher.prove(self._tables.entry_node[found])
        return found

    def _file_node(self, position: int, entry: int, found: int | OSError) -> int:
        """The node to fetch for a position; anything but a file is counted and gives 0."""
        tables = self._tables
        if found == _FORBIDDEN:
            self._note("missing", entry)
            with self._usage.lock:
                self._counts["forbidden"] += 1
                self.plan.replace(position, MISSING)
            return 0
        if isinstance(found, OSError) or found in (MISSING, OUTSIDE):
            kind = "outside" if found == OUTSIDE else "failed" if found else "missing"
            self._note(kind, entry)
            self._note_blame(found)
            return 0
        node = tables.entry_node[found]
        if stat.S_ISDIR(tables.modes[node]):
            with self._lock:
                self._counts["folders"] += 1
                self._folders.append(os.fsdecode(tables.path(found)))
            return 0
        if not stat.S_ISREG(tables.modes[node]):
            self._note("missing", entry)
            return 0
        if tables.node_entry[node] != entry:
            with self._usage.lock:
                self.plan.replace(position, tables.node_entry[node])
        return node

    def _choose(self, node: int, chosen: list[tuple[int, list[range]]]) -> None:
        prefetcher = self._prefetcher
        if self._tables.has(node, DIRTY):
            self._counts.update(deferred=1, busy=1)
            return
        blocks = [] if node in self._unfinished else prefetcher.lacking(node)
        if not blocks:
            self._counts["cached"] += 1
            self._head_bytes += self._tables.sizes[node]
            return
        cost = prefetcher.cost(node, blocks)
        while cost > self._granted_bytes and not self._is_full:
            self._hand_over(chosen)
            self._granted_bytes = self._grant(cost)
            self._is_full = cost > self._granted_bytes
        if self._is_full or not self._cache.is_accepting:
            self._counts["deferred"] += 1
            self._refused += not self._is_full
            # A large file's own head may still fit.
            blocks = blocks[: len(blocks) * max(self._granted_bytes, 0) // cost]
            self._granted_bytes = 0
            if not blocks or not self._cache.is_accepting:
                return
        else:
            self._unfinished[node] = len(blocks)
            self._granted_bytes -= cost
            self._head_bytes += cost
        chosen.append((node, blocks))

    def _hand_over(self, chosen: list[tuple[int, list[range]]]) -> None:
        self._prefetcher.fetch(chosen, self._backlog, lambda: not self.cancelled, self._report)
        chosen.clear()

    def _grant(self, needed_bytes: int) -> int:
        """How many more bytes may be fetched before asking again."""
        usage = self._usage
        if self._head_bytes:  # only the store knows what compression and its own pages make of it
            self._backlog.wait()
            self._cache.flush()
        capacity, unstored = self._space.capacity_bytes, self._prefetcher.unstored_bytes
        free = int((capacity - unstored - self._space.live_bytes) * _GRANTED_SHARE)
        with usage.lock:
            self._rivals = len(usage.follower.plans)
            free = usage.room.free_for_warm(free)
        if free >= needed_bytes:
            return free
        self._wait_for_the_list(math.inf)  # or its later files would look unwanted
        with usage.lock:
            usage.catch_up()
            unstored = self._prefetcher.unstored_bytes
            return usage.room.for_warm(self.plan, capacity, self._head_bytes, unstored)

    def _wait_for_the_list(self, length: float) -> None:
        """While paths are still streaming in, which is far quicker than fetching them."""
        while not (self.plan.sealed or self.cancelled) and len(self.plan) < length:
            self._grown.clear()
            if not self.plan.sealed and not self._grown.wait(_LIST_PAUSE_S):
                return

    def _report(self, node: int, size: int, error: Exception | None) -> None:
        with self._lock:
            self._counts["fetched_bytes"] += size
            left = self._unfinished.pop(node, None)
            if left is None:
                return
            if error is None and left > 1:
                self._unfinished[node] = left - 1
            elif error is None:
                self._counts["fetched"] += 1
                self._fetched.append(node)
            elif isinstance(error, Written):
                self._counts.update(deferred=1, busy=1)
        if isinstance(error, OSError):
            self._note_blame(error)
            kind = "missing" if isinstance(error, FileNotFoundError) else "failed"
            entry = self._tables.node_entry[node]
            self._note(kind, entry if self._paths.may_know(entry) else 0)

    def _note_blame(self, outcome: object) -> None:
        if isinstance(outcome, OSError) and outcome.filename != AT_ORIGIN:
            self.failure = outcome

    def _note(self, kind: str, subject: int | bytes, count: int = 1) -> None:
        with self._lock:
            self._counts[kind] += count
            if subject and len(self._examples[kind]) < _EXAMPLES:
                path = subject if isinstance(subject, bytes) else self._tables.path(subject)
                self._examples[kind].append(os.fsdecode(path))
