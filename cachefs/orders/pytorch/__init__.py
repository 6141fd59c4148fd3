"""The `cachefs run` process: starts the script, turns what the hook sees into plans, and reports.

All the work is done here rather than in the script, where it would compete for the GIL, be forked
into every worker and be able to break training. One process also serves all ranks on a machine,
so each benefits from what the others have read.

    process    starts the command; passes signals and the exit status through
    listener   takes the hooks' events off their sockets
    watcher    the thread that hands them to the modules below
    planner    orders of indices -> plans
    samples    index -> files: guessed, checked and learned
    opens      real opens -> the samples they belong to
    mounts     the sessions with the daemons
    held, notices     why a loader gets no look-ahead
    timing, report    where the time went, and what to do about it
"""
