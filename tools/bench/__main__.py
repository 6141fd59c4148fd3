"""`python -m tools.bench [SCENARIO...]`: runs scenarios and prints their tables as Markdown."""

from __future__ import annotations

import json
import os
import resource
import shlex
import signal
import time
from collections.abc import Sequence
from pathlib import Path

import click

from tools import CHECKOUT
from tools.bench import BenchError, machine, publish
from tools.bench.lab import Lab, Settings
from tools.bench.results import Table
from tools.bench.scenarios import BY_DEFAULT, SCENARIOS, summary
from tools.bench.systems import NAMES

DOCS = CHECKOUT / "docs"


def select(wanted: Sequence[str]) -> list[str]:
    """The scenarios with these names, or of these families: `wait` is `wait-110k` and `wait-4k`."""
    chosen = []
    for word in wanted:
        matches = [name for name in SCENARIOS if word in (name, name.split("-")[0])]
        if not matches:
            raise click.UsageError(f"no scenario {word!r}; --help lists them")
        chosen += matches
    return list(dict.fromkeys(chosen or BY_DEFAULT))


@click.command(epilog="\b\n" + "\n".join(f"{name:15}{summary(name)}" for name in SCENARIOS))
@click.argument("scenarios", nargs=-1)
@click.option("--quick", is_flag=True, help="A tenth of the data, once: a check, not a figure.")
@click.option("--only", metavar="SYSTEM,...", default=",".join(NAMES), show_default=True)
@click.option("--repeats", type=click.IntRange(min=1), help="Default: 3, or 1 with --quick.")
@click.option("--mount-options", metavar="'OPTION ...'", default="", help="For `cachefs mount`.")
@click.option(
    "--baseline",
    type=click.Path(exists=True, dir_okay=False, executable=True, path_type=Path),
    help="Another installation's `cachefs` command, to measure beside this checkout's.",
)
@click.option(
    "--data",
    type=click.Path(file_okay=False, path_type=Path),
    default="/var/tmp/cachefs-bench",
    show_default=True,
    help="A folder on the SSD, for the caches and for datasets that later runs reuse.",
)
@click.option("--json", "json_file", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--publish", "publishing", is_flag=True, help="Replace the figures in docs/.")
def main(
    scenarios: tuple[str, ...],
    quick: bool,
    only: str,
    repeats: int | None,
    mount_options: str,
    baseline: Path | None,
    data: Path,
    json_file: Path | None,
    publishing: bool,
) -> None:
    """Measure cachefs beside a slow origin, the SSD and rclone. Without SCENARIOS: all of them."""
    names, systems = select(scenarios), only.split(",")
    if not set(systems) <= set(NAMES):
        raise click.UsageError(f"--only takes some of {','.join(NAMES)}")
    if publishing:
        if quick or mount_options or set(systems) != set(NAMES):
            raise click.UsageError("--publish chooses its own sizes, options and systems")
        names.sort(key=lambda name: name not in publish.places(DOCS))
        systems = list(publish.SYSTEMS)
    if os.geteuid() != 0:
        raise click.ClickException("only root can empty the kernel's caches; run this with sudo")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    data.mkdir(parents=True, exist_ok=True)
    repeats = repeats or (1 if quick else 3)
    options, baseline = shlex.split(mount_options), baseline and baseline.absolute()
    settings = Settings(data.resolve(), quick, systems, repeats, options, baseline)

    click.echo(machine.describe())
    tables: dict[str, Table] = {}
    for name in names:
        if table := _measure(name, settings):
            tables[name] = table
            if json_file:
                results = {name: table.as_json() for name, table in tables.items()}
                json_file.write_text(json.dumps({"machine": machine.describe(), **results}))
            if publishing:
                publish.write(DOCS, machine.describe(), tables)
    if failed := [name for name in names if name not in tables]:
        raise click.ClickException(f"not measured: {', '.join(failed)}")


def _measure(name: str, settings: Settings) -> Table | None:
    start = time.monotonic()
    try:
        with Lab(settings) as lab:
            table = SCENARIOS[name](lab)
    except (BenchError, OSError, ImportError) as error:
        click.echo(f"\n{name}: {error}", err=True)
        return None
    click.echo("\n" + publish.section(name, table))
    click.echo(f"({time.monotonic() - start:.0f} s)", err=True)
    return table


if __name__ == "__main__":
    main()
