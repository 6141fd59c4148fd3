"""Times the loading of each batch, in whichever worker or thread does it.

The `fetch` event holds `threads` (ids as the mount sees them), `start`, `end`, `indices`, and
`stamps`: when work on each index began, or nothing if the dataset took them all at once. The mount
knows when each file was opened and by whom, so together they tell which files make which sample,
whatever library opens them. Its reads likewise tell a sample's place in a large file: for that,
`taken` is when the last sample was done and collating began, and `rows` has the indices in the
dataset under a `Subset`, if there is one. `cpu` and `queued` are the nanoseconds that the thread
ran and waited for a core, `process_cpu` those of all the process's threads.
"""

from __future__ import annotations

import operator
import os
import sys
import time
from typing import Any, Iterator

from .link import link
from .peek import as_indices

_FIRST_PID_NAMESPACE = "pid:[4026531836]"  # a constant of the kernel

_PLAIN_MODULES = ("builtins", "numpy", "torch")  # looking into these runs none of the script's code

_mount_thread_ids: dict[int, int] = {}


class Fetch:
    """One call of a fetcher. Hand it `index` in place of the original."""

    def __init__(self, fetcher: Any, index: Any) -> None:
        self._thread = _thread_id()
        self._dataset_id = id(fetcher.dataset)
        self._indices = as_indices(index) or []
        self._rows = _rows(fetcher.dataset, self._indices)
        self._stamps: list[int] = []
        self.index = index
        if type(index) is list and fetcher.auto_collation and _takes_in_turn(fetcher.dataset):
            self.index = _StampingList(index, self._stamps)
        self._start = _clocks()

    def report(self) -> None:
        end = _clocks()
        cpu, queued, process_cpu = (
            after - before for before, after in zip(self._start[1:], end[1:])
        )
        is_whole = len(self._stamps) == len(self._indices) + 1
        link.send(
            "fetch",
            threads=[self._thread, *_helper_threads(self._thread)],
            dataset_id=self._dataset_id,
            indices=self._indices,
            rows=self._rows,
            stamps=self._stamps[:-1] if is_whole else [],
            taken=self._stamps[-1] if is_whole else None,
            start=self._start[0],
            end=end[0],
            cpu=cpu,
            queued=queued,
            process_cpu=process_cpu,
        )


class _StampingList(list):
    """Notes the time as each item is taken, and at the end. Only PyTorch's code sees one."""

    def __init__(self, items: list[Any], stamps: list[int]) -> None:
        super().__init__(items)
        self._stamps = stamps

    def __iter__(self) -> Iterator[Any]:
        for item in super().__iter__():
            self._stamps.append(time.monotonic_ns())
            yield item
        self._stamps.append(time.monotonic_ns())


def _rows(dataset: Any, indices: list[int]) -> list[int] | None:
    subset, rows = sys.modules["torch.utils.data.dataset"].Subset, None
    while type(dataset) is subset and type(dataset.indices).__module__ in _PLAIN_MODULES:
        try:
            rows = [operator.index(dataset.indices[index]) for index in rows or indices]
        except (LookupError, TypeError):  # for the script to meet, or no numbers
            return None
        dataset = dataset.dataset
    return rows


def _takes_in_turn(dataset: Any) -> bool:
    """Whether each index is taken from the list just before its sample is loaded."""
    batched = getattr(type(dataset), "__getitems__", None)
    subset = sys.modules["torch.utils.data.dataset"].Subset
    if batched is not None and batched is getattr(subset, "__getitems__", None):
        dataset = dataset.dataset
    return not getattr(dataset, "__getitems__", None)


def _clocks() -> tuple[int, int, int, int]:
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as counters:
            queued_ns = int(counters.read(128).split()[1])
    except FileNotFoundError:  # a kernel without scheduler statistics
        queued_ns = 0
    return time.monotonic_ns(), time.thread_time_ns(), queued_ns, time.process_time_ns()


def _thread_id() -> int:
    """This thread's id in the daemon's eyes, which in a container is not its own."""
    own = int(os.readlink("/proc/thread-self").rpartition("/")[2])
    if own not in _mount_thread_ids:
        contained = os.readlink("/proc/self/ns/pid") != _FIRST_PID_NAMESPACE
        mountpoint = link.sync().get("mountpoint") if contained else None
        _mount_thread_ids[own] = (mountpoint and _ask_mount(mountpoint)) or own
    return _mount_thread_ids[own]


def _helper_threads(loading: int) -> list[int]:
    """In a worker, all threads work for the batch: some decoders open files from their own."""
    if loading != os.getpid() or not sys.modules["torch.utils.data"].get_worker_info():
        return []
    return [thread for thread in map(int, os.listdir("/proc/self/task")) if thread != loading]


def _ask_mount(mountpoint: str) -> int | None:
    import runpy

    package = __file__.rpartition("/orders/")[0]
    channel = runpy.run_path(os.path.join(package, "channel.py"))
    try:
        with channel["Channel"](mountpoint) as session:
            return session.call("whoami")["pid"]
    except channel["ChannelError"]:
        return None
