"""A test's own folder on some origin, and how a test says which origins it is about."""

import contextlib
import os
import pickle
import select
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.harness import ENGINES, eventually
from tests.origins.servers import Local
from tests.semantics import sites
from tests.semantics.sites import PROMISED_S, outcome

YEAR_S = 365 * 86400
LARGE = 8 << 20  # more than the kernel reads ahead
SLACK_S = PROMISED_S  # for a busy machine, on top of a promised time


def on(*kinds, proved=False, engines=ENGINES, options=(), own=False, heavy=()):
    """Run with a `site` on each of these kinds of origin, through each engine.

    `proved`: run on the origin itself too. `own`: the test may ruin the origin and the mount, and
    the site is their root. `heavy`: more kinds, which a default run leaves out to save time.
    """
    views = ["plain", *engines] if proved else engines
    cases = [
        pytest.param(
            (kind, view, tuple(options), own),
            id=f"{kind}-{view}",
            marks=[pytest.mark.heavy] * (kind in heavy),
        )
        for kind in (*kinds, *heavy)
        for view in views
    ]
    return pytest.mark.parametrize("site", cases, indirect=True)


@dataclass
class Site(sites.Site):
    """`fast` shows `origin`, which shows `data`. With the engine "plain", `fast` is `origin`."""

    origin: Path | None = None
    server: Local | None = None

    def put_old(self, name, content, age_s=YEAR_S):
        """A file that is trusted for the whole ttl."""
        self.put(name, content)
        os.utime(self.data / name, (time.time() - age_s,) * 2)
        return content

    def replace(self, name, content):
        self.put(f"{name}.new", content)
        os.rename(self.data / f"{name}.new", self.data / name)
        return content

    def overwrite(self, name, content):
        with open(self.data / name, "r+b") as file:
            file.write(content)
            file.truncate()
        return content

    def tick(self):
        """Wait until a change would get another timestamp than the last."""
        time.sleep(self.server.tick_s)

    def settle(self):
        """Wait until the origin shows every change to one who asks it properly."""
        time.sleep(self.server.lag_s)

    def notice(self):
        """Make the mount learn of every change now."""
        self.settle()
        if self.mount:
            self.command("refresh")

    def soon(self, condition, within_s=PROMISED_S):
        """An error counts as "not yet"."""
        eventually(lambda: outcome(condition) is True, within_s + self.server.lag_s + SLACK_S)

    @contextlib.contextmanager
    def fetching_at_most(self, size):
        before = self.origin_bytes()
        yield
        fetched = self.origin_bytes() - before
        assert fetched <= size, f"{fetched} bytes were read from the origin"


class Child:
    """Calls a function in a forked process, which a signal may stop or kill."""

    def __init__(self, function, *arguments):
        self._results, writing = os.pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                for number in signal.SIGBUS, signal.SIGINT:
                    signal.signal(number, signal.SIG_DFL)
                with open(writing, "wb") as pipe:
                    pickle.dump(outcome(function, *arguments), pipe)
            finally:
                os._exit(0)
        os.close(writing)

    def is_done(self, wait_s=0):
        return bool(select.select([self._results], [], [], wait_s)[0])

    def result(self, timeout_s=30):
        """What the function returned, ("errno", N), or the name of the signal that killed it."""
        if not self.is_done(timeout_s):
            os.kill(self.pid, signal.SIGKILL)
            pytest.fail(f"the child was still busy after {timeout_s} s")
        with open(self._results, "rb") as pipe:
            pickled = pipe.read()
        code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return signal.Signals(-code).name if code else pickle.loads(pickled)


def which(seen, **versions):
    """The name of the version that was read, so that a failure does not print megabytes."""
    if not isinstance(seen, bytes):
        return seen
    named = (name for name, content in versions.items() if content == seen)
    return next(named, f"{len(seen)} bytes of no version")
