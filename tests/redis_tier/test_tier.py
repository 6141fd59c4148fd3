"""The tier against real servers, without a mount."""

import random
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from redis.crc import key_slot

from cachefs.attrs import Attrs
from cachefs.redis_tier.entry import Entry
from cachefs.redis_tier.outbox import Outbox
from tests.harness import eventually
from tests.redis_tier.servers import PATIENT, form_cluster

HASTY = "socket_timeout=0.2"


def blocks(count, size=20_000, seed=0):
    rng, attrs = random.Random(seed), Attrs(*[0] * 11)
    return {
        Entry.of(str(seed), b"%d" % number, attrs, range(size)): rng.randbytes(size)
        for number in range(count)
    }


def offer(tier, given):
    for entry, data in given.items():
        tier.offer(entry, data, demanded=False)
    tier.flush()


def held(tier, wanted):
    return {entry: answer.data for entry, answer in tier.get_many(list(wanted)).items()}


def assert_shares(first, second):
    given = blocks(5)
    offer(first, given)
    assert {entry: second.get(entry).data for entry in given} == given
    assert first.status()["offered_bytes"] == second.status()["read_bytes"] == 100_000
    assert first.health.warnings == second.health.warnings == []


def test_a_port_and_a_socket_lead_to_the_same_entries(start_redis, tier):
    server = start_redis(password="a/b")
    first = tier(f"redis://:a%2Fb@127.0.0.1:{server.port}/3?{PATIENT}")
    assert_shares(first, tier(f"unix://{server.socket}?db=3&password=a%2Fb&{PATIENT}"))
    assert list(server.admin.info("keyspace")) == ["db3"]


