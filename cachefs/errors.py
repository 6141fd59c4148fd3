"""Errors that a person can act on. The command line prints them as one line, without traceback."""

import errno

AT_ORIGIN = "the origin"  # the `filename` of an OSError for which the origin is to blame


class CachefsError(Exception):
    """The command failed (exit code 1). The message gives the cause and the remedy."""


class UsageError(CachefsError):
    """The command was given wrongly (exit code 2)."""


def changed_at_origin(code: int = errno.ESTALE) -> OSError:
    """On a path, the kernel answers ESTALE by looking the path up afresh and trying again."""
    return OSError(code, "changed outside the mount", AT_ORIGIN)
