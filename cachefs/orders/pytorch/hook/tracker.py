"""Follows one `DataLoader` iterator: finds each epoch's order and sends it to `cachefs run`.

Runs in the thread that iterates. The head of an order goes out before any worker hears of it; the
rest, and the next epoch's, follow a few milliseconds' worth at each step, so that a long list
stalls nothing and no thread is alive when workers fork. Every real batch is compared with what was
foreseen, which also shows where an endless loader's epochs begin.

The hook's events, by their `kind`. Times are `time.monotonic_ns()`, and paths are absolute.

pass      A loader starts over: `loader`, `dataset` (names), `dataset_id`, `streamed`, `sampled`
          (the sampler's length), `sharded`, `rank`, `workers` (pids), `persistent`, `omp_threads`,
          `places` (paths that the dataset mentions), `hints` (those that the script does).
epoch     `loader` starts on a new order. `foreseen`: it is the one sent as upcoming;
          `interrupted`: the one before was not finished.
order     More `indices` of the current or `upcoming` order of `loader`, with `guesses` at each
          one's paths; `last` ends it; `repeat`: the upcoming order is the current again.
ask       Wants `examples` for `loader` in the next sync's reply: null if it is too early to tell,
          none if the guesses are good.
refit     Ends the asking. If `found`, the orders are sent again with better guesses.
abandon   What was sent of `loader`'s order is wrong.
files     The `paths` that a worker's stream opens next, after those told before or `anew`; `last`.
step      The script waited for `loader` from `start` to `end`, for its `phase`: start, batch, end.
          `begins`: the batch is an epoch's first.
fetch     A batch was loaded; see `fetches.py`.
"""

from __future__ import annotations

import itertools
import os
import sys
import time
import weakref
from typing import Any, Iterator, Sequence

from .guesses import Examples, Guesser, length
from .lengths import sampler_length
from .link import link
from .peek import as_indices, peek
from .records import attributes, text
from .twins import Twin

PIECE_INDICES = 1024
MIN_PIECES_PER_STEP = 2
SENT_PER_READ = 8  # indices; how much faster than it is read an order goes out, at least
MIN_ORDER_INDICES = 256  # a shorter list is a sampler's small buffer, unless the epoch is as short
MAX_SURPRISES = 3  # batches in a row that were not foreseen, before a pass is given up
MAX_WRONG_FORECASTS = 2  # of the next epoch, in a row, before a loader gets no more
MAX_ASKS = 64  # for examples; one a step
MAX_HINTS = 64

_ADVICE = "cachefs.announce() or `cachefs warm` can give its order"


class _Names:
    """Readable names that agree between ranks, and pass on to an object's replacement."""

    def __init__(self) -> None:
        self._holders: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

    def of(self, holder: Any, label: str) -> str:
        for name, known in self._holders.items():
            if known is holder:
                return name
        names = (label if n == 1 else f"{label} #{n}" for n in itertools.count(1))
        name = next(name for name in names if name not in self._holders)
        if type(holder).__weakrefoffset__:
            self._holders[name] = holder
        return name


class _Identity:
    """Stands for a loader for as long as it or any of its iterators lives."""


class _History:
    """What outlives a loader's iterators."""

    def __init__(self) -> None:
        self.unfinished = False
        self.epoch: int | None = None
        self.epoch_step = 1
        self.upcoming_head: list[int] | None = None
        self.wrong_forecasts = 0
        self.asks_left = MAX_ASKS
        self.examples: Examples = []


_dataset_names, _loader_names = _Names(), _Names()
_identities: weakref.WeakKeyDictionary[Any, _Identity] = weakref.WeakKeyDictionary()
_histories: dict[str, _History] = {}
os.register_at_fork(after_in_child=_histories.clear)