def test_tls_is_spoken_and_the_certificate_checked(start_redis, tier, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
    names = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = [*request.split(), *names.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    files = "--tls-cert-file", certificate, "--tls-key-file", key, "--tls-ca-cert-file", certificate
    url = f"rediss://127.0.0.1:{start_redis(*files, tls=True).port}?{PATIENT}"
    url += f"&ssl_certfile={certificate}&ssl_keyfile={key}"
    assert_shares(tier(f"{url}&ssl_ca_certs={certificate}"), tier(f"{url}&ssl_cert_reqs=none"))
    doubter = tier(url)
    assert doubter.status()["state"] == "down"
    assert "certificate verify failed" in doubter.health.warnings[0]


@pytest.mark.parametrize("credentials", ["", ":hunter2@", "nobody:hunter2@"])
def test_a_wrong_password_is_named_but_not_shown(start_redis, tier, credentials):
    refused = tier(f"redis://{credentials}127.0.0.1:{start_redis(password='x').port}?{PATIENT}")
    assert refused.status()["state"] == "down"
    assert "wrong or missing password" in refused.health.warnings[0]
    assert "hunter2" not in str([refused.status(), refused.health.warnings])


def test_a_server_that_repeats_the_password_is_not_quoted(start_redis, tier):
    server = start_redis("--rename-command", "AUTH", "")
    refused = tier(f"redis://:hunter2@127.0.0.1:{server.port}?{PATIENT}")
    assert refused.health.warnings
    assert "hunter2" not in str(refused.health.warnings)


def test_a_user_who_may_only_read_still_gains(server, tier):
    server.admin.execute_command("ACL", "SETUSER", "guest", "on", ">x", "~*", "+@read", "+ping")
    guest, given = tier(server.url.replace("//", "//guest:x@")), blocks(5)
    offer(tier(server.url), given)
    assert {entry: guest.get(entry).data for entry in given} == given
    assert (guest.status()["state"], guest.status()["errors"]) == ("up", 0)
    assert "refuses writes" in guest.health.warnings[0]


def test_the_documented_rights_are_enough(server, tier):
    rights = "+get +set +del +strlen +exists +ping +info +select +cluster|slots"
    server.admin.execute_command(
        "ACL", "SETUSER", "node", "on", ">x", "~cachefs:*", *rights.split()
    )
    url = server.url.replace("//", "//node:x@")
    assert_shares(tier(url), tier(url))
    # redis-py offers its name and version, and does not mind a refusal.
    assert {entry["object"] for entry in server.admin.acl_log()} <= {"client|setinfo"}


def test_a_machine_waits_for_the_block_that_another_is_fetching(server, tier, monkeypatch):
    monkeypatch.setattr("cachefs.redis_tier.tier._CLAIM_MS", 30_000)
    first, second = tier(server.url), tier(server.url)
    [(entry, data)] = blocks(1).items()
    assert first.get(entry).data is None
    assert first.get(entry).data is None  # it does not wait for itself
    assert not second.has(entry)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(second.get, entry)
        eventually(lambda: server.admin.info("commandstats")["cmdstat_get"]["calls"] > 3)
        first.offer(entry, data, demanded=True)
        assert waiting.result().data == data
    assert second.has(entry)


@pytest.mark.parametrize("is_under_way", [False, True])
def test_a_replacement_wins_over_old_bytes_that_are_not_sent_yet(server, tier, is_under_way):
    node = tier(server.url)
    [(entry, old)] = blocks(1).items()
    new, sizes = old[::-1], []

    def on_sent(size):
        sizes.append(size)
        if is_under_way and len(sizes) == 1:
            outbox.put(entry, new, replaces=True, may_wait=False)

    outbox = Outbox(node._cluster, False, on_sent)
    outbox.put(entry, old, replaces=False, may_wait=False)
    if is_under_way:
        outbox.send_next()
    else:
        outbox.put(entry, new, replaces=True, may_wait=False)
    assert outbox._waiting  # or the next step would wait for ever
    outbox.send_next()
    assert node.get(entry).data == new
    assert outbox._waiting_bytes == 0


def test_a_claim_that_is_never_honoured_is_passed_over(server, tier, monkeypatch):
    monkeypatch.setattr("cachefs.redis_tier.tier._CLAIM_MS", 50)
    [entry] = blocks(1)
    assert tier(server.url).get(entry).data is None
    assert server.admin.pttl(entry.key) != -1
    server.admin.set(entry.key, b"for ever")
    assert tier(server.url).get(entry).data is None


@pytest.mark.parametrize("policy", ["noeviction", "allkeys-lru", "volatile-lru"])
def test_a_full_server_keeps_what_it_has(start_redis, tier, policy):
    server = start_redis("--maxmemory", "32mb", "--maxmemory-policy", policy)
    node = tier(server.url)
    offer(node, blocks(400, 100_000))
    resident = server.blocks()
    assert len(resident) > 200
    offer(node, blocks(100, 100_000, seed=1))
    assert set(resident) <= set(server.blocks())
    assert server.admin.info("stats")["evicted_keys"] == 0
    assert node.status()["errors"] == 0


def test_a_full_server_shows_as_full_until_it_has_room(start_redis, tier, monkeypatch):
    monkeypatch.setattr("cachefs.redis_tier.server._PROBE_EVERY_S", 0.05)
    server = start_redis("--maxmemory", "1")
    node, given = tier(server.url), blocks(5)
    offer(node, given)
    assert (node.status()["state"], node.status()["offered_bytes"]) == ("full", 0)
    server.admin.config_set("maxmemory", 0)
    eventually(lambda: node.status()["state"] == "up")
    assert_shares(node, tier(server.url))


def test_connections_that_the_server_closed_are_no_error(server, tier):
    first, second = tier(server.url), tier(server.url)
    assert server.admin.client_kill_filter(_type="normal", skipme=True) >= 2
    assert_shares(first, second)
    assert first.status()["errors"] == second.status()["errors"] == 0


@pytest.mark.parametrize("fault", ["stall", "trickle"])
def test_a_slow_server_is_left_alone_until_it_recovers(server, proxy, tier, fault):
    given = blocks(100)
    offer(tier(server.url), given)
    node = tier(f"{proxy.url}?{HASTY}")
    eventually(lambda: node.status()["state"] == "up")
    getattr(proxy, fault)()
    assert not any(node.get(entry).data for entry in given)
    assert b"".join(proxy.requests).count(b"\r\nGET\r\n") == 1
    assert node.status()["state"] == "down"
    assert "no answer in time" in node.health.warnings[0]
    proxy.heal()
    eventually(lambda: held(node, given) == given, 20)
    assert (node.status()["state"], node.health.warnings) == ("up", [])


GARBLINGS = {
    "noise": lambda piece: [random.Random(0).randbytes(len(piece))],
    "twice": lambda piece: [piece, piece],
    "numbers": lambda piece: [piece.replace(b"$-1", b":5").replace(b"$20012", b"*1\r\n$20012")],
    "endless": lambda piece: [b"$999999999999\r\n"],
    "nested": lambda piece: [b"*1\r\n" * 5000],
}


@pytest.mark.parametrize("garbling", GARBLINGS)
def test_garbled_replies_are_never_believed(server, proxy, tier, garbling):
    given = blocks(5)
    offer(tier(server.url), given)
    node = tier(f"{proxy.url}?{HASTY}")
    eventually(lambda: node.status()["state"] == "up")
    proxy.tamper = GARBLINGS[garbling]
    for entry, data in given.items():
        assert node.get(entry).data in (None, data)
    assert node.status()["errors"]
    proxy.heal()
    eventually(lambda: held(node, given) == given, 20)


def test_a_cluster_is_found_followed_and_outlived(start_redis, tier):
    members = form_cluster(start_redis, "--cluster-require-full-coverage", "no")
    node, given = tier(members[0].url), blocks(60)
    offer(node, given)
    assert held(tier(members[1].url), given) == given
    assert all(member.blocks() for member in members)
    assert node.status()["errors"] == 0

    moved = next(entry for entry in given if entry.key in members[1].blocks())
    members[1].admin.delete(*(k for k in members[1].blocks() if key_slot(k) == key_slot(moved.key)))
    heir = members[2].admin.execute_command("CLUSTER", "MYID")
    members[2].admin.execute_command("CLUSTER", "BUMPEPOCH")
    for member in reversed(members):
        member.admin.execute_command("CLUSTER", "SETSLOT", key_slot(moved.key), "NODE", heir)
    eventually(lambda: offer(node, given) or held(node, given) == given)
    assert moved.key in members[2].blocks()

    lost = members[0].blocks()  # the very one that the URL names
    members[0].kill()
    assert held(node, given) == {e: data for e, data in given.items() if e.key not in lost}
    assert node.status()["state"] == "up"
    assert f"127.0.0.1:{members[0].port}" in node.health.warnings[0]
    members[0].start()
    eventually(lambda: offer(node, given) or held(node, given) == given, 20)
    assert (node.status()["state"], node.health.warnings) == ("up", [])
