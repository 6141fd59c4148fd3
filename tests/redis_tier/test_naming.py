"""URLs, datasets' names, keys and values: what needs no server."""

import contextlib
import os
import random

import pytest

from cachefs.attrs import Attrs
from cachefs.errors import UsageError
from cachefs.redis_tier.dataset import MACHINE, Evidence, dataset_name, kind_of, name_from
from cachefs.redis_tier.entry import Entry
from cachefs.redis_tier.url import parse_url
from cachefs.store.record import Codec, DamagedError
from tools.slow_origin import SlowOrigin

ATTRS = Attrs(7, 300_000, 0, 1, 2, 3, 0o100644, 1, 0, 0, 0)


@pytest.mark.parametrize(
    ("url", "public", "address", "settings"),
    [
        ("redis://cache", "redis://cache", ("cache", 6379), {}),
        ("redis://[::1]:7/3", "redis://[::1]:7/3", ("::1", 7), {"db": 3}),
        ("redis://me:a%2Fb@c@h", "redis://h", ("h", 6379), {"username": "me", "password": "a/b@c"}),
        ("redis://h?password=x&db=2", "redis://h", ("h", 6379), {"password": "x", "db": 2}),
        ("unix://:x@/run/r.sock", "unix:///run/r.sock", "/run/r.sock", {"password": "x"}),
    ],
)
def test_a_url_is_read_and_shown_without_credentials(url, public, address, settings):
    endpoint = parse_url(url)
    assert (endpoint.public_url, endpoint.address) == (public, address)
    assert endpoint.settings == {"db": 0, **settings}
    assert "password" not in repr(endpoint)


@pytest.mark.parametrize(
    "url",
    [
        "hunter2",
        "http://:hunter2@host",
        "redis://",
        "redis://:hunter2@",
        "redis://:hunter2",
        "redis://:hunter2@host:99999",
        "redis://:hunter2@host:0",
        "redis://:hunter2@[::1",
        "redis://:hunter2@one,two",
        "redis://me:12/hunter2@host",
        "redis://me:12/hunter2@host?db=1",
        "redis://me:12#hunter2@host",
        "redis://me:12?hunter2@host",
        "redis://me:12?hunter2=@host",
        "redis://:hunter2\udcff@host",
        "redis://:hunter2@host?socket_timeout=0",
        "redis://:hunter2@host?socket_timeout=nan",
        "redis://:hunter2@host?socket_timeout=hunter2",
        "redis://:hunter2@host?ssl_cert_reqs=none",
        "rediss://host?ssl_cert_reqs=hunter2",
        "rediss://host?ssl_ca_certs=/hunter2",
        "unix://hunter2.sock",
        "unix://run/hunter2.sock",
    ],
)
def test_a_bad_url_is_refused_without_quoting_it(url):
    with pytest.raises(UsageError, match=r"^[^\n]*--shared[^\n]*; [^\n]*$") as refusal:
        parse_url(url)
    assert "hunter2" not in str(refusal.value)


def name(filesystem, source, folder="/", device=50, inode=9, ctime_ns=1, top_inode=2):
    return name_from(Evidence(filesystem, source, folder, device, inode, ctime_ns, top_inode))


def test_clients_of_one_server_agree_wherever_they_cut_the_path():
    assert (
        name("nfs4", "nas:/a/b") == name("nfs", "nas:/a/", "/b", 51) == name("nfs", "nas:/", "/a/b")
    )
    assert name("cifs", "//nas/a", "/b", inode=5) == name("smb3", "//nas/a/b", inode=6)
    assert name("virtiofs", "one", "/a") == name("virtiofs", "two", "/", device=51)


