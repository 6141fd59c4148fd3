import random

from cachefs.plan.scans import Allowance, Scans

MIB = 1 << 20
ROOM, READ = 64 * MIB, 128 << 10


class File:
    """Counts a reader's misses, with read-ahead that arrives at once."""

    def __init__(self, scans, number=1):
        self.scans, self.number = scans, number
        self.stored, self.misses = set(), 0

    def read(self, offset, most_bytes=ROOM):
        if offset in self.stored:
            return range(0)
        self.misses += 1
        ahead = self.scans.missed(self.number, range(offset, offset + READ), ROOM, most_bytes, MIB)
        self.stored |= {offset, *ahead[::READ]}
        return ahead


def test_a_scan_is_soon_read_ahead_by_all_the_room():
    file = File(Scans(lambda file: True))
    for offset in range(0, 1000 * MIB, READ):
        file.read(offset)
    assert file.misses < 1000 * MIB / ROOM + 16
    assert max(file.stored) < 1000 * MIB + ROOM


def test_requests_that_overtake_each_other_are_still_a_scan():
    file = File(Scans(lambda file: True))
    for offset in range(0, 100 * MIB, READ):
        file.read(offset ^ READ)
    assert file.misses < 30


def test_random_seeks_never_chain_up_into_a_scan():
    rng, scans = random.Random(0), Scans(lambda file: True)
    for offset in (rng.randrange(160 * MIB) for _ in range(5000)):
        assert not scans.missed(1, range(offset, offset + 48_000), ROOM, ROOM, MIB)


def test_a_large_sample_is_read_little_beyond_its_end():
    file = File(Scans(lambda file: True))
    for offset in range(100 * MIB, 112 * MIB, READ):
        file.read(offset)
    assert 12 * MIB <= len(file.stored) * READ <= 1.15 * 12 * MIB


def test_scans_of_different_parts_of_one_file_are_told_apart():
    file = File(Scans(lambda file: True))
    for offset in range(0, 500 * MIB, READ):
        for part in range(4):
            file.read(10_000 * MIB * part + offset)
    assert file.misses < 4 * (500 * MIB / ROOM + 80)


def test_open_files_share_the_room_and_closed_ones_leave_it():
    is_open = dict.fromkeys(range(8), True)
    scans = Scans(is_open.get)
    files = [File(scans, number) for number in is_open]
    offsets = range(0, 40 * MIB, READ)
    assert max(len(file.read(offset)) for offset in offsets for file in files) <= ROOM // 8
    is_open.update(dict.fromkeys(range(1, 8), False))
    assert max(len(files[0].read(40 * MIB + offset)) for offset in offsets) > ROOM // 2


def test_guesses_stay_within_the_allowance_whatever_is_read():
    rng, scans, asked, fetched = random.Random(0), Scans(lambda file: True), [0], 0
    allowance = Allowance(lambda: asked[0])
    for number in range(200):  # each reader gives up on its file a little into it
        file = File(scans, number)
        for offset in range(0, rng.randrange(4 * MIB), READ):
            before = len(file.stored)
            file.read(offset, allowance.left_bytes)
            allowance.spend(spent := (len(file.stored) - before) * READ)
            asked[0] += READ
            fetched += spent
    assert asked[0] < fetched <= 1.25 * asked[0]
