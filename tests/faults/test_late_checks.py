"""An answer of the origin that a change has overtaken is not trusted."""

import os
from concurrent.futures import ThreadPoolExecutor

from cachefs import linux
from tests.faults import sabotage
from tests.harness import backdate, eventually


def ask_the_daemon(path):
    fd = os.open(path, os.O_PATH)
    try:
        linux.statx(fd, True)
    finally:
        os.close(fd)


def test_a_folder_shows_our_change_though_it_was_being_checked(data, slow, mount, tmp_path):
    (data / "d").mkdir()
    backdate(data / "d")
    trigger, paused = tmp_path / "trigger", tmp_path / "paused"
    command = sabotage.command("examine a name", sabotage.pause_once, trigger, True, "b'd'")
    folder = mount(slow.path, "--ttl", "inf", command=command) / "d"
    slow.hold("mkdir")
    with ThreadPoolExecutor(2) as pool:
        change = pool.submit(os.mkdir, folder / "new")
        slow.wait_held()
        trigger.touch()
        look = pool.submit(ask_the_daemon, folder)
        try:
            eventually(paused.exists)
            slow.release()
            change.result(timeout=10)
        finally:
            slow.release()
            paused.unlink(missing_ok=True)
        look.result()
    assert os.stat(folder).st_mtime_ns == os.stat(data / "d").st_mtime_ns
