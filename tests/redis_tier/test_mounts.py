"""Mounts as the machines of a cluster, judged by what the origin was asked for."""

import errno
import mmap
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.faults import sabotage
from tests.harness import cachefs, eventually, make_files, patched
from tests.redis_tier.servers import PATIENT, form_cluster
from tools.slow_origin import SlowOrigin


def read_all(node, files):
    assert [name for name, content in files.items() if node.read(name) != content] == []


def size_of(files):
    return sum(map(len, files.values()))


def test_a_second_machine_reads_no_data_from_the_origin(
    data, slow, server, mount, engine, tmp_path
):
    files = make_files(data, 20, (1, 100_000))
    files |= {"large": random.Random(0).randbytes(2_500_000), "text": b"text " * 50_000}
    for name in ("large", "text"):
        (data / name).write_bytes(files[name])
    first = mount(slow.path, "--shared", server.url, "--engine", engine)
    read_all(first, files)
    eventually(lambda: first.status()["shared"]["offered_bytes"] == size_of(files))
    with SlowOrigin(data, tmp_path / "elsewhere", latency_s=0) as elsewhere:
        second = mount(elsewhere.path, "--shared", server.url, "--engine", engine)
        read_all(second, files)
        assert elsewhere.counters()["read_bytes"] == 0
        status = second.status()
        assert status["opens_by_tier"]["shared"] == len(files)
        assert status["warnings"] == []
        assert status["shared"] == {
            "url": f"redis://127.0.0.1:{server.port}",
            "dataset": first.status()["shared"]["dataset"],
            "state": "up",
            "hits": 24,
            "misses": 0,
            "read_bytes": size_of(files),
            "offered_bytes": 0,
            "errors": 0,
        }
        second.forget_pages(files)
        read_all(second, files)
        assert second.status()["shared"] == status["shared"]  # a local hit asks no server


