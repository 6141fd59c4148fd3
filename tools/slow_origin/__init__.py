"""A slow origin for tests and benchmarks: a real FUSE mount that shows a folder, slowly.

It shares no code with cachefs, so that it can be the yardstick. `models` says what a call costs,
`passthrough` what the kernel may remember, `quirks` which habits of real origins it can take on,
and `handle` how to count calls and inject faults.
"""

from tools.slow_origin.handle import SlowOrigin

__all__ = ["SlowOrigin"]
