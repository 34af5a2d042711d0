"""What stock torch gets right stays right, and what the loop rejects is rejected."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, tensor
from torch.func import functionalize, grad, jacfwd, jvp, vjp, vmap
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import batch_rules
from vmap_conformance import assert_conforms
from vmap_conformance.transforms.forms import loop


@pytest.fixture(autouse=True)
def rules():
    with batch_rules.enabled():
        yield


def rand(*shape):
    """Uneven values between 0.5 and 1.5, made without a draw, which vmap would refuse."""
    return 1 + torch.arange(math.prod(shape)).double().square().sin().reshape(shape) / 2


def bags(offsets, **options):
    return F.embedding_bag(torch.arange(4), rand(4, 2), offsets, mode="sum", **options)


def looped(fn, *batches):
    return loop(fn, [0] * len(batches))(*batches)


RIGHT = {
    "global pool of a transposed lane": (
        lambda x: F.adaptive_avg_pool1d(x.mT, 1),
        rand(2, 3, 4, 5),
    ),
    "global pool of channels last": (
        lambda x: F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), 1),
        rand(3, 2, 4, 4, 5),
    ),
    "bags that stop short": (
        lambda offsets: bags(offsets, include_last_offset=True),
        tensor([[0, 1, 3], [0, 2, 4]]),
    ),
    "values on the edges of bins": (
        lambda x: x.histc(7, 0.2, 0.9),
        (torch.arange(11) / 10).expand(2, -1),
    ),
    "a constant too large to widen": (lambda x: x.histc(4), tensor([[2.0, 2.0], [3e9, 3e9]])),
    "half-precision weights": (
        lambda w: torch.zeros(600, dtype=torch.long).bincount(w, minlength=1),
        torch.ones(2, 600, dtype=torch.bfloat16),
    ),
    "a 0-d operand of a wider dtype": (
        torch.isin,
        tensor([[0.3], [0.4]]),
        tensor([0.3, 0.1]).double(),
    ),
    "weight norm in half precision": (
        torch._weight_norm,
        300 * rand(2, 3, 4).half(),
        rand(2, 3, 1).half(),
    ),
    "a view of renorm": (lambda x: x.renorm(1, 2, 0.1).view(-1), rand(2, 3, 2, 4)),
    "a view of masked_fill": (
        lambda x, v: x.T.masked_fill(x.T > 1, v).view(-1),
        rand(2, 3, 4),
        rand(2),
    ),
    "a short window": (
        lambda x, w: x.stft(8, 2, 6, w, return_complex=True),
        rand(2, 20),
        rand(2, 6),
    ),
    "a number beyond the dtype": (
        lambda x: torch.searchsorted(x, -(2**35)),
        tensor([[1], [2]]).int(),
    ),
    "a number beyond int64": (lambda x: torch.searchsorted(x, 2**63), tensor([[1], [2]])),
    "a number beyond float32": (lambda x: torch.searchsorted(x, 1e300), rand(2, 1).float()),
    "a huge expanded lane": (lambda x: x.expand(2**29, 2**29, 1).squeeze(2)[0, 0], rand(2, 1)),
    "shared keys": (
        lambda q: F.scaled_dot_product_attention(q, rand(2, 2, 5, 4), rand(2, 2, 5, 4).flip(2)),
        rand(3, 2, 2, 3, 4),
    ),
}
INVALID_IN_A_LATER_LANE = {
    "first offset": (bags, tensor([[0, 1], [1, 2]])),
    "range of a histogram": (torch.histc, tensor([[1.0, 2.0], [1.0, torch.inf]])),
    "index": (torch.take_along_dim, rand(2, 4), tensor([[1], [5]])),
    "class": (lambda x: F.one_hot(x, 2), tensor([[1], [-1]])),
    "fill value": (
        lambda value: torch.zeros(2, dtype=torch.int8).masked_fill(tensor([True, False]), value),
        tensor([5, 200]),
    ),
}


def skip_where_torch_has_the_rule(name):
    if name in ("a view of masked_fill", "fill value") and not batch_rules.covers(
        "aten::masked_fill.Tensor"
    ):
        pytest.skip("ours stands aside for torch's own rule, which has this fault")


@pytest.mark.parametrize("name", RIGHT)
def test_it_equals_the_loop(name):
    skip_where_torch_has_the_rule(name)
    fn, *batches = RIGHT[name]
    assert_close(vmap(fn)(*batches), looped(fn, *batches))


@pytest.mark.parametrize("name", INVALID_IN_A_LATER_LANE)
def test_it_rejects_what_the_loop_rejects(name):
    skip_where_torch_has_the_rule(name)
    fn, *batches = INVALID_IN_A_LATER_LANE[name]
    vmap(fn)(*(batch[[0, 0]] for batch in batches))
    for run in (lambda: looped(fn, *batches), lambda: vmap(fn)(*batches)):
        with pytest.raises((RuntimeError, IndexError)):
            run()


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


def test_a_dispatch_mode_keeps_the_dtype_repair_and_never_sees_the_probe():
    with FlopCounterMode(display=False) as counter:
        assert vmap(torch.where)(rand(2, 3) > 1, rand(2, 3).float(), rand(2)).dtype is torch.float32
        vmap(torch.matmul)(rand(2, 7, 3), rand(2, 3, 5))
    assert counter.get_total_flops() == 2 * 2 * 7 * 3 * 5


def test_pending_writes_are_not_read():
    def lookup(table):
        indices = torch.full((1, 1), 50)
        return F.embedding_bag(indices.zero_(), table)

    assert_close(functionalize(lookup)(rand(2, 3)), lookup(rand(2, 3)))


def test_a_tie_in_a_bag_gives_its_gradient_to_the_first_row():
    def largest(table):
        return F.embedding_bag(tensor([[1, 0]]), table, mode="max").sum()

    assert vmap(grad(largest))(torch.ones(2, 2, 1)).flatten().tolist() == [0, 1, 0, 1]


def test_the_gradient_on_an_image_border_is_the_kernels():
    def sample(grid):
        return F.grid_sample(rand(1, 1, 3, 3), grid, "bilinear", "border", True).sum()

    grid = tensor([[[[1.0, -1.0], [0.3, 1.0]]]]).double()
    assert_close(vjp(grad(sample), grid)[0], grad(sample)(grid))


def test_an_additive_mask_never_gets_the_gradient_of_a_boolean_one():
    layer = nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True).eval().requires_grad_(False)
    x = rand(2, 1, 3, 4).float().requires_grad_()
    with pytest.raises(RuntimeError, match="not implemented"):
        vmap(lambda x: layer(x, -rand(3, 3).float()))(x).sum().backward()


def test_a_refusal_says_whose_it_is():
    with pytest.raises(RuntimeError, match="refused by batch_rules"):
        vmap(lambda x: x.clone().as_strided_((2,), (2,)))(rand(2, 4))


def test_modes_agree_on_the_triangle_that_a_solve_ignores():
    def solve(A):
        return torch.triangular_solve(rand(3, 2), A)[0]

    assert not jacfwd(solve)(rand(3, 3))[..., 2, 0].any()


def test_a_hessian_vector_product_of_mse_loss():
    loss = grad(lambda x: F.mse_loss(x, rand(4)))
    assert_close(jvp(loss, (rand(4),), (rand(4),))[1], rand(4) / 2)


@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (lambda x, w: F.layer_norm(x, x.shape[-1:], w), (rand(2, 4), rand(4))),
        (lambda x, w: F.batch_norm(x, None, None, w, training=True), (rand(5, 2), rand(2))),
        (lambda x, w: F.instance_norm(x, weight=w), (rand(2, 2, 4), rand(2))),
        (lambda v, g: torch._weight_norm(v, g, 0), (rand(2, 3), rand(2, 1))),
        (torch.linalg.solve, (rand(3, 3) + torch.eye(3), rand(3))),
        (lambda A: torch.linalg.slogdet(A)[1] + A.det(), (rand(3, 3) + torch.eye(3),)),
    ],
    ids=["layer_norm", "batch_norm", "instance_norm", "weight_norm", "solve", "determinants"],
)
def test_higher_derivatives_are_right(fn, args):
    stacks = ["grad_grad_grad", "grad_jvp_grad", "jvp_jvp_jvp"]
    assert_conforms(fn, args, checks=stacks, require=stacks)
