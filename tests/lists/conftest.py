import pytest

from tests.lists.origins import Origin


@pytest.fixture
def tree(tmp_path):
    return Origin(tmp_path)
