"""A folder behind a web server on loopback and `rclone mount`, which counts its downloads.

It is an S3 server where rclone is 1.65 or newer, and else plain HTTP, which rclone mounts alike.
"""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path

from tools.bench import machine
from tools.bench.systems import free_port, run

_RCLONE = ("rclone", "--config", os.devnull)


class ObjectStore:
    def __init__(self, backing: Path, folder: Path) -> None:
        self.path, self._backing, self._log = folder / "bucket", backing, folder / "requests.log"
        self.is_s3 = "\n  s3 " in run(*_RCLONE, "serve", "--help")

    @property
    def requests(self) -> int:
        return self._log.read_text().count("HTTP REQUEST")

    @contextlib.contextmanager
    def running(self) -> Iterator[ObjectStore]:
        address = f"127.0.0.1:{(port := free_port())}"
        if self.is_s3:
            serve = ["s3", self._backing.parent, "--auth-key", "key,secret", "--etag-hash", ""]
            account = "provider=Other,access_key_id=key,secret_access_key=secret,env_auth=false"
            remote = f":s3,{account},endpoint='http://{address}':{self._backing.name}"
        else:
            serve, remote = ["http", self._backing], f":http,url='http://{address}':"
        logging = ["-vv", "--dump", "headers", "--log-file", self._log]
        self.path.mkdir()
        with _started("serve", *serve, "--addr", address, "--log-file", os.devnull):
            machine.wait_until(lambda: _listens(port), "rclone to serve")
            with _started("mount", remote, self.path, "--read-only", *logging):
                try:
                    machine.wait_until(self.path.is_mount, "rclone to mount")
                    yield self
                finally:
                    subprocess.run(["umount", "--lazy", self.path], check=False)


@contextlib.contextmanager
def _started(*arguments: object) -> Iterator[None]:
    # Neither a proxy nor anybody's own AWS settings have a say in this.
    environment = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
    with subprocess.Popen([*_RCLONE, *map(str, arguments)], env=environment) as process:
        try:
            yield
        finally:
            process.kill()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))
