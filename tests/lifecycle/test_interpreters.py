"""A Python that was built against an old C library, as conda's is, lacks some of `os`."""

import pytest

from tests.harness import ENGINES, cachefs, is_running, make_files, patched

MISSING = (
    "memfd_create", "pidfd_open", "pidfd_send_signal", "copy_file_range", "P_PIDFD", "MFD_", "RWF_",
    "EPOLLEXCLUSIVE", "F_SEAL_", "MADV_FREE",
)  # fmt: skip
OLD_BUILD = patched(
    "import fcntl, mmap, os, select, signal",
    "modules = fcntl, mmap, os, select, signal",
    f"[delattr(m, name) for m in modules for name in dir(m) if name.startswith({MISSING})]",
)


@pytest.mark.parametrize("engine", ENGINES)
def test_it_mounts_reads_appends_and_unmounts(data, mount, engine):
    files = make_files(data, 10, 5000)
    fast = mount(data, "--engine", engine, command=OLD_BUILD)
    fast.warm(files)
    assert {name: fast.read(name) for name in files} == files
    status = fast.status()
    assert (status["cached_files"], status["origin_bytes"]) == (10, 10 * 5000)
    with open(fast / "log", "ab", buffering=0) as ours, open(data / "log", "ab", 0) as theirs:
        for file, text in (ours, b"one\0"), (theirs, b"two"), (ours, b"three"):
            file.write(text)
    assert (data / "log").read_bytes() == b"one\0twothree"
    assert fast.status()["errors"]["internal"] == 0
    cachefs("unmount", fast.path, command=OLD_BUILD)
    assert not any(map(is_running, fast.pids))
