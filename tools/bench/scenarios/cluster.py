"""Several nodes that share what they fetch, imitated by several mounts and redis on loopback."""

from __future__ import annotations

import os
import signal
import subprocess
from collections.abc import Sequence

from tools.bench import machine
from tools.bench.datasets import Files, shuffled
from tools.bench.lab import Lab
from tools.bench.readers import read_epoch, train
from tools.bench.results import Table
from tools.bench.scenarios.capacity import cache_bytes
from tools.bench.systems import CACHEFS, DIRECT, Cachefs, free_port, run
from tools.slow_origin import SlowOrigin

NODES, EPOCHS, LOADERS_PER_NODE = 4, 3, 4


class Redis:
    def __init__(self, lab: Lab, *options: str) -> None:
        run("redis-server", "--version")
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"redis://{self.address}"
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self.process = lab.enter_context(
            subprocess.Popen([*command, *options], cwd=lab.scratch(), stdout=subprocess.DEVNULL)
        )
        lab.callback(self.process.kill)
        self.wait_for("PONG", "ping")

    def wait_for(self, answer: str, *question: str) -> None:
        command = ["redis-cli", "-p", str(self.port), *question]
        machine.wait_until(
            lambda: answer in subprocess.run(command, capture_output=True, text=True).stdout,
            f"redis to say {answer}",
        )


def traffic(lab: Lab) -> Table:
    """What four nodes take from the origin, with and without `--shared`."""
    dataset = Files(lab.scaled(3200), 110_000)
    table = Table(
        f"{NODES} mounts, each with a cache of 20%, read {dataset.count:,} files of 110 kB from a "
        f"2 ms origin for {EPOCHS} epochs, in `DistributedSampler` order, given to "
        "`warm --no-wait`."
    )
    alone = table.row("Origin data / dataset, each for itself")
    shared = table.row("The same with `--shared`", at_most=(1.1,))
    if not lab.chosen([DIRECT]):
        return table
    origin = lab.origin(lab.in_ram(dataset))
    for row, options in ((alone, ()), (shared, ("--shared", Redis(lab).url))):
        with Lab(lab.settings) as trial:
            size_bytes = cache_bytes(dataset, 0.2)
            nodes = [
                trial.enter_context(trial.cachefs(DIRECT, origin.path, size_bytes, *options))
                for _ in range(NODES)
            ]
            origin.reset()
            for epoch in range(EPOCHS):
                _distributed_epoch(nodes, dataset, epoch)
            row.add(DIRECT, origin.counters()["read_bytes"] / dataset.total_bytes)
    return table


def _distributed_epoch(nodes: Sequence[Cachefs], dataset: Files, epoch: int) -> None:
    numbers = "\n".join(map(str, range(dataset.count)))
    command = (*CACHEFS, "order", "-", "--epoch", epoch, "--world-size", len(nodes))
    order = [int(line) for line in run(*command, stdin=numbers).split()]
    for rank, node in enumerate(nodes):
        node.announce(dataset.paths(order[rank :: len(nodes)]), wait=False)

    def load(place: int) -> None:
        number = order[place]
        dataset.check(number, (nodes[place % len(nodes)].root / dataset.path(number)).read_bytes())

    train(load, range(len(order)), machine.chill, LOADERS_PER_NODE * len(nodes), batch=1)


def local_hit(lab: Lab) -> Table:
    """Whether `--shared` slows a local hit."""
    dataset = Files(lab.scaled(3000), 110_000)
    table = Table(f"One idle reader takes {dataset.count:,} locally cached files of 110 kB.")
    off, on = table.row("Wait per file, µs"), table.row("The same with `--shared`, µs")
    if not lab.chosen([DIRECT]):
        return table
    origin = lab.origin(lab.in_ram(dataset))
    mounts = [
        (row, lab.enter_context(lab.cachefs(DIRECT, origin.path, None, *options)))
        for row, options in ((off, ()), (on, ("--shared", Redis(lab).url)))
    ]
    for _, mount in mounts:
        mount.fill(dataset.paths(range(dataset.count)))
    for repeat in range(4 * lab.settings.repeats):  # the tolerance is smaller than the noise
        for row, mount in mounts[:: -1 if repeat % 2 else 1]:
            row.add(DIRECT, read_epoch(mount, dataset, shuffled(dataset.count, repeat)).wait_us)
    table.row("With / without", at_most=(1.05,)).add_ratios(on, off)
    return table


def failure(lab: Lab) -> Table:
    """A node of a Redis Cluster dies in mid-epoch."""
    dataset = Files(lab.scaled(2000), 110_000)
    table = Table(
        f"Eight readers take {dataset.count:,} files of 110 kB through an empty cache from a Redis "
        "Cluster of three, before a 2 ms origin. Halfway, one of the three is killed."
    )
    failed = table.row("Failed reads", at_most=(0,))
    hits = table.row("Files that came from the cluster")
    if not lab.chosen([DIRECT]):
        return table
    servers = _cluster(lab)
    origin = lab.origin(lab.in_ram(dataset))
    order = shuffled(dataset.count, 0)
    with _node(lab, origin, servers[0]) as first:
        first.fill(dataset.paths(order))
    with _node(lab, origin, servers[0]) as second:

        def fails(number: int) -> bool:
            if number == order[len(order) // 2]:
                os.kill(servers[-1].process.pid, signal.SIGKILL)
            try:
                return (second.root / dataset.path(number)).read_bytes() != dataset.content(number)
            except OSError:
                return True

        failed.add(DIRECT, sum(train(fails, order, second.chill, loaders=8, batch=1).results))
        hits.add(DIRECT, second.status()["opens_by_tier"]["shared"])
    return table


def _node(lab: Lab, origin: SlowOrigin, server: Redis) -> Cachefs:
    return lab.cachefs(DIRECT, origin.path, None, "--shared", server.url)


def _cluster(lab: Lab) -> list[Redis]:
    servers = [
        Redis(lab, "--cluster-enabled", "yes", "--cluster-port", str(free_port())) for _ in range(3)
    ]
    run("redis-cli", "--cluster", "create", *(s.address for s in servers), "--cluster-yes")
    for server in servers:
        server.wait_for("cluster_state:ok", "cluster", "info")
    return servers
