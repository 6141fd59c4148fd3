"""Apache Kvrocks, which keeps on disk what Redis keeps in memory."""

import functools
import os
import subprocess

import pytest
import redis
from redis.crc import key_slot

from tests.harness import eventually, make_files
from tests.redis_tier.servers import PATIENT, Kvrocks
from tests.redis_tier.test_tier import assert_shares, blocks, held, offer

pytestmark = pytest.mark.heavy


@pytest.fixture
def start(start_redis, monkeypatch):
    monkeypatch.setattr("cachefs.redis_tier.server._PROBE_EVERY_S", 0.05)
    return functools.partial(start_redis, kind=Kvrocks)


def test_a_second_machine_reads_no_data_from_the_origin_even_after_a_restart(
    data, slow, start, mount
):
    files = make_files(data, 20, (1, 1_500_000))
    server = start(password="secret")
    url = f"redis://:secret@127.0.0.1:{server.port}?{PATIENT}"
    first = mount(slow.path, "--shared", url)
    first.warm(files)
    eventually(lambda: first.status()["shared"]["offered_bytes"] == sum(map(len, files.values())))
    server.kill()
    server.start()

    slow.reset()
    second = mount(slow.path, "--shared", url)
    assert {name: second.read(name) for name in files} == files
    assert slow.counters()["read_bytes"] == 0
    status = second.status()
    assert (status["shared"]["state"], status["shared"]["errors"]) == ("up", 0)
    assert status["warnings"] == []


def test_a_claim_lapses_and_a_block_replaces_it(start, tier):
    server = start()
    ((entry, data),) = blocks(1).items()
    assert tier(server.url).get(entry).data is None
    eventually(lambda: not server.admin.exists(entry.key))
    assert_shares(tier(server.url), tier(server.url))
    assert tier(server.url).get(entry).data == data


def test_nodes_stop_short_of_max_db_size_and_go_on_when_it_is_raised(start, tier):
    server = start("--max-db-size", 1, "--rocksdb.disable_auto_compactions", "yes")
    node, first = tier(server.url), blocks(5, seed=-1)
    offer(node, first)
    for seed in range(2, 80):
        if node.status()["state"] != "full":
            offer(node, blocks(20, 1 << 20, seed))
    status = node.status()
    assert (status["state"], status["errors"], node.health.warnings) == ("full", 0, [])
    assert status["offered_bytes"] > 0.8 * (1 << 30)
    assert held(node, first) == first

    server.admin.config_set("max-db-size", 3)
    node = tier(server.url)
    assert node.status()["state"] == "up"
    assert_shares(node, tier(server.url))


def test_a_refusal_is_no_error_and_counts_as_full_until_a_write_is_taken(start, tier, monkeypatch):
    monkeypatch.setattr("cachefs.redis_tier.server._USABLE_SHARE", 100)  # its figures show room
    server, value = start("--max-db-size", 1), os.urandom(1 << 20)
    with pytest.raises(redis.ResponseError, match="max-db-size"):
        for number in range(3000):
            server.admin.set(number, value)
    node = tier(server.url)
    offer(node, blocks(5))
    (member,) = node._cluster.members
    eventually(lambda: member.room_bytes > 0)
    status = node.status()
    assert (status["state"], status["errors"], status["offered_bytes"]) == ("full", 0, 0)

    server.admin.flushall()
    server.admin.execute_command("COMPACT")
    eventually(lambda: server.admin.info("keyspace")["used_db_size"] < 1 << 20, 60)
    server.admin.config_set("max-db-size", 1)
    assert_shares(node, tier(server.url))
    assert node.status()["state"] == "up"


def test_a_disk_that_is_nearly_full_counts_as_full(start, tier, tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=900m", "none", tmp_path], check=True)
    try:
        node = tier(start("--dir", tmp_path).url)
        offer(node, blocks(5))
        assert (node.status()["state"], node.status()["offered_bytes"]) == ("full", 0)
    finally:
        subprocess.run(["umount", "-l", tmp_path], check=True)


def test_the_members_of_a_cluster_are_found_from_one(start, tier):
    members = [start("--cluster-enabled", "yes") for _ in range(2)]
    layout = "\n".join(
        f"{str(n) * 40} 127.0.0.1 {member.port} master - {n * 8192}-{n * 8192 + 8191}"
        for n, member in enumerate(members)
    )
    for n, member in enumerate(members):
        member.admin.execute_command("CLUSTERX", "SETNODES", layout, 1)
        member.admin.execute_command("CLUSTERX", "SETNODEID", str(n) * 40)
    given = blocks(20)
    assert {key_slot(entry.key) // 8192 for entry in given} == {0, 1}
    offer(tier(members[0].url), given)
    assert held(tier(members[1].url), given) == given
