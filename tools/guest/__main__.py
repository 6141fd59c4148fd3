"""`tools/guest/run`: one guest for each kernel, one after another, and a table of the results."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

import click

from tools import CHECKOUT
from tools.guest import machine, packages, suites

_STORE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cachefs-guest"
_OUTCOMES = "passed", "failed", "as origin", "skipped"
_ROW = "{:<8}{:<8}{:<11}" + "{:>11}" * len(_OUTCOMES)


@click.command(context_settings={"show_default": True})
@click.option(
    "--kernel", "kernels", type=click.Choice(list(packages.KERNELS)), multiple=True,
    default=["5.10", "6.12"],
)  # fmt: skip
@click.option(
    "--server", "servers", type=click.Choice(suites.SERVERS), multiple=True, default=suites.SERVERS
)
@click.option(
    "--suite", "chosen", type=click.Choice(suites.SUITES), multiple=True, default=suites.SUITES
)
@click.option("-k", "expression", default="", help="Only the tests that match, as in pytest.")
@click.option("--all", "everything", is_flag=True, help="Add fusepy, and every semantics test.")
@click.option("--minutes", type=click.FloatRange(min=0), default=60, help="Limit for each kernel.")
@click.option("--logs", type=click.Path(file_okay=False, path_type=Path), default=_STORE / "logs")
def main(
    kernels: tuple[str, ...],
    servers: tuple[str, ...],
    chosen: tuple[str, ...],
    expression: str,
    everything: bool,
    minutes: float,
    logs: Path,
) -> None:
    """Run the tests on real NFS and Samba servers, in an emulated machine.

    --kernel, --server and --suite may be repeated. The server `local` is the guest's own disk.
    """
    counts: dict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
    _compile_imports(with_torch="training" in chosen)
    for kernel in kernels:
        job = logs.absolute() / f"linux-{kernel}"
        shutil.rmtree(job, ignore_errors=True)
        job.mkdir(parents=True)
        suites.write_job(job, servers, chosen, expression, everything)
        _boot(kernel, job, minutes)
        for result in suites.results(job):
            counts[kernel, result.server, result.suite][result.outcome] += 1
            if result.outcome == "failed":
                click.echo(f"FAILED on {kernel}: {result.test}\n    {_cause(result.why)}")
    click.echo(_ROW.format("Linux", "server", "suite", *_OUTCOMES))
    for key, count in sorted(counts.items()):
        click.echo(_ROW.format(*key, *(count[outcome] for outcome in _OUTCOMES)))
    total = sum(counts.values(), Counter())
    click.echo(f"{total['passed']} passed, {total['failed']} failed")
    sys.exit(1 if total["failed"] or not total["passed"] else 0)


def _boot(kernel: str, job: Path, minutes: float) -> None:
    click.echo(f"Linux {kernel}: logs in {job}", err=True)
    began = time.monotonic()
    try:
        layers = packages.kernel(kernel, _STORE), packages.servers(_STORE)
        in_time = machine.run(*layers, job, minutes * 60)
    except subprocess.CalledProcessError as error:
        raise click.ClickException(f"{error.cmd[0]} failed: {error.stderr}") from error
    ending = "done" if in_time else "stopped by --minutes"
    click.echo(
        f"Linux {kernel}: {ending} after {(time.monotonic() - began) / 60:.1f} min", err=True
    )


def _compile_imports(with_torch: bool) -> None:
    """The guest would take minutes over what this machine compiles in seconds."""
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    steps = [
        ["-m", "compileall", "-q", "cachefs", "tools"],
        ["-m", "pytest", "--collect-only", "tests/origins", "tests/semantics"],
        *[["tests/origins/train.py", "--help"]] * with_torch,
    ]
    for step in steps:
        subprocess.run([sys.executable, *step], cwd=CHECKOUT, env=environment, capture_output=True)


def _cause(why: str) -> str:
    lines = why.splitlines() or [""]
    return next((line[1:].strip() for line in lines if line.startswith("E ")), lines[-1])[:200]


if __name__ == "__main__":
    main(prog_name="tools/guest/run")
