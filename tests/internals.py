"""Every name inside the product that a test booby-traps or overrides in another process.

When code moves, this table is all that needs mending. A name that leads nowhere is an error.
"""

import pkgutil

POINTS = {
    "start a keeper": "cachefs.daemon.keeper:Keeper.start",
    "fork": "os:fork",
    "start a thread": "threading:Thread.start",
    "look up in a server": "cachefs.hits.hits:Hits.lookup",
    "pass a request on": "cachefs.engines.direct.slots:Slots.ring",
    "look up in the keeper": "cachefs.fs.operations:Operations.lookup",
    "reply from the keeper": "cachefs.engines.direct.relay:Relay._reply",
    "settle a written file": "cachefs.fs.writing:Writing._settle",
    "close a written file": "cachefs.fs.writing:Writing.release",
    "queue background work": "cachefs.origin.workers:Workers.submit",
    "answer a command": "cachefs.control.commands:Commands._answer",
    "report the status": "cachefs.control.status:Status.report",
    "examine a name": "cachefs.origin.folder:Origin.examine",
    "read a part": "cachefs.fetch.blocks:Fetcher._read_step",
    "store blocks": "cachefs.cache.space:Space.store",
    "make a segment": "cachefs.store.segments:_mapped_at",
    "append to a segment": "cachefs.store.segments:Segments.append",
    "punch holes": "cachefs.store.segments:Segments.punch",
    "open the metadata": "cachefs.store.metadata:Metadata._opened",
    "commit the metadata": "cachefs.store.metadata:Metadata.commit",
    "load a column": "cachefs.store.snapshot:load_array",
    "verify a column": "cachefs.store.snapshot:verify_array",
    "fill a plan": "cachefs.fetch.warm:Warming._run",
    "vacate rows": "cachefs.state.rows:Rows._note_vacant",
    "watch a folder": "cachefs.linux:inotify_add_watch",
    "replace the label": "os:replace",
    "list extended attributes": "os:listxattr",
    "fallocate": "cachefs.linux:fallocate",
    "rename": "cachefs.linux:rename",
    "openat2": "cachefs.linux:open_beneath",
    # Constants
    "lead's share of RAM": "cachefs.fetch.feed_queue:_LEAD_SHARE_OF_RAM",
    "checkpoint interval": "cachefs.tree.checkpoint:_INTERVAL_S",
    "timestamps' tick": "cachefs.tree.versions:_FINE_TICK_NS",
    "least metadata map": "cachefs.store.metadata:_LEAST_MAP_BYTES",
    "blocks in a slice": "cachefs.cache.usage:_SLICE_BLOCKS",
    "rest before recycling": "cachefs.tree.recycling:_LAPSE_S",
    "deaths before recycling": "cachefs.tree.recycling:_LEAST_DEATHS",
    "most rows": "cachefs.state.tables:_MOST_ROWS",
}


def replace(point, make):
    """Put `make(original)` in the place of one of POINTS."""
    module, _, path = POINTS[point].partition(":")
    owner_path, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{owner_path}")
    setattr(owner, name, make(getattr(owner, name)))
