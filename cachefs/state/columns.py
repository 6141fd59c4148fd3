"""Every column that the daemon's processes share: its type, its rows, and who writes it.

`Tables` and `Board` are allocated from these lists, and nothing else says what is where. A type is
a `struct` code. The name of a lasting column is a key in the stored format.
"""

from __future__ import annotations

import enum
import struct
from typing import NamedTuple

ROOT = 1  # both the root's entry and its node; row 0 means "none"

# What a column has one row for. All but the last are places in `Tables.counts`.
ENTRIES, NODES, BLOCKS, TEXT, PROFILES, FIXED = range(6)

# A node's own attributes: inode, size, atime, mtime, ctime, mode and profile. A *profile* has those
# that many share: the 512-byte blocks beyond `size // 512`, links, uid, gid and rdev. None changes.
NODE_ATTRS, PROFILE = struct.Struct("<QQqqqII"), struct.Struct("<QIIII")
GROUP_ROWS = 1 << 12
MOST_GROUPS = (1 << 32) // GROUP_ROWS

# Bits of `node_flags`.
RETIRED = 1  # no name leads here any more; open files still may
DIRTY = 2  # written through the mount and still open: only the origin knows its bytes
RACY = 4  # its timestamps may hide a change, so its content is served only until the next check
NO_XATTRS = 8
HELD = 16  # the keeper holds a descriptor of the origin's file until the last close
UNSURE = 32  # known to be out of date, so not to be trusted after a remount even with --ttl inf
UNPROVEN = 64  # its stored bytes are set aside until they have been compared with the origin's
PRIVATE = 128  # the origin may refuse the daemon itself, so it must judge each user who opens it

BARS_LOOKUP = RETIRED | DIRTY  # with any of these, only the keeper may say what the node is
BARS_OPEN = RETIRED | DIRTY | UNSURE | UNPROVEN  # or open it, or feed its pages
BARS_READ = UNPROVEN  # or answer a read of it

# Values of `fed`: the keeper asks, the feeder does it, and a server sees an open, then more.
QUEUED, FED, FED_AND_OPENED, FED_EARLIER = 1, 2, 3, 4

ASKED_OF_KERNEL = 1  # in `in_kernel`; the feeder clears it if the kernel has no such inode

TRAIL_EVENTS = 1 << 15  # a second's worth for a busy server
EVENT_BYTES = 32
MOST_WATCHES = 1 << 24
PRIMED_AT_ONCE = 64


class Count(enum.IntEnum):
    """Places in a lane's `counters`."""

    RAM_OPENS = 0
    SSD_OPENS = enum.auto()
    SHARED_OPENS = enum.auto()
    ORIGIN_OPENS = enum.auto()
    SSD_BYTES = enum.auto()
    SHARED_BYTES = enum.auto()  # of reads that waited for that tier
    MISSED_BYTES = enum.auto()  # of reads that waited for the origin
    FED_BYTES = enum.auto()
    FED_BUT_DROPPED = enum.auto()
    ORIGIN_BYTES = enum.auto()
    ORIGIN_CALLS = enum.auto()
    ORIGIN_WAIT_US = enum.auto()
    WRITTEN_BYTES = enum.auto()
    EVICTED_BYTES = enum.auto()
    SHARED_HITS = enum.auto()
    SHARED_MISSES = enum.auto()
    SHARED_READ_BYTES = enum.auto()
    SHARED_OFFERED_BYTES = enum.auto()
    SHARED_ERRORS = enum.auto()
    ORIGIN_ERRORS = enum.auto()
    CHECKSUM_ERRORS = enum.auto()
    STORE_ERRORS = enum.auto()
    INTERNAL_ERRORS = enum.auto()


# The bytes that the kernel asked for, by the tier that had them.
ASKED = {"ssd": Count.SSD_BYTES, "shared": Count.SHARED_BYTES, "origin": Count.MISSED_BYTES}


class Flag(enum.IntEnum):
    """Places in `flags`."""

    LOADED = 0  # the tables hold what the store had
    IN_METADATA = enum.auto()  # the keeper is inside LMDB's metadata environment
    METADATA_CRASHED = enum.auto()  # and the last one crashed there
    MUTATED = enum.auto()  # something was changed through this mount
    LAST_SEGMENT = enum.auto()
    FEEDING = enum.auto()  # the node whose pages the feeder is storing
    TRAIL_UNWATCHED = enum.auto()  # the keeper sleeps until `trail_bell` rings
    RESTARTS = enum.auto()
    READ_AHEAD_KIB = enum.auto()  # the mount's own setting, while it has the origin's
    RESIZED_TO = enum.auto()  # bytes, in place of --size
    PAGES_DROPPED = enum.auto()  # a file that had been fed, however long ago, had to be read


class Writer(enum.Flag):
    KEEPER = enum.auto()  # in the tables: only through `Editor`
    SERVER = enum.auto()
    FEEDER = enum.auto()
    SUPERVISOR = enum.auto()
    LANE = enum.auto()  # there is one such column for each process, which alone writes it


class Declared(NamedTuple):
    name: str
    code: str
    rows: int
    writers: Writer = Writer.KEEPER
    width: int = 1  # values in a row; with FIXED, in the whole column
    lasting: bool = False  # saved by checkpoints


