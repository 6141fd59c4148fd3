"""The daemon's end of the command channel. docs/protocol.md is the contract."""

from __future__ import annotations

import errno
import functools
import os
import stat
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cachefs import channel
from cachefs.cache.usage import Usage
from cachefs.control.blame import Blame
from cachefs.control.jobs import Job
from cachefs.control.listeners import Listeners
from cachefs.control.status import Status
from cachefs.errors import CachefsError
from cachefs.fetch.feed_queue import FeedQueue
from cachefs.fetch.prefetch import Prefetcher
from cachefs.fetch.warm import Warming
from cachefs.origin.caller import Caller
from cachefs.plan.plan import Plan
from cachefs.state.board import EVENT_DTYPE, PAGE_SHIFT
from cachefs.state.health import Health
from cachefs.state.mount import MountState
from cachefs.tree.listings import Listings
from cachefs.tree.paths import OUTSIDE, Paths

Reply = dict[str, Any] | tuple[dict[str, Any], bytes]

# What a command's arguments must be, where they are given.
_TYPES: dict[str, Any] = {"command": str, "plan": int, "names": (list, type(None))}

_MOST_READS_TOLD = 1 << 16

_JOB_KEYS = {
    "refresh": ("checked", "changed"),
    "evict": ("files", "bytes", "pinned", "in_use"),
    "pin": ("files", "bytes"),
    "unpin": ("files", "bytes"),
    "verify": ("files", "bytes", "damaged", "stale"),
}


