"""Whose a fault is, and whether it fails the report."""

import os
from itertools import count

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.planted.functions import batched_as, pointwise, rand, reverses_lanes, wrong_cube
from vmap_conformance import assert_conforms, check

X = rand(2, 3)
ZERO_TANGENT, NESTED_JVP = "custom-op-zero-tangent", "function-jvp-not-differentiated"
on_2_13 = pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="faults of 2.13")
numbers = count()


def custom_op(forward, backward=None):
    name, schema = f"what_fails::op{next(numbers)}", "(Tensor x) -> Tensor"
    op = torch.library.custom_op(name, forward, mutates_args=(), schema=schema)
    op.register_vmap(lambda info, dims, x: (op(x), dims[0]))
    if backward:
        op.register_autograd(
            lambda ctx, g: backward(*ctx.saved_tensors, g),
            setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
        )
    return op


def own_faults(fn, x=X, **options):
    return {e.check for e in check(fn, (x,), **options).failures if not e.is_torch_limitation}


def test_a_report_is_true_only_if_it_is_ok():
    assert check(torch.sin, (X,), checks="vmap")
    assert not check(reverses_lanes, (X,), checks="vmap")


def test_an_ordinary_layer_passes():
    assert_conforms(nn.Linear(3, 2), (X.float(),))


@pytest.mark.parametrize(
    "backward",
    [
        lambda x, g: -g * x.cos(),
        lambda x, g: g * x.cosine(),
        lambda x, g: (g * x.cos()).flatten()[:1],
        lambda x, g: g * x.cos() * (x > 0),
        lambda x, g: g * x.cos() * (1 if x.itemsize > 2 else 2),
        lambda x, g: g * x.cos() * (1 if x.numel() < 256 else 2),
    ],
    ids=["sign", "raises", "shape", "negative inputs", "half precision", "large inputs"],
)
def test_a_faulty_backward_of_a_custom_op_fails(backward):
    assert own_faults(custom_op(torch.sin, backward), checks="*back*") == {"backward"}


@pytest.mark.parametrize(
    "rule",
    [
        lambda b: b.sin()[torch.arange(len(b)) % 64],
        lambda b: b.sin() * (b[:1].numel() < 256),
        lambda b: b.abs().sin(),
        lambda b: b.clamp(max=20).sin(),
        lambda b: b.sin() * (b.abs() > 0.1),
        lambda b: b.sin() * (1 if b.itemsize > 2 else 1.1),
    ],
    ids=["many lanes", "large", "negative", "above a clamp", "small", "half precision"],
)
def test_a_rule_is_tried_far_from_the_example(rule):
    assert own_faults(batched_as(torch.sin, rule), checks="vmap,vmap_dtypes")


def test_a_zero_tangent_fails_until_it_is_accepted():
    op = custom_op(torch.sin, lambda x, g: g * x.cos())
    report = check(op, (X,))
    assert {(e.is_torch_limitation, e.known) for e in report.failures} == {(True, (ZERO_TANGENT,))}
    assert f'known=["{ZERO_TANGENT}"]' in repr(report)
    assert_conforms(op, (X,), known=[ZERO_TANGENT])


def test_an_op_without_a_derivative_promises_none():
    assert_conforms(custom_op(torch.sin), (X,))


def test_a_right_jvp_is_not_blamed_for_what_torch_drops():
    sine = pointwise(torch.sin, torch.cos)
    (entry,) = check(sine, (X,), checks="jacfwd_jacfwd").failures
    assert (entry.is_torch_limitation, entry.known) == (True, (NESTED_JVP,))
    assert not check(sine, (X,), checks="jacfwd_jacfwd", known=NESTED_JVP).failures
    assert own_faults(wrong_cube, checks="jacfwd_jacfwd", known=NESTED_JVP)


def test_an_accepted_finding_hides_no_fault_of_the_users():
    op = custom_op(torch.sin, lambda x, g: g * x.cos())
    assert own_faults(lambda x: wrong_cube(x) + op(x), checks="jvp", known=ZERO_TANGENT)


