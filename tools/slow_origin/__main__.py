"""`python -m tools.slow_origin BACKING MOUNTPOINT`: a slow origin to try things on by hand."""

from __future__ import annotations

import json
import signal
from contextlib import suppress

import click

from tools.slow_origin import SlowOrigin
from tools.slow_origin.quirks import QUIRKS

_NOT_NEGATIVE = click.FloatRange(min=0)


@click.command()
@click.argument("backing", type=click.Path(exists=True, file_okay=False))
@click.argument("mountpoint", type=click.Path(file_okay=False))
@click.option("--latency-ms", type=_NOT_NEGATIVE, help="Per call. Default: 2, or 0 with --disk.")
@click.option("--mb-per-s", type=_NOT_NEGATIVE, help="Bandwidth shared by all calls.")
@click.option("--disk", is_flag=True, help="Behave like a hard disk with one arm.")
@click.option("--attr-timeout-s", type=_NOT_NEGATIVE, default=1.0, show_default=True)
@click.option("--quirk", "quirks", type=click.Choice(list(QUIRKS)), multiple=True)
def main(
    backing: str,
    mountpoint: str,
    latency_ms: float | None,
    mb_per_s: float | None,
    disk: bool,
    attr_timeout_s: float,
    quirks: tuple[str, ...],
) -> None:
    """Show BACKING at MOUNTPOINT, slowly, until interrupted; then print the call counts."""
    latency_s = None if latency_ms is None else latency_ms / 1e3
    bandwidth = mb_per_s * 1e6 if mb_per_s else None
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    settings = latency_s, bandwidth, disk, attr_timeout_s
    try:
        with SlowOrigin(backing, mountpoint, *settings, quirks=quirks) as origin:
            with suppress(KeyboardInterrupt):
                click.echo(f"Serving {origin.path}; Ctrl-C unmounts.", err=True)
                signal.pause()
            click.echo(json.dumps(origin.counters(), sort_keys=True))
    except OSError as error:
        raise click.ClickException(f"cannot mount {mountpoint}: {error}") from error


if __name__ == "__main__":
    main()
