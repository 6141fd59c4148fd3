import itertools
import os
import random

import numpy as np
import pytest

from cachefs.store.batch import ReadBatch
from cachefs.store.environment import open_environment
from cachefs.store.reader import BlockReader
from cachefs.store.record import Codec, DamagedError
from cachefs.store.segments import KEY, Segments, disk_bytes, segment_path

LENGTHS = [1, 2000, 2036, 4068, 4069, 40_000, 200_000]  # around LMDB's leaf and page sizes


class Store:
    """Blocks that each begin a file of their own, with a stamp that counts up."""

    def __init__(self, folder):
        self.folder = str(folder)
        self.segments = Segments(self.folder, itertools.count(1).__next__)
        self.blocks, self.places = [], []

    def add(self, lengths, segment_bytes=1 << 30):
        new = dict(enumerate(map(random.Random(0).randbytes, lengths), len(self.blocks)))
        records = [(KEY.pack(n, 0), Codec().encode(block, n, 0)) for n, block in new.items()]
        segment, offsets = self.segments.append(records, segment_bytes)
        self.blocks += new.values()
        self.places += [(segment, o, len(r)) for o, (_, r) in zip(offsets, records, strict=True)]
        return segment

    def is_readable(self, stamp):
        reader, block = BlockReader([self.folder], 1 << 20, 4), self.blocks[stamp]
        try:
            parts = reader.read(self.places[stamp], stamp, range(len(block)), 0, len(block))
        except (DamagedError, FileNotFoundError):
            return False
        finally:
            reader.close_files()
        assert b"".join(parts) == block
        return True

    def readable(self):
        return [stamp for stamp in range(len(self.blocks)) if self.is_readable(stamp)]


@pytest.fixture
def store(tmp_path):
    made = Store(tmp_path)
    yield made
    made.segments.seal()


def test_a_record_stays_in_its_place_through_later_commits(store):
    for _ in range(30):
        store.add(LENGTHS)
    assert store.readable() == list(range(30 * len(LENGTHS)))


def test_a_segment_is_a_plain_lmdb_environment(store):
    segment = store.add([5000])
    store.segments.seal()
    path = segment_path(store.folder, segment)
    with open_environment(path, 1 << 20, readonly=True) as lmdb, lmdb.begin() as transaction:
        assert transaction.get(bytes(4) + KEY.pack(0, 0)) == Codec().encode(store.blocks[0], 0, 0)


def test_a_full_segment_is_followed_by_a_new_one(store):
    assert [store.add([60_000], segment_bytes=100_000) for _ in range(5)] == [1, 1, 2, 2, 3]


def test_punching_frees_the_dead_and_spares_their_neighbours(store):
    segment = store.add(LENGTHS * 4)
    before = store.segments.used_bytes
    _, offsets, lengths = np.array(store.places[::2]).T
    store.segments.punch(segment, offsets, lengths)
    assert before - store.segments.used_bytes >= disk_bytes(lengths).sum() - 4096  # extent tree
    assert store.readable() == list(range(1, len(store.blocks), 2))
    holes = list(zip(*store.segments.holes(segment), strict=True))
    in_hole = [any(a <= offset < b for a, b in holes) for _, offset, _ in store.places]
    assert in_hole == [True, False] * (len(store.blocks) // 2)
    assert store.add(LENGTHS) == segment
    assert store.is_readable(len(store.blocks) - 1)


def test_a_block_that_was_punched_out_can_be_stored_again(store):
    segment = store.add([50_000])
    store.segments.punch(segment, *np.array(store.places).T[1:])
    store.blocks, store.places = [], []
    assert store.add([50_000]) == segment
    assert store.readable() == [0]


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 8192)])
def test_an_open_segment_that_was_deleted_or_cut_is_not_entered_again(store, damage):
    damage(segment_path(store.folder, store.add([50_000])))
    assert store.add([50_000]) == 2
    assert store.readable() == [1]


def test_deleting_frees_the_space_even_under_a_reader(store):
    segment = store.add([50_000])
    with open(segment_path(store.folder, segment), "rb") as reader:
        store.segments.delete(segment)
        assert os.fstat(reader.fileno()).st_blocks == store.segments.used_bytes == 0


def test_a_survey_counts_segments_and_nothing_else(store, tmp_path):
    store.add([50_000])
    (tmp_path / "content-notes.mdb").write_bytes(bytes(5000))
    later = Segments(store.folder, int)
    later.survey()
    assert later.files == store.segments.files


def test_two_batches_in_flight_give_each_record_whole_or_not_at_all(store):
    store.add(LENGTHS * 10)
    cut = store.add([50_000], segment_bytes=0)
    os.truncate(segment_path(store.folder, cut), store.places[-1][1] + 100)
    reader = BlockReader([store.folder], 1 << 20, 64)
    batches, places, whole = [ReadBatch(reader), ReadBatch(reader)], list(store.places), []
    while places:
        for batch in batches:
            del places[: batch.start(places)]
        for batch in batches:
            batch.finish()
            for place, record in reader.preloaded.items():
                whole.append(stamp := store.places.index(place))
                assert record == Codec().encode(store.blocks[stamp], stamp, 0)
    reader.close_files()
    assert sorted(whole) == list(range(10 * len(LENGTHS)))
