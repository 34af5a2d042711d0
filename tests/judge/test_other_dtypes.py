"""What complex numbers, integers and float32 need of the judge, each beside a real fault."""

import pytest
import torch

from tests.planted.functions import batched_as, pointwise, rand, tensor, wrong_cube
from vmap_conformance import check


def status(fn, x, name):
    return check(fn, (x,), checks=name)[name].status


def test_a_complex_nan_is_one_value_whichever_part_holds_it():
    x = rand(4) * (1 + 2j)
    assert status(batched_as(torch.clone, lambda z: z * (1 + 0j)), x, "vmap_values") == "pass"
    assert status(batched_as(torch.clone, lambda z: z + 0 * z[:1]), x, "vmap_values") == "wrong"


def test_a_complex_nan_is_no_excuse_for_the_entries_beside_it():
    spreads = batched_as(torch.clone, lambda z: z + 0 * z[:, :1])
    assert status(spreads, rand(4) * (1 + 2j), "vmap_values") == "wrong"


@pytest.mark.parametrize(("error", "wanted"), [(0, "pass"), (1e-3, "wrong")])
def test_integers_that_are_promoted_round_as_floats_do(error, wanted):
    cancels = batched_as(
        lambda n: torch.stack([n / 3 - n * 0.3333, n / 3]),
        lambda n: torch.stack([n * (1 / 3 - 0.3333 + error), n / 3], 1),
    )
    assert status(cancels, torch.tensor([1, 2, 4, 5]), "vmap") == wanted


def test_a_rule_may_avoid_an_overflow_inside_the_loop():
    def unit(x):
        return x / x.square().sum(-1, keepdim=True).sqrt()

    x = rand(4, dtype=torch.float32)
    in_double = batched_as(unit, lambda batch: unit(batch.double()).to(batch.dtype))
    assert status(in_double, x, "vmap_values") == "pass"
    neither = batched_as(unit, lambda batch: unit(batch) + 2 * (batch > 1e30))
    assert status(neither, x, "vmap_values") == "wrong"


def test_differences_stay_in_float32_where_float64_chooses_another_sign():
    def of_any_sign(x):
        return -x.square() if x.dtype is torch.float64 else x.square()

    x = tensor(0.5, 1.0, 1.5, dtype=torch.float32)
    assert status(of_any_sign, x, "grad") == "pass"
    assert status(lambda x: wrong_cube(of_any_sign(x)), x, "grad") == "wrong"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("factor", "wanted"), [(3, "pass"), (2, "wrong")])
def test_a_kernel_that_rejects_float64_gets_differences_in_its_own_dtype(dtype, factor, wanted):
    def kernel(x):
        if x.dtype is not dtype:
            raise TypeError(f"this kernel takes {dtype}")
        return x**3

    assert (
        status(pointwise(kernel, lambda x: factor * x**2), rand(4, dtype=dtype), "grad") == wanted
    )


@pytest.mark.parametrize(
    ("dtype", "factor", "around"),
    [(torch.float16, 0, lambda y: 1 + 0.01 * y), (torch.bfloat16, 2, lambda y: (y / 32).sigmoid())],
)
def test_a_small_gradient_of_a_large_output_is_compared(dtype, factor, around):
    x = tensor(0.1, 0.4, 0.6, 0.9, dtype=dtype)
    right, wrong = (pointwise(torch.sin, lambda x, k=k: k * x.cos()) for k in (1, factor))
    assert status(lambda x: around(right(x)), x, "grad") == "pass"
    assert status(lambda x: around(wrong(x)), x, "grad") == "wrong"


def test_a_rule_that_is_seven_percent_off_in_bfloat16_is_wrong():
    off = batched_as(torch.sin, lambda b: b.sin() * (1.07 if b.dtype is torch.bfloat16 else 1))
    assert status(off, rand(2, 3, dtype=torch.bfloat16), "vmap") == "wrong"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_rule_that_is_much_less_accurate_than_the_loop_is_wrong(dtype):
    def variance(x):
        return (x - x.mean(-1, keepdim=True)).square().mean(-1)

    naive = batched_as(variance, lambda b: b.square().mean(-1) - b.mean(-1).square())
    x = rand(8, dtype=dtype) + torch.finfo(dtype).eps ** -0.45
    assert status(batched_as(variance, variance), x, "vmap") == "pass"
    assert status(naive, x, "vmap") == "wrong"


def test_cancellation_that_the_loop_shares_is_no_fault():
    def program(x):
        return (x.sigmoid() - x.sigmoid().mean(-1, True)).square().log1p()

    x = torch.tensor([[0.009026, -0.01761, 0.0272], [-0.02795, 0.01433, -0.03217]]).half()
    assert status(program, x, "grad") == "pass"


@pytest.mark.parametrize("name", ["grad", "hessian", "jvp_grad", "grad_grad_grad"])
def test_a_long_step_across_the_waves_of_a_sine_convicts_nothing(name):
    assert status(lambda x: x + (x - x.flip(0)).sin() * 1e3, rand(3) * 2e6, name) == "pass"


@pytest.mark.parametrize("name", ["grad", "hessian", "jvp_grad"])
def test_a_long_step_still_convicts_a_wrong_slope(name):
    assert status(wrong_cube, rand(3) * 2e6, name) == "wrong"


def test_there_is_no_derivative_at_a_jump_however_large_the_formula_gets():
    x = rand(50).index_fill(0, torch.tensor(7), 0)
    jumps = pointwise(lambda x: (x > 0) + x, lambda x: 1 + 1e17 * (x == 0))
    assert status(jumps, x, "grad") == "pass"
    assert status(lambda x: jumps(x) + wrong_cube(x), x, "grad") == "wrong"


@pytest.mark.parametrize("name", ["jvp_grad", "grad_jvp_grad"])
def test_bending_a_float32_scalar_does_not_widen_its_tangent(name):
    x = rand(3, 3, dtype=torch.float32)
    assert status(lambda x: x.flatten().max(0).values, x, name) == "pass"


@pytest.mark.parametrize("name", ["grad", "hessian"])
def test_curvature_beside_outputs_of_zero_is_no_jump(name):
    wrong_at_zero = pointwise(lambda x: x * x + x, lambda x: 3 * x + 1 + (x == 0))
    assert status(wrong_at_zero, torch.zeros(300, dtype=torch.float64), name) == "wrong"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_rule_that_loses_a_tiny_result_is_wrong(dtype):
    naive = batched_as(torch.nn.functional.softplus, lambda batch: (1 + batch.exp()).log())
    assert status(naive, -40 - rand(4, dtype=dtype), "vmap") == "wrong"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_function_may_use_the_eps_of_its_dtype(dtype):
    def rms_norm(x):
        return x * (x.square().mean() + torch.finfo(x.dtype).eps).rsqrt()

    assert status(rms_norm, rand(8, dtype=dtype) * torch.finfo(dtype).eps ** 0.25, "grad") == "pass"


@pytest.mark.parametrize(("factor", "wanted"), [(1, "pass"), (1.003, "wrong")])
def test_a_side_branch_in_half_precision_loosens_nothing(factor, wanted):
    sine = batched_as(torch.sin, lambda batch: factor * batch.sin())
    x = rand(4, dtype=torch.float32)
    assert status(lambda x: sine(x) + 1e-6 * x.bfloat16().float(), x, "vmap") == wanted
