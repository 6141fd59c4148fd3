"""Plans whose items are not quite what their reader takes."""

import cachefs
from tests.capacity.loads import MIB, fetched, make_large, until_quiet
from tests.capacity.test_plans_of_parts import ROW, read_rows
from tests.harness import eventually, make_files


def test_files_of_which_only_the_middle_is_read_are_not_fetched_whole(data, slow, mount):
    names = [f"{number}.wav" for number in range(24)]
    contents = {name: make_large(data / name, 2 * MIB, seed) for seed, name in enumerate(names)}
    fast = mount(slow.path, "--size", "20M")
    cachefs.announce(names, base=fast.path)
    for number, name in enumerate(names):
        read_rows(fast, contents[name], [(fast / name, MIB, ROW)])
        until_quiet(slow, 0.15 if number < 3 else 0.02)
    assert fetched(slow) < 12 * MIB


def test_parts_of_small_files_are_followed_when_all_are_cached(data, mount):
    files = make_files(data, 40, 5000)
    fast = mount(data)
    for name in files:
        fast.read(name)
    cachefs.announce(((name, 100, 200) for name in files), base=fast.path, name="small")

    def is_followed():
        for name in files:
            fast.read(name)
        return any(p["name"] == "small" and p["accuracy"] for p in fast.status()["plans"])

    eventually(is_followed)
