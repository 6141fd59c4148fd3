import pytest

from tests.index.origins import Origin


@pytest.fixture
def tree(tmp_path):
    return Origin(tmp_path)
