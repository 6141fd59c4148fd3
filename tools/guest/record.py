"""A pytest plugin that writes each result out at once, so that a guest that hangs loses none."""

from __future__ import annotations

import json

import pytest


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when == "call" or not report.passed:
        result = {"test": report.nodeid, "outcome": report.outcome, "why": report.longreprtext}
        with open("/job/results.jsonl", "a") as results:
            print(json.dumps(result), file=results)
