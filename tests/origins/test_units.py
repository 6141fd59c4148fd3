"""The shipped systemd units."""

import pytest

from tools import CHECKOUT


@pytest.mark.parametrize("scope", ["system", "user"])
def test_a_unit_goes_on_when_the_oom_killer_takes_one_process(scope):
    unit = (CHECKOUT / "systemd" / scope / "cachefs@.service").read_text()
    assert "OOMPolicy=continue" in unit.splitlines()
