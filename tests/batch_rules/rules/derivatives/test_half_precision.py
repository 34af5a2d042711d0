"""Tangents that torch's formulas lack or lose in half precision."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jacfwd, jvp
from torch.testing import assert_close

import batch_rules

pytestmark = pytest.mark.usefixtures("rules")


@pytest.mark.parametrize("op", [F.glu, partial(torch.logcumsumexp, dim=0)])
def test_a_jacobian_in_float16(op):
    x = torch.tensor([-10, -9, 0.5, 10], dtype=torch.float64)
    assert_close(jacfwd(op)(x.half()), jacfwd(op)(x).half(), rtol=0, atol=0.01)


NORMS = {
    "layer": lambda x: F.layer_norm(x, (4, 16)),
    "group": lambda x: F.group_norm(x, 2),
    "batch": lambda x: F.batch_norm(x, None, None, training=True),
    "instance": F.instance_norm,
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize(("std", "mean"), [(0.01, 0), (1, 0), (1, 30), (300, 0)])
def test_a_norm_in_float16_is_repaired_only_if_it_is_badly_scaled(name, std, mean):
    def tangent(x):
        return jvp(NORMS[name], (x,), (direction.to(x.dtype),))[1]

    x, direction = torch.randn(2, 3, 4, 16, generator=torch.Generator().manual_seed(0))
    x, direction = (x * std + mean).half(), direction.half()
    got, want = tangent(x), tangent(x.double())
    assert (got - want).norm() < 2e-3 * want.norm()
    with batch_rules.enabled(exclude="aten::*"):
        assert torch.equal(got, tangent(x)) == ((std, mean) == (1, 0))


def test_ormqr_keeps_float32_in_a_backward_pass_under_autocast():
    def gradients(*args):
        return grad(lambda *args: torch.ormqr(*args).sin().sum(), (0, 1, 2))(*args)

    generator = torch.Generator().manual_seed(0)
    args = [torch.rand(shape, generator=generator) for shape in [(4, 4), (4,), (4, 2)]]
    want = [x.float() for x in gradients(*(x.double() for x in args))]
    with torch.autocast("cpu"):
        assert_close(gradients(*args), want)


def test_the_gradient_of_weight_norm_for_long_rows_of_float16():
    v, weights = torch.randn(2, 4, 64, generator=torch.Generator().manual_seed(0))
    gradient = grad(lambda v: (torch._weight_norm(v, v.new_ones(4, 1), 0) * weights).sum())
    got, want = gradient((50 * v).half()), gradient(50 * v)
    assert (got - want).norm() < 2e-3 * want.norm()


@pytest.mark.parametrize("lane_shape", [(3, 2, 4), (4, 1)])
def test_the_gradient_through_batched_batch_norms_of_large_float16_activations(lane_shape):
    generator = torch.Generator().manual_seed(0)
    x, weights = torch.randn(2, 2, *lane_shape, generator=generator)

    def loss(x):
        normalised = torch.vmap(lambda x: F.batch_norm(x, None, None, training=True))(x)
        return (normalised.float() * weights * 50).sum()

    x = (1e4 * x).half()
    assert_close(grad(loss)(x).float(), grad(loss)(x.float()), rtol=0.02, atol=1e-4)


def test_a_third_derivative_of_the_nuclear_norm_beside_a_tiny_singular_value():
    generator = torch.Generator().manual_seed(0)
    square, direction = torch.randn(2, 3, 3, generator=generator)
    U, _, Vh = torch.linalg.svd(square)
    A = U * torch.tensor([10.0, 9.9, 1e-3]) @ Vh

    def third(dtype):
        def along(t):
            return torch.linalg.matrix_norm(A.to(dtype) + t * direction.to(dtype), "nuc")

        return grad(grad(grad(along)))(torch.zeros((), dtype=dtype))

    assert_close(third(torch.float32).double(), third(torch.float64), rtol=1e-4, atol=0)
