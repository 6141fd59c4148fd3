"""`cachefs doctor`: prints what cachefs.doctor finds."""

from __future__ import annotations

import sys
import textwrap
from typing import TYPE_CHECKING

import click

from cachefs.cli import options
from cachefs.cli.output import say, say_json
from cachefs.printable import printable

if TYPE_CHECKING:
    from cachefs.doctor.examine import Report

_COLUMNS = 80
_MARGIN_COLUMNS = 14


@click.command(short_help="Check the set-up, and whether a cache would help.")
@click.argument("origin", type=options.FOLDER, required=False)
@options.cache_options
@options.json_option
def doctor(
    origin: str | None,
    cache_dir: str | None,
    size_bytes: int | None,
    min_free: tuple[int, float],
    as_json: bool,
) -> int:
    """Check FUSE, permissions and the cache's disk. With ORIGIN, also measure it for up to 15 s,
    and say what a cache would gain. Exits with 1 if a check fails.

    \b
    Example:
      cachefs doctor /nas/imagenet --cache-dir /ssd/cache
    """
    from cachefs.doctor.examine import Question, examine

    if origin and sys.stderr.isatty():
        click.echo("Measuring, for up to 15 s...", err=True)
    report = examine(Question(origin, cache_dir, size_bytes, min_free))
    if as_json:
        say_json(
            {
                "ok": not report.failed,
                "checks": [finding._asdict() for finding in report.findings],
                "measurements": report.measurements,
                "verdict": report.verdict and report.verdict._asdict(),
            }
        )
    else:
        _print(report)
        if not origin:
            say()
            say("To learn whether a cache would help, run `cachefs doctor ORIGIN`.")
    return int(report.failed)


def _print(report: Report) -> None:
    for finding in report.findings:
        level = "FAIL" if finding.level == "fail" else finding.level
        _say_wrapped(f"{level:6}{finding.topic}".ljust(_MARGIN_COLUMNS), finding.text)
        _say_wrapped("-> ".rjust(_MARGIN_COLUMNS), finding.remedy)
    if report.verdict:
        for reason in report.verdict.reasons:
            say()
            _say_wrapped("", reason)
        say()
        for command in report.verdict.commands:
            say(f"  {command}")


def _say_wrapped(margin: str, text: str) -> None:
    lines = textwrap.wrap(
        printable(text), _COLUMNS - len(margin), break_long_words=False, break_on_hyphens=False
    )
    for number, line in enumerate(lines):
        say((" " * len(margin) if number else margin) + line)
