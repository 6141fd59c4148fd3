"""The keeper's end: starts a finder when opens go unpredicted, and says what it has found."""

from __future__ import annotations

import logging
import time
from typing import Any

from cachefs.infer.finder import FOUND
from cachefs.infer.process import Starter
from cachefs.infer.service import Service
from cachefs.origin.caller import Caller

log = logging.getLogger(__name__)

_STRAYS_TO_START = 8
_PAUSE_S = 60.0  # after a finder's failure, as the next one would start with a new budget


class Inference:
    def __init__(self, starter: Starter | None, service: Service) -> None:
        """Without a starter it is off."""
        self._starter, self._service = starter, service
        self._resume_at = 0.0

    def serve_next(self) -> None:
        """The inference thread's step: one finder's life."""
        assert self._starter
        time.sleep(max(self._resume_at - time.monotonic(), 0))
        self._service.wait_for_strays(_STRAYS_TO_START)
        has_ended = False
        try:
            self._starter.run_finder(self._service)
            has_ended = True
        except (EOFError, OSError):
            log.warning("the search for the readers' order was killed, and pauses for a minute")
        finally:
            self._service.drop_unsealed()
            self._resume_at = 0.0 if has_ended else time.monotonic() + _PAUSE_S

    def report(self, caller: Caller | None) -> dict[str, Any]:
        """Only the owner learns of other users' readers."""
        findings = [
            each
            for uid, each in self._service.findings.items()
            if caller is None or caller.is_owner or caller.uid == uid
        ]
        found = [line for each in findings for line in each.found]
        states = [each.state for each in findings if each.found or each.state != FOUND]
        return {
            "state": states[-1] if states else "idle" if self._starter else "off",
            "found": found,
        }
