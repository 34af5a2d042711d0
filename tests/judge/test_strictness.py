"""One entry, output or dtype never hides a fault in another."""

import pytest
import torch
import torch.nn.functional as F

from tests.planted.functions import (
    batched_as,
    pointwise,
    rand,
    reverses_lanes,
    right_cube,
    tensor,
    wrong_cube,
)
from vmap_conformance import check

SINGLE, DOUBLE = torch.float32, torch.float64
SURROUNDINGS = {
    "beside a large output": lambda f: lambda x: (x * 1e6, f(x)),
    "beside large entries": lambda f: lambda x: torch.cat([x.flatten() * 1e9, f(x).flatten()]),
    "in tiny outputs": lambda f: lambda x: f(x) * 1e-12,
    "in huge outputs": lambda f: lambda x: f(x) * 1e12,
    "beside NaNs": lambda f: lambda x: (f(x), (x.detach() - 9).log()),
    "beside a harmless detach": lambda f: lambda x: f(x - x.detach().amax() + x.detach().amax()),
    "beside a detached output": lambda f: lambda x: (f(x), x * x.detach()),
    "after a float32 step": lambda f: lambda x: f(x.float().exp().to(x.dtype)),
}


def status(fn, x, name, **options):
    return check(fn, (x,), checks=name, **options)[name].status


@pytest.mark.parametrize("dtype", [SINGLE, DOUBLE], ids=str)
@pytest.mark.parametrize("where", SURROUNDINGS)
@pytest.mark.parametrize(
    ("name", "size", "wrong"),
    [
        ("vmap", 4, reverses_lanes),
        ("vmap_jvp", 4, reverses_lanes),
        ("grad", 4, wrong_cube),
        ("grad", 40, wrong_cube),
        ("hessian", 4, wrong_cube),
    ],
)
def test_a_fault_is_caught_and_its_twin_passes(name, size, wrong, where, dtype):
    around, x = SURROUNDINGS[where], rand(size, dtype=dtype)
    assert status(around(right_cube), x, name) == "pass"
    assert status(around(wrong), x, name) == "wrong"


@pytest.mark.parametrize("name", ["grad", "jvp", "jacrev", "hessian"])
@pytest.mark.parametrize("trouble", [0.0, float("nan")])
def test_one_bad_entry_among_many_hides_nothing(name, trouble):
    x = rand(50).index_fill(0, torch.tensor([7, 8]), trouble)
    assert status(lambda x: x.sign() + right_cube(x), x, name) == "pass"
    assert status(lambda x: x.sign() + wrong_cube(x), x, name) == "wrong"


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_finite_differences_follow_the_scale_of_the_input(scale):
    assert status(right_cube, rand(4) * scale, "grad") == "pass"
    assert status(wrong_cube, rand(4) * scale, "grad") == "wrong"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_is_really_compared(dtype):
    x = rand(6, dtype=dtype)
    assert [status(f, x, "vmap") for f in (right_cube, reverses_lanes)] == ["pass", "wrong"]
    assert [status(f, x, "grad") for f in (right_cube, wrong_cube)] == ["pass", "wrong"]


@pytest.mark.parametrize("factor", [0, 1.01, torch.nan])
@pytest.mark.parametrize("name", ["grad", "jacfwd"])
def test_a_derivative_that_is_wrong_only_in_float32_is_wrong(name, factor):
    square = pointwise(lambda x: x * x, lambda x: 2 * x * (1 if x.dtype is DOUBLE else factor))
    assert status(square, rand(4), name) == "pass"
    assert status(square, rand(4, dtype=SINGLE), name) == "wrong"


def test_a_float32_constant_loosens_nothing():
    lossy = batched_as(lambda x: x.clone(), lambda batch: batch.float().double())
    assert status(lambda x: lossy(x) * torch.ones(()) * (x > 0).float(), rand(4), "vmap") == "wrong"


def test_a_custom_op_that_computes_in_float32_gets_its_tolerance():
    @torch.library.custom_op("conformance_tests::narrow_exp", mutates_args=())
    def narrow_exp(x: torch.Tensor) -> torch.Tensor:
        return x.float().exp().to(x.dtype)

    narrow_exp.register_vmap(lambda info, dims, x: (x.exp(), dims[0]))
    assert status(narrow_exp, rand(4), "vmap") == "pass"


def test_finite_differences_reach_through_float32_weights_in_a_closure():
    weight = rand(4, 3, dtype=SINGLE)
    assert status(lambda x: right_cube(x @ weight), rand(4, dtype=SINGLE), "grad") == "pass"
    entry = check(lambda x: wrong_cube(x @ weight), (rand(4, dtype=SINGLE),), checks="grad")["grad"]
    assert (entry.status, entry.reason) == ("wrong", "derivative")


def test_an_entry_at_the_edge_of_the_domain_hides_nothing():
    def loss(cube):
        return lambda p: F.binary_cross_entropy(p, torch.ones_like(p)) + cube(p).sum()

    x = tensor(1.0, 0.5, 0.3)
    assert [status(loss(f), x, "grad") for f in (right_cube, wrong_cube)] == ["pass", "wrong"]


