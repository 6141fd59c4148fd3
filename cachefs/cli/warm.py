"""`cachefs warm`: hands each index's paths to the daemon as a plan, and reports how it went.

Standard output carries the result alone. What was chosen, progress and warnings go to standard
error. Every command's start-up imports this module, so it imports the readers only when it runs.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
import time
from collections.abc import Iterator
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import click

from cachefs.channel import PLAN_COUNTS, Channel, ChannelError
from cachefs.cli.locate import choose_mount
from cachefs.cli.options import FOLDER, MOUNT, PATH, json_option
from cachefs.errors import CachefsError, UsageError
from cachefs.printable import printable
from cachefs.units import format_count, format_size

if TYPE_CHECKING:
    from cachefs.orders.lists.reader import Index
    from cachefs.orders.lists.reading import Options

Report = dict[str, Any]

_ABSOLUTE_NAME = re.compile(r"(?<![^\s\0\"',;|])/[^\0\t\r\n\"]{1,1000}")
_CLUES = 5

_EXAMPLE = """\b
Example:
  cachefs warm train.txt
  cachefs warm /fast/shard-*.tar
  cachefs warm clips.csv --template '{page_dir}/{videoid}.mp4'
"""


@click.command(epilog=_EXAMPLE)
@click.argument("indexes", metavar="INDEX...", nargs=-1, type=PATH)
@click.option(
    "--mount",
    type=MOUNT,
    help="Default: found from the paths, else the working folder, else the only mount.",
)
@click.option(
    "--base",
    "bases",
    type=FOLDER,
    multiple=True,
    help="The folder that entries are relative to: absolute, or from the origin's root. "
    "Repeatable.",
)
@click.option(
    "--template",
    "templates",
    metavar="TEXT",
    multiple=True,
    help="Build each path from fields: {0} is the first, {name} a named one, {path} the listed "
    "path and {stem} its stem. Repeatable.",
)
@click.option(
    "--replace-prefix",
    "prefixes",
    metavar="OLD=NEW",
    multiple=True,
    help="Rewrite the start of each entry. Repeatable.",
)
@click.option("--no-wait", is_flag=True, help="Register the plan and return; fetching goes on.")
@click.option("--dry-run", is_flag=True, help="Print the resolved files and fetch nothing.")
@click.option("--strict", is_flag=True, help="Exit with 1 if any listed file is missing.")
@click.option("--cancel", is_flag=True, help="Drop the plans of these indexes, or all plans.")
@json_option
def warm(
    indexes: tuple[str, ...],
    mount: str | None,
    bases: tuple[str, ...],
    templates: tuple[str, ...],
    prefixes: tuple[str, ...],
    no_wait: bool,
    dry_run: bool,
    strict: bool,
    cancel: bool,
    as_json: bool,
) -> None:
    """Fetch the listed files, and read ahead in their order.

    INDEX is a list of files (text, CSV, JSON, SQLite, Parquet, Arrow or YOLO's data.yaml,
    compressed or not), a folder for all that is below it, a data file such as a shard, or - for
    standard input.
    """
    from cachefs.orders.lists.reader import Index
    from cachefs.orders.lists.reading import Options
    from cachefs.orders.lists.spelling import expansions

    indexes = tuple(n for i in indexes for n in (not os.path.exists(i) and expansions(i)) or [i])
    if cancel:
        if bases or templates or prefixes or no_wait or dry_run or strict:
            raise UsageError("--cancel goes only with INDEX, --mount and --json; drop the rest")
        _cancel(indexes, mount, as_json)
        return
    _check_names(indexes)
    options = Options.parse(bases, templates, prefixes)

    started = time.monotonic()
    printer = _PathPrinter(as_json) if dry_run else None
    reports = []
    try:
        at = 0
        while at < len(indexes):
            with Index(indexes[at], _alike(indexes[at], indexes[at + 1 :])) as index:
                reports.append(_warm_index(index, options, mount, printer, not no_wait, strict))
            at += 1 + index.taken_along
    except KeyboardInterrupt:
        if not dry_run:
            _say("interrupted; fetching has stopped, and a rerun skips what is stored")
        raise

    total = _total(reports) | {"seconds": round(time.monotonic() - started, 3)}
    if printer:
        printer.finish(total)
    elif as_json:
        click.echo(json.dumps(total))
    elif _found(total):
        click.echo(_summary(total))
    _judge(reports, strict)


def _check_names(indexes: tuple[str, ...]) -> None:
    """Finds a slip in the last argument before the first one's hour of fetching."""
    if not indexes:
        raise UsageError("name an INDEX: a list of files, a folder, or - for standard input")
    if indexes.count("-") > 1:
        raise UsageError("standard input can be read only once; give - once")
    for name in indexes:
        try:
            if name != "-":
                os.stat(name)
        except OSError as error:
            raise CachefsError(f"cannot open {name}: {error.strerror}; check the path") from None


