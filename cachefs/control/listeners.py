"""Where the processes of a hooked job find each other: the `listener` command.

Any thread may call it. Nothing is saved: a job whose entry is lost gets a second listener.
"""

from __future__ import annotations

import threading
from typing import Any

_MOST_JOBS = 256  # of one user; the oldest is forgotten
_MOST_CHARACTERS = 107  # of a socket's name


class Listeners:
    def __init__(self) -> None:
        self._by_user: dict[int, dict[str, str]] = {}
        self._lock = threading.Lock()

    def agree(self, uid: int, fields: dict[str, Any]) -> dict[str, Any]:
        """Take the `offer` if this user's `job` has no listener, or the one found `dead`."""
        job, offer = (str(fields[key])[:_MOST_CHARACTERS] for key in ("job", "offer"))
        with self._lock:
            jobs = self._by_user.setdefault(uid, {})
            known = jobs.pop(job, None)
            jobs[job] = offer if known is None or known == fields.get("dead") else known
            if len(jobs) > _MOST_JOBS:
                del jobs[next(iter(jobs))]
            return {"address": jobs[job]}
