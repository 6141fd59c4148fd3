"""What the tests of faults keep asking of a mount."""

import contextlib
import errno
import os
import signal

import pytest

from cachefs.channel import Channel
from tests.harness import eventually, is_running
from tools.soak.clients import read_directly

DEAD = {errno.ENOTCONN, errno.ECONNABORTED}  # the second for a call that was under way


def assert_reads(fast, files):
    """Past the kernel's page cache, so that the daemon answers."""
    for name, content in files.items():
        assert read_directly(fast / name) == content, name


def origin_bytes_for(fast, files):
    with Channel(str(fast.path)) as channel:
        channel.call("plan.cancel")  # or the look-ahead would fetch other files too
        before = channel.call("status")["origin_bytes"]
    assert_reads(fast, files)
    return fast.status()["origin_bytes"] - before


def assert_caches_again(fast, files):
    def is_stored():
        assert_reads(fast, files)
        status = fast.status()
        troubled = any("cannot write" in warning for warning in status["warnings"])
        return status["cached_files"] >= len(files) and not troubled

    eventually(lambda: is_stored() and not origin_bytes_for(fast, files))


def errno_of(call, *arguments):
    with pytest.raises(OSError) as caught:
        call(*arguments)
    return caught.value.errno


def kill(pid):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def await_exit(pids):
    eventually(lambda: not any(map(is_running, pids)))
