"""In-place ops."""

import pytest
import torch
from torch.func import vmap
from torch.testing import assert_close

import batch_rules
from batch_rules import internals
from batch_rules.registry import overload
from tests.batch_rules.helpers import looped
from vmap_conformance import assert_conforms

pytestmark = pytest.mark.usefixtures("rules")


@pytest.mark.usefixtures("no_fallbacks")
def test_a_cache_is_written_where_it_lies():
    cache, keys, places = torch.zeros(2, 3, 5), torch.randn(2, 3, 1), torch.tensor([[4], [1]])
    vmap(lambda cache, at, key: cache.index_copy_(1, at, key))(cache, places, keys)
    assert_close(
        cache, looped(lambda at, key: torch.zeros(3, 5).index_copy(1, at, key), places, keys)
    )


@pytest.mark.usefixtures("no_fallbacks")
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


@pytest.mark.usefixtures("no_fallbacks")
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
