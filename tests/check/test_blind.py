"""Keeps the score of `rsdist.check` on the faults that were written without a look at it."""

import pytest

import rsdist
from tests.check import models
from tests.check.blind_faults import FAULTS

pytestmark = pytest.mark.slow

# These were caught, but another line was named.
NOT_NAMED = {
    "each block starts from the old state",
    "gathered logits in the split cross entropy",
}


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_a_fault_is_caught_and_its_line_named(fault):
    error, is_named = fault.run()
    assert error is not None
    assert is_named or fault.name in NOT_NAMED, str(error)


def test_the_right_model_passes():
    model = models.load("state_space")
    report = rsdist.check(model.build, *models.arguments(model), mesh=model.MESH)
    assert "The step equals one device." in str(report)