class Tracker:
    def __init__(self, loader: Any) -> None:
        self._started_ns: int | None = time.monotonic_ns()
        self._ready_ns = 0
        self._dataset = dataset = loader.dataset
        self._streamed = isinstance(dataset, sys.modules["torch.utils.data"].IterableDataset)
        self._size = None if self._streamed else length(dataset)
        label = type(dataset).__name__ + (f"[{self._size}]" if self._size else "")
        self._dataset_name = _dataset_names.of(dataset, label)
        self._identity = _identities.setdefault(loader, _Identity())
        self._name = _loader_names.of(self._identity, label)
        self._history = _histories.setdefault(self._name, _History())
        self._persistent = bool(loader.persistent_workers)
        self._seed_generator = None if self._persistent else loader.generator
        self._index_sampler: Any = None
        self._sampler_iter: Any = None
        self._twin: Twin | None = None
        self._order: Sequence[Any] = ()
        self._position = 0
        self._batch_size = 0
        self._surprises = 0
        self._unsent: Iterator[None] = iter(())
        self._forecaster: Twin | None = None
        self._drawn = self._delivered = 0  # batches of this pass; workers keep the first ahead
        self._epoch_starts = {0}

    def starting(self) -> None:
        self._started_ns = self._started_ns or time.monotonic_ns()

    def before_index(self, iterator: Any) -> None:
        if iterator._sampler_iter is self._sampler_iter:
            return
        self._sampler_iter, self._index_sampler = iterator._sampler_iter, iterator._index_sampler
        self._order, self._position, self._surprises, self._unsent = (), 0, 0, iter(())
        self._drawn, self._delivered, self._epoch_starts = 0, 0, {0}
        self._guesser = Guesser(self._dataset, self._history.examples)
        link.send(
            "pass",
            loader=self._name,
            dataset=self._dataset_name,
            dataset_id=id(self._dataset),
            streamed=self._streamed,
            sampled=self._length(self._samplers()[-1]),
            sharded=any(map(_is_sharded, self._samplers())),
            rank=_rank(),
            workers=[getattr(worker, "pid", 0) for worker in getattr(iterator, "_workers", ())],
            persistent=self._persistent,
            omp_threads=os.environ.get("OMP_NUM_THREADS"),
            places=self._guesser.places,
            hints=_hints(self._dataset),
        )
        if self._streamed:
            link.sync()  # its workers tell the rest
        else:
            self._twin = Twin.of(self._index_sampler)

    def after_index(self, index: Any) -> None:
        if not self._streamed and self._surprises < MAX_SURPRISES:
            self._follow(as_indices(index))
        self._drawn += 1
        self._ready_ns = time.monotonic_ns()

    def before_batch(self) -> None:
        if self._started_ns:  # starting ends when the workers have their first indices
            self._send_step("start", self._started_ns, max(self._started_ns, self._ready_ns))
            self._started_ns = None
        if self._history.asks_left and self._delivered and len(self._order):
            self._ask_for_examples()
        pieces = max(MIN_PIECES_PER_STEP, SENT_PER_READ * self._batch_size // PIECE_INDICES)
        for _ in itertools.islice(self._unsent, pieces):
            pass

    def waited(self, phase: str, start_ns: int) -> None:
        begins = phase == "batch" and self._delivered in self._epoch_starts
        self._delivered += phase == "batch"
        self._send_step(phase, start_ns, time.monotonic_ns(), begins)

    def _send_step(self, phase: str, start_ns: int, end_ns: int, begins: bool = False) -> None:
        link.send("step", loader=self._name, phase=phase, start=start_ns, end=end_ns, begins=begins)

    def _follow(self, batch: list[int] | None) -> None:
        if batch is None:
            self._give_up("is not indexed by integers")
        elif not batch:
            return
        elif as_indices(self._order[self._position : self._position + len(batch)]) == batch:
            self._surprises = 0
            self._advance(len(batch))
        else:
            self._surprises += 1
            if self._surprises >= MAX_SURPRISES:
                kinds = " over ".join(type(sampler).__name__ for sampler in self._samplers())
                self._give_up(f"is sampled by {kinds}, whose order cannot be foreseen")
            else:
                self._begin_epoch(batch)

    def _ask_for_examples(self) -> None:
        history = self._history
        link.send("ask", loader=self._name)
        examples = link.sync().get("examples", {}).get(self._name)
        history.asks_left = history.asks_left - 1 if examples is None else 0
        if history.asks_left:
            return
        guesser = Guesser(self._dataset, examples) if examples else self._guesser
        link.send("refit", loader=self._name, found=guesser.fitted)
        if guesser.fitted:
            self._guesser, history.examples, history.upcoming_head = guesser, examples, None
            self._send_orders(_send_order(self._name, guesser, self._order))

    def _begin_epoch(self, batch: list[int]) -> None:
        twin, self._twin = self._twin, None  # it stands for the start of the pass only
        order = self._foresee(batch, twin)
        if order is None:
            return
        history = self._history
        foreseen = history.upcoming_head == as_indices(order[:PIECE_INDICES])
        if history.upcoming_head is not None and not history.unfinished:
            history.wrong_forecasts = 0 if foreseen else history.wrong_forecasts + 1
        epoch = twin.epoch if twin else None
        if epoch is not None and history.epoch is not None and not history.unfinished:
            history.epoch_step = epoch - history.epoch
        history.epoch, history.upcoming_head = epoch, None
        link.send("epoch", loader=self._name, foreseen=foreseen, interrupted=history.unfinished)
        if not history.unfinished and self._length(self._index_sampler) is None:  # it is endless
            self._epoch_starts.add(self._drawn)

        self._order, self._position, self._forecaster = order, 0, twin
        self._advance(len(batch))
        self._send_orders(iter(()) if foreseen else _send_order(self._name, self._guesser, order))

    def _send_orders(self, pieces: Iterator[None]) -> None:
        """The head of this epoch's now; the rest, and the next epoch's, over the coming steps."""
        next(pieces, None)
        link.sync()
        self._unsent, twin = pieces, self._forecaster
        if twin and self._history.wrong_forecasts < MAX_WRONG_FORECASTS:
            reseeds = twin.generator is not None and twin.generator is self._seed_generator
            forecast = _send_forecast(self._name, self._guesser, self._order, twin, reseeds)
            self._unsent = itertools.chain(pieces, forecast)

    def _foresee(self, batch: list[int], twin: Twin | None) -> Sequence[Any] | None:
        samplers = self._samplers()
        shards = max(attributes(each).get("num_processes", 1) for each in samplers)
        sizes = list(map(self._length, [*samplers, self._dataset]))
        enough = min(MIN_ORDER_INDICES, min(filter(None, sizes), default=0) // 2)
        order = peek(self._sampler_iter, batch, shards, enough, sizes[0] or 0)
        if twin and len(order or ()) != len(twin):
            order = twin.order()
            return order if as_indices(order[: len(batch)]) == batch else None
        return order

    def _advance(self, count: int) -> None:
        self._position += count
        self._batch_size = count
        self._history.unfinished = len(self._order) - self._position >= count

    def _give_up(self, reason: str) -> None:
        self._surprises, self._order, self._unsent = MAX_SURPRISES, (), iter(())
        self._history.upcoming_head = None
        link.send("abandon", loader=self._name)
        link.send("notice", text=f"{self._dataset_name} {reason}; {_ADVICE}")
        link.sync()

    def _length(self, sampler: Any) -> int | None:
        return sampler_length(sampler, self._dataset)

    def _samplers(self) -> list[Any]:
        """The loader's sampler and those that it wraps, outermost first."""
        chain = [self._index_sampler]
        while len(chain) < 8:
            held = attributes(chain[-1])
            inner = held.get("sampler", held.get("batch_sampler"))
            if inner is None:
                break
            chain.append(inner)
        return chain


# These generators are no methods: holding their tracker would make a cycle that keeps the dataset.


def _send_order(name: str, guesser: Guesser, order: Sequence[Any], **flags: bool) -> Iterator[None]:
    for start in range(0, len(order), PIECE_INDICES):
        indices = as_indices(order[start : start + PIECE_INDICES]) or []
        last = start + PIECE_INDICES >= len(order)
        guesses = guesser.files(indices)
        link.send("order", loader=name, indices=indices, guesses=guesses, last=last, **flags)
        yield


def _send_forecast(
    name: str, guesser: Guesser, current: Sequence[Any], twin: Twin, reseeds: bool
) -> Iterator[None]:
    history = _histories[name]
    order = twin.next_order(history.epoch_step, reseeds)
    if order:
        head = as_indices(order[:PIECE_INDICES])
        repeat = head == as_indices(current[:PIECE_INDICES])
        yield from _send_order(name, guesser, order, upcoming=True, repeat=repeat)
        history.upcoming_head = head


def _is_sharded(sampler: Any) -> bool:
    """Whether ranks split one dataset, so that what one learns of a sample holds for the others."""
    names = ("num_replicas", "num_processes", "world_size", "_world_size")
    return any(name in getattr(sampler, "__dict__", ()) for name in names)


def _hints(dataset: Any) -> list[str]:
    """Where else a dataset may get a folder from: the command line, and its module's variables."""
    module = sys.modules.get(type(dataset).__module__)
    variables = [value for name, value in vars(module or object).items() if name[:2] != "__"]
    words = [word.rpartition("=")[2] for word in sys.argv[1:]]
    paths = [os.path.abspath(each) for each in map(text, [".", *words, *variables]) if each]
    return list(dict.fromkeys(paths))[:MAX_HINTS]


def _rank() -> str | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return str(distributed.get_rank())
    return os.environ.get("RANK")
