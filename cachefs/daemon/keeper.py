"""Wires the keeper's parts, in the order of their dependence, and starts their threads."""

from __future__ import annotations

import time
from functools import partial
from typing import TYPE_CHECKING

from cachefs.cache.blocks import BlockCache
from cachefs.cache.space import Space
from cachefs.cache.usage import Usage
from cachefs.control.commands import Commands
from cachefs.control.jobs import Job
from cachefs.control.resize import resize
from cachefs.control.status import Status
from cachefs.fetch.blocks import Fetcher
from cachefs.fetch.bottleneck import Bottleneck
from cachefs.fetch.feed_queue import FeedQueue
from cachefs.fetch.guesses import Guesses
from cachefs.fetch.lookahead import LookAhead
from cachefs.fetch.prefetch import Prefetcher
from cachefs.fetch.warm import Warming
from cachefs.fs.bulk_stat import BulkStat
from cachefs.fs.filesystem import Filesystem
from cachefs.fs.kernel_ahead import KernelAhead
from cachefs.fs.namespace import Namespace
from cachefs.fs.operations import Operations
from cachefs.fs.origin_path import OriginPath
from cachefs.fs.reading import Reading
from cachefs.fs.rechecks import Rechecks
from cachefs.fs.replaced_files import ReplacedFiles
from cachefs.fs.walks import Walks
from cachefs.fs.writing import Writing
from cachefs.infer.inbox import Inbox
from cachefs.infer.inference import Inference
from cachefs.infer.process import Starter
from cachefs.infer.service import Service
from cachefs.origin.folder import Origin
from cachefs.plan.plan import Plan
from cachefs.state.columns import ROOT, Flag
from cachefs.state.invalidations import Invalidations
from cachefs.state.mount import MountState
from cachefs.store.environment import STORE_ERRORS
from cachefs.tree.checkpoint import Checkpoints
from cachefs.tree.echoes import Echoes
from cachefs.tree.handles import Handles
from cachefs.tree.inotify import Inotify
from cachefs.tree.listing_store import ListingStore
from cachefs.tree.listings import Listings
from cachefs.tree.name_locks import NameLocks
from cachefs.tree.namesakes import Namesakes
from cachefs.tree.open_times import OpenTimes
from cachefs.tree.paths import Paths
from cachefs.tree.readers import Readers
from cachefs.tree.recycling import Recycling
from cachefs.tree.saved import Saved
from cachefs.tree.tree import Tree
from cachefs.tree.versions import Versions

if TYPE_CHECKING:
    from cachefs.redis_tier.tier import SharedTier


