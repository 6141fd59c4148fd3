"""Runs `cachefs` as a user would, and reads back the plans that a `cachefs run` gave its mount."""

import json
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from tests import harness

SCRIPTS = Path(__file__).parent / "scripts"
TIMEOUT_S = 100


def call(*words, **options):
    options.setdefault("text", True)
    return subprocess.run(list(map(str, words)), capture_output=True, timeout=TIMEOUT_S, **options)


def cachefs(*words, **options):
    return harness.cachefs(*map(str, words), check=False, timeout=TIMEOUT_S, **options)


def spied(log, *words, **options):
    return call(sys.executable, SCRIPTS / "spy.py", log, *words, **options)


def assert_refused(result, code, *words):
    assert result.returncode == code
    assert not result.stdout
    (line,) = result.stderr.splitlines()
    assert all(word in line for word in words), line


@dataclass
class Plan:
    name: str
    group: str
    paths: list = field(default_factory=list)
    started_at: float | None = None
    sealed_at: float | None = None
    cancelled_at: float | None = None


def read_plans(log):
    plans = {}
    for entry in map(json.loads, Path(log).read_text().splitlines()):
        if entry["command"] == "plan.open":
            assert entry["fill"] is False
            plans[entry["plan"]] = Plan(entry["name"], entry["group"])
        elif entry["command"] == "plan.add":
            plan = plans[entry["plan"]]
            plan.paths += entry["paths"]
            plan.started_at = plan.started_at or entry["time"]
        elif entry["command"] == "plan.seal":
            plans[entry["plan"]].sealed_at = entry["time"]
        elif entry["command"] == "plan.cancel":
            for plan in plans.values():
                if plan.group == entry["group"]:
                    plan.cancelled_at = plan.cancelled_at or entry["time"]
    return list(plans.values())
