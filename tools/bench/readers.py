"""The loads: reader processes that start together, on a cold machine, and check what they get."""

from __future__ import annotations

import gc
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from tools.bench import BenchError, machine
from tools.bench.datasets import Files
from tools.bench.systems import System

PREFETCHED_BATCHES = 2  # per worker, as in PyTorch's DataLoader
PATIENCE_S = 120
_KEEP_EVERY = 64  # idle readers keep one file in so many whole, and both ends of the others
_END_BYTES = 16


class Epoch(NamedTuple):
    files: int
    seconds: float
    waited_s: float  # inside open, read and close, summed over readers

    @property
    def files_per_s(self) -> float:
        return self.files / self.seconds

    @property
    def wait_us(self) -> float:
        return self.waited_s / self.files * 1e6


class Training(NamedTuple):
    seconds: float
    first_batch_s: float
    utilisation: float  # share of the time after the first batch that the accelerator worked
    results: list[Any]


@contextmanager
def workers(count: int, work: Callable[[int, Connection], None]) -> Iterator[list[Connection]]:
    """Forks `count` processes that run `work(rank, pipe)`, and gives their pipes' other ends."""

    def main(rank: int, pipe: Connection) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        try:
            work(rank, pipe)
        except Exception as error:
            pipe.send(BenchError(f"a reader failed: {error!r}"))
        pipe.poll(None)  # stay until killed: an exit costs time that another reader would pay

    gc.collect()  # a child that collected one of PyAV's codecs would wait for its threads forever
    context = multiprocessing.get_context("fork")
    processes, pipes = [], []
    try:
        for rank in range(count):
            ours, theirs = context.Pipe()
            process = context.Process(target=main, args=(rank, theirs), daemon=True)
            process.start()
            theirs.close()
            processes.append(process)
            pipes.append(ours)
        yield pipes
    finally:
        for process in processes:
            process.kill()
        for process, pipe in zip(processes, pipes, strict=True):
            process.join()
            pipe.close()


def receive(pipe: Connection) -> Any:
    if not pipe.poll(PATIENCE_S):
        raise BenchError(f"a reader hangs: no word from it for {PATIENCE_S} s")
    try:
        message = pipe.recv()
    except EOFError:
        raise BenchError("a reader died") from None
    if isinstance(message, BenchError):
        raise message
    return message


def everyone(pipes: Sequence[Connection]) -> list[Any]:
    """Lets every worker take its next step, and returns what each then reports."""
    for pipe in pipes:
        pipe.send(None)
    return [receive(pipe) for pipe in pipes]


def read_epoch(
    system: System,
    dataset: Files,
    order: Sequence[int],
    readers: int = 1,
    work_s: float = 0.0,
    head_bytes: int | None = None,
    cold: bool = True,
    ram_bytes: int | None = None,
) -> Epoch:
    """Readers take turns through `order`, and keep a core busy for `work_s` after each file.

    With `ram_bytes`, they and the system's own processes share a cgroup with only so much RAM.
    """
    clock = time.perf_counter

    def read(rank: int, pipe: Connection) -> None:
        numbers = order[rank::readers]
        paths = [f"{system.root}/{path}" for path in dataset.paths(numbers)]
        kept, waited_s = [], 0.0
        pipe.recv()
        pipe.send(os.getpid())
        pipe.recv()
        for index, path in enumerate(paths):
            start = clock()
            with open(path, "rb") as file:
                data = file.read(head_bytes)
            end = clock()
            waited_s += end - start
            kept.append(data if index % _KEEP_EVERY == 0 else _ends(data))
            if work_s:
                _work(work_s)
        pipe.send(waited_s)
        pipe.recv()
        for number, sample in zip(numbers, kept, strict=True):
            expected = dataset.content(number)[:head_bytes]
            if sample not in (_ends(expected), expected):
                raise BenchError(f"wrong bytes in {system.root}/{dataset.path(number)}")
        pipe.send("checked")

    dataset.content(0)  # builds the tables behind it once, not in each reader
    with workers(readers, read) as pipes:
        with ExitStack() as limit:
            pids = everyone(pipes)
            if ram_bytes:
                limit.enter_context(machine.memory_limit(pids + system.pids(), ram_bytes))
            if cold:
                system.chill()
                machine.touch_memory(min(len(order) * dataset.file_bytes, machine.GIB))
            start = clock()
            waited_s = sum(everyone(pipes))
            seconds = clock() - start
        everyone(pipes)
    return Epoch(len(order), seconds, waited_s)


def _work(seconds: float) -> None:
    """By this thread's CPU time, so that a loader which has to share its core takes longer."""
    until = time.thread_time() + seconds
    while (left_s := until - time.thread_time()) > 0:
        end = time.perf_counter() + left_s
        while time.perf_counter() < end:
            pass


def _ends(data: bytes) -> tuple[int, bytes, bytes]:
    return len(data), data[:_END_BYTES], data[-_END_BYTES:]


def train(
    load: Callable[[int], Any],
    order: Sequence[int],
    chill: Callable[[], None],
    loaders: int,
    batch: int,
    step_s: float = 0.0,
) -> Training:
    """Imitates a DataLoader in front of an accelerator that needs `step_s` for each batch."""
    batches = [order[start : start + batch] for start in range(0, len(order), batch)]

    def serve(rank: int, pipe: Connection) -> None:
        pipe.recv()
        pipe.send("ready")
        for samples in batches[rank::loaders]:
            pipe.recv()
            pipe.send([load(sample) for sample in samples])

    with workers(loaders, serve) as pipes:
        everyone(pipes)
        chill()
        results, first_batch_s, stalled_s = [], 0.0, 0.0
        ahead = PREFETCHED_BATCHES * loaders
        start = time.perf_counter()
        for index in range(min(ahead, len(batches))):
            pipes[index % loaders].send(None)
        for index in range(len(batches)):
            asked = time.perf_counter()
            results += receive(pipes[index % loaders])
            if index == 0:
                first_batch_s = time.perf_counter() - start
            else:
                stalled_s += time.perf_counter() - asked
            if index + ahead < len(batches):
                pipes[index % loaders].send(None)
            time.sleep(step_s)
        seconds = time.perf_counter() - start
    return Training(seconds, first_batch_s, 1 - stalled_s / (seconds - first_batch_s), results)


def file_loader(system: System, dataset: Files) -> Callable[[int], None]:
    """A `load` for `train` that reads a file and compares it."""
    dataset.content(0)

    def load(number: int) -> None:
        with open(os.path.join(system.root, dataset.path(number)), "rb") as file:
            dataset.check(number, file.read())

    return load
