"""A batch of size 0."""

import pytest
import torch
from torch.func import grad, vmap

from tests.batch_rules.helpers import rand

pytestmark = pytest.mark.usefixtures("rules")


def test_an_empty_batch_gives_zero_gradients():
    def loss(w):
        return vmap(lambda x: (w / x).sum() * x.log().sum())(rand(0, 3)).sum()

    w = rand(3).requires_grad_()
    assert torch.autograd.grad(loss(w), w)[0].tolist() == grad(loss)(rand(3)).tolist() == [0] * 3


def test_an_empty_batch_runs_the_function_once_and_keeps_its_error():
    calls = []

    def fails(x):
        calls.append(x + 1)
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        vmap(fails)(rand(0, 3))
    assert len(calls) == 1


def test_an_empty_batch_compiles():
    assert torch.compile(vmap(torch.sin), backend="eager", fullgraph=True)(rand(0, 3)).shape[0] == 0
