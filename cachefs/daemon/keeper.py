"""Builds the keeper's parts, in the order of their dependence, and starts their threads."""

from __future__ import annotations

import functools
import time
from typing import TYPE_CHECKING

from cachefs.cache.blocks import BlockCache
from cachefs.cache.space import Space
from cachefs.cache.usage import Usage
from cachefs.control.commands import Commands
from cachefs.fetch.blocks import Fetcher
from cachefs.fetch.bottleneck import Bottleneck
from cachefs.fetch.feed_queue import FeedQueue
from cachefs.fetch.lookahead import LookAhead
from cachefs.fetch.prefetch import Prefetcher
from cachefs.fs.bulk_stat import BulkStat
from cachefs.fs.inotify import Inotify
from cachefs.fs.namespace import Namespace
from cachefs.fs.operations import Operations
from cachefs.fs.reading import Reading
from cachefs.fs.writing import Writing
from cachefs.origin.folder import Origin
from cachefs.state.board import Flag
from cachefs.state.health import Health
from cachefs.state.mount import MountState
from cachefs.state.tables import ROOT
from cachefs.store.environment import STORE_ERRORS
from cachefs.tree.checkpoint import Checkpoints
from cachefs.tree.handles import Handles
from cachefs.tree.listings import Listings
from cachefs.tree.tree import Tree

if TYPE_CHECKING:
    from cachefs.redis_tier.tier import SharedTier


class Core:
    def __init__(self, state: MountState, origin: Origin) -> None:
        self.state, self.origin = state, origin
        self.health = health = Health(state.board)
        self.checkpoints = Checkpoints(state)
        plans = self.checkpoints.load()
        self.usage = usage = Usage(state)
        for plan in plans:
            usage.follower.add(plan, time.monotonic())
        self.space = space = Space(state, usage)
        self.cache = cache = BlockCache(state, space, usage, health)
        self.tree = tree = Tree(state, origin, cache)
        self.listings = listings = Listings(state, origin, tree, self.checkpoints.listing)
        self.handles = handles = Handles(state, origin, tree)
        self.shared = shared = _shared_tier(state, origin, health)
        self.fetcher = fetcher = Fetcher(state, origin, tree, cache, handles, shared)
        self.prefetcher = prefetcher = Prefetcher(state, origin, fetcher, cache, health)
        self.reading = Reading(state, origin, fetcher, handles, cache, space, prefetcher.fetches)
        self.writing = Writing(state, origin, tree, handles)
        self.namespace = Namespace(state, origin, tree, handles, self.writing, listings)
        self.bulk_stat = BulkStat(state, tree, listings, prefetcher.checks)
        self.lookahead = LookAhead(self)
        self.escort = FeedQueue(self)
        self.bottleneck = Bottleneck(self)
        self.commands = Commands(self)
        self.filesystem = Operations(self)

    def start(self) -> None:
        """Afterwards the tables may be served from."""
        state, health, flags = self.state, self.health, self.state.board.flags
        if state.inotify_fd is not None:
            workers = self.prefetcher.checks
            changes = Inotify(state, self.tree, self.listings, self.writing, workers, health)
            self.tree.watch = changes.watch
            health.repeat("changes", changes.take_next)
        try:
            self.space.adopt(self.checkpoints.after_crash)
            self.space.make_room(0)  # --size may be smaller than last time
        except STORE_ERRORS as error:
            health.store_failed("cache disk", error)
        if self.shared:
            self.tree.on_distrust = self.shared.distrust
            self.shared.start()
        if not flags[Flag.LOADED]:
            self.tree.check(ROOT)
            flags[Flag.LOADED] = 1
            self.checkpoints.save(self)  # from now on, a crash shows as one
        health.repeat("commit", self.cache.commit_next)
        health.repeat("checkpoint", functools.partial(self.checkpoints.save_when_due, self))
        health.repeat("escort", self.escort.tick)
        health.repeat("look-ahead", self.lookahead.advance)

    def save(self, clean: bool = False) -> None:
        """Make all that has been fetched so far survive a crash of the daemon."""
        self.cache.flush()
        self.checkpoints.save(self, clean)
        if self.shared:
            self.shared.flush()


def _shared_tier(state: MountState, origin: Origin, health: Health) -> SharedTier | None:
    if not state.config.shared_url:
        return None
    from cachefs.redis_tier.tier import SharedTier  # needs redis-py, which is optional

    return SharedTier(state.config, origin, state.board, health)
