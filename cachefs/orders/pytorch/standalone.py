"""The listener of an installed hook: what `cachefs run` does for a script, without a word.

Each hooked process runs this module at its first loader and reads an address from it. The ranks and
workers of one job meet at a mount, which keeps the first address offered under the job's name,
apart for each user. The process whose offer was taken stays, in the background and in the job's own
namespaces, until the last hook has left. All others end at once.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import queue
import signal
import threading

from cachefs import __version__
from cachefs.channel import Channel, ChannelError, list_mounts
from cachefs.orders.pytorch.hook.link import connect
from cachefs.orders.pytorch.listener import ADDRESS_PREFIX, Listener

MOUNT_PATIENCE_S = 1.0
HOOK_PATIENCE_S = 30.0  # for the first hook to connect
MAX_OFFERS = 3


def main() -> None:
    job = _job_name()
    if os.fork():  # a script must find no child that it did not start
        os._exit(0)
    os.setsid()  # out of reach of the terminal's Ctrl-C, which a notebook survives
    os.chdir("/")
    for number in signal.SIGUSR1, signal.SIGUSR2:  # a scheduler's warnings to all of a job
        signal.signal(number, signal.SIG_IGN)
    listener = Listener(HOOK_PATIENCE_S)
    address = _agree_in_time(job, listener.address)
    if address != listener.address:
        os.write(1, address.encode())
        return

    from cachefs import linux
    from cachefs.orders.pytorch.watcher import Watcher

    linux.name_process("cachefs-hook")
    watcher = Watcher(listener, [])
    watcher.start()
    os.write(1, address.encode())
    os.dup2(0, 1)  # the hook reads to the end
    listener.join()
    watcher.finish()


def _job_name() -> str:
    """The same for processes that train together and see the same paths, pids and sockets."""
    master = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    spaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("mnt", "net", "pid")]
    parts = master if all(master) else os.getpgrp(), spaces, __version__, __file__
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _agree_in_time(job: str, offer: str) -> str:
    """The job's listener; empty if no mount is open to us. Past a hung mount, ranks go alone."""
    answers: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=lambda: answers.put(agree(job, offer)), daemon=True).start()
    try:
        return answers.get(timeout=MOUNT_PATIENCE_S)
    except queue.Empty:
        return offer


def agree(job: str, offer: str) -> str:
    usable = False
    for mount in list_mounts():
        with contextlib.suppress(ChannelError), Channel(mount.mountpoint) as channel:
            usable = True  # even if its daemon is too old to know the command
            dead = None
            for _ in range(MAX_OFFERS):
                address = channel.call("listener", job=job, offer=offer, dead=dead)["address"]
                if address == offer or _is_ours(address):
                    return str(address)
                dead = address
    return offer if usable else ""


def _is_ours(address: str) -> bool:
    with contextlib.suppress(OSError):
        if address.startswith(ADDRESS_PREFIX):
            connect(address).close()
            return True
    return False


if __name__ == "__main__":
    main()
