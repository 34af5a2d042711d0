"""batch_rules.vmap leaves torch's attention modules on the path that they take in a loop."""

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad
from torch.nn.modules import activation, transformer
from torch.testing import assert_close

from batch_rules import vmap
from tests.batch_rules.control_flow.test_api import loop

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")

X = torch.linspace(-40, 40, 96).sin().view(4, 2, 3, 4)
PADDING = torch.arange(3) >= torch.tensor([[3, 1], [2, 2], [1, 3], [3, 3]])[..., None]
ADDITIVE = torch.tensor([[0.0, 0.5, -1.0]]).expand(3, 3)


@pytest.fixture
def layer():
    torch.manual_seed(0)
    return nn.TransformerEncoderLayer(4, 2, 6, batch_first=True).eval()


@pytest.mark.parametrize("randomness", ["error", "same"])
@pytest.mark.parametrize("needs_gradients", [False, True])
def test_padded_places_are_as_in_the_loop(layer, needs_gradients, randomness):
    encoder = nn.TransformerEncoder(layer, 2).eval()

    def encode(x, padding):
        return encoder(x if x.sum() > 0 else -x, src_key_padding_mask=padding)

    with torch.set_grad_enabled(needs_gradients):
        got = vmap(encode, randomness=randomness)(X, PADDING)
        assert_close(got, loop(encode)(X, PADDING))
    assert got[PADDING].any() == needs_gradients  # only the fused path zeroes them


def test_an_additive_mask_is_read_as_in_the_loop(layer):
    def encode(x):
        return layer(x, ADDITIVE)

    with torch.no_grad():
        assert_close(vmap(vmap(encode))(X[None])[0], loop(encode)(X))


def test_derivatives_keep_the_path_that_has_them(layer):
    weights = {name: torch.stack([p, -p]) for name, p in layer.named_parameters()}

    def loss(weights):
        return functional_call(layer, weights, (X[0], ADDITIVE)).sin().sum()

    lanes = [{name: w[lane] for name, w in weights.items()} for lane in range(2)]
    want = torch.autograd.grad(sum(map(loss, lanes)), list(weights.values()))
    assert_close(torch.autograd.grad(vmap(loss)(weights).sum(), list(weights.values())), want)
    assert_close(tuple(vmap(grad(loss))(weights).values()), want)


def test_the_modules_are_left_as_they_were():
    vmap(torch.sin)(X)
    assert activation.torch is transformer.torch is torch
