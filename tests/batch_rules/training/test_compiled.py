"""Under `torch.compile`, a transform runs a Function's own `backward`, and a guarded hook."""

import warnings

import pytest
import torch
from torch.func import grad, jacrev, vmap

from batch_rules import internals

pytestmark = pytest.mark.usefixtures("rules")


class ReversedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, g):
        x, weight = ctx.saved_tensors
        return -g * weight, -g * x


def compiled(function, **options):
    torch.compiler.reset()
    warnings.filterwarnings("ignore", "The .grad attribute")  # dynamo hides it, unless it raises
    return torch.compile(function, backend="aot_eager", **options)


def reverses_under(transform):
    def function(x):
        return ReversedProduct.apply(x, torch.ones(())).sum()

    x = torch.ones(3, requires_grad=transform is vmap)
    y = compiled(transform(function))(x)
    assert (torch.autograd.grad(y.sum(), x)[0] if transform is vmap else y).tolist() == [-1] * 3


@pytest.mark.parametrize("transform", [vmap, grad, jacrev])
def test_a_backward_is_not_dropped(transform):
    reverses_under(transform)


def test_lanes_get_a_gradient_beside_a_shared_weight():
    x, weight = torch.ones(3, requires_grad=True), torch.tensor(2.0, requires_grad=True)
    compiled(vmap(lambda x: ReversedProduct.apply(x, weight)))(x).sum().backward()
    assert (x.grad.tolist(), weight.grad.item()) == ([-2] * 3, -3)


def test_a_guarded_hook_runs():
    def hooked(x):
        y = 2 * x
        if y.requires_grad:
            y.register_hook(torch.neg)
        return y

    x = torch.ones(3, requires_grad=True)
    compiled(vmap(hooked))(x).sum().backward()
    assert x.grad.tolist() == [-2] * 3


@pytest.mark.skipif(internals.RELEASE >= (2, 16), reason="stock dynamo breaks the graph there")
def test_without_a_derivative_the_graph_stays_whole():
    function = compiled(vmap(lambda x: ReversedProduct.apply(x, x)), fullgraph=True)
    assert function(torch.arange(3.0)).tolist() == [0, 1, 4]


def test_a_jacobian_with_a_graph_break_is_right_if_dynamo_was_loaded_before_the_rules(shell):
    program = """
import torch, torch._dynamo, batch_rules
def f(x):
    y = 2 * x
    torch._dynamo.graph_break()
    return y.sum()
with batch_rules.enabled():
    print(torch.compile(torch.func.jacrev(f), backend="aot_eager")(torch.ones(2)).tolist())
"""
    assert shell.python("-c", program).stdout == "[2.0, 2.0]\n"
