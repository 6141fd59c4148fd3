"""Errors that a person can act on. The command line prints them as one line, without traceback."""


class CachefsError(Exception):
    """The command failed (exit code 1). The message gives the cause and the remedy."""


class UsageError(CachefsError):
    """The command was given wrongly (exit code 2)."""
