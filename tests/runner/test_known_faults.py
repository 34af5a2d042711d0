"""Faults of torch 2.13, and look-alikes that are none. Each stands for a kind."""

import pytest
import torch

from vmap_conformance.diagnose.explanation import explain
from vmap_conformance.results.check_names import DEFAULT_CHECKS
from vmap_conformance.results.store import SHIPPED, Store
from vmap_conformance.results.target import Target
from vmap_conformance.samples.effort import THOROUGH

F = "nn.functional."
FAULTS = [
    ("index_fill", "vmap", "wrong"),
    (f"{F}grid_sample", "vmap", "wrong"),
    ("take_along_dim", "vmap", "error"),
    ("linalg.pinv", "vmap", "wrong"),
    ("any", "vmap", "wrong"),  # an empty list of dims
    (f"{F}mse_loss", "vmap_nested", "error"),
    ("cdist", "vmap_nested", "wrong"),
    (f"{F}adaptive_avg_pool2d", "vmap_empty", "wrong"),
    (f"{F}adaptive_avg_pool3d", "vmap_empty", "wrong"),
    (f"{F}fold", "vmap_empty", "wrong"),
    ("add", "vmap_empty", "error"),
    (f"{F}linear_cross_entropy.chunked", "vmap_empty", "error"),  # takes a dataclass
    ("torch._scaled_mm", "vmap_dtypes", "error"),  # float8 has no arithmetic
    ("triu", "vmap_errors", "accepts"),
    ("where", "vmap_dtypes", "wrong"),
    (f"{F}binary_cross_entropy", "vmap_dtypes", "wrong"),
    (f"{F}linear", "vmap_dtypes", "wrong"),
    ("cdist", "jacrev", "wrong"),
    ("cholesky_inverse", "jacfwd", "wrong"),
    ("logcumsumexp", "jacfwd", "wrong"),
    ("mul", "jacfwd", "wrong"),
    ("linalg.det", "jacfwd_jacfwd", "wrong"),
    (f"{F}layer_norm", "jacfwd_jacfwd", "wrong"),
    ("linalg.det", "hessian", "wrong"),
    ("linalg.det.extended", "jacfwd", "wrong"),
    ("cdist.extended", "vmap", "error"),
    (f"{F}linear_cross_entropy.chunked", "jacfwd_jacfwd", "wrong"),  # plain autograd is wrong too
    ("index_fill", "vmap_values", "wrong"),  # a negative index
    (f"{F}one_hot", "vmap_values", "accepts"),
    ("addmm", "vmap_strides", "error"),
    ("exp", "vmap_jvp_inplace", "error"),
    (f"{F}mse_loss", "jvp_grad", "error"),
    ("logaddexp", "jacrev_jacrev", "wrong"),  # operands far apart
    (f"{F}layer_norm", "backward_vmap_grad", "wrong"),
    (f"{F}layer_norm", "grad_grad_grad", "wrong"),
    ("norm", "grad_jvp_grad", "error"),
    ("pow", "jacfwd", "wrong"),  # real beside complex
    ("triangular_solve", "jacfwd", "wrong"),  # the ignored triangle
    ("lu_unpack", "vmap", "wrong"),  # a flipped option
    ("squeeze", "vmap_grad", "error"),  # a 0-d tensor along dim -1
    ("index_put", "jacrev", "error"),  # a 0-d mask
    ("pow", "hessian", "wrong"),  # an exponent of zero
    ("linalg.lstsq", "vmap_nested", "wrong"),  # vectors or a matrix
    ("linalg.norm", "hessian", "wrong"),  # the identity, on the path of the nuclear norm
    ("native_dropout", "vmap", "wrong"),  # an overload that torch's samples never reach
]
on_2_13 = pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="faults of 2.13")
NO_FAULTS = [
    ("empty_like", "vmap"),  # uninitialised
    ("view", "vmap"),  # refuses strides
    ("as_strided", "vmap"),
    ("linalg.eigh", "jacfwd"),  # symmetric input
    ("abs", "jacfwd"),  # a kink
    ("median", "grad"),  # ties
    ("mode", "grad"),  # a jump
    ("linalg.qr", "jacrev"),  # a jump at the identity
    ("__rpow__", "jacrev"),  # NaN outputs
    ("logsumexp", "hessian"),  # saturated
    pytest.param("quantile", "grad", marks=on_2_13),  # a tie, which later releases break otherwise
    (f"{F}dropout", "vmap_inplace"),
    ("uniform", "vmap_random"),
]
RECORDED = Store(SHIPPED).read(Target("2.13"))


