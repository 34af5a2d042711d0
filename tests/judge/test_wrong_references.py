"""A flaw of an oracle is not charged to the transform, but a fault of the user's backward is."""

import pytest
import torch
import torch.nn.functional as F

import batch_rules
from tests.planted.functions import batched_as, pointwise, rand
from vmap_conformance import check


@pytest.mark.parametrize(("factor", "wanted"), [(1, "pass"), (2, "wrong")])
def test_a_steep_slope_under_the_bend_gets_a_shorter_step(factor, wanted):
    reciprocal = pointwise(lambda x: 1 / x, lambda x: -factor / x**2)
    report = check(reciprocal, (rand(3) / 10,), checks="backward_vmap_grad")
    assert report["backward_vmap_grad"].status == wanted


@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="a fault of 2.13")
@pytest.mark.parametrize("name", ["grad_jvp_grad", "jvp_jvp_jvp"])
def test_a_wrong_formula_of_plain_autograd_is_not_charged_to_a_repair(name):
    def entry():
        return check(lambda x: F.layer_norm(x, x.shape[-1:]), (rand(2, 3),), checks=name)[name]

    assert entry().status == "wrong"
    with batch_rules.enabled():
        repaired = entry()
    assert repaired.status == "pass" and repaired.excused["reference-is-wrong"]


def test_a_wrong_backward_is_a_fault_even_where_the_transform_is_right():
    right_tangent = pointwise(torch.sin, torch.sin, forward_slope=torch.cos)
    assert check(right_tangent, (rand(3),), checks="jvp").failures
    right_batch = pointwise(torch.sin, batched_as(torch.sin, torch.cos))
    assert check(right_batch, (rand(3),), checks="vmap_grad").failures
