"""Calls of many ops that no OpInfo makes, each against the loop."""

import pytest
import torch
import torch.nn.functional as F
from torch import tensor
from torch.func import functionalize, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from batch_rules import internals
from tests.batch_rules.helpers import gradient, looped, rand, uniform
from vmap_conformance import check

pytestmark = pytest.mark.usefixtures("rules")


aten = torch.ops.aten


def bag(**options):
    def call(weight, indices):
        return F.embedding_bag(indices, weight, torch.tensor([0, 2, 2]), **options)

    return call, lambda: (uniform(6, 3), torch.randint(6, (5,)))


CALLS = {
    "bincount": (lambda x: x.bincount(minlength=6), lambda: torch.randint(6, (9,))),
    "weighted bincount": (
        lambda x, w: x.bincount(w, minlength=6),
        lambda: (torch.randint(6, (9,)), uniform(9)),
    ),
    "padded bag": bag(mode="mean", padding_idx=1),
    "bag with an empty one": bag(mode="max"),
    "ctc with lists": (
        lambda x, y: F.ctc_loss(x.log_softmax(-1), y, [5, 4], [2, 1]),
        lambda: (uniform(5, 2, 4), torch.randint(1, 4, (2, 2))),
    ),
    "raw ctc": (
        lambda x, y: aten._ctc_loss(x.log_softmax(-1), y, [5], [2])[0],
        lambda: (uniform(5, 1, 4), torch.randint(1, 4, (1, 2))),
    ),
    "histogramdd with one count": (lambda x: torch.histogramdd(x, 3)[0], lambda: uniform(7, 2)),
    "squeeze_copy of two dims": (
        lambda x: torch.squeeze_copy(x, (0, -1)),
        lambda: uniform(1, 3, 1),
    ),
    "matrix_rank with tol": (torch.linalg.matrix_rank, lambda: (uniform(3, 3), uniform())),
    "lerp_": (lambda x, y: (x * y).lerp_(x, y), lambda: (uniform(3), uniform(3))),
    "pinv": (torch.linalg.pinv, lambda: (uniform(3, 2), uniform() * 1e-3)),
    "fractional pool": (
        lambda x, r: F.fractional_max_pool3d(x, 2, output_size=2, _random_samples=r.detach()),
        lambda: (uniform(1, 2, 4, 4, 4), uniform(1, 2, 3)),
    ),
    "flash attention with strided rows": (
        lambda q, k: F.scaled_dot_product_attention(q, k, k, q[..., :2] > 0.1, scale=0.3),
        lambda: (uniform(1, 2, 3, 4), uniform(1, 2, 2, 4)),
    ),
}


NOT_DIFFERENTIABLE = dict.fromkeys(["vmap_grad", "grad_vmap", "jacrev"], "untested")


# Plain autograd refuses these too.
NO_FORMULA = {"vmap_grad": "unsupported", "grad_vmap": "untested", "jacrev": "unsupported"}


SHORTFALLS = {
    "bincount": NOT_DIFFERENTIABLE,
    "matrix_rank with tol": NOT_DIFFERENTIABLE,
    "weighted bincount": NO_FORMULA,
    "histogramdd with one count": NO_FORMULA,
}


@pytest.mark.parametrize("name", CALLS)
def test_conforms(name):
    checks = ["vmap", "vmap_nested", "vmap_grad", "grad_vmap", "jacrev"]
    report = check(*CALLS[name], checks=checks, allow_fallback=False)
    wanted = dict.fromkeys(checks, "pass") | SHORTFALLS.get(name, {})
    assert {check: entry.status for check, entry in report.items()} == wanted, report


def bags(offsets, **options):
    return F.embedding_bag(torch.arange(4), rand(4, 2), offsets, mode="sum", **options)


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


@pytest.mark.parametrize("name", RIGHT)
def test_it_equals_the_loop(name):
    fn, *batches = RIGHT[name]
    assert_close(vmap(fn)(*batches), looped(fn, *batches))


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


@pytest.mark.parametrize("name", INVALID_IN_A_LATER_LANE)
def test_it_rejects_what_the_loop_rejects(name):
    if name == "fill value" and internals.RELEASE >= (2, 14):
        pytest.skip("ours leaves the call to torch's own rule, which has this fault")
    fn, *batches = INVALID_IN_A_LATER_LANE[name]
    vmap(fn)(*(batch[[0, 0]] for batch in batches))
    for run in (lambda: looped(fn, *batches), lambda: vmap(fn)(*batches)):
        with pytest.raises((RuntimeError, IndexError)):
            run()


@pytest.mark.parametrize(
    "run",
    [
        lambda fn, x: functionalize(vmap(fn))(x),
        lambda fn, x: vmap(functionalize(fn))(x),
        lambda fn, x: make_fx(vmap(fn))(x)(x),
    ],
    ids=["functionalize outside", "functionalize inside", "make_fx"],
)
@pytest.mark.parametrize(
    "fn",
    [torch.linalg.lu, lambda x: F.ctc_loss(x[:, None], tensor([[1]]), [3], [1], reduction="sum")],
    ids=["lu", "ctc_loss"],
)
def test_every_output_survives_tracing(run, fn):
    assert_close(run(fn, rand(2, 3, 3)), looped(fn, rand(2, 3, 3)))


class LargestResult(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output = func(*args, **(kwargs or {}))
        for y in output if isinstance(output, tuple | list) else [output]:
            if isinstance(y, torch.Tensor):
                self.bytes = max(self.bytes, y.untyped_storage().nbytes())
        return output


@pytest.mark.parametrize(
    ("fn", "batch", "shared"),
    [
        (
            lambda q, k: F.scaled_dot_product_attention(q, k, k),
            rand(4, 2, 1, 2, 8),
            rand(2, 1, 300, 8),
        ),
        (lambda index, x: x.take(index), tensor([[0], [7], [7], [9]]), rand(5000)),
        (lambda x, w: F.bilinear(x, x, w), rand(4, 2, 40), rand(40, 40, 40)),
    ],
    ids=["attention", "take", "bilinear"],
)
def test_the_gradient_of_a_shared_operand_is_not_held_for_every_lane(fn, batch, shared):
    with LargestResult() as largest:
        got = gradient(lambda x: vmap(fn, (0, None))(batch, x), shared)
    assert largest.bytes == shared.nbytes
    assert_close(got, gradient(lambda x: torch.stack([fn(lane, x) for lane in batch]), shared))