def _alike(name: str, following: tuple[str, ...]) -> list[str]:
    """The next arguments that have the same extension, or with none differ only in digits."""

    def shape(name: str) -> str:
        name = re.sub(r"\d|\.(gz|zst|bz2|xz)\Z", "", os.path.basename(name))
        return os.path.splitext(name)[1] or name

    return list(takewhile(lambda other: shape(other) == shape(name), following))


def _plan_name(index_name: str) -> str:
    return index_name if index_name == "-" else os.path.abspath(index_name)


def _clues(index: Index, options: Options) -> list[str]:
    """Paths that may show which mount is meant, the most telling first."""
    names = [*options.bases, *(new for _, new in options.prefixes)]
    names += _ABSOLUTE_NAME.findall(index.head[:8192])[:_CLUES]
    clues = [os.fsdecode(n.encode("utf-8", "surrogateescape")) for n in names if n.startswith("/")]
    return clues if index.name == "-" else [*clues, index.name]


def _cancel(indexes: tuple[str, ...], explicit: str | None, as_json: bool) -> None:
    """Looks for the mount as `warm` did, so far as the index is still there to show it."""
    from cachefs.orders.lists.reader import Index
    from cachefs.orders.lists.reading import Options

    def clues(name: str) -> list[str]:
        if explicit is None and os.path.isfile(name):
            with contextlib.suppress(CachefsError), Index(name) as index:
                return _clues(index, Options())
        return [] if name == "-" else [name]

    count = 0
    for name in indexes or [""]:
        arguments: dict[str, Any] = {"names": [_plan_name(name)]} if name else {}
        with Channel(choose_mount(explicit, clues(name) if name else []).mountpoint) as channel:
            count += channel.call("plan.cancel", **arguments)["cancelled"]
    click.echo(
        json.dumps({"cancelled": count}) if as_json else f"{format_count(count, 'plan')} cancelled"
    )


def _warm_index(
    index: Index,
    options: Options,
    explicit: str | None,
    printer: _PathPrinter | None,
    wait: bool,
    strict: bool,
) -> Report:
    from concurrent.futures import ThreadPoolExecutor

    from cachefs.orders.lists.feed import Feed, only_files
    from cachefs.orders.lists.view import View

    mount = choose_mount(explicit, _clues(index, options))
    report: Report = {
        "index": _plan_name(index.name),
        "mountpoint": mount.mountpoint,
        "origin": mount.origin,
        "plan": None,
        "notes": [],
    }

    def say(note: str) -> None:
        report["notes"].append(note)
        _say(f"{index.label}: {note}")

    # Leaving this block closes the session, which is what stops the fetching after Ctrl-C.
    with Channel(mount.mountpoint) as channel, Channel(mount.mountpoint) as asking:

        def relist(blob: bytes) -> bytes:
            with contextlib.suppress(ChannelError):  # an older daemon lacks the command
                asking.call("relist", blob)
            return b""

        view = View(mount, lambda blob: asking.exchange("probe", blob)[1], relist)
        batches = index.paths(view, options, say)
        if printer:
            count = sum(map(printer.write, only_files(view, batches, index.tally)))
            progress: Report = dict.fromkeys(PLAN_COUNTS, 0) | {"files": count, "done": True}
        else:
            with _progress_bar() as show, ThreadPoolExecutor(1) as sender:
                feed = Feed(channel, view, report["index"], index.tally, show)
                sent = sender.submit(feed.add, [])
                for batch in batches:
                    sent.result()
                    # A list with nothing in the origin is to leave no plan, and without waiting
                    # the daemon's count of missing files would come too late for --strict.
                    doubtful = feed.plan is None and not index.confirmed
                    if doubtful or (strict and not wait):
                        feed.add(batch, check=True)
                    else:  # the next batch is read while the daemon takes this one in
                        sent = sender.submit(feed.add, batch)
                sent.result()
                progress = feed.finish(wait)
            report["plan"] = feed.plan

    report |= {key: progress[key] + index.tally.counts[key] for key in PLAN_COUNTS}
    report["files"] += index.tally.counts.total()
    report |= {"done": progress["done"], "cache_error": progress.get("cache_error")}
    report["examples"] = {
        sort: index.tally.examples[sort] + progress.get("examples", {}).get(sort, [])
        for sort in ("missing", "failed", "outside")
    }
    return report


