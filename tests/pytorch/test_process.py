"""`cachefs run` stands between a command and its caller without either noticing."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys

import pytest

from cachefs import linux
from tests.harness import COMMAND
from tests.pytorch.commands import assert_refused, cachefs, call

ECHO_SIGNALS = """
import os, signal
wanted = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print(os.getpid(), flush=True)
while True:
    print(signal.sigwait(wanted).name, flush=True)
"""


def run_python(code, **options):
    return cachefs("run", "--quiet", "--", sys.executable, "-c", code, **options)


@contextlib.contextmanager
def echoing():
    command = [*COMMAND, "run", "--", sys.executable, "-c", ECHO_SIGNALS]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as run:
        try:
            yield run, int(run.stdout.readline())
        finally:
            run.kill()


def answer(run, number):
    run.send_signal(number)
    return run.stdout.readline().strip()


def test_input_output_and_exit_code_pass_through():
    code = "import sys; print(input()[::-1]); print('oops', file=sys.stderr); sys.exit(7)"
    result = cachefs("run", sys.executable, "-c", code, input="abc\n")
    assert (result.returncode, result.stdout, result.stderr) == (7, "cba\n", "oops\n")


def test_options_after_the_command_are_its_own():
    result = cachefs("run", "echo", "--json", "--help", "--", "")
    assert result.stdout == "--json --help -- \n"
    assert "no PyTorch DataLoader was seen" in result.stderr


def test_json_report_without_a_loader():
    assert json.loads(cachefs("run", "--json", "true").stderr) == {"verdict": "no_loader"}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, signal.SIGPIPE])
def test_death_by_a_signal_passes_through(number):
    assert cachefs("run", "sh", "-c", f"kill -{int(number)} $$").returncode == -number


def test_descriptors_and_signal_settings_are_inherited(tmp_path):
    probe = ["sh", "-c", "ls /proc/$$/fd; exec grep -E 'Sig(Blk|Ign)' /proc/self/status"]
    with open(tmp_path / "extra", "w") as extra:
        options = {"pass_fds": [extra.fileno()], "stdin": subprocess.DEVNULL}
        direct = call("nohup", *probe, **options)
        assert call("nohup", *COMMAND, "run", *probe, **options).stdout == direct.stdout != ""


def test_signals_sent_to_run_reach_the_command():
    with echoing() as (run, _):
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
            assert answer(run, number) == number.name


def test_a_signal_to_the_whole_group_arrives_once():
    with echoing() as (run, _):
        assert answer(run, signal.SIGUSR2) == "SIGUSR2"
        for _ in range(2):
            os.killpg(run.pid, signal.SIGINT)
            assert run.stdout.readline() == "SIGINT\n"
            assert answer(run, signal.SIGUSR2) == "SIGUSR2"


def test_killing_run_kills_the_command():
    with echoing() as (run, pid):
        command = linux.pidfd_open(pid)
        run.kill()
        assert select.select([command], [], [], 30)[0]
        os.close(command)


def test_a_missing_command_gets_one_line():
    assert_refused(cachefs("run", "no-such-program"), 1, "no-such-program", "No such file")
    assert_refused(cachefs("run"), 2, "COMMAND")


def test_a_wrong_mount_is_refused_before_the_command_starts(tmp_path):
    assert_refused(cachefs("run", "--mount", tmp_path, "echo", "ran"), 1, "not a cachefs mount")


def test_the_module_path_is_as_without_run(tmp_path):
    code = "import sys; print(sys.path, [name for name in sys.modules if '_hooks' in name])"
    environment = {**os.environ, "PYTHONPATH": f"{tmp_path}::/nowhere"}
    direct = call(sys.executable, "-c", code, env=environment, cwd=tmp_path)
    assert run_python(code, env=environment, cwd=tmp_path).stdout == direct.stdout != ""


@pytest.mark.parametrize("ending", ["", "import missing_module"])
def test_an_existing_sitecustomize_runs_once(tmp_path, ending):
    (tmp_path / "sitecustomize.py").write_text(f"print('customized')\nMARK = 5\n{ending}")
    code = "import sys; print(getattr(sys.modules.get('sitecustomize'), 'MARK', None))"
    command = [
        "sh",
        "-c",
        f'PYTHONPATH="$PYTHONPATH:{tmp_path}" "$0" -c "$1"',
        sys.executable,
        code,
    ]
    direct, hooked = call(*command), cachefs("run", "--quiet", *command)
    assert (hooked.stdout, hooked.stderr) == (direct.stdout, direct.stderr)
    assert hooked.stdout.count("customized") == 1


def test_an_unfamiliar_pytorch_is_left_alone(tmp_path):
    package = tmp_path / "torch" / "utils" / "data"
    package.mkdir(parents=True)
    (package / "dataloader.py").write_text("VALUE = 3")
    (tmp_path / "torch" / "__init__.py").touch()
    result = run_python("from torch.utils.data.dataloader import *; print(VALUE)", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "3\n")
    assert result.stderr.count("left alone") == 1
