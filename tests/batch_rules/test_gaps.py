"""What real models meet, and stock torch refuses or loops over."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, jacfwd, jacrev, stack_module_state, vmap
from torch.testing import assert_close

import batch_rules
from batch_rules import internals
from batch_rules.registry import overload
from vmap_conformance import assert_conforms
from vmap_conformance._torch.fallbacks import watching_fallbacks


@pytest.fixture(autouse=True)
def rules_without_fallbacks():
    torch.manual_seed(0)
    with batch_rules.enabled(), watching_fallbacks() as take_fallbacks:
        yield
        assert not take_fallbacks()


def looped(fn, *batches):
    return torch.stack([fn(*lane) for lane in zip(*batches)])


def autograd(fn, x, *rest):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(fn(x, *rest), x)[0]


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


@pytest.mark.parametrize("is_frozen", [True, False])
def test_input_gradients_of_an_encoder_with_padding(is_frozen):
    model, x = encoder().requires_grad_(not is_frozen), torch.randn(3, 2, 4, 8).double()

    def loss(x, mask):
        return model(x, src_key_padding_mask=mask).sin().sum()

    masks = PADDINGS["mixed"]
    wanted = looped(lambda *lane: autograd(loss, *lane), x, masks)
    assert_close(vmap(grad(loss))(x, masks), wanted)
    assert_close(grad(lambda x: vmap(loss)(x, masks).sum())(x), wanted)


def test_an_ensemble_of_encoders_with_padding():
    models, x, mask = [encoder(), encoder()], torch.randn(2, 4, 8).double(), PADDINGS["right"][0]
    with torch.no_grad():
        state, options = stack_module_state(models)[0], {"src_key_padding_mask": mask}
        got = vmap(lambda state: functional_call(models[0], state, x, options))(state)
        assert_close(got, torch.stack([model(x, **options) for model in models]))


def test_input_gradients_of_attention_with_a_learned_bias():
    bias, x = nn.Parameter(torch.randn(1, 2, 3, 3)), torch.randn(4, 1, 2, 3, 8)

    def loss(x):
        return F.scaled_dot_product_attention(x, x, x, bias * 2).sin().sum()

    wanted = looped(lambda lane: autograd(loss, lane), x)
    assert_close(vmap(grad(loss))(x), wanted)
    assert_close(jacrev(loss)(x[0]), wanted[0])
    assert_close(grad(loss)(x[0]), wanted[0])


def experts(tokens, weights, ends):
    """`grouped_mm`, as plain autograd can differentiate it twice."""
    groups = torch.searchsorted(ends, torch.arange(len(tokens)), right=True)
    return torch.einsum("ti,tio->to", tokens, weights[groups])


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


def test_grouped_mm_has_forward_mode():
    tokens, weights, ends = torch.randn(8, 4), torch.randn(2, 4, 4), torch.tensor([3, 8]).int()
    for mode in (jacfwd, lambda f: jacfwd(jacrev(f))):
        got, wanted = (
            mode(lambda x, f=f: f(x, weights, ends).sin().sum())(tokens)
            for f in (torch._grouped_mm, experts)
        )
        assert_close(got, wanted)


def test_a_cache_is_written_where_it_lies():
    cache, keys, places = torch.zeros(2, 3, 5), torch.randn(2, 3, 1), torch.tensor([[4], [1]])
    vmap(lambda cache, at, key: cache.index_copy_(1, at, key))(cache, places, keys)
    assert_close(
        cache, looped(lambda at, key: torch.zeros(3, 5).index_copy(1, at, key), places, keys)
    )


@pytest.mark.parametrize(
    "write",
    [
        lambda x, y: x.index_copy_(0, torch.tensor([2, 0]), y[:2]),
        lambda x, y: x.addcmul_(y, y),
        lambda x, y: x.cumsum_(0),
        lambda x, y: x.scatter_(0, torch.tensor([1]), y),
        lambda x, y: x.addmv_(y.outer(y), y),
    ],
)
def test_derivatives_pass_through_a_write(write):
    args = torch.rand(3).double(), torch.rand(3).double()
    checks = ["vmap", "vmap_grad", "grad_vmap"]
    assert_conforms(lambda x, y: write(x * y, y), args, checks=checks, allow_fallback=False)


def test_no_in_place_op_loops_where_its_plain_form_has_a_rule():
    def is_batched(name):
        return internals.has_own_rule(overload(name))

    names = set(torch._C._dispatch_get_all_op_names())
    plain = {name: name.replace("_.", ".").removesuffix("_") for name in names}
    pairs = [(a, b) for a, b in plain.items() if a != b and b in names and a.startswith("aten::")]
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    looping = {
        name
        for name, plain in pairs
        if is_batched(plain) and not (is_batched(name) or batch_rules.covers(name))
        if not has_kernel(name, "FuncTorchVmapMode")
    }
    assert looping <= {"aten::detach_"}  # which writes no data


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_attention_with_dropout_in_nested_vmaps(randomness):
    def attend(x, value):
        return F.scaled_dot_product_attention(x, x, value, dropout_p=0.5)

    x, values = torch.rand(6, 4).expand(2, 6, 4), torch.eye(6).expand(2, 2, 6, 6)
    inner = vmap(attend, (None, 0), randomness=randomness)
    shares = vmap(inner, randomness=randomness)(x, values).flatten(0, 1)
    kept = 2 * (x[0] @ x[0].T / 2).softmax(-1)
    assert_close(shares, kept * (shares != 0))
    assert 0 < shares.count_nonzero() < shares.numel()
    assert len(shares.unique(dim=0)) == (1 if randomness == "same" else 4)


def test_a_dropout_mask_that_lanes_share_is_boolean():
    drop = vmap(lambda x: torch.native_dropout(x, 0.5, True), randomness="same")
    output, mask = drop(torch.ones(2, 9))
    assert_close(mask, output != 0)


def test_a_dirichlet_draw_of_one_class_is_certain():
    assert_close(
        vmap(torch._sample_dirichlet, randomness="different")(torch.ones(3)), torch.ones(3)
    )


def test_global_pooling_of_tokens():
    def pool(x):
        return F.adaptive_avg_pool1d(x.mT, 1)

    x = torch.rand(3, 2, 5, 4)
    assert_close(vmap(pool)(x), looped(pool, x))