class _PathPrinter:
    """The output of --dry-run, written as it comes, since there may be millions of paths."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._started = False

    def write(self, paths: list[str]) -> int:
        if self._as_json:
            self._emit((", " if self._started else '{"paths": [') + json.dumps(paths)[1:-1])
        else:
            self._emit("\n".join(paths) + "\n")
        self._started = True
        return len(paths)

    def finish(self, total: Report) -> None:
        if self._as_json:
            self._emit(("" if self._started else '{"paths": [') + f"], {json.dumps(total)[1:]}\n")

    def _emit(self, text: str) -> None:
        sys.stdout.buffer.write(text.encode("utf-8", "surrogateescape"))
        sys.stdout.buffer.flush()


@contextlib.contextmanager
def _progress_bar() -> Iterator[Any]:
    """A function that shows a `plan.progress` reply, or None if nobody is watching."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress as rich
    from rich.console import Console

    columns = (
        rich.BarColumn(),
        rich.TaskProgressColumn(),
        rich.TextColumn("{task.description}"),
        rich.TimeRemainingColumn(),
    )
    with rich.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("reading the index", total=None)
        started = time.monotonic()

        def show(progress: Report) -> None:
            dealt = sum(progress[k] for k in ("fetched", "cached", "deferred")) + _lost(progress)
            size = progress["fetched_bytes"]
            rate = size / (time.monotonic() - started)
            text = f"{dealt}/{progress['files']} files, {format_size(size)}, {format_size(rate)}/s"
            bar.update(task, completed=dealt, total=progress["files"], description=text)

        yield show


def _total(reports: list[Report]) -> Report:
    total: Report = {key: sum(report[key] for report in reports) for key in PLAN_COUNTS}
    return total | {"done": all(report["done"] for report in reports), "indexes": reports}


def _lost(counts: Report) -> int:
    return counts["missing"] + counts["failed"] + counts["outside"]


def _found(counts: Report) -> int:
    return counts["files"] - counts["missing"] - counts["failed"]


def _summary(total: Report) -> str:
    if not total["done"]:
        files = format_count(_found(total), "file")
        return f"{files} planned; fetching goes on (see `cachefs status`)"
    parts = [
        f"{total['fetched']:,} fetched ({format_size(total['fetched_bytes'])})",
        f"{total['cached']:,} already cached",
        f"{total['deferred']:,} left for later",
        f"{total['missing']:,} missing",
    ]
    if total["fetched_bytes"] and not total["fetched"]:  # of files that are too large to fit
        parts[0] = f"{format_size(total['fetched_bytes'])} fetched"
    parts[2] += f" ({total['busy']:,} being written)" if total["busy"] else ""
    parts[3] += f" ({total['forbidden']:,} not yours to read)" if total["forbidden"] else ""
    parts += [f"{total['unstored']:,} not stored"] if total["unstored"] else []
    parts += [f"{total['failed']:,} failed"] if total["failed"] else []
    parts += [f"{total['outside']:,} outside the mount"] if total["outside"] else []
    return f"{', '.join(parts)}, in {total['seconds']:.1f} s"


def _judge(reports: list[Report], strict: bool) -> None:
    """Warns of whatever was not stored, and exits with 1 if that is a failure."""
    failed = False
    for report in reports:
        for message, fatal in _complaints(report, strict):
            name = "standard input" if report["index"] == "-" else report["index"]
            _say(f"{'' if fatal else 'warning: '}{name}: {message}")
            failed |= fatal
    if failed:
        sys.exit(1)


def _complaints(report: Report, strict: bool) -> Iterator[tuple[str, bool]]:
    def such_as(sort: str) -> str:
        return "such as " + ", ".join(f"'{path}'" for path in report["examples"][sort][:3])

    origin, listed = report["origin"], format_count(report["files"], "listed file")
    if not report["files"]:
        yield "is empty: it holds no files; check that it is the one you meant", True
    elif report["forbidden"]:
        cause = f"{report['missing']:,} of {listed} skipped, {such_as('missing')}"
        remedy = f"you may not read {report['forbidden']:,} of them; ask their owner for access"
        yield f"{cause}: {remedy}", strict or report["missing"] == report["files"]
    elif report["missing"] == report["files"]:
        remedy = "say where they are with --base, --template or --replace-prefix"
        yield f"none of {listed} found in {origin}, {such_as('missing')}; {remedy}", True
    elif report["missing"]:
        yield (
            f"{report['missing']:,} of {listed} missing from {origin}, {such_as('missing')}",
            strict,
        )
    if report["failed"]:
        remedy = f"check {origin}, then run this again"
        yield (
            f"origin errors on {report['failed']:,} of {listed}, {such_as('failed')}; {remedy}",
            True,
        )
    if report["cache_error"]:
        yield report["cache_error"], True
    if report["outside"]:
        cause = f"a symlink leaves the mount for {report['outside']:,} of {listed}"
        yield f"{cause}, {such_as('outside')}; mount with --follow-symlinks to cache them", strict


def _say(message: str) -> None:
    # Through sys.stderr as it is now: the progress bar replaces it, to keep lines above itself.
    print(f"cachefs: {printable(message)}", file=sys.stderr)