TABLES = (
    Declared("counts", "Q", FIXED, width=FIXED),  # rows in use, of each kind
    Declared("text", "B", TEXT, lasting=True),  # names and link targets, each behind its length
    Declared("profiles", "B", PROFILES, width=PROFILE.size, lasting=True),
    # Entries
    Declared("entry_parent", "I", ENTRIES, lasting=True),
    Declared("entry_name", "I", ENTRIES, lasting=True),  # a place in `text`
    Declared("entry_hash", "I", ENTRIES, lasting=True),  # xxh32 of the name
    Declared("entry_node", "I", ENTRIES, lasting=True),
    Declared("entry_pinned", "I", ENTRIES, lasting=True),  # 1: by the owner; else 2 + a uid
    Declared("fresh_until", "d", ENTRIES),  # on the monotonic clock
    Declared("checked_at", "d", ENTRIES),  # when the origin was asked; 0: not in this mount
    Declared("has_pins", "B", FIXED),  # else `entry_pinned` is left unread, and so takes no RAM
    # For each group of entries, bounds on their parents, which let a search pass over it.
    Declared("least_parent", "I", FIXED, width=MOST_GROUPS),
    Declared("most_parent", "I", FIXED, width=MOST_GROUPS),
    # Nodes
    Declared("node_attrs", "B", NODES, width=NODE_ATTRS.size, lasting=True),
    Declared("node_entry", "I", NODES, lasting=True),  # one of its names
    Declared("node_flags", "B", NODES, lasting=True),
    Declared("node_stamp", "Q", NODES, lasting=True),  # names its stored content; 0: none
    Declared("node_data", "I", NODES, lasting=True),  # its first block, or a link's target
    Declared("stored_bytes", "Q", NODES),  # how much of its content the store has
    Declared("writers", "H", NODES),
    Declared("identity", "I", NODES),  # see `Seen`; 0: not known in this mount
    Declared("admitted", "I", NODES),  # if PRIVATE: 1 + the last uid that the origin let read it
    Declared("opens", "H", NODES, Writer.LANE),  # only the sum over lanes means anything
    Declared("fed", "B", NODES, Writer.KEEPER | Writer.FEEDER | Writer.SERVER),
    Declared("told_until", "f", NODES, Writer.SERVER),  # a hint: the kernel needs no lookup
    Declared("in_kernel", "B", NODES, Writer.KEEPER | Writer.FEEDER),  # only of a retired node
    # Counts up whenever rows may pass to other files; and its value when each node was made.
    Declared("turnovers", "I", FIXED),  # while 0, the next is left unread, and so takes no RAM
    Declared("node_generation", "I", NODES),
    # Blocks
    Declared("block_node", "I", BLOCKS, lasting=True),
    Declared("block_start", "Q", BLOCKS, lasting=True),  # in the file; see `Tables.start`
    Declared("block_size", "I", BLOCKS, lasting=True),
    Declared("block_segment", "I", BLOCKS, lasting=True),  # 0 unless stored
    Declared("block_offset", "I", BLOCKS, lasting=True),
    Declared("block_length", "I", BLOCKS, lasting=True),
    # The keeper counts up to have the kernel forget something, and the feeder follows.
    Declared("entry_asked", "B", ENTRIES),
    Declared("entry_sent", "B", ENTRIES, Writer.FEEDER),
    Declared("node_asked", "B", NODES),
    Declared("node_sent", "B", NODES, Writer.FEEDER),
    # For each group of rows, whether any was ever asked for. The others are left unread.
    Declared("entry_groups_asked", "B", FIXED, width=MOST_GROUPS),
    Declared("node_groups_asked", "B", FIXED, width=MOST_GROUPS),
    # Hash indexes (see `Index`): entries by folder and name, nodes by inode number, and blocks that
    # are not the first of their file by node and zone.
    Declared("name_heads", "I", ENTRIES),
    Declared("name_links", "I", ENTRIES),
    Declared("name_mask", "I", FIXED),
    Declared("inode_heads", "I", NODES),
    Declared("inode_links", "I", NODES),
    Declared("inode_mask", "I", FIXED),
    Declared("block_heads", "I", BLOCKS),
    Declared("block_links", "I", BLOCKS),
    Declared("block_mask", "I", FIXED),
)

_ANYONE = Writer.KEEPER | Writer.SERVER | Writer.FEEDER | Writer.SUPERVISOR
BOARD = (
    Declared("counters", "q", FIXED, Writer.LANE, len(Count)),
    Declared("flags", "q", FIXED, _ANYONE, len(Flag)),
    Declared("pids", "q", FIXED, Writer.SUPERVISOR, 1 << 10),  # by lane
    Declared("trails", "B", FIXED, Writer.LANE, TRAIL_EVENTS * EVENT_BYTES),  # a ring of events
    Declared("trail_ends", "q", FIXED, Writer.LANE),  # how many were ever written
    Declared("watched_folders", "I", FIXED, width=MOST_WATCHES),  # inotify's number -> entry
    # A count, then the entries that the feeder wants the kernel to know.
    Declared("priming", "I", FIXED, Writer.FEEDER | Writer.SERVER, 2 + PRIMED_AT_ONCE),
)