def test_other_servers_and_folders_have_other_names():
    names = [
        name("nfs", "nas:/a"),
        name("nfs", "nas:/a", "/b"),
        name("nfs", "nas:/ab"),
        name("nfs", "other:/a"),
        name("fuse.sshfs", "nas:", "/a"),
        name("fuse.sshfs", "nas:/", "/a"),
        name("virtiofs", "tag"),
        name("virtiofs", "tag", inode=10),
        name("tmpfs", "tmpfs"),
        name("tmpfs", "tmpfs", device=51),
        # Mounted one after the other, and so with one device number.
        name("fuse.gcsfuse", "bucket", inode=1, top_inode=1),
        name("fuse.gcsfuse", "other", inode=1, top_inode=1),
        name("fuse.gcsfuse", "bucket", inode=1, top_inode=1, ctime_ns=2),
    ]
    assert len(set(names)) == len(names)


def test_an_origin_that_could_be_taken_for_another_is_this_machines_alone():
    names = [
        name("ext4", "/dev/sda1", device=os.makedev(8, 1)),
        name("overlay", "overlay"),
        name("fuse", "mountpoint-s3", top_inode=1),
        name("fuse.s3fs", "s3fs", ctime_ns=5_000_000_000),
        name("fuse.sshfs", "me@localhost:/data", top_inode=1),
        name("fuse.sshfs", "[::1]:", top_inode=1),
        name("cifs", "//127.0.0.1/data", top_inode=1),
        name("fuse", "curlftpfs#ftp://me:hunter2@host/", top_inode=1),
    ]
    assert "hunter2" not in str(names)
    assert {kind_of(each) for each in names} == {MACHINE}


def name_of(folder, given=None):
    fd = os.open(folder, os.O_RDONLY)
    try:
        return dataset_name(given, str(folder), fd)
    finally:
        os.close(fd)


def test_real_mounts_of_one_folder_agree_and_its_neighbour_differs(data, slow, tmp_path):
    for folder in ("images", "masks"):
        (data / folder).mkdir()
    with SlowOrigin(data / "images", tmp_path / "with space", latency_s=0) as other:
        assert name_of(other.path) == name_of(slow.path / "images") != name_of(slow.path / "masks")
    assert name_of(data / "images") != name_of(data / "masks")
    assert name_of(data / "images", "v1") == name_of(slow.path, "v1") != name_of(slow.path, "v2")


def test_all_that_decides_the_bytes_is_in_the_key():
    same = {"dataset": "d", "path": b"a/b", "attrs": ATTRS, "block": range(10)}
    changes = [{}, {"dataset": "e"}, {"path": b"a/c"}, {"dataset": "da", "path": b"/b"}]
    changes += [{"block": range(1, 10)}, {"block": range(11)}]
    changes += [
        {"attrs": ATTRS._replace(**{f: 9})} for f in ("ino", "size", "mtime_ns", "ctime_ns")
    ]
    assert len({Entry.of(**same | change).key for change in changes}) == len(changes)
    mapped = ATTRS._replace(uid=5, gid=5, atime_ns=5, blocks=5)  # these differ between clients
    assert Entry.of(**same | {"attrs": mapped}) == Entry.of(**same)


def test_the_format_is_pinned():
    """Machines of different versions share a server. A change here needs a new KEY_PREFIX."""
    entry = Entry.of("name:d", b"a/b", ATTRS, range(4, 7))
    assert entry.key == b"cachefs:1:29aab3f17a77c30c69f8d23d8cafe28c"
    assert entry.encode(Codec(), b"abc").hex() == "03000000e3a3eab97458f83d616263"


@pytest.mark.parametrize("data", [random.Random(0).randbytes(150_000), b"text " * 30_000], ids=len)
def test_no_value_decodes_to_wrong_bytes(data):
    codec, rng = Codec(compress=True), random.Random(1)
    entry, other = (Entry.of("d", path, ATTRS, range(150_000, 300_000)) for path in (b"a", b"b"))
    value = entry.encode(codec, data)
    assert entry.decode(codec, value) == data
    wrong = [other.encode(codec, data), b"", value[:-1], value[1:], 7, [value]]
    for place in [*range(12), *rng.sample(range(len(value)), 50)]:
        wrong.append(value[:place] + bytes([value[place] ^ 1]) + value[place + 1 :])
    for each in wrong:
        with contextlib.suppress(DamagedError):
            assert entry.decode(codec, each) == data  # an overstated last length does no harm
