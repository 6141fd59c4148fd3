import logging
import os
import subprocess
import sys

from cachefs.service import logs


def log_in_a_process(script, folder, foreground=False, **details):
    prologue = (
        "import logging, os\nfrom cachefs.service import logs\n"
        f"logs.configure({str(folder)!r}, {foreground})\n"
    )
    details.setdefault("stderr", subprocess.PIPE)
    command = [sys.executable, "-c", prologue + script]
    return subprocess.run(command, check=True, text=True, timeout=60, **details).stderr


def passed(folder, message, created=0.0, line=1, level=logging.ERROR):
    record = logging.LogRecord("test", level, "file.py", line, "%s", (message,), None)
    record.created = created
    return logs.LineFormatter().format(record) if folder.filter(record) else None


def test_several_processes_keep_the_file_bounded_and_its_lines_whole(tmp_path):
    script = """
os.fork(), os.fork()
for number in range(400):
    logging.info("%s end", "x" * 900)
"""
    assert log_in_a_process(script, tmp_path) == ""  # read to its end, so all four have exited
    files = sorted(tmp_path.iterdir())
    assert [file.name for file in files] == ["cachefs.log", "cachefs.log.1"]
    assert 250 << 10 < sum(file.stat().st_size for file in files) <= 512 << 10
    lines = [line for file in files for line in file.read_text().splitlines()]
    assert all(line.endswith(f" INFO {'x' * 900} end") and len(line) < 960 for line in lines)


def test_logging_survives_a_deleted_folder_and_a_full_disk(tmp_path):
    script = """
import resource, shutil
logging.error("one")
shutil.rmtree("cache")
logging.error("lost with the folder")
os.mkdir("cache")
resource.setrlimit(resource.RLIMIT_FSIZE, (0, -1))
logging.error("lost for want of space")
resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
logging.error("cannot read %s", "a\\nb\\udcff")
"""
    (tmp_path / "cache").mkdir()
    assert log_in_a_process(script, "cache", cwd=tmp_path) == ""
    (line,) = (tmp_path / "cache/cachefs.log").read_text().splitlines()
    assert line.endswith(r"ERROR cannot read a\nb\xff")


def test_the_journal_gets_priorities_and_a_terminal_gets_times(tmp_path):
    script = "logging.info('a'); logging.warning('b'); logging.error('c')"
    with open(tmp_path / "journal", "w+") as journal:
        stream = os.fstat(journal.fileno())
        environment = os.environ | {"JOURNAL_STREAM": f"{stream.st_dev}:{stream.st_ino}"}
        log_in_a_process(script, tmp_path, True, env=environment, stderr=journal)
    assert (tmp_path / "journal").read_text() == "<6>a\n<4>b\n<3>c\n"
    redirected = log_in_a_process(script, tmp_path, True, env=environment)
    assert redirected[0].isdigit() and redirected.endswith("ERROR c\n")
    assert not (tmp_path / logs.LOG_NAME).exists()


def test_a_repeated_error_is_folded_and_counted():
    folder = logs.RepeatFolder()
    lines = [line for _ in range(150) if (line := passed(folder, "full"))]
    assert lines == ["full", "full (and 8 like it)", "full (and 89 like it)"]
    assert passed(folder, "another fault", line=2) == "another fault"
    assert passed(folder, "full", created=logs.FOLD_WINDOW_S + 1) == "full (and 50 like it)"


def test_one_error_on_many_files_is_folded_too():
    folder = logs.RepeatFolder()
    lines = [line for n in range(5000) if (line := passed(folder, f"cannot read {n}"))]
    assert lines[:2] == ["cannot read 0", "cannot read 1"]
    assert len(lines) == logs.FOLD_VARIANTS + 2
