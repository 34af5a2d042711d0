import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.fixtures.small_ops import LeakyDouble
from vmap_conformance import assert_conforms, check


def scaled_sum(name, rule):
    @torch.library.custom_op(f"conformance_tests::{name}", mutates_args=())
    def op(x: torch.Tensor, dim: int) -> torch.Tensor:
        return 2 * x.cumsum(dim)

    def setup_context(ctx, inputs, output):
        ctx.dim = inputs[1]

    def backward(ctx, grad):
        return 2 * grad.flip(ctx.dim).cumsum(ctx.dim).flip(ctx.dim), None

    op.register_autograd(backward, setup_context=setup_context)
    if rule:
        op.register_vmap(lambda info, in_dims, x, dim: rule(op, x, in_dims[0], dim))
    return op


def right(op, x, batch_dim, dim):
    return op(x.movedim(batch_dim, 0), range(1, x.dim())[dim]), 0


WRONG = {
    "assumes_dim_0": lambda op, x, b, dim: right(op, x, 0, dim),
    "stale_out_dim": lambda op, x, b, dim: (right(op, x, b, dim)[0], b),
    "shifts_negative_dim": lambda op, x, b, dim: (op(x.movedim(b, 0), dim + 1), 0),
    "reverses": lambda op, x, b, dim: right(op, x.flip(b), b, dim),
    "detaches": lambda op, x, b, dim: right(op, x.detach(), b, dim),
    "loses_precision": lambda op, x, b, dim: right(op, x.float().to(x.dtype), b, dim),
}
X = torch.linspace(0.1, 2.3, 12, dtype=torch.float64).reshape(3, 4)


def test_a_correct_custom_op_is_ok_and_torchs_limits_are_named():
    report = check(scaled_sum("right", right), (X, 1), known=["custom-op-zero-tangent"])
    assert report.ok, report
    assert report["vmap"].status == "pass"
    assert report["vmap_random"].status == "untested"
    assert (report["jvp"].status, report["jvp"].reason) == ("wrong", "custom-op-zero-tangent")
    assert report["backward"].status == "pass"
    assert "a limitation of PyTorch" in repr(report)


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_rule_fails(name):
    with pytest.raises(AssertionError, match=r"rule    vmap at .*test_check.py:\d+"):
        assert_conforms(scaled_sum(name, WRONG[name]), (X, 1))


def test_a_failure_shows_its_case_and_a_script():
    report = check(LeakyDouble.apply, (X,))
    result = report["vmap"]
    assert (report.ok, result.status, result.reason) == (False, "wrong", "values")
    assert all(word in result.explanation for word in ("got", "wanted", "small_ops.py"))
    assert report["jvp"].status == "unsupported"
    assert "<table>" in report._repr_html_()
    with pytest.raises(AssertionError, match="not close"):
        exec(result.repro, {})


def test_a_fallback_fails_only_on_request():
    op = scaled_sum("no_rule", None)
    assert check(op, (X, 1), checks=["vmap"])["vmap"].reason == "conformance_tests::no_rule"
    assert_conforms(op, (X, 1), checks=["vmap"])
    with pytest.raises(AssertionError, match="fallback"):
        assert_conforms(op, (X, 1), checks=["vmap"], allow_fallback=False)


def test_a_wrong_backward_is_found_by_finite_differences():
    class Square(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x * x)
        setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
        backward = staticmethod(lambda ctx, grad: grad * ctx.saved_tensors[0])

    assert check(Square.apply, (X,), checks="grad")["grad"].reason == "derivative"


@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (lambda x: (x - x.mean()) / x.std(), (X.float(),)),
        (lambda d: {"sum": d["a"] + d["b"][0], "none": None}, ({"a": X, "b": [X[0]]},)),
        (torch.linalg.cholesky, (X @ X.T + torch.eye(3),)),
        (F.cross_entropy, (X, torch.tensor([3, 0, 1]))),
        (F.binary_cross_entropy, (X.sigmoid(), (X > 1).double())),
        (lambda x: x + (x.round() - x).detach(), (X,)),
        (lambda x: x.view(-1).relu(), (X - 1,)),
        (lambda x: F.dropout(x, 0.5), lambda: (torch.rand(6),)),
    ],
    ids=["float32", "pytrees", "definite", "labels", "probabilities", "detach", "view", "random"],
)
def test_correct_functions_are_ok(fn, args):
    if fn is torch.linalg.cholesky:  # its derivative is defined on symmetric matrices only
        fn = lambda a: torch.linalg.cholesky((a + a.T) / 2)  # noqa: E731
    report = check(fn, args)
    assert all(entry.is_torch_limitation and entry.known for entry in report.failures), report
    # Torch's third derivatives of this loss disagree with each other in the tenth digit.
    inexact = {"grad_jvp_grad", "jvp_jvp_jvp"} if fn is F.binary_cross_entropy else set()
    assert {entry.check for entry in report.failures} <= inexact, report


