"""What all commands share: help, variables, completion, and how they fail."""

import math
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest

from cachefs.cli import main
from cachefs.cli.mount import build_config
from cachefs.config import MountConfig
from tests.cli.command import PROGRAM, cachefs, refusal

HEAVY = {"numpy", "rich", "lmdb", "prometheus_client", "zstandard", "ijson", "redis", "torch"}
LIGHT = {"cli", "channel", "config", "errors", "printable", "units"}


def command(name):
    return main.cachefs.get_command(click.Context(main.cachefs), name)


def config_of(*arguments):
    settings = command("mount").make_context("mount", ["o", "m", *arguments]).params
    del settings["as_json"]
    return build_config(**settings)


@pytest.mark.parametrize("name", main.COMMANDS)
def test_help_has_an_example_that_uses_real_options(name):
    subject = command(name)
    examples = re.split(r"Examples?:", f"{subject.help}\n{subject.epilog}")[1]
    uses = re.findall(rf"cachefs\W* {name}\b(.*)", examples)
    assert uses
    flags = {
        flag for use in uses for flag in re.findall(r" (--?\w[\w-]*)", re.split(r" -- |\|", use)[0])
    }
    assert flags <= {flag for option in subject.params for flag in option.opts}


def test_the_manual_names_every_command_and_option():
    manual = (Path(__file__).parents[2] / "docs/commands.md").read_text()
    for name in main.COMMANDS:
        if not command(name).hidden:
            assert f"cachefs {name}" in manual
            for option in command(name).params:
                if isinstance(option, click.Option) and not option.hidden:
                    assert any(flag in manual for flag in option.opts), (name, option.opts)


def test_help_imports_nothing_heavy():
    result = cachefs("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "cachefs.cli.options" in imported
    assert not imported & set(HEAVY)
    packages = {name.split(".")[1] for name in imported if name.startswith("cachefs.")}
    assert packages <= LIGHT


def test_the_defaults_are_those_of_the_configuration():
    assert config_of() == MountConfig("o", "m")


def test_options_and_variables_mean_the_same(monkeypatch):
    given = {
        "--cache-dir": "~/c",
        "--size": "2g",
        "--min-free": "1G",
        "--ttl": "inf",
        "--engine": "fusepy",
        "--compress": "off",
        "--infer-order": "off",
        "--max-bandwidth": "1M/s",
        "--metrics": "localhost:9464",
        "--shared": "redis://host",
        "--shared-dataset": "set",
        "--servers": "3",
        "--block-size": "64K",
        "--extra-cache": "/ssd2=1G",
    }
    switches = ["--read-only", "--allow-other", "--follow-symlinks", "--foreground"]
    expected = MountConfig(
        *("o", "m", os.path.expanduser("~/c"), 2 << 30, 1 << 30, 0.0, math.inf),
        read_only=True,
        allow_other=True,
        follow_symlinks=True,
        engine="fusepy",
        compress=False,
        infer_order=False,
        foreground=True,
        max_bandwidth_bytes_per_s=1 << 20,
        metrics=("localhost", 9464),
        shared_url="redis://host",
        shared_dataset="set",
        servers=3,
        block_bytes=64 << 10,
        extra_caches=(("/ssd2", 1 << 30),),
    )
    assert config_of(*switches, *map("=".join, given.items())) == expected
    for flag, value in (given | dict.fromkeys(switches, "true")).items():
        monkeypatch.setenv("CACHEFS" + flag[1:].upper().replace("-", "_"), value)
    assert config_of() == expected
    monkeypatch.setenv("CACHEFS_READ_ONLY", "false")
    overridden = config_of("--size", "1G")
    assert (overridden.size_bytes, overridden.read_only) == (1 << 30, False)


def test_other_commands_variables_carry_the_command(monkeypatch):
    def checks_the_origin():
        return command("verify").make_context("verify", ["m"]).params["origin"]

    monkeypatch.setenv("CACHEFS_ORIGIN", "/a/script/of/the/user/sets/this")
    assert not checks_the_origin()
    monkeypatch.setenv("CACHEFS_VERIFY_ORIGIN", "1")
    assert checks_the_origin()


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ("umount /fast", 2, "did you mean `unmount`?"),
        ("mount /data", 2, "see `cachefs mount --help`"),
        ("mount a b --size 200", 2, "200G"),
        ("mount a b --shared redis//:secret@host", 2, "malformed"),
        ("mount a b --shared redis://:secret@[host", 2, "malformed"),
        ("mount a b --shared-dataset x", 2, "CACHEFS_SHARED"),
        ("evict ''", 2, "the path is empty"),
        ("pin '/proc/\x1b[2J\nx'", 1, r"/proc/\x1b[2J\nx is in no cachefs mount"),
        ("status /proc", 1, "not a cachefs mount"),
    ],
)
def test_a_mistake_gets_one_line(arguments, code, words):
    assert words in refusal(cachefs(*shlex.split(arguments)), code)


def test_a_bad_variable_is_named():
    assert "CACHEFS_SIZE" in refusal(cachefs("mount", "a", "b", env={"CACHEFS_SIZE": "7"}), 2)


@pytest.mark.parametrize(
    "arguments",
    [
        "mount a b redis://:hunter2@host",
        "mount a b --metrics redis://user:a@hunter2@host",
        "mount a b --size unix:///run/r.sock?password=hunter2",
        "status redis://:hunter2@host",
    ],
)
def test_a_misplaced_url_does_not_show_its_password(arguments):
    result = cachefs(*arguments.split())
    assert "***" in result.stderr
    assert "hunter2" not in result.stderr + result.stdout


def test_a_deleted_working_folder_gets_one_line(tmp_path):
    script = 'mkdir gone; cd gone; rmdir ../gone; exec "$0" evict file'
    result = subprocess.run(
        ["sh", "-c", script, PROGRAM], cwd=tmp_path, capture_output=True, text=True
    )
    assert "working folder" in refusal(result, 1)


def test_bash_completes_commands_options_and_choices():
    script = """
        eval "$(cachefs completion bash)"
        try() { COMP_WORDS=(cachefs "$@") COMP_CWORD=$# COMPREPLY=()
                _cachefs_completion cachefs; echo "${COMPREPLY[*]}"; }
        try un; try mount --cach; try mount --engine f
    """
    path = os.pathsep.join([os.path.dirname(PROGRAM), os.path.dirname(sys.executable), os.defpath])
    output = subprocess.check_output(["bash", "-c", script], env={"PATH": path}, text=True)
    assert output.splitlines() == ["unmount unpin", "--cache-dir", "fusepy"]
