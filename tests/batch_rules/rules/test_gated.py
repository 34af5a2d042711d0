"""The tangents of `glu` are batched, and equal the loop's."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

import batch_rules
from vmap_conformance._torch.fallbacks import watching_fallbacks


@pytest.mark.parametrize("in_dims", [(0, 0), (None, 1), (2, None)])
@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("order", [1, 2])
def test_tangents_of_glu(order, dim, in_dims):
    def gate(x):
        return F.glu(x, dim)

    def tangent(x, v):
        return jvp(gate if order == 1 else grad(lambda x: gate(x).sin().sum()), (x,), (v,))[1]

    generator = torch.Generator().manual_seed(0)
    stacks = torch.randn(2, 3, 4, 6, dtype=torch.float64, generator=generator)
    args = [x[0] if at is None else x.movedim(0, at) for x, at in zip(stacks, in_dims)]
    lanes = [x[:1].expand_as(x) if at is None else x for x, at in zip(stacks, in_dims)]
    want = torch.stack([tangent(x, v) for x, v in zip(*lanes)])
    with batch_rules.enabled(), watching_fallbacks() as take_fallbacks:
        assert_close(vmap(tangent, in_dims)(*args), want)
        assert not take_fallbacks()
