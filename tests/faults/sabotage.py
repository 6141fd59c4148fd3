"""Runs cachefs with one function booby-trapped. The daemon forks from here, and so inherits it."""

import errno
import json
import os
import resource
import signal
import sys
import time
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[2])

from tests import internals


def command(point, action, trigger, after=False, matching=""):
    """A `command` for `Mount` that does `action` at `point`, one of `internals.POINTS`.

    It does so while the file `trigger` exists, in calls whose arguments' repr holds `matching`.
    """
    trap = [point, action.__name__, str(trigger), after, matching]
    return _command("_set_trap", *trap)


def constant(point, value):
    """A `command` for `Mount` in which the constant at `point` has this value."""
    return _command("_set_constant", point, value)


def with_constants(command, values):
    """A `command` of this module, in which further constants have these values."""
    settings = [["_set_constant", point, value] for point, value in values.items()]
    return [*command[:-1], json.dumps(["_set_all", json.loads(command[-1]), *settings])]


def _set_all(*settings):
    for setter, *arguments in settings:
        globals()[setter](*arguments)


def _command(setter, point, *arguments):
    assert point in internals.POINTS, point
    return [sys.executable, __file__, json.dumps([setter, point, *arguments])]


def kill_daemon(trigger):
    os.killpg(0, signal.SIGKILL)


def kill_process_once(trigger):
    os.unlink(trigger)
    os.kill(os.getpid(), signal.SIGKILL)


def pause_once(trigger):
    """The trigger becomes `paused`, and the call goes on when that is removed."""
    os.rename(trigger, paused := os.path.join(os.path.dirname(trigger), "paused"))
    while os.path.exists(paused):
        time.sleep(0.005)


def crash_process(trigger):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()


def lack_memory(trigger):
    raise OSError(errno.ENOMEM, "Cannot allocate memory")


def lack_memory_ten_times(trigger):
    with open(trigger, "ab") as tally:
        tally.write(b".")
        if tally.tell() == 10:
            os.unlink(trigger)
    lack_memory(trigger)


def lack_threads(trigger):
    raise RuntimeError("can't start new thread")


def have_a_bug(trigger):
    raise KeyError("a bug")


def lack_the_call(trigger):
    raise OSError(errno.ENOSYS, "Function not implemented")


def lack_support(trigger):
    raise OSError(errno.EOPNOTSUPP, "Operation not supported")


def _set_constant(point, value):
    internals.replace(point, lambda _: value)


def _set_trap(point, action, trigger, after, matching):
    def trap(original):
        def trapped(*arguments, **keywords):
            armed = os.path.exists(trigger) and (not matching or matching in repr(arguments))
            if armed and not after:
                globals()[action](trigger)
            result = original(*arguments, **keywords)
            if armed and after:
                globals()[action](trigger)
            return result

        return trapped

    internals.replace(point, trap)


if __name__ == "__main__":
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    setter, *settings = json.loads(sys.argv.pop(1))
    globals()[setter](*settings)
    from cachefs.cli.main import main

    main()
