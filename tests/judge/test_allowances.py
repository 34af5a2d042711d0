"""Where the judge allows for a coarse kernel or a wrong reference, a real fault still shows."""

import pytest
import torch
import torch.nn.functional as F

from tests.planted.functions import batched_as, pointwise, rand, tensor
from vmap_conformance import check

HALVES = [torch.float16, torch.bfloat16]
BINS = torch.arange(200) % 4


def status(fn, x, name):
    return check(fn, (x,), checks=name)[name].status


def off_by(share, fn):
    return batched_as(fn, lambda batch: torch.stack([fn(lane) for lane in batch]) * (1 + share))


SCATTERS = {
    "index_add": lambda x: x.new_zeros(4).index_add(0, BINS, x),
    "index_put": lambda x: x.new_zeros(4).index_put((BINS,), x, accumulate=True),
    "amax": lambda x: x.new_zeros(4).scatter_reduce(0, BINS, x, "amax"),
}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("name", "ulps"), [("index_add", 30), ("index_put", 30), ("amax", 6)])
def test_a_scatter_of_many_half_precision_terms(name, ulps, dtype):
    x, share = rand(200, dtype=dtype), ulps * torch.finfo(dtype).eps
    assert status(off_by(0, SCATTERS[name]), x, "vmap") == "pass"
    assert status(off_by(share, SCATTERS[name]), x, "vmap") == "wrong"


@pytest.mark.parametrize("name", ["jvp_grad", "jacrev_jacrev"])
def test_a_second_derivative_that_is_wrong_only_at_a_zero_of_float16(name):
    def with_bend(at_zero):
        slope = pointwise(lambda x: x.exp(), lambda x: x.exp().where(x != 0, at_zero))
        return pointwise(lambda x: x.exp(), slope)

    x = tensor(0, 0.5, 0, 1, dtype=torch.float16)
    assert status(with_bend(1.0), x, name) == "pass"
    assert status(with_bend(1.1), x, name) == "wrong"


@pytest.mark.parametrize(
    "fn", [lambda x: x @ x.T, lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3)]
)
def test_a_kernel_that_autocast_has_lowered(fn):
    x = rand(6, 8, dtype=torch.float32)
    assert status(off_by(0, fn), x, "vmap_autocast") == "pass"
    assert status(off_by(0.06, fn), x, "vmap_autocast") == "wrong"