class Keeper:
    def __init__(self, state: MountState, origin: Origin) -> None:
        starter = Starter(state.tables) if state.config.infer_order else None  # before any thread
        health, invalidations = state.health, Invalidations(state)
        saved = Saved(state)
        plans = saved.load()
        shared = _shared_tier(state, origin)

        inbox = Inbox(state.tables)
        usage = Usage(state, inbox.note if starter else None)
        usage.follower.restore(plans, time.monotonic())
        space = Space(state, usage)
        cache = BlockCache(state, space, usage, health)

        locks, echoes, listing_store = NameLocks(), Echoes(), ListingStore(state, saved)
        versions = Versions(state, origin, cache, locks, invalidations, shared)
        inotify = Inotify(
            state, origin, versions, listing_store, locks, echoes, invalidations, health
        )
        open_times, namesakes = OpenTimes(state), Namesakes(state, origin, invalidations)
        readers = Readers(state, origin, versions, cache, open_times)
        tree = Tree(state, origin, versions, locks, inotify, readers)
        listings = Listings(state, origin, tree, listing_store, locks, invalidations)
        handles = Handles(state, origin, tree, versions)
        checkpoints = Checkpoints(state, saved, listing_store, cache, space, usage, health, shared)

        fetcher = Fetcher(state, origin, tree, versions, cache, handles, shared)
        prefetcher = Prefetcher(state, origin, fetcher, cache, health)
        checks = prefetcher.checks
        paths = partial(Paths, state, origin, tree)
        lookahead = LookAhead(state, paths, prefetcher, cache, space, usage)
        bottleneck = Bottleneck(state.board, usage, lookahead)
        feed_queue = FeedQueue(state, tree, fetcher, checks, space, usage, lookahead, bottleneck)

        service = Service(state.tables, inbox, usage, feed_queue, listings, listing_store, paths)
        inference = Inference(starter, service)

        self.status = Status(state, space, usage, prefetcher, bottleneck, inference, shared, health)
        filling: set[Plan] = set()
        warming = partial(
            Warming, state, prefetcher, cache, space, usage, checkpoints, invalidations, health,
            filling,
        )  # fmt: skip
        job = partial(
            Job, state, origin, tree, versions, listings, fetcher, prefetcher, cache, space, usage,
            checkpoints, invalidations, health,
        )  # fmt: skip
        self.commands = Commands(
            state, listings, usage, prefetcher, feed_queue, self.status, health, paths, warming,
            job, partial(resize, state.tables, space, usage),
        )  # fmt: skip

        rechecks = Rechecks(state.tables, inotify, tree, handles, echoes, invalidations, checks)
        recycling = Recycling(state, versions, readers, usage, invalidations, filling)
        replaced_files = ReplacedFiles(state.editor, handles)
        guesses = Guesses(state, origin, fetcher, cache, space, prefetcher.fetches)
        kernel_ahead = KernelAhead(state, origin.root.fd)
        reading = Reading(
            state, origin, tree, versions, readers, fetcher, handles, guesses, kernel_ahead,
            invalidations, prefetcher.fetches,
        )  # fmt: skip
        writing = Writing(
            state, origin, tree, versions, readers, namesakes, handles, locks, echoes, invalidations
        )
        namespace = Namespace(
            state, origin, tree, versions, listings, handles, locks, namesakes, writing,
            replaced_files,
        )  # fmt: skip
        operations = Operations(
            state, origin, tree, versions, readers, listings, handles, locks, invalidations,
            reading, writing, BulkStat(state, tree, listings, checks),
            Walks(state, tree, listings, checks), replaced_files,
        )  # fmt: skip
        self.filesystem = Filesystem(operations, reading, writing, namespace)

        self.checkpoints, self.usage = checkpoints, usage
        self.state, self._saved, self._space = state, saved, space
        self.tree, self._shared = tree, shared
        self._threads = {
            "kernel-ahead": kernel_ahead.restore_when_due,
            "commit": cache.commit_next,
            "checkpoint": checkpoints.save_when_due,
            "feed-queue": feed_queue.tick,
            "look-ahead": lookahead.advance,
            "inotify": inotify.take_next,
            "rechecks": rechecks.take_next,
            "replaced-files": replaced_files.let_go_of_next,
            "recycling": recycling.recycle_when_due,
            "open-times": open_times.look_when_due,
        }
        if starter:
            self._threads["inference"] = inference.serve_next
        if state.inotify_fd is not None and state.config.origin != state.config.mountpoint:
            self._threads["origin-path"] = OriginPath(state.config.origin, tree).follow_next

    def start(self) -> None:
        """Afterwards the tables may be served from."""
        health, flags = self.state.health, self.state.board.flags
        try:
            self._space.adopt(self._saved.after_crash, self._saved.disks_left_out)
            self._space.make_room(0)  # --size may be smaller than last time
        except STORE_ERRORS as error:
            health.store_failed("cache disk", error)
        if self._shared:
            self._shared.start()
        if not flags[Flag.LOADED]:
            self.tree.check(ROOT)
            flags[Flag.LOADED] = 1
            self.checkpoints.save()  # from now on, a crash shows as one
        for name, step in self._threads.items():
            health.repeat(name, step)


def _shared_tier(state: MountState, origin: Origin) -> SharedTier | None:
    if not state.config.shared_url:
        return None
    from cachefs.redis_tier.tier import SharedTier  # needs redis-py, which is optional

    return SharedTier(state.config, origin, state.board, state.health)
