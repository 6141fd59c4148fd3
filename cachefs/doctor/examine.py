"""One visit of the doctor: the checks, the measurements and the verdict, in about 15 s at most."""

from __future__ import annotations

import os
import statistics
from dataclasses import dataclass, field

from cachefs.channel import below, list_mounts
from cachefs.config import default_cache_dir
from cachefs.doctor import checks, disks, sample
from cachefs.doctor.checks import Finding
from cachefs.doctor.deadline import NoAnswer, within
from cachefs.doctor.verdict import Machine, Verdict, judge
from cachefs.store.disk import nearest_existing, spare_bytes
from cachefs.units import (
    DEFAULT_MIN_FREE,
    format_count,
    format_duration,
    format_size,
    parse_reserve,
)

ORIGIN_PATIENCE_S = 11.0


@dataclass(frozen=True)
class Question:
    """The mount that someone has in mind."""

    origin: str | None
    cache_dir: str | None
    size_bytes: int | None
    min_free: tuple[int, float]  # bytes, and share of the disk


@dataclass
class Report:
    findings: list[Finding] = field(default_factory=list)
    measurements: dict[str, float] | None = None
    verdict: Verdict | None = None

    @property
    def failed(self) -> bool:
        return any(finding.level == "fail" for finding in self.findings)


def examine(question: Question) -> Report:
    report = Report([*checks.check_mounts(), *checks.check_fuse()])
    origin = question.origin and _behind_any_mount(os.path.abspath(question.origin), report)
    cache_dir = os.path.abspath(question.cache_dir or os.path.dirname(default_cache_dir("/")))
    room_bytes = _room_bytes(cache_dir, question)
    cache = checks.check_cache_disk(cache_dir, room_bytes)
    report.findings.append(cache)
    measured = origin and _measure_origin(origin, report)
    if not origin or not measured or cache.level == "fail":
        return report
    origin_storage, found = measured
    try:
        latency_s = sample.sample_cache_disk(nearest_existing(cache_dir), found.read_sizes)
    except OSError as error:
        text = f"cannot measure the cache's disk: {error.strerror}"
        report.findings.append(Finding("cache", "fail", text, "choose another with --cache-dir"))
        return report
    machine = Machine(
        cache_latency_s=latency_s,
        cache_room_bytes=room_bytes,
        memory_bytes=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        same_disk=disks.storage_of(cache_dir).device == origin_storage.device,
    )
    report.measurements = {
        "files": found.files,
        "total_bytes": found.total_bytes,
        "origin_latency_s": found.latency_s,
        "origin_reads_per_s": found.parallel_reads_per_s,
        "origin_bytes_per_s": found.bytes_per_s,
        "cache_latency_s": latency_s,
        "cache_room_bytes": room_bytes,
    }
    report.verdict = judge(origin, found, machine, _mount_options(question))
    return report


def _behind_any_mount(path: str, report: Report) -> str | None:
    """The origin to measure for `path`. Measuring a cachefs mount would call the origin fast."""
    for mount in list_mounts():
        rest = below(path, mount.mountpoint)
        if rest is None:
            continue
        origin = os.path.normpath(os.path.join(mount.origin, mount.folder, rest))
        if mount.origin == mount.mountpoint:
            text = f"{path} is cached already, and the mount hides the origin from measurement"
            report.findings.append(Finding("origin", "note", text, "see `cachefs status`"))
            return None
        report.findings.append(Finding("origin", "note", f"{path} is a cached view of {origin}"))
        return origin
    return path


def _room_bytes(cache_dir: str, question: Question) -> int:
    room = max(0, spare_bytes(cache_dir, *question.min_free))
    return room if question.size_bytes is None else min(room, question.size_bytes)


def _measure_origin(
    origin: str, report: Report
) -> tuple[disks.Storage, sample.OriginSample] | None:
    def fail(text: str, remedy: str) -> None:
        report.findings.append(Finding("origin", "fail", text, remedy))

    try:
        storage, found = within(
            ORIGIN_PATIENCE_S, lambda: (disks.storage_of(origin), sample.sample_origin(origin))
        )
    except NoAnswer:
        fail(f"{origin} did not answer in time", "check its server, its disk and `dmesg`")
    except OSError as error:
        fail(f"cannot read {error.filename or origin}: {error.strerror}", _remedy_for(error))
    else:
        if found:
            report.findings += _describe(origin, storage, found)
            return storage, found
        remedy = "if it is a share, mount it first; if it holds only links, name their target"
        fail(f"found no files in {origin}", remedy)
    return None


def _remedy_for(error: OSError) -> str:
    if isinstance(error, PermissionError):
        return "get read access: a cache grants none"
    return "name the dataset's folder, and check that its disk or share is mounted"


def _describe(origin: str, storage: disks.Storage, found: sample.OriginSample) -> list[Finding]:
    files = ("" if found.complete else "roughly ") + format_count(found.files, "file")
    lines = [
        f"{origin} is on {storage}",
        f"{files}, about {format_size(found.total_bytes)}",
        f"a random read of {format_size(statistics.median(found.read_sizes))} takes "
        f"{format_duration(found.latency_s)}; one in 20 takes "
        f"{format_duration(found.slow_latency_s)}",
        f"{sample.PARALLEL_READERS} readers get {found.parallel_reads_per_s:,.0f} reads/s; "
        f"the best rate seen was {format_size(found.bytes_per_s)}/s",
    ]
    findings = [Finding("origin", "ok", line) for line in lines]
    if found.unreadable:
        text = f"{format_count(found.unreadable, 'sampled file')} could not be read"
        remedy = "`find ORIGIN ! -readable` lists those that you may not read"
        findings.append(Finding("origin", "warn", text, remedy))
    return findings


def _mount_options(question: Question) -> list[str]:
    options = ["--cache-dir", question.cache_dir] if question.cache_dir else []
    if question.size_bytes is not None:
        options += ["--size", _as_typed(question.size_bytes)]
    if question.min_free != parse_reserve(DEFAULT_MIN_FREE):
        reserve_bytes, share = question.min_free
        options += ["--min-free", f"{share * 100:g}%" if share else _as_typed(reserve_bytes)]
    return options


def _as_typed(size_bytes: int) -> str:
    return format_size(size_bytes).replace(" ", "").replace(".0", "")
