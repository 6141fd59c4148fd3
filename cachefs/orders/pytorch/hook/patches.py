"""The only changes made to PyTorch: wrappers that call the original once and pass its outcome on.

They hang on the iterator's base class, which loaders derived from `DataLoader` use as well.
"""

from __future__ import annotations

import functools
import time
import weakref
from typing import Any, Callable

from .fetches import Fetch
from .link import link
from .streams import Stream
from .tracker import Tracker

# Kept outside the iterators so that nothing of the hook is copied or pickled with them. A tracker
# must not refer to its iterator, whose workers stop only when the last reference goes.
_trackers: weakref.WeakKeyDictionary[Any, Tracker] = weakref.WeakKeyDictionary()
_streams: weakref.WeakKeyDictionary[Any, Stream] = weakref.WeakKeyDictionary()  # by fetcher


def install(dataloader: Any) -> None:
    """Patch the module `torch.utils.data.dataloader`: wholly, or not at all if it is unfamiliar."""
    iterator, fetch = dataloader._BaseDataLoaderIter, dataloader._utils.fetch
    wrappers: list[tuple[type, str, Callable[..., Any]]] = [
        (iterator, "__init__", _init),
        (iterator, "_reset", _reset),
        (iterator, "_next_index", _next_index),
        (iterator, "__next__", _next),
        (fetch._MapDatasetFetcher, "fetch", _fetch),
        (fetch._IterableDatasetFetcher, "fetch", _fetch_from_stream),
    ]
    methods = [(owner, name, _bind(vars(owner)[name], wrap)) for owner, name, wrap in wrappers]
    for owner, name, method in methods:
        setattr(owner, name, method)


def _bind(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(*arguments: Any, **keywords: Any) -> Any:
        if link.up:
            return wrapper(original, *arguments, **keywords)
        return original(*arguments, **keywords)

    return method


def _tracker(iterator: Any) -> Tracker | None:
    try:
        return _trackers.get(iterator)
    except TypeError:  # a subclass may be unhashable
        return None


def _init(original: Callable[..., None], self: Any, loader: Any, *rest: Any, **more: Any) -> None:
    original(self, loader, *rest, **more)
    with link.harmless():
        _trackers[self] = Tracker(loader)


def _reset(original: Callable[..., None], self: Any, *rest: Any, **more: Any) -> None:
    tracker = _tracker(self)
    if tracker:
        tracker.starting()
    original(self, *rest, **more)


def _next_index(original: Callable[..., Any], self: Any) -> Any:
    tracker = _tracker(self)
    if not tracker:
        return original(self)
    with link.harmless():
        tracker.before_index(self)
    index = original(self)
    with link.harmless():
        tracker.after_index(index)
    return index


def _next(original: Callable[..., Any], self: Any) -> Any:
    tracker = _tracker(self)
    if not tracker:
        return original(self)
    with link.harmless():
        tracker.before_batch()
    start_ns, phase = time.monotonic_ns(), "end"
    try:
        batch = original(self)
        phase = "batch"
        return batch
    finally:
        with link.harmless():
            tracker.waited(phase, start_ns)


def _fetch(original: Callable[..., Any], self: Any, possibly_batched_index: Any) -> Any:
    fetch = None
    with link.harmless():
        fetch = Fetch(self, possibly_batched_index)
    if fetch is None:
        return original(self, possibly_batched_index)
    batch = original(self, fetch.index)
    with link.harmless():
        fetch.report()
    return batch


def _fetch_from_stream(original: Callable[..., Any], self: Any, possibly_batched_index: Any) -> Any:
    batch = _fetch(original, self, possibly_batched_index)
    with link.harmless():
        if self not in _streams:
            _streams[self] = Stream()
        _streams[self].look(self.dataset, self.dataset_iter)
    return batch
