"""`cachefs order` agrees with PyTorch."""

import gzip
import sys

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler

from cachefs.errors import CachefsError
from cachefs.orders.sampler import MAX_ITEMS, distributed_order, permutation
from tests.harness import COMMAND
from tests.pytorch.commands import assert_refused, cachefs, call

LINES = [f"class {n % 3}/{n}.jpg {n}" for n in range(23)]


def sampled(count, seed, epoch, world_size, rank, drop_last=False):
    sampler = DistributedSampler(range(count), world_size, rank, seed=seed, drop_last=drop_last)
    sampler.set_epoch(epoch)
    return list(sampler)


@pytest.fixture
def listing(tmp_path):
    path = tmp_path / "list.txt"
    path.write_text("\n".join(LINES))
    return path


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(
    count=st.integers(1, 700),
    seed=st.integers(-(2**62), 2**63),
    epoch=st.integers(0, 1000),
    world_size=st.integers(1, 9),
    drop_last=st.booleans(),
)
@example(count=2, seed=2**32 - 1, epoch=1, world_size=7, drop_last=False)
@example(count=2, seed=0, epoch=0, world_size=7, drop_last=True)
def test_each_rank_matches_distributed_sampler(count, seed, epoch, world_size, drop_last):
    for rank in range(world_size):
        ours = distributed_order(count, seed, epoch, world_size, [rank], drop_last)
        assert ours.tolist() == sampled(count, seed, epoch, world_size, rank, drop_last)


@pytest.mark.parametrize("count", [200_000, pytest.param(14_200_000, marks=pytest.mark.heavy)])
def test_a_long_list_matches_randperm(count):
    theirs = torch.randperm(count, generator=torch.Generator().manual_seed(42))
    assert (permutation(count, 42) == theirs.numpy()).all()


def test_a_list_that_pytorch_shuffles_otherwise_is_refused():
    with pytest.raises(CachefsError, match="cannot order more"):
        permutation(MAX_ITEMS + 1, 0)


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        ("--rank 2", [2]),
        ("--rank 3 --rank 1 --drop-last", [3, 1]),
        ("--rank 0 1", [0, 1]),
        ("", [0, 1, 2, 3]),
    ],
)
def test_ranks_take_turns(listing, flags, ranks):
    result = cachefs("order", listing, "--seed", 7, "--epoch", 2, "--world-size", 4, *flags.split())
    shares = [sampled(len(LINES), 7, 2, 4, rank, "drop" in flags) for rank in ranks]
    assert result.stdout.splitlines() == [
        LINES[n] for turn in zip(*shares, strict=True) for n in turn
    ]


@pytest.mark.parametrize(
    ("content", "end"),
    [
        (b"\xef\xbb\xbfa\xff\r\n\r\n b 1\r\n-c", b"\n"),
        (gzip.compress(b"a\xff\n b 1\n-c\n\n", mtime=0), b"\n"),
        (b"a\xff\0 b 1\0-c\0", b"\0"),
    ],
    ids=["windows", "gzip", "nul"],
)
def test_lines_keep_their_bytes(content, end):
    lines = [b"a\xff", b" b 1", b"-c"]
    result = call(*COMMAND, "order", "-", "--seed", 1, input=content, text=False)
    assert result.stdout == b"".join(lines[n] + end for n in sampled(3, 1, 0, 1, 0))


def test_pytorch_is_not_needed(listing):
    code = "import sys; sys.modules['torch'] = None; import cachefs.__main__"
    assert sorted(call(sys.executable, "-c", code, "order", listing).stdout.splitlines()) == sorted(
        LINES
    )


def test_mistakes_get_one_line(listing, tmp_path):
    assert_refused(cachefs("order", listing, "--rank", 1), 2, "--world-size")
    assert_refused(cachefs("order", listing, "--world-size", 2, "--rank", 2), 2, "0 to 1")
    assert_refused(cachefs("order", tmp_path / "absent"), 1, "absent", "No such file")
    assert_refused(cachefs("order", tmp_path), 1, "Is a directory")
    assert_refused(cachefs("order", "-", input="\n"), 1, "empty")
