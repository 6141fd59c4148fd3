"""Several readers of one cache, each with a list of its own."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from cachefs import announce
from cachefs.channel import Channel, pack_paths
from tests.capacity.loads import fetched, read_all, shuffled, total
from tests.harness import make_files

RANKS, COUNT, FILE_BYTES = 8, 1200, 60_000
SIZE = "31M"  # holds 42% of them


def warm(fast, names, wait=True):
    """What the command does, without an interpreter to start for each rank."""
    with Channel(str(fast.path)) as channel:
        plan = channel.call("plan.open", name="slice")["plan"]
        channel.call("plan.add", pack_paths([name.encode() for name in names]), plan=plan)
        channel.call("plan.seal", plan=plan, detach=not wait)
        while wait and not channel.call("plan.progress", plan=plan)["done"]:
            pass


@pytest.mark.parametrize("way", ["warm", "warm early", "warm in turn", "announce"])
def test_eight_ranks_refetch_no_more_than_one_reader(data, slow, mount, way):
    files = make_files(data, COUNT, FILE_BYTES)
    fast = mount(slow.path, "--size", SIZE)

    def listed(epoch, rank):
        return shuffled(files, epoch)[rank::RANKS]

    def train(epoch, rank):
        time.sleep(0.03 * rank)
        if way == "warm" or (way, epoch) == ("warm early", 0):
            warm(fast, listed(epoch, rank))
        if way == "warm early":
            warm(fast, listed(epoch + 1, rank), wait=False)
        if way == "announce":
            announce(listed(epoch, rank), base=fast.path)
        read_all(fast, files, listed(epoch, rank), readers=1, pause_s=0.006)

    for epoch in range(2):
        slow.reset()
        for rank in range(RANKS) if way == "warm in turn" else ():
            warm(fast, listed(epoch, rank))
        with ThreadPoolExecutor(RANKS) as pool:
            list(pool.map(train, [epoch] * RANKS, range(RANKS)))
        fast.verify()  # waits for blocks on their way to the store
    assert 0.5 < fetched(slow) / total(files) <= 0.68
