"""Second and third derivatives of losses, norms and solvers."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jvp
from torch.testing import assert_close

from tests.batch_rules.helpers import rand
from vmap_conformance import assert_conforms

pytestmark = pytest.mark.usefixtures("rules")


def test_a_hessian_vector_product_of_mse_loss():
    loss = grad(lambda x: F.mse_loss(x, rand(4)))
    assert_close(jvp(loss, (rand(4),), (rand(4),))[1], rand(4) / 2)


@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (lambda x, w: F.layer_norm(x, x.shape[-1:], w), (rand(2, 4), rand(4))),
        (lambda x, w: F.batch_norm(x, None, None, w, training=True), (rand(5, 2), rand(2))),
        (lambda x, w: F.instance_norm(x, weight=w), (rand(2, 2, 4), rand(2))),
        (lambda v, g: torch._weight_norm(v, g, 0), (rand(2, 3), rand(2, 1))),
        (torch.linalg.solve, (rand(3, 3) + torch.eye(3), rand(3))),
        (lambda A: torch.linalg.slogdet(A)[1] + A.det(), (rand(3, 3) + torch.eye(3),)),
    ],
    ids=["layer_norm", "batch_norm", "instance_norm", "weight_norm", "solve", "determinants"],
)
def test_higher_derivatives_are_right(fn, args):
    stacks = ["grad_grad_grad", "grad_jvp_grad", "jvp_jvp_jvp"]
    assert_conforms(fn, args, checks=stacks, require=stacks)