class Fields(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise CachefsError(f"malformed command: it lacks {key!r}")


@dataclass
class _Draft:
    """A plan, as the session that made it holds it."""

    plan: Plan
    paths: Paths
    fill: Warming | None
    detached: bool = False


@dataclass
class _Session:
    request: bytearray = field(default_factory=bytearray)
    reply: bytes = b""
    drafts: dict[int, _Draft] = field(default_factory=dict)
    job: Job | None = None
    opens: list[np.ndarray] | None = None
    opens_of: int | None = None  # only this process's
    lost_before: int = 0
    paths: Paths | None = None  # says which of the opens' names a stranger may be told


class Commands:
    def __init__(
        self,
        state: MountState,
        listings: Listings,
        usage: Usage,
        prefetcher: Prefetcher,
        feed_queue: FeedQueue,
        status: Status,
        health: Health,
        paths_for: Callable[[Caller], Paths],
        start_warming: Callable[[Plan, Paths], Warming],
        new_job: Callable[[Paths, tuple[str, ...]], Job],
        resize: Callable[[Caller, Any], Reply],
    ) -> None:
        self._tables, self._usage, self._prefetcher = state.tables, usage, prefetcher
        self._listings = listings
        self._feed_queue, self._blame = feed_queue, Blame(state.config.cache_path, health)
        self._paths_for, self._start_warming, self._new_job = paths_for, start_warming, new_job
        self._sessions: dict[int, _Session] = {}
        self._fills: dict[Plan, Warming] = {}
        self._lock = threading.Lock()
        listeners = Listeners()
        self._handlers: dict[str, Callable[[_Session, Caller, Fields, bytes], Reply]] = {
            "status": lambda session, caller, fields, blob: status.report(caller),
            "whoami": lambda session, caller, fields, blob: {"pid": caller.pid},
            "listener": lambda session, caller, fields, blob: listeners.agree(caller.uid, fields),
            "probe": self._probe,
            "relist": self._relist,
            "plan.open": self._open_plan,
            "plan.add": self._add_to_plan,
            "plan.add_parts": self._add_parts_to_plan,
            "plan.seal": self._seal_plan,
            "plan.progress": self._progress,
            "plan.pending": self._pending,
            "plan.cancel": self._cancel_plans,
            "opens.watch": self._watch_opens,
            "opens.read": self._read_opens,
            "resize": lambda session, caller, fields, blob: resize(caller, fields["size_bytes"]),
            "job": self._job,
            **dict.fromkeys(_JOB_KEYS, self._start_job),
        }

    def frame(self, handle: int, caller: Caller, frame: bytes) -> bytes:
        """Take one ioctl's frame, and return the one that answers it."""
        step, offset, length = channel.FRAME_HEADER.unpack_from(frame)
        session = self._sessions.setdefault(handle, _Session())
        if step == channel.SEND:
            if not offset:
                session.request.clear()
            if length > channel.MAX_MESSAGE_BYTES:
                raise OSError(errno.EMSGSIZE, "message too long")
            if offset != len(session.request):
                raise OSError(errno.ECONNRESET, "its start went to another keeper")
            session.request += frame[channel.FRAME_HEADER.size :][: length - offset]
            whole = len(session.request) >= length
            session.reply = self._answer(session, caller, bytes(session.request)) if whole else b""
            offset = 0
        elif length != len(session.reply):
            raise OSError(errno.ECONNRESET, "its start came from another keeper")
        header = channel.FRAME_HEADER.pack(step, offset, len(session.reply))
        return header + session.reply[offset : offset + channel.FRAME_PAYLOAD_BYTES]

    def end_session(self, handle: int) -> None:
        session, usage = self._sessions.pop(handle, None), self._usage
        if session is None:
            return
        if session.job:
            session.job.stopped = True
        with usage.lock:
            for listeners in usage.listeners, usage.read_listeners:
                listeners[:] = [each for each in listeners if each is not session.opens]
            for draft in session.drafts.values():
                if draft.fill and not draft.detached and not draft.fill.done.is_set():
                    draft.fill.stop()
                if not draft.plan.sealed:
                    usage.follower.remove(draft.plan)

    def _answer(self, session: _Session, caller: Caller, message: bytes) -> bytes:
        try:
            fields, blob = _parse(message)
            handler = self._handlers.get(fields["command"])
            if handler is None:
                raise CachefsError(
                    f"this mount's daemon has no command {fields['command']!r}; mount it again"
                )
            reply = handler(session, caller, fields, blob)
        except Exception as error:
            reply = {"error": self._blame(error)}
        return (
            channel.pack_message(*reply)
            if isinstance(reply, tuple)
            else channel.pack_message(reply)
        )

    def _probe(self, session: _Session, caller: Caller, fields: Fields, blob: bytes) -> Reply:
        tables, paths, wanted = self._tables, self._paths_for(caller), channel.unpack_paths(blob)

        def kind(place: int) -> bytes:
            entry = paths.walk(wanted[place])
            if entry == OUTSIDE:
                return b"l"
            mode = tables.modes[tables.entry_node[entry]]
            return b"f" if stat.S_ISREG(mode) else b"d" if stat.S_ISDIR(mode) else b"-"

        kinds = self._prefetcher.each(kind, range(len(wanted)), urgent=True)
        return {}, b"".join(b"?" if isinstance(each, OSError) else each for each in kinds)

    def _relist(self, session: _Session, caller: Caller, fields: Fields, blob: bytes) -> Reply:
        tops = map(self._paths_for(caller).walk, channel.unpack_paths(blob))
        self._listings.expire(self._tables.below([entry for entry in tops if entry > 0]))
        return {}

    def _open_plan(self, session: _Session, caller: Caller, fields: Fields, blob: bytes) -> Reply:
        group = fields.get("group")
        name, group = str(fields["name"])[:4096], None if group is None else str(group)[:4096]
        plan, paths = (
            Plan(self._usage.follower.take_number(), name, group, caller.uid),
            self._paths_for(caller),
        )
        plan.paused = bool(fields.get("fill", True))  # the fill sees to its head
        with self._usage.lock:
            self._usage.catch_up()
            self._usage.follower.add(plan, time.monotonic())
        fill = self._start_warming(plan, paths) if plan.paused else None
        with self._lock:
            self._fills = {p: each for p, each in self._fills.items() if not each.done.is_set()}
            if fill:
                self._fills[plan] = fill
        session.drafts = {n: d for n, d in session.drafts.items() if d.fill or not d.plan.sealed}
        session.drafts[plan.number] = _Draft(plan, paths, fill)
        return {"plan": plan.number}

    def _draft(self, session: _Session, fields: Fields) -> _Draft:
        if fields["plan"] not in session.drafts:
            raise CachefsError("the daemon restarted meanwhile; run the command again")
        return session.drafts[fields["plan"]]

    def _add_to_plan(self, session: _Session, caller: Caller, fields: Fields, blob: bytes) -> Reply:
        return self._add(self._draft(session, fields), channel.unpack_paths(blob), None)

    def _add_parts_to_plan(
        self, session: _Session, caller: Caller, fields: Fields, blob: bytes
    ) -> Reply:
        draft, paths = self._draft(session, fields), channel.unpack_paths(blob)
        if draft.fill:
            raise CachefsError("a plan with a fill takes whole files only; open it without")
        columns = [fields["offsets"], fields["lengths"]]
        for column in columns:
            is_a_column = isinstance(column, list) and len(column) == len(paths)
            if not is_a_column or not all(type(n) is int and 0 <= n < 1 << 63 for n in column):
                raise CachefsError(
                    "malformed command: 'offsets' and 'lengths' need a count of bytes for each path"
                )
        return self._add(draft, paths, np.array(columns, np.uint64).T)

    def _add(self, draft: _Draft, paths: list[bytes], spans: np.ndarray | None) -> Reply:
        if draft.plan.sealed:
            raise CachefsError("that plan is sealed")
        entries = draft.paths.register(paths)
        if draft.fill and 0 in entries:
            draft.fill.note_unregistered(paths[entries.index(0)])
        with self._usage.lock:
            draft.plan.extend(entries, spans)
        self._announce(draft)
        return {}

    def _seal_plan(self, session: _Session, caller: Caller, fields: Fields, blob: bytes) -> Reply:
        draft, usage = self._draft(session, fields), self._usage
        draft.detached = bool(fields.get("detach"))
        with usage.lock:
            usage.follower.seal(draft.plan)
        self._announce(draft)
        return {}

    def _announce(self, draft: _Draft) -> None:
        if draft.fill:
            draft.fill.wake()
        else:
            self._feed_queue.hurry()

    def _progress(self, session: _Session, caller: Caller, fields: Fields, blob: bytes) -> Reply:
        draft = self._draft(session, fields)
        if not draft.fill:
            raise CachefsError("that plan has no fill")
        draft.fill.wait(0.1)
        if draft.fill.cancelled:
            raise CachefsError("this warm was cancelled")
        progress, failure = draft.fill.progress(), draft.fill.disk_failure
        if progress["done"] and draft.fill.failure:
            raise draft.fill.failure
        return {**progress, "cache_error": failure and self._blame(failure)}

    def _pending(self, session: _Session, caller: Caller, fields: Fields, blob: bytes) -> Reply:
        wanted = fields["plan"], caller.uid
        plans = [p for p in list(self._usage.follower.plans) if (p.number, p.uid) == wanted]
        return {"pending": sum(self._feed_queue.pending(plan) for plan in plans if plan.is_live)}

    def _cancel_plans(
        self, session: _Session, caller: Caller, fields: Fields, blob: bytes
    ) -> Reply:
        usage, names, group = self._usage, fields.get("names"), fields.get("group")
        with usage.lock:
            usage.catch_up()  # or their last opens would count as unpredicted
            plans = [
                plan
                for plan in usage.follower.plans
                if (caller.is_owner or plan.uid == caller.uid)
                and (not names or plan.name in names)
                and group in (None, plan.group)
            ]
            for plan in plans:
                usage.follower.remove(plan)
                if fill := self._fills.get(plan):
                    fill.stop()
        return {"cancelled": len(plans)}

    def _watch_opens(self, session: _Session, caller: Caller, fields: Fields, blob: bytes) -> Reply:
        usage = self._usage
        if fields.get("mine"):
            session.opens_of = caller.process
        with usage.lock:
            usage.catch_up()
            if session.opens is None:
                session.opens, session.lost_before = [], usage.lost_events
                listeners = usage.read_listeners if fields.get("reads") else usage.listeners
                listeners.append(session.opens)
        return {}

    def _read_opens(self, session: _Session, caller: Caller, fields: Fields, blob: bytes) -> Reply:
        usage, tables = self._usage, self._tables
        if session.opens is None:
            raise CachefsError("the daemon restarted meanwhile; run the command again")
        with usage.lock:
            usage.catch_up()
            events = np.concatenate([np.zeros(0, EVENT_DTYPE), *session.opens])
            session.opens.clear()
            lost, session.lost_before = (
                usage.lost_events - session.lost_before,
                usage.lost_events,
            )
        if not caller.is_owner:
            events = events[events["uid"] == caller.uid]
        if session.opens_of is not None:
            threads = [t for t in set(events["pid"].tolist()) if _process_of(t) == session.opens_of]
            events = events[np.isin(events["pid"], threads)]
        entries = np.asarray(tables.node_entry)[events["node"]]
        if not caller.is_owner:
            session.paths = session.paths or self._paths_for(caller)
            shown = np.array([session.paths.may_know(entry) for entry in entries.tolist()], bool)
            events, entries = events[shown], entries[shown]
        is_read = events["length"] != 0
        opens, paths = events[~is_read], map(tables.path, entries[~is_read].tolist())
        reply = {"pids": opens["pid"].tolist(), "times": opens["time"].tolist(), "lost": lost}
        if is_read.any():
            reply["reads"] = self._describe_reads(events[is_read][-_MOST_READS_TOLD:])
        return reply, channel.pack_paths(paths)

    def _describe_reads(self, reads: np.ndarray) -> dict[str, Any]:
        tables = self._tables
        nodes, files = np.unique(reads["node"], return_inverse=True)
        return {
            "paths": [os.fsdecode(tables.path(tables.node_entry[n])) for n in nodes.tolist()],
            "sizes": np.asarray(tables.sizes)[nodes].tolist(),
            "files": files.tolist(),
            "pids": reads["pid"].tolist(),
            "times": reads["time"].tolist(),
            "offsets": (reads["page"].astype(np.int64) << PAGE_SHIFT).tolist(),
            "lengths": reads["length"].tolist(),
        }

    def _start_job(self, session: _Session, caller: Caller, fields: Fields, blob: bytes) -> Reply:
        name = fields["command"]
        if name == "verify" and not caller.is_owner:
            raise CachefsError(f"only the mount's owner (uid {os.geteuid()}) may {name}; ask them")
        if session.job:
            session.job.stopped = True
        session.job = job = self._new_job(self._paths_for(caller), _JOB_KEYS[name])
        argument = bool(fields.get("origin")) if name == "verify" else channel.unpack_paths(blob)
        job.start(functools.partial(getattr(job, name), argument))
        return job.report()

    def _job(self, session: _Session, caller: Caller, fields: Fields, blob: bytes) -> Reply:
        if session.job is None:
            raise CachefsError("the daemon restarted meanwhile; run the command again")
        return session.job.report()


def _parse(message: bytes) -> tuple[Fields, bytes]:
    try:
        fields, blob = channel.unpack_message(message)
    except (ValueError, RecursionError) as error:
        raise CachefsError(f"malformed command: {error}") from None
    if not isinstance(fields, dict):
        raise CachefsError("malformed command: it is not a JSON object")
    for key, kind in _TYPES.items():
        if key in fields and not isinstance(fields[key], kind):
            raise CachefsError(f"malformed command: {key!r} is of the wrong type")
    return Fields(fields), blob


def _process_of(thread: int) -> int:
    return Caller(0, 0, thread).process