@on_2_13
def test_a_refusal_is_found(evaluator_for):
    assert evaluator_for("column_stack").result("vmap").verdict == ("unsupported", "no-rule")


@on_2_13
@pytest.mark.parametrize(("op", "check", "status"), FAULTS)
def test_fault_is_found_and_its_script_shows_it(evaluator_for, op, check, status):
    explanation = explain(evaluator_for(op), check)
    assert explanation.result.status == status
    assert explanation.result.verdict == RECORDED[op, check]
    assert "vmap_conformance" not in explanation.script
    raised = (RuntimeError, IndexError) if status == "error" else AssertionError
    with pytest.raises(raised):
        exec(explanation.script, {})


@pytest.mark.parametrize(("op", "check"), NO_FAULTS)
def test_no_false_alarm(evaluator_for, op, check):
    result = evaluator_for(op).result(check)
    assert (result.status, result.cases > 0) == ("pass", True), result


@pytest.mark.parametrize(
    ("op", "check", "dtype"),
    [
        ("special.erfcx", "jacfwd", "float32"),  # overflows
        ("special.log_ndtr", "hessian", "float32"),  # loses digits
        ("bernoulli", "jvp", "float32"),  # draws other numbers in float64
        ("fmod", "grad", "float32"),  # a saw finer than the step
        ("logsumexp", "hessian", "complex128"),  # cancels large numbers
    ],
)
def test_no_false_alarm_in_other_dtypes(evaluator_for, op, check, dtype):
    assert evaluator_for(op, dtype).result(check).status == "pass"


@pytest.mark.parametrize(
    ("op", "check"),
    [
        ("median", "grad_vmap"),  # a tie that few nudges leave standing
        ("linalg.slogdet", "grad"),  # singular, so without a derivative
        ("index_put", "grad"),  # derived samples repeat indices
        ("put", "grad"),
        ("scatter", "grad"),
        ("linalg.cholesky_ex", "grad"),  # a derived matrix is not definite
        (f"{F}hinge_embedding_loss", "jvp"),  # jumps at a label, but not where the input is 0
    ],
)
def test_no_false_alarm_in_a_thorough_run(evaluator_for, op, check):
    assert evaluator_for(op, effort=THOROUGH).result(check).status == "pass"


@on_2_13
@pytest.mark.parametrize("check", ["jvp", "jacfwd"])
@pytest.mark.parametrize("op", ["cholesky_inverse", "logcumsumexp"])  # the latter amid much noise
def test_a_wrong_formula_shows_in_float32_too(evaluator_for, op, check):
    assert evaluator_for(op, "float32").result(check).status == "wrong"


@on_2_13
def test_explanation_says_what_passes_and_whether_vmap_is_to_blame(evaluator_for):
    assert "passes  with in_dims=0" in str(explain(evaluator_for("take_along_dim"), "vmap"))
    assert "it passes without vmap" in str(explain(evaluator_for("cdist"), "jacrev"))
    assert "also fails without vmap" in str(explain(evaluator_for("logcumsumexp"), "jacfwd"))


def test_a_fallback_names_its_overload(evaluator_for):
    assert evaluator_for("histc").result("vmap").verdict == ("fallback", "aten::histc")


def test_nothing_compared_is_no_pass(evaluator_for):
    assert evaluator_for("eye").result("vmap").verdict == ("untested", "no-tensor-input")
    assert evaluator_for("argmax").result("grad").verdict == ("untested", "not-differentiable")
    assert evaluator_for("floor").result("grad").verdict == ("pass", "trivial")


def test_the_legacy_api_gives_the_same_verdicts(evaluator_for):
    new, old = evaluator_for("cummax"), evaluator_for("cummax", api="functorch")
    assert [old.result(c).verdict for c in DEFAULT_CHECKS] == [
        new.result(c).verdict for c in DEFAULT_CHECKS
    ]
