"""Writing to an object store that takes each file as one upload, as Mountpoint for S3 does."""

import errno
import os
import subprocess

from tests.origins.sites import Child, on
from tests.semantics.sites import fails_with, noise

on_s3 = on("like-s3", proved=True)


@on_s3
def test_a_file_is_overwritten(site):
    site.put_old("f", b"the old bytes")
    assert site.read("f") == b"the old bytes"
    for content in noise(3 << 20), b"new", b"":
        (site.fast / "f").write_bytes(content)
        assert site.read("f") == (site.data / "f").read_bytes() == content


@on_s3
def test_a_file_is_overwritten_while_another_process_reads_it(site):
    site.put_old("f", b"old")
    with open(site.fast / "f", "rb"):
        subprocess.run(["sh", "-ec", "echo new > f"], cwd=site.fast, check=True)
    assert (site.data / "f").read_bytes() == b"new\n"


@on_s3
def test_an_upload_goes_on_after_forked_workers_exit(site):
    with open(site.fast / "log", "wb", 0) as log:
        for _epoch in range(3):
            log.write(b"line\n")
            assert Child(os.getpid).result()
            subprocess.run(["true"], stdout=log, check=True)
    assert site.read("log") == b"line\n" * 3


@on_s3
def test_what_the_store_refuses_is_refused_and_loses_nothing(site):
    site.put_old("f", b"old")
    with fails_with(errno.EPERM):
        os.open(site.fast / "f", os.O_WRONLY | os.O_APPEND)
    assert site.read("f") == b"old"
