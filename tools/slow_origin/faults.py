"""Rules that make calls fail or wait."""

from __future__ import annotations

from dataclasses import dataclass

ANY_OP = "*"


@dataclass
class Rule:
    op: str
    path: bytes  # relative to the root; covers everything below it
    times: int | None  # None: until it is lifted
    errno: int = 0  # 0: the call is held
    after: bool = False  # held after it took effect, not before

    def claims(self, op: str, path: bytes) -> bool:
        """Whether the rule applies to this call, which then counts against `times`."""
        if self.times == 0 or self.op not in (op, ANY_OP):
            return False
        if self.path and not (path + b"/").startswith(self.path + b"/"):
            return False
        if self.times is not None:
            self.times -= 1
        return True
