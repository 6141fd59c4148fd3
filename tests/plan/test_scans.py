import random

from cachefs.plan.scans import Scans

ROOM = 64


class File:
    """Counts a reader's misses, with read-ahead that arrives at once."""

    def __init__(self, scans, number=1):
        self.scans, self.number = scans, number
        self.stored, self.misses = set(), 0

    def read(self, block, at_its_start=True):
        if block not in self.stored:
            self.misses += 1
            self.stored |= {block, *self.scans.missed(self.number, block, at_its_start, ROOM)}


def test_a_scan_is_soon_read_ahead_by_all_the_room():
    file = File(Scans(lambda file: True))
    for block in range(1000):
        file.read(block)
    assert file.misses < 1000 / ROOM + 8
    assert max(file.stored) < 1000 + ROOM


def test_random_seeks_never_chain_up_into_a_scan():
    rng, scans, ahead = random.Random(0), Scans(lambda file: True), 0
    for _ in range(5000):
        block = rng.randrange(500)
        ahead += len(scans.missed(1, block, False, ROOM))
        if rng.random() < 0.3:
            ahead += len(scans.missed(1, block + 1, True, ROOM))
    assert ahead < 0.05 * 5000


def test_scans_of_different_parts_of_one_file_are_told_apart():
    file = File(Scans(lambda file: True))
    for block in range(500):
        for part in range(4):
            file.read(10_000 * part + block)
    assert file.misses < 4 * (500 / ROOM + 8)


def test_open_files_share_the_room_and_closed_ones_leave_it():
    is_open = dict.fromkeys(range(8), True)
    scans = Scans(is_open.get)
    depths = [len(scans.missed(file, block, True, ROOM)) for block in range(9) for file in is_open]
    assert depths[-8:] == [ROOM // 8] * 8
    is_open.update(dict.fromkeys(range(1, 8), False))
    assert len(scans.missed(0, 9, True, ROOM)) == ROOM
