import pytest

from tools.soak.disk import Disk


@pytest.fixture
def trigger(tmp_path):
    """Arms a sabotaged daemon for as long as it exists."""
    return tmp_path / "trigger"


@pytest.fixture
def disk(tmp_path):
    with Disk(tmp_path / "ssd", 48 << 20) as ssd:
        yield ssd
