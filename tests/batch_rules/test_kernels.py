"""A rule takes only the calls that need it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad, hessian, jvp, vmap
from torch.testing import assert_close

import batch_rules
from batch_rules import internals
from tests.batch_rules.helpers import rand
from vmap_conformance._torch.batch_rules_hooks import noting_rules_reached
from vmap_conformance._torch.dispatch import batching_support

LSTM = nn.LSTM(4, 4).double().requires_grad_(False)
BACKBONES = {
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
    "bags": lambda x: F.embedding_bag(torch.tensor([[0, 1], [2, 2]]), x[0, 0]),
    "lstm": lambda x: LSTM(x[0])[0],
    "grid_sample": lambda x: F.grid_sample(x, x[..., :2] - 1, align_corners=False),
    "layer_norm": lambda x: F.layer_norm(x, (4,)),
    "solve": lambda x: torch.linalg.solve(x[0, 0, :, :3], x[0, 0]),
}
ONE = torch.ones((), dtype=torch.float64)


@pytest.mark.parametrize("name", BACKBONES)
def test_a_frozen_backbone_is_left_to_torch(name):
    def loss(scale):
        return (BACKBONES[name](rand(1, 2, 3, 4)) * scale).sin().sum()

    with noting_rules_reached() as reached:
        jvp(loss, (ONE,), (ONE,)), hessian(loss)(ONE), grad(grad(loss))(ONE)
    assert not reached


@pytest.mark.parametrize("name", BACKBONES)
def test_an_outer_derivative_is_not_mistaken_for_none(name, rules):
    x = rand(1, 2, 3, 4)

    def inner_slope(x):
        return jvp(lambda scale: (BACKBONES[name](x) * scale).sum(), (ONE,), (ONE,))[1]

    wanted = grad(lambda x: BACKBONES[name](x).sum())(x)
    assert_close(jvp(inner_slope, (x,), (x.cos(),))[1], (wanted * x.cos()).sum())
    assert_close(grad(inner_slope)(x), wanted)


def test_nested_lanes_are_left_to_torch(rules):
    layer = nn.Linear(4, 3).requires_grad_(False)
    x = torch.nested.nested_tensor([torch.ones(2, 4), torch.zeros(3, 4)])
    assert_close(list(vmap(layer)(x).unbind()), [layer(lane) for lane in x.unbind()])


def test_kernels_that_are_off_do_not_count_as_torchs():
    with noting_rules_reached():
        assert ("aten::histc", internals.BATCHED) in internals.overrides
    assert batching_support("aten::histc") == "fallback"


def test_kernels_survive_being_watched(shell):
    """In a process of its own, since torch's own Python kernels do not."""
    program = (
        "import torch, batch_rules; from vmap_conformance._torch import dispatch\n"
        "batch_rules.install()\n"
        "with dispatch.noting_batched_calls(len): pass\n"
        "with dispatch.KernelRecorder(): print(torch.vmap(torch.flipud)(torch.eye(2)).tolist())"
    )
    assert shell.python("-c", program).stdout == "[[0.0, 1.0], [1.0, 0.0]]\n"


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64], ids=str)
def test_kernels_that_are_off_pass_on_a_number_that_torch_has_wrapped(dtype):
    """Torch's rule for `searchsorted.Scalar` wraps one in later releases."""
    with batch_rules.enabled():
        pass
    edges = torch.tensor([[0, 1, 2], [1, 2, 3]], dtype=dtype)
    assert vmap(lambda edges: torch.searchsorted(edges, 1.5))(edges).tolist() == [2, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(48,), (3, 16)])
def test_kernels_that_are_off_keep_the_digits_of_a_wrapped_number(dtype, shape):
    with batch_rules.enabled():
        pass
    x = torch.arange(1, 145, 3).view(shape).to(dtype)
    assert torch.equal(vmap(lambda x: x.clone().floor_divide_(0.1))(x), x // 0.1)
