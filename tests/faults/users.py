"""Acting as other users, who may not be able to reach the interpreter or pytest's folders."""

import contextlib
import os
import pickle
import tempfile
from pathlib import Path

ALICE, BOB = 41001, 41002


@contextlib.contextmanager
def public_folder():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.chmod(folder, 0o755)
        yield Path(folder).resolve()


def as_user(uid, function, *arguments):
    """Call `function` in a forked child with that uid and gid; return or raise what it does."""
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            os.setgroups([])
            os.setgid(uid)
            os.setuid(uid)
            outcome = function(*arguments)
        except Exception as error:
            outcome = error
        finally:
            with contextlib.suppress(BaseException), open(writing, "wb") as pipe:
                pickle.dump(outcome, pipe)
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        outcome = pickle.load(pipe)
    os.waitpid(pid, 0)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
