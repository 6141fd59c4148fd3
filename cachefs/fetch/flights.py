"""Which bytes of a file are at hand, on their way from the origin, or lacking.

Whoever finds bytes lacking gets rows for them and leads their flight. Others wait for it.
"""

from __future__ import annotations

import threading
from typing import NamedTuple

from cachefs.cache.blocks import BlockCache, Fetched, Key
from cachefs.state.columns import UNPROVEN
from cachefs.state.mount import MountState

_GAPS_TO_JOIN = 3  # from here on, one request with what lies between them costs less


class Flight:
    """One request, within a zone, and the blocks that it is for."""

    def __init__(self, span: range, blocks: dict[Key, range]) -> None:
        self.span, self.blocks = span, blocks
        self.landed = threading.Lock()
        self.landed.acquire()
        self.fetched: Fetched | None = None
        self.error: OSError | None = None


class Step(NamedTuple):
    """Where the next bytes come from."""

    key: Key
    stop: int
    flight: Flight | None = None  # None: they are at hand
    is_leading: bool = False


class Flights:
    def __init__(self, state: MountState, cache: BlockCache) -> None:
        self._tables, self._editor, self._cache = state.tables, state.editor, cache
        self._flights: dict[Key, Flight] = {}

    def lacking(self, node: int, start: int, stop: int) -> list[range]:
        """In each zone, from the first byte to the last that is neither stored nor about to be."""
        tables, cache, stamp = self._tables, self._cache, self._tables.node_stamp[node]
        if not stamp or tables.has(node, UNPROVEN):
            return tables.zones(start, stop)
        spans: list[range] = []
        for row, begin, end in tables.locate(
            node, start, stop, lambda r: cache.is_waiting((stamp, r))
        ):
            if not row:
                is_same_zone = spans and spans[-1].start >= begin - begin % tables.block_bytes
                spans.append(range(spans.pop().start if is_same_zone else begin, end))
        return spans

    def step(self, node: int, start: int, stop: int, to_store: bool) -> Step:
        """Needs `tables.lock`. `to_store`: bytes that the store refused count as lacking."""
        tables, cache, flights = self._tables, self._cache, self._flights
        stamp = self._editor.ensure_stamp(node)

        def is_coming(row: int) -> bool:
            key = stamp, row
            return (
                key in flights or cache.is_waiting(key) or (not to_store and cache.is_recent(key))
            )

        parts = tables.locate(node, start, min(stop, tables.zone(start, stop).stop), is_coming)
        row, _, end = parts[0]
        if row:
            return Step((stamp, row), end, flights.get((stamp, row)))
        gaps = [range(begin, end) for row, begin, end in parts if not row]
        gaps = gaps if len(gaps) >= _GAPS_TO_JOIN else gaps[:1]
        flight = Flight(range(start, gaps[-1].stop), {})
        try:
            for gap in gaps:
                key = stamp, self._editor.add_block(node, gap, is_coming)
                flight.blocks[key], flights[key] = gap, flight
        except OSError:
            self.land(flight)
            raise
        return Step(next(iter(flight.blocks)), flight.span.stop, flight, is_leading=True)

    def land(self, flight: Flight) -> None:
        with self._tables.lock:
            for key in flight.blocks:
                del self._flights[key]
        flight.landed.release()

    def of(self, stamp: int) -> list[Flight]:
        """Needs `tables.lock`."""
        return [flight for key, flight in self._flights.items() if key[0] == stamp]
