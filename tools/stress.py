"""Runs the random tests of the filesystem's semantics for longer, and on a new seed.

Usage: python -m tools.stress [--scale N] [--seed S] [PYTEST ARG...]
"""

from __future__ import annotations

import argparse
import os
import secrets
import subprocess
import sys

from tools import CHECKOUT

_TESTS = ["tests/semantics/test_model.py", "tests/semantics/test_concurrent.py"]


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m tools.stress",
        description="Compare mounts with a plain folder under random operations.",
        epilog="Other arguments go to pytest, for example: -k direct -n 2",
    )
    parser.add_argument("--scale", type=int, default=30, help="times the usual length (default 30)")
    parser.add_argument("--seed", type=int, help="to repeat a run (default: a new one)")
    options, for_pytest = parser.parse_known_args()
    if options.scale < 1:
        parser.error("--scale must be 1 or more")
    seed = secrets.randbelow(1 << 32) if options.seed is None else options.seed
    print(f"to repeat: {parser.prog} --scale {options.scale} --seed {seed}", flush=True)
    effort = {"CACHEFS_STRESS_SCALE": str(options.scale), "CACHEFS_STRESS_SEED": str(seed)}
    command = [sys.executable, "-m", "pytest", "--timeout=0", *_TESTS, *for_pytest]
    return subprocess.call(command, cwd=CHECKOUT, env=os.environ | effort)


if __name__ == "__main__":
    sys.exit(main())
