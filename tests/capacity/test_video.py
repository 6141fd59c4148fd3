"""Real mp4 files, with the decoders that loaders use."""

import pytest

from tests.capacity.loads import MIB, fetched
from tools.bench.media import LongVideo

pytestmark = pytest.mark.heavy

VIDEO = LongVideo(samples=5, seconds=240)


@pytest.fixture
def size(data):
    VIDEO.write(data)
    return (data / "long.mp4").stat().st_size


def test_pyav_fetches_the_head_the_index_and_what_it_seeks_to(data, size, slow, mount, engine):
    load, expected = VIDEO.loader(mount(slow.path, "--engine", engine).path), VIDEO.loader(data)
    assert [load(n) for n in range(VIDEO.samples)] == [expected(n) for n in range(VIDEO.samples)]
    assert fetched(slow) <= (3 + 2 * VIDEO.samples) * MIB < size / 3


def test_decord_scans_at_every_open_but_the_origin_is_read_once(data, size, slow, mount):
    import decord

    def frame(root, number):
        return decord.VideoReader(str(root / "long.mp4"), num_threads=1)[number].asnumpy().tobytes()

    fast = mount(slow.path)
    for number in (10, 3000, 5990):
        assert frame(fast.path, number) == frame(data, number)
        fast.forget_pages(["long.mp4"])
    assert fetched(slow) == size