@on_2_13
def test_an_accepted_finding_hides_no_other_finding():
    def both(x):
        return F.layer_norm(x, x.shape[-1:]).sin().sum() + torch.linalg.slogdet(x).logabsdet

    def entry(fn, known=()):
        x = rand(3, 3) + torch.eye(3)
        return check(fn, (x,), checks="jacfwd_jacfwd", known=known)["jacfwd_jacfwd"]

    first = entry(both).known
    every = entry(both, first).known
    assert entry(both, first).fails and set(first) < set(every)
    assert not entry(both, every).fails


def test_an_unknown_finding_is_an_error():
    with pytest.raises(ValueError, match=f"unknown finding.*{ZERO_TANGENT}"):
        check(torch.sin, (X,), known=["custom-op-zero-tangents"])


def test_a_hook_that_changes_the_gradient_is_the_users():
    def hooked(x):
        y = x.sin()
        if y.requires_grad:
            y.register_hook(torch.neg)
        return 2 * y

    assert own_faults(hooked, checks="backward") == {"backward"}


def test_a_hook_that_vmap_drops_fails():
    net = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)).double()
    net[2].register_full_backward_hook(lambda module, inputs, outputs: (-inputs[0],))
    assert not check(net, (rand(3),), checks="vmap,backward_vmap")


def test_the_gradient_of_a_captured_parameter_is_checked():
    weight = rand(3).requires_grad_()
    assert own_faults(lambda x: x * wrong_cube(weight), checks="backward") == {"backward"}


def test_a_function_of_the_old_style_is_seen_through_an_apply_that_was_bound_earlier():
    class Doubles(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, slope: 3 * slope)

    weight, doubles = rand(3).requires_grad_(), Doubles.apply
    assert own_faults(lambda x: x * doubles(weight), checks="backward") == {"backward"}


def test_an_output_without_a_derivative_excuses_no_other():
    op = custom_op(torch.sin)
    assert own_faults(lambda x: (op(x), wrong_cube(x)), checks="backward") == {"backward"}


@pytest.mark.parametrize(
    ("model", "name", "needs"),
    [(nn.BatchNorm1d(3), "jacrev", "buffers"), (nn.Dropout(), "vmap", "randomness=")],
)
def test_a_check_passes_only_if_the_users_own_call_works(model, name, needs):
    entry = check(model, (X.float(),), checks=name)[name]
    assert entry.status == "unsupported" and needs in " ".join(entry.remedies)
    assert check(model.eval(), (X.float(),), checks=name)[name].status == "pass"


def test_a_batch_norm_in_a_closure_cannot_be_vmapped():
    norm = nn.BatchNorm1d(3)
    assert not check(lambda x: norm(x), (X.float(),), checks="vmap,grad")


def test_a_crash_is_one_result():
    dies = pointwise(torch.sin, torch.cos, rule=lambda batch: os.abort())
    report = check(dies, (X,), checks="vmap,grad")
    assert [entry.status for entry in report.values()] == ["crash", "pass"]
    assert not report and "SIGABRT" in repr(report)


def test_a_crash_on_the_example_is_a_result_too():
    assert {entry.status for entry in check(lambda x: os._exit(0), (X,)).values()} == {"crash"}


def test_a_crash_of_the_eager_op_on_a_made_up_input_is_no_fault():
    assert check(lambda x: x.sin() if x.dim() == 2 else os.abort(), (X,), checks="vmap")


def test_sparse_gradients_are_compared():
    report = check(nn.Embedding(5, 2, sparse=True), (torch.tensor([0, 3]),))
    assert report["backward"].status == "pass"


def test_cond_can_be_the_first_function_of_a_process(shell):
    program = "import torch, vmap_conformance as v\n"
    program += "f = lambda s, x: torch.cond(s > 0, torch.sin, torch.cos, (x,))\n"
    program += "assert v.check(f, (torch.tensor(1.0), torch.randn(2)), checks='vmap')"
    assert shell.python("-c", program).returncode == 0
