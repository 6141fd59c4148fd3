"""What a guest runs, and what its results mean. One pytest runs all: each start takes a minute."""

from __future__ import annotations

import json
import math
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tools import CHECKOUT

SERVERS = "nfs3", "nfs4", "samba", "local"
SUITES = "cases", "semantics", "training"

_SLOWDOWN = 5  # a real core runs about so many instructions in a nanosecond, and the guest one
_TRAINING = "tests/origins/test_training.py"
_FINISHED = "0", "1", "5"  # pytest's exit codes for passed, failed and nothing chosen


class Result(NamedTuple):
    server: str
    suite: str
    test: str
    outcome: str  # passed, failed, skipped, or "as origin"
    why: str


def write_job(
    job: Path, servers: tuple[str, ...], suites: tuple[str, ...], expression: str, everything: bool
) -> None:
    starts = {f"serve_{server.rstrip('34')}" for server in servers if server != "local"}
    (job / "servers.sh").write_text("".join(f"{start}\n" for start in sorted(starts)))
    quick = ["not fusepy", "not (test_training and nfs3)", "not (semantics and local)"]
    wanted = filter(None, [expression, *([] if everything else quick)])
    command = [
        *(sys.executable, "-m", "pytest", "-v", "--tb=short", "--runxfail", "--timeout=600"),
        "--durations=30",
        *("-p", "tools.guest.record", "-p", "pytest_timeout", "-p", "no:cacheprovider"),
        *("-k", " and ".join(f"({part})" for part in wanted)),
        *(file for suite in suites for file in _files(suite, everything)),
    ]
    (job / "job.sh").write_text(
        f"cd {shlex.quote(str(CHECKOUT))}\n"
        f"export CACHEFS_TEST_SERVERS={','.join(servers)} CACHEFS_TEST_SLOWDOWN={_SLOWDOWN}\n"
        f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {shlex.join(command)} >/job/pytest.log 2>&1\n"
        "echo $? >/job/exit\n"
    )


def _files(suite: str, everything: bool) -> list[str]:
    if suite == "semantics" and not everything:
        return [f"tests/semantics/test_{name}.py" for name in ("posix", "freshness", "writing")]
    files = (str(path.relative_to(CHECKOUT)) for path in CHECKOUT.glob("tests/*/test_*.py"))
    return sorted(file for file in files if _suite_of(file) == suite)


def _suite_of(test: str) -> str:
    if test.startswith(_TRAINING):
        return "training"
    return {"origins": "cases", "semantics": "semantics"}.get(test.split("/")[1], "")


def results(job: Path) -> Iterator[Result]:
    """A test of semantics that fails as early on the share itself asks for what that lacks."""
    reports = {r["test"]: r for r in map(json.loads, _lines(job / "results.jsonl"))}
    line = {test: _line(r["why"]) for test, r in reports.items() if r["outcome"] == "failed"}
    for test, report in reports.items():
        suite, outcome = _suite_of(test), report["outcome"]
        on_the_share = re.sub(r"(?<=[\[-])(direct|fusepy)(?=[\]-])", "plain", test)
        if suite == "semantics" and line.get(test, 0) >= (line.get(on_the_share) or math.inf):
            outcome = "as origin"
        server = next((name for name in SERVERS if name in test.partition("[")[2]), "local")
        yield Result(server, suite, test, outcome, report["why"])
    if "".join(_lines(job / "exit")) not in _FINISHED:
        yield Result("", "unfinished", "the run did not finish", "failed", f"see the logs in {job}")


def _line(traceback: str) -> int:
    """Where in the test function it failed; 0 for a failure in a fixture."""
    found = re.search(r":(\d+): in test_", traceback)
    return int(found[1]) if found else 0


def _lines(file: Path) -> list[str]:
    return file.read_text().splitlines() if file.exists() else []
