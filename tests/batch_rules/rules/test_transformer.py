"""Transformer modules in eval mode, with their fused layers and padding masks."""

import pytest
import torch
from torch import nn, tensor
from torch.func import functional_call, grad, stack_module_state, vmap
from torch.testing import assert_close

from tests.batch_rules.helpers import autograd, gradient, looped, rand

pytestmark = pytest.mark.usefixtures("rules")


def encoder(**options):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.TransformerEncoder(layer, 2, nn.LayerNorm(8), **options).double().eval()


def padding(*rows):
    """Two samples in each lane."""
    return torch.tensor([[c == "-" for c in row] for row in rows]).view(-1, 2, 4)


PADDINGS = {
    "right": padding("xxx-", "x---", "xxxx", "xx--", "xx--", "----"),
    "left": padding("-xxx", "--xx", "xxxx", "xxxx", "-xxx", "xxxx"),
    "mixed": padding("xxx-", "xx--", "x-xx", "xxx-", "xxxx", "x---"),
}


@pytest.mark.usefixtures("no_fallbacks")
@pytest.mark.parametrize("mask_check", [True, False])
@pytest.mark.parametrize("kind", PADDINGS)
def test_an_encoder_in_eval_mode_with_padding(kind, mask_check):
    model, x = encoder(mask_check=mask_check), torch.randn(3, 2, 4, 8).double()

    def encode(x, mask):
        return model(x, src_key_padding_mask=mask)

    masks = PADDINGS[kind]
    with torch.no_grad():
        got = vmap(encode)(x, masks)
        assert type(got) is torch.Tensor
        assert_close(got, looped(encode, x, masks))


@pytest.mark.usefixtures("no_fallbacks")
@pytest.mark.parametrize("is_frozen", [True, False])
def test_input_gradients_of_an_encoder_with_padding(is_frozen):
    model, x = encoder().requires_grad_(not is_frozen), torch.randn(3, 2, 4, 8).double()

    def loss(x, mask):
        return model(x, src_key_padding_mask=mask).sin().sum()

    masks = PADDINGS["mixed"]
    wanted = looped(lambda *lane: autograd(loss, *lane), x, masks)
    assert_close(vmap(grad(loss))(x, masks), wanted)
    assert_close(grad(lambda x: vmap(loss)(x, masks).sum())(x), wanted)


@pytest.mark.usefixtures("no_fallbacks")
def test_an_ensemble_of_encoders_with_padding():
    models, x, mask = [encoder(), encoder()], torch.randn(2, 4, 8).double(), PADDINGS["right"][0]
    with torch.no_grad():
        state, options = stack_module_state(models)[0], {"src_key_padding_mask": mask}
        got = vmap(lambda state: functional_call(models[0], state, x, options))(state)
        assert_close(got, torch.stack([model(x, **options) for model in models]))


def test_an_additive_mask_never_gets_the_gradient_of_a_boolean_one():
    layer = nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True).eval().requires_grad_(False)
    x = rand(2, 1, 3, 4).float().requires_grad_()
    with pytest.raises(RuntimeError, match="not implemented"):
        vmap(lambda x: layer(x, -rand(3, 3).float()))(x).sum().backward()


def test_a_sequence_of_only_padding_has_the_loops_gradient():
    layer = nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True)
    layer.double().eval().requires_grad_(False)
    masks = tensor([[[False, True]], [[True, True]]])

    def encode(x, mask):
        return layer(x, src_key_padding_mask=mask)

    assert_close(
        gradient(lambda x: vmap(encode)(x, masks), rand(2, 1, 2, 4)),
        gradient(lambda x: looped(encode, x, masks), rand(2, 1, 2, 4)),
    )