def test_a_module_is_checked_per_sample_and_as_an_ensemble_and_left_as_it_was():
    model = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2), nn.Tanh()).double()
    x = X.clone().requires_grad_()
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state(), random.getstate()
    report = check(model, (x,), checks=["vmap", "vmap_grad"])
    assert report.ok and all(result.cases for result in report.values())
    assert all("shared-running-stats" in result.reason for result in report.values())
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state(), x), (*before[:2], X))
    assert random.getstate() == before[2]
    assert all(tensor.grad is None for tensor in (x, *model.parameters()))


def test_a_fault_that_only_ensembles_meet_is_found():
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.rand(4))

        def forward(self, x):
            return x * LeakyDouble.apply(self.weight)

    assert check(Scale(), (torch.rand(4),), checks="vmap")["vmap"].status == "wrong"


def test_options():
    def pick(x, index):
        return x[int(index)]

    args = X, torch.tensor(1)
    assert check(pick, args, checks="vmap")["vmap"].status == "unsupported"
    assert check(pick, args, checks="vmap", unbatched=["index"])["vmap"].status == "pass"
    lossy = scaled_sum("lossy", WRONG["loses_precision"])
    assert check(lossy, (X, 1), checks="vmap", rtol=1e-5, atol=1e-5).ok


def test_torchs_faults_beyond_the_example_count_only_when_asked_for():
    def centre(x):
        return x - x.mean()

    by_default = check(centre, (X,), checks="vmap*")
    assert by_default.ok
    assert by_default["vmap_empty"].is_torch_limitation == by_default["vmap_empty"].status.is_fault
    assert check(centre, (X,), checks="vmap_empty").ok != by_default["vmap_empty"].status.is_fault


@pytest.mark.parametrize(
    ("fn", "args", "options", "message"),
    [
        (torch.mm, (X, X), {}, "mm fails on its example: RuntimeError"),
        (abs, (1.0,), {}, "holds no tensor"),
        (lambda x: None, (X,), {}, "nothing could be compared"),
        (torch.sin, (X,), {"checks": ["vmap_random"]}, "nothing could be compared.*not-random"),
        (torch.sin, (X,), {"checks": ["vamp"]}, "unknown check"),
        (torch.sin, (X,), {"unbatched": [1]}, "unknown argument"),
        (X, (X,), {}, "expected a function"),
    ],
)
def test_nothing_to_check_is_an_error(fn, args, options, message):
    with pytest.raises(ValueError, match=message):
        assert_conforms(fn, args, **options)


def test_op_db_is_not_imported(shell):
    program = (
        "import sys, torch, vmap_conformance; vmap_conformance.check(torch.sin, torch.rand(2)); "
        "assert not any('common_methods_invocations' in name for name in sys.modules)"
    )
    assert shell.python("-c", program).returncode == 0


def test_made_up_zeros_keep_a_matrix_definite():
    def trace_of_sqrt(matrix):
        return torch.linalg.eigvalsh(matrix + matrix.mT).clamp(min=0).sqrt().sum()

    factor = torch.rand(2, 3, 3, dtype=torch.float64, generator=torch.manual_seed(0))
    assert_conforms(trace_of_sqrt, (factor @ factor.mT + 0.1 * torch.eye(3),), checks=["grad"])


def test_digits_that_the_loop_itself_loses_are_no_fault():
    class Square(torch.autograd.Function):
        forward = staticmethod(lambda x: x * x)
        setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
        backward = staticmethod(lambda ctx, grad: grad * 2 * (ctx.saved_tensors[0] + 2048 - 2048))
        vmap = staticmethod(lambda info, in_dims, x: (x * x, in_dims[0]))

    report = check(Square.apply, (torch.linspace(1.1, 1.9, 7),), checks=["grad_vmap"])
    assert report["grad_vmap"].status == "pass"


@pytest.mark.parametrize(("index", "status"), [([2, 0], "pass"), ([2, 2], "wrong")])
@pytest.mark.parametrize(
    "write",
    [
        lambda i, src: src.new_zeros(3).index_put((i,), src),
        lambda i, src: src.new_zeros(3).put(i, src),
        lambda i, src: src.new_zeros(3).scatter(0, i.flatten(), src.flatten()),
        lambda i, src: src.new_zeros(3).index_copy(0, i.flatten(), src.flatten()),
    ],
    ids=["index_put", "put", "scatter", "index_copy"],
)
def test_repeated_indices_count_only_in_the_example_itself(write, index, status):
    assert check(write, (torch.tensor(index), X[0, :2]), checks="grad")["grad"].status == status
