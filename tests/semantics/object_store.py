"""An origin like an object-store mount: it numbers names, not files, and its times never move."""

import contextlib
import os
import subprocess
import sys

from cachefs import linux
from tests.harness import eventually

_TIME_NS = 10**18


@contextlib.contextmanager
def object_store(data, path):
    path.mkdir()
    with subprocess.Popen([sys.executable, "-m", __name__, data, path], cwd=_root()) as server:
        try:
            eventually(path.is_mount)
            yield path
        finally:
            with contextlib.suppress(OSError):
                linux.unmount(os.fsencode(path), linux.MNT_FORCE | linux.MNT_DETACH)
            server.kill()


def _root():
    return os.path.join(os.path.dirname(__file__), "..", "..")


def _serve(data, path):
    from fuse import FUSE, Operations

    class Store(Operations):
        use_ns = True

        def getattr(self, name, fh=None):
            status = os.lstat(data + name)
            times = dict.fromkeys(("st_atime", "st_mtime", "st_ctime"), _TIME_NS)
            size = 0 if os.path.isdir(data + name) else status.st_size
            return {"st_mode": status.st_mode, "st_nlink": 1, "st_size": size, **times}

        def readdir(self, name, fh):
            return [".", "..", *os.listdir(data + name)]

        def open(self, name, flags):
            return os.open(data + name, flags)

        def read(self, name, size, offset, fh):
            return os.pread(fh, size, offset)

        def write(self, name, content, offset, fh):
            return os.pwrite(fh, content, offset)

        def release(self, name, fh):
            os.close(fh)

        def rename(self, old, new):
            os.rename(data + old, data + new)

    FUSE(Store(), path, foreground=True, attr_timeout=0, entry_timeout=0)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