def test_streams_are_shared_whatever_the_size_of_their_reads(data, slow, server, mount, tmp_path):
    files = make_files(data, 4, 5_000_000)
    first = mount(slow.path, "--shared", server.url)

    def stream(name):
        with open(first / name, "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)  # requests straddle zones
            return b"".join(iter(lambda: file.read(100_000), b""))

    with ThreadPoolExecutor(len(files)) as pool:
        assert list(pool.map(stream, files)) == list(files.values())
    eventually(lambda: first.status()["shared"]["offered_bytes"] == size_of(files))
    with SlowOrigin(data, tmp_path / "elsewhere", latency_s=0) as elsewhere:
        read_all(mount(elsewhere.path, "--shared", server.url), files)
        assert elsewhere.counters()["read_bytes"] == 0


def test_no_other_dataset_version_or_forbidden_file_comes_from_the_server(
    data, slow, server, mount
):
    names = ("same", "changed", "forbidden", "deleted")
    for name in names:
        for dataset in ("images", "masks"):  # twins, as far as a test can make them
            (data / dataset).mkdir(exist_ok=True)
            (data / dataset / name).write_bytes(dataset[:5].encode())
        for dataset in ("images", "masks"):
            os.utime(data / dataset / name, ns=(1, 1))
    mount(slow.path / "images", "--shared", server.url).warm(names)
    assert len(server.blocks()) == len(names)

    read_all(mount(slow.path / "masks", "--shared", server.url), dict.fromkeys(names, b"masks"))

    (data / "images/changed").write_bytes(b"newer")
    os.utime(data / "images/changed", ns=(1, 1))
    second = mount(slow.path / "images", "--shared", server.url)
    read_all(second, {"same": b"image", "changed": b"newer"})
    assert second.status()["shared"]["hits"] == 1

    slow.fail("open", errno.EACCES, "images/forbidden")
    assert cachefs("warm", "-", "--mount", second.path, input="forbidden", check=False).returncode
    with pytest.raises(PermissionError):
        second.read("forbidden")
    (second / "deleted").stat()
    (data / "images/deleted").unlink()
    with pytest.raises(FileNotFoundError):
        second.read("deleted")


def test_a_name_joins_origins_that_cannot_tell_they_are_one(data, slow, server, mount):
    files = make_files(data, 5, 1000)
    unnamed = mount(data, "--shared", server.url)
    assert "--shared-dataset" in unnamed.status()["warnings"][0]
    options = "--shared", server.url, "--shared-dataset", "v1"
    mount(data, *options).warm(files)
    client = mount(slow.path, *options)
    read_all(client, files)
    assert (slow.counters()["read_bytes"], client.status()["warnings"]) == (0, [])


def test_a_file_too_recent_for_its_timestamps_is_not_shared(data, server, mount):
    files = make_files(data, 3, 1000)
    coarse = sabotage.constant("timestamps' tick", 3600 * 10**9)
    node = mount(data, "--shared", server.url, command=coarse)
    read_all(node, files)
    node.unmount()
    assert "cmdstat_get" not in server.admin.info("commandstats")
    assert server.admin.dbsize() == 0


def test_bytes_that_changed_under_the_same_timestamps_are_replaced(data, server, mount):
    (data / "file").write_bytes(b"old")
    with open(data / "file", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[:] = b"mid"  # only the first store to a page moves the timestamps
        node = mount(data, "--shared", server.url)
        node.warm(["file"])
        assert len(server.blocks()) == 1
        mapping[:] = b"new"
    cachefs("verify", node.path, "--origin", check=False)
    eventually(lambda: node.read("file") == b"new")
    eventually(lambda: any(server.admin.get(key).endswith(b"new") for key in server.blocks()))


def test_damaged_entries_cost_a_fetch_and_are_mended(data, slow, server, proxy, mount):
    files = make_files(data, 40, 5000)
    mount(slow.path, "--shared", server.url).warm(files)
    sound = {key: server.admin.get(key) for key in server.blocks()}
    keys = list(sound)
    server.admin.setrange(keys[0], 100, b"damage")
    server.admin.set(keys[1], sound[keys[2]])
    server.admin.set(keys[3], sound[keys[3]][:-1])
    slow.reset()
    node = mount(slow.path, "--shared", f"{proxy.url}?{PATIENT}")
    assert node.warm(files)["fetched"] == len(files)
    read_all(node, files)
    assert slow.counters()["read_bytes"] == 3 * 5000
    assert node.status()["shared"]["errors"] == 3
    assert {key: server.admin.get(key) for key in keys} == sound
    assert sum(b"\r\nGET\r\n" in request for request in proxy.requests) <= 5  # pipelined

    node.forget_pages(files)
    cachefs("evict", node.path)
    proxy.tamper = lambda piece: [piece.replace(b"\xaa", b"\xab")]  # in every block's midst
    read_all(node, files)
    assert node.status()["shared"]["errors"] >= 3 + len(files)


def test_a_mount_starts_without_its_server_and_finds_it_later(data, start_redis, mount):
    files = make_files(data, 10, 1000)
    server = start_redis(password="hunter2")
    server.kill()
    node = mount(data, "--shared", server.url.replace("//", "//:hunter2@"), "--shared-dataset", "d")
    read_all(node, dict(list(files.items())[:5]))
    status = node.status()
    assert status["shared"]["state"] == "down"
    assert "Connection refused" in status["warnings"][0]
    server.start()
    eventually(lambda: node.status()["shared"]["state"] == "up")
    read_all(node, files)
    eventually(lambda: len(server.blocks()) == 5)

    shown = [str(status), cachefs("status", node.path).stdout, node.log()]
    shown += [Path(f"/proc/{pid}/cmdline").read_text() for pid in status["pids"]]
    assert all("127.0.0.1" in text and "hunter2" not in text for text in shown)
    assert not any(b"hunter2" in file.read_bytes() for file in node.cache.iterdir())


def test_a_password_does_not_stay_in_the_environment(data, start_redis, mount, monkeypatch):
    server = start_redis(password="hunter2")
    monkeypatch.setenv("CACHEFS_SHARED", f"{server.url}&password=hunter2")
    status = mount(data).status()
    assert status["shared"]["state"] == "up"
    for pid in status["pids"]:
        assert b"hunter2" not in Path(f"/proc/{pid}/environ").read_bytes()


def test_a_password_in_the_users_place_does_not_stay_in_the_process_list(data, server, mount):
    node = mount(data, "--shared", server.url.replace("//", "//hunter2@"))
    for pid in node.status()["pids"]:
        assert b"hunter2" not in Path(f"/proc/{pid}/cmdline").read_bytes()


def test_redis_py_is_needed_only_with_the_option(data, server, mount, tmp_path):
    without = patched("import sys", "sys.modules['redis'] = None")
    assert mount(data, command=without).status()["shared"] is None
    for url, code, remedy in [
        (server.url.replace("//", "//:hunter2@"), 1, "pip install"),
        ("redis://:hunter2/x@127.0.0.1", 2, "%-encode"),
    ]:
        arguments = "mount", data, tmp_path / "refused", "--cache-dir", tmp_path / "unused"
        environment = {**os.environ, "CACHEFS_SHARED": url}
        result = cachefs(*arguments, command=without, env=environment, check=False)
        [line] = result.stderr.splitlines()
        assert result.returncode == code
        assert remedy in line and "hunter2" not in line
        assert not (tmp_path / "refused").exists() and not (tmp_path / "unused").exists()


def test_four_machines_read_the_origin_once(data, slow, server, mount):
    files = make_files(data, 400, 100_000)
    slow.set_latency(0.002)
    nodes = [mount(slow.path, "--shared", server.url, "--size", "8M") for _ in range(4)]
    epochs = [random.Random(epoch).sample(list(files), len(files)) for epoch in range(2)]

    def train(rank):
        for order in epochs:  # so the look-ahead runs on into files that others have yet to read
            nodes[rank].warm(order[rank::4], "--no-wait")
        for order in epochs:
            read_all(nodes[rank], {name: files[name] for name in order[rank::4]})

    with ThreadPoolExecutor(4) as ranks:
        list(ranks.map(train, range(4)))
    assert size_of(files) <= slow.counters()["read_bytes"] <= 1.1 * size_of(files)


def test_killing_a_cluster_member_in_mid_epoch_fails_no_read(data, slow, start_redis, mount):
    files = make_files(data, 200, 10_000)
    members = form_cluster(start_redis)
    first, second = (mount(slow.path, "--shared", member.url) for member in members[:2])
    first.warm(files)
    lost = len(members[1].blocks())
    slow.reset()

    def read(place, name):
        if place == len(files) // 2:
            members[1].kill()
        return second.read(name)

    with ThreadPoolExecutor(8) as readers:
        assert list(readers.map(read, range(len(files)), files)) == list(files.values())
    assert 0 < slow.counters()["read_bytes"] < lost * 10_000
