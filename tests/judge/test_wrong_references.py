"""An oracle that is rough or wrong acquits the op, but not a real fault beside it."""

import pytest
import torch

from tests.planted.functions import batched_as, pointwise, rand
from vmap_conformance import check


@pytest.mark.parametrize(("factor", "wanted"), [(1, "pass"), (2, "wrong")])
def test_a_steep_slope_under_the_bend_gets_a_shorter_step(factor, wanted):
    reciprocal = pointwise(lambda x: 1 / x, lambda x: -factor / x**2)
    report = check(reciprocal, (rand(3) / 10,), checks="backward_vmap_grad")
    assert report["backward_vmap_grad"].status == wanted


@pytest.mark.parametrize(("factor", "wanted"), [(1, "pass"), (1.5, "wrong")])
def test_a_wrong_loop_acquits_only_a_right_batch(factor, wanted):
    slope = batched_as(torch.sin, lambda batch: factor * batch.cos())
    report = check(pointwise(torch.sin, slope), (rand(3),), checks="vmap_grad")
    assert report["vmap_grad"].status == wanted
