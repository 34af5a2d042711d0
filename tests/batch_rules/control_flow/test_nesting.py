"""batch_rules.vmap over and under the other transforms, itself and torch.vmap."""

import pytest
import torch
from torch.func import functionalize, grad, hessian, jacfwd, jacrev
from torch.testing import assert_close

from batch_rules import vmap
from tests.batch_rules.control_flow.lanes import (
    N,
    X,
    branching,
    halving,
    loop,
    summed,
    with_tangent,
)

TRANSFORMS = [summed(grad), with_tangent, jacrev, jacfwd, summed(hessian), functionalize]


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.filterwarnings("ignore:batch_rules.vmap")
@pytest.mark.parametrize("fn", [branching, halving, lambda x: x * x[x > 0].sum()])
def test_over_and_under_transforms(fn, transform):
    assert_close(vmap(transform(fn))(X), loop(transform(fn))(X))
    assert_close(transform(vmap(fn))(X), transform(loop(fn))(X))


def test_plain_backward():
    x, w = X.clone().requires_grad_(), X[0].clone().requires_grad_()
    got, want = (
        torch.autograd.grad(mapping(lambda x: branching(x * w))(x).sum(), (x, w))
        for mapping in (vmap, loop)
    )
    assert_close(got, want)


def test_a_branch_in_a_backward_pass():
    class Clipped(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x.clone())
        setup_context = staticmethod(lambda *_: None)
        backward = staticmethod(lambda _, g: g / g.norm() if g.norm() > 4 else g)

    fn = grad(lambda x: Clipped.apply(x).square().sum())
    assert_close(vmap(fn)(X), loop(fn)(X))


def test_nested_in_itself():
    def outer(mapping):
        return mapping(lambda x: mapping(lambda y: branching(x[0] * y))(X) if x[1] > 0 else X * x)

    assert_close(outer(vmap)(X), outer(loop)(X))
    assert_close(vmap(vmap(branching))(X), loop(loop(branching))(X))


def test_nested_with_torch_vmap():
    scales = torch.tensor([1.0, 2.0])
    want = loop(lambda s: loop(branching)(X * s))(scales)
    assert_close(torch.vmap(lambda s: vmap(branching)(X * s))(scales), want)
    got = vmap(lambda x: torch.vmap(lambda s: branching(x * s))(scales), out_dims=1)(X)
    assert_close(got, want)


@pytest.mark.parametrize(
    "outer", [[torch.vmap], [torch.vmap] * 2, [torch.vmap, vmap], [vmap, torch.vmap]]
)
@pytest.mark.parametrize("lanes", [1, 6])
def test_the_lanes_of_an_outer_torch_vmap_may_disagree(outer, lanes):
    x, got, want = X[:lanes], vmap(branching), loop(branching)
    for mapping in outer:
        x, got, want = torch.stack([x, -x.flip(0), x + 0.5]), mapping(got), loop(want)
    assert_close(got(x), want(x))
    assert_close(*(grad(lambda x, fn=fn: fn(x).sin().sum())(x) for fn in (got, want)))


def test_an_outer_lane_meets_its_own_captured_tensor():
    def nest(outer, inner):
        return outer(lambda x, scale: inner(lambda y: branching(y) * scale)(x))

    args = X.view(3, 2, 4), torch.tensor([1.0, 2.0, 3.0])
    assert_close(nest(torch.vmap, vmap)(*args), nest(loop, loop)(*args))


def test_an_outer_torch_vmap_is_out_of_reach_beyond_grad():
    with pytest.raises(RuntimeError, match=r"Use batch_rules\.vmap for that vmap too"):
        torch.vmap(summed(grad)(vmap(branching)))(torch.stack([X, -X]))


def test_the_lanes_of_an_inner_torch_vmap_cannot_be_split():
    with pytest.raises(RuntimeError, match=r"lanes of a torch\.vmap take different paths"):
        vmap(lambda s: torch.vmap(branching)(X) * s)(N)
