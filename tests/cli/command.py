"""Runs the installed `cachefs` program, and builds status objects for code that only shows them."""

import json
import os
import signal
import sysconfig

from tests import harness

PROGRAM = os.path.join(sysconfig.get_path("scripts"), "cachefs")
TIMEOUT_S = 60
FILES, FILE_BYTES = 10, 5000  # in the origin of the `site` fixture


def content(number):
    return str(number).ljust(FILE_BYTES, ".")


def cachefs(*arguments, env=None, **details):
    environment = os.environ | (env or {})
    return harness.cachefs(*arguments, check=False, command=[PROGRAM], env=environment, **details)


def kill_daemon(pids):
    os.kill(pids[0], signal.SIGKILL)
    harness.eventually(lambda: not any(map(harness.is_running, pids)))


def report(*arguments, **details):
    """What a command that must succeed prints with --json."""
    result = cachefs(*arguments, "--json", **details)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def refusal(result, code):
    """The one line with which a command failed."""
    assert (result.returncode, result.stdout) == (code, ""), result.stderr
    (line,) = result.stderr.splitlines()
    assert line.startswith("cachefs: ")
    return line


def a_plan(**changes):
    return {
        "id": 1,
        "name": "train.txt",
        "group": None,
        "state": "following",
        "files": 1_281_167,
        "position": 320_000,
        "stored_ahead": 41_000,
        "fed_ahead": 512,
        "accuracy": 0.99,
    } | changes


def a_status(**changes):
    return {
        "origin": "/nas/imagenet",
        "mountpoint": "/fast",
        "cache_dir": "/ssd/cache",
        "engine": "direct",
        "version": "1.0",
        "read_only": False,
        "uptime_s": 100.0,
        "ttl_s": 3600.0,
        "pids": [10, 11],
        "roles": ["supervisor", "keeper"],
        "used_bytes": 50 << 30,
        "limit_bytes": 200 << 30,
        "pinned_bytes": 0,
        "known_files": 2000,
        "cached_files": 1000,
        "opens": 1000,
        "opens_by_tier": {"ram": 700, "ssd": 200, "shared": 0, "origin": 100},
        "hit_rates": {"ram": 0.7, "ssd": 0.2, "shared": 0.0, "origin": 0.1},
        "asked_bytes": 0,
        "bytes_by_tier": {"ram": 0, "ssd": 0, "shared": 0, "origin": 0},
        "origin_bytes": 1 << 30,
        "origin_calls": 4000,
        "origin_wait_s": 2.5,
        "origin_concurrency": 16,
        "ssd_bytes": 1 << 20,
        "fed_bytes": 1 << 20,
        "written_bytes": 0,
        "evicted_bytes": 0,
        "look_ahead": "following",
        "plans": [a_plan()],
        "bottleneck": None,
        "shared": None,
        "errors": {"origin": 0, "checksum": 0, "store": 0, "restarts": 0, "internal": 0},
        "warnings": [],
    } | changes


BOTTLENECK = {
    "origin_bytes_per_s": 40 << 20,
    "loader_bytes_per_s": 160 << 20,
    "cache_bytes_needed": 600 << 30,
}
SHARED = {
    "url": "redis://cache.example.org:6379",
    "state": "down",
    "hits": 7,
    "misses": 3,
    "read_bytes": 1 << 20,
    "offered_bytes": 2 << 20,
    "errors": 1,
}