def test_one_huge_input_excuses_no_zero_beside_it():
    drops_small = batched_as(torch.clone, lambda batch: batch.where(batch.abs() > 100, 0))
    assert status(drops_small, tensor(1e6, 1, 2, 3, dtype=SINGLE), "vmap") == "wrong"


def test_a_half_precision_output_loosens_no_other():
    nearly = pointwise(lambda x: 2 * x, lambda x: 0 * x + 2.001, lambda batch: 2.001 * batch)
    for name in ("vmap", "jacrev"):
        assert status(lambda x: (x.bfloat16(), nearly(x)), rand(4), name) == "wrong"


def test_a_float16_derivative_a_few_percent_off_is_wrong():
    square = pointwise(lambda x: x * x, lambda x: 2.1 * x)
    assert status(square, rand(4, dtype=torch.float16), "grad") == "wrong"


@pytest.mark.parametrize("dtype", [SINGLE, DOUBLE], ids=str)
@pytest.mark.parametrize("margin", [8, 25, 90])
def test_a_saturated_loss_is_no_false_alarm(margin, dtype):
    def loss(x):
        return F.cross_entropy(x, torch.tensor([0, 1]))

    x = rand(2, 5, dtype=dtype) + margin * torch.eye(2, 5)
    assert check(loss, (x,), checks="grad,jvp,hessian,vmap_grad").ok


def test_a_detach_inside_a_function_of_torchs_is_honoured():
    assert status(lambda x: F.gumbel_softmax(x, hard=True), rand(4), "grad") == "pass"


def clipped_in_place(x):
    y = 2 * x
    with torch.no_grad():
        y.clamp_(max=2)
    return y


def through_a_function_without_grad(x):
    with torch.no_grad():
        scale = right_cube(x)
    return x * scale


@pytest.mark.parametrize(
    "stop",
    [
        lambda x: x * x.data,
        lambda x: x * x.detach().sum().item(),
        lambda x: x / x.max().item(),
        lambda x: x * x.detach(),
        clipped_in_place,
        lambda x: F.embedding(torch.arange(x.numel()), x.reshape(-1, 1) * 1, max_norm=0.7),
        through_a_function_without_grad,
        lambda x: F.embedding(torch.tensor([0, 0, 0]), x.reshape(-1, 1), scale_grad_by_freq=True),
        lambda x: F.embedding(torch.arange(x.numel()), x.reshape(-1, 1), padding_idx=-1),
    ],
)
def test_a_stopped_gradient_is_honoured_and_hides_nothing(stop):
    assert status(lambda x: right_cube(stop(x)), rand(4), "grad") == "pass"
    entry = check(lambda x: wrong_cube(stop(x)), (rand(4),), checks="grad")["grad"]
    assert entry.status == "wrong"


def test_a_surrogate_gradient_needs_finite_differences_off():
    spike = pointwise(lambda x: (x > 1).to(x.dtype), lambda x: (x - 1).sigmoid())
    assert status(spike, rand(4), "grad") == "wrong"
    entry = check(spike, (rand(4),), checks="grad", finite_differences=False)["grad"]
    assert (entry.status, entry.excused) == ("pass", {"differences-off": entry.cases})


@pytest.mark.parametrize("name", ["grad", "jvp", "jacfwd", "hessian"])
def test_a_kink_under_a_sum_is_no_fault(name):
    x = torch.tensor([[0, -0.2, 1.9], [-0.6, -0.8, -0.8]], dtype=DOUBLE)
    assert status(lambda x: F.leaky_relu(x, 0.1).cumsum(-1).square().mean(), x, name) == "pass"


def test_kinks_all_over_hide_no_wrong_gradient():
    x = torch.zeros(100, dtype=DOUBLE)
    assert status(lambda x: right_cube(1 + x.relu()), x, "grad") == "pass"
    assert status(lambda x: wrong_cube(1 + x.relu()), x, "grad") == "wrong"


def test_nan_on_both_sides_is_no_comparison():
    entry = check(lambda x: x * torch.nan, (tensor(1.0, 2.0),), checks="vmap")["vmap"]
    assert (entry.status, entry.cases, set(entry.excused)) == ("untested", 0, {"all-nan"})


@pytest.mark.parametrize(
    "error",
    [
        IndexError("bug: NYI"),
        RuntimeError("NYI: a typo of mine"),
        RuntimeError("Batching rule not implemented for aten::sin"),
        NotImplementedError("vmap: It looks like data-dependent control flow"),
    ],
    ids=str,
)
def test_only_torch_can_refuse(error):
    def rule(batch):
        raise error

    assert status(batched_as(lambda x: x.clone(), rule), rand(4), "vmap") == "error"


def test_a_refusal_of_torch_inside_a_rule_is_one():
    fn = batched_as(lambda x: x.clone(), lambda batch: torch.vmap(torch.nonzero)(batch))
    assert status(fn, rand(4), "vmap") == "unsupported"
