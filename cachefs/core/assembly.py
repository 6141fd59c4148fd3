"""Builds the keeper's parts, in the order of their dependence, and starts their threads."""

from __future__ import annotations

import functools
import time
from typing import TYPE_CHECKING

from cachefs.core.bottleneck import Bottleneck
from cachefs.core.changes import Changes
from cachefs.core.checkpoint import Checkpoints
from cachefs.core.commands import Commands
from cachefs.core.content import Content
from cachefs.core.escort import Escort
from cachefs.core.fetch import Fetcher
from cachefs.core.filesystem import Filesystem
from cachefs.core.handles import Handles
from cachefs.core.health import Health
from cachefs.core.listings import Listings
from cachefs.core.lookahead import LookAhead
from cachefs.core.naming import Naming
from cachefs.core.outlook import Outlook
from cachefs.core.prefetch import Prefetcher
from cachefs.core.reading import Reading
from cachefs.core.space import Space
from cachefs.core.sweep import Sweep
from cachefs.core.tree import Tree
from cachefs.core.writing import Writing
from cachefs.origin.folder import Origin
from cachefs.state.board import Flag
from cachefs.state.mount import MountState
from cachefs.state.tables import ROOT
from cachefs.store.environment import STORE_ERRORS

if TYPE_CHECKING:
    from cachefs.shared.tier import SharedTier


class Core:
    def __init__(self, state: MountState, origin: Origin) -> None:
        self.state, self.origin = state, origin
        self.health = health = Health(state.board)
        self.checkpoints = Checkpoints(state)
        plans = self.checkpoints.load()
        self.outlook = outlook = Outlook(state)
        for plan in plans:
            outlook.follower.add(plan, time.monotonic())
        self.space = space = Space(state, outlook)
        self.content = content = Content(state, space, outlook, health)
        self.tree = tree = Tree(state, origin, content)
        self.listings = listings = Listings(state, origin, tree, self.checkpoints.listing)
        self.handles = handles = Handles(state, origin, tree)
        self.shared = shared = _shared_tier(state, origin, health)
        self.fetcher = fetcher = Fetcher(state, origin, tree, content, handles, shared)
        self.prefetcher = prefetcher = Prefetcher(state, origin, fetcher, content, health)
        self.reading = Reading(state, origin, fetcher, handles, content, space, prefetcher.fetches)
        self.writing = Writing(state, origin, tree, handles)
        self.naming = Naming(state, origin, tree, handles, self.writing, listings)
        self.sweep = Sweep(state, tree, listings, prefetcher.checks)
        self.lookahead = LookAhead(self)
        self.escort = Escort(self)
        self.bottleneck = Bottleneck(self)
        self.commands = Commands(self)
        self.filesystem = Filesystem(self)

    def start(self) -> None:
        """Afterwards the tables may be served from."""
        state, health, flags = self.state, self.health, self.state.board.flags
        if state.inotify_fd is not None:
            crew = self.prefetcher.checks
            changes = Changes(state, self.tree, self.listings, self.writing, crew, health)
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
        health.repeat("commit", self.content.commit_next)
        health.repeat("checkpoint", functools.partial(self.checkpoints.save_when_due, self))
        health.repeat("escort", self.escort.tick)
        health.repeat("look-ahead", self.lookahead.advance)

    def save(self, clean: bool = False) -> None:
        """Make all that has been fetched so far survive a crash of the daemon."""
        self.content.flush()
        self.checkpoints.save(self, clean)
        if self.shared:
            self.shared.flush()


def _shared_tier(state: MountState, origin: Origin, health: Health) -> SharedTier | None:
    if not state.config.shared_url:
        return None
    from cachefs.shared.tier import SharedTier  # needs redis-py, which is optional

    return SharedTier(state.config, origin, state.board, health)
