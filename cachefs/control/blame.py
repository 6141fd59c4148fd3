"""Words for a command's failure that name the right culprit."""

from __future__ import annotations

from cachefs.errors import AT_ORIGIN, CachefsError
from cachefs.fetch.prefetch import Unforeseen
from cachefs.state.health import Health
from cachefs.store.environment import STORE_ERRORS, is_shortage


class Blame:
    def __init__(self, cache_path: str, health: Health) -> None:
        self._cache_path, self._health = cache_path, health

    def __call__(self, error: Exception) -> str:
        """The keeper does no other I/O than the origin's, which is marked, and the cache's."""
        cause = getattr(error, "strerror", None) or error
        if isinstance(error, CachefsError):
            return str(error)
        if is_shortage(error) or (isinstance(error, RuntimeError) and "new thread" in str(error)):
            return f"the daemon ran into a limit ({cause}); raise it, or try again later"
        if getattr(error, "filename", None) == AT_ORIGIN:
            return f"the origin failed: {cause}"
        if isinstance(error, STORE_ERRORS) and not isinstance(error, Unforeseen):
            return f"cannot write to the cache's disk at {self._cache_path}: {cause}"
        if not isinstance(error, Unforeseen):
            self._health.unforeseen(error)
        return "internal error; see the mount's log"
