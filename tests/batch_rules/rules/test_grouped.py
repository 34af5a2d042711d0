"""The grouped matrix product."""

import pytest
import torch
from torch.func import grad, jacfwd, jacrev, vmap
from torch.testing import assert_close

from tests.batch_rules.helpers import autograd, looped

pytestmark = pytest.mark.usefixtures("rules")


def experts(tokens, weights, ends):
    """`grouped_mm`, as plain autograd can differentiate it twice."""
    groups = torch.searchsorted(ends, torch.arange(len(tokens)), right=True)
    return torch.einsum("ti,tio->to", tokens, weights[groups])


@pytest.mark.usefixtures("no_fallbacks")
@pytest.mark.parametrize("width", [8, 128], ids=["by masks", "by the kernel"])
def test_experts_that_differ_by_lane(width):
    tokens, weights = torch.randn(3, 8, width), torch.randn(2, width, width) / width
    ends = torch.tensor([[4, 8], [0, 8], [8, 8]], dtype=torch.int32)

    def gradient(product, differentiate):
        return lambda x, ends: differentiate(lambda w: product(x, w, ends).sin().sum(), weights)

    def transform(fn, w):
        return grad(fn)(w)

    got = vmap(gradient(torch._grouped_mm, transform), (2, 0))(tokens.movedim(0, 2), ends)
    assert_close(got, looped(gradient(experts, autograd), tokens, ends))


@pytest.mark.usefixtures("no_fallbacks")
def test_grouped_mm_has_forward_mode():
    tokens, weights, ends = torch.randn(8, 4), torch.randn(2, 4, 4), torch.tensor([3, 8]).int()
    for mode in (jacfwd, lambda f: jacfwd(jacrev(f))):
        got, wanted = (
            mode(lambda x, f=f: f(x, weights, ends).sin().sum())(tokens)
            for f in (torch._grouped_mm, experts)
        )
        assert_close(got, wanted)
