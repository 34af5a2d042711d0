"""Every mix of modes up to the third order, against differences of the eager op's values."""

from itertools import product

import numpy as np
import pytest
import torch
from torch.func import grad, jvp, vmap

import batch_rules
from tests.batch_rules.rules.derivatives.cases import CASES

pytestmark = pytest.mark.filterwarnings("ignore:torch.triangular_solve is deprecated")


@pytest.fixture(autouse=True, scope="module")
def rules():
    with batch_rules.enabled():
        yield


def forward(f):
    return lambda t: jvp(f, (t,), (torch.ones_like(t),))[1]


def backward(f):
    def derivative(t):
        t = t.clone().requires_grad_()
        f(t).backward()
        return t.grad

    return derivative


def in_lanes(f):
    return lambda t: vmap(f)(t.expand(2)).mean()


def stacks():
    """Outermost step first, each with its order."""
    for order in (1, 2, 3):
        for steps in product([grad, forward], repeat=order):
            yield order, steps
            if order < 3:
                yield order + 1, (backward, *steps)
    yield 1, (backward, in_lanes)
    yield 1, (in_lanes, grad)
    yield 1, (in_lanes, forward)
    yield 2, (backward, in_lanes, grad)
    yield 3, (in_lanes, grad, forward, in_lanes, grad)


def along_a_line(function, args):
    """A scalar function of the distance from `args`. The sine keeps linear ops from vanishing."""
    generator = torch.Generator().manual_seed(0)
    directions = [torch.randn(x.shape, dtype=x.dtype, generator=generator) / 2 for x in args]

    def scalar(t):
        y = function(*(x + t * direction for x, direction in zip(args, directions))).flatten()
        y = (y * (1 - 2j)).real if y.is_complex() else y
        return (y + torch.arange(len(y))).sin().sum()

    return scalar


def by_differences(f, radius=0.04):
    nodes = radius * np.polynomial.chebyshev.chebpts1(12)
    heights = [f(torch.tensor(node)).item() for node in nodes]
    fit = np.polynomial.Chebyshev.fit(nodes, heights, len(nodes) - 1)
    return [fit.deriv(order)(0.0) for order in range(4)]


@pytest.mark.parametrize("name", CASES)
def test_every_mix_of_modes_matches_differences(name):
    function, *args = CASES[name]
    f = along_a_line(function, args)
    wanted = by_differences(f)
    got, want = {}, {}
    for order, steps in stacks():
        derivative = f
        for step in reversed(steps):
            derivative = step(derivative)
        stack = " ".join(step.__name__ for step in steps)
        got[stack], want[stack] = derivative(torch.tensor(0.0).double()).item(), wanted[order]
    assert got == pytest.approx(want, rel=1e-6, abs=1e-6)
